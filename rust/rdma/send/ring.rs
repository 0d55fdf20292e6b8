// SPDX-License-Identifier: GPL-2.0

//! The slots of a send queue: messages, their DMA mappings and their work requests.

use super::{SendFlag, SendFlags};
use crate::{bindings, Pd, Status};
use core::{mem, ptr, slice};
use dma_ext::{Gather, Offload, Segment};
use kernel::{error::to_result, prelude::*, sync::Arc};

const INLINE: c_int = bindings::ib_send_flags_IB_SEND_INLINE as c_int;

/// mlx4 leaves this much room in a request for the header of its segments, and does not check.
const MAX_SEGMENT_HEADER: u16 = 124;

struct Slot<M> {
    request: bindings::ib_ud_wr,
    held: Option<M>,
}

/// Each message has a number that is never used for another posted one, and which is its `wr_id`.
///
/// # Invariants
///
/// - The number of slots is a power of two, and each has `max_segments` entries of `segments`.
/// - `finished <= posted <= staged <= finished + slots.len()`.
/// - The slots of the messages from `finished` to `staged` hold them, and their requests list
///   their mappings, unless they are [`INLINE`]. The adapter may be using those before `posted`,
///   and no others.
pub(super) struct Ring<B: Gather, A> {
    slots: KVVec<Slot<(B, A)>>,
    segments: KVVec<bindings::ib_sge>,
    max_segments: usize,
    pub(super) finished: u64,
    pub(super) posted: u64,
    pub(super) staged: u64,
    /// One more than the number of the last signalled message that was posted.
    pub(super) signalled: u64,
    pd: Arc<Pd>,
}

impl<B: Gather, A> Ring<B, A> {
    pub(super) fn new(pd: &Arc<Pd>, depth: u32, max_segments: u32) -> Result<Self> {
        let (depth, max_segments) = (depth as usize, max_segments as usize);
        if !depth.is_power_of_two() {
            return Err(EINVAL);
        }
        let mut slots = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for _ in 0..depth {
            let (request, held) = (pin_init::zeroed(), None);
            slots.push(Slot { request, held }, GFP_KERNEL)?;
        }
        let segment = bindings::ib_sge {
            lkey: pd.lkey,
            ..pin_init::zeroed()
        };
        let count = depth.checked_mul(max_segments).ok_or(EINVAL)?;
        Ok(Self {
            slots,
            segments: KVVec::from_elem(segment, count, GFP_KERNEL)?,
            max_segments,
            finished: 0,
            posted: 0,
            staged: 0,
            signalled: 0,
            pd: pd.clone(),
        })
    }

    #[inline]
    pub(super) fn depth(&self) -> u64 {
        self.slots.len() as u64
    }

    #[inline]
    fn index(&self, number: u64) -> usize {
        number as usize & (self.slots.len() - 1)
    }

    #[inline]
    pub(super) fn request(&mut self, number: u64) -> &mut bindings::ib_ud_wr {
        let index = self.index(number);
        &mut self.slots[index].request
    }

    #[inline]
    pub(super) fn add_flag(&mut self, number: u64, flag: SendFlag) {
        self.request(number).wr.send_flags |= flag as c_int;
    }

    pub(super) fn has_flag(&mut self, number: u64, flag: SendFlag) -> bool {
        self.request(number).wr.send_flags & flag as c_int != 0
    }

    /// Maps `message`, unless it is within `inline_limit`, and adds its request to the chain that is
    /// not yet posted.
    #[inline]
    pub(super) fn stage(
        &mut self,
        message: B,
        target: A,
        flags: SendFlags,
        offload: Offload,
        inline_limit: usize,
    ) -> Result<&mut bindings::ib_ud_wr> {
        if self.staged - self.finished == self.depth() {
            return Err(refuse(message, ENOSPC));
        }
        let index = self.index(self.staged);
        let device = self.pd.device().as_raw();
        let entries = &mut self.segments[index * self.max_segments..][..self.max_segments];
        let mut flags = u32::from(flags) as c_int;
        let inline = message.contiguous().filter(|_| offload == Offload::None);
        let (count, header) = match inline {
            // The provider copies it, by its kernel address.
            Some(bytes) if (1..=inline_limit).contains(&bytes.len()) => {
                (entries[0].addr, entries[0].length) = (bytes.as_ptr() as u64, bytes.len() as u32);
                flags |= INLINE;
                (1, ptr::null_mut())
            }
            // SAFETY: The message stays in its slot until it is unmapped.
            _ => match unsafe { map(device, &message, offload, entries) } {
                Ok(mapped) => mapped,
                Err(error) => return Err(refuse(message, error)),
            },
        };

        let slot = &mut self.slots[index];
        slot.held = Some((message, target));
        let request = &mut slot.request.wr;
        request.next = ptr::null_mut();
        request.__bindgen_anon_1.wr_id = self.staged;
        request.sg_list = entries.as_mut_ptr();
        request.num_sge = count as c_int;
        request.opcode = bindings::ib_wr_opcode_IB_WR_SEND;
        request.send_flags = flags;
        if let Offload::Segmentation {
            header_len,
            payload_len,
        } = offload
        {
            request.opcode = bindings::ib_wr_opcode_IB_WR_LSO;
            slot.request.header = header.cast();
            (slot.request.hlen, slot.request.mss) = (header_len.into(), payload_len.into());
        }
        let request = ptr::from_mut(&mut slot.request).cast();
        if self.staged != self.posted {
            self.request(self.staged - 1).wr.next = request;
        }
        self.staged += 1;
        Ok(&mut self.slots[index].request)
    }

