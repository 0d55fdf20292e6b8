// SPDX-License-Identifier: GPL-2.0

//! Packets that a lane passes to another, whose connection to their peer it shares.
//!
//! No lane may take another's transmit lock while it holds its own, so the other's NAPI sends them.

use super::{
    backlog::{Backlog, Packet},
    budget::Budget,
    link::Link,
};
use crate::statistics::{or_discard, Counter};
use ipoib_proto::{mtu::Mode, wire::LinkAddress};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use sync_ext::{new_spinlock_bh, InlineAtomic, SpinLockBh};

/// The memory that may wait for one lane's next poll.
const DETOUR_LIMIT: usize = 16 << 20;

/// What other lanes have passed to one.
#[pin_data]
pub(super) struct Detour {
    is_used: InlineAtomic<bool>,
    #[pin]
    waiting: SpinLockBh<Backlog<LinkAddress>>,
}

impl Detour {
    pub(super) fn new(budget: &Arc<Budget>) -> impl PinInit<Self> + '_ {
        pin_init!(Self {
            is_used: InlineAtomic::new(false),
            waiting <- new_spinlock_bh!(Backlog::new(budget)),
        })
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    fn take(&self) -> Backlog<LinkAddress> {
        let mut waiting = self.waiting.lock();
        self.is_used.store(false, Relaxed);
        waiting.take()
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
        waiting.push(packet, address, DETOUR_LIMIT)?;
        detour.is_used.store(true, Relaxed);
        drop(waiting);
        self.common.device.napi_schedule(lane);
        Ok(())
    }

    #[cold]
    pub(super) fn send_passed(&self, lane: u16) {
        self.with_burst(lane, |burst| {
            let mut passed = burst.lane.detour.take();
            while let Some((mut packet, address)) = passed.pop() {
                packet.prefers_rc &= self.common.mode() == Mode::Connected;
                if let Err(reason) = burst.resubmit(&address, packet) {
                    self.common.statistics.count(reason);
                }
            }
            Some(())
        });
    }

    /// Drops what no poll will send and lets the transmit queues go, once the link is no longer
    /// published.
    pub(crate) fn release_lanes(&self) {
        for lane in self.lanes() {
            self.with_burst(lane, |burst| {
                burst
                    .lane
                    .detour
                    .take()
                    .purge(Counter::DropLinkDown, burst.statistics());
                burst.unthrottle();
                Some(())
            });
        }
    }
}
