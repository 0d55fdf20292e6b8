// SPDX-License-Identifier: GPL-2.0

//! Calling a consumer's handlers from a hard interrupt, as an adapter's event queue does.

use crate::bindings;
use kernel::{
    container_of,
    cpu::CpuId,
    prelude::*,
    processor::cpu_relax,
    sync::atomic::{Acquire, Atomic, Full, Relaxed},
    types::Opaque,
};

/// The cause that stands for a completion. The lower ones are `enum ib_event_type`.
pub(crate) const COMPLETION: u32 = 30;

/// The interrupt is on its way or being handled.
const ACTIVE: u32 = 1 << 31;

/// Calls the handler for one cause on the object given to [`Interrupt::init`].
pub(crate) type Deliver = unsafe fn(object: *mut c_void, cause: u32);

/// One object's interrupt. It always goes to the same CPU, and never runs twice at once.
pub(crate) struct Interrupt {
    work: Opaque<bindings::irq_work>,
    /// Carries the interrupt to another CPU; `irq_work_queue_on` is not exported.
    call: Opaque<bindings::call_single_data_t>,
    /// [`ACTIVE`], and a bit for each cause that waits.
    state: Atomic<u32>,
    muted: Atomic<u32>,
    cpu: u32,
    deliver: Deliver,
    object: *mut c_void,
}

impl Interrupt {
    /// # Safety
    ///
    /// `this` must be writable. It must stay in place, and `deliver` must be safe to call on
    /// `object` from a hard interrupt, until [`Interrupt::mute`] has returned after the last
    /// [`Interrupt::raise`].
    pub(crate) unsafe fn init(this: *mut Self, vector: u32, deliver: Deliver, object: *mut c_void) {
        // SAFETY: The call takes any index.
        let cpu = unsafe { bindings::cpumask_local_spread(vector, bindings::NUMA_NO_NODE) };
        // SAFETY: `this` is writable, and outlives the callbacks that are registered here.
        unsafe {
            this.write(Self {
                work: Opaque::zeroed(),
                call: Opaque::zeroed(),
                state: Atomic::new(0),
                muted: Atomic::new(0),
                cpu,
                deliver,
                object,
            });
            let work = (*this).work.get();
            bindings::provider_init_irq_work(work, Some(Self::handle));
            bindings::provider_init_csd((*this).call.get(), Some(Self::arrive), work.cast());
        }
    }

    #[inline]
    pub(crate) fn raise(&self, cause: u32) {
        let mut old = 0;
        while let Err(seen) = self.state.cmpxchg(old, old | ACTIVE | (1 << cause), Full) {
            old = seen;
        }
        if old & ACTIVE != 0 {
            return;
        }
        let sent = self.cpu != CpuId::current().as_u32()
            // SAFETY: `call` is initialised. Setting `ACTIVE` made this its only user.
            && unsafe {
                bindings::smp_call_function_single_async(self.cpu as c_int, self.call.get()) == 0
            };
        if !sent {
            // SAFETY: `work` is initialised.
            unsafe { bindings::irq_work_queue(self.work.get()) };
        }
    }

    /// Stops calling the handlers, and waits until none is running. May sleep.
    pub(crate) fn mute(&self) {
        self.muted.xchg(1, Full);
        while self.state.load(Acquire) != 0 {
            cpu_relax();
        }
        // SAFETY: `work` is initialised.
        unsafe { bindings::irq_work_sync(self.work.get()) };
    }

    /// # Safety
    ///
    /// `work` must be the `work` of an active interrupt.
    unsafe extern "C" fn arrive(work: *mut c_void) {
        // SAFETY: An active interrupt is not freed.
        unsafe { bindings::irq_work_queue(work.cast()) };
    }

    /// # Safety
    ///
    /// `work` must be the `work` of an active interrupt.
    unsafe extern "C" fn handle(work: *mut bindings::irq_work) {
        // SAFETY: `mute` waits for this function, so the interrupt is not freed.
        let this = unsafe { &*container_of!(Opaque::cast_from(work), Self, work) };
        loop {
            let mut causes = this.state.xchg(ACTIVE, Full) & !ACTIVE;
            while causes != 0 && this.muted.load(Relaxed) == 0 {
                // SAFETY: The caller of `init` allows this until `mute` returns.
                unsafe { (this.deliver)(this.object, causes.trailing_zeros()) };
                causes &= causes - 1;
            }
            if this.state.cmpxchg(ACTIVE, 0, Full).is_ok() {
                return;
            }
        }
    }
}
