// SPDX-License-Identifier: GPL-2.0

//! Keeps the worker sweeping the send queues for as long as they are in use, and no longer.

use kernel::sync::atomic::{Full, Relaxed};
use sync_ext::{InlineAtomic, Worker};

const CLEAR: u32 = 0;
/// Nothing was sent since the last sweep began.
const QUIET: u32 = 1;
const ACTIVE: u32 = 2;

/// A sweep takes the lock of each queue after [`ReapPending::begin_tick`], and a sender beats under that
/// lock. So either the sweep sees the packet, or the sender sees that it must beat again.
pub(crate) struct ReapPending(InlineAtomic<u32>);

impl ReapPending {
    pub(super) const fn new() -> Self {
        Self(InlineAtomic::new(CLEAR))
    }

    #[inline]
    pub(super) fn set(&self, worker: &Worker) {
        if self.0.load(Relaxed) != ACTIVE && self.0.xchg(ACTIVE, Full) == CLEAR {
            worker.wake();
        }
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.0.load(Relaxed) == CLEAR
    }

    /// Returns whether anything was sent since the last sweep.
    pub(super) fn begin_tick(&self) -> bool {
        self.0.xchg(QUIET, Full) == ACTIVE
    }

    /// Has no effect if there was a beat since the sweep began.
    pub(super) fn clear(&self) {
        let _ = self.0.cmpxchg(QUIET, CLEAR, Full);
    }
}
