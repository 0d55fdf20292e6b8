// SPDX-License-Identifier: GPL-2.0

//! A job on a workqueue of its own, which can be woken, timed and stopped.

use crate::{bindings, Notify};
use core::ptr::NonNull;
use kernel::{
    container_of,
    prelude::*,
    sync::{Arc, Mutex},
    time::msecs_to_jiffies,
    types::{NotThreadSafe, Opaque},
};

/// What a [`Worker`] runs.
pub trait Job: Send + Sync {
    /// Does all pending work, in process context and under [`NoIo`]. Never runs twice at once.
    ///
    /// Returns the number of milliseconds after which it wants to run again, if any.
    fn run(&self) -> Option<u32>;
}

/// An ordered workqueue (`struct workqueue_struct`) that runs a [`Job`] whenever the worker is
/// woken or its timer expires.
///
/// The worker owns the workqueue, and a mutex guards its reference to the job.
///
/// The queue has a rescuer, so the job makes progress under memory pressure.
///
/// # Invariants
///
/// `queue` is a live ordered workqueue. `now` and `later` are initialised and are queued nowhere
/// else.
#[pin_data(PinnedDrop)]
pub struct Worker {
    queue: NonNull<bindings::workqueue_struct>,
    #[pin]
    job: Mutex<Option<Arc<dyn Job>>>,
    #[pin]
    now: Opaque<bindings::work_struct>,
    #[pin]
    later: Opaque<bindings::delayed_work>,
}

// SAFETY: The workqueue functions may be called from any thread, and `Job` is `Send`.
unsafe impl Send for Worker {}
// SAFETY: The workqueue functions do their own locking, and `Job` is `Sync`.
unsafe impl Sync for Worker {}

impl Worker {
    /// Creates a worker with no job yet.
    pub fn new(name: &CStr) -> Result<Arc<Self>> {
        Arc::try_pin_init(
            try_pin_init!(Self {
                job <- kernel::new_mutex!(None),
                now <- Opaque::ffi_init(|slot| {
                    // SAFETY: `slot` is valid for writes and pinned.
                    unsafe { bindings::INIT_WORK(slot, Some(Self::run_now)) }
                }),
                later <- Opaque::ffi_init(|slot| {
                    // SAFETY: `slot` is valid for writes and pinned.
                    unsafe { bindings::INIT_DELAYED_WORK(slot, Some(Self::run_later)) }
                }),
                queue: {
                    // SAFETY: `name` is a C string, which the call copies.
                    let queue = unsafe { bindings::alloc_reclaim_workqueue(name.as_char_ptr()) };
                    NonNull::new(queue).ok_or(ENOMEM)?
                },
            }),
            GFP_KERNEL,
        )
    }

    /// Gives the worker its job, which it holds until [`Worker::stop`], and runs it.
    pub fn start(&self, job: Arc<dyn Job>) {
        *self.job.lock() = Some(job);
        self.wake();
    }

    /// Queues one more run of the job with `queue_work()`. Works in any context.
    #[inline]
    pub fn wake(&self) {
        // SAFETY: By the type invariants. `drop` waits for the work.
        unsafe { bindings::queue_work(self.queue.as_ptr(), self.now.get()) };
    }

    /// Waits for a run in progress, and drops the reference to the job. Later wake-ups do nothing.
    ///
    /// The job must not call this or drop the last reference to the worker, because it would wait
    /// for itself forever.
    pub fn stop(&self) {
        // Once the job is taken, only a run that has already begun can set the timer.
        let job = self.job.lock().take();
        // SAFETY: By the type invariants both work items are initialised.
        unsafe {
            bindings::cancel_work_sync(self.now.get());
            bindings::cancel_delayed_work_sync(self.later.get());
        }
        drop(job);
    }

    fn run(&self) {
        let _noio = NoIo::enter();
        let Some(job) = self.job.lock().clone() else {
            return;
        };
        if let Some(delay_ms) = job.run() {
            let delay = msecs_to_jiffies(delay_ms);
            // SAFETY: By the type invariants. `drop` waits for the work.
            unsafe { bindings::mod_delayed_work(self.queue.as_ptr(), self.later.get(), delay) };
        }
    }

    /// # Safety
    ///
    /// `work` is the `now` field of a live `Worker`.
    unsafe extern "C" fn run_now(work: *mut bindings::work_struct) {
        // SAFETY: By the function's contract.
        unsafe { &*container_of!(Opaque::cast_from(work), Self, now) }.run();
    }

    /// # Safety
    ///
    /// `work` is within the `later` field of a live `Worker`.
    unsafe extern "C" fn run_later(work: *mut bindings::work_struct) {
        // SAFETY: By the function's contract.
        let later = unsafe { container_of!(work, bindings::delayed_work, work) };
        // SAFETY: By the function's contract.
        unsafe { &*container_of!(Opaque::cast_from(later), Self, later) }.run();
    }
}

impl Notify for Worker {
    fn notify(&self) {
        self.wake();
    }
}

#[pinned_drop]
impl PinnedDrop for Worker {
    fn drop(self: Pin<&mut Self>) {
        self.stop();
        // SAFETY: The queue is live. The timer is not set, and the call waits for any last run.
        unsafe { bindings::destroy_workqueue(self.queue.as_ptr()) };
    }
}

/// A `memalloc_noio_save()` scope. While it lives, the task's allocations start no I/O, because
/// that I/O might have to go through our own network interface.
pub struct NoIo(c_uint, NotThreadSafe);

impl NoIo {
    /// Enters the scope.
    pub fn enter() -> Self {
        // SAFETY: The call only changes the current task's flags.
        Self(unsafe { bindings::memalloc_noio_save() }, NotThreadSafe)
    }
}

impl Drop for NoIo {
    fn drop(&mut self) {
        // SAFETY: The value came from `memalloc_noio_save` on this task.
        unsafe { bindings::memalloc_noio_restore(self.0) };
    }
}
