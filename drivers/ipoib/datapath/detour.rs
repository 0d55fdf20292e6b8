// SPDX-License-Identifier: GPL-2.0

//! Packets that a lane passes to another, whose connection to their peer it shares.
//!
//! No lane may take another's transmit lock while it holds its own, so the other's NAPI sends them.

use super::{backlog::Packet, fifo::Fifo, link::Link};
use crate::statistics::{or_discard, Counter};
use core::mem;
use ipoib_proto::{mtu::Mode, wire::LinkAddress};
use kernel::{prelude::*, sync::atomic::Relaxed};
use sync_ext::{new_spinlock_bh, InlineAtomic, SpinLockBh};

/// The memory that may wait for one lane's next poll.
const DETOUR_LIMIT: usize = 16 << 20;

/// What other lanes have passed to one.
#[pin_data]
pub(super) struct Detour {
    is_used: InlineAtomic<bool>,
    /// The packets, and the memory that they take.
    #[pin]
    waiting: SpinLockBh<(Fifo<(LinkAddress, Packet)>, usize)>,
}

impl Detour {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            is_used: InlineAtomic::new(false),
            waiting <- new_spinlock_bh!((Fifo::new(), 0)),
        })
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub(super) fn take(&self) -> Fifo<(LinkAddress, Packet)> {
        let mut waiting = self.waiting.lock();
        self.is_used.store(false, Relaxed);
        mem::replace(&mut *waiting, (Fifo::new(), 0)).0
    }
}

impl Link {
    pub(super) fn pass_to(
        &self,
        lane: u16,
        address: LinkAddress,
        packet: Packet,
    ) -> Result<(), Counter> {
        let detour = &or_discard!(self.lane(lane).ok_or(Counter::DropLinkDown), packet.skb).detour;
        let mut waiting = detour.waiting.lock();
        let bytes = waiting.1.saturating_add(packet.skb.footprint() as usize);
        if bytes > DETOUR_LIMIT {
            return Err(Counter::DropQueueFull.discard(packet.skb));
        }
        let pushed = waiting.0.push((address, packet));
        pushed.map_err(|(_, packet)| Counter::DropNoMemory.discard(packet.skb))?;
        waiting.1 = bytes;
        detour.is_used.store(true, Relaxed);
        drop(waiting);
        self.common.device.schedule_poll(lane);
        Ok(())
    }

    #[cold]
    pub(super) fn send_passed(&self, lane: u16) {
        self.with_burst(lane, |burst| {
            for (address, mut packet) in burst.lane.detour.take().drain() {
                packet.prefers_rc &= self.common.mode() == Mode::Connected;
                if let Err(reason) = burst.resubmit(&address, packet) {
                    self.common.statistics.count(reason);
                }
            }
            Some(())
        });
    }

    /// Drops what no poll will send, once the link is no longer published.
    pub(crate) fn purge_passed(&self) {
        for lane in self.lanes().filter_map(|lane| self.lane(lane)) {
            for (_, packet) in lane.detour.take().drain() {
                self.common
                    .statistics
                    .count_drop(Counter::DropLinkDown, packet.skb);
            }
        }
    }
}
