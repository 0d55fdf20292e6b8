// SPDX-License-Identifier: GPL-2.0

//! A QP's send queue: how much it may have in flight, and when its completions are worth an
//! interrupt.
//!
//! While few sends are outstanding, the CQ is not armed. A later send or the worker's reap tick
//! polls the completion. With more outstanding, the CQ is armed, and one send at a time is timed
//! for the ring's [`Limit`].
//!
//! Each skb is orphaned when it is posted, since TCP allows a socket only a millisecond of data
//! below it, and a completion takes a round trip. While the port's memory is scarce, skbs stay
//! charged to their socket instead, which slows the socket down.

use crate::{
    budget::{Account, Budget},
    shared::CqHandler,
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use ipoib_proto::{
    backpressure::FullRing,
    cm::health::{expected_ticks, has_held_queue_too_long, is_stalled},
    inflight::{Limit, Sample},
    Micros,
};
use kernel::{prelude::*, sync::Arc};
use net::{Skb, SkbQueue};
use rdma::{Addressing, Qp, SendQueue, WcStatus};
use sync_ext::{now_us, Notify};

/// The most sends that may be outstanding without the CQ being armed.
const LAZY_LIMIT: u32 = 8;

/// A round trip above this is measured again with the next send. It may come from a lost message,
/// and it delays noticing a dead peer.
const LONG_ROUND_TRIP: Micros = 10_000;

/// The send queue of one QP, with its send CQ and the skbs in flight.
///
/// `A` is the address that each send needs: `()` on RC, and the AH and remote QP on UD. While a
/// ring is in the packet path, an `RcTx` owns it under its lane's transmit lock, or the `UdTx`
/// under the `ud_tx` spinlock. At other times the control path owns it, under the control mutex.
pub(crate) struct TxRing<A: Addressing> {
    queue: SendQueue<Skb, A>,
    handler: Arc<CqHandler>,
    completions: Completions<A>,
    limit: Limit,
    /// [`LAZY_LIMIT`], or less with a low `limit`. It is 0 at first, so that the first send is
    /// timed.
    lazy_limit: u32,
    timed: Option<Timed>,
}

/// A send whose completion time is being measured.
struct Timed {
    /// The value of [`Completions::delivered`] once it has completed.
    delivered: u64,
    in_flight: u32,
    posted_at: Micros,
}

/// The part of a [`TxRing`] that send completions update. It is a separate struct so that it can be
/// borrowed while the queue is polled.
struct Completions<A> {
    /// The CQ is kept armed until this many of the oldest outstanding sends have completed.
    awaited: u32,
    /// How many reap ticks have found sends outstanding since the last completion.
    silent_ticks: u32,
    /// How many sends have succeeded.
    delivered: u64,
    /// The status of the first send that failed.
    failure: Option<WcStatus>,
    /// The packets whose send failed for a reason other than the packet itself, oldest first. They
    /// can be sent again.
    unsent: SkbQueue<A>,
    unsent_bytes: usize,
    /// The budget's charge for the unsent packets and the outstanding ones.
    account: Account,
}

impl<A> Completions<A> {
    #[inline]
    fn record(&mut self, skb: Skb, target: A, status: WcStatus, stats: &Stats) {
        self.awaited = self.awaited.saturating_sub(1);
        self.silent_ticks = 0;
        if status == WcStatus::Success {
            self.delivered = self.delivered.wrapping_add(1);
            self.account.uncharge(skb.truesize() as usize);
            skb.consume();
        } else {
            self.record_failure(skb, target, status, stats);
        }
    }

    #[cold]
    fn record_failure(&mut self, skb: Skb, target: A, status: WcStatus, stats: &Stats) {
        self.failure.get_or_insert(status);
        match status {
            WcStatus::RetryExcErr => stats.count(Counter::RetryError),
            WcStatus::RnrRetryExcErr => stats.count(Counter::RnrError),
            // The packet itself may be the cause, and would fail again.
            WcStatus::OtherErr => return self.lose(Counter::SendError, skb, stats),
            WcStatus::WrFlushErr | WcStatus::Success => {}
        }
        self.unsent_bytes = self.unsent_bytes.saturating_add(skb.truesize() as usize);
        self.unsent.queue_tail(skb, target);
    }

    /// Drops a packet that will not be sent again, and releases its charge.
    #[cold]
    fn lose(&mut self, cause: Counter, skb: Skb, stats: &Stats) {
        self.account.uncharge(skb.truesize() as usize);
        self.account.settle();
        stats.count_drop(cause, skb);
    }
}

impl<A: Addressing> TxRing<A> {
    /// `handler` is the completion handler of the queue's CQ.
    pub(crate) fn new(
        queue: SendQueue<Skb, A>,
        handler: Arc<CqHandler>,
        budget: &Arc<Budget>,
    ) -> Self {
        let completions = Completions {
            awaited: 0,
            silent_ticks: 0,
            delivered: 0,
            failure: None,
            unsent: SkbQueue::default(),
            unsent_bytes: 0,
            account: Account::new(budget),
        };
        Self {
            limit: Limit::new(queue.depth()),
            queue,
            handler,
            completions,
            lazy_limit: 0,
            timed: None,
        }
    }

    /// Gives a new connection's ring a first estimate of how long a send takes, and keeps one entry
    /// for [`TxRing::has_spare_entry`].
    pub(crate) fn assume_round_trip(&mut self, round_trip: Micros) {
        self.limit = Limit::new(self.queue.depth().saturating_sub(1).max(1));
        self.limit.assume(round_trip);
    }

    pub(crate) fn qp(&self) -> &Arc<Qp> {
        self.queue.qp()
    }

    pub(super) fn max_sge(&self) -> u32 {
        self.queue.max_sge()
    }

    pub(crate) fn outstanding(&self) -> u32 {
        self.queue.outstanding()
    }

    /// Whether every work request has been posted, and no completion is still expected.
    pub(crate) fn is_settled(&self) -> bool {
        self.queue.unposted() == 0 && !self.queue.expects_completion()
    }

    /// Whether a send has failed, after which the adapter flushes the others.
    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.completions.failure.is_some()
    }

    pub(crate) fn failure(&self) -> Option<WcStatus> {
        self.completions.failure
    }

    /// How many sends have completed successfully.
    pub(crate) fn delivered(&self) -> u64 {
        self.completions.delivered
    }

    /// The reap ticks without a completion, beyond those that the round trip explains.
    #[inline]
    pub(super) fn silent_ticks(&self) -> u32 {
        match self.completions.silent_ticks {
            0 => 0,
            ticks => ticks.saturating_sub(expected_ticks(self.limit.round_trip())),
        }
    }

    /// Describes the ring while this many packets are `waiting` for it.
    pub(super) fn full(&self, waiting: u32) -> FullRing {
        FullRing {
            round_trip: self.limit.round_trip(),
            limit: self.limit.settled_packets(),
            waiting,
        }
    }

    /// Whether slow completions have cut the [`Limit`]. A reap tick that finds no send outstanding
    /// lifts it again.
    pub(super) fn is_limited(&self) -> bool {
        self.limit.is_cut()
    }

    /// Whether the ring has been silent for too long to stop a transmit queue.
    pub(super) fn is_too_silent(&self) -> bool {
        is_stalled(self.silent_ticks()) || has_held_queue_too_long(self.completions.silent_ticks)
    }

    /// Polls the CQ if unawaited sends have piled up. Returns whether [`TxRing::push`] may be
    /// called.
    #[inline(always)]
    pub(super) fn make_room(&mut self, stats: &Stats) -> bool {
        if self.queue.outstanding() < self.lazy_limit {
            return !self.has_failed();
        }
        if self.completions.awaited == 0 && self.queue.unposted() == 0 {
            self.reap(stats);
        }
        self.queue.outstanding() < self.limit.packets() && !self.has_failed()
    }

    /// Whether one more packet may be pushed, although [`TxRing::make_room`] has found no room.
    pub(super) fn has_spare_entry(&self) -> bool {
        let most = self
            .limit
            .settled_packets()
            .saturating_add(1)
            .min(self.queue.depth());
        self.queue.outstanding() < most && !self.has_failed()
    }

    /// Adds a work request for `skb` to the chain that the next [`TxRing::post`] posts.
    #[inline(always)]
    pub(super) fn push(&mut self, mut skb: Skb, target: A) -> Result<(), Counter> {
        let limited = skb.limit_frags(self.queue.max_sge());
        or_discard!(limited.map_err(|_| Counter::DropNoMemory), skb);
        let (account, size) = (&mut self.completions.account, skb.truesize() as usize);
        or_discard!(account.charge_in_batches(size), skb);
        skb.tx_timestamp(self.handler.device());
        let is_awaited =
            self.queue.outstanding() >= self.lazy_limit || !account.has_slack() || skb.is_zcopy();
        if !is_awaited || (account.has_slack() && !skb.is_in_tx_ring()) {
            skb.orphan();
        }
        self.queue.push(skb, target).map_err(|error| {
            account.uncharge(size);
            account.drop_slack();
            match error {
                EINVAL | EOPNOTSUPP => Counter::DropMalformed,
                EMSGSIZE => Counter::DropTooBig,
                _ => Counter::DropNoMemory,
            }
        })?;
        if is_awaited {
            self.await_all();
        }
        Ok(())
    }

    /// Has the CQ armed, from the next [`TxRing::post`] until all the sends that are outstanding
    /// now have completed.
    #[inline]
    pub(super) fn await_all(&mut self) {
        self.completions.awaited = self.queue.outstanding();
    }

    /// Posts the chained work requests, if any, which rings the doorbell. Arms the CQ if a
    /// completion is awaited.
    #[inline(always)]
    pub(super) fn post(&mut self, stats: &Stats) {
        if self.completions.awaited != 0 && self.timed.is_none() && self.queue.unposted() != 0 {
            self.start_timing();
        }
        let refused = |skb, _, _| self.completions.lose(Counter::PostError, skb, stats);
        if self.queue.post(refused).is_err() {
            self.completions.failure.get_or_insert(WcStatus::OtherErr);
            self.completions.awaited = self.completions.awaited.min(self.queue.outstanding());
            // Only the chain's last request was signalled, so those that were posted before it may
            // not complete for a long time. Orphan them, so that their sockets can go on.
            self.queue.orphan_all();
        }
        if self.completions.awaited != 0 && !self.queue.arm() {
            self.handler.notify();
        }
    }

    /// Times the last send of the chain that is about to be posted, which is always signalled.
    #[inline(never)]
    fn start_timing(&mut self) {
        self.await_all();
        let in_flight = self.queue.outstanding();
        self.timed = Some(Timed {
            delivered: self.completions.delivered.wrapping_add(in_flight.into()),
            in_flight,
            posted_at: now_us(),
        });
    }

    fn follow_limit(&mut self) {
        self.lazy_limit = match self.limit.round_trip() > LONG_ROUND_TRIP {
            true => 0,
            false => LAZY_LIMIT.min(self.limit.packets().saturating_sub(1)),
        };
    }

    /// Polls the send CQ. Frees the skbs that were sent, and keeps those that can be sent again.
    #[inline(never)]
    pub(crate) fn reap(&mut self, stats: &Stats) {
        let completions = &mut self.completions;
        self.queue
            .reap(|skb, target, status| completions.record(skb, target, status, stats));
        completions.account.settle();
        if let Some(timed) = self
            .timed
            .take_if(|timed| completions.delivered >= timed.delivered)
        {
            self.limit.record(Sample {
                in_flight: timed.in_flight,
                delay: now_us().saturating_sub(timed.posted_at),
            });
            self.follow_limit();
        }
    }

    /// Polls the send CQ for a reap tick, and counts the tick as silent if sends remain.
    pub(crate) fn reap_tick(&mut self, stats: &Stats) {
        let was_idle = self.outstanding() == 0;
        self.reap(stats);
        self.completions.account.drop_slack();
        if was_idle && self.delivered() != 0 {
            self.limit.reset();
            self.follow_limit();
        }
        if !self.is_settled() {
            self.completions.silent_ticks = self.completions.silent_ticks.saturating_add(1);
        }
    }

    /// The memory that the ring's packets take.
    pub(super) fn bytes(&self) -> usize {
        self.completions.account.held()
    }

    /// Tells the budget whether the neighbour that these packets are for is stuck.
    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.completions.account.set_stuck(is_stuck);
    }

    /// Orphans the outstanding skbs, so that their sockets can go on sending.
    pub(super) fn orphan_all(&mut self) {
        self.queue.orphan_all();
    }

    /// Clears the recorded failure, and returns the packets that it left unsent.
    pub(super) fn recover(&mut self) -> SkbQueue<A> {
        let completions = &mut self.completions;
        (completions.failure, self.timed) = (None, None);
        completions
            .account
            .uncharge(mem::take(&mut completions.unsent_bytes));
        completions.account.drop_slack();
        mem::take(&mut completions.unsent)
    }

    /// How many packets would be lost if the ring were destroyed now.
    pub(crate) fn stranded(&self) -> u64 {
        u64::from(self.outstanding()).saturating_add(self.completions.unsent.len() as u64)
    }

    pub(super) fn queue_mut(&mut self) -> &mut SendQueue<Skb, A> {
        &mut self.queue
    }

    pub(crate) fn into_queue(self) -> SendQueue<Skb, A> {
        self.queue
    }
}
