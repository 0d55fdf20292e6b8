// SPDX-License-Identifier: GPL-2.0

//! The buffers of a receive queue, and who owns each.
//!
//! A buffer goes through three states. An *idle* buffer is on a list, and belongs to whoever holds
//! that list. A *posted* buffer belongs to the adapter, and its slot holds a non-zero `wr_id`. A
//! *claimed* buffer belongs to the one thread that cleared that `wr_id`.

use super::buffer::{Buffer, Pool, Shape, MAX_PAGES};
use crate::{bindings, Pd, PostedMemory};
use core::{cell::UnsafeCell, mem, ptr};
use dma_ext::PageSource;
use kernel::{
    new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed, Release},
        Arc, Mutex,
    },
};
use sync_ext::{new_spinlock_bh, InlineAtomic, SpinLockBh, SpinLockBhGuard};

/// The size of the GRH area at the start of every UD receive buffer.
pub(super) const GRH_SIZE: usize = 40;

/// The maximum number of idle buffers that are collected before they are posted as a batch.
const REFILL_BATCH: usize = 16;
/// The same for UD, whose buffers are far smaller.
const UD_REFILL_BATCH: usize = 32;

/// The maximum number of WRs in one post. The provider posts a chain with interrupts off.
const CHAIN_LIMIT: usize = 64;

/// The requested size of a receive queue. The adapter's limits may lower the values.
#[derive(Clone, Copy)]
pub struct BufferConfig {
    /// The number of buffers.
    pub count: u32,
    /// The size of each buffer in bytes, at most [`MAX_BUFFER_SIZE`](crate::MAX_BUFFER_SIZE).
    pub size: u32,
}

/// A function that posts a chain of WRs. On failure it sets its second argument to the first WR
/// that was not posted (`bad_wr`).
pub(super) type Post<'a> =
    &'a dyn Fn(*const bindings::ib_recv_wr, &mut *const bindings::ib_recv_wr) -> c_int;

/// Buffers that one poll has finished with, linked as they will be on the `recycled` stack. They
/// are pushed together, since all CPUs that poll an SRQ share that stack.
#[derive(Default)]
pub(super) struct Batch {
    top: u32,
    bottom: u32,
    count: u64,
}

/// One buffer, and the atomics that pass its ownership between threads.
struct Slot<Page> {
    /// The `wr_id` while the buffer is posted, and otherwise 0.
    wr_id: InlineAtomic<u64>,
    /// The index of the next buffer on the `recycled` stack, while this buffer is on that stack.
    below: InlineAtomic<u32>,
    buffer: UnsafeCell<Buffer<Page>>,
}

/// A list of idle buffers, preallocated to hold all buffers, and the page allocator if this list
/// currently has it. [`Buffers`] has one under a spinlock and one under a mutex.
struct IdleList<P: PageSource> {
    idle: KVVec<u32>,
    pool: Option<Pool<P>>,
}

/// All the buffers of one receive queue. The [`RecvQueue`](super::RecvQueue) and its QP or SRQ
/// share ownership.
///
/// The `live` spinlock guards the idle list that polls refill from. The `parked` mutex serialises
/// the operations that sleep, and holds the allocator while refilling is paused.
///
/// # Invariants
///
/// - Each buffer is in one state, and an idle one is on one list, of which `recycled` is one.
/// - There is at most one allocator, which all pages in buffers came from.
/// - Nothing is posted without the allocator, which is reached by holding either `live` or
///   `parked`.
#[pin_data(PinnedDrop)]
pub(super) struct Buffers<P: PageSource> {
    /// Comes first so that its pages are freed before the allocator.
    slots: KVVec<Slot<P::Page>>,
    shape: Shape,
    /// The number of idle buffers at which a poll posts them again.
    batch: u64,
    /// A lock-free stack of the buffers that polls have recycled. The upper 32 bits hold the number
    /// of buffers, and the lower 32 bits hold the index of the top one.
    recycled: InlineAtomic<u64>,
    /// The number of buffers that should be posted. Written under `parked`.
    level: InlineAtomic<usize>,
    /// The number of idle buffers that are held back, at the bottom of their list: those beyond the
    /// level, and those that `fill` has yet to post. Written under `parked`.
    unused: InlineAtomic<usize>,
    is_abandoned: InlineAtomic<bool>,
    #[pin]
    live: SpinLockBh<IdleList<P>>,
    #[pin]
    parked: Mutex<IdleList<P>>,
    pub(super) pd: Arc<Pd>,
}

