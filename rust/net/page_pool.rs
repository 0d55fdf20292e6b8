// SPDX-License-Identifier: GPL-2.0

//! Recycled pages for receive buffers.
//!
//! C header: [`include/net/page_pool/types.h`](srctree/include/net/page_pool/types.h)

use crate::bindings;
use compat::{Mapping, RxPages};
use core::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};
use dma_ext::PageSource;
use kernel::{device::Device, page::PAGE_SIZE, prelude::*};

/// A page pool. Wraps and owns a `struct page_pool`, where the kernel has one that can serve.
///
/// The pool is not tied to a NAPI instance, so several instances can share it. Allocation takes
/// `&mut self`, so they must share it under a lock.
///
/// # Invariants
///
/// `pages` gives pages of `order`, and maps them if and only if `maps`.
pub struct PagePool {
    pages: RxPages,
    order: u8,
    maps: bool,
}

// SAFETY: A pool needs its allocations serialised, which `&mut self` does, and nothing else.
unsafe impl Send for PagePool {}

/// An owned `struct page` from a [`PagePool`]. Dropping it returns it to the pool, which must not
/// happen in a hard interrupt.
///
/// # Invariants
///
/// The page is of `order`, came from a pool and has no other user. The C core keeps that pool alive
/// until the page is returned.
pub struct PoolPage {
    raw: NonNull<bindings::page>,
    order: u8,
}

// SAFETY: A page may be returned to its pool from any thread.
unsafe impl Send for PoolPage {}

impl PoolPage {
    #[inline]
    pub(crate) fn size(&self) -> usize {
        PAGE_SIZE.wrapping_shl(self.order.into())
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::page {
        self.raw.as_ptr()
    }

    #[inline]
    pub(crate) fn into_raw(self) -> *mut bindings::page {
        ManuallyDrop::new(self).raw.as_ptr()
    }
}

impl Drop for PoolPage {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::put_rx_page(self.raw.as_ptr()) }
    }
}

/// A [`PoolPage`] that a device may write to.
///
/// # Invariants
///
/// `mapping` is that of `page`, and their pool is not dropped.
pub struct MappedPage {
    page: PoolPage,
    mapping: Mapping,
}

// SAFETY: A page may be unmapped and freed on any thread.
unsafe impl Send for MappedPage {}

impl MappedPage {
    #[inline]
    fn raw(&self) -> *mut bindings::page {
        self.page.raw.as_ptr()
    }
}

impl Drop for MappedPage {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { self.mapping.end(self.raw()) }
    }
}

// SAFETY: The pool hands out unshared pages of its order, outside high memory as the GFP flags
// allow none. With a device each is mapped and synchronised when it is handed out.
unsafe impl PageSource for PagePool {
    type Page = MappedPage;
    type Filled = PoolPage;

    unsafe fn new(device: Option<&Device>, pages: u32, order: u8) -> Result<Self> {
        if u32::from(order) > bindings::PAGE_ALLOC_COSTLY_ORDER {
            return Err(EINVAL);
        }
        let raw_device = device.map_or(ptr::null_mut(), crate::device::raw_device);
        Ok(Self {
            // SAFETY: By the function's contract.
            pages: unsafe { RxPages::new(raw_device, pages, order) }?,
            order,
            maps: device.is_some(),
        })
    }

    #[inline]
    fn alloc(&mut self, uses_reserves: bool) -> Option<MappedPage> {
        // The flags must never allow sleeping, because the pool also uses them to record the DMA
        // mapping, with softirqs off.
        let flags = match uses_reserves {
            true => bindings::GFP_ATOMIC,
            false => bindings::GFP_NOWAIT,
        } | bindings::__GFP_NOWARN;
        // SAFETY: The flags allow neither sleeping nor high memory.
        let (raw, mapping) = unsafe { self.pages.alloc(flags) }?;
        let order = self.order;
        let page = PoolPage { raw, order };
        Some(MappedPage { page, mapping })
    }

    fn release(page: MappedPage) {
        // A pool does not recycle a page that has another reference.
        let raw = page.raw();
        // SAFETY: The page is valid, and the reference taken here keeps it so until it is put.
        unsafe {
            bindings::get_rx_page(raw);
            drop(page);
            bindings::put_released_page(raw);
        }
    }

    #[inline]
    fn dma_address(&self, page: &MappedPage) -> u64 {
        if !self.maps {
            return Self::address(page) as u64;
        }
        // SAFETY: By the type invariants.
        unsafe { page.mapping.address(page.raw()) }
    }

    #[inline]
    fn into_filled(page: MappedPage) -> PoolPage {
        let page = ManuallyDrop::new(page);
        // SAFETY: By the type invariants, and `page` is neither used again nor dropped.
        unsafe {
            page.mapping.end(page.raw());
            ptr::read(&page.page)
        }
    }

    #[inline]
    fn address(page: &MappedPage) -> *const u8 {
        // SAFETY: The page is valid and is not in high memory.
        unsafe { bindings::lowmem_page_address(page.raw()) }.cast()
    }
}
