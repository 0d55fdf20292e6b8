// SPDX-License-Identifier: GPL-2.0

//! The format of subnet management packets, and what all agents do with them.

use crate::{agent::PKEYS, header::PERMISSIVE_LID, Mad, MAD_LEN};

const CLASS_LID_ROUTED: u8 = 0x01;
const CLASS_DIRECTED: u8 = 0x81;

pub const METHOD_GET: u8 = 0x01;
pub const METHOD_SET: u8 = 0x02;
const METHOD_TRAP: u8 = 0x05;
pub const METHOD_RESPONSE: u8 = 0x81;

/// In a directed packet's status: it is on its way back.
const RETURNING: u16 = 0x8000;

/// Offsets in the packet.
pub mod at {
    pub(super) const BASE_VERSION: usize = 0;
    pub(super) const CLASS: usize = 1;
    pub(super) const CLASS_VERSION: usize = 2;
    pub const METHOD: usize = 3;
    pub const STATUS: usize = 4;
    pub(super) const HOP_POINTER: usize = 6;
    pub(super) const HOP_COUNT: usize = 7;
    pub(super) const TRANSACTION: usize = 8;
    pub(super) const ATTRIBUTE: usize = 16;
    pub(super) const MODIFIER: usize = 20;
    pub(super) const DIRECTED_SLID: usize = 32;
    pub(super) const DIRECTED_DLID: usize = 34;
    pub(super) const DATA: usize = 64;
    pub(super) const INITIAL_PATH: usize = 128;
    pub(super) const RETURN_PATH: usize = 192;
}

pub mod attribute {
    pub(super) const NOTICE: u16 = 0x02;
    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const LINEAR_FORWARDING: u16 = 0x19;
    pub const MULTICAST_FORWARDING: u16 = 0x1b;
    pub(super) const SM_INFO: u16 = 0x20;
}

pub const DATA_LEN: usize = 64;

/// An attribute's value.
pub type Data = [u8; DATA_LEN];

/// The status of a request that an agent turns down.
#[derive(Clone, Copy)]
pub enum Rejection {
    BadVersion = 0x04,
    Unsupported = 0x0c,
    InvalidValue = 0x1c,
}

/// A Get or a Set.
pub struct Query<'a> {
    pub attribute: u16,
    pub modifier: u32,
    /// The new value, in a Set.
    pub set: Option<&'a Data>,
}

#[inline(always)]
pub fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub fn get32(bytes: &[u8], at: usize) -> u32 {
    (u32::from(get16(bytes, at)) << 16) | u32::from(get16(bytes, at + 2))
}

#[inline]
pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..][..value.len()].copy_from_slice(value);
}

/// Takes the bits of `new` that are set in `writable`.
pub(crate) fn merge(old: &mut Data, new: &Data, writable: &[(usize, u8)]) {
    for &(at, mask) in writable {
        old[at] = (old[at] & !mask) | (new[at] & mask);
    }
}

/// The class and the attribute of any MAD.
pub fn subject(mad: &Mad) -> (u8, u16) {
    (mad[at::CLASS], get16(mad, at::ATTRIBUTE))
}

pub fn is_directed(smp: &Mad) -> bool {
    smp[at::CLASS] == CLASS_DIRECTED
}

