// SPDX-License-Identifier: GPL-2.0

//! Hearing that a driver's device has a new name or namespace.

use crate::{bindings, operations::netdev_ops, registration::Tenancy, Operations, Rtnl};
use core::ptr;
use kernel::{error::to_result, prelude::*, types::Opaque};

/// Has [`Operations::named`] called for all of one driver's devices. Making it and dropping it take
/// RTNL.
///
/// # Invariants
///
/// The block is registered.
pub struct NameWatch(Pin<KBox<Opaque<bindings::notifier_block>>>);

// SAFETY: A notifier may be unregistered from any thread.
unsafe impl Send for NameWatch {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for NameWatch {}

impl NameWatch {
    /// Starts watching `T`'s devices.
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
        // A move to another namespace ends with a registration. Link-up is a second chance for a
        // driver that was short of memory.
        const EVENTS: [bindings::netdev_cmd; 3] = [
            bindings::netdev_cmd_NETDEV_REGISTER,
            bindings::netdev_cmd_NETDEV_CHANGENAME,
            bindings::netdev_cmd_NETDEV_UP,
        ];
        if EVENTS.contains(&(event as bindings::netdev_cmd)) {
            // SAFETY: These events come under RTNL, for a registered device. One with this table is
            // registered with a `T`.
            unsafe {
                let device = (*info.cast::<bindings::netdev_notifier_info>()).dev;
                if ptr::eq((*device).netdev_ops, netdev_ops::<T>()) {
                    T::named(&Tenancy::<T>::of(device).driver, &Rtnl::assume_held());
                }
            }
        }
        bindings::NOTIFY_DONE as c_int
    }
}

impl Drop for NameWatch {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::unregister_netdevice_notifier(self.0.get()) };
    }
}
