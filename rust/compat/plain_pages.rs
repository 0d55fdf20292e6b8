// SPDX-License-Identifier: GPL-2.0

//! Receive pages from the page allocator, with the API of `page_pool.rs`.
//!
//! An older page pool cannot serve. It unmaps a page only when the stack gives it back, which may
//! be after the adapter and its IOMMU domain have gone. It also warns each minute for as long as a
//! socket holds a page of a destroyed pool. So here each page is mapped only while it is posted.

#![allow(missing_docs, clippy::missing_safety_doc)] // `page_pool.rs` has both.

use crate::bindings;
use core::ptr::NonNull;
use kernel::prelude::*;

pub struct RxPages {
    device: *mut bindings::device,
    order: u8,
}

pub struct Mapping {
    device: *mut bindings::device,
    address: u64,
}

impl RxPages {
    pub unsafe fn new(device: *mut bindings::device, _pages: u32, order: u8) -> Result<Self> {
        Ok(Self { device, order })
    }

    #[inline]
    pub unsafe fn alloc(
        &mut self,
        flags: bindings::gfp_t,
    ) -> Option<(NonNull<bindings::page>, Mapping)> {
        let (device, mut address) = (self.device, 0);
        // SAFETY: Any device is bound, and the new page is ours to map or to free.
        unsafe {
            let page = NonNull::new(bindings::alloc_rx_pages(flags, self.order.into()))?;
            if !device.is_null() && bindings::map_rx_page(device, page.as_ptr(), &mut address) != 0
            {
                bindings::put_rx_page(page.as_ptr());
                return None;
            }
            Some((page, Mapping { device, address }))
        }
    }
}

impl Mapping {
    #[inline]
    pub unsafe fn address(&self, _page: *mut bindings::page) -> u64 {
        self.address
    }

    #[inline]
    pub unsafe fn end(&self, page: *mut bindings::page) {
        if !self.device.is_null() {
            // SAFETY: By the function's contract the page is mapped, and the device still bound.
            unsafe { bindings::unmap_rx_page(self.device, page, self.address) }
        }
    }
}
