// SPDX-License-Identifier: GPL-2.0

//! The memory that the driver lends to the card for its tables, in an address space of their own.
//! The model keeps its contexts to itself, and reads only the page table (MTT) there.

use super::PAGE;
use crate::{
    firmware::get64,
    host::{Memory, Pages},
    require, violation,
    violation::Checked,
};
use std::collections::BTreeMap;
use subnet::smp::get32;

const MTT_PRESENT: u64 = 1;
const MTT_ENTRY_LEN: usize = 8;

#[derive(Default)]
pub struct Icm {
    /// The bus address and the length of what is mapped at each address.
    mapped: BTreeMap<u64, (u64, u64)>,
    pub mtt_base: u64,
}

impl Icm {
    /// Carries out MAP_ICM. Each entry's bus address has the logarithm of its pages in its low bits.
    pub fn map(&mut self, entries: &[u8], count: u32) {
        for entry in entries.chunks_exact(16).take(count as usize) {
            let (address, log_pages) = (get64(entry, 8) & !0xfff, get64(entry, 8) & 0x1f);
            self.mapped
                .insert(get64(entry, 0), (address, (PAGE as u64) << log_pages));
        }
    }

    pub fn unmap(&mut self, start: u64, pages: u32) {
        let addresses = start..start.saturating_add(u64::from(pages) * PAGE as u64);
        self.mapped
            .retain(|address, _| !addresses.contains(address));
    }

    fn read(&self, memory: &Memory, address: u64) -> Checked<u64> {
        let part = self.mapped.range(..=address).next_back();
        let (start, (bus, _)) = part
            .filter(|(start, (_, len))| address - **start < *len)
            .ok_or_else(|| {
                violation!(BadAddress, "the page table at {address:#x} is not mapped")
            })?;
        Ok(u64::from_be_bytes(memory.read(bus + (address - start))?))
    }

    /// The pages of a queue of `len` bytes. Every kind of context names them by the same 8 bytes, with
    /// which `place` starts.
    pub fn pages(&self, memory: &Memory, place: &[u8], len: usize) -> Checked<Pages> {
        let log_size = PAGE.ilog2() + u32::from(place[0] & 0x1f);
        let first = self.mtt_base + ((u64::from(place[3]) << 32) | u64::from(get32(place, 4)));
        let read = |index| {
            let entry = self.read(memory, first + (index * MTT_ENTRY_LEN) as u64)?;
            require!(
                entry & MTT_PRESENT != 0,
                BadAddress,
                "page {index} of a queue is not present"
            );
            Ok(entry & !MTT_PRESENT)
        };
        let addresses = (0..len.div_ceil(1 << log_size))
            .map(read)
            .collect::<Checked<_>>()?;
        Ok(Pages {
            addresses,
            log_size,
        })
    }
}
