// SPDX-License-Identifier: GPL-2.0

//! Taking turns at the UD queue pair, for packets that would rather go by RC.

use super::Way;
use crate::{
    datapath::{backlog::Packet, burst::Burst, destination::Destination, link::Link},
    statistics::Counter,
};
use kernel::prelude::*;

/// The most turns in one NAPI poll. A turn that finds no packet left takes no room in the ring, so
/// the ring alone would not end the poll.
const TURNS_PER_POLL: usize = 64;

/// A way's place among those that wait for the UD queue pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Unneeded,
    /// The outbox has it on its list. Its later packets wait too, which keeps their order.
    Awaited,
    /// It is sending from its backlog, for as long as there is room.
    Now,
}

impl Way {
    /// Whether `packet` may go by UD now. If not, the way will get a turn.
    pub(super) fn may_fall_back(
        &mut self,
        packet: &Packet,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<bool, Counter> {
        if self.turn == Turn::Awaited {
            return Ok(false);
        }
        let (common, mut outbox) = (burst.common(), burst.link.outbox.lock());
        let is_one_datagram = packet.datagram_size() <= burst.link.ud_mtu();
        if outbox.admits_fallback(self.turn == Turn::Now, is_one_datagram, common) {
            return Ok(true);
        }
        outbox.await_turn(burst.queue.index(), to.address, common)?;
        self.turn = Turn::Awaited;
        Ok(false)
    }

    fn take_turn(&mut self, to: &Destination, burst: &Burst<'_>) {
        self.turn = Turn::Now;
        self.pump(to, burst);
        if self.turn == Turn::Now {
            self.turn = Turn::Unneeded;
        }
    }
}

impl Link {
    /// Lets the peers that wait on `lane` send, until it is another lane's turn or there is no room.
    #[cold]
    pub(in crate::datapath) fn send_fallback(&self, lane: u16) {
        self.with_burst(lane, |burst| {
            for _ in 0..TURNS_PER_POLL {
                let address = self.outbox.lock().take_turn(lane, &self.common)?;
                // The peer may have been forgotten meanwhile.
                if let Some(to) = self.peers.get(&address, burst.queue.section()) {
                    to.way(burst.queue)?.take_turn(to, burst);
                }
            }
            Some(())
        });
        self.outbox.lock().complete(&self.common);
    }
}
