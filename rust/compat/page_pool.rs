// SPDX-License-Identifier: GPL-2.0

//! Receive pages from a `struct page_pool`, which keeps them mapped until it is destroyed.

use crate::bindings;
use core::ptr::NonNull;
use kernel::{error::from_err_ptr, prelude::*};

/// The source of pages of one order. A page is freed with `put_rx_page()`, or by an skb that
/// `skb_add_rx_page()` has given it to.
///
/// # Invariants
///
/// The pointer is a live pool.
pub struct RxPages(*mut bindings::page_pool);

/// The DMA mapping of a page. Here the pool records it.
pub struct Mapping(());

impl RxPages {
    /// Creates a source that recycles about `pages` pages, and maps them for any `device`.
    ///
    /// # Safety
    ///
    /// `device` is null, or stays bound to its driver until the result is dropped.
    pub unsafe fn new(device: *mut bindings::device, pages: u32, order: u8) -> Result<Self> {
        // SAFETY: By the function's contract. Destroying the pool unmaps all of its pages.
        from_err_ptr(unsafe { bindings::page_pool_create_rx(device, pages, order.into()) })
            .map(Self)
    }

    /// Allocates a page that is synchronised for the device.
    ///
    /// # Safety
    ///
    /// `flags` allow neither sleeping nor high memory.
    #[inline]
    pub unsafe fn alloc(
        &mut self,
        flags: bindings::gfp_t,
    ) -> Option<(NonNull<bindings::page>, Mapping)> {
        // SAFETY: The pool is live, and `&mut self` keeps other allocations out.
        let page = NonNull::new(unsafe { bindings::page_pool_alloc_pages(self.0, flags) })?;
        Some((page, Mapping(())))
    }
}

impl Drop for RxPages {
    fn drop(&mut self) {
        // SAFETY: The pool is live and is not used again. It waits by itself for pages in flight.
        unsafe { bindings::page_pool_destroy(self.0) }
    }
}

impl Mapping {
    /// The DMA address, if the source has a device.
    ///
    /// # Safety
    ///
    /// `page` is the one that came with `self`, and is not freed.
    #[inline]
    pub unsafe fn address(&self, page: *mut bindings::page) -> u64 {
        // SAFETY: By the function's contract.
        unsafe { bindings::page_pool_get_dma_addr(page) }
    }

    /// Ends the device's use of the page.
    ///
    /// # Safety
    ///
    /// As for [`Mapping::address`]. The source is not dropped, and `self` is not used again.
    #[inline(always)]
    pub unsafe fn end(&self, _page: *mut bindings::page) {}
}
