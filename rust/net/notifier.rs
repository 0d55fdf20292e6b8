// SPDX-License-Identifier: GPL-2.0

//! Notification that one of a driver's devices has a new name, namespace or link address.

use crate::{bindings, operations::netdev_ops, registration::RegisteredDevice, Operations, Rtnl};
use core::ptr;
use kernel::{error::to_result, prelude::*, types::Opaque};

/// A netdevice notifier for all of one driver's devices. Wraps and owns a `struct notifier_block`.
///
/// The notifier calls [`Operations::name_changed`], and schedules [`Operations::work`] after an
/// address change. Creating and dropping the notifier take RTNL.
///
/// # Invariants
///
/// The block is registered.
pub struct Notifier(Pin<KBox<Opaque<bindings::notifier_block>>>);

// SAFETY: A notifier may be unregistered from any thread.
unsafe impl Send for Notifier {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Starts watching `T`'s devices, with `register_netdevice_notifier()`.
    pub fn new<T: Operations>() -> Result<Self> {
        let block = bindings::notifier_block {
            notifier_call: Some(Self::notify::<T>),
            ..pin_init::zeroed()
        };
        let block = KBox::pin(Opaque::new(block), GFP_KERNEL)?;
        // SAFETY: The block is initialised and pinned, and `drop` unregisters it.
        to_result(unsafe { bindings::register_netdevice_notifier(block.get()) })?;
        Ok(Self(block))
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn notify<T: Operations>(
        _block: *mut bindings::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: Every event comes with a valid device.
        let device = unsafe { (*info.cast::<bindings::netdev_notifier_info>()).dev };
        // SAFETY: As above.
        let is_ours = ptr::eq(unsafe { (*device).netdev_ops }, netdev_ops::<T>());
        match event as bindings::netdev_cmd {
            // A move to another namespace ends with `NETDEV_REGISTER`. `NETDEV_UP` lets a driver
            // retry if it ran out of memory at an earlier event.
            bindings::netdev_cmd_NETDEV_REGISTER
            | bindings::netdev_cmd_NETDEV_CHANGENAME
            | bindings::netdev_cmd_NETDEV_UP
                if is_ours =>
            {
                // SAFETY: These events come under RTNL, while the device is registered with a `T`.
                unsafe {
                    T::name_changed(
                        &RegisteredDevice::<T>::of(device).driver,
                        &Rtnl::assume_held(),
                    )
                }
            }
            // The core changes the broadcast address without asking the driver.
            bindings::netdev_cmd_NETDEV_CHANGEADDR if is_ours => {
                // SAFETY: This event comes while the device is registered with a `T`.
                unsafe { RegisteredDevice::<T>::of(device) }
                    .device
                    .work_sched();
            }
            _ => {}
        }
        bindings::NOTIFY_DONE as c_int
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::unregister_netdevice_notifier(self.0.get()) };
    }
}
