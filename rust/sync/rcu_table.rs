// SPDX-License-Identifier: GPL-2.0

//! A bounded hash table that is read under RCU.

use crate::{bindings, new_spinlock_bh, InlineAtomic, ReadSection, SpinLockBh};
use core::{iter, marker::PhantomData, mem, ptr};
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed, Release},
        Arc,
    },
};

/// A value that can be kept in an [`RcuTable`].
pub trait Keyed: Send + Sync {
    /// The type of the lookup key.
    type Key: PartialEq;

    /// The value's key, which must never change.
    fn key(&self) -> &Self::Key;

    /// Whether a lookup of `key` matches this value. Must be true for the value's own key.
    #[inline]
    fn has_key(&self, key: &Self::Key) -> bool {
        self.key() == key
    }

    /// The part of a key that is hashed. It must be equal for all keys that match one value.
    fn hash_input(key: &Self::Key) -> [u32; 3];
}

type Link<T> = InlineAtomic<*mut Node<T>>;

/// One entry of an [`RcuTable`], which owns it. Readers reach it under RCU.
struct Node<T> {
    next: Link<T>,
    value: Arc<T>,
    /// The next node on the retired list, once this node is unlinked. It is separate from `next`,
    /// which readers may still follow.
    next_retired: Link<T>,
    /// The cookie of the grace period after which the unlinked node has no readers.
    grace_period: InlineAtomic<c_ulong>,
}

/// The state of an [`RcuTable`] that its `writer` spinlock guards.
struct Writer<T> {
    len: usize,
    retired: *mut Node<T>,
}

/// A bounded hash table of shared values. Lookups run under RCU, and the `writer` spinlock
/// serialises changes.
///
/// The hash has a secret key, so that remote input cannot be chosen to fill one bucket.
///
/// Removed entries are freed by [`RcuTable::reclaim`] and not by an RCU callback, so their `Drop`
/// may sleep and no callback can outlive the module.
///
/// # Invariants
///
/// The number of buckets is a power of two.
/// Every node came from [`KBox::into_raw`] and is either in one bucket or on the retired list.
/// Links change only under `writer`. A retired node is freed only after its grace period.
#[pin_data(PinnedDrop)]
pub struct RcuTable<T: Keyed> {
    buckets: KVVec<Link<T>>,
    /// The hash's secret: a multiplier for each word of a key, and a constant to add.
    secret: [u64; 4],
    capacity: usize,
    #[pin]
    writer: SpinLockBh<Writer<T>>,
    _values: PhantomData<Arc<T>>,
}

// SAFETY: The table owns its nodes, and `Keyed` values are `Send` and `Sync`.
unsafe impl<T: Keyed> Send for RcuTable<T> {}
// SAFETY: Writers take the lock, readers are under RCU, and `Keyed` values are `Send` and `Sync`.
unsafe impl<T: Keyed> Sync for RcuTable<T> {}

impl<T: Keyed> RcuTable<T> {
    /// The mean length of a chain in a full table.
    const LOAD: usize = 4;

