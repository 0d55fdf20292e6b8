// SPDX-License-Identifier: GPL-2.0

//! UD fallback: sending packets by UD that prefer RC but have no connection.
//!
//! Such packets may use only part of the UD send queue. When that part is full they wait in their
//! peer's backlog, and the waiting peers take turns. This file has the peer's side of that, and
//! [`ud`](crate::datapath::tx::ud) has the queue's side.

use super::NeighTx;
use crate::datapath::{
    neigh::Neigh,
    tx::{queue::Packet, ud::Waiter, TxCtx},
    Datapath,
};
use kernel::list::ListArc;

/// The most turns that one NAPI poll gives. A turn that finds no packet left uses no room in the
/// ring, so waiting for the ring to fill would not bound the poll.
const TURNS_PER_POLL: usize = 64;

impl NeighTx {
    /// Whether `packet` may be sent by UD now. If not, the peer is queued for a turn on this lane.
    pub(super) fn may_fall_back(&mut self, packet: &Packet, ctx: &TxCtx<'_>) -> bool {
        // If the peer is already queued for a turn, later packets wait too, to stay in order.
        let Some(waiter) = self.waiter.take() else {
            return false;
        };
        let (shared, mut ud_tx) = (ctx.shared(), ctx.datapath.ud_tx.lock());
        let is_one_datagram = packet.datagram_size() <= ctx.datapath.ud_mtu();
        if ud_tx.admits_fallback(self.has_turn, is_one_datagram, shared) {
            self.waiter = Some(waiter);
            return true;
        }
        ud_tx.await_turn(waiter, shared);
        self.has_turn = false;
        false
    }

    /// Takes `waiter` back from the UD queue's list, and sends from the backlog while there is
    /// room.
    fn take_turn(&mut self, waiter: ListArc<Waiter>, to: &Neigh, ctx: &TxCtx<'_>) {
        (self.waiter, self.has_turn) = (Some(waiter), true);
        self.send_backlog(to, ctx);
        self.has_turn = false;
    }
}

impl Datapath {
    /// Gives turns to the peers that wait on `lane`, until the next peer is on another lane or the
    /// UD ring has no room. Called from that lane's NAPI poll.
    #[cold]
    pub(crate) fn send_fallback(&self, lane: u16) {
        self.with_tx_ctx(lane, |ctx| {
            for _ in 0..TURNS_PER_POLL {
                let waiter = self.ud_tx.lock().take_turn(lane, &self.shared)?;
                // The worker may have removed the peer while it waited.
                if let Some(to) = self.peers.get(&waiter.peer, ctx.queue.section()) {
                    to.tx(ctx.queue)?.take_turn(waiter, to, ctx);
                }
            }
            Some(())
        });
        self.ud_tx.lock().complete(&self.shared);
    }
}
