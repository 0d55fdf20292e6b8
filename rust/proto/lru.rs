// SPDX-License-Identifier: GPL-2.0

//! Finding out which entries of a table are idle, and choosing the least recently used.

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

/// When to look next at whether an entry is in use, given when it was last seen to be.
///
/// An entry in use is looked at each second, and an idle one ever less often, so that idle entries
/// cost next to nothing. The times are whole seconds, so that one wake-up serves many entries.
pub fn next_sample(used_at: Millis, idle_limit: Millis, now: Millis) -> Millis {
    const SECOND: Millis = 1000;
    let delay = now.saturating_sub(used_at).min(idle_limit / 4);
    let time = match used_at.saturating_add(idle_limit) {
        expiry if expiry > now => expiry.min(now.saturating_add(delay)),
        _ => now.saturating_add(delay),
    };
    (time / SECOND).saturating_add(1).saturating_mul(SECOND)
}
