// SPDX-License-Identifier: GPL-2.0

//! The slots of a send queue: messages, their DMA mappings and their work requests.

use super::{SendFlag, SendFlags};
use crate::{bindings, Pd, WcStatus};
use core::{
    mem,
    ptr::{self, NonNull},
    slice,
};
use dma_ext::{Gather, Offload, Segment};
use kernel::{prelude::*, sync::Arc};

const INLINE: c_int = bindings::ib_send_flags_IB_SEND_INLINE as c_int;

/// The maximum size of an LSO header. mlx4 leaves this much room for the header in a WQE, and does
/// not check the length.
const MAX_LSO_HEADER: u16 = 124;

/// One entry of a [`Ring`]: a `struct ib_ud_wr`, and the message and destination that the WR refers
/// to.
struct Slot<M> {
    request: bindings::ib_ud_wr,
    held: Option<M>,
}

/// The ring of send WRs of one QP. Only the QP's `SendQueue` accesses it, so it has no lock.
///
/// Each message has a sequence number, which is its `wr_id`. No two posted messages ever have the
/// same number.
///
/// # Invariants
///
/// - The number of slots is a power of two. Each slot's WR points to its own `max_sge` entries of
///   `_sges`, and `max_sge` is at least 1. `_sges` is reached in no other way.
/// - `device` is `pd`'s.
/// - `finished <= posted <= staged <= finished + slots.len()`.
/// - The messages numbered from `finished` up to `staged` are held in their slots, and their WRs
///   list their DMA mappings, unless they are [`INLINE`]. The adapter may be using the messages
///   before `posted`, and no others.
pub(super) struct Ring<B: Gather, A> {
    slots: KVVec<Slot<(B, A)>>,
    _sges: KVVec<bindings::ib_sge>,
    max_sge: usize,
    pub(super) finished: u64,
    pub(super) posted: u64,
    pub(super) staged: u64,
    /// One more than the number of the last signalled message that was posted.
    pub(super) signalled: u64,
    device: *mut bindings::ib_device,
    _pd: Arc<Pd>,
}

impl<B: Gather, A> Ring<B, A> {
    pub(super) fn new(pd: &Arc<Pd>, depth: u32, max_sge: u32) -> Result<Self> {
        let (depth, max_sge) = (depth as usize, max_sge as usize);
        if !depth.is_power_of_two() || max_sge == 0 {
            return Err(EINVAL);
        }
        let segment = bindings::ib_sge {
            lkey: pd.lkey,
            ..pin_init::zeroed()
        };
        let count = depth.checked_mul(max_sge).ok_or(EINVAL)?;
        let mut segments = KVVec::from_elem(segment, count, GFP_KERNEL)?;
        let mut slots = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for index in 0..depth {
            let (mut request, held) = (pin_init::zeroed::<bindings::ib_ud_wr>(), None);
            request.wr.sg_list = segments.as_mut_ptr().wrapping_add(index * max_sge);
            slots.push(Slot { request, held }, GFP_KERNEL)?;
        }
        Ok(Self {
            slots,
            _sges: segments,
            max_sge,
            finished: 0,
            posted: 0,
            staged: 0,
            signalled: 0,
            device: pd.device().as_raw(),
            _pd: pd.clone(),
        })
    }

    /// The number of messages that were staged and have not been returned yet.
    #[inline(always)]
    pub(super) fn outstanding(&self) -> u32 {
        self.staged.wrapping_sub(self.finished) as u32
    }

    #[inline(always)]
    pub(super) fn depth(&self) -> u32 {
        self.slots.len() as u32
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.outstanding() == self.depth()
    }

    #[inline(always)]
    fn slot(&mut self, number: u64) -> &mut Slot<(B, A)> {
        let index = number as usize & self.slots.len().wrapping_sub(1);
        // SAFETY: The number of slots is a power of two.
        unsafe { self.slots.get_unchecked_mut(index) }
    }

    #[inline(always)]
    pub(super) fn request(&mut self, number: u64) -> &mut bindings::ib_ud_wr {
        &mut self.slot(number).request
    }

    #[inline]
    pub(super) fn add_flag(&mut self, number: u64, flag: SendFlag) {
        self.request(number).wr.send_flags |= flag as c_int;
    }

    fn has_flag(&mut self, number: u64, flag: SendFlag) -> bool {
        self.request(number).wr.send_flags & flag as c_int != 0
    }

