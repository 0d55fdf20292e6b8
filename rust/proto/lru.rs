// SPDX-License-Identifier: GPL-2.0

//! Choosing the least recently used entries of a table that is in no order.

use crate::Millis;

/// A selection of the least recently used entries. The caller makes one for a single walk over its
/// table, and asks [`Eviction::takes`] about each entry in turn.
#[derive(Clone, Copy, Debug)]
pub struct Eviction {
    /// Entries that were last used before this are taken.
    cutoff: Millis,
    /// How many more of the entries that were last used exactly at the cutoff are taken.
    ties: usize,
}

impl Eviction {
    /// Chooses the `count` entries that were used longest ago, given each one's time of last use.
    ///
    /// The cutoff is found by bisection, since this crate cannot allocate or reorder the table.
    pub fn new(used_at: impl Iterator<Item = Millis> + Clone, count: usize) -> Self {
        if count == 0 {
            return Self { cutoff: 0, ties: 0 };
        }
        let count_up_to = |time| used_at.clone().filter(|&at| at <= time).count();
        let mut low = used_at.clone().min().unwrap_or(0);
        let mut high = used_at.clone().max().unwrap_or(0);
        while low < high {
            let middle = low.saturating_add(high.abs_diff(low) / 2);
            match count_up_to(middle) >= count {
                true => high = middle,
                false => low = middle.saturating_add(1),
            }
        }
        let older = used_at.filter(|&at| at < low).count();
        Self {
            cutoff: low,
            ties: count.saturating_sub(older),
        }
    }

    /// Whether the next entry, which was last used at `used_at`, is one of those chosen.
    pub fn takes(&mut self, used_at: Millis) -> bool {
        let is_tie = used_at == self.cutoff && self.ties != 0;
        self.ties = self.ties.saturating_sub(is_tie.into());
        is_tie || used_at < self.cutoff
    }
}
