// SPDX-License-Identifier: GPL-2.0

//! Losing, delaying, repeating and altering management datagrams.

use super::{
    rules::{Named, Set},
    Action, Kind, PortFaults, CM, SA_REPLIES,
};
use crate::{
    counters::Count,
    port::PortRef,
    smp::{self, at, METHOD_GET, METHOD_RESPONSE, METHOD_SET},
    state::State,
    wire::Header,
};
use kernel::{fmt, prelude::*};
use rdma_provider::Mad;

const CLASS_SA: u8 = 0x03;
const CLASS_CM: u8 = 0x07;
const METHOD_DELETE: u8 = 0x15;
const METHOD_DELETE_RESPONSE: u8 = 0x95;
const ATTRIBUTE_REQ: u16 = 0x10;
const ATTRIBUTE_PATH: u16 = 0x35;
const ATTRIBUTE_MEMBER: u16 = 0x38;
const STATUS_NO_RESOURCES: u16 = 0x0100;

/// The last byte of a path record's DGID, which follows the SA's headers and the service ID.
const PATH_DGID_END: usize = 56 + 8 + 15;

/// In the private data of IPoIB's REP: the last byte of the QP number, and the receive size.
const REP_QPN_END: usize = 24 + 36 + 3;
const REP_SIZE: usize = REP_QPN_END + 1;
const SMALL_SIZE: u32 = 1024;

/// They are let go all at once, and this is what the MAD layer's receive queue takes by default.
const MAX_HELD: usize = 512;

fn kind_of(header: &Header, mad: &Mad) -> Option<Kind> {
    if header.src_qpn == 0 {
        return Some(Kind::Smp);
    }
    let (class, attribute) = smp::subject(mad);
    Some(match (class, attribute, mad[at::METHOD]) {
        (CLASS_CM, ..) => {
            let index = usize::from(attribute.wrapping_sub(ATTRIBUTE_REQ));
            Kind::ALL[index.min(Kind::CmOther.index())].0
        }
        (CLASS_SA, ATTRIBUTE_PATH, METHOD_GET) => Kind::PathQuery,
        (CLASS_SA, ATTRIBUTE_PATH, METHOD_RESPONSE) => Kind::PathReply,
        (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_SET) => Kind::JoinQuery,
        (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_RESPONSE) => Kind::JoinReply,
        (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_DELETE) => Kind::LeaveQuery,
        (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_DELETE_RESPONSE) => Kind::LeaveReply,
        (CLASS_SA, ..) => Kind::SaOther,
        _ => return None,
    })
}

/// How many of each CM message and SA query a port has sent.
#[derive(Clone, Default)]
pub(crate) struct SentMads(pub(crate) [u64; Kind::LeaveQuery as usize + 1]);

impl Count for SentMads {
    fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (Kind::ALL.iter().zip(self.0)).try_for_each(|((kind, word), count)| {
            let class = if kind.is_in(CM) { "cm" } else { "sa" };
            writeln!(f, "{class}_{name}_{word} {count}")
        })
    }
}

pub(super) struct Held {
    kind: Kind,
    from: PortRef,
    header: Header,
    mad: Mad,
}

impl PortFaults {
    fn alter(&mut self, kind: Kind, mad: &mut Mad) {
        if self.strikes(Action::Fail, kind) {
            smp::put(mad, at::STATUS, &STATUS_NO_RESOURCES.to_be_bytes());
        }
        let has_path = kind == Kind::PathReply && smp::get16(mad, at::STATUS) == 0;
        if has_path && self.strikes(Action::Fail, Kind::PathDgid) {
            mad[PATH_DGID_END] ^= 0xff;
        }
        if kind == Kind::Rep && self.strikes(Action::Fail, Kind::RepQpn) {
            mad[REP_QPN_END] ^= 0xff;
        }
        if kind == Kind::Rep && self.strikes(Action::Fail, Kind::RepSize) {
            smp::put(mad, REP_SIZE, &SMALL_SIZE.to_be_bytes());
        }
    }

    /// Says how many copies of a MAD go on their way now.
    fn copies(&mut self, kind: Kind, from: PortRef, header: &Header, mad: &Mad) -> usize {
        if self.strikes(Action::Drop, kind) {
            return 0;
        }
        if !self.strikes(Action::Hold, kind) {
            return 1 + usize::from(self.strikes(Action::Repeat, kind));
        }
        let held = Held {
            kind,
            from,
            header: *header,
            mad: *mad,
        };
        let kept = self.held.len() < MAX_HELD
            && KBox::new(held, GFP_ATOMIC)
                .and_then(|held| self.held.push(held, GFP_ATOMIC))
                .is_ok();
        if !kept {
            self.rules[Action::Drop as usize].count(kind);
        }
        0
    }
}

impl State {
    /// Counts a MAD that leaves QP0 or QP1, and carries it as the faults allow.
    pub(crate) fn send_mad(&mut self, from: PortRef, header: &Header, mad: &mut Mad) -> Option<()> {
        let mut copies = 1;
        if let Some(kind) = kind_of(header, mad) {
            if let Some(sent) = self.port_mut(from)?.counters.tx.0.get_mut(kind.index()) {
                *sent += 1;
            }
            // A test wants one host's replies, wherever the SA is.
            let owner = match kind.is_in(SA_REPLIES) {
                true => self.route(from, header.dlid),
                false => Some(from),
            };
            if let Some(port) = owner.and_then(|owner| self.port_mut(owner)) {
                port.faults.alter(kind, mad);
                copies = port.faults.copies(kind, from, header, mad);
            }
        }
        for _ in 0..copies {
            self.carry_mad(from, header, mad);
        }
        Some(())
    }

    /// Carries the MADs of these `kinds` that a port holds, in order.
    pub(super) fn release_mads(&mut self, at: PortRef, kinds: Set) -> Option<()> {
        let mut held = core::mem::take(&mut self.port_mut(at)?.faults.held);
        held.retain(|held| {
            let released = held.kind.is_in(kinds);
            if released {
                self.carry_mad(held.from, &held.header, &held.mad);
            }
            !released
        });
        self.port_mut(at)?.faults.held = held;
        Some(())
    }
}
