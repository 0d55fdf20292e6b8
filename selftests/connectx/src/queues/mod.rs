// SPDX-License-Identifier: GPL-2.0

//! The queues in the host's memory, as far as every kind of card has the same.

pub mod events;
pub mod receive;
pub mod send;

use crate::{fabric::Hca, host::Pages, require, violation::Checked};

/// The unit of a WQE, and the size of an entry that names memory.
pub const SEGMENT: usize = 16;
/// In an entry's length: inline data in a send, and padding in a receive.
pub const TOP_BIT: u32 = 1 << 31;

/// A work queue's place in memory.
#[derive(Clone)]
pub struct Shape {
    pub pages: Pages,
    pub offset: usize,
    pub stride: usize,
    pub entries: usize,
    /// The address of the word in which the driver counts what it has posted.
    pub record: u64,
}

impl Shape {
    pub fn checked(self, log_max_entries: u32) -> Checked<Self> {
        require!(
            self.entries <= 1 << log_max_entries,
            BadCommand,
            "{} entries",
            self.entries
        );
        self.pages
            .at(self.offset + self.entries * self.stride - 1)?;
        Ok(self)
    }

    /// The entry that a count, which runs on, has reached.
    pub fn read(&self, hca: &Hca, count: u16) -> Checked<Vec<u8>> {
        let mut entry = vec![0; self.stride];
        let offset = self.offset + usize::from(count) % self.entries * self.stride;
        hca.memory.read_into(self.pages.at(offset)?, &mut entry)?;
        Ok(entry)
    }
}
