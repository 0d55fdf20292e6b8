// SPDX-License-Identifier: GPL-2.0

//! A limit on how often something may happen.

use kernel::sync::atomic::{Atomic, Relaxed};

/// Allows a burst of events in each interval. Works in any context.
///
/// Unlike `struct ratelimit_state` it has a `const` constructor and needs no pinning.
pub struct RateLimit {
    interval_ms: u64,
    burst: u64,
    window_end_ms: Atomic<u64>,
    used: Atomic<u64>,
}

impl RateLimit {
    /// Allows `burst` events every `interval_ms` milliseconds.
    pub const fn new(interval_ms: u64, burst: u64) -> Self {
        Self {
            interval_ms,
            burst,
            window_end_ms: Atomic::new(0),
            used: Atomic::new(0),
        }
    }

    /// The kernel's usual limit for log messages: ten in five seconds.
    pub const fn for_log() -> Self {
        Self::new(5000, 10)
    }

    /// Records an event, and says whether it is within the limit.
    pub fn allow(&self) -> bool {
        self.allow_at(crate::now_ms())
    }

    pub(crate) fn allow_at(&self, now_ms: u64) -> bool {
        let end = self.window_end_ms.load(Relaxed);
        let next_end = now_ms.saturating_add(self.interval_ms);
        if now_ms >= end && self.window_end_ms.cmpxchg(end, next_end, Relaxed).is_ok() {
            self.used.store(0, Relaxed);
        }
        self.used.fetch_add(1, Relaxed) < self.burst
    }
}
