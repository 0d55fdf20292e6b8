// SPDX-License-Identifier: GPL-2.0

//! The storage of a work queue.

use crate::{bindings, cq::Opcode};
use kernel::prelude::*;

/// Why a work request was not queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PostError {
    /// No slot is free.
    Full,
    /// It has more scatter or gather entries than a slot holds.
    TooManyEntries,
    /// It has inline data, but its queue takes none or it is not a kind of send or a WRITE.
    NoInline,
    /// It has more inline data than a slot holds.
    InlineTooLong,
    /// There is none, or it was posted to another queue.
    Foreign,
}

/// Allocates room for at least `capacity` values, to be indexed by masking a position.
pub(crate) fn slots<T: Clone>(capacity: u32, blank: T) -> Result<KVVec<T>> {
    let len = capacity.checked_next_power_of_two().ok_or(EINVAL)?;
    Ok(KVVec::from_elem(blank, len as usize, GFP_KERNEL)?)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Slot<M> {
    pub(crate) wr_id: u64,
    entries: u32,
    pub(crate) opcode: Opcode,
    pub(crate) notes: M,
}

/// Work requests in the order of their posting.
///
/// Positions wrap. Requests from `tail` to `front` are finished but still take up their slots, and
/// those from `front` to `head` wait their turn.
pub(crate) struct Ring<M> {
    slots: KVVec<Slot<M>>,
    entries: KVVec<bindings::ib_sge>,
    capacity: u32,
    max_entries: u32,
    tail: u32,
    front: u32,
    head: u32,
}

impl<M: Copy + Default> Ring<M> {
    pub(crate) fn new(capacity: u32, max_entries: u32) -> Result<Self> {
        let slots = slots(capacity, Slot::default())?;
        let entries = slots
            .len()
            .checked_mul(max_entries as usize)
            .ok_or(EINVAL)?;
        Ok(Self {
            slots,
            entries: KVVec::from_elem(pin_init::zeroed(), entries, GFP_KERNEL)?,
            capacity,
            max_entries,
            tail: 0,
            front: 0,
            head: 0,
        })
    }

    #[inline]
    pub(crate) fn index(&self, position: u32) -> usize {
        position as usize & (self.slots.len() - 1)
    }

    #[inline]
    pub(crate) fn capacity(&self) -> u32 {
        self.capacity
    }

    /// How many requests wait their turn.
    #[inline]
    pub(crate) fn waiting(&self) -> u32 {
        self.head.wrapping_sub(self.front)
    }

    #[inline]
    pub(crate) fn position(&self) -> u32 {
        self.front
    }

    /// The index of the slot that a request with `entries` entries would get.
    #[inline]
    pub(crate) fn free_slot(&self, entries: u32) -> Result<usize, PostError> {
        if entries > self.max_entries {
            return Err(PostError::TooManyEntries);
        }
        if self.head.wrapping_sub(self.tail) >= self.capacity {
            return Err(PostError::Full);
        }
        Ok(self.index(self.head))
    }

    /// # Safety
    ///
    /// If `count` is positive, `list` must point to that many entries.
    #[inline]
    pub(crate) unsafe fn push(
        &mut self,
        wr_id: u64,
        list: *const bindings::ib_sge,
        count: c_int,
        opcode: Opcode,
        notes: M,
    ) -> Result<(), PostError> {
        // A negative count becomes too large.
        let entries = count as u32;
        let index = self.free_slot(entries)?;
        self.slots[index] = Slot {
            wr_id,
            entries,
            opcode,
            notes,
        };
        if entries != 0 {
            // SAFETY: By the precondition.
            let list = unsafe { core::slice::from_raw_parts(list, entries as usize) };
            self.entries[index * self.max_entries as usize..][..list.len()].copy_from_slice(list);
        }
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    /// The number of slots, which may be more than can be used at once.
    pub(crate) fn slots(&self) -> usize {
        self.slots.len()
    }

    /// The request that has `place` others waiting before it.
    #[inline]
    pub(crate) fn waiting_at(&self, place: u32) -> Option<&Slot<M>> {
        (place < self.waiting()).then(|| &self.slots[self.index(self.front.wrapping_add(place))])
    }

    /// That request's memory.
    #[inline]
    pub(crate) fn entries_at(&self, place: u32) -> Option<&[bindings::ib_sge]> {
        let count = self.waiting_at(place)?.entries as usize;
        let index = self.index(self.front.wrapping_add(place));
        Some(&self.entries[index * self.max_entries as usize..][..count])
    }

    /// The request whose turn it is.
    #[inline]
    pub(crate) fn front(&self) -> Option<&Slot<M>> {
        self.waiting_at(0)
    }

    /// The memory of the request whose turn it is.
    #[inline]
    pub(crate) fn front_entries(&self) -> Option<&[bindings::ib_sge]> {
        self.entries_at(0)
    }

    /// Finishes the request whose turn it is, and returns its `wr_id` and opcode.
    #[inline]
    pub(crate) fn finish(&mut self) -> Option<(u64, Opcode)> {
        let &Slot { wr_id, opcode, .. } = self.front()?;
        self.front = self.front.wrapping_add(1);
        Some((wr_id, opcode))
    }

    /// Frees the oldest finished request's slot, and returns its position and notes.
    #[inline]
    pub(crate) fn release(&mut self) -> Option<(u32, &M)> {
        let position = self.tail;
        if position == self.front {
            return None;
        }
        self.tail = position.wrapping_add(1);
        Some((position, &self.slots[self.index(position)].notes))
    }

    /// Frees every slot.
    pub(crate) fn clear(&mut self, mut released: impl FnMut(&M)) {
        self.front = self.head;
        while let Some((_, notes)) = self.release() {
            released(notes);
        }
    }
}