// SAFETY: The pointers in a buffer lead into `slots` or the pool, and pages and their allocator are
// `Send`.
unsafe impl<P: PageSource> Send for Buffers<P> {}
// SAFETY: A buffer has one owner at a time, and the rest is under locks.
unsafe impl<P: PageSource> Sync for Buffers<P> {}

impl<P: PageSource> Buffers<P> {
    pub(super) fn new(
        pd: &Arc<Pd>,
        config: BufferConfig,
        is_ud: bool,
        max_count: u32,
        max_sge: u32,
    ) -> Result<Arc<Self>> {
        let count = config
            .count
            .min(max_count)
            .min(pd.device().limits().max_cqe);
        let size = (config.size as usize).min((max_sge as usize).min(MAX_PAGES) * PAGE_SIZE);
        if count == 0 || size == 0 {
            return Err(EOPNOTSUPP);
        }
        let grh_len = match is_ud && size == GRH_SIZE + PAGE_SIZE {
            true => GRH_SIZE,
            false => 0,
        };
        let size = size - grh_len;
        let shape = Shape { size, grh_len };
        let mut slots = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        let mut idle = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        let spare = KVVec::with_capacity(count as usize, GFP_KERNEL)?;
        for index in 0..count {
            let slot = Slot {
                wr_id: InlineAtomic::new(0),
                below: InlineAtomic::new(0),
                buffer: UnsafeCell::new(Buffer::new(pd, shape)),
            };
            slots.push(slot, GFP_KERNEL)?;
            idle.push(index, GFP_KERNEL)?;
        }
        Arc::pin_init(
            pin_init!(Self {
                level: InlineAtomic::new(slots.len()),
                unused: InlineAtomic::new(slots.len()),
                is_abandoned: InlineAtomic::new(false),
                batch: (slots.len() / 8).min(if is_ud { UD_REFILL_BATCH } else { REFILL_BATCH }) as u64,
                slots,
                shape,
                recycled: InlineAtomic::new(0),
                live <- new_spinlock_bh!(IdleList { idle, pool: None }),
                parked <- new_mutex!(IdleList { idle: spare, pool: None }),
                pd: pd.clone(),
            }),
            GFP_KERNEL,
        )
    }

    pub(super) fn count(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(super) fn level(&self) -> u32 {
        self.level.load(Relaxed) as u32
    }

    pub(super) fn set_level(&self, level: u32) {
        let (_parked, level) = (self.parked.lock(), level.min(self.count()) as usize);
        self.level.store(level, Relaxed);
        let unused = self.unused.load(Relaxed).max(self.slots.len() - level);
        self.unused.store(unused, Relaxed);
    }

    /// Frees the pages of the idle buffers that are held back.
    pub(super) fn trim(&self) {
        let _parked = self.parked.lock();
        for place in 0..self.unused.load(Relaxed) {
            let live = self.lock_live();
            let Some(&index) = live.idle.get(place) else {
                return;
            };
            // SAFETY: The buffer is idle, and we hold its list.
            unsafe { &mut *self.slots[index as usize].buffer.get() }.release::<P>(self.shape);
        }
    }

    pub(super) fn size(&self) -> u32 {
        (self.shape.grh_len + self.shape.size) as u32
    }

    pub(super) fn max_sge(&self) -> u32 {
        self.shape.pages() + u32::from(self.shape.grh_len != 0)
    }

    pub(super) fn idle(&self) -> u32 {
        // Count the `recycled` stack without emptying it, or it might never reach the size that
        // triggers a refill.
        let live = self.live.lock();
        live.idle.len() as u32 + (self.recycled.load(Relaxed) >> u32::BITS) as u32
    }

    /// Locks the list of idle buffers, and moves the recycled ones to it.
    #[inline]
    fn lock_live(&self) -> SpinLockBhGuard<'_, IdleList<P>> {
        let mut live = self.live.lock();
        let recycled = self.recycled.xchg(0, Acquire);
        let mut index = recycled as u32;
        for _ in 0..recycled >> u32::BITS {
            // The push cannot fail, because the list has capacity for every buffer.
            let _ = live.idle.push_within_capacity(index);
            index = self.slots[index as usize].below.load(Relaxed);
        }
        live
    }