/// Has `agent` answer `request`, unless that is for a subnet manager or of another class.
pub fn respond(
    request: &Mad,
    agent: impl FnOnce(&Query<'_>) -> Result<Data, Rejection>,
) -> Option<Mad> {
    let ((class, attribute), method) = (subject(request), request[at::METHOD]);
    if !matches!(class, CLASS_LID_ROUTED | CLASS_DIRECTED)
        || !matches!(method, METHOD_GET | METHOD_SET)
        || attribute == attribute::SM_INFO
    {
        return None;
    }
    let query = Query {
        attribute,
        modifier: get32(request, at::MODIFIER),
        set: request[at::DATA..]
            .first_chunk()
            .filter(|_| method == METHOD_SET),
    };
    let answer = match (request[at::BASE_VERSION], request[at::CLASS_VERSION]) {
        (1, 1) => agent(&query),
        _ => Err(Rejection::BadVersion),
    };

    let mut reply = *request;
    let mut status = if is_directed(request) { RETURNING } else { 0 };
    match answer {
        Ok(data) => put(&mut reply, at::DATA, &data),
        Err(rejection) => status |= rejection as u16,
    }
    reply[at::METHOD] = METHOD_RESPONSE;
    put(&mut reply, at::STATUS, &status.to_be_bytes());
    Some(reply)
}

/// The reply to a request for an agent that is not there.
pub fn unsupported(request: &Mad) -> Mad {
    let mut reply = *request;
    reply[at::METHOD] = METHOD_RESPONSE;
    put(
        &mut reply,
        at::STATUS,
        &(Rejection::Unsupported as u16).to_be_bytes(),
    );
    reply
}

/// Where a directed packet goes from the switch.
pub enum Hop {
    /// It is for the switch. Its reply needs no further change to the route.
    Arrived,
    Out(u8),
}

/// Does a switch's part of directed routing, for a packet that came in by `socket`.
///
/// Routes that are partly by LID are dropped.
pub fn cross_switch(smp: &mut Mad, socket: u8) -> Option<Hop> {
    let (pointer, count) = (
        usize::from(smp[at::HOP_POINTER]),
        usize::from(smp[at::HOP_COUNT]),
    );
    if !(1..=count).contains(&pointer)
        || count >= DATA_LEN
        || get16(smp, at::DIRECTED_SLID) != PERMISSIVE_LID
        || get16(smp, at::DIRECTED_DLID) != PERMISSIVE_LID
    {
        return None;
    }
    if get16(smp, at::STATUS) & RETURNING != 0 {
        smp[at::HOP_POINTER] -= 1;
        return (pointer > 1).then(|| Hop::Out(smp[at::RETURN_PATH + pointer - 1]));
    }
    smp[at::RETURN_PATH + pointer] = socket;
    if pointer == count {
        return Some(Hop::Arrived);
    }
    smp[at::HOP_POINTER] += 1;
    Some(Hop::Out(smp[at::INITIAL_PATH + pointer + 1]))
}

/// Notes in a directed reply the `port` by which its request came to the end of its route.
pub fn note_return_port(smp: &mut Mad, port: u8) -> Option<()> {
    let hops = usize::from(smp[at::HOP_COUNT]);
    *smp.get_mut(at::RETURN_PATH + hops)? = port;
    Some(())
}

/// Trap 128: a link of the switch at `lid` has gone up or down.
pub fn link_trap(lid: u16, transaction: u64) -> Mad {
    const GENERIC_URGENT_FROM_SWITCH: [u8; 4] = [0x81, 0, 0, 2];

    let mut smp = [0; MAD_LEN];
    put(&mut smp, 0, &[1, CLASS_LID_ROUTED, 1, METHOD_TRAP]);
    put(&mut smp, at::TRANSACTION, &transaction.to_be_bytes());
    put(&mut smp, at::ATTRIBUTE, &attribute::NOTICE.to_be_bytes());
    put(&mut smp, at::DATA, &GENERIC_URGENT_FROM_SWITCH);
    put(&mut smp, at::DATA + 4, &128u16.to_be_bytes());
    // The issuer, and then the subject.
    put(&mut smp, at::DATA + 6, &lid.to_be_bytes());
    put(&mut smp, at::DATA + 10, &lid.to_be_bytes());
    smp
}

/// What tells one node from another.
pub struct Node<'a> {
    pub is_switch: bool,
    pub ports: u8,
    pub guid: u64,
    /// At most [`DATA_LEN`] bytes.
    pub description: &'a [u8],
}

impl Node<'_> {
    /// Answers a query on an attribute that cannot change, which came in by port `local`.
    pub fn answer(&self, query: &Query<'_>, local: u8, port_guid: u64) -> Result<Data, Rejection> {
        let mut data = [0; DATA_LEN];
        match (query.attribute, query.set) {
            (attribute::NODE_DESCRIPTION, None) => put(&mut data, 0, self.description),
            (attribute::NODE_INFO, None) => {
                put(
                    &mut data,
                    0,
                    &[1, 1, 1 + u8::from(self.is_switch), self.ports],
                );
                // The system image's GUID, and then the node's.
                put(&mut data, 4, &self.guid.to_be_bytes());
                put(&mut data, 12, &self.guid.to_be_bytes());
                put(&mut data, 20, &port_guid.to_be_bytes());
                put(&mut data, 28, &(PKEYS as u16).to_be_bytes());
                data[36] = local;
            }
            // The switch's only entry is its own GUID, which a Set leaves alone.
            (attribute::GUID_INFO, _) if query.modifier == 0 => {
                put(&mut data, 0, &port_guid.to_be_bytes());
            }
            (attribute::GUID_INFO, _) => return Err(Rejection::InvalidValue),
            _ => return Err(Rejection::Unsupported),
        }
        Ok(data)
    }
}
