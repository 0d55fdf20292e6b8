// SPDX-License-Identifier: GPL-2.0

//! The UD queue pair's sending side, which all lanes share.
//!
//! A packet that finds the ring full waits here, and stops its transmit queue. One that stands in
//! for RC must not, since its peer may be dead. It may use only part of the ring, and otherwise
//! waits in its peer's backlog. The peers that wait take turns.

use super::{
    queue::{Backlog, Packet},
    ring::TxRing,
};
use crate::{
    budget::Budget,
    shared::Shared,
    stats::{or_discard, Counter},
};
use core::mem;
use ipoib_proto::{cm::health::REAP_INTERVAL, wire::LinkAddress};
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    prelude::*,
    sync::Arc,
};
use net::{Skb, TxQueue};
use rdma::UdDest;
use sync_ext::{ones, Notify};

/// UD waits for no peer, so this long a silence means that the adapter is stuck.
const STALL_TICKS: u32 = (2000 / REAP_INTERVAL) as u32;

/// A packet that stands in for RC may be added to fewer outstanding ones than this. With the 33
/// fragments of the largest, that leaves a quarter of the smallest ring to other traffic.
const FALLBACK_DEPTH: u32 = 64;

/// The same for a single datagram to a peer that has none waiting, which need not take turns.
const SPARSE_FALLBACK_DEPTH: u32 = 112;

/// However full other traffic keeps the ring, this many may follow once the earlier ones have left.
const FALLBACK_SHARE: u32 = 32;

pub(crate) type UdRing = TxRing<Arc<UdDest>>;

/// A peer's place among those that wait for a turn at the ring, on one lane. It is allocated with
/// the peer, which lends it to the list while it waits.
#[pin_data]
pub(crate) struct Waiter {
    lane: u16,
    pub(crate) peer: LinkAddress,
    #[pin]
    links: ListLinks,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Waiter { untracked; }
}
impl_list_item! {
    impl ListItem<0> for Waiter { using ListLinks { self.links }; }
}

impl Waiter {
    pub(crate) fn new(lane: u16, peer: LinkAddress) -> Result<ListArc<Self>> {
        let waiter = try_pin_init!(Self { lane, peer, links <- ListLinks::new() });
        ListArc::pin_init(waiter, GFP_ATOMIC | __GFP_NOWARN)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UdTxHealth {
    Working,
    /// A send has failed, and those behind it are being flushed.
    Flushing,
    /// They have been, and the queue pair can be made to send again.
    Halted,
    Stalled,
}

pub(crate) struct UdTx {
    /// The interface lends it, from just before the link is published until just after.
    ring: Option<UdRing>,
    /// What did not fit the ring: the rest of a fragmented packet, for one.
    overflow: Backlog<Arc<UdDest>>,
    /// The transmit queues that wait for `overflow` to be empty.
    stopped_lanes: u64,
    /// The peers whose packets wait to stand in for RC, each with the lane that holds them.
    waiters: List<Waiter>,
    /// How many packets have been pushed since the last that stood in for RC.
    since_fallback: usize,
    /// How many have stood in for RC since none of them was waiting to be sent.
    fallback_run: u32,
}

impl UdTx {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            ring: None,
            overflow: Backlog::new(budget),
            stopped_lanes: 0,
            waiters: List::new(),
            since_fallback: 0,
            fallback_run: 0,
        }
    }

    pub(crate) fn install(&mut self, ring: UdRing) {
        self.ring = Some(ring);
    }

    /// Gives the pipe back, drops what waits, and lets the transmit queues go.
    pub(crate) fn remove(&mut self, shared: &Shared) -> Option<UdRing> {
        self.overflow.purge(Counter::DropLinkDown, &shared.stats);
        shared.set_fallback_lane(None);
        self.wake_lanes(shared);
        self.ring.take()
    }

    pub(crate) fn set_qkey(&mut self, qkey: u32) {
        if let Some(ring) = &mut self.ring {
            ring.queue_mut().set_qkey(qkey);
        }
    }

    /// Takes a packet that fits the UD MTU. [`UdTx::post`] must follow.
    #[inline]
    pub(super) fn push(
        &mut self,
        skb: Skb,
        target: Arc<UdDest>,
        is_fallback: bool,
        shared: &Shared,
    ) -> Result<(), Counter> {
        self.since_fallback = self.since_fallback.wrapping_add(1);
        if is_fallback {
            (self.since_fallback, self.fallback_run) = (0, self.fallback_run.saturating_add(1));
        }
        let ring = or_discard!(self.ring.as_mut().ok_or(Counter::DropLinkDown), skb);
        if self.overflow.is_empty() && ring.make_room(&shared.stats) {
            return ring.push(skb, target);
        }
        ring.await_all();
        self.overflow
            .push(Packet::new(skb, false), target, usize::MAX)
    }

    /// Stops `queue` if packets are waiting for room. Returns whether it did.
    #[inline]
    pub(super) fn push_back_on(&mut self, queue: &TxQueue<'_>) -> bool {
        if self.overflow.is_empty() {
            return false;
        }
        self.stopped_lanes |= 1u64.wrapping_shl(queue.index().into());
        queue.stop();
        true
    }

