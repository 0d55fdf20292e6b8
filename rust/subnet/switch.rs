// SPDX-License-Identifier: GPL-2.0

//! The switch, and its subnet management agent.
//!
//! Its ports are called sockets here, to tell them from the adapters' ports.

use crate::{
    agent::PkeyTable,
    header::FIRST_MULTICAST_LID,
    port_info::{capability, PortInfo, PortState},
    smp::{self, attribute, get16, Data, Node, Query, Rejection, DATA_LEN},
    Mad,
};
use core::ops::DerefMut;

/// The socket behind which the switch's own agent sits.
pub const MANAGEMENT_SOCKET: u8 = 0;

const NO_SOCKET: u8 = 0xff;
const GUID: u64 = u64::from_be_bytes(*b"\x02vhca\xff\xff\0");
const MULTICAST_LIDS: u16 = 4096;

/// Offsets in SwitchInfo.
mod at {
    pub(super) const LINEAR_CAPACITY: usize = 0;
    pub(super) const MULTICAST_CAPACITY: usize = 4;
    pub(super) const LINEAR_TOP: usize = 6;
    pub(super) const LIFETIME_FLAGS: usize = 11;
}

/// In [`at::LIFETIME_FLAGS`]: a link has changed. Writing a one clears it.
const LINK_CHANGED: u8 = 0x04;

const WRITABLE: &[(usize, u8)] = &[
    (at::LINEAR_TOP, 0xff),
    (at::LINEAR_TOP + 1, 0xff),
    (at::LIFETIME_FLAGS, 0xf8),
];

/// Where the switch's tables are kept. They are too large for a kernel's stack.
pub trait Heap {
    type Table<T>: DerefMut<Target = [T]>;

    fn table<T: Clone>(entry: T, len: usize) -> Option<Self::Table<T>>;
}

#[derive(Clone)]
struct Socket<P> {
    info: PortInfo,
    peer: Option<P>,
}

/// A bit for each socket, in the groups of 16 by which it is programmed. It yields them in order.
#[derive(Clone, Copy, Default)]
pub struct Sockets([u16; 16]);

impl Iterator for Sockets {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        let (group, bits) = self
            .0
            .iter_mut()
            .enumerate()
            .find(|(_, bits)| **bits != 0)?;
        let bit = bits.trailing_zeros();
        *bits &= *bits - 1;
        Some(group as u8 * 16 + bit as u8)
    }
}

/// A `P` names an adapter's port.
pub struct Switch<P, H: Heap> {
    info: Data,
    /// Indexed by number, from [`MANAGEMENT_SOCKET`].
    sockets: H::Table<Socket<P>>,
    pkeys: PkeyTable,
    /// A socket for each unicast LID.
    linear: H::Table<u8>,
    multicast: H::Table<Sockets>,
    traps: u64,
    /// A link has changed since SwitchInfo was last read, so [`LINK_CHANGED`] cannot be cleared.
    /// opensm ignores traps from the tenth in a row on, and would then never see that link.
    has_unread_change: bool,
}

impl<P: Copy, H: Heap> Switch<P, H> {
    /// It has that many sockets for cables, up to 254.
    pub fn new(sockets: u8) -> Option<Self> {
        let mut info = [0; DATA_LEN];
        smp::put(
            &mut info,
            at::LINEAR_CAPACITY,
            &FIRST_MULTICAST_LID.to_be_bytes(),
        );
        smp::put(
            &mut info,
            at::MULTICAST_CAPACITY,
            &MULTICAST_LIDS.to_be_bytes(),
        );
        let empty = Socket {
            info: PortInfo::new(0),
            peer: None,
        };
        let mut sockets = H::table(empty, usize::from(sockets) + 1)?;
        let own = &mut sockets[usize::from(MANAGEMENT_SOCKET)].info;
        own.change_capabilities(capability::TRAPS | capability::SYSTEM_IMAGE_GUID, 0);
        own.train(true);
        own.set_state(PortState::Active);
        Some(Self {
            info,
            sockets,
            pkeys: PkeyTable::new(),
            linear: H::table(NO_SOCKET, FIRST_MULTICAST_LID.into())?,
            multicast: H::table(Sockets::default(), MULTICAST_LIDS.into())?,
            traps: 0,
            has_unread_change: false,
        })
    }

    fn own(&self) -> &PortInfo {
        &self.sockets[usize::from(MANAGEMENT_SOCKET)].info
    }

    pub fn lid(&self) -> u16 {
        self.own().lid()
    }

    pub fn free_sockets(&self) -> usize {
        self.sockets
            .iter()
            .skip(1)
            .filter(|socket| socket.peer.is_none())
            .count()
    }

    /// Gives `peer` the first free socket.
    pub fn plug(&mut self, peer: P) -> Option<u8> {
        let mut sockets = (0..NO_SOCKET).zip(self.sockets.iter_mut()).skip(1);
        let (number, socket) = sockets.find(|(_, socket)| socket.peer.is_none())?;
        socket.peer = Some(peer);
        Some(number)
    }

