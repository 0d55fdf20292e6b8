// SPDX-License-Identifier: GPL-2.0

//! The buffers of a receive queue, and who owns each.
//!
//! A buffer is in turn *idle* (on a list, whose holder owns it), *posted* (the adapter's, with a
//! non-zero ticket) and *claimed* (by the one thread that cleared the ticket).

use crate::{bindings, Lent, Pd};
use core::{cell::UnsafeCell, mem, ptr};
use dma_ext::PageSource;
use kernel::{
    new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release},
        Arc, Mutex,
    },
};
use sync_ext::{new_spinlock_bh, SpinLockBh};

/// The most that a buffer can hold.
pub const MAX_BUFFER_SIZE: u32 = 65536;

const MAX_PAGES: usize = (MAX_BUFFER_SIZE as usize).div_ceil(PAGE_SIZE);

/// The room for a global route header, with which every UD buffer begins.
pub(super) const GRH_SIZE: usize = 40;

/// Headers that are kept apart lie this far from each other, so that they share no cache line.
const GRH_STRIDE: usize = 128;

/// The most idle buffers that wait for company before they are posted.
const REFILL_BATCH: usize = 16;

/// The longest chain, which a provider posts with interrupts off.
const CHAIN_LIMIT: usize = 64;

/// The wishes for a receive queue. The adapter's limits may lower them.
#[derive(Clone, Copy)]
pub struct BufferConfig {
    /// The number of buffers.
    pub count: u32,
    /// The size of each, at most [`MAX_BUFFER_SIZE`].
    pub size: u32,
}

/// Posts a chain. On failure it sets its second argument to the first request that was refused.
pub(super) type Post<'a> =
    &'a dyn Fn(*const bindings::ib_recv_wr, &mut *const bindings::ib_recv_wr) -> c_int;

pub(super) struct Buffer<Page> {
    request: bindings::ib_recv_wr,
    /// That of a header which is kept apart, and then one for each page.
    entries: [bindings::ib_sge; 1 + MAX_PAGES],
    /// Where such a header is, while the buffer is posted or claimed.
    pub(super) header: *const u8,
    pub(super) pages: [Option<Page>; MAX_PAGES],
    /// The pages that hold this many bytes may be missing, or synchronised for the CPU.
    touched: usize,
    generation: u32,
}

struct Slot<Page> {
    /// The `wr_id` while the buffer is posted, and otherwise 0.
    ticket: Atomic<u64>,
    buffer: UnsafeCell<Buffer<Page>>,
}

/// The allocator, and those of its pages that hold the headers which are kept apart.
struct Pool<P: PageSource> {
    headers: KVec<P::Page>,
    source: P,
}

/// Idle buffers, with room for all of them, and perhaps the allocator.
struct Stock<P: PageSource> {
    idle: KVVec<u32>,
    pool: Option<Pool<P>>,
}

/// # Invariants
///
/// - Each buffer is in one state, and an idle one is on one list.
/// - There is at most one allocator, which all pages in buffers came from.
/// - Nothing is posted without the allocator. It is in `live`, or is had by holding `parked`.
#[pin_data(PinnedDrop)]
pub(super) struct Buffers<P: PageSource> {
    /// Comes first so that its pages are freed before the allocator.
    slots: KVVec<Slot<P::Page>>,
    /// The bytes of each that are in its pages.
    size: usize,
    /// The bytes before those: a global route header, if that would cost each a page more.
    pub(super) apart: usize,
    /// How many buffers `fill` has not come to yet. Written under `parked`.
    unused: Atomic<usize>,
    is_abandoned: AtomicFlag,
    #[pin]
    live: SpinLockBh<Stock<P>>,
    #[pin]
    parked: Mutex<Stock<P>>,
    pub(super) pd: Arc<Pd>,
}

// SAFETY: The pointers in a buffer lead into `slots` or the pool, and pages and their allocator are `Send`.
unsafe impl<P: PageSource> Send for Buffers<P> {}
// SAFETY: A buffer has one owner at a time, and the rest is under locks.
unsafe impl<P: PageSource> Sync for Buffers<P> {}

