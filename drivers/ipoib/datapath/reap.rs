// SPDX-License-Identifier: GPL-2.0

//! Keeps the worker's reap tick running for as long as the send queues are in use, and no longer.
//!
//! Most send completions raise no interrupt, so the worker polls the send CQs at a fixed interval.
//! One such round is a reap tick.

use kernel::sync::atomic::{Full, Relaxed};
use sync_ext::{InlineAtomic, Worker};

/// No reap tick is needed.
const CLEAR: u32 = 0;
/// Nothing was sent since the last reap tick began.
const QUIET: u32 = 1;
/// A packet was sent since the last reap tick began.
const ACTIVE: u32 = 2;

/// An atomic flag that says whether the worker must run reap ticks. The `Datapath` owns it.
///
/// A reap tick takes the lock of each send queue after it has called [`ReapPending::begin_tick`],
/// and the transmit path calls [`ReapPending::set`] under that same lock. So no packet is missed:
/// either the tick sees the packet, or the transmit path sees that it must set the flag again.
pub(crate) struct ReapPending(InlineAtomic<u32>);

impl ReapPending {
    pub(super) const fn new() -> Self {
        Self(InlineAtomic::new(CLEAR))
    }

    /// Records that a packet was sent, and wakes the worker if reap ticks had stopped.
    #[inline]
    pub(super) fn set(&self, worker: &Worker) {
        if self.0.load(Relaxed) != ACTIVE && self.0.xchg(ACTIVE, Full) == CLEAR {
            worker.wake();
        }
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.0.load(Relaxed) == CLEAR
    }

    /// Starts a reap tick. Returns whether anything was sent since the previous one began.
    pub(super) fn begin_tick(&self) -> bool {
        self.0.xchg(QUIET, Full) == ACTIVE
    }

    /// Stops the reap ticks, unless [`ReapPending::set`] was called since this tick began.
    pub(super) fn clear(&self) {
        let _ = self.0.cmpxchg(QUIET, CLEAR, Full);
    }
}