    /// An empty table for at most `capacity` entries.
    pub fn new(capacity: usize) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            buckets: {
                let count = (capacity / Self::LOAD).next_power_of_two();
                let mut buckets = KVVec::with_capacity(count, GFP_KERNEL)?;
                for _ in 0..count {
                    buckets.push(InlineAtomic::new(ptr::null_mut()), GFP_KERNEL)?;
                }
                buckets
            },
            // SAFETY: The call has no precondition.
            secret: [(); 4].map(|()| unsafe { bindings::get_random_u64() }),
            capacity,
            writer <- new_spinlock_bh!(Writer { len: 0, retired: ptr::null_mut() }),
            _values: PhantomData,
        })
    }

    /// Multiply-shift hashing, as in the neighbour tables: two keys that were chosen without the
    /// secret share a bucket only by chance.
    #[inline(always)]
    fn bucket(&self, key: &T::Key) -> &Link<T> {
        let terms = T::hash_input(key).into_iter().zip(self.secret);
        let sum = terms.fold(self.secret[3], |sum, (word, factor)| {
            sum.wrapping_add(factor.wrapping_mul(word.into()))
        });
        let index = (sum >> u32::BITS) as usize & self.buckets.len().wrapping_sub(1);
        // SAFETY: The number of buckets is a power of two.
        unsafe { self.buckets.get_unchecked(index) }
    }

    /// Finds the node with `key`, and the link that points to it.
    ///
    /// # Safety
    ///
    /// The caller is an RCU reader or holds `writer` while it uses the result.
    #[inline(always)]
    unsafe fn find(&self, key: &T::Key) -> Option<(&Link<T>, &Node<T>)> {
        let mut link = self.bucket(key);
        loop {
            // SAFETY: The node was linked during the caller's section, so it is not yet freed.
            let node = unsafe { link.load(Acquire).as_ref() }?;
            if node.value.has_key(key) {
                return Some((link, node));
            }
            link = &node.next;
        }
    }

    /// Looks up `key`.
    #[inline(always)]
    pub fn get<'a>(&'a self, key: &T::Key, _section: ReadSection<'a>) -> Option<&'a T> {
        // SAFETY: `_section` lasts as long as the result.
        unsafe { self.find(key) }.map(|(_, node)| &*node.value)
    }

    /// Adds `value`. Fails with `EEXIST` if its key is taken and `ENOSPC` if the table is full.
    pub fn insert(&self, value: Arc<T>, flags: Flags) -> Result {
        let node = Node {
            next: InlineAtomic::new(ptr::null_mut()),
            value,
            next_retired: InlineAtomic::new(ptr::null_mut()),
            grace_period: InlineAtomic::new(0),
        };
        let node = KBox::new(node, flags)?;
        let mut writer = self.writer.lock();
        // SAFETY: We hold `writer`.
        if unsafe { self.find(node.value.key()) }.is_some() {
            return Err(EEXIST);
        }
        if writer.len == self.capacity {
            return Err(ENOSPC);
        }
        writer.len += 1;
        let bucket = self.bucket(node.value.key());
        node.next.store(bucket.load(Relaxed), Relaxed);
        bucket.store(KBox::into_raw(node), Release);
        Ok(())
    }

    /// Takes `key` out of the table. Readers may see its value until they leave their section.
    pub fn remove(&self, key: &T::Key) {
        let mut writer = self.writer.lock();
        // SAFETY: We hold `writer`.
        let Some((link, node)) = (unsafe { self.find(key) }) else {
            return;
        };
        let unlinked = link.load(Relaxed);
        link.store(node.next.load(Relaxed), Release);
        // SAFETY: The call has no precondition.
        let grace_period = unsafe { bindings::start_poll_synchronize_rcu() };
        node.grace_period.store(grace_period, Relaxed);
        node.next_retired.store(writer.retired, Relaxed);
        writer.retired = unlinked;
        writer.len -= 1;
    }

    /// Drops the removed entries that have no readers left. Returns whether others remain.
    pub fn reclaim(&self) -> bool {
        let retired = mem::replace(&mut self.writer.lock().retired, ptr::null_mut());
        let mut remain = false;
        // SAFETY: We took the whole list, so nobody else frees or relinks its nodes.
        for raw in unsafe { Self::walk(retired, |node| &node.next_retired) } {
            // SAFETY: As above.
            let node = unsafe { &*raw };
            // SAFETY: The cookie came from `start_poll_synchronize_rcu`.
            if unsafe { bindings::poll_state_synchronize_rcu(node.grace_period.load(Relaxed)) } {
                // SAFETY: The node came from a box, and its grace period has ended.
                drop(unsafe { KBox::from_raw(raw) });
            } else {
                let mut writer = self.writer.lock();
                node.next_retired.store(writer.retired, Relaxed);
                writer.retired = raw;
                remain = true;
            }
        }
        remain
    }

    /// Walks a list, reading each node's successor before it yields the node.
    ///
    /// # Safety
    ///
    /// Each node stays valid until it has been yielded.
    unsafe fn walk(
        mut cursor: *mut Node<T>,
        next: fn(&Node<T>) -> &Link<T>,
    ) -> impl Iterator<Item = *mut Node<T>> {
        iter::from_fn(move || {
            // SAFETY: By the function's contract.
            let successor = next(unsafe { cursor.as_ref() }?).load(Relaxed);
            Some(mem::replace(&mut cursor, successor))
        })
    }
}

#[pinned_drop]
impl<T: Keyed> PinnedDrop for RcuTable<T> {
    fn drop(self: Pin<&mut Self>) {
        let retired = self.writer.lock().retired;
        // SAFETY: Readers and writers borrow the table, so there are none. Every node is on one of
        // these lists, once, and came from a box.
        unsafe {
            let free = |node| drop(KBox::from_raw(node));
            for bucket in self.buckets.iter() {
                Self::walk(bucket.load(Relaxed), |node| &node.next).for_each(free);
            }
            Self::walk(retired, |node| &node.next_retired).for_each(free);
        }
    }
}
