// SPDX-License-Identifier: GPL-2.0

//! Accounting for the memory of all outgoing packets that a port's interfaces hold.
//!
//! [`ipoib_proto::budget`] decides how much of that memory each queue may have.

use crate::stats::Counter;
use core::mem;
use ipoib_proto::budget::Usage;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use sync_ext::InlineAtomic;

/// The most that a send queue reserves in advance while memory is plentiful, so that most packets
/// do not write to the counter that all CPUs share.
const BATCH: usize = 128 << 10;

/// A port's limit on transmit memory, and the sums of its [`Account`]s, in bytes. The port's
/// interfaces share it. The sums are atomic, so there is no lock.
pub(crate) struct Budget {
    cap: usize,
    used: InlineAtomic<usize>,
    /// The part of `used` that belongs to queues whose neighbour is making no progress.
    stuck: InlineAtomic<usize>,
}

impl Budget {
    pub(crate) fn new(cap: usize) -> Result<Arc<Self>> {
        let (used, stuck) = (InlineAtomic::new(0), InlineAtomic::new(0));
        Ok(Arc::new(Self { cap, used, stuck }, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn usage(&self) -> Usage {
        Usage {
            cap: self.cap,
            used: self.used.load(Relaxed),
            stuck: self.stuck.load(Relaxed),
        }
    }
}

/// One queue's share of a [`Budget`]. The send queue or backlog owns it, and that queue's lock
/// guards it. Dropping the account returns its share to the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    /// The memory of the queue's packets.
    held: usize,
    /// The bytes that this account has taken from the budget, which are at least `held`.
    reserved: usize,
    /// How far `reserved` may stay above `held`.
    slack: usize,
    is_stuck: bool,
}

impl Account {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            budget: budget.clone(),
            held: 0,
            reserved: 0,
            slack: 0,
            is_stuck: false,
        }
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    /// Adds `bytes`, unless that would exceed the port's cap.
    pub(crate) fn charge(&mut self, bytes: usize) -> Result<(), Counter> {
        self.reserve(bytes, 0)
    }

    /// Like [`Account::charge`], but reserves up to [`BATCH`] bytes in advance while memory is
    /// plentiful. The queue must call [`Account::drop_slack`] before it goes idle.
    #[inline(always)]
    pub(crate) fn charge_in_batches(&mut self, bytes: usize) -> Result<(), Counter> {
        let held = self.held.wrapping_add(bytes);
        if held > self.reserved {
            // The advance starts at a few packets and doubles, so that hundreds of lightly used
            // queues do not make memory look scarce.
            let batch = bytes.saturating_mul(8).max(self.slack.saturating_mul(2));
            return self.reserve(bytes, batch.min(BATCH));
        }
        self.held = held;
        Ok(())
    }

    #[inline(never)]
    fn reserve(&mut self, bytes: usize, batch: usize) -> Result<(), Counter> {
        self.slack = if self.budget.usage().is_low() {
            batch
        } else {
            0
        };
        let held = self.held.saturating_add(bytes);
        let more = held
            .saturating_add(self.slack)
            .saturating_sub(self.reserved);
        if self
            .budget
            .used
            .fetch_add(more, Relaxed)
            .saturating_add(more)
            > self.budget.cap
        {
            self.budget.used.fetch_sub(more, Relaxed);
            return Err(Counter::DropQueueFull);
        }
        if self.is_stuck {
            self.budget.stuck.add(more, Relaxed);
        }
        (self.held, self.reserved) = (held, self.reserved.saturating_add(more));
        Ok(())
    }

    /// Whether memory was plentiful when [`Account::charge_in_batches`] last had to reserve more.
    #[inline]
    pub(crate) fn has_slack(&self) -> bool {
        self.slack != 0
    }

    /// Subtracts `bytes` from the account. The budget gets them back at the next
    /// [`Account::settle`].
    #[inline]
    pub(crate) fn uncharge(&mut self, bytes: usize) {
        self.held = self.held.saturating_sub(bytes);
    }

    /// Returns to the budget whatever is reserved beyond the queue's packets and its slack.
    #[inline]
    pub(crate) fn settle(&mut self) {
        let excess = self
            .reserved
            .saturating_sub(self.held.wrapping_add(self.slack));
        if excess != 0 {
            if self.is_stuck {
                self.budget.stuck.fetch_sub(excess, Relaxed);
            }
            self.budget.used.fetch_sub(excess, Relaxed);
            self.reserved = self.reserved.saturating_sub(excess);
        }
    }

    /// Returns to the budget everything that was reserved in advance.
    pub(crate) fn drop_slack(&mut self) {
        self.slack = 0;
        self.settle();
    }

    /// Records whether the queue's neighbour is stuck, that is, making no progress.
    #[inline]
    pub(crate) fn set_stuck(&mut self, is_stuck: bool) {
        match (mem::replace(&mut self.is_stuck, is_stuck), is_stuck) {
            (false, true) => self.budget.stuck.add(self.reserved, Relaxed),
            (true, false) => drop(self.budget.stuck.fetch_sub(self.reserved, Relaxed)),
            _ => {}
        }
    }

    /// Moves all that is charged to a new account.
    pub(crate) fn take(&mut self) -> Self {
        let mut empty = Self::new(&self.budget);
        empty.is_stuck = self.is_stuck;
        mem::replace(self, empty)
    }

    /// Undoes [`Account::take`].
    pub(crate) fn merge(&mut self, mut other: Self) {
        other.set_stuck(self.is_stuck);
        self.held = self.held.saturating_add(mem::take(&mut other.held));
        self.reserved = self.reserved.saturating_add(mem::take(&mut other.reserved));
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.held = 0;
        self.drop_slack();
    }
}
