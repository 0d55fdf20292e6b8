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

/// Room for the values of a queue, which are found by their positions.
///
/// # Invariants
///
/// `values` has `mask + 1` elements.
pub(crate) struct Slots<T> {
    values: KVVec<T>,
    mask: u32,
}

impl<T: Clone> Slots<T> {
    /// Allocates at least `capacity`.
    pub(crate) fn new(capacity: u32, blank: T) -> Result<Self> {
        let len = capacity.checked_next_power_of_two().ok_or(EINVAL)?;
        Ok(Self {
            values: KVVec::from_elem(blank, len as usize, GFP_KERNEL)?,
            mask: len - 1,
        })
    }

    #[inline]
    fn index(&self, position: u32) -> usize {
        (position & self.mask) as usize
    }

    #[inline]
    pub(crate) fn at(&self, position: u32) -> &T {
        // SAFETY: An index is at most `mask`.
        unsafe { self.values.get_unchecked(self.index(position)) }
    }

    #[inline]
    pub(crate) fn at_mut(&mut self, position: u32) -> &mut T {
        let index = self.index(position);
        // SAFETY: An index is at most `mask`.
        unsafe { self.values.get_unchecked_mut(index) }
    }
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
///
/// # Invariants
///
/// `entries` has `max_entries` elements for each slot, and no slot counts more than that.
pub(crate) struct Ring<M> {
    slots: Slots<Slot<M>>,
    entries: KVVec<bindings::ib_sge>,
    capacity: u32,
    max_entries: u32,
    tail: u32,
    front: u32,
    head: u32,
}

impl<M: Copy + Default> Ring<M> {
    pub(crate) fn new(capacity: u32, max_entries: u32) -> Result<Self> {
        let slots = Slots::new(capacity, Slot::default())?;
        let entries = slots
            .values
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
        self.slots.index(position)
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
    #[inline(always)]
    pub(crate) unsafe fn push(
        &mut self,
        wr_id: u64,
        list: *const bindings::ib_sge,
        count: c_int,
        opcode: Opcode,
    ) -> Result<(), PostError> {
        // A negative count becomes too large.
        let entries = count as u32;
        let index = self.free_slot(entries)?;
        let slot = self.slots.at_mut(self.head);
        (slot.wr_id, slot.entries, slot.opcode) = (wr_id, entries, opcode);
        // SAFETY: `list` has that many by the precondition, and the slot has room by the invariant.
        unsafe {
            let first = index.unchecked_mul(self.max_entries as usize);
            let room = self.entries.as_mut_ptr().add(first);
            match entries {
                0 => {}
                // The usual number is not worth a call of `memcpy`.
                1 => room.write(list.read()),
                _ => room.copy_from_nonoverlapping(list, entries as usize),
            }
        }
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    /// The notes of the request that was pushed last. They are stale until they are set.
    #[inline]
    pub(crate) fn last_notes(&mut self) -> &mut M {
        &mut self.slots.at_mut(self.head.wrapping_sub(1)).notes
    }

    /// The number of slots, which may be more than can be used at once.
    pub(crate) fn slots(&self) -> usize {
        self.slots.values.len()
    }

    /// The request that has `place` others waiting before it.
    #[inline]
    pub(crate) fn waiting_at(&self, place: u32) -> Option<&Slot<M>> {
        (place < self.waiting()).then(|| self.slots.at(self.front.wrapping_add(place)))
    }

    /// That request's memory.
    #[inline]
    pub(crate) fn entries_at(&self, place: u32) -> Option<&[bindings::ib_sge]> {
        let count = self.waiting_at(place)?.entries as usize;
        let index = self.index(self.front.wrapping_add(place));
        // SAFETY: By the invariant.
        Some(unsafe {
            let first = index.unchecked_mul(self.max_entries as usize);
            core::slice::from_raw_parts(self.entries.as_ptr().add(first), count)
        })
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
        Some((position, &self.slots.at(position).notes))
    }

    /// Frees every slot.
    pub(crate) fn clear(&mut self, mut released: impl FnMut(&M)) {
        self.front = self.head;
        while let Some((_, notes)) = self.release() {
            released(notes);
        }
    }
}
