// SPDX-License-Identifier: GPL-2.0

//! Mock messages and pages that record when they are freed.

use super::provider::SharedScript;
use core::ptr::NonNull;
use dma_ext::{Gather, PageSource, Segment};
use kernel::{
    device::Device,
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, AtomicFlag, Relaxed},
};

/// The number of messages that were dropped while a QP existed. A global is enough, because the
/// tests run one at a time.
pub(super) static EARLY_DROPS: Atomic<u32> = Atomic::new(0);
pub(super) static LIVE_PAGES: Atomic<i32> = Atomic::new(0);
/// Allocations fail while this many pages are live.
pub(super) static PAGE_LIMIT: Atomic<i32> = Atomic::new(i32::MAX);
/// While set, only order-0 allocations succeed.
pub(super) static IS_FRAGMENTED: AtomicFlag = AtomicFlag::new(false);

pub(super) const SEGMENT_LEN: usize = 16;

/// A mock message, which needs one SGE for each [`SEGMENT_LEN`] bytes.
pub(super) struct Letter {
    pub(super) serial: u32,
    pub(super) sender_is_free: bool,
    pub(super) bytes: KVec<u8>,
    /// Whether [`Gather::contiguous`] returns the whole message.
    pub(super) is_whole: bool,
    script: SharedScript,
}

impl Letter {
    pub(super) fn new(script: &SharedScript, serial: u32, segments: usize) -> Result<Self> {
        Ok(Self {
            serial,
            sender_is_free: false,
            is_whole: false,
            bytes: KVec::from_elem(0, segments * SEGMENT_LEN, GFP_KERNEL)?,
            script: script.clone(),
        })
    }
}

// SAFETY: The bytes are from `kmalloc`, and are neither moved nor freed before the `Letter` is
// dropped.
unsafe impl Gather for Letter {
    fn segments(&self, visit: impl FnMut(Segment) -> Result) -> Result {
        let segment = |segment: &[u8]| Segment::Linear {
            start: NonNull::from(segment).cast(),
            len: segment.len() as u32,
        };
        self.bytes
            .chunks(SEGMENT_LEN)
            .map(segment)
            .try_for_each(visit)
    }

    fn contiguous(&self) -> Option<&[u8]> {
        self.is_whole.then_some(&self.bytes)
    }

    fn orphan(&mut self) {
        self.sender_is_free = true;
    }
}

impl Drop for Letter {
    fn drop(&mut self) {
        EARLY_DROPS.fetch_add(u32::from(self.script.lock().qps != 0), Relaxed);
    }
}

/// A mock page allocator, which counts its pages in [`LIVE_PAGES`].
pub(super) struct Pages {
    order: u8,
}

/// A page from [`Pages`].
pub(super) struct Page(KVec<u8>);

// SAFETY: Each page is an allocation of its own, and with no device it needs no mapping.
unsafe impl PageSource for Pages {
    type Page = Page;
    type Filled = Page;

    unsafe fn new(device: Option<&Device>, _pages: u32, order: u8) -> Result<Self> {
        device.is_none().then_some(Self { order }).ok_or(EOPNOTSUPP)
    }

    fn alloc(&mut self, _uses_reserves: bool) -> Option<Page> {
        if LIVE_PAGES.load(Relaxed) >= PAGE_LIMIT.load(Relaxed)
            || (self.order != 0 && IS_FRAGMENTED.load(Relaxed))
        {
            return None;
        }
        let bytes = KVec::from_elem(0, PAGE_SIZE << self.order, GFP_ATOMIC).ok()?;
        LIVE_PAGES.fetch_add(1, Relaxed);
        Some(Page(bytes))
    }

    fn dma_address(&self, page: &Page) -> u64 {
        Self::address(page) as u64
    }

    fn into_filled(page: Page) -> Page {
        page
    }

    fn address(page: &Page) -> *const u8 {
        page.0.as_ptr()
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        LIVE_PAGES.fetch_add(-1, Relaxed);
    }
}
