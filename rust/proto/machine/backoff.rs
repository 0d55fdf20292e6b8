// SPDX-License-Identifier: GPL-2.0

//! Delays between retries.

use crate::Millis;

/// Exponential backoff: a delay that doubles up to a limit, with jitter so that hosts which failed
/// together retry apart. Each state machine that retries owns one.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    failures: u32,
    random: u32,
}

impl Backoff {
    /// The longest first delay.
    pub const FIRST: Millis = 50;
    /// The longest delay.
    pub const LIMIT: Millis = 12_800;

    /// A fresh sequence, whose jitter follows from `seed`.
    pub const fn new(seed: u32) -> Self {
        Self {
            failures: 0,
            random: seed,
        }
    }

    /// Counts a failure, and returns when to try again.
    pub fn retry_at(&mut self, now: Millis) -> Millis {
        let doubled = Self::FIRST.saturating_mul(2u64.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        now.saturating_add(self.jitter(doubled.min(Self::LIMIT)))
    }

    /// A delay between half of `delay` and all of it.
    pub fn jitter(&mut self, delay: Millis) -> Millis {
        self.random = self
            .random
            .wrapping_mul(1_664_525)
            .wrapping_add(1_013_904_223);
        let spared = (delay >> 1).saturating_mul(self.random.into()) >> u32::BITS;
        delay.saturating_sub(spared)
    }

    /// The failures since the last reset.
    pub const fn failures(&self) -> u32 {
        self.failures
    }

    /// Starts again from the shortest delay.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
