// SPDX-License-Identifier: GPL-2.0

//! How soon an interface rebuilds its queues after they have failed.

use super::Backoff;
use crate::Millis;

/// Queues that have worked for this long are rebuilt at once.
pub const STABLE_AGE: Millis = 2000;

/// The longest delay. It is short, since the interface has no carrier meanwhile.
pub const LONGEST_DELAY: Millis = 800;

/// The restart schedule of one interface. The driver's `Control` owns it, under the control mutex.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    backoff: Backoff,
    /// When the present queues were started or, if there are none, when the next start is allowed.
    start_at: Millis,
}

impl Schedule {
    /// A schedule that allows a start at once.
    pub const fn new(seed: u32) -> Self {
        Self {
            backoff: Backoff::new(seed),
            start_at: 0,
        }
    }

    /// The earliest time for the next start.
    pub const fn start_at(&self) -> Millis {
        self.start_at
    }

    /// Sets the earliest time for the next start, or records the time of a start that has
    /// succeeded.
    pub fn set_start(&mut self, time: Millis) {
        self.start_at = time;
    }

    /// Delays the next start, because this one has failed.
    pub fn start_failed(&mut self, now: Millis) {
        self.start_at = now.saturating_add(self.backoff.retry_at(0).min(LONGEST_DELAY));
    }

    /// Plans the next start, because running queues have failed.
    pub fn queues_failed(&mut self, now: Millis) {
        match now >= self.start_at.saturating_add(STABLE_AGE) {
            true => self.backoff.reset(),
            false => self.start_failed(now),
        }
    }
}