    pub fn unplug(&mut self, socket: u8) {
        self.sockets[usize::from(socket)].peer = None;
    }

    pub fn train(&mut self, socket: u8, up: bool) {
        self.sockets[usize::from(socket)].info.train(up);
        self.info[at::LIFETIME_FLAGS] |= LINK_CHANGED;
        self.has_unread_change = true;
    }

    /// The subnet manager's LID, if there is one, and the trap that tells it of a link change.
    pub fn link_trap(&mut self) -> Option<(u16, Mad)> {
        self.traps += 1;
        let sm_lid = self.own().sm_lid();
        (sm_lid != 0).then(|| (sm_lid, smp::link_trap(self.lid(), self.traps)))
    }

    /// The port at the other end of a socket that has reached `state`.
    #[inline]
    pub fn peer(&self, socket: u8, state: PortState) -> Option<P> {
        let socket = self.sockets.get(usize::from(socket))?;
        socket.peer.filter(|_| socket.info.has_reached(state))
    }

    #[inline]
    pub fn socket_for(&self, dlid: u16) -> Option<u8> {
        let socket = *self.linear.get(usize::from(dlid))?;
        (socket != NO_SOCKET && dlid <= get16(&self.info, at::LINEAR_TOP)).then_some(socket)
    }

    /// Where unicast data goes that came in by `socket`.
    #[inline]
    pub fn forward(&self, socket: u8, dlid: u16) -> Option<P> {
        self.peer(socket, PortState::Armed)?;
        self.peer(self.socket_for(dlid)?, PortState::Armed)
    }

    /// Where multicast data goes that came in by `socket`.
    pub fn members(&self, socket: u8, mlid: u16) -> impl Iterator<Item = u8> {
        let index = usize::from(mlid.wrapping_sub(FIRST_MULTICAST_LID));
        let entry = self
            .peer(socket, PortState::Armed)
            .and(self.multicast.get(index));
        entry
            .copied()
            .unwrap_or_default()
            .filter(move |&out| out != socket)
    }

    /// Answers a query that came in by socket `local`. It may name a link to `retrain`.
    pub fn answer(
        &mut self,
        local: u8,
        query: &Query<'_>,
        retrain: &mut Option<P>,
    ) -> Result<Data, Rejection> {
        match query.attribute {
            attribute::SWITCH_INFO => {
                if let Some(new) = query.set {
                    smp::merge(&mut self.info, new, WRITABLE);
                    if new[at::LIFETIME_FLAGS] & LINK_CHANGED != 0 && !self.has_unread_change {
                        self.info[at::LIFETIME_FLAGS] &= !LINK_CHANGED;
                    }
                } else {
                    self.has_unread_change = false;
                }
                Ok(self.info)
            }
            attribute::PORT_INFO => {
                let socket = self.sockets.get_mut((query.modifier & 0xff) as usize);
                let socket = socket.ok_or(Rejection::InvalidValue)?;
                if let Some(new) = query.set {
                    if socket.info.set(new)?.retrain {
                        *retrain = socket.peer;
                    }
                }
                Ok(socket.info.get(local))
            }
            // Only the agent's own socket has a table: the switch does not enforce partitions.
            attribute::PKEY_TABLE if query.modifier >> 16 == 0 => self.pkeys.answer(query),
            attribute::LINEAR_FORWARDING => {
                self.answer_linear(query).ok_or(Rejection::InvalidValue)
            }
            attribute::MULTICAST_FORWARDING => {
                self.answer_multicast(query).ok_or(Rejection::InvalidValue)
            }
            _ => Node {
                is_switch: true,
                ports: (self.sockets.len() - 1) as u8,
                guid: GUID,
                description: b"simulated switch",
            }
            .answer(query, local, GUID),
        }
    }

    fn answer_linear(&mut self, query: &Query<'_>) -> Option<Data> {
        let block = self
            .linear
            .chunks_mut(DATA_LEN)
            .nth(query.modifier as usize)?;
        if let Some(new) = query.set {
            block.copy_from_slice(new);
        }
        block.first_chunk().copied()
    }

    /// A block is one group of 16 sockets, for each of 32 LIDs.
    fn answer_multicast(&mut self, query: &Query<'_>) -> Option<Data> {
        let (group, block) = (
            (query.modifier >> 28) as usize,
            (query.modifier & 0x1ff) as usize,
        );
        let mut data = [0; DATA_LEN];
        let entries = self.multicast.chunks_mut(DATA_LEN / 2).nth(block)?;
        for (index, entry) in entries.iter_mut().enumerate() {
            if let Some(new) = query.set {
                entry.0[group] = get16(new, 2 * index);
            }
            smp::put(&mut data, 2 * index, &entry.0[group].to_be_bytes());
        }
        Some(data)
    }
}
