// SPDX-License-Identifier: GPL-2.0

//! The devices that are stacked on one, such as a bond, and their IP addresses.

use crate::{bindings, Device};
use core::{net::IpAddr, ptr::NonNull};
use dma_ext::HeldNetdev;
use kernel::{prelude::*, sync::rcu};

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
    /// The device that IP sees in this one's place: its bond, or else itself. None once it is
    /// unregistered.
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

    /// Whether IP sees another device, such as a bond, in this one's place.
    pub fn is_enslaved(&self) -> bool {
        self.master(&rcu::read_lock()).is_some()
    }

    /// Whether it is the one member that a bond sends on. That may change at any time.
    pub fn is_active_in_bond(&self) -> bool {
        let reader = rcu::read_lock();
        // SAFETY: The master lasts for the section, and is asked only if it is a bond.
        self.master(&reader).is_some_and(|master| unsafe {
            bindings::netif_is_bond_master(master)
                && bindings::bond_active_slave_rcu(master) == self.as_raw()
        })
    }

    /// Holds this device's bond, or else itself.
    pub fn hold_representative(&self) -> Option<HeldNetdev> {
        let reader = rcu::read_lock();
        let device = self.representative(&reader)?;
        // SAFETY: It was just found, in this section.
        Some(unsafe { HeldNetdev::new(device) })
    }

    /// Holds this device, or one that is stacked on it, if that has `address`.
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
        // SAFETY: The device is registered in this section, and the walk gives those linked to it.
        unsafe {
            if visit(self.as_raw(), &mut context) == 0 {
                bindings::netdev_walk_all_upper_dev_rcu(self.as_raw(), Some(visit), &mut context);
            }
        }
        search.found
    }
}
