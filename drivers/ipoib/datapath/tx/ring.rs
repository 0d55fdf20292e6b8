// SPDX-License-Identifier: GPL-2.0

//! A send queue, and the choice of when its completions are worth an interrupt.
//!
//! While few packets are outstanding, each is cut loose from its socket and nobody waits for it. It
//! is reaped by a later send, or by the worker's sweep. Beyond that the socket keeps paying for its
//! packets, which slows it down, and the queue asks for interrupts. The same holds for every
//! packet while the port's memory is scarce, so that none stays charged after it has left.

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

/// The most packets that may be outstanding with nobody waiting for them.
const LAZY_LIMIT: u32 = 8;

pub(crate) struct TxRing<A: Addressing> {
    queue: SendQueue<Skb, A>,
    handler: Arc<CqHandler>,
    completions: Completions<A>,
}

/// What completions change.
struct Completions<A> {
    /// Somebody waits for this many of the oldest outstanding packets.
    awaited: u32,
    /// The sweeps that have found packets outstanding since the last completion.
    silent_ticks: u32,
    delivered: u64,
    /// How the first send ended that failed.
    failure: Option<WcStatus>,
    /// The packets that came back through no fault of their own, oldest first.
    unsent: SkbQueue<A>,
    unsent_bytes: usize,
    /// The memory of those, and of the outstanding ones.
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

    #[cold]
    fn lose(&mut self, cause: Counter, skb: Skb, stats: &Stats) {
        self.account.uncharge(skb.truesize() as usize);
        self.account.settle();
        stats.count_drop(cause, skb);
    }
}

impl<A: Addressing> TxRing<A> {
    /// `handler` is what the queue's completions notify.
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

    /// Whether all has been posted, and no completion is to come.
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

    /// How many packets the adapter has sent.
    pub(crate) fn delivered(&self) -> u64 {
        self.completions.delivered
    }

    #[inline]
    pub(super) fn silent_ticks(&self) -> u32 {
        self.completions.silent_ticks
    }

    /// Whether [`TxRing::push`] may be called.
    #[inline(always)]
    pub(super) fn make_room(&mut self, stats: &Stats) -> bool {
        let is_lazy = self.completions.awaited == 0 && self.queue.unposted() == 0;
        if is_lazy && (self.queue.outstanding() >= LAZY_LIMIT || self.queue.is_full()) {
            self.reap(stats);
        }
        !self.queue.is_full() && !self.has_failed()
    }

    /// Chains a packet for the next [`TxRing::post`].
    #[inline(always)]
    pub(super) fn push(&mut self, mut skb: Skb, target: A) -> Result<(), Counter> {
        let limited = skb.limit_frags(self.queue.max_sge());
        or_discard!(limited.map_err(|_| Counter::DropNoMemory), skb);
        let (account, size) = (&mut self.completions.account, skb.truesize() as usize);
        or_discard!(account.charge_in_batches(size), skb);
        skb.tx_timestamp();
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

    /// Asks for interrupts, from the next [`TxRing::post`] until all that is outstanding has
    /// completed.
    #[inline]
    pub(super) fn await_all(&mut self) {
        self.completions.awaited = self.queue.outstanding();
    }

    /// Rings the doorbell, if there is anything to send, and arms the queue if somebody waits.
    #[inline(always)]
    pub(super) fn post(&mut self, stats: &Stats) {
        let refused = |skb, _, _| self.completions.lose(Counter::PostError, skb, stats);
        if self.queue.post(refused).is_err() {
            self.completions.failure.get_or_insert(WcStatus::OtherErr);
            self.completions.awaited = self.completions.awaited.min(self.queue.outstanding());
            // The chain's last request was the signalled one, so those before it may stay for long.
            self.queue.release_senders();
        }
        if self.completions.awaited != 0 && !self.queue.arm() {
            self.handler.notify();
        }
    }

    #[inline(never)]
    pub(crate) fn reap(&mut self, stats: &Stats) {
        let completions = &mut self.completions;
        self.queue
            .reap(|skb, target, status| completions.record(skb, target, status, stats));
        completions.account.settle();
    }

    /// Reaps, and counts the sweep against the queue if packets remain.
    pub(crate) fn reap_tick(&mut self, stats: &Stats) {
        self.reap(stats);
        self.completions.account.drop_slack();
        if !self.is_settled() {
            self.completions.silent_ticks = self.completions.silent_ticks.saturating_add(1);
        }
    }

    /// The memory that its packets take.
    pub(super) fn bytes(&self) -> usize {
        self.completions.account.held()
    }

    /// Says whether the packets' destination is stuck.
    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.completions.account.set_stuck(is_stuck);
    }

    pub(super) fn release_senders(&mut self) {
        self.queue.release_senders();
    }

    /// Forgets a failure, and returns the packets that it left unsent.
    pub(super) fn recover(&mut self) -> SkbQueue<A> {
        let completions = &mut self.completions;
        completions.failure = None;
        completions
            .account
            .uncharge(mem::take(&mut completions.unsent_bytes));
        completions.account.drop_slack();
        mem::take(&mut completions.unsent)
    }

    /// The packets that are lost if the queue ends now.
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
