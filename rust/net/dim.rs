// SPDX-License-Identifier: GPL-2.0

//! Dynamic interrupt moderation (DIM).
//!
//! C header: [`include/linux/dim.h`](srctree/include/linux/dim.h)

use crate::{
    bindings, ethtool::Coalesce, napi::NapiSlot, operations::driver, Operations, QueueStats,
};
use kernel::{container_of, types::Opaque};

/// The DIM state of one NAPI instance. Wraps `struct dim`.
///
/// The instance's [`NapiSlot`] owns the state. There is no lock: the poll and the DIM work item
/// take turns, as `dim.state` directs.
pub(crate) struct Dim {
    raw: Opaque<bindings::dim>,
    /// The number of polls so far. Only the NAPI poll accesses it.
    polls: Opaque<u16>,
}

impl Dim {
    pub(crate) fn zeroed() -> Self {
        Self {
            raw: Opaque::zeroed(),
            polls: Opaque::zeroed(),
        }
    }

    /// # Safety
    ///
    /// `self` is new, is part of `slot`, and does not move again. `slot` is added with the same
    /// `T`.
    pub(crate) unsafe fn init<T: Operations>(&self, slot: &NapiSlot) {
        let raw = self.raw.get();
        // SAFETY: By the function's contract nobody else uses the state yet.
        unsafe {
            (*raw).priv_ = core::ptr::from_ref(slot).cast_mut().cast();
            bindings::INIT_WORK(&raw mut (*raw).work, Some(Self::apply::<T>));
        }
    }

    /// Counts a poll, and periodically passes a sample to `net_dim()`. `totals` returns the queue's
    /// packet and byte counts.
    ///
    /// # Safety
    ///
    /// The caller is polling its NAPI instance.
    #[inline]
    pub(crate) unsafe fn sample(&self, totals: impl FnOnce() -> QueueStats) {
        // SAFETY: By the function's contract, and `init` came before the instance was enabled.
        unsafe {
            let polls = (*self.polls.get()).wrapping_add(1);
            *self.polls.get() = polls;
            // Sample only every `DIM_NEVENTS` polls. `net_dim()` decides no more often than that,
            // and each sample reads the clock.
            if u32::from(polls) % bindings::DIM_NEVENTS == 0 {
                let QueueStats { packets, bytes } = totals();
                bindings::net_dim_sample(self.raw.get(), polls, packets, bytes);
            }
        }
    }

    /// Cancels or waits for the DIM work item, and resets the measurements.
    ///
    /// # Safety
    ///
    /// `self` is initialised, and its NAPI instance is disabled.
    pub(crate) unsafe fn stop(&self) {
        let raw = self.raw.get();
        // SAFETY: By the function's contract nothing else uses the state once the work has ended.
        unsafe {
            bindings::cancel_work_sync(&raw mut (*raw).work);
            (*raw).state = bindings::dim_state_DIM_START_MEASURE as u8;
            (*raw).prev_stats = pin_init::zeroed();
            ((*raw).profile_ix, (*raw).tune_state, (*raw).tired) = (0, 0, 0);
            ((*raw).steps_left, (*raw).steps_right) = (0, 0);
        }
    }

    /// # Safety
    ///
    /// Only the workqueue calls this, for the work of [`Dim::init`].
    unsafe extern "C" fn apply<T: Operations>(work: *mut bindings::work_struct) {
        // SAFETY: Only a poll queues the work, and taking the interface down waits for it. The
        // algorithm writes nothing until its state is set again.
        unsafe {
            let raw = container_of!(work, bindings::dim, work);
            let slot = &*(*raw).priv_.cast::<NapiSlot>();
            let profile =
                bindings::net_dim_get_rx_moderation((*raw).mode, (*raw).profile_ix.into());
            let coalescing = Coalesce {
                rx_coalesce_usecs: profile.usec.into(),
                rx_max_coalesced_frames: profile.pkts.into(),
                is_adaptive: true,
            };
            driver::<T>((*slot.as_raw()).dev).dim_work(slot.index(), coalescing);
            (&raw mut (*raw).state).write_volatile(bindings::dim_state_DIM_START_MEASURE as u8);
        }
    }
}
