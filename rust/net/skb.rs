// SPDX-License-Identifier: GPL-2.0

//! Socket buffers.
//!
//! C header: [`include/linux/skbuff.h`](srctree/include/linux/skbuff.h)

use crate::{bindings, Device, DropReason};
use core::{mem::ManuallyDrop, ptr::NonNull, slice};
use dma_ext::{Gather, Offload, Segment};
use kernel::{error::to_result, prelude::*};

/// The offset in `skb->cb` of the flag that [`Skb::set_tag`] stores.
pub(crate) const TAG: usize = 47;

/// An owned packet. Wraps `struct sk_buff`.
///
/// Free it with [`Skb::consume`] or [`Skb::free_reason`], because dropping it reports a drop with
/// no reason.
///
/// # Invariants
///
/// The `sk_buff` is valid, on no list, and has no other user. Its data may be shared with clones.
#[repr(transparent)]
pub struct Skb(NonNull<bindings::sk_buff>);

// SAFETY: An `sk_buff` may be used and freed on any thread.
unsafe impl Send for Skb {}
// SAFETY: The methods on `&self` only read.
unsafe impl Sync for Skb {}

impl Skb {
    /// # Safety
    ///
    /// `raw` meets the type's invariants, and the caller gives up its reference.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: *mut bindings::sk_buff) -> Self {
        // SAFETY: A valid pointer is not null.
        Self(unsafe { NonNull::new_unchecked(raw) })
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::sk_buff {
        self.0.as_ptr()
    }

    #[inline]
    pub(crate) fn into_raw(self) -> *mut bindings::sk_buff {
        ManuallyDrop::new(self).as_raw()
    }

    /// `skb->len`: the length of the data, including the fragments.
    #[expect(clippy::len_without_is_empty, reason = "it is `skb->len`")]
    #[inline]
    pub fn len(&self) -> u32 {
        // SAFETY: By the type invariants.
        unsafe { (*self.as_raw()).len }
    }

    /// `skb->truesize`: the memory that the packet takes up.
    #[inline]
    pub fn truesize(&self) -> u32 {
        // SAFETY: By the type invariants.
        unsafe { (*self.as_raw()).truesize }
    }

    /// The linear data: the `skb_headlen()` bytes at `skb->data`.
    #[inline]
    pub fn linear(&self) -> &[u8] {
        let raw = self.as_raw();
        // SAFETY: That many bytes at `data` belong to the packet. Changes need `&mut self`, and a
        // clone's owner must make a copy before it writes to them.
        unsafe {
            slice::from_raw_parts(
                (*raw).data,
                (*raw).len.wrapping_sub((*raw).data_len) as usize,
            )
        }
    }

    /// Makes [`Skb::linear`] hold at least `len` bytes, with `pskb_may_pull()`. Fails with `EINVAL`
    /// if the packet is shorter.
    pub fn may_pull(&mut self, len: usize) -> Result {
        let len = c_uint::try_from(len).ok().filter(|&len| len <= self.len());
        let len = len.ok_or(EINVAL)?;
        // SAFETY: By the type invariants.
        match unsafe { bindings::pskb_may_pull(self.as_raw(), len) } {
            true => Ok(()),
            false => Err(ENOMEM),
        }
    }

    /// Removes `len` bytes from the start of the linear data, as `skb_pull()` does.
    #[inline]
    pub fn pull(&mut self, len: usize) -> Result {
        if len > self.linear().len() {
            return Err(EINVAL);
        }
        // SAFETY: By the type invariants, and the bytes are in the linear part.
        unsafe {
            (*self.as_raw()).len = self.len().wrapping_sub(len as c_uint);
            (*self.as_raw()).data = (*self.as_raw()).data.add(len);
        }
        Ok(())
    }

