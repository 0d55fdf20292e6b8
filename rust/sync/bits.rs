// SPDX-License-Identifier: GPL-2.0

//! Sets of pending events that interrupt handlers add to and one consumer empties.

use crate::InlineAtomic;
use core::iter;
use kernel::sync::atomic::{Full, Relaxed};

/// An atomic word of flags. Writes made before [`Bits::set`] are visible to the thread that gets
/// the flag from [`Bits::take`].
pub struct Bits(InlineAtomic<u64>);

impl Bits {
    /// Creates a word with no flags set.
    pub const fn empty() -> Self {
        Self(InlineAtomic::new(0))
    }

    /// Sets the flags in `mask`. Returns whether any of them was clear.
    #[inline]
    pub fn set(&self, mask: u64) -> bool {
        let mut seen = 0;
        while let Err(actual) = self.0.cmpxchg(seen, seen | mask, Full) {
            seen = actual;
        }
        seen & mask != mask
    }

    /// Returns the flags without clearing them.
    #[inline]
    pub fn peek(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Clears the flags and returns them.
    #[inline]
    pub fn take(&self) -> u64 {
        match self.peek() {
            0 => 0,
            _ => self.0.xchg(0, Full),
        }
    }
}

/// The positions of the bits that are set in `word`, lowest first.
#[inline]
pub fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let position = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(position)
    })
}

const WORD: usize = u64::BITS as usize;

/// A lock-free set of numbers below [`PendingSet::CAPACITY`], stored as a two-level bitmap.
/// Draining it takes time in proportion to the number of members.
pub struct PendingSet {
    summary: Bits,
    words: [Bits; WORD],
}

impl PendingSet {
    /// One more than the largest number that the set can hold.
    pub const CAPACITY: usize = WORD * WORD;

    /// An empty set.
    pub const fn empty() -> Self {
        Self {
            summary: Bits::empty(),
            words: [const { Bits::empty() }; WORD],
        }
    }

    /// Adds `number`, unless it is out of range.
    #[inline]
    pub fn insert(&self, number: usize) {
        if let Some(word) = self.words.get(number / WORD) {
            word.set(1 << (number % WORD));
            self.summary.set(1 << (number / WORD));
        }
    }

    /// Whether there is nothing to take.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.summary.peek() == 0
    }

    /// Removes each member and passes it to `visit`. A number that is inserted during the call may
    /// stay in the set.
    #[inline]
    pub fn drain(&self, mut visit: impl FnMut(usize)) {
        for word in ones(self.summary.take()) {
            ones(self.words[word].take()).for_each(|bit| visit(word * WORD + bit));
        }
    }
}
