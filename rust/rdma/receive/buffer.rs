// SPDX-License-Identifier: GPL-2.0

//! One receive buffer: its pages, its SGEs and its WR.
//!
//! Each page costs the driver, the stack and the adapter some work, which favours large pages. But
//! a socket is charged the whole size of a partly used page, which favours small ones. So a buffer
//! starts with an order-0 page, and each further page doubles the buffer's size. When memory is too
//! fragmented for that, the buffer uses only order-0 pages.

use crate::{bindings, Pd};
use core::ptr;
use dma_ext::PageSource;
use kernel::{page::PAGE_SIZE, prelude::*};

/// The maximum size of a receive buffer, in bytes.
pub const MAX_BUFFER_SIZE: u32 = 65536;

pub(super) const MAX_PAGES: usize = (MAX_BUFFER_SIZE as usize).div_ceil(PAGE_SIZE);

const ORDERS: usize = 4;

/// The distance between separately stored GRHs, chosen so that no two share a cache line.
const HEADER_STRIDE: usize = 128;

/// The size of each of a queue's buffers.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The number of bytes in the buffer's pages, at most `MAX_PAGES * PAGE_SIZE`.
    pub(super) size: usize,
    /// The size of the separately stored GRH that precedes those bytes, or 0. The GRH is stored
    /// separately if it would otherwise cost each buffer one more page.
    pub(super) grh_len: usize,
}

impl Shape {
    /// The most pages that a buffer has.
    pub(super) fn pages(self) -> u32 {
        self.size.div_ceil(PAGE_SIZE) as u32
    }

    /// The length of each page's SGE. With `is_split`, all pages are of order 0.
    fn lengths(self, is_split: bool) -> impl Iterator<Item = usize> {
        let mut start = 0;
        core::iter::from_fn(move || {
            let most = match is_split {
                true => PAGE_SIZE,
                false => start.max(PAGE_SIZE),
            };
            let len = most.min(self.size - start);
            start += len;
            (len != 0).then_some(len)
        })
    }
}

/// The order of the smallest page that holds `len` bytes.
#[inline]
fn order_for(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / PAGE_SIZE).leading_zeros()) as usize
}

/// A receive queue's page allocators, indexed by order, and the pages that hold the separately
/// stored GRHs.
///
/// The queue's `Buffers` owns the pool, under one of its two locks.
pub(super) struct Pool<P: PageSource> {
    headers: KVec<P::Page>,
    sources: [Option<P>; ORDERS],
}

impl<P: PageSource> Pool<P> {
    /// Creates a pool for a queue of `capacity` buffers, which recycles the pages of `count`.
    ///
    /// # Safety
    ///
    /// The pool is dropped before `pd` is and after the pages that it has given, or never.
    pub(super) unsafe fn new(pd: &Pd, shape: Shape, count: u32, capacity: u32) -> Result<Self> {
        let device = pd.device().dma_device();
        let mut pool = Self {
            headers: KVec::new(),
            sources: [const { None }; ORDERS],
        };
        // SAFETY: By the function's contract, and a client is removed before its device is unbound.
        let source_of = |pages, order| unsafe { P::new(device, pages, order) };
        let singles = source_of(count.saturating_mul(shape.pages()), 0)?;
        let singles = pool.sources[0].insert(singles);
        while shape.grh_len != 0
            && pool.headers.len() * PAGE_SIZE < capacity as usize * HEADER_STRIDE
        {
            let page = singles.alloc(false).ok_or(ENOMEM)?;
            pool.headers.push(page, GFP_KERNEL)?;
        }
        for (order, source) in pool.sources.iter_mut().enumerate().skip(1) {
            let each = shape.lengths(false).filter(|&len| order_for(len) == order);
            let pages = count.saturating_mul(each.count() as u32);
            if pages != 0 {
                *source = Some(source_of(pages, order as u8)?);
            }
        }
        Ok(pool)
    }

    /// Allocates a page of at least `len` bytes, and returns it with its DMA address. Only an
    /// order-0 allocation may use the memory reserves.
    #[inline]
    fn alloc(&mut self, len: usize, uses_reserves: bool) -> Option<(P::Page, u64)> {
        let source = self.sources.get_mut(order_for(len))?.as_mut()?;
        let page = source.alloc(uses_reserves && len <= PAGE_SIZE)?;
        let address = source.dma_address(&page);
        Some((page, address))
    }
}

