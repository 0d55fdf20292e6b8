// SPDX-License-Identifier: GPL-2.0

//! Upper devices, such as a bond, and their IP addresses.

use crate::{bindings, Device};
use core::{net::IpAddr, ptr::NonNull};
use dma_ext::HeldNetdev;
use kernel::{prelude::*, sync::rcu};

/// The context of a walk over the upper devices for [`Device::hold_owner_of`].
struct Search {
    address: IpAddr,
    found: Option<HeldNetdev>,
}

/// # Safety
///
/// `device` is valid for the current RCU read-side section.
unsafe fn has_address(device: *mut bindings::net_device, address: IpAddr) -> bool {
    // SAFETY: By the function's contract, which covers the namespace and the IPv4 state too.
    unsafe {
        let namespace = bindings::dev_net_rcu(device);
        match address {
            IpAddr::V4(address) => {
                let (state, address) = (
                    bindings::__in_dev_get_rcu(device),
                    address.to_bits().to_be(),
                );
                let scope = bindings::rt_scope_t_RT_SCOPE_HOST as c_int;
                !state.is_null()
                    && bindings::inet_confirm_addr(namespace, state, 0, address, scope) != 0
            }
            #[cfg(CONFIG_IPV6)]
            IpAddr::V6(address) if crate::has_ipv6() => {
                let mut raw: bindings::in6_addr = pin_init::zeroed();
                raw.in6_u.u6_addr8 = address.octets();
                bindings::ipv6_chk_addr(namespace, &raw, device, 1) != 0
            }
            IpAddr::V6(_) => false,
        }
    }
}

/// Returns 1, which ends a walk, if `device` has the address.
///
/// # Safety
///
/// `device` is as [`HeldNetdev::new`] needs it, and `context` leads to a [`Search`] to write to.
unsafe extern "C" fn visit(
    device: *mut bindings::net_device,
    context: *mut bindings::netdev_nested_priv,
) -> c_int {
    // SAFETY: By the function's contract.
    unsafe {
        let search = &mut *(*context).data.cast::<Search>();
        let device =
            NonNull::new(device).filter(|device| has_address(device.as_ptr(), search.address));
        search.found = device.map(|device| HeldNetdev::new(device));
        search.found.is_some().into()
    }
}

impl Device {
    /// The device on which IP runs for this device: its master, such as a bond, or else the device
    /// itself. An L3 master does not count. Returns `None` once the device is unregistered.
    pub(crate) fn representative(&self, _: &rcu::Guard) -> Option<NonNull<bindings::net_device>> {
        self.check_registered().ok()?;
        // SAFETY: The device is registered, and it and its master last for the section.
        let master = unsafe {
            NonNull::new(bindings::netdev_master_upper_dev_get_rcu(self.as_raw()))
                .filter(|master| !bindings::netif_is_l3_master(master.as_ptr()))
        };
        master.or(NonNull::new(self.as_raw()))
    }

    fn master(&self, reader: &rcu::Guard) -> Option<*mut bindings::net_device> {
        let device = self.representative(reader)?.as_ptr();
        (device != self.as_raw()).then_some(device)
    }

    /// Whether the device has a master, such as a bond, on which IP runs instead.
    pub fn is_enslaved(&self) -> bool {
        self.master(&rcu::read_lock()).is_some()
    }

    /// Whether the device is the active slave of a bond. The answer may change at any time.
    pub fn is_active_in_bond(&self) -> bool {
        let reader = rcu::read_lock();
        // SAFETY: The master lasts for the section, and is asked only if it is a bond.
        self.master(&reader).is_some_and(|master| unsafe {
            bindings::netif_is_bond_master(master)
                && bindings::bond_active_slave_rcu(master) == self.as_raw()
        })
    }

    /// Takes a reference to this device's master, such as a bond, or else to the device itself.
    pub fn hold_representative(&self) -> Option<HeldNetdev> {
        let reader = rcu::read_lock();
        let device = self.representative(&reader)?;
        // SAFETY: The device was just found in this RCU read-side section.
        Some(unsafe { HeldNetdev::new(device) })
    }

    /// Takes a reference to the device that has the IP address `address`, searching this device and
    /// its upper devices.
    pub fn hold_owner_of(&self, address: IpAddr) -> Option<HeldNetdev> {
        let _reader = rcu::read_lock();
        self.check_registered().ok()?;
        let mut search = Search {
            address,
            found: None,
        };
        let mut context = bindings::netdev_nested_priv {
            flags: 0,
            data: (&raw mut search).cast(),
        };
        // SAFETY: The device is registered in this section, and the walk gives only devices that
        // are linked to it.
        unsafe {
            if visit(self.as_raw(), &mut context) == 0 {
                bindings::netdev_walk_all_upper_dev_rcu(self.as_raw(), Some(visit), &mut context);
            }
        }
        search.found
    }
}
