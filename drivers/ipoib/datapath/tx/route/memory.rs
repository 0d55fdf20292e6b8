// SPDX-License-Identifier: GPL-2.0

//! Holding packets for a neighbour, within its share of the port's memory budget.
//!
//! The policy is in [`ipoib_proto::budget`].

use super::NeighTx;
use crate::datapath::tx::rc::RcTx;
use crate::{
    datapath::{
        neigh::{Neigh, NeighEvents},
        tx::{queue::Packet, TxCtx},
    },
    stats::{or_discard, Counter},
};
use core::mem;
use ipoib_proto::{
    budget::{Admission, Progress},
    route::RcStatus,
};
use kernel::prelude::*;

/// The memory that one neighbour's backlog may take on one lane: 64 of the largest packets, each in
/// an allocation of twice its size.
pub(super) const BACKLOG_LIMIT: usize = 9 << 20;

impl NeighTx {
    /// The memory that the packets in the backlog and in the connection's queues take.
    fn bytes(&self) -> usize {
        let held = |rc_tx: &RcTx| rc_tx.ring.bytes().saturating_add(rc_tx.flows.bytes());
        self.backlog
            .bytes()
            .saturating_add(self.rc_tx.as_deref().map_or(0, held))
    }

    /// Classifies the neighbour for the budget's decision on `packet`.
    fn progress(&self, packet: &Packet) -> Progress {
        match (self.rc, &self.rc_tx) {
            _ if self.is_stuck => Progress::Stuck,
            (RcStatus::Up, Some(rc_tx)) => rc_tx.monitor.progress(rc_tx.ring.delivered()),
            (RcStatus::Doubtful | RcStatus::Down, _) if packet.prefers_rc => Progress::Stuck,
            _ => Progress::Waiting,
        }
    }

    /// Checks `packet` against the port's memory budget, and fails if it must be dropped. May stop
    /// the transmit queue.
    #[inline(never)]
    pub(super) fn admit(&self, packet: &Packet, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let usage = ctx.shared().budget.usage();
        match usage.admit(self.progress(packet), self.bytes(), packet.truesize()) {
            _ if packet.is_admitted => {}
            Admission::Accept => {}
            Admission::AcceptAndStop => ctx.throttle(),
            Admission::Drop => return Err(Counter::DropQueueFull),
        }
        Ok(())
    }

    /// Adds `packet` to the backlog, or drops it if the budget or the backlog has no room.
    #[inline(never)]
    pub(super) fn hold(
        &mut self,
        mut packet: Packet,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        if !mem::replace(&mut self.is_watched, true) {
            to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
        }
        or_discard!(self.prepare_to_wait(&mut packet, ctx), packet.skb);
        // The packet may wait here for seconds, and must not be dropped for that afterwards.
        packet.is_patient = true;
        self.backlog.push(packet, (), BACKLOG_LIMIT)
    }

    /// Checks a packet that is about to wait against the budget, and orphans it if the packets
    /// before it have waited too long.
    pub(super) fn prepare_to_wait(
        &mut self,
        packet: &mut Packet,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        self.admit(packet, ctx)?;
        packet.is_admitted = true;
        self.set_stuck(self.progress(packet) == Progress::Stuck);
        if self.has_orphaned && self.may_orphan(packet.truesize(), ctx) {
            packet.skb.orphan();
        }
        Ok(())
    }

    /// Whether the budget allows the neighbour's packets, and `more` bytes, to be orphaned.
    fn may_orphan(&self, more: usize, ctx: &TxCtx<'_>) -> bool {
        let usage = ctx.shared().budget.usage();
        usage.may_orphan(self.bytes().saturating_add(more))
    }

    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.is_stuck = is_stuck;
        self.backlog.set_stuck(is_stuck);
        if let Some(rc_tx) = &mut self.rc_tx {
            rc_tx.ring.set_stuck(is_stuck);
            rc_tx.flows.set_stuck(is_stuck);
        }
    }

    /// Orphans the neighbour's packets if they `are_late`, so that their sockets can go on sending
    /// to other neighbours.
    ///
    /// While the port's memory is scarce the packets stay charged to their sockets, which holds
    /// those sockets back.
    #[inline]
    pub(super) fn orphan_all(&mut self, are_late: bool, ctx: &TxCtx<'_>) {
        let releases = are_late && self.may_orphan(0, ctx);
        if !mem::replace(&mut self.has_orphaned, releases) && releases {
            self.backlog.orphan_all();
            (self.rc_tx.iter_mut()).for_each(|rc_tx| rc_tx.flows.orphan_all());
        }
        match &mut self.rc_tx {
            Some(rc_tx) if releases => rc_tx.ring.orphan_all(),
            _ => {}
        }
    }

    /// If the neighbour is stuck, drops its oldest waiting packets for as long as stuck neighbours
    /// hold more than their share of the budget.
    pub(super) fn shed(&mut self, ctx: &TxCtx<'_>) {
        while self.is_stuck && !ctx.shared().budget.usage().may_keep(self.bytes()) {
            let Some((packet, ())) = self.backlog.pop() else {
                return;
            };
            ctx.stats().count_drop(Counter::DropQueueFull, packet.skb);
        }
    }
}