    /// # Safety
    ///
    /// The adapter is not using the message, and its number is about to leave the ring.
    #[inline]
    unsafe fn release(&mut self, number: u64) -> Option<(B, A)> {
        let (index, device) = (self.index(number), self.pd.device().as_raw());
        let slot = &mut self.slots[index];
        let held = slot.held.take()?;
        let request = &slot.request.wr;
        if request.send_flags & INLINE != 0 {
            return Some(held);
        }
        // SAFETY: The request lists the message's mappings, which are no longer in use.
        unsafe {
            unmap(
                device,
                slice::from_raw_parts(request.sg_list, request.num_sge as usize),
            )
        };
        Some(held)
    }

    pub(super) fn release_senders(&mut self) {
        let held = self.slots.iter_mut().filter_map(|slot| slot.held.as_mut());
        held.for_each(|(message, _)| message.release_sender());
    }

    /// Leaks the messages and their mappings, which the adapter may still use.
    pub(super) fn abandon(&mut self) {
        let held = self.slots.iter_mut().filter_map(|slot| slot.held.take());
        held.for_each(|(message, _)| mem::forget(message));
    }

    /// Takes back the messages that were staged and not posted.
    pub(super) fn unstage(&mut self, mut done: impl FnMut(B, A, Status)) {
        while self.staged != self.posted {
            self.staged -= 1;
            // SAFETY: The adapter does not have it.
            if let Some((message, target)) = unsafe { self.release(self.staged) } {
                done(message, target, Status::Failed);
            }
        }
    }

    /// Takes back message `number`, which ended with `status`, and the unsignalled ones before it.
    /// A number that is not in flight is ignored.
    ///
    /// # Safety
    ///
    /// A completion of this ring's queue pair named `number`.
    #[inline]
    pub(super) unsafe fn finish(
        &mut self,
        number: u64,
        status: Status,
        mut done: impl FnMut(B, A, Status),
    ) {
        while self.finished <= number && number < self.posted {
            let oldest = self.finished;
            self.finished += 1;
            // SAFETY: A queue completes in order, so the adapter has finished with this one too.
            if let Some((message, target)) = unsafe { self.release(oldest) } {
                done(
                    message,
                    target,
                    if oldest == number {
                        status
                    } else {
                        Status::Success
                    },
                );
            }
        }
    }

    /// Takes back every message.
    ///
    /// # Safety
    ///
    /// The queue pair has been reset or destroyed since the last post.
    pub(super) unsafe fn clear(&mut self, mut done: impl FnMut(B, A, Status)) {
        self.unstage(&mut done);
        for number in self.finished..self.posted {
            // SAFETY: By the function's contract.
            if let Some((message, target)) = unsafe { self.release(number) } {
                done(message, target, Status::Flushed);
            }
        }
        self.finished = self.posted;
    }
}

impl<B: Gather, A> Drop for Ring<B, A> {
    fn drop(&mut self) {
        // SAFETY: The queue pair holds the ring until it is destroyed.
        unsafe { self.clear(|message, _, _| message.refuse(ENODEV)) };
    }
}

#[cold]
pub(super) fn refuse(message: impl Gather, error: Error) -> Error {
    message.refuse(error);
    error
}

/// Maps `message` into the first of `entries`. Returns how many, and the header of any segments.
///
/// # Safety
///
/// `device` is valid. The message is neither dropped nor changed until the entries are unmapped.
#[inline]
unsafe fn map(
    device: *mut bindings::ib_device,
    message: &impl Gather,
    offload: Offload,
    entries: &mut [bindings::ib_sge],
) -> Result<(usize, *mut u8)> {
    let (mut count, mut header) = (0, ptr::null_mut::<u8>());
    let mapped = message.segments(|mut segment| {
        // The provider copies the header of the segments, so that is not mapped.
        if let (Offload::Segmentation { header_len, .. }, true) = (offload, header.is_null()) {
            let Segment::Linear { start, len } = &mut segment else {
                return Err(EINVAL);
            };
            *len = len.checked_sub(header_len.into()).ok_or(EINVAL)?;
            header = start.as_ptr();
            if *len == 0 {
                return Ok(());
            }
            // SAFETY: The segment is longer than that.
            *start = unsafe { start.add(header_len.into()) };
        }
        let entry = entries.get_mut(count).ok_or(EMSGSIZE)?;
        // SAFETY: By `Gather`'s contract and the function's.
        to_result(unsafe {
            match segment {
                Segment::Linear { start, len } => {
                    entry.length = len;
                    let start = start.as_ptr().cast();
                    bindings::ib_dma_map_single_out(device, start, len as usize, &mut entry.addr)
                }
                Segment::Paged { page, offset, len } => {
                    entry.length = len;
                    let (page, offset, len) = (page.as_ptr(), offset as usize, len as usize);
                    bindings::ib_dma_map_page_out(device, page, offset, len, &mut entry.addr)
                }
            }
        })?;
        count += 1;
        Ok(())
    });
    let is_sound = match offload {
        Offload::Segmentation {
            header_len,
            payload_len,
        } => (1..=MAX_SEGMENT_HEADER).contains(&header_len) && payload_len != 0 && count != 0,
        _ => true,
    };
    if let Err(error) = mapped.and(is_sound.then_some(()).ok_or(EINVAL)) {
        // SAFETY: These were just mapped, and the adapter has not heard of them.
        unsafe { unmap(device, &entries[..count]) };
        return Err(error);
    }
    Ok((count, header))
}

/// # Safety
///
/// Each entry is a mapping for `device` that is not used again.
#[inline]
unsafe fn unmap(device: *mut bindings::ib_device, entries: &[bindings::ib_sge]) {
    for entry in entries {
        // SAFETY: By the function's contract.
        unsafe { bindings::ib_dma_unmap_out(device, entry.addr, entry.length as usize) };
    }
}
