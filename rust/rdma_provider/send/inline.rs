// SPDX-License-Identifier: GPL-2.0

//! The copies that a send queue makes of what is posted with `IB_SEND_INLINE`.

use crate::{bindings, dma::Dma, ring::PostError};
use core::ptr;
use kernel::{page::PAGE_SIZE, prelude::*};

/// Room for each slot's copy. It is in the linear map, so an ordinary gather entry can name it.
///
/// # Invariants
///
/// `limit <= stride`, and `stride` divides [`PAGE_SIZE`].
pub(super) struct Copies {
    pages: KVVec<KBox<[u8; PAGE_SIZE]>>,
    limit: usize,
    stride: usize,
}

impl Copies {
    pub(super) fn new(slots: usize, limit: u32) -> Result<Self> {
        let limit = limit as usize;
        if limit > PAGE_SIZE {
            return Err(EINVAL);
        }
        let stride = limit.next_power_of_two();
        let mut pages = KVVec::new();
        if limit != 0 {
            for _ in 0..slots.div_ceil(PAGE_SIZE / stride) {
                pages.push(KBox::init(pin_init::init_zeroed(), GFP_KERNEL)?, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            pages,
            limit,
            stride,
        })
    }

    /// Copies `entries` to the room of `slot`, and returns an entry for the copy.
    ///
    /// # Safety
    ///
    /// Each entry must give the kernel address of readable memory that is not this queue's.
    pub(super) unsafe fn gather(
        &mut self,
        slot: usize,
        entries: &[bindings::ib_sge],
        dma: &Dma,
    ) -> Result<bindings::ib_sge, PostError> {
        let start = slot.wrapping_mul(self.stride);
        let page = (self.pages.get_mut(start / PAGE_SIZE)).ok_or(PostError::NoInline)?;
        let room = &mut page[start % PAGE_SIZE..][..self.limit];
        let mut len = 0;
        for entry in entries.iter().filter(|entry| entry.length != 0) {
            let part = room[len..].get_mut(..entry.length as usize);
            let part = part.ok_or(PostError::InlineTooLong)?;
            let from = entry.addr as usize as *const u8;
            // SAFETY: By the precondition.
            unsafe { ptr::copy_nonoverlapping(from, part.as_mut_ptr(), part.len()) };
            len += part.len();
        }
        Ok(dma.entry(&room[..len]))
    }
}
