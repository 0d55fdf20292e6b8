// SPDX-License-Identifier: GPL-2.0

//! Losing and delaying chosen connection manager messages.

use crate::{
    counters::{Count, PortCounters},
    fabric::State,
    port::PortRef,
    smp,
    wire::Header,
};
use kernel::{fmt, prelude::*};
use rdma_provider::Mad;

const CLASS_CM: u8 = 0x07;

/// In the order of their attribute numbers.
const KINDS: [&str; 8] = ["req", "mra", "rej", "rep", "rtu", "dreq", "drep", "other"];
const FIRST_ATTRIBUTE: u16 = 0x10;

/// A number of messages that is never used up.
const ALL: u64 = u64::MAX;

const MAX_HELD: usize = 64;

/// The index in [`KINDS`] of a CM message.
fn kind_of(mad: &Mad) -> Option<usize> {
    let (class, attribute) = smp::subject(mad);
    let kind = usize::from(attribute.wrapping_sub(FIRST_ATTRIBUTE));
    (class == CLASS_CM).then_some(kind.min(KINDS.len() - 1))
}

/// A number for each kind of message.
#[derive(Clone, Copy, Default)]
pub(crate) struct PerKind([u64; KINDS.len()]);

impl Count for PerKind {
    fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (KINDS.iter().zip(self.0))
            .try_for_each(|(kind, count)| writeln!(f, "{name}_{kind} {count}"))
    }
}

/// How many of the next messages of each kind a fault is to take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quota(PerKind);

impl Quota {
    /// Carries out `KIND [COUNT]` or `none`.
    pub(crate) fn set(&mut self, line: &str) -> Result {
        let mut words = line.split_ascii_whitespace();
        let (kind, count) = match (words.next(), words.next(), words.next()) {
            (Some("none"), None, _) => {
                *self = Self::default();
                return Ok(());
            }
            (Some(kind), None | Some("all"), None) => (kind, ALL),
            (Some(kind), Some(count), None) => (kind, count.parse().map_err(|_| EINVAL)?),
            _ => return Err(EINVAL),
        };
        self.0 .0[KINDS.iter().position(|name| *name == kind).ok_or(EINVAL)?] = count;
        Ok(())
    }

    fn take(&mut self, kind: usize) -> bool {
        match &mut self.0 .0[kind] {
            0 => return false,
            &mut ALL => {}
            left => *left -= 1,
        }
        true
    }

    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        KINDS
            .iter()
            .zip(self.0 .0)
            .try_for_each(|(kind, left)| match left {
                ALL => writeln!(f, "{kind} all"),
                _ => writeln!(f, "{kind} {left}"),
            })
    }
}

/// A sending port's faults.
#[derive(Default)]
pub(crate) struct CmFaults {
    pub(crate) drop: Quota,
    pub(crate) hold: Quota,
    pub(crate) held: KVec<(Header, Mad)>,
}

impl CmFaults {
    /// Counts a MAD that leaves QP1, and says whether it goes on its way.
    pub(crate) fn let_pass(
        &mut self,
        header: &Header,
        mad: &Mad,
        counters: &mut PortCounters,
    ) -> bool {
        let Some(kind) = kind_of(mad) else {
            return true;
        };
        counters.cm_tx.0[kind] += 1;
        if !self.drop.take(kind) {
            if !self.hold.take(kind) {
                return true;
            }
            if self.held.len() < MAX_HELD && self.held.push((*header, *mad), GFP_ATOMIC).is_ok() {
                counters.cm_held.0[kind] += 1;
                return false;
            }
        }
        counters.cm_dropped.0[kind] += 1;
        false
    }
}

impl State {
    /// Carries out a write to `hold_cm`. The kinds that it stops holding are delivered, in order.
    pub(crate) fn set_hold(&mut self, from: PortRef, line: &str) -> Result {
        let faults = &mut self.port_mut(from).ok_or(ENODEV)?.cm_faults;
        faults.hold.set(line)?;
        // The kinds that this line sets to zero, as opposed to those whose count has run out.
        let mut named = Quota(PerKind([ALL; KINDS.len()]));
        named.set(line)?;

        let mut held = core::mem::take(&mut faults.held);
        held.retain(|(header, mad)| {
            let keep = kind_of(mad).is_some_and(|kind| named.0 .0[kind] != 0);
            if !keep {
                self.carry_datagram(from, header, &mad[..].into());
            }
            keep
        });
        self.port_mut(from).ok_or(ENODEV)?.cm_faults.held = held;
        Ok(())
    }
}