/// One receive buffer: a `struct ib_recv_wr`, its SGEs and their pages. The `buffers` module
/// describes who owns a buffer at each time.
///
/// # Invariants
///
/// Each page that is present is the memory of its SGE, and is at least that long. Only among the
/// first `touched` bytes may a page be missing, or be synchronised for the CPU.
pub(super) struct Buffer<Page> {
    request: bindings::ib_recv_wr,
    /// The SGE for a separately stored GRH, followed by one SGE for each page.
    entries: [bindings::ib_sge; 1 + MAX_PAGES],
    /// The CPU address of the separately stored GRH. Valid while the buffer is posted or claimed.
    header: *const u8,
    /// `header` and its SGE are set, and that memory is synchronised for the device.
    is_header_ready: bool,
    pages: [Option<Page>; MAX_PAGES],
    touched: usize,
    /// Whether the buffer uses only order-0 pages.
    is_split: bool,
    generation: u32,
}

impl<Page> Buffer<Page> {
    pub(super) fn new(pd: &Pd, shape: Shape) -> Self {
        let entry = bindings::ib_sge {
            addr: 0,
            length: shape.grh_len as u32,
            lkey: pd.lkey,
        };
        let mut this = Self {
            request: pin_init::zeroed(),
            entries: [entry; 1 + MAX_PAGES],
            header: ptr::null(),
            is_header_ready: false,
            pages: [const { None }; MAX_PAGES],
            touched: 0,
            is_split: false,
            generation: 0,
        };
        this.clear(shape, false);
        this
    }

    /// Frees the buffer's pages, and sets the SGE lengths for the pages that will replace them.
    #[cold]
    pub(super) fn clear(&mut self, shape: Shape, is_split: bool) {
        self.pages = [const { None }; MAX_PAGES];
        (self.touched, self.is_split, self.is_header_ready) = (shape.size, is_split, false);
        self.request.num_sge = c_int::from(shape.grh_len != 0);
        for (entry, len) in self.entries[1..].iter_mut().zip(shape.lengths(is_split)) {
            entry.length = len as u32;
            self.request.num_sge += 1;
        }
    }

    /// Like [`Buffer::clear`], but the pages are not kept for recycling.
    pub(super) fn release<P: PageSource<Page = Page>>(&mut self, shape: Shape) {
        self.pages
            .iter_mut()
            .filter_map(Option::take)
            .for_each(P::release);
        self.clear(shape, false);
    }

    /// Yields each page that holds some of the first `touched` bytes, with its SGE and the number
    /// of those bytes that it holds.
    #[inline]
    fn touched_pages(
        &mut self,
    ) -> impl Iterator<Item = (&mut Option<Page>, &mut bindings::ib_sge, usize)> {
        let mut left = self.touched;
        let pages = self.pages.iter_mut().zip(&mut self.entries[1..]);
        pages.map_while(move |(page, entry)| {
            let used = left.min(entry.length as usize);
            left -= used;
            (used != 0).then_some((page, entry, used))
        })
    }

