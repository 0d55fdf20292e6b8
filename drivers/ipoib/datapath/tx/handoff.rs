// SPDX-License-Identifier: GPL-2.0

//! Packets that one lane hands to another, because it shares the other lane's connection to a peer.
//!
//! A lane must not take another lane's transmit lock while it holds its own. So it queues the
//! packets, and the other lane's NAPI poll sends them.

use super::queue::{Backlog, Packet};
use crate::{
    budget::Budget,
    datapath::Datapath,
    stats::{or_discard, Counter},
};
use ipoib_proto::{mtu::Mode, wire::LinkAddress};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use sync_ext::{new_spinlock_bh, InlineAtomic, SpinLockBh};

/// The memory that may wait for one lane's next poll.
const HANDOFF_LIMIT: usize = 16 << 20;

/// The packets that other lanes have queued for one lane to send, each with its peer's address.
///
/// The lane that will send them owns the queue, and the spinlock in `waiting` guards it.
#[pin_data]
pub(crate) struct Handoff {
    /// `waiting` has packets. NAPI reads this without taking the lock.
    is_used: InlineAtomic<bool>,
    #[pin]
    waiting: SpinLockBh<Backlog<LinkAddress>>,
}

impl Handoff {
    pub(crate) fn new(budget: &Arc<Budget>) -> impl PinInit<Self> + '_ {
        pin_init!(Self {
            is_used: InlineAtomic::new(false),
            waiting <- new_spinlock_bh!(Backlog::new(budget)),
        })
    }

    #[inline]
    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    fn take(&self) -> Backlog<LinkAddress> {
        let mut waiting = self.waiting.lock();
        self.is_used.store(false, Relaxed);
        waiting.take()
    }
}

impl Datapath {
    /// Queues `packet` for `lane` to send, and schedules that lane's NAPI.
    pub(super) fn hand_off(
        &self,
        lane: u16,
        address: LinkAddress,
        packet: Packet,
    ) -> Result<(), Counter> {
        let handoff =
            &or_discard!(self.lane(lane).ok_or(Counter::DropLinkDown), packet.skb).handoff;
        let mut waiting = handoff.waiting.lock();
        waiting.push(packet, address, HANDOFF_LIMIT)?;
        handoff.is_used.store(true, Relaxed);
        drop(waiting);
        self.shared.device.napi_schedule(lane);
        Ok(())
    }

    /// Sends the packets that other lanes have queued for `lane`. Called from its NAPI poll.
    #[cold]
    pub(crate) fn send_handed_off(&self, lane: u16) {
        self.with_tx_ctx(lane, |ctx| {
            let mut handed_off = ctx.lane.handoff.take();
            while let Some((mut packet, address)) = handed_off.pop() {
                packet.prefers_rc &= self.shared.mode() == Mode::Connected;
                if let Err(reason) = ctx.resubmit(&address, packet) {
                    self.shared.stats.count(reason);
                }
            }
            Some(())
        });
    }

    /// Drops the handed-off packets, which no poll will send now, and wakes the throttled transmit
    /// queues. Called once the `Datapath` is no longer published.
    pub(crate) fn release_lanes(&self) {
        for lane in self.lanes() {
            self.with_tx_ctx(lane, |ctx| {
                ctx.lane
                    .handoff
                    .take()
                    .purge(Counter::DropLinkDown, ctx.stats());
                ctx.unthrottle();
                Some(())
            });
        }
    }
}