    #[inline]
    pub(super) fn post(&mut self, shared: &Shared) {
        if let Some(ring) = &mut self.ring {
            ring.post(&shared.stats);
        }
    }

    /// Follows an interrupt.
    pub(crate) fn complete(&mut self, shared: &Shared) {
        if let Some(ring) = &mut self.ring {
            ring.reap(&shared.stats);
        }
        self.flush_backlog(shared);
    }

    /// Returns whether another sweep is needed.
    pub(crate) fn reap_tick(&mut self, shared: &Shared) -> bool {
        if let Some(ring) = &mut self.ring {
            ring.reap_tick(&shared.stats);
        }
        self.flush_backlog(shared);
        self.ring.as_ref().is_some_and(|ring| !ring.is_settled())
    }

    fn flush_backlog(&mut self, shared: &Shared) {
        let Some(ring) = &mut self.ring else { return };
        while !self.overflow.is_empty() && ring.make_room(&shared.stats) {
            let Some((packet, target)) = self.overflow.pop() else {
                break;
            };
            if let Err(reason) = ring.push(packet.skb, target) {
                shared.stats.count(reason);
            }
        }
        if !self.overflow.is_empty() || !self.waiters.is_empty() {
            ring.await_all();
        }
        ring.post(&shared.stats);
        if ring.has_failed() || ring.qp().has_failed() {
            shared.notify();
        }
        if self.overflow.is_empty() {
            self.wake_lanes(shared);
        }
        if !self.waiters.is_empty() {
            self.offer_turn(shared);
        }
    }

    fn wake_lanes(&mut self, shared: &Shared) {
        for lane in ones(mem::take(&mut self.stopped_lanes)) {
            shared.device.tx_wake_queue(lane as u16);
        }
    }

    pub(crate) fn health(&mut self, shared: &Shared) -> UdTxHealth {
        let Some(ring) = &mut self.ring else {
            return UdTxHealth::Working;
        };
        if ring.silent_ticks() > STALL_TICKS {
            return UdTxHealth::Stalled;
        }
        if !ring.has_failed() {
            return UdTxHealth::Working;
        }
        ring.post(&shared.stats);
        ring.reap(&shared.stats);
        match ring.is_settled() {
            true => UdTxHealth::Halted,
            false => UdTxHealth::Flushing,
        }
    }

    /// Sends again what was flushed, now that the queue pair can.
    pub(crate) fn resume(&mut self, shared: &Shared) {
        let Some(ring) = &mut self.ring else { return };
        let (mut unsent, later) = (ring.recover(), self.overflow.take());
        shared.stats.add(Counter::Requeued, unsent.len() as u64);
        for (skb, target) in unsent.drain() {
            if let Err(reason) = self
                .overflow
                .push(Packet::new(skb, false), target, usize::MAX)
            {
                shared.stats.count(reason);
            }
        }
        self.overflow.append(later);
        self.flush_backlog(shared);
    }
}

/// Packets that stand in for RC.
impl UdTx {
    /// Whether one may follow now: fewer than `depth` packets are outstanding, or the share is free.
    fn has_room(&mut self, depth: u32, shared: &Shared) -> bool {
        let Some(ring) = &mut self.ring else {
            return false;
        };
        let has_room = ring.make_room(&shared.stats) && self.overflow.is_empty();
        let unsent = (ring.outstanding() as usize).saturating_add(self.overflow.len());
        if unsent <= self.since_fallback {
            self.fallback_run = 0;
        }
        (has_room && ring.outstanding() < depth) || self.fallback_run < FALLBACK_SHARE
    }

    /// Whether a peer may send one now. Unless it `has_turn`, it has none waiting.
    pub(super) fn admits_fallback(
        &mut self,
        has_turn: bool,
        is_one_datagram: bool,
        shared: &Shared,
    ) -> bool {
        match (has_turn, is_one_datagram) {
            (true, _) => self.has_room(FALLBACK_DEPTH, shared),
            (false, true) => self.has_room(SPARSE_FALLBACK_DEPTH, shared),
            (false, false) => self.waiters.is_empty() && self.has_room(FALLBACK_DEPTH, shared),
        }
    }

    /// Has [`UdTx::take_turn`] give `waiter` back to its lane, after those that wait already.
    pub(super) fn await_turn(&mut self, waiter: ListArc<Waiter>, shared: &Shared) {
        self.waiters.push_back(waiter);
        self.flush_backlog(shared);
    }

    /// If there is room, has the first waiter's lane polled, since only that lane can send for it.
    fn offer_turn(&mut self, shared: &Shared) {
        let lane = self.next_lane(shared);
        shared.set_fallback_lane(lane);
        if let Some(lane) = lane {
            shared.device.napi_schedule(lane);
        }
    }

    fn next_lane(&mut self, shared: &Shared) -> Option<u16> {
        let lane = self.waiters.iter().next()?.lane;
        self.has_room(FALLBACK_DEPTH, shared).then_some(lane)
    }

    /// The peer whose turn it is, if it waits on `lane`. [`UdTx::complete`] must follow.
    pub(super) fn take_turn(&mut self, lane: u16, shared: &Shared) -> Option<ListArc<Waiter>> {
        shared.set_fallback_lane(None);
        self.next_lane(shared).filter(|&next| next == lane)?;
        self.waiters.pop_front()
    }
}