    /// Synchronises a message of `len` bytes for the CPU. Returns the GRH area if it is stored
    /// separately, and otherwise an empty slice. The area is up to date only if the message `has_grh`.
    ///
    /// # Safety
    ///
    /// The buffer was posted to a queue of `pd` with this `shape`, and the adapter has finished
    /// with it. The pool that it was filled from outlives `'a`, and the buffer is not posted during
    /// `'a`.
    #[inline(always)]
    pub(super) unsafe fn open<'a>(
        &mut self,
        pd: &Pd,
        shape: Shape,
        len: u32,
        has_grh: bool,
    ) -> &'a [u8] {
        let device = pd.device().as_raw();
        self.touched = shape.size.min((len as usize).saturating_sub(shape.grh_len));
        let sync = |address, used| {
            // SAFETY: An SGE is a mapping of at least the size that is used.
            unsafe { bindings::ib_dma_sync_in_for_cpu(device, address, used) }
        };
        match self.touched {
            0 => {}
            1..=PAGE_SIZE => sync(self.entries[1].addr, self.touched),
            _ => self
                .touched_pages()
                .for_each(|(_, entry, used)| sync(entry.addr, used)),
        }
        if shape.grh_len == 0 {
            return &[];
        }
        // SAFETY: That many bytes of one of the pool's mapped pages are this buffer's alone.
        unsafe {
            if has_grh {
                bindings::ib_dma_sync_in_for_cpu(device, self.entries[0].addr, shape.grh_len);
                self.is_header_ready = false;
            }
            core::slice::from_raw_parts(self.header, shape.grh_len)
        }
    }

    /// The bytes of the open message that are in its pages.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.touched
    }

    /// The bytes of the open message that are in the first page, which is always of order 0.
    ///
    /// # Safety
    ///
    /// The page stays in the buffer while the result is used, and the buffer is not posted.
    #[inline]
    pub(super) unsafe fn head<'a, P: PageSource<Page = Page>>(&self) -> &'a [u8] {
        let len = self.touched.min(PAGE_SIZE);
        // SAFETY: By the type invariants and the function's contract.
        let bytes = |page| unsafe { core::slice::from_raw_parts(P::address(page), len) };
        self.pages[0].as_ref().map_or(&[], bytes)
    }

    /// Takes the first page of the open message, unless that is empty.
    #[inline]
    pub(super) fn take_first_page(&mut self) -> Option<Page> {
        self.pages[0].take_if(|_| self.touched != 0)
    }

    /// Takes the pages of the open message, each with the number of its bytes that are used.
    #[inline]
    pub(super) fn take_pages(&mut self) -> impl Iterator<Item = (Page, usize)> + '_ {
        self.touched_pages()
            .filter_map(|(page, _, used)| Some((page.take()?, used)))
    }

    /// Replaces the pages that were taken, and gives the others back to the adapter.
    #[inline(always)]
    pub(super) fn replenish<P: PageSource<Page = Page>>(
        &mut self,
        pd: &Pd,
        shape: Shape,
        pool: &mut Pool<P>,
        uses_reserves: bool,
    ) -> Result {
        let (first, entry) = (&mut self.pages[0], &mut self.entries[1]);
        match (self.touched, &first) {
            // SAFETY: The SGE is this page's mapping, of at least that size.
            (1..=PAGE_SIZE, Some(_)) => unsafe {
                bindings::ib_dma_sync_in_for_device(pd.device().as_raw(), entry.addr, self.touched)
            },
            (1..=PAGE_SIZE, None) => {
                let (page, address) = pool.alloc(PAGE_SIZE, uses_reserves).ok_or(ENOMEM)?;
                (*first, entry.addr) = (Some(page), address);
            }
            _ => self.replenish_several(pd, shape, pool, uses_reserves)?,
        }
        self.touched = 0;
        Ok(())
    }

    #[inline(never)]
    fn replenish_several<P: PageSource<Page = Page>>(
        &mut self,
        pd: &Pd,
        shape: Shape,
        pool: &mut Pool<P>,
        uses_reserves: bool,
    ) -> Result {
        // Try high-order pages again. Most of the buffer's pages must be replaced anyway, and
        // memory may no longer be fragmented.
        if self.is_split && self.touched > shape.size / 2 {
            self.clear(shape, false);
        }
        let device = pd.device().as_raw();
        loop {
            let lack = self.touched_pages().try_for_each(|(page, entry, used)| {
                if page.is_some() {
                    // SAFETY: The SGE is this page's mapping, of at least that size.
                    unsafe { bindings::ib_dma_sync_in_for_device(device, entry.addr, used) };
                    return Ok(());
                }
                let len = entry.length as usize;
                let (new, address) = pool.alloc(len, uses_reserves).ok_or(len)?;
                (*page, entry.addr) = (Some(new), address);
                Ok(())
            });
            match lack {
                Ok(()) => return Ok(()),
                Err(..=PAGE_SIZE) => return Err(ENOMEM),
                Err(_) => self.clear(shape, true),
            }
        }
    }

    /// Points the first SGE of buffer number `index` at its space for a separately stored GRH, and
    /// gives that to the device. Does nothing if that is so already.
    #[inline]
    pub(super) fn place_header<P: PageSource<Page = Page>>(
        &mut self,
        pd: &Pd,
        index: u32,
        pool: &Pool<P>,
    ) -> Result {
        if self.is_header_ready {
            return Ok(());
        }
        let place = index as usize * HEADER_STRIDE;
        let (page, offset) = (&pool.headers[place / PAGE_SIZE], place % PAGE_SIZE);
        let entry = &mut self.entries[0];
        entry.addr = pool.sources[0].as_ref().ok_or(EINVAL)?.dma_address(page) + offset as u64;
        self.header = P::address(page).wrapping_add(offset);
        let (device, len) = (pd.device().as_raw(), entry.length as usize);
        // SAFETY: That part of the page's mapping is this buffer's alone.
        unsafe { bindings::ib_dma_sync_in_for_device(device, entry.addr, len) };
        self.is_header_ready = true;
        Ok(())
    }

    /// Puts the WR of buffer number `index` in front of `chain`. Returns its new `wr_id`, which is
    /// not 0.
    #[inline]
    pub(super) fn link(
        &mut self,
        index: u32,
        shape: Shape,
        chain: &mut *mut bindings::ib_recv_wr,
    ) -> u64 {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        let wr_id = (u64::from(self.generation) << u32::BITS) | u64::from(index);
        self.request.next = *chain;
        self.request.__bindgen_anon_1.wr_id = wr_id;
        self.request.sg_list = self.entries[usize::from(shape.grh_len == 0)..].as_mut_ptr();
        *chain = &raw mut self.request;
        wr_id
    }
}
