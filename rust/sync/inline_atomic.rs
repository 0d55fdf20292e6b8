// SPDX-License-Identifier: GPL-2.0

//! An atomic value whose loads and stores are inlined.

use core::ops::{Deref, DerefMut};
#[cfg(CONFIG_X86_64)]
use kernel::sync::atomic::ordering::{AcquireOrRelaxed, Ordering, OrderingType, ReleaseOrRelaxed};
use kernel::sync::atomic::{Atomic, AtomicType};

/// An [`Atomic`] for a packet path.
///
/// Without `CONFIG_RUST_INLINE_HELPERS`, each access to an [`Atomic`] calls into C. On x86-64 these
/// loads and stores are compiled as C compiles `READ_ONCE()`, `smp_load_acquire()` and similar
/// macros: one volatile access, and a compiler barrier unless the ordering is relaxed.
#[repr(transparent)]
pub struct InlineAtomic<T: AtomicType>(Atomic<T>);

impl<T: AtomicType> InlineAtomic<T> {
    /// As [`Atomic::new`].
    pub const fn new(value: T) -> Self {
        Self(Atomic::new(value))
    }
}

#[cfg(CONFIG_X86_64)]
impl<T: AtomicType> InlineAtomic<T> {
    #[inline(always)]
    fn order<O: Ordering>() {
        if !matches!(O::TYPE, OrderingType::Relaxed) {
            // SAFETY: The assembly is empty, and acts only as a compiler barrier.
            unsafe { core::arch::asm!("", options(nostack, preserves_flags)) }
        }
    }

    /// As [`Atomic::load`].
    #[inline(always)]
    pub fn load<O: AcquireOrRelaxed>(&self, _: O) -> T {
        // SAFETY: The value is aligned and no larger than a word, so in the kernel's memory model a
        // volatile access to it is atomic.
        let value = unsafe { self.0.as_ptr().read_volatile() };
        Self::order::<O>();
        value
    }

    /// As [`Atomic::store`].
    #[inline(always)]
    pub fn store<O: ReleaseOrRelaxed>(&self, value: T, _: O) {
        Self::order::<O>();
        // SAFETY: As in `load`.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }
}

impl<T: AtomicType> Deref for InlineAtomic<T> {
    type Target = Atomic<T>;

    #[inline(always)]
    fn deref(&self) -> &Atomic<T> {
        &self.0
    }
}

impl<T: AtomicType> DerefMut for InlineAtomic<T> {
    fn deref_mut(&mut self) -> &mut Atomic<T> {
        &mut self.0
    }
}
