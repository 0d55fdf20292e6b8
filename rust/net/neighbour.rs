// SPDX-License-Identifier: GPL-2.0

//! The stack's ARP and neighbour discovery tables.
//!
//! C header: [`include/net/neighbour.h`](srctree/include/net/neighbour.h)

use crate::{bindings, Device};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu,
    },
};

/// The current value of `net.ipv4.neigh.default.gc_interval`, in milliseconds.
pub fn neighbour_gc_interval_ms() -> u64 {
    // SAFETY: The call only reads a static variable.
    let jiffies = unsafe { bindings::arp_gc_interval() };
    u64::from(jiffies.unsigned_abs()) * 1000 / u64::from(bindings::CONFIG_HZ)
}

/// Fires the timer of `entry` now, if it is an unresolved (`NUD_INCOMPLETE`) neighbour of `device`.
///
/// # Safety
///
/// Only `neigh_for_each` calls this, so `entry` is valid.
unsafe extern "C" fn probe_now(entry: *mut bindings::neighbour, device: *mut c_void) {
    // SAFETY: By the function's contract. The count is atomic, and a timer that is pending holds a
    // reference to its entry, which moving it does not change.
    unsafe {
        let state = (&raw const (*entry).nud_state).read_volatile();
        if (*entry).dev == device.cast() && u32::from(state) == bindings::NUD_INCOMPLETE {
            // The last solicitation could not have been answered, so do not count it as a probe.
            Atomic::<i32>::from_ptr((&raw mut (*entry).probes).cast()).add(-1, Relaxed);
            bindings::expire_pending_timer(&raw mut (*entry).timer);
        }
    }
}

/// The most entries that one call of [`Device::forget_neighbours`] deals with.
const BATCH: usize = 16;

/// The context of a walk over the neighbour tables for [`Device::forget_neighbours`].
struct Search<'a> {
    device: *mut bindings::net_device,
    is_meant: &'a dyn Fn(&[u8]) -> bool,
    /// The matching entries. Each pointer is null or holds a reference.
    found: [*mut bindings::neighbour; BATCH],
}

/// # Safety
///
/// Only `neigh_for_each` calls this, so `entry` is valid. `search` is a [`Search`] to write to.
unsafe extern "C" fn collect(entry: *mut bindings::neighbour, search: *mut c_void) {
    const LEARNT: u32 =
        bindings::NUD_REACHABLE | bindings::NUD_STALE | bindings::NUD_DELAY | bindings::NUD_PROBE;
    let mut address = [0; bindings::MAX_ADDR_LEN as usize];
    // SAFETY: By the function's contract. The buffer has room for any address, and an entry that is
    // in its table has a reference.
    unsafe {
        let search = &mut *search.cast::<Search<'_>>();
        let state = (&raw const (*entry).nud_state).read_volatile();
        let flags = (&raw const (*entry).flags).read_volatile();
        if (*entry).dev != search.device
            || u32::from(state) & LEARNT == 0
            || flags & bindings::NTF_EXT_LEARNED != 0
        {
            return;
        }
        bindings::neigh_ha_snapshot(address.as_mut_ptr(), entry);
        let place = search.found.iter_mut().find(|place| place.is_null());
        if let Some(place) = place.filter(|_| (search.is_meant)(&address)) {
            bindings::neigh_hold(entry);
            *place = entry;
        }
    }
}

/// # Safety
///
/// `visit` may be called with any entry, under its table's lock, and with `context`.
unsafe fn for_each_entry(
    visit: unsafe extern "C" fn(*mut bindings::neighbour, *mut c_void),
    context: *mut c_void,
) {
    // SAFETY: By the function's contract, and the tables are set up.
    unsafe {
        bindings::neigh_for_each(&raw mut bindings::arp_tbl, Some(visit), context);
        #[cfg(CONFIG_IPV6)]
        if crate::has_ipv6() {
            bindings::neigh_for_each(&raw mut bindings::nd_tbl, Some(visit), context);
        }
    }
}

impl Device {
    /// Makes the stack solicit the device's unresolved neighbours again now, rather than when their
    /// timers expire a second later.
    pub fn repeat_solicitations(&self) {
        if let Some(device) = self.representative(&rcu::read_lock()) {
            // SAFETY: The callback only compares the device's address.
            unsafe { for_each_entry(probe_now, device.as_ptr().cast()) }
        }
    }

    /// Invalidates the learnt neighbour entries whose link address `is_meant` accepts, so that the
    /// stack resolves them again.
    ///
    /// `is_meant` receives the address with padding, and must not sleep. Static entries are left
    /// alone.
    pub fn forget_neighbours(&self, is_meant: impl Fn(&[u8]) -> bool) {
        let reader = rcu::read_lock();
        let Some(device) = self.representative(&reader) else {
            return;
        };
        let mut search = Search {
            device: device.as_ptr(),
            is_meant: &is_meant,
            found: [core::ptr::null_mut(); BATCH],
        };
        // SAFETY: The context is what the callback takes.
        unsafe { for_each_entry(collect, (&raw mut search).cast()) };
        for entry in search.found.into_iter().filter(|entry| !entry.is_null()) {
            // SAFETY: We hold the entry, and no lock of its table.
            unsafe {
                bindings::neigh_update(entry, core::ptr::null(), bindings::NUD_NONE as u8, 0, 0);
                bindings::neigh_release(entry);
            }
        }
    }
}
