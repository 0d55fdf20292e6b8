// SPDX-License-Identifier: GPL-2.0

//! The UD queue pair's sending side, which all lanes share.
//!
//! A packet that finds the ring full waits here, and stops its transmit queue. One that stands in
//! for RC must not, since its peer may be dead. It may use only part of the ring, and otherwise
//! waits in its peer's backlog. The peers that wait take turns.

use super::{
    backlog::{Backlog, Packet},
    budget::Budget,
    pipe::{Pipe, SWEEP_INTERVAL},
};
use crate::{
    common::Common,
    statistics::{or_discard, Counter},
};
use core::mem;
use ipoib_proto::wire::LinkAddress;
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    prelude::*,
    sync::Arc,
};
use net::{Skb, TxQueue};
use rdma::UdDest;
use sync_ext::{ones, Notify};

/// UD waits for no peer, so this long a silence means that the adapter is stuck.
const STALL_SWEEPS: u32 = (2000 / SWEEP_INTERVAL) as u32;

/// A packet that stands in for RC may be added to fewer outstanding ones than this. With the 33
/// fragments of the largest, that leaves a quarter of the smallest ring to other traffic.
const FALLBACK_DEPTH: u32 = 64;

/// The same for a single datagram to a peer that has none waiting, which need not take turns.
const SPARSE_FALLBACK_DEPTH: u32 = 112;

/// However full other traffic keeps the ring, this many may follow once the earlier ones have left.
const FALLBACK_SHARE: u32 = 32;

pub(crate) type UdPipe = Pipe<Arc<UdDest>>;

