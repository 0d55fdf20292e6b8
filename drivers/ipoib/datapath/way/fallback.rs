// SPDX-License-Identifier: GPL-2.0

//! Taking turns at the UD queue pair, for packets that would rather go by RC.

use super::Way;
use crate::datapath::{
    backlog::Packet, burst::Burst, destination::Destination, link::Link, outbox::Waiter,
};
use kernel::list::ListArc;

/// The most turns in one NAPI poll. A turn that finds no packet left takes no room in the ring, so
/// the ring alone would not end the poll.
const TURNS_PER_POLL: usize = 64;

impl Way {
    /// Whether `packet` may go by UD now. If not, the way will get a turn.
    pub(super) fn may_fall_back(&mut self, packet: &Packet, burst: &Burst<'_>) -> bool {
        // While it waits for a turn, its later packets wait too, which keeps their order.
        let Some(waiter) = self.waiter.take() else {
            return false;
        };
        let (common, mut outbox) = (burst.common(), burst.link.outbox.lock());
        let is_one_datagram = packet.datagram_size() <= burst.link.ud_mtu();
        if outbox.admits_fallback(self.has_turn, is_one_datagram, common) {
            self.waiter = Some(waiter);
            return true;
        }
        outbox.await_turn(waiter, common);
        self.has_turn = false;
        false
    }

    fn take_turn(&mut self, waiter: ListArc<Waiter>, to: &Destination, burst: &Burst<'_>) {
        (self.waiter, self.has_turn) = (Some(waiter), true);
        self.pump(to, burst);
        self.has_turn = false;
    }
}

impl Link {
    /// Lets the peers that wait on `lane` send, until it is another lane's turn or there is no room.
    #[cold]
    pub(in crate::datapath) fn send_fallback(&self, lane: u16) {
        self.with_burst(lane, |burst| {
            for _ in 0..TURNS_PER_POLL {
                let waiter = self.outbox.lock().take_turn(lane, &self.common)?;
                // The peer may have been forgotten meanwhile.
                if let Some(to) = self.peers.get(&waiter.peer, burst.queue.section()) {
                    to.way(burst.queue)?.take_turn(waiter, to, burst);
                }
            }
            Some(())
        });
        self.outbox.lock().complete(&self.common);
    }
}
