// SPDX-License-Identifier: GPL-2.0

//! The operations behind `ip link set ... vf`, which are forwarded to the device's adapter.

use crate::{bindings, operations::driver, Operations};
use core::marker::PhantomData;
use dma_ext::{GuidKind, VirtualFunctions};
use kernel::{error::from_result, prelude::*};

/// The VF entries of a driver `T`'s `struct net_device_ops`, and their C callbacks.
pub(crate) struct Vtable<T>(PhantomData<T>);

// The safety contract of these callbacks: only rtnetlink calls them, under RTNL, for a device that
// is registered with a `T`, and with output arguments that are initialised and writable.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    pub(crate) const OPS: bindings::net_device_ops = bindings::net_device_ops {
        ndo_set_vf_link_state: optional!(T::HAS_VIRTUAL_FUNCTIONS, Self::set_link_state),
        ndo_set_vf_guid: optional!(T::HAS_VIRTUAL_FUNCTIONS, Self::set_guid),
        ndo_get_vf_config: optional!(T::HAS_VIRTUAL_FUNCTIONS, Self::config),
        ndo_get_vf_stats: optional!(T::HAS_VIRTUAL_FUNCTIONS, Self::stats),
        ndo_get_vf_guid: optional!(T::HAS_VIRTUAL_FUNCTIONS, Self::guids),
        ..pin_init::zeroed()
    };

    unsafe fn forward(
        device: *mut bindings::net_device,
        vf: c_int,
        call: impl FnOnce(&dyn VirtualFunctions, u16) -> Result,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        let functions = unsafe { driver::<T>(device) }.virtual_functions();
        from_result(|| call(functions, vf.try_into()?).map(|()| 0))
    }

    unsafe extern "C" fn set_link_state(
        device: *mut bindings::net_device,
        vf: c_int,
        state: c_int,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            Self::forward(device, vf, |functions, vf| {
                functions.set_link_state(vf, state as u32)
            })
        }
    }

    unsafe extern "C" fn set_guid(
        device: *mut bindings::net_device,
        vf: c_int,
        guid: u64,
        kind: c_int,
    ) -> c_int {
        let kind = [GuidKind::Node, GuidKind::Port]
            .into_iter()
            .find(|&known| known as c_int == kind);
        // SAFETY: By the callbacks' contract.
        unsafe {
            Self::forward(device, vf, |functions, vf| {
                functions.set_guid(vf, kind.ok_or(EINVAL)?, guid)
            })
        }
    }

    unsafe extern "C" fn config(
        device: *mut bindings::net_device,
        vf: c_int,
        config: *mut bindings::ifla_vf_info,
    ) -> c_int {
        // SAFETY: By the callbacks' contract. The field has room for any link address.
        unsafe {
            Self::forward(device, vf, |functions, vf| {
                functions.config(vf, &mut *config)?;
                (*config).vf = vf.into();
                (*config)
                    .mac
                    .as_mut_ptr()
                    .copy_from((*device).dev_addr, T::ADDR_LEN.into());
                Ok(())
            })
        }
    }

    unsafe extern "C" fn stats(
        device: *mut bindings::net_device,
        vf: c_int,
        stats: *mut bindings::ifla_vf_stats,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe { Self::forward(device, vf, |functions, vf| functions.stats(vf, &mut *stats)) }
    }

    unsafe extern "C" fn guids(
        device: *mut bindings::net_device,
        vf: c_int,
        node: *mut bindings::ifla_vf_guid,
        port: *mut bindings::ifla_vf_guid,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            Self::forward(device, vf, |functions, vf| {
                functions.guids(vf, &mut *node, &mut *port)
            })
        }
    }
}