impl<P: PageSource> Buffers<P> {
    pub(super) fn new(
        pd: &Arc<Pd>,
        config: BufferConfig,
        is_ud: bool,
        max_count: u32,
        max_segments: u32,
    ) -> Result<Arc<Self>> {
        let count = config
            .count
            .min(max_count)
            .min(pd.device().limits().cq_depth);
        let size = (config.size as usize).min((max_segments as usize).min(MAX_PAGES) * PAGE_SIZE);
        if count == 0 || size == 0 {
            return Err(EOPNOTSUPP);
        }
        let apart = match is_ud && size == GRH_SIZE + PAGE_SIZE {
            true => GRH_SIZE,
            false => 0,
        };
        let size = size - apart;
        let mut slots = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        let mut idle = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        let spare = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        for index in 0..count {
            let buffer = UnsafeCell::new(Buffer {
                request: pin_init::zeroed(),
                entries: core::array::from_fn(|entry| bindings::ib_sge {
                    addr: 0,
                    length: match entry.checked_sub(1) {
                        None => apart,
                        Some(page) => size.saturating_sub(page * PAGE_SIZE).min(PAGE_SIZE),
                    } as u32,
                    lkey: pd.lkey,
                }),
                header: ptr::null(),
                pages: [const { None }; MAX_PAGES],
                touched: size,
                generation: 0,
            });
            let ticket = Atomic::new(0);
            slots.push(Slot { ticket, buffer }, GFP_KERNEL)?;
            idle.push(index, GFP_KERNEL)?;
        }
        Arc::pin_init(
            pin_init!(Self {
                unused: Atomic::new(slots.len()),
                is_abandoned: AtomicFlag::new(false),
                slots,
                size,
                apart,
                live <- new_spinlock_bh!(Stock { idle, pool: None }),
                parked <- new_mutex!(Stock { idle: spare, pool: None }),
                pd: pd.clone(),
            }),
            GFP_KERNEL,
        )
    }