    /// Claims the buffer that a CQE's `wr_id` identifies, if that buffer is posted.
    ///
    /// # Safety
    ///
    /// A completion of this queue gave `wr_id`. The caller ends its use of the result before it
    /// passes the `wr_id` to [`Buffers::add_to_batch`].
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn claim(&self, wr_id: u64) -> Option<&mut Buffer<P::Page>> {
        let slot = self.slots.get(wr_id as u32 as usize);
        let slot = slot.filter(|_| wr_id != 0)?;
        slot.wr_id.cmpxchg(wr_id, 0, Acquire).ok()?;
        // SAFETY: We cleared the `wr_id`, and the completion says that the adapter is done.
        Some(unsafe { &mut *slot.buffer.get() })
    }

    /// Synchronises a message of `len` bytes for the CPU. Returns the GRH if it is stored
    /// separately.
    ///
    /// # Safety
    ///
    /// The caller has claimed `buffer` here, and ends its use of the result before it recycles it.
    #[inline(always)]
    pub(super) unsafe fn open(
        &self,
        buffer: &mut Buffer<P::Page>,
        len: u32,
        has_grh: bool,
    ) -> &[u8] {
        // SAFETY: By the function's contract. The pool lasts while a buffer is claimed.
        unsafe { buffer.open(&self.pd, self.shape, len, has_grh) }
    }

    /// Adds a claimed buffer to `batch`.
    ///
    /// # Safety
    ///
    /// The caller claimed the buffer with `wr_id`, and gives it up.
    #[inline(always)]
    pub(super) unsafe fn add_to_batch(&self, batch: &mut Batch, wr_id: u64) {
        let index = wr_id as u32;
        match batch.count {
            0 => batch.bottom = index,
            _ => self.slots[index as usize].below.store(batch.top, Relaxed),
        }
        (batch.top, batch.count) = (index, batch.count.wrapping_add(1));
    }

    /// Makes the buffers of `batch` idle. Returns whether enough buffers are idle to call
    /// [`Buffers::refill`].
    ///
    /// # Safety
    ///
    /// Only `self` has added buffers to the batch.
    #[inline(always)]
    pub(super) unsafe fn recycle(&self, batch: Batch) -> bool {
        if batch.count == 0 {
            return false;
        }
        let below = &self.slots[batch.bottom as usize].below;
        let mut recycled = self.recycled.load(Relaxed);
        loop {
            below.store(recycled as u32, Relaxed);
            let height = (recycled >> u32::BITS).wrapping_add(batch.count);
            let higher = (height << u32::BITS) | u64::from(batch.top);
            match self.recycled.cmpxchg(recycled, higher, Release) {
                Ok(_) => return height >= self.batch,
                Err(now) => recycled = now,
            }
        }
    }

    /// Posts the idle buffers that are not held back, without sleeping.
    pub(super) fn refill(&self, post: Post<'_>) -> Result {
        let mut live = self.lock_live();
        self.post_idle(&mut live, self.unused.load(Relaxed), true, post)
    }

