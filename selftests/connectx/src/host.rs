// SPDX-License-Identifier: GPL-2.0

//! What a card can do to its host: DMA and interrupts.

use crate::{require, violation, violation::Checked};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Write,
    ops::Range,
    sync::{
        atomic::{fence, Ordering},
        Arc,
    },
};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

struct Mapping {
    ram: Arc<MmapRegion>,
    /// The part of `ram` that is mapped.
    part: Range<usize>,
    is_writable: bool,
}

/// The host's memory by bus address. Behind an IOMMU, that is only what the driver has mapped.
#[derive(Default)]
pub struct Memory(BTreeMap<u64, Mapping>);

impl Memory {
    pub fn map(
        &mut self,
        address: u64,
        ram: Arc<MmapRegion>,
        part: Range<usize>,
        is_writable: bool,
    ) {
        self.0.insert(
            address,
            Mapping {
                ram,
                part,
                is_writable,
            },
        );
    }

    pub fn unmap(&mut self, addresses: Range<u64>) {
        while let Some((&address, _)) = self.0.range(addresses.clone()).next() {
            self.0.remove(&address);
        }
    }

    /// Calls `copy` for each mapped piece of `len` bytes at `address`, with its place among them.
    fn access(
        &self,
        address: u64,
        len: usize,
        writes: bool,
        mut copy: impl FnMut(VolatileSlice<'_>, Range<usize>),
    ) -> Checked {
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let piece = self
                .0
                .range(..=at)
                .next_back()
                .and_then(|(start, mapping)| {
                    let offset = usize::try_from(at - start).ok()?;
                    let room = mapping
                        .part
                        .len()
                        .checked_sub(offset)
                        .filter(|room| *room != 0)?;
                    let piece = mapping
                        .ram
                        .get_slice(mapping.part.start + offset, room.min(len - done))
                        .ok()?;
                    Some((piece, mapping.is_writable))
                });
            let (piece, is_writable) =
                piece.ok_or_else(|| violation!(BadAddress, "nothing is mapped at {at:#x}"))?;
            require!(
                is_writable || !writes,
                BadAddress,
                "{at:#x} is mapped only for reading"
            );
            copy(piece, done..done + piece.len());
            done += piece.len();
        }
        Ok(())
    }

    pub fn read_into(&self, address: u64, bytes: &mut [u8]) -> Checked {
        self.access(address, bytes.len(), false, |piece, part| {
            piece.copy_to(&mut bytes[part]);
        })
    }

    pub fn read<const N: usize>(&self, address: u64) -> Checked<[u8; N]> {
        let mut bytes = [0; N];
        self.read_into(address, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a doorbell record, before any of what it announces.
    pub fn read_record(&self, address: u64) -> Checked<u32> {
        let mut word = [0u32];
        // By one access, since the driver may be writing it.
        self.access(address & !3, 4, false, |piece, _| {
            word[0] = piece.get_ref(0).map_or(0, |word| word.load());
        })?;
        fence(Ordering::Acquire);
        Ok(u32::from_be(word[0]))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Checked {
        self.access(address, bytes.len(), true, |piece, part| {
            piece.copy_from(&bytes[part])
        })
    }

    /// Writes an entry whose last byte hands it to the driver.
    pub fn hand_over(&self, address: u64, entry: &[u8]) -> Checked {
        let (body, owner) = entry.split_at(entry.len() - 1);
        self.write(address, body)?;
        fence(Ordering::Release);
        self.write(address + body.len() as u64, owner)
    }
}

/// A queue's memory, as a list of equal pages.
#[derive(Clone, Default)]
pub struct Pages {
    pub addresses: Vec<u64>,
    pub log_size: u32,
}

impl Pages {
    /// The bus address of the byte at `offset`. No entry of a queue crosses a page.
    pub fn at(&self, offset: usize) -> Checked<u64> {
        let page = self.addresses.get(offset >> self.log_size);
        let page =
            page.ok_or_else(|| violation!(BadAddress, "a queue is larger than its pages"))?;
        Ok(page.wrapping_add((offset & ((1 << self.log_size) - 1)) as u64))
    }
}

/// The MSI-X vectors, each of which QEMU takes from an eventfd.
#[derive(Default)]
pub struct Interrupts {
    lines: BTreeMap<u32, File>,
    /// Those that were raised while they had no eventfd.
    pending: BTreeSet<u32>,
}

impl Interrupts {
    pub fn connect(&mut self, vector: u32, line: Option<File>) {
        match line {
            Some(line) => self.lines.insert(vector, line),
            None => self.lines.remove(&vector),
        };
        if self.pending.remove(&vector) {
            self.raise(vector);
        }
    }

    pub fn raise(&mut self, vector: u32) {
        let line = self.lines.get_mut(&vector);
        if line.is_none_or(|line| line.write_all(&1u64.to_ne_bytes()).is_err()) {
            self.pending.insert(vector);
        }
    }
}
