// SPDX-License-Identifier: GPL-2.0

//! The sending side of the UD QP, which all lanes share.
//!
//! A packet that finds the ring full waits in an overflow queue, and stops its transmit queue. A
//! fallback packet, which prefers RC but has no connection, must not stop the queue, since its peer
//! may be dead. Fallback packets may therefore use only part of the ring, and otherwise wait in
//! their peer's backlog. The waiting peers take turns.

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

/// The reap ticks without a completion after which the adapter counts as stuck. A UD send waits for
/// no peer, so nothing else explains so long a silence.
const STALL_TICKS: u32 = (2000 / REAP_INTERVAL) as u32;

/// A fallback packet may be added while fewer sends than this are outstanding. Even with the 33
/// fragments of the largest packet, that leaves a quarter of the smallest ring to other traffic.
const FALLBACK_DEPTH: u32 = 64;

/// Replaces [`FALLBACK_DEPTH`] for a single datagram to a peer that has no packets waiting. Such a
/// datagram need not wait for a turn.
const SPARSE_FALLBACK_DEPTH: u32 = 112;

/// However full other traffic keeps the ring, this many fallback packets may be added once the
/// earlier fallback packets have been sent.
const FALLBACK_SHARE: u32 = 32;

/// The UD QP's send queue. Each send holds a reference to its AH.
pub(crate) type UdRing = TxRing<Arc<UdDest>>;

/// A node in the list of peers that wait for a turn at the UD ring.
///
/// One is allocated for each lane when a neighbour is created. The lane's `NeighTx` owns it, and
/// lends it to the [`UdTx`]'s list, under the `ud_tx` spinlock, while the peer waits.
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

/// The state of the UD send queue, from which the worker decides whether to recover or restart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UdTxHealth {
    /// No send has failed.
    Working,
    /// A send has failed, and those behind it are being flushed.
    Flushing,
    /// The flush has finished, and the QP can be recovered from the SQE state.
    Halted,
    /// Sends have not completed for more than [`STALL_TICKS`] reap ticks.
    Stalled,
}

/// The sending side of the UD QP: its ring, and the packets and peers that wait for room in it.
///
/// The `Datapath` owns it, behind the `ud_tx` spinlock. That lock nests inside a transmit lock.
pub(crate) struct UdTx {
    /// The control path's `UdQp` lends the ring, from just before the `Datapath` is published until
    /// just after it is withdrawn.
    ring: Option<UdRing>,
    /// The packets that did not fit the ring, such as the remaining fragments of a large packet.
    overflow: Backlog<Arc<UdDest>>,
    /// A bit for each transmit queue that is stopped until `overflow` is empty.
    stopped_lanes: u64,
    /// The peers that have fallback packets waiting, each with the lane that holds the packets.
    waiters: List<Waiter>,
    /// How many packets have been pushed since the last fallback packet.
    since_fallback: usize,
    /// How many fallback packets have been pushed since the ring and `overflow` last held none.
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

    /// Gives the ring back, drops the packets in `overflow`, and wakes the stopped transmit queues.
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

    /// Adds a packet that fits the UD MTU to the ring, or to `overflow` if there is no room.
    /// [`UdTx::post`] must follow.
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

    /// Polls the send CQ, and sends what was waiting for room. Called from NAPI, after a CQ
    /// interrupt or a round of fallback turns.
    pub(crate) fn complete(&mut self, shared: &Shared) {
        if let Some(ring) = &mut self.ring {
            ring.reap(&shared.stats);
        }
        self.send_backlog(shared);
    }

    /// Does the work of [`UdTx::complete`] for a reap tick. Returns whether another tick is needed.
    pub(crate) fn reap_tick(&mut self, shared: &Shared) -> bool {
        if let Some(ring) = &mut self.ring {
            ring.reap_tick(&shared.stats);
        }
        self.send_backlog(shared);
        self.ring
            .as_ref()
            .is_some_and(|ring| !ring.is_settled() || ring.is_limited())
    }

    /// Moves packets from `overflow` to the ring and posts them. Then, as room allows, wakes the
    /// stopped transmit queues and offers the first waiting peer its turn.
    fn send_backlog(&mut self, shared: &Shared) {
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

    /// Checks the send queue for the worker. After a failure this also polls the flushed sends.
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

    /// Sends the flushed packets again, ahead of `overflow`, once the QP has left the SQE state.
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
        self.send_backlog(shared);
    }
}

/// Sharing the ring among fallback packets.
impl UdTx {
    /// Whether a fallback packet may be added now: either fewer than `depth` sends are outstanding,
    /// or [`FALLBACK_SHARE`] is not used up.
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

    /// Whether a peer may send a fallback packet now. A peer that asks without `has_turn` has no
    /// packets waiting.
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

    /// Queues `waiter` behind the peers that wait already. [`UdTx::take_turn`] later gives it back
    /// to its lane.
    pub(super) fn await_turn(&mut self, waiter: ListArc<Waiter>, shared: &Shared) {
        self.waiters.push_back(waiter);
        self.send_backlog(shared);
    }

    /// If there is room, schedules NAPI on the first waiter's lane, since only that lane can send
    /// the waiter's packets.
    fn offer_turn(&mut self, shared: &Shared) {
        let lane = self.next_lane(shared);
        shared.set_fallback_lane(lane);
        if let Some(lane) = lane {
            shared.device.napi_schedule(lane);
        }
    }

    /// The first waiter's lane, if there is room for a fallback packet.
    fn next_lane(&mut self, shared: &Shared) -> Option<u16> {
        let lane = self.waiters.iter().next()?.lane;
        self.has_room(FALLBACK_DEPTH, shared).then_some(lane)
    }

    /// Dequeues the peer whose turn it is, if it waits on `lane` and there is room.
    /// [`UdTx::complete`] must follow.
    pub(super) fn take_turn(&mut self, lane: u16, shared: &Shared) -> Option<ListArc<Waiter>> {
        shared.set_fallback_lane(None);
        self.next_lane(shared).filter(|&next| next == lane)?;
        self.waiters.pop_front()
    }
}
