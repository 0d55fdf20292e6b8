// SPDX-License-Identifier: GPL-2.0

//! Queues of socket buffers.
//!
//! C header: [`include/linux/skbuff.h`](srctree/include/linux/skbuff.h)

use crate::{bindings, skb::TAG, DropReason, Skb};
use core::{iter, marker::PhantomData, mem};
use kernel::prelude::*;

/// A `struct sk_buff_head` whose packets each have a `T` in `skb->cb`. Queueing allocates nothing.
///
/// The queue's own lock is not used: whoever owns the queue guards it. Dropping the queue frees
/// its packets with the reason `QUEUE_PURGE`.
///
/// # Invariants
///
/// - `head` lists `qlen` packets that the queue owns, and each one's `cb` starts with a `T`.
/// - The pointers back to `head` are stale after a move, so `head` is used only through
///   [`SkbQueue::as_raw`], which renews them.
///
/// # Examples
///
/// ```
/// use net::{Skb, SkbQueue};
///
/// /// Frees the packets that were queued before `time`.
/// fn expire(queue: &mut SkbQueue<u64>, time: u64) {
///     while queue.front().is_some_and(|&queued_at| queued_at < time) {
///         drop(queue.dequeue());
///     }
/// }
///
/// fn hold(queue: &mut SkbQueue<u64>, skb: Skb, now: u64) {
///     queue.queue_tail(skb, now);
/// }
/// ```
pub struct SkbQueue<T = ()> {
    head: bindings::sk_buff_head,
    _values: PhantomData<T>,
}

// SAFETY: The queue owns its packets, which are `Send`, and its values.
unsafe impl<T: Send> Send for SkbQueue<T> {}

impl<T> Default for SkbQueue<T> {
    fn default() -> Self {
        build_assert!(size_of::<T>() <= TAG && align_of::<T>() <= align_of::<u64>());
        Self {
            head: pin_init::zeroed(),
            _values: PhantomData,
        }
    }
}

/// # Safety
///
/// `skb` is valid.
unsafe fn value_of<T>(skb: *mut bindings::sk_buff) -> *mut T {
    // SAFETY: By the function's contract.
    unsafe { &raw mut (*skb).cb }.cast()
}

impl<T> SkbQueue<T> {
    fn as_raw(&mut self) -> *mut bindings::sk_buff_head {
        let head = &raw mut self.head;
        // SAFETY: By the type invariants the first and the last packet are valid, if there are any.
        unsafe { bindings::skb_queue_moved(head) };
        head
    }

    /// The number of packets, as `skb_queue_len()` gives it.
    #[inline]
    pub fn len(&self) -> usize {
        self.head.qlen as usize
    }

    /// Whether there is no packet.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.qlen == 0
    }

    /// Appends a packet with `__skb_queue_tail()`, and stores `value` in its `cb`.
    pub fn queue_tail(&mut self, skb: Skb, value: T) {
        let skb = skb.into_raw();
        // SAFETY: The packet is ours and on no list. Its `cb` has the size and alignment for a `T`.
        unsafe {
            value_of::<T>(skb).write(value);
            bindings::__skb_queue_tail(self.as_raw(), skb);
        }
    }

    /// Removes the first packet with `__skb_dequeue()`, and returns it with its value.
    pub fn dequeue(&mut self) -> Option<(Skb, T)> {
        // SAFETY: By the type invariants, and the packet is on no list afterwards.
        unsafe {
            let skb = bindings::__skb_dequeue(self.as_raw());
            (!skb.is_null()).then(|| (Skb::from_raw(skb), value_of::<T>(skb).read()))
        }
    }

    /// The value that is stored with the first packet, which `skb_peek()` finds.
    pub fn front(&mut self) -> Option<&T> {
        // SAFETY: By the type invariants, and the packet stays queued while `self` is borrowed.
        unsafe {
            let skb = bindings::skb_peek(self.as_raw());
            (!skb.is_null()).then(|| &*value_of::<T>(skb))
        }
    }

    /// Appends the packets of `later` to this queue, with `skb_queue_splice_tail_init()`.
    pub fn splice_tail(&mut self, mut later: Self) {
        // SAFETY: Both queues are valid, and the call leaves `later` empty.
        unsafe { bindings::skb_queue_splice_tail_init(later.as_raw(), self.as_raw()) }
    }

    /// Calls [`Skb::orphan`] on each packet.
    pub fn orphan_all(&mut self) {
        // SAFETY: By the type invariants. A destructor does not touch `cb` or the list.
        unsafe { bindings::skb_queue_orphan(self.as_raw()) }
    }

    /// Takes all packets out, in their order.
    pub fn drain(&mut self) -> impl Iterator<Item = (Skb, T)> + use<T> {
        let mut all = mem::take(self);
        iter::from_fn(move || all.dequeue())
    }
}

impl<T> Drop for SkbQueue<T> {
    fn drop(&mut self) {
        while let Some((skb, _)) = self.dequeue() {
            skb.free_reason(DropReason::QueuePurge);
        }
    }
}
