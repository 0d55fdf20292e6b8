// SPDX-License-Identifier: GPL-2.0

//! The stack's ARP and neighbour discovery tables.
//!
//! C header: [`include/net/neighbour.h`](srctree/include/net/neighbour.h)

use crate::{bindings, Device};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// The current value of `net.ipv4.neigh.default.gc_interval`, in milliseconds.
pub fn neighbour_gc_interval_ms() -> u64 {
    // SAFETY: The call only reads a static variable.
    let jiffies = unsafe { bindings::arp_gc_interval() };
    u64::from(jiffies.unsigned_abs()) * 1000 / u64::from(bindings::CONFIG_HZ)
}

/// # Safety
///
/// Only `neigh_for_each` calls this, so `entry` is valid.
unsafe extern "C" fn hurry(entry: *mut bindings::neighbour, device: *mut c_void) {
    // SAFETY: By the function's contract. The count is atomic, and a timer that is pending holds a
    // reference to its entry, which moving it does not change.
    unsafe {
        let state = (&raw const (*entry).nud_state).read_volatile();
        if (*entry).dev == device.cast() && u32::from(state) == bindings::NUD_INCOMPLETE {
            // The last attempt had no chance, so it does not count.
            Atomic::<i32>::from_ptr((&raw mut (*entry).probes).cast()).add(-1, Relaxed);
            bindings::expire_pending_timer(&raw mut (*entry).timer);
        }
    }
}

impl Device {
    /// Has the stack ask again for the neighbours that have not answered, now and not in a second.
    pub fn repeat_solicitations(&self) {
        let device = self.as_raw().cast();
        // SAFETY: The tables are set up, and the callback only compares the device's address.
        unsafe {
            bindings::neigh_for_each(&raw mut bindings::arp_tbl, Some(hurry), device);
            #[cfg(CONFIG_IPV6)]
            if crate::has_ipv6() {
                bindings::neigh_for_each(&raw mut bindings::nd_tbl, Some(hurry), device);
            }
        }
    }
}
