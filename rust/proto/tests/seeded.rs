// SPDX-License-Identifier: GPL-2.0

//! Random input that a seed reproduces.

use std::{env, ops::RangeInclusive, panic};

/// Runs `case` with each of `count` seeds, and names the seed with which it fails.
///
/// `IPOIB_SEED` is the first seed and `IPOIB_CASES` the count. A seed alone is run alone.
pub fn for_seeds(count: u64, mut case: impl FnMut(&mut Rng)) {
    let first = setting("IPOIB_SEED");
    let count = setting("IPOIB_CASES").unwrap_or(first.map_or(count, |_| 1));
    assert!(count > 0, "IPOIB_CASES=0 would test nothing");
    for index in 0..count {
        let seed = first.unwrap_or(0).wrapping_add(index);
        let run = panic::AssertUnwindSafe(|| case(&mut Rng(seed)));
        if let Err(failure) = panic::catch_unwind(run) {
            eprintln!("repeat this with IPOIB_SEED={seed}");
            panic::resume_unwind(failure);
        }
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?.trim().to_lowercase();
    let number = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None if text.is_empty() => return None,
        None => text.parse(),
    };
    Some(number.unwrap_or_else(|_| panic!("{name} takes a number, not '{text}'")))
}

/// The SplitMix64 generator, whose neighbouring seeds give unrelated sequences.
pub struct Rng(u64);

impl Rng {
    pub fn u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn fork(&mut self) -> Self {
        Self(self.u64())
    }

    pub fn u32(&mut self) -> u32 {
        self.u64() as u32
    }

    pub fn within(&mut self, range: RangeInclusive<u64>) -> u64 {
        range.start() + self.u64() % (range.end() - range.start() + 1)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.u64() as usize % limit
    }

    pub fn percent(&mut self, chance: u64) -> bool {
        self.u64() % 100 < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.u64() as u8)
    }

    /// Fewer than `limit` bytes.
    pub fn bytes(&mut self, limit: usize) -> Vec<u8> {
        (0..self.below(limit)).map(|_| self.u64() as u8).collect()
    }
}
