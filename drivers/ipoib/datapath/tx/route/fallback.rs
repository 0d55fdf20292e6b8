// SPDX-License-Identifier: GPL-2.0

//! Taking turns at the UD queue pair, for packets that would rather go by RC.

use super::NeighTx;
use crate::datapath::{
    neigh::Neigh,
    tx::{queue::Packet, ud::Waiter, TxCtx},
    Datapath,
};
use kernel::list::ListArc;

/// The most turns in one NAPI poll. A turn that finds no packet left takes no room in the ring, so
/// the ring alone would not end the poll.
const TURNS_PER_POLL: usize = 64;

impl NeighTx {
    /// Whether `packet` may go by UD now. If not, the way will get a turn.
    pub(super) fn may_fall_back(&mut self, packet: &Packet, ctx: &TxCtx<'_>) -> bool {
        // While it waits for a turn, its later packets wait too, which keeps their order.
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

    fn take_turn(&mut self, waiter: ListArc<Waiter>, to: &Neigh, ctx: &TxCtx<'_>) {
        (self.waiter, self.has_turn) = (Some(waiter), true);
        self.flush_backlog(to, ctx);
        self.has_turn = false;
    }
}

impl Datapath {
    /// Lets the peers that wait on `lane` send, until it is another lane's turn or there is no room.
    #[cold]
    pub(crate) fn send_fallback(&self, lane: u16) {
        self.with_tx_ctx(lane, |ctx| {
            for _ in 0..TURNS_PER_POLL {
                let waiter = self.ud_tx.lock().take_turn(lane, &self.shared)?;
                // The peer may have been forgotten meanwhile.
                if let Some(to) = self.peers.get(&waiter.peer, ctx.queue.section()) {
                    to.tx(ctx.queue)?.take_turn(waiter, to, ctx);
                }
            }
            Some(())
        });
        self.ud_tx.lock().complete(&self.shared);
    }
}
