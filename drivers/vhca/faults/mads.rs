// SPDX-License-Identifier: GPL-2.0

//! Losing, delaying, repeating and altering management datagrams.

use super::{Action, Kind, PortFaults};
use crate::{counters::Count, port::PortRef, state::State, wire::Header};
use kernel::{fmt, prelude::*};
use rdma_provider::Mad;
use subnet::faults::{Named, SentMads, Set, SA_REPLIES};

/// They are let go all at once, and this is what the MAD layer's receive queue takes by default.
const MAX_HELD: usize = 512;

impl Count for SentMads {
    fn show(&self, _name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show_counts(f)
    }
}

pub(super) struct Held {
    kind: Kind,
    from: PortRef,
    header: Header,
    mad: Mad,
}

impl PortFaults {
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
        if let Some(kind) = Kind::of_mad(header, mad) {
            self.port_mut(from)?.counters.tx.count(kind);
            // A test wants one host's replies, wherever the SA is.
            let owner = match kind.is_in(SA_REPLIES) {
                true => self.route(from, header.dlid),
                false => Some(from),
            };
            if let Some(port) = owner.and_then(|owner| self.port_mut(owner)) {
                port.faults.rules[Action::Fail as usize].alter(kind, mad);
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
