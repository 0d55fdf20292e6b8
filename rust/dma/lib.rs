// SPDX-License-Identifier: GPL-2.0

//! Traits through which one subsystem uses another's device, and passes it memory for DMA.
//!
//! The networking and the RDMA abstractions meet in these traits, so that neither needs to know
//! the other.
//!
//! # Examples
//!
//! Counting the SGEs that a message needs, whatever kind of message it is:
//!
//! ```
//! use dma_ext::Gather;
//!
//! fn count_sges(message: &impl Gather) -> Result<u32> {
//!     let mut count = 0;
//!     message.segments(|_| {
//!         count += 1;
//!         Ok(())
//!     })?;
//!     Ok(count)
//! }
//! ```

mod netdev;

pub use netdev::{GuidKind, HeldNetdev, VirtualFunctions};

use core::ptr::NonNull;
use ffi_ext as bindings;
use kernel::{device::Device, prelude::*};

/// The hardware that a network interface belongs to.
///
/// # Safety
///
/// If [`Adapter::namespace`] is called in an RCU read-side section, its result points to a
/// `struct net` until the end of that section.
pub unsafe trait Adapter {
    /// The adapter's parent device on the bus.
    fn bus_device(&self) -> Option<&Device>;

    /// The adapter's network namespace, as a pointer to `struct net`.
    fn namespace(&self) -> *mut c_void;
}

/// A physically contiguous, non-empty part of a message, which is mapped as one SGE.
#[derive(Clone, Copy)]
pub enum Segment {
    /// Memory in the kernel's linear map.
    Linear {
        /// The first byte.
        start: NonNull<u8>,
        /// The size in bytes.
        len: u32,
    },
    /// Part of a page, which may be compound.
    Paged {
        /// The page.
        page: NonNull<bindings::page>,
        /// The offset of the first byte within the page.
        offset: u32,
        /// The size in bytes.
        len: u32,
    },
}

/// The transmit offload that an IP packet needs from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offload {
    /// No offload.
    None,
    /// Checksum offload.
    Checksum,
    /// TSO: the device splits the packet into TCP segments, and computes the checksums of each.
    Segmentation {
        /// The length of the headers that every TCP segment repeats. The headers are in the first
        /// [`Segment`].
        header_len: u16,
        /// The maximum payload of each TCP segment (the MSS).
        payload_len: u16,
    },
}

/// A message that a device can read in place.
///
/// # Safety
///
/// The segments may be mapped for DMA, and stay allocated and in place until the value is dropped
/// or borrowed mutably. The same holds for the result of [`Gather::contiguous`]. Neither moving the
/// value nor [`Gather::orphan`] affects them.
pub unsafe trait Gather: Send + Sized + 'static {
    /// Passes the segments to `visit` in order, and stops at the first error.
    fn segments(&self, visit: impl FnMut(Segment) -> Result) -> Result;

    /// Returns the whole message, if it consists of one [`Segment::Linear`].
    #[inline]
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    /// Frees a message that will not be sent. `ENODEV` means that its queue was destroyed.
    fn refuse(self, _error: Error) {}

    /// Stops charging the message to its sender, as `skb_orphan()` does, because the device may
    /// hold the message for a long time.
    fn orphan(&mut self) {}

    /// The offload that the message needs from the device.
    #[inline]
    fn offload(&self) -> Offload {
        Offload::None
    }
}

/// An allocator of pages of one order, which a device can write to.
///
/// # Safety
///
/// A page has no other user, is `PAGE_SIZE << order` bytes long, and stays at
/// [`PageSource::address`] for as long as it exists. While its allocator exists too, it is mapped
/// from the device at [`PageSource::dma_address`]. It is allocated synchronised for the device.
pub unsafe trait PageSource: Send + Sized + Unpin + 'static {
    /// An owned page that is mapped. Dropping it frees it.
    type Page: Send;
    /// An owned page that the device has finished with. It may outlive the allocator.
    type Filled: Send;

    /// Creates an allocator that recycles about `pages` pages and maps them for `device`.
    ///
    /// With no device, a page's DMA address is its kernel address.
    ///
    /// # Safety
    ///
    /// `device` is bound to its driver until the allocator is dropped. By then each page has been
    /// dropped, leaked or passed to [`PageSource::into_filled`].
    unsafe fn new(device: Option<&Device>, pages: u32, order: u8) -> Result<Self>;

    /// Allocates a page without sleeping. A caller that can retry later passes false for
    /// `uses_reserves`, to spare the atomic memory reserves.
    fn alloc(&mut self, uses_reserves: bool) -> Option<Self::Page>;

    /// Gives a page back to the system, where dropping it may keep it for recycling.
    fn release(page: Self::Page) {
        drop(page);
    }

    /// The DMA address of a page from this allocator.
    fn dma_address(&self, page: &Self::Page) -> u64;

    /// Ends the device's access to a page. What is needed of it has been synchronised for the CPU.
    fn into_filled(page: Self::Page) -> Self::Filled;

    /// The kernel virtual address of a page.
    fn address(page: &Self::Page) -> *const u8;
}
