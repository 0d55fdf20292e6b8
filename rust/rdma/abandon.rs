// SPDX-License-Identifier: GPL-2.0

//! Leaving an object with the IB core when the adapter fails to destroy it.
//!
//! A destroy can fail while the module is being unloaded, when it is too late to take a reference
//! to the module. So the abandoned object must not keep any pointer into the module: neither a
//! handler nor its owner's name.

use crate::{bindings, Device};
use core::{mem, ptr};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Replaces the owner's name that `rdma resource` shows for an object with the device's name, which
/// stays valid for as long as the device's resource list.
///
/// # Safety
///
/// `entry` is the `res` field of a live object on `device`.
pub(crate) unsafe fn disown(device: &Device, entry: *mut bindings::rdma_restrack_entry) {
    // SAFETY: By the function's contract, and the device is valid.
    unsafe {
        let name = (&raw const (*device.as_raw()).name).cast();
        (&raw mut (*entry).kern_name).write_volatile(name);
    }
}

/// Returns a completion handler whose code is in the IB core, for a CQ that cannot be destroyed.
///
/// Providers call a CQ's completion handler without checking for null. The core exports none that
/// does nothing, so this function takes the handler of `IB_POLL_DIRECT` CQs, which only warns.
pub(crate) fn inert_comp_handler(device: &Device) -> Result<bindings::ib_comp_handler> {
    static ADDRESS: Atomic<usize> = Atomic::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        let (direct, owner) = (
            bindings::ib_poll_context_IB_POLL_DIRECT,
            device.owner.as_char_ptr(),
        );
        // SAFETY: The device is usable and has vector 0. Nothing else knows of the CQ.
        let handler = unsafe {
            let cq = bindings::__ib_alloc_cq(device.as_raw(), ptr::null_mut(), 1, 0, direct, owner);
            let handler = (*from_err_ptr(cq)?).comp_handler;
            bindings::ib_free_cq(cq);
            handler
        };
        ADDRESS.store(handler.ok_or(EINVAL)? as usize, Relaxed);
    }
    // SAFETY: The address is that of a function of this type.
    Ok(unsafe { mem::transmute::<usize, bindings::ib_comp_handler>(ADDRESS.load(Relaxed)) })
}
