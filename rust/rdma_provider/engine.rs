// SPDX-License-Identifier: GPL-2.0

//! A context in which a software adapter does what hardware would do by itself.

use crate::bindings;
use core::ops::Deref;
use kernel::{
    container_of,
    prelude::*,
    sync::atomic::{Atomic, Full, Relaxed},
    types::Opaque,
};

/// The work of an [`Engine`].
pub trait Handler: Send + Sync + Sized + 'static {
    /// Runs in a soft interrupt, never twice at once.
    fn run(engine: &Engine<Self>);
}

/// A `T` whose [`Handler::run`] can be asked for from any context, at once or for a given time.
///
/// Dropping it may sleep.
///
/// # Invariants
///
/// `tasklet` and `timer` are initialised, with the callbacks below.
#[pin_data(PinnedDrop)]
pub struct Engine<T: Handler> {
    #[pin]
    tasklet: Opaque<bindings::tasklet_struct>,
    #[pin]
    timer: Opaque<bindings::hrtimer>,
    stopping: Atomic<u32>,
    #[pin]
    data: T,
}

// SAFETY: Tasklets and timers may be used and stopped from any thread, and `T` is `Send`.
unsafe impl<T: Handler> Send for Engine<T> {}
// SAFETY: As above, and `T` is `Sync`.
unsafe impl<T: Handler> Sync for Engine<T> {}

impl<T: Handler> Engine<T> {
    /// Creates an idle engine.
    pub fn new(data: impl PinInit<T, Error>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            // SAFETY: `slot` is writable and pinned.
            tasklet <- Opaque::ffi_init(|slot| unsafe {
                bindings::tasklet_setup(slot, Some(Self::on_tasklet))
            }),
            // SAFETY: `slot` is writable and pinned.
            timer <- Opaque::ffi_init(|slot| unsafe {
                bindings::hrtimer_setup(
                    slot,
                    Some(Self::on_timer),
                    bindings::CLOCK_MONOTONIC as c_int,
                    bindings::hrtimer_mode_HRTIMER_MODE_ABS,
                )
            }),
            stopping: Atomic::new(0),
            data <- data,
        })
    }

    /// Asks for a run as soon as soft interrupts can be served.
    #[inline]
    pub fn kick(&self) {
        // SAFETY: By the invariant; `drop` stops the tasklet.
        unsafe { bindings::provider_tasklet_schedule(self.tasklet.get()) };
    }

    /// Asks for a run at `time_ns` on the monotonic clock, in place of the last such request.
    pub fn kick_at(&self, time_ns: i64) {
        let mode = bindings::hrtimer_mode_HRTIMER_MODE_ABS;
        // SAFETY: By the invariant; `drop` stops the timer.
        unsafe { bindings::hrtimer_start_range_ns(self.timer.get(), time_ns, 0, mode) };
    }

    /// # Safety
    ///
    /// `tasklet` must be that of an `Engine<T>`.
    unsafe extern "C" fn on_tasklet(tasklet: *mut bindings::tasklet_struct) {
        // SAFETY: `drop` waits for this function.
        let this = unsafe { &*container_of!(Opaque::cast_from(tasklet), Self, tasklet) };
        if this.stopping.load(Relaxed) == 0 {
            T::run(this);
        }
    }

    /// # Safety
    ///
    /// `timer` must be that of an `Engine<T>`.
    unsafe extern "C" fn on_timer(timer: *mut bindings::hrtimer) -> bindings::hrtimer_restart {
        // SAFETY: `drop` waits for this function.
        unsafe { &*container_of!(Opaque::cast_from(timer), Self, timer) }.kick();
        bindings::hrtimer_restart::HRTIMER_NORESTART
    }
}

impl<T: Handler> Deref for Engine<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.data
    }
}

#[pinned_drop]
impl<T: Handler> PinnedDrop for Engine<T> {
    fn drop(self: Pin<&mut Self>) {
        self.stopping.xchg(1, Full);
        // SAFETY: By the invariant. A run that missed `stopping` may start the timer, and the timer
        // may schedule the tasklet once more, which then does nothing.
        unsafe {
            bindings::tasklet_kill(self.tasklet.get());
            bindings::hrtimer_cancel(self.timer.get());
            bindings::tasklet_kill(self.tasklet.get());
        }
    }
}
