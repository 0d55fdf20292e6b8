// SPDX-License-Identifier: GPL-2.0

//! The terms on which one subsystem uses another's device, and lends it memory.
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
    /// Its device on the bus.
    fn bus_device(&self) -> Option<&Device>;

    /// The network namespace that it is in.
    fn namespace(&self) -> *mut c_void;
}

/// A physically contiguous, non-empty piece of a message.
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
        /// Where in it the piece starts.
        offset: u32,
        /// The size in bytes.
        len: u32,
    },
}

/// What is left for a device to do to an IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offload {
    /// Nothing.
    None,
    /// Computing its checksums.
    Checksum,
    /// Cutting it into TCP segments, each with its checksums.
    Segmentation {
        /// The bytes that start every segment. They are in the first [`Segment`].
        header_len: u16,
        /// The most bytes that follow them.
        payload_len: u16,
    },
}

/// A message that a device can read in place.
///
/// # Safety
///
/// The segments may be mapped for DMA, and stay allocated and in place until the value is dropped
/// or borrowed mutably. The same holds for the result of [`Gather::contiguous`]. Neither moving the
/// value nor [`Gather::release_sender`] affects them.
pub unsafe trait Gather: Send + Sized + 'static {
    /// Passes the segments to `visit` in order, and stops at the first error.
    fn segments(&self, visit: impl FnMut(Segment) -> Result) -> Result;

    /// All of the message, if it is one [`Segment::Linear`].
    #[inline]
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    /// Ends a message that will not be sent. `ENODEV` says that its queue has ended.
    fn refuse(self, _error: Error) {}

    /// Stops holding up whoever made the message, since the device may keep it for long.
    fn release_sender(&mut self) {}

    /// What the device must do before the message is complete.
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
    /// An owned page. Dropping it frees it.
    type Page: Send;

    /// Creates an allocator that recycles about `pages` pages and maps them for `device`.
    ///
    /// With no device, a page's DMA address is its kernel address.
    ///
    /// # Safety
    ///
    /// `device` is bound to its driver until the allocator is dropped, which unmaps the pages.
    unsafe fn new(device: Option<&Device>, pages: u32, order: u8) -> Result<Self>;

    /// Allocates a page without sleeping. A caller that can try again later leaves the reserves
    /// alone.
    fn alloc(&mut self, uses_reserves: bool) -> Option<Self::Page>;

    /// Where the device finds a page of this allocator.
    fn dma_address(&self, page: &Self::Page) -> u64;

    /// Where the CPU finds a page.
    fn address(page: &Self::Page) -> *const u8;
}