/// A peer's place among those that wait for a turn at the ring, on one lane. It is allocated with
/// the peer, which lends it to the list while it waits.
#[pin_data]
pub(super) struct Waiter {
    lane: u16,
    pub(super) peer: LinkAddress,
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
    pub(super) fn new(lane: u16, peer: LinkAddress) -> Result<ListArc<Self>> {
        let waiter = try_pin_init!(Self { lane, peer, links <- ListLinks::new() });
        ListArc::pin_init(waiter, GFP_ATOMIC | __GFP_NOWARN)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OutboxHealth {
    Working,
    /// A send has failed, and those behind it are being flushed.
    Flushing,
    /// They have been, and the queue pair can be made to send again.
    Halted,
    Stalled,
}

pub(crate) struct Outbox {
    /// The interface lends it, from just before the link is published until just after.
    pipe: Option<UdPipe>,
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

impl Outbox {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            pipe: None,
            overflow: Backlog::new(budget),
            stopped_lanes: 0,
            waiters: List::new(),
            since_fallback: 0,
            fallback_run: 0,
        }
    }

    pub(crate) fn install(&mut self, pipe: UdPipe) {
        self.pipe = Some(pipe);
    }

    /// Gives the pipe back, drops what waits, and lets the transmit queues go.
    pub(crate) fn remove(&mut self, common: &Common) -> Option<UdPipe> {
        self.overflow
            .purge(Counter::DropLinkDown, &common.statistics);
        common.set_fallback_lane(None);
        self.wake_lanes(common);
        self.pipe.take()
    }

    pub(crate) fn set_qkey(&mut self, qkey: u32) {
        if let Some(pipe) = &mut self.pipe {
            pipe.queue_mut().set_qkey(qkey);
        }
    }

    /// Takes a packet that fits the UD MTU. [`Outbox::post`] must follow.
    #[inline]
    pub(super) fn push(
        &mut self,
        skb: Skb,
        target: Arc<UdDest>,
        stands_in: bool,
        common: &Common,
    ) -> Result<(), Counter> {
        self.since_fallback = self.since_fallback.wrapping_add(1);
        if stands_in {
            (self.since_fallback, self.fallback_run) = (0, self.fallback_run.saturating_add(1));
        }
        let pipe = or_discard!(self.pipe.as_mut().ok_or(Counter::DropLinkDown), skb);
        if self.overflow.is_empty() && pipe.make_room(&common.statistics) {
            return pipe.push(skb, target);
        }
        pipe.await_all();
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
    pub(super) fn post(&mut self, common: &Common) {
        if let Some(pipe) = &mut self.pipe {
            pipe.post(&common.statistics);
        }
    }

    /// Follows an interrupt.
    pub(super) fn complete(&mut self, common: &Common) {
        if let Some(pipe) = &mut self.pipe {
            pipe.reap(&common.statistics);
        }
        self.pump(common);
    }

    /// Returns whether another sweep is needed.
    pub(super) fn sweep(&mut self, common: &Common) -> bool {
        if let Some(pipe) = &mut self.pipe {
            pipe.sweep(&common.statistics);
        }
        self.pump(common);
        self.pipe.as_ref().is_some_and(|pipe| !pipe.is_settled())
    }

    fn pump(&mut self, common: &Common) {
        let Some(pipe) = &mut self.pipe else { return };
        while !self.overflow.is_empty() && pipe.make_room(&common.statistics) {
            let Some((packet, target)) = self.overflow.pop() else {
                break;
            };
            if let Err(reason) = pipe.push(packet.skb, target) {
                common.statistics.count(reason);
            }
        }
        if !self.overflow.is_empty() || !self.waiters.is_empty() {
            pipe.await_all();
        }
        pipe.post(&common.statistics);
        if pipe.has_failed() || pipe.qp().has_failed() {
            common.notify();
        }
        if self.overflow.is_empty() {
            self.wake_lanes(common);
        }
        if !self.waiters.is_empty() {
            self.offer_turn(common);
        }
    }

    fn wake_lanes(&mut self, common: &Common) {
        for lane in ones(mem::take(&mut self.stopped_lanes)) {
            common.device.tx_wake_queue(lane as u16);
        }
    }

    pub(crate) fn health(&mut self, common: &Common) -> OutboxHealth {
        let Some(pipe) = &mut self.pipe else {
            return OutboxHealth::Working;
        };
        if pipe.silent_sweeps() > STALL_SWEEPS {
            return OutboxHealth::Stalled;
        }
        if !pipe.has_failed() {
            return OutboxHealth::Working;
        }
        pipe.post(&common.statistics);
        pipe.reap(&common.statistics);
        match pipe.is_settled() {
            true => OutboxHealth::Halted,
            false => OutboxHealth::Flushing,
        }
    }

    /// Sends again what was flushed, now that the queue pair can.
    pub(super) fn resume(&mut self, common: &Common) {
        let Some(pipe) = &mut self.pipe else { return };
        let (mut unsent, later) = (pipe.recover(), self.overflow.take());
        common
            .statistics
            .add(Counter::Requeued, unsent.len() as u64);
        for (skb, target) in unsent.drain() {
            if let Err(reason) = self
                .overflow
                .push(Packet::new(skb, false), target, usize::MAX)
            {
                common.statistics.count(reason);
            }
        }
        self.overflow.append(later);
        self.pump(common);
    }
}

/// Packets that stand in for RC.
impl Outbox {
    /// Whether one may follow now: fewer than `depth` packets are outstanding, or the share is free.
    fn has_room(&mut self, depth: u32, common: &Common) -> bool {
        let Some(pipe) = &mut self.pipe else {
            return false;
        };
        let has_room = pipe.make_room(&common.statistics) && self.overflow.is_empty();
        let unsent = (pipe.outstanding() as usize).saturating_add(self.overflow.len());
        if unsent <= self.since_fallback {
            self.fallback_run = 0;
        }
        (has_room && pipe.outstanding() < depth) || self.fallback_run < FALLBACK_SHARE
    }

    /// Whether a peer may send one now. Unless it `has_turn`, it has none waiting.
    pub(super) fn admits_fallback(
        &mut self,
        has_turn: bool,
        is_one_datagram: bool,
        common: &Common,
    ) -> bool {
        match (has_turn, is_one_datagram) {
            (true, _) => self.has_room(FALLBACK_DEPTH, common),
            (false, true) => self.has_room(SPARSE_FALLBACK_DEPTH, common),
            (false, false) => self.waiters.is_empty() && self.has_room(FALLBACK_DEPTH, common),
        }
    }

    /// Has [`Outbox::take_turn`] give `waiter` back to its lane, after those that wait already.
    pub(super) fn await_turn(&mut self, waiter: ListArc<Waiter>, common: &Common) {
        self.waiters.push_back(waiter);
        self.pump(common);
    }

    /// If there is room, has the first waiter's lane polled, since only that lane can send for it.
    fn offer_turn(&mut self, common: &Common) {
        let lane = self.next_lane(common);
        common.set_fallback_lane(lane);
        if let Some(lane) = lane {
            common.device.napi_schedule(lane);
        }
    }

    fn next_lane(&mut self, common: &Common) -> Option<u16> {
        let lane = self.waiters.iter().next()?.lane;
        self.has_room(FALLBACK_DEPTH, common).then_some(lane)
    }

    /// The peer whose turn it is, if it waits on `lane`. [`Outbox::complete`] must follow.
    pub(super) fn take_turn(&mut self, lane: u16, common: &Common) -> Option<ListArc<Waiter>> {
        common.set_fallback_lane(None);
        self.next_lane(common).filter(|&next| next == lane)?;
        self.waiters.pop_front()
    }
}