    /// Puts `header` in front of the data, with `skb_cow_head()` and `skb_push()`.
    pub fn push(&mut self, header: &[u8]) -> Result {
        let len = u8::try_from(header.len())?.into();
        // SAFETY: By the type invariants.
        to_result(unsafe { bindings::skb_cow_head(self.as_raw(), len) })?;
        // SAFETY: There is now that much headroom, and it is ours to write.
        unsafe {
            let start = bindings::skb_push(self.as_raw(), len);
            start.cast::<u8>().copy_from(header.as_ptr(), header.len());
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn shared_info(&self) -> *mut bindings::skb_shared_info {
        // SAFETY: By the type invariants. On 64-bit kernels `end` is an offset, as its type checks.
        unsafe {
            let end: c_uint = (*self.as_raw()).end;
            (*self.as_raw()).head.add(end as usize).cast()
        }
    }

    #[inline]
    fn is_linear(&self) -> bool {
        // SAFETY: By the type invariants.
        unsafe { (*self.as_raw()).data_len == 0 }
    }

    /// Whether the skb has no `frag_list`, and its linear data and fragments together need at most
    /// `limit` SGEs.
    #[inline]
    pub fn fits_sges(&self, limit: u32) -> bool {
        if self.is_linear() {
            return true;
        }
        let info = self.shared_info();
        // SAFETY: The shared info is valid, and these fields do not change while it is shared.
        unsafe { u32::from((*info).nr_frags) < limit && (*info).frag_list.is_null() }
    }

    /// Calls `skb_linearize()` unless the skb [fits](Skb::fits_sges) `limit` SGEs.
    #[inline]
    pub fn limit_frags(&mut self, limit: u32) -> Result {
        if self.fits_sges(limit) {
            return Ok(());
        }
        // SAFETY: By the type invariants.
        to_result(unsafe { bindings::skb_linearize(self.as_raw()) })
    }

    /// Calls `skb_orphan()`, which releases the packet's charge on the sending socket now rather
    /// than when the packet is freed.
    #[inline]
    pub fn orphan(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::skb_orphan(self.as_raw()) }
    }

    /// A number that identifies the packet's flow without parsing its headers: the ports of the
    /// sending TCP or UDP socket, or else the skb's hash if it has one. All packets of one socket
    /// have the same number, including IP fragments.
    #[inline]
    pub fn known_flow(&self) -> Option<u32> {
        // SAFETY: The packet is valid, and holds its socket.
        Some(unsafe { bindings::skb_known_flow(self.as_raw()) }).filter(|&flow| flow != 0)
    }

    /// Whether the sender waits for the skb to be freed, as `skb_zcopy()` says. That is so even if
    /// the stack has copied the data after all.
    #[inline]
    pub fn is_zcopy(&self) -> bool {
        // SAFETY: The shared info is valid. A clone's owner may clear the flag at any time.
        let flags = unsafe { (&raw const (*self.shared_info()).flags).read_volatile() };
        u32::from(flags) & bindings::SKBFL_ZEROCOPY_ENABLE != 0
    }

    /// Whether the data is in a packet socket's transmit ring. Older kernels let the sender
    /// overwrite it as soon as [`Skb::orphan`] has run.
    pub fn is_in_tx_ring(&self) -> bool {
        // SAFETY: By the type invariants.
        self.is_zcopy() && unsafe { bindings::skb_is_from_packet_socket(self.as_raw()) }
    }

    /// Whether the packet is charged to a socket that stops sending before it has `bytes` of
    /// packets waiting.
    pub fn sender_blocks_within(&self, bytes: usize) -> bool {
        let bytes = bytes.try_into().unwrap_or(c_int::MAX);
        // SAFETY: The packet is valid, and holds its socket.
        unsafe { bindings::skb_sender_blocks_within(self.as_raw(), bytes) }
    }

    /// `skb->priority`.
    pub fn priority(&self) -> u32 {
        // SAFETY: By the type invariants.
        unsafe { bindings::skb_priority(self.as_raw()) }
    }

    /// Whether the packet needs checksum offload or TSO from the device; see [`Gather::offload`].
    #[inline]
    pub fn needs_offload(&self) -> bool {
        // SAFETY: By the type invariants.
        unsafe { bindings::skb_needs_offload(self.as_raw()) }
    }

    /// `gso_size`: the payload of each segment of a GSO packet, or 0 for any other packet.
    #[inline]
    pub(crate) fn gso_size(&self) -> u16 {
        // SAFETY: The shared info is valid, and this field does not change while it is shared.
        unsafe { (*self.shared_info()).gso_size }
    }

    /// The bytes up to the end of the TCP header, if that much is linear.
    fn tcp_headers_len(&self) -> Option<u16> {
        const DATA_OFFSET: usize = 12;
        // SAFETY: By the type invariants.
        let start = unsafe { bindings::skb_transport_offset(self.as_raw()) };
        let start = usize::try_from(start).ok()?;
        let words = self.linear().get(start + DATA_OFFSET)? >> 4;
        (start + usize::from(words) * 4).try_into().ok()
    }

    /// Stores a flag of the driver's in the last byte of `skb->cb`.
    #[inline]
    pub fn set_tag(&mut self, tag: bool) {
        // SAFETY: By the type invariants, and the control buffer belongs to the packet's owner.
        unsafe { (*self.as_raw()).cb[TAG] = tag.into() }
    }

    /// The flag that [`Skb::set_tag`] stored. The value is arbitrary before that call, and after
    /// the stack has handled the packet.
    #[inline]
    pub fn tag(&self) -> bool {
        // SAFETY: By the type invariants.
        unsafe { (*self.as_raw()).cb[TAG] != 0 }
    }

    /// Takes the software transmit timestamp, if the sender asked for one, with
    /// `skb_tx_timestamp()`. `device` is the one that sends the packet.
    #[inline]
    pub fn tx_timestamp(&mut self, device: &Device) {
        // SAFETY: By the type invariants, and the device is valid during the call.
        unsafe { bindings::skb_tx_timestamp(self.as_raw(), device.as_raw()) }
    }

    /// Frees a packet that was handled successfully, with `napi_consume_skb()`. Works in any
    /// context.
    #[inline]
    pub fn consume(self) {
        // SAFETY: We give up the only reference. The call works in any context.
        unsafe { bindings::skb_consume_any(self.into_raw()) }
    }

    /// Frees a dropped packet with `dev_kfree_skb_any_reason()`.
    #[inline]
    pub fn free_reason(self, reason: DropReason) {
        self.free(reason.as_raw());
    }

    #[inline]
    fn free(self, reason: bindings::skb_drop_reason) {
        // SAFETY: We give up the only reference. The call works in any context.
        unsafe { bindings::dev_kfree_skb_any_reason(self.into_raw(), reason) }
    }
}

impl Drop for Skb {
    #[inline]
    fn drop(&mut self) {
        Self(self.0).free(bindings::skb_drop_reason_SKB_DROP_REASON_NOT_SPECIFIED);
    }
}

// SAFETY: The head is in the linear map, and the packet holds a reference to it and to each page.
// Only methods on `&mut self` replace them, and orphaning does not.
unsafe impl Gather for Skb {
    #[inline]
    fn contiguous(&self) -> Option<&[u8]> {
        self.is_linear().then(|| self.linear())
    }

