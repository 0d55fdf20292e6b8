// SPDX-License-Identifier: GPL-2.0

//! Packets for a connection whose send queue is full, and stopping the transmit queue for them.
//!
//! The policy is in [`ipoib_proto::backpressure`].

use super::{memory::BACKLOG_LIMIT, NeighTx};
use crate::{
    datapath::{
        neigh::Neigh,
        tx::{queue::Packet, TxCtx},
    },
    stats::{or_discard, Counter},
};
use ipoib_proto::backpressure::{may_use_spare_entry, MAX_WAIT};
use sync_ext::now_ms;

impl NeighTx {
    /// Keeps `packet` until the connection has room, and stops the transmit queue if no other
    /// destination could use it.
    #[inline(never)]
    pub(super) fn await_room(
        &mut self,
        mut packet: Packet,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        let flow_queue = packet.flow_queue();
        let rc_tx = or_discard!(self.rc_tx.as_mut().ok_or(Counter::DropLinkDown), packet.skb);
        let is_first = may_use_spare_entry(flow_queue) && !rc_tx.flows.is_occupied(flow_queue);
        if is_first && rc_tx.ring.has_spare_entry() {
            return rc_tx.push(packet, ctx);
        }
        let may_stop = ctx.note_full(to) && !self.is_stuck && !rc_tx.ring.is_too_silent();
        let (stops, ring) = (
            may_stop && ctx.is_from_stack,
            rc_tx.ring.full(rc_tx.flows.len()),
        );
        if stops && !(ctx.has_more() && ring.takes_batch()) {
            rc_tx.has_stopped_queue = true;
            ctx.throttle();
            if ring.wakes_early() {
                ctx.request_early_wake();
            }
        }
        // While the queue is stopped, dropping is up to the qdisc.
        packet.is_patient |= stops || packet.skb.sender_blocks_within(BACKLOG_LIMIT / 2);
        or_discard!(self.prepare_to_wait(&mut packet, ctx), packet.skb);
        let rc_tx = or_discard!(self.rc_tx.as_mut().ok_or(Counter::DropLinkDown), packet.skb);
        rc_tx.ring.await_all();
        rc_tx.flows.push(flow_queue, packet, BACKLOG_LIMIT)
    }

    /// Moves waiting packets to the send queue while it has room, after `completed` more sends have
    /// succeeded. Returns whether the transmit queue should be woken.
    pub(super) fn use_room(
        &mut self,
        completed: u64,
        is_tick: bool,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> bool {
        let Some(rc_tx) = self.rc_tx.as_mut().filter(|rc_tx| !rc_tx.flows.is_empty()) else {
            return true;
        };
        let now = now_ms();
        while rc_tx.ring.make_room(ctx.stats()) {
            let Some(packet) = rc_tx.flows.pop() else {
                break;
            };
            let result = match !packet.is_patient && packet.age(now) > MAX_WAIT {
                true => Err(Counter::DropLate.discard(packet.skb)),
                false => rc_tx.push(packet, ctx),
            };
            result.unwrap_or_else(|cause| ctx.stats().count(cause));
        }
        let is_clear = rc_tx.flows.is_empty();
        let has_stalled = rc_tx.ring.is_too_silent();
        ctx.with_sharing(|sharing, now| {
            if completed != 0 {
                sharing.note_progress(to.id());
            } else if has_stalled && rc_tx.has_stopped_queue {
                sharing.note_stall(to.id(), now);
            }
            if is_clear {
                sharing.note_ready(to.id(), now);
            }
        });
        rc_tx.has_stopped_queue &= completed == 0 && !has_stalled;
        if !is_clear {
            rc_tx.ring.await_all();
        }
        let ring = rc_tx.ring.full(rc_tx.flows.len());
        if !is_clear && ring.wakes_early() {
            ctx.request_early_wake();
        }
        match is_tick {
            true => has_stalled || rc_tx.ring.has_failed() || ring.wakes_at_tick(),
            false => ring.wakes(completed, rc_tx.ring.delivered()),
        }
    }
}