    /// Posts the idle buffers without using the memory reserves, but at most `limit` of those that
    /// were held back. Enables posting by `refill`, and returns whether the level is reached.
    pub(super) fn fill(&self, limit: usize, post: Post<'_>) -> Result<bool> {
        let mut parked = self.parked.lock();
        self.park(&mut parked);
        let level = self.level.load(Relaxed);
        if parked.pool.is_none() {
            // The pool recycles pages for the first level only, so that it keeps no more than those
            // when the level has been higher.
            // SAFETY: The pool stays in `self`, which drops its buffers first and its PD last.
            let pool = unsafe { Pool::new(&self.pd, self.shape, level as u32, self.count()) };
            parked.pool = Some(pool?);
        }
        let mut live = self.lock_live();
        mem::swap(&mut live.idle, &mut parked.idle);
        drop(live);

        // Buffers that were consumed since the last call do not count toward `limit`. Otherwise,
        // incoming traffic could keep the queue from ever filling.
        let (unused, beyond) = (self.unused.load(Relaxed), self.slots.len() - level);
        let spared = unused.saturating_sub(limit).max(beyond);
        let result = self.post_idle(&mut parked, spared, false, post);
        // After a failure, new buffers stay held back, so that polls do not drain the reserves for
        // them.
        let unused = unused.min(parked.idle.len()).max(spared);
        self.unused.store(unused, Relaxed);

        let mut live = self.lock_live();
        while let Some(index) = live.idle.pop() {
            let _ = parked.idle.push_within_capacity(index);
        }
        mem::swap(&mut *live, &mut *parked);
        result?;
        // Post any buffers that polls have recycled in the meantime.
        self.post_idle(&mut live, unused, true, post)?;
        Ok(unused == beyond)
    }

    /// Stops all posting until the next `fill`.
    pub(super) fn pause(&self) {
        self.park(&mut self.parked.lock());
    }

    fn park(&self, parked: &mut IdleList<P>) {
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
        let mut live = self.lock_live();
        for (index, slot) in (0..).zip(self.slots.iter()) {
            if slot.wr_id.xchg(0, Acquire) != 0 {
                let _ = live.idle.push_within_capacity(index);
            }
        }
        for &index in live.idle.iter() {
            // SAFETY: The buffer is idle, and we hold its list.
            let buffer = unsafe { &mut *self.slots[index as usize].buffer.get() };
            buffer.clear(self.shape, false);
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
        list: &mut IdleList<P>,
        spared: usize,
        uses_reserves: bool,
        post: Post<'_>,
    ) -> Result {
        let IdleList {
            idle,
            pool: Some(pool),
        } = list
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
                ready = buffer.replenish(&self.pd, self.shape, pool, uses_reserves);
                if self.shape.grh_len != 0 {
                    ready = ready.and_then(|()| buffer.place_header(&self.pd, index, pool));
                }
                if ready.is_err() {
                    break;
                }
                idle.pop();
                let wr_id = buffer.link(index, self.shape, &mut chain);
                slot.wr_id.store(wr_id, Release);
            }
            let mut refused = ptr::null();
            if !chain.is_null() && post(chain, &mut refused) != 0 {
                // SAFETY: The adapter did not accept these WRs, so they are still ours, and nothing
                // else writes to a request without the allocator.
                while let Some(request) = unsafe { refused.as_ref() } {
                    // SAFETY: We wrote this member.
                    let index = unsafe { request.__bindgen_anon_1.wr_id } as u32;
                    self.slots[index as usize].wr_id.store(0, Relaxed);
                    let _ = idle.push_within_capacity(index);
                    refused = request.next;
                }
                return Err(EIO);
            }
            ready?;
        }
        Ok(())
    }
}

impl<P: PageSource> PostedMemory for Buffers<P> {
    fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

#[pinned_drop]
impl<P: PageSource> PinnedDrop for Buffers<P> {
    fn drop(self: Pin<&mut Self>) {
        let is_posted = |slot: &Slot<_>| slot.wr_id.load(Relaxed) != 0;
        if self.is_abandoned.load(Relaxed) && self.slots.iter().any(is_posted) {
            pr_err!("cannot stop a receive queue: its buffers are lost\n");
            // Leak the allocator too, because dropping it would unmap the pages.
            mem::forget(self.live.lock().pool.take());
            mem::forget(self.parked.lock().pool.take());
            mem::forget(mem::take(self.project().slots));
        }
    }
}