    fn refuse(self, error: Error) {
        self.free_reason(error.into());
    }

    fn orphan(&mut self) {
        self.orphan();
    }

    #[inline]
    fn offload(&self) -> Offload {
        if !self.needs_offload() {
            return Offload::None;
        }
        match self.gso_size() {
            0 => Offload::Checksum,
            // If the TCP header is not linear, report a header length of 0, which every device
            // rejects.
            payload_len => Offload::Segmentation {
                header_len: self.tcp_headers_len().unwrap_or(0),
                payload_len,
            },
        }
    }

    #[inline]
    fn segments(&self, mut visit: impl FnMut(Segment) -> Result) -> Result {
        let head = self.linear();
        if !head.is_empty() {
            visit(Segment::Linear {
                start: NonNull::from(head).cast(),
                len: head.len() as u32,
            })?;
        }
        if self.is_linear() {
            return Ok(());
        }
        let info = self.shared_info();
        // SAFETY: The shared info is valid, and these fields do not change while it is shared.
        let (frags, is_chained) = unsafe {
            let frags = (&raw const (*info).frags).cast::<bindings::skb_frag_t>();
            let count = (*info).nr_frags.into();
            (
                slice::from_raw_parts(frags, count),
                !(*info).frag_list.is_null(),
            )
        };
        if is_chained {
            return Err(EINVAL);
        }
        for frag in frags {
            let (offset, len) = compat::skb_frag_range(frag);
            if len == 0 {
                continue;
            }
            // SAFETY: `frag` is valid. The result is null for memory that is not a page.
            let page = NonNull::new(unsafe { bindings::skb_frag_page(frag) }).ok_or(EFAULT)?;
            visit(Segment::Paged { page, offset, len })?;
        }
        Ok(())
    }
}
