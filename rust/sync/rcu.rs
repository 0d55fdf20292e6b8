// SPDX-License-Identifier: GPL-2.0

//! Proof of an RCU read-side section, and a pointer that is read under one.

use crate::{bindings, InlineAtomic};
use core::{marker::PhantomData, ptr};
use kernel::{
    sync::{
        atomic::{Acquire, Full},
        rcu::Guard,
        Arc,
    },
    types::NotThreadSafe,
};

/// A token that proves that the current thread is an RCU reader for all of `'a`.
#[derive(Clone, Copy)]
pub struct ReadSection<'a>(PhantomData<&'a ()>, NotThreadSafe);

impl<'a> ReadSection<'a> {
    /// The section that `guard` holds open.
    #[inline]
    pub fn new(_guard: &'a Guard) -> Self {
        Self(PhantomData, NotThreadSafe)
    }

    /// The section that disabled softirqs imply.
    ///
    /// # Safety
    ///
    /// Softirqs or interrupts are disabled, or a softirq is being served, for all of `'a`.
    #[inline]
    pub unsafe fn in_bh() -> Self {
        Self(PhantomData, NotThreadSafe)
    }
}

/// An RCU-protected pointer to an optional [`Arc`]. Readers borrow the value without changing its
/// reference count, and writers exchange the pointer atomically.
///
/// # Invariants
///
/// The pointer is null or came from [`Arc::into_raw`], and the cell owns that reference.
pub struct RcuCell<T>(InlineAtomic<*const T>, PhantomData<Arc<T>>);

// SAFETY: The cell acts as an `Arc<T>`, which has the same bounds.
unsafe impl<T: Send + Sync> Send for RcuCell<T> {}
// SAFETY: Any thread may borrow the value or take the `Arc`, which the bounds allow.
unsafe impl<T: Send + Sync> Sync for RcuCell<T> {}

impl<T> RcuCell<T> {
    /// A cell that holds nothing.
    pub const fn empty() -> Self {
        Self(InlineAtomic::new(ptr::null()), PhantomData)
    }

    /// Borrows the value.
    #[inline]
    pub fn get<'a>(&'a self, _section: ReadSection<'a>) -> Option<&'a T> {
        // SAFETY: The cell's reference is given up only after a grace period, which `_section`
        // holds off, or in `drop`, which the borrow of `self` holds off.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Publishes `value`. If the cell held a value, waits for its readers with `synchronize_net()`,
    /// which sleeps, and returns that value.
    pub fn replace(&self, value: Option<Arc<T>>) -> Option<Arc<T>> {
        let old = self.0.xchg(value.map_or(ptr::null(), Arc::into_raw), Full);
        if old.is_null() {
            return None;
        }
        // SAFETY: The call has no precondition.
        unsafe { bindings::synchronize_net() };
        // SAFETY: The exchange gave us the cell's reference, and its readers have finished.
        Some(unsafe { Arc::from_raw(old) })
    }
}

impl<T> Drop for RcuCell<T> {
    fn drop(&mut self) {
        let value = *self.0.get_mut();
        if !value.is_null() {
            // SAFETY: The cell owns the reference, and readers borrow the cell, so there are none.
            drop(unsafe { Arc::from_raw(value) });
        }
    }
}
