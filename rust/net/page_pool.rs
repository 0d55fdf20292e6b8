// SPDX-License-Identifier: GPL-2.0

//! Recycled pages for receive buffers.
//!
//! C header: [`include/net/page_pool/types.h`](srctree/include/net/page_pool/types.h)

use crate::bindings;
use core::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};
use dma_ext::PageSource;
use kernel::{device::Device, error::from_err_ptr, page::PAGE_SIZE, prelude::*};

/// A page pool. Wraps and owns a `struct page_pool`.
///
/// The pool is not tied to a NAPI instance, so several instances can share it. Allocation takes
/// `&mut self`, so they must share it under a lock.
///
/// # Invariants
///
/// `raw` is a live pool of pages of `order`, which maps them if and only if `maps`.
pub struct PagePool {
    raw: *mut bindings::page_pool,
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
    pub(crate) fn into_raw(self) -> *mut bindings::page {
        ManuallyDrop::new(self).raw.as_ptr()
    }
}

impl Drop for PoolPage {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::page_pool_put_full_page(self.raw.as_ptr()) }
    }
}

// SAFETY: The pool hands out unshared pages of its order, outside high memory as the GFP flags
// allow none. With a device it maps them until it is destroyed, and synchronises each as it
// recycles it.
unsafe impl PageSource for PagePool {
    type Page = PoolPage;

    unsafe fn new(device: Option<&Device>, pages: u32, order: u8) -> Result<Self> {
        if u32::from(order) > bindings::PAGE_ALLOC_COSTLY_ORDER {
            return Err(EINVAL);
        }
        let (raw_device, flags) = match device {
            Some(device) => (
                crate::device::raw_device(device),
                bindings::PP_FLAG_DMA_MAP | bindings::PP_FLAG_DMA_SYNC_DEV,
            ),
            None => (ptr::null_mut(), 0),
        };
        // SAFETY: If the flags need a device, it stays bound until `drop` destroys the pool, which
        // unmaps all of its pages.
        let raw = unsafe { bindings::page_pool_create_rx(raw_device, flags, pages, order.into()) };
        Ok(Self {
            raw: from_err_ptr(raw)?,
            order,
            maps: device.is_some(),
        })
    }

    #[inline]
    fn alloc(&mut self, uses_reserves: bool) -> Option<PoolPage> {
        // The flags must never allow sleeping, because the pool also uses them to record the DMA
        // mapping, with softirqs off.
        let flags = match uses_reserves {
            true => bindings::GFP_ATOMIC | bindings::__GFP_NOWARN,
            false => bindings::GFP_NOWAIT,
        };
        // SAFETY: The pool is live, and `&mut self` keeps other allocations out.
        let raw = NonNull::new(unsafe { bindings::page_pool_alloc_pages(self.raw, flags) })?;
        let order = self.order;
        Some(PoolPage { raw, order })
    }

    #[inline]
    fn dma_address(&self, page: &PoolPage) -> u64 {
        if !self.maps {
            return Self::address(page) as u64;
        }
        // SAFETY: The page belongs to a pool.
        let address = unsafe { bindings::page_pool_get_dma_addr(page.raw.as_ptr()) };
        #[allow(clippy::useless_conversion)] // `dma_addr_t` has 32 bits on some machines.
        address.into()
    }

    #[inline]
    fn address(page: &PoolPage) -> *const u8 {
        // SAFETY: The page is valid and is not in high memory.
        unsafe { bindings::lowmem_page_address(page.raw.as_ptr()) }.cast()
    }
}

impl Drop for PagePool {
    fn drop(&mut self) {
        // SAFETY: The pool is live and is not used again. It waits by itself for pages in flight.
        unsafe { bindings::page_pool_destroy(self.raw) }
    }
}