    pub(super) fn count(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(super) fn size(&self) -> u32 {
        (self.apart + self.size) as u32
    }

    pub(super) fn segments(&self) -> u32 {
        self.pages() + u32::from(self.apart != 0)
    }

    fn pages(&self) -> u32 {
        self.size.div_ceil(PAGE_SIZE) as u32
    }

    pub(super) fn idle(&self) -> u32 {
        self.live.lock().idle.len() as u32
    }

    /// Takes the buffer that a completion names, if it is posted, and synchronises its first `len`
    /// bytes for the CPU. Returns its index, and how many of those are in its pages.
    ///
    /// # Safety
    ///
    /// A completion of this queue gave `ticket`. The caller ends its use of the buffer before it
    /// passes the index to [`Buffers::recycle`].
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn claim(
        &self,
        ticket: u64,
        len: u32,
    ) -> Option<(u32, &mut Buffer<P::Page>, usize)> {
        let index = ticket as u32;
        let slot = self.slots.get(index as usize).filter(|_| ticket != 0)?;
        slot.ticket.cmpxchg(ticket, 0, Acquire).ok()?;
        // SAFETY: We cleared the ticket, and the completion says that the adapter is done.
        let buffer = unsafe { &mut *slot.buffer.get() };
        let len = self.size.min((len as usize).saturating_sub(self.apart));
        buffer.touched = len;
        let device = self.pd.device().as_raw();
        let [header, pages @ ..] = &buffer.entries;
        if self.apart != 0 {
            // SAFETY: The entry is part of a mapping, and has that size.
            unsafe { bindings::ib_dma_sync_in_for_cpu(device, header.addr, self.apart) };
        }
        for (entry, used) in pages.iter().zip(spans(len)) {
            // SAFETY: The entry is a mapping of at least that size.
            unsafe { bindings::ib_dma_sync_in_for_cpu(device, entry.addr, used) };
        }
        Some((index, buffer, len))
    }

    /// Makes claimed buffers idle, and posts the idle ones if they are enough. Returns false if
    /// that failed.
    ///
    /// # Safety
    ///
    /// The caller claimed each of `claimed`, and gives it up.
    #[inline]
    pub(super) unsafe fn recycle(&self, claimed: &[u32], post: Post<'_>) -> bool {
        let mut live = self.live.lock();
        for &index in claimed {
            // There is room for every buffer.
            let _ = live.idle.push_within_capacity(index);
        }
        let batch = (self.slots.len() / 8).min(REFILL_BATCH);
        live.idle.len() < batch || self.post_idle(&mut live, 0, true, post).is_ok()
    }

    /// Posts the idle buffers, but at most `limit` new ones, and spares the reserves. If that
    /// was all of them, lets `recycle` post too, and returns true.
    pub(super) fn fill(&self, limit: usize, post: Post<'_>) -> Result<bool> {
        let mut parked = self.parked.lock();
        self.park(&mut parked);
        if parked.pool.is_none() {
            parked.pool = Some(self.new_pool()?);
        }
        let mut live = self.live.lock();
        mem::swap(&mut live.idle, &mut parked.idle);
        drop(live);

        // Those that were used meanwhile are posted in any case, or traffic could keep it from filling.
        let unused = self.unused.load(Relaxed).min(parked.idle.len());
        let spared = unused.saturating_sub(limit);
        self.unused.store(spared, Relaxed);
        let result = self.post_idle(&mut parked, spared, false, post);

        let mut live = self.live.lock();
        while let Some(index) = parked.idle.pop() {
            let _ = live.idle.push_within_capacity(index);
        }
        if result.is_err() || spared != 0 {
            return result.map(|()| false);
        }
        live.pool = parked.pool.take();
        // Some may have come back meanwhile.
        self.post_idle(&mut live, 0, true, post).map(|()| true)
    }

    fn new_pool(&self) -> Result<Pool<P>> {
        // Pages that are recycled while the queue is full must all find room.
        let pages = self.count().saturating_mul(self.pages());
        let mut pool = Pool {
            headers: KVec::new(),
            source: P::new(self.pd.device().dma_device(), pages)?,
        };
        while self.apart != 0 && pool.headers.len() * PAGE_SIZE < self.slots.len() * GRH_STRIDE {
            let page = pool.source.alloc(false).ok_or(ENOMEM)?;
            pool.headers.push(page, GFP_KERNEL)?;
        }
        Ok(pool)
    }

    /// Stops all posting until the next `fill`.
    pub(super) fn pause(&self) {
        self.park(&mut self.parked.lock());
    }

    fn park(&self, parked: &mut Stock<P>) {
        if let Some(pool) = self.live.lock().pool.take() {
            parked.pool = Some(pool);
        }
    }

    /// Takes back the posted buffers, and frees the pages of all that are not claimed.
    ///
    /// # Safety
    ///
    /// If `reset` succeeds, the adapter has forgotten all that was posted before it.
    pub(super) unsafe fn release(&self, reset: impl FnOnce() -> Result) -> Result {
        let mut parked = self.parked.lock();
        self.park(&mut parked);
        reset()?;
        self.unused.store(self.slots.len(), Relaxed);
        let mut live = self.live.lock();
        for (index, slot) in (0..).zip(self.slots.iter()) {
            if slot.ticket.xchg(0, Acquire) != 0 {
                let _ = live.idle.push_within_capacity(index);
            }
        }
        for &index in live.idle.iter() {
            // SAFETY: The buffer is idle, and we hold its list.
            let buffer = unsafe { &mut *self.slots[index as usize].buffer.get() };
            buffer.pages = [const { None }; MAX_PAGES];
            buffer.touched = self.size;
        }
        // A buffer that is claimed right now still has pages that need their mapping.
        let all_idle = live.idle.len() == self.slots.len();
        drop(live);
        if all_idle {
            parked.pool = None;
        }
        Ok(())
    }

    /// Posts all but `spared` of the idle buffers.
    fn post_idle(
        &self,
        stock: &mut Stock<P>,
        spared: usize,
        uses_reserves: bool,
        post: Post<'_>,
    ) -> Result {
        let Stock {
            idle,
            pool: Some(pool),
        } = stock
        else {
            return Ok(());
        };
        while idle.len() > spared {
            let mut chain = ptr::null_mut();
            let mut ready = Ok(());
            for _ in 0..CHAIN_LIMIT.min(idle.len() - spared) {
                let Some(&index) = idle.last() else { break };
                let slot = &self.slots[index as usize];
                // SAFETY: The buffer is idle, and we hold its list.
                let buffer = unsafe { &mut *slot.buffer.get() };
                ready = self.replenish(buffer, &mut pool.source, uses_reserves);
                if ready.is_err() {
                    break;
                }
                if self.apart != 0 {
                    self.place_header(buffer, index, pool);
                }
                idle.pop();
                buffer.generation = buffer.generation.checked_add(1).unwrap_or(1);
                let ticket = (u64::from(buffer.generation) << u32::BITS) | u64::from(index);
                buffer.request.next = chain;
                buffer.request.__bindgen_anon_1.wr_id = ticket;
                buffer.request.sg_list =
                    buffer.entries[usize::from(self.apart == 0)..].as_mut_ptr();
                buffer.request.num_sge = self.segments() as c_int;
                chain = &raw mut buffer.request;
                slot.ticket.store(ticket, Release);
            }
            let mut refused = ptr::null();
            if !chain.is_null() && post(chain, &mut refused) != 0 {
                // SAFETY: The adapter did not take these, so they are still ours, and nothing else
                // writes to a request without the allocator.
                while let Some(request) = unsafe { refused.as_ref() } {
                    // SAFETY: We wrote this member.
                    let index = unsafe { request.__bindgen_anon_1.wr_id } as u32;
                    self.slots[index as usize].ticket.store(0, Relaxed);
                    let _ = idle.push_within_capacity(index);
                    refused = request.next;
                }
                return Err(EIO);
            }
            ready?;
        }
        Ok(())
    }

    fn place_header(&self, buffer: &mut Buffer<P::Page>, index: u32, pool: &Pool<P>) {
        let place = index as usize * GRH_STRIDE;
        let (page, offset) = (&pool.headers[place / PAGE_SIZE], place % PAGE_SIZE);
        let address = pool.source.dma_address(page) + offset as u64;
        (buffer.entries[0].addr, buffer.header) = (address, P::address(page).wrapping_add(offset));
        // SAFETY: That part of the page's mapping is this buffer's alone.
        unsafe {
            bindings::ib_dma_sync_in_for_device(self.pd.device().as_raw(), address, self.apart)
        };
    }

    /// Replaces the pages that were taken, and gives the others back to the adapter.
    #[inline]
    fn replenish(&self, buffer: &mut Buffer<P::Page>, pool: &mut P, uses_reserves: bool) -> Result {
        let device = self.pd.device().as_raw();
        let pages = buffer.pages.iter_mut().zip(&mut buffer.entries[1..]);
        for ((page, entry), used) in pages.zip(spans(buffer.touched)) {
            match page {
                // SAFETY: The entry is this page's mapping, of at least that size.
                Some(_) => unsafe { bindings::ib_dma_sync_in_for_device(device, entry.addr, used) },
                None => {
                    let new = page.insert(pool.alloc(uses_reserves).ok_or(ENOMEM)?);
                    entry.addr = pool.dma_address(new);
                }
            }
        }
        buffer.touched = 0;
        Ok(())
    }
}

impl<P: PageSource> Lent for Buffers<P> {
    fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

#[pinned_drop]
impl<P: PageSource> PinnedDrop for Buffers<P> {
    fn drop(self: Pin<&mut Self>) {
        if self.is_abandoned.load(Relaxed) {
            // The allocator goes too, since it would unmap the pages.
            mem::forget(self.live.lock().pool.take());
            mem::forget(self.parked.lock().pool.take());
            mem::forget(mem::take(self.project().slots));
        }
    }
}

/// How many of `len` bytes fall in each page.
#[inline]
pub(super) fn spans(mut len: usize) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let span = len.min(PAGE_SIZE);
        len -= span;
        (span != 0).then_some(span)
    })
}
