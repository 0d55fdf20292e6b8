// SPDX-License-Identifier: GPL-2.0

//! Synchronisation tools that the `kernel` crate lacks.
//!
//! # Examples
//!
//! A job that logs a value, which others may replace under RCU, once a second:
//!
//! ```
//! use kernel::sync::{rcu, Arc};
//! use sync_ext::{Job, RcuCell, ReadSection, Worker};
//!
//! struct Reporter(RcuCell<u32>);
//!
//! impl Job for Reporter {
//!     fn run(&self) -> Option<u32> {
//!         let reader = rcu::read_lock();
//!         pr_info!("{:?}\n", self.0.get(ReadSection::new(&reader)));
//!         Some(1000)
//!     }
//! }
//!
//! fn start(reporter: Arc<Reporter>) -> Result<Arc<Worker>> {
//!     drop(reporter.0.replace(Some(Arc::new(7, GFP_KERNEL)?)));
//!     let worker = Worker::new(c"reporter")?;
//!     worker.start(reporter);
//!     Ok(worker)
//! }
//! ```

mod bh_lock;
mod bits;
mod inline_atomic;
mod rate_limit;
mod rcu;
mod rcu_table;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod worker;

pub use bh_lock::{SpinLockBh, SpinLockBhBackend, SpinLockBhGuard};
pub use bits::{ones, Bits, PendingSet};
pub use inline_atomic::InlineAtomic;
pub use rate_limit::RateLimit;
pub use rcu::{RcuCell, ReadSection};
pub use rcu_table::{Keyed, RcuTable};
pub use worker::{Job, NoIo, Worker};

use ffi_ext as bindings;
use kernel::{
    page::PAGE_SIZE,
    time::{ClockSource, Monotonic, NSEC_PER_MSEC, NSEC_PER_USEC},
};

/// A consumer that is woken after an event has been stored for it.
pub trait Notify: Send + Sync {
    /// Wakes the consumer. This is called in any context, including hard interrupts, so it must do
    /// no more than schedule work.
    fn notify(&self);
}

/// Milliseconds on the monotonic clock.
#[inline]
pub fn now_ms() -> u64 {
    (Monotonic::ktime_get() / NSEC_PER_MSEC).unsigned_abs()
}

/// Microseconds on the same clock.
#[inline]
pub fn now_us() -> u64 {
    (Monotonic::ktime_get() / NSEC_PER_USEC).unsigned_abs()
}

/// The number of CPUs that are online, from `num_online_cpus()`.
#[inline]
pub fn online_cpus() -> u32 {
    // SAFETY: The call has no precondition.
    unsafe { bindings::num_online_cpus() }
}

/// The bytes of memory that the kernel manages, from `totalram_pages()`.
#[inline]
pub fn total_memory() -> usize {
    // SAFETY: The call has no precondition.
    unsafe { bindings::totalram_pages() }.saturating_mul(PAGE_SIZE)
}

/// An estimate of the bytes that can be allocated without swapping, from `si_mem_available()`.
#[inline]
pub fn available_memory() -> usize {
    // SAFETY: The call has no precondition.
    let pages = unsafe { bindings::si_mem_available() };
    pages.unsigned_abs().saturating_mul(PAGE_SIZE)
}

/// A random number from `get_random_u32()`. Works in any context.
#[inline]
pub fn random_u32() -> u32 {
    // SAFETY: The call has no precondition.
    unsafe { bindings::get_random_u32() }
}