    /// Maps `message`, unless it fits in `inline_limit`, and adds its WR to the chain that is not
    /// yet posted.
    #[inline(always)]
    pub(super) fn stage(
        &mut self,
        message: B,
        target: A,
        flags: SendFlags,
        offload: Offload,
        inline_limit: usize,
    ) -> Result<&mut bindings::ib_ud_wr> {
        if self.is_full() {
            return Err(refuse(message, ENOSPC));
        }
        let (number, device, max_sge) = (self.staged, self.device, self.max_sge);
        let slot = self.slot(number);
        let request = &mut slot.request;
        // SAFETY: By the type invariants, and the adapter is not using this slot.
        let first = unsafe { &mut *request.wr.sg_list };
        request.wr.next = ptr::null_mut();
        request.wr.__bindgen_anon_1.wr_id = number;
        request.wr.num_sge = 1;
        request.wr.opcode = bindings::ib_wr_opcode_IB_WR_SEND;
        request.wr.send_flags = u32::from(flags) as c_int;
        let is_plain = !matches!(offload, Offload::Segmentation { .. });
        let mapped = match message
            .contiguous()
            .filter(|bytes| is_plain && !bytes.is_empty())
        {
            // The provider copies inline data with the CPU, so the SGE holds a kernel address.
            Some(bytes) if bytes.len() <= inline_limit && offload == Offload::None => {
                (first.addr, first.length) = (bytes.as_ptr() as u64, bytes.len() as u32);
                request.wr.send_flags |= INLINE;
                Ok(())
            }
            Some(bytes) => {
                let (start, len) = (NonNull::from(bytes).cast(), bytes.len() as u32);
                // SAFETY: The message stays in its slot until it is unmapped.
                unsafe { map_segment(device, Segment::Linear { start, len }, first) }
            }
            // SAFETY: As above, and the WR has `max_sge` SGEs.
            None => unsafe { map(device, &message, offload, request, max_sge) },
        };
        if let Err(error) = mapped {
            return Err(refuse(message, error));
        }
        // The slot is known to be empty. Forgetting the old value saves the check that a drop would
        // make.
        mem::forget(slot.held.replace((message, target)));
        let request = ptr::from_mut(&mut slot.request).cast();
        if number != self.posted {
            self.request(number.wrapping_sub(1)).wr.next = request;
        }
        self.staged = number.wrapping_add(1);
        Ok(self.request(number))
    }

