// SPDX-License-Identifier: GPL-2.0

//! A QP's send queue, and the choice of when its completions are worth an interrupt.
//!
//! While few sends are outstanding, each skb is orphaned and the CQ is not armed. A later send or
//! the worker's reap tick polls the completion. With more outstanding, skbs stay charged to their
//! socket, which slows the socket down, and the CQ is armed. Every skb is treated in that second
//! manner while the port's memory is scarce, so that none stays charged after it has been sent.

use crate::{
    budget::{Account, Budget},
    shared::CqHandler,
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use kernel::{prelude::*, sync::Arc};
use net::{Skb, SkbQueue};
use rdma::{Addressing, Qp, SendQueue, WcStatus};
use sync_ext::Notify;

/// The most sends that may be outstanding without the CQ being armed.
const LAZY_LIMIT: u32 = 8;

/// The send queue of one QP, with its send CQ and the skbs in flight.
///
/// `A` is the address that each send needs: `()` on RC, and the AH and remote QP on UD. While a
/// ring is in the packet path, an `RcTx` owns it under its lane's transmit lock, or the `UdTx`
/// under the `ud_tx` spinlock. At other times the control path owns it, under the control mutex.
pub(crate) struct TxRing<A: Addressing> {
    queue: SendQueue<Skb, A>,
    handler: Arc<CqHandler>,
    completions: Completions<A>,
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
            queue,
            handler,
            completions,
        }
    }

    pub(crate) fn qp(&self) -> &Arc<Qp> {
        self.queue.qp()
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

    #[inline]
    pub(super) fn silent_ticks(&self) -> u32 {
        self.completions.silent_ticks
    }

    /// Polls the CQ if unawaited sends have piled up. Returns whether [`TxRing::push`] may be
    /// called.
    #[inline(always)]
    pub(super) fn make_room(&mut self, stats: &Stats) -> bool {
        let is_lazy = self.completions.awaited == 0 && self.queue.unposted() == 0;
        if is_lazy && (self.queue.outstanding() >= LAZY_LIMIT || self.queue.is_full()) {
            self.reap(stats);
        }
        !self.queue.is_full() && !self.has_failed()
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
            self.queue.outstanding() >= LAZY_LIMIT || !account.has_slack() || skb.is_zcopy();
        if !is_awaited {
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

    /// Polls the send CQ. Frees the skbs that were sent, and keeps those that can be sent again.
    #[inline(never)]
    pub(crate) fn reap(&mut self, stats: &Stats) {
        let completions = &mut self.completions;
        self.queue
            .reap(|skb, target, status| completions.record(skb, target, status, stats));
        completions.account.settle();
    }

    /// Polls the send CQ for a reap tick, and counts the tick as silent if sends remain.
    pub(crate) fn reap_tick(&mut self, stats: &Stats) {
        self.reap(stats);
        self.completions.account.drop_slack();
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
        completions.failure = None;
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