    /// # Safety
    ///
    /// The adapter is not using the message, and its number is about to leave the ring.
    #[inline]
    unsafe fn release(&mut self, number: u64) -> Option<(B, A)> {
        let device = self.device;
        let slot = self.slot(number);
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

    pub(super) fn orphan_all(&mut self) {
        let held = self.slots.iter_mut().filter_map(|slot| slot.held.as_mut());
        held.for_each(|(message, _)| message.orphan());
    }

    /// Leaks the messages and their mappings, which the adapter may still use.
    ///
    /// Their AHs are dropped, since a leaked AH would keep the PD and so block the adapter's
    /// removal. mlx4 and mlx5 copy an AH into the WQE at the post.
    pub(super) fn abandon(&mut self) {
        if self.finished == self.posted {
            return;
        }
        pr_err!("cannot stop a send queue: its messages are lost\n");
        self.orphan_all();
        let held = self.slots.iter_mut().filter_map(|slot| slot.held.take());
        held.for_each(|(message, _)| mem::forget(message));
    }

    /// Recovers from an `ib_post_send()` that failed at the WR `bad`: counts the earlier WRs as
    /// posted, and passes the other messages to `refused`.
    ///
    /// If the provider did not set `bad`, it may have accepted every WR, so all count as posted.
    #[cold]
    pub(super) fn take_refusal(
        &mut self,
        bad: *const bindings::ib_send_wr,
        refused: impl FnMut(B, A, WcStatus),
    ) {
        while self.posted != self.staged && !ptr::eq(&self.request(self.posted).wr, bad) {
            let is_signalled = self.has_flag(self.posted, SendFlag::Signalled);
            self.posted += 1;
            if is_signalled {
                self.signalled = self.posted;
            }
        }
        self.unstage(refused);
    }

    /// Takes back the messages that were staged and not posted.
    #[cold]
    pub(super) fn unstage(&mut self, mut done: impl FnMut(B, A, WcStatus)) {
        while self.staged != self.posted {
            self.staged -= 1;
            // SAFETY: The adapter does not have the message, which was not posted.
            if let Some((message, target)) = unsafe { self.release(self.staged) } {
                done(message, target, WcStatus::OtherErr);
            }
        }
    }

    /// Takes back message `number`, which ended with `status`, and the unsignalled ones before it.
    /// A number that is not in flight is ignored.
    ///
    /// # Safety
    ///
    /// A completion of this ring's QP named `number`.
    #[inline]
    pub(super) unsafe fn finish(
        &mut self,
        number: u64,
        status: WcStatus,
        mut done: impl FnMut(B, A, WcStatus),
    ) {
        while self.finished <= number && number < self.posted {
            let oldest = self.finished;
            self.finished = oldest.wrapping_add(1);
            // SAFETY: A queue completes in order, so the adapter has finished with this one too.
            if let Some((message, target)) = unsafe { self.release(oldest) } {
                done(
                    message,
                    target,
                    if oldest == number {
                        status
                    } else {
                        WcStatus::Success
                    },
                );
            }
        }
    }

    /// Takes back every message.
    ///
    /// # Safety
    ///
    /// The QP has been reset or destroyed since the last post.
    pub(super) unsafe fn clear(&mut self, mut done: impl FnMut(B, A, WcStatus)) {
        self.unstage(&mut done);
        for number in self.finished..self.posted {
            // SAFETY: By the function's contract.
            if let Some((message, target)) = unsafe { self.release(number) } {
                done(message, target, WcStatus::WrFlushErr);
            }
        }
        self.finished = self.posted;
    }
}

impl<B: Gather, A> Drop for Ring<B, A> {
    fn drop(&mut self) {
        // SAFETY: The QP holds the ring until it is destroyed.
        unsafe { self.clear(|message, _, _| message.refuse(ENODEV)) };
    }
}

#[cold]
pub(super) fn refuse(message: impl Gather, error: Error) -> Error {
    message.refuse(error);
    error
}

/// # Safety
///
/// `device` is valid, and `segment` is of a [`Gather`] that stays as it is until it is unmapped.
#[inline(always)]
unsafe fn map_segment(
    device: *mut bindings::ib_device,
    segment: Segment,
    entry: &mut bindings::ib_sge,
) -> Result {
    // SAFETY: By the function's contract.
    let status = unsafe {
        match segment {
            Segment::Linear { start, len } => {
                entry.length = len;
                bindings::ib_dma_map_single_out(
                    device,
                    start.as_ptr().cast(),
                    len as usize,
                    &mut entry.addr,
                )
            }
            Segment::Paged { page, offset, len } => {
                entry.length = len;
                let (page, offset, len) = (page.as_ptr(), offset as usize, len as usize);
                bindings::ib_dma_map_page_out(device, page, offset, len, &mut entry.addr)
            }
        }
    };
    (status == 0).then_some(()).ok_or(ENOMEM)
}

/// Maps `message` into the SGEs of `request`, and makes the WR an `IB_WR_LSO` if `offload` asks for
/// TSO.
///
/// # Safety
///
/// `device` is valid, and the WR has `max_sge` SGEs that nothing else uses. The message is neither
/// dropped nor changed until they are unmapped.
#[inline(never)]
unsafe fn map(
    device: *mut bindings::ib_device,
    message: &impl Gather,
    offload: Offload,
    request: &mut bindings::ib_ud_wr,
    max_sge: usize,
) -> Result {
    // SAFETY: By the function's contract.
    let entries = unsafe { slice::from_raw_parts_mut(request.wr.sg_list, max_sge) };
    let (mut count, mut header) = (0, ptr::null_mut::<u8>());
    let mut result = message.segments(|mut segment| {
        // The provider copies the LSO header into the WQE, so the header is not mapped.
        if let (Offload::Segmentation { header_len, .. }, true) = (offload, header.is_null()) {
            let Segment::Linear { start, len } = &mut segment else {
                return Err(EINVAL);
            };
            *len = len.checked_sub(header_len.into()).ok_or(EINVAL)?;
            header = start.as_ptr();
            if *len == 0 {
                return Ok(());
            }
            // SAFETY: The segment is longer than `header_len`.
            *start = unsafe { start.add(header_len.into()) };
        }
        // SAFETY: By the function's contract.
        unsafe { map_segment(device, segment, entries.get_mut(count).ok_or(EMSGSIZE)?) }?;
        count += 1;
        Ok(())
    });
    request.wr.num_sge = count as c_int;
    if let Offload::Segmentation {
        header_len,
        payload_len,
    } = offload
    {
        let is_sound = (1..=MAX_LSO_HEADER).contains(&header_len) && payload_len != 0 && count != 0;
        result = result.and(is_sound.then_some(()).ok_or(EINVAL));
        request.wr.opcode = bindings::ib_wr_opcode_IB_WR_LSO;
        request.header = header.cast();
        (request.hlen, request.mss) = (header_len.into(), payload_len.into());
    }
    // SAFETY: These SGEs were just mapped, and have not been posted to the adapter.
    result.inspect_err(|_| unsafe { unmap(device, &entries[..count]) })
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
