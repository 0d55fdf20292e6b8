// SPDX-License-Identifier: GPL-2.0

//! The transmit offloads that a device offers to the stack.
//!
//! C header: [`include/linux/netdev_features.h`](srctree/include/linux/netdev_features.h)

use crate::{bindings, operations::driver, Operations, Skb};
use bindings::netdev_features_t as Features;
use core::mem::ManuallyDrop;
use kernel::sync::rcu;
use sync_ext::ReadSection;

/// What [`Config::offloads_sends`](crate::Config::offloads_sends) stands for.
pub(crate) const HARDWARE: Features = bindings::NETIF_F_IP_CSUM | bindings::NETIF_F_TSO;

/// What [`Config::carries_gso`](crate::Config::carries_gso) stands for: the kinds of packet that a
/// [`Gso`](crate::Gso) can describe.
pub(crate) const GSO: Features = bindings::NETIF_F_TSO
    | bindings::NETIF_F_TSO6
    | bindings::NETIF_F_TSO_ECN
    | bindings::NETIF_F_GSO_UDP_L4
    | bindings::NETIF_F_GSO_UDP_TUNNEL
    | bindings::NETIF_F_GSO_UDP_TUNNEL_CSUM
    | bindings::NETIF_F_GSO_GRE
    | bindings::NETIF_F_GSO_GRE_CSUM;

/// The most that a driver takes on, for a device or for one packet.
#[derive(Clone, Copy)]
pub enum SendOffloads {
    /// No offloads.
    None,
    /// The hardware's IPv4 checksum offload and TSO; see
    /// [`Config::offloads_sends`](crate::Config::offloads_sends).
    Hardware,
    /// `NETIF_F_HW_CSUM` without GSO: the driver takes care of the checksum of any protocol.
    Checksums,
    /// That, and GSO packets; see [`Config::carries_gso`](crate::Config::carries_gso).
    Gso,
}

impl SendOffloads {
    /// Removes from `features` what goes beyond these offloads.
    fn limit(self, features: Features) -> Features {
        let refused = match self {
            Self::None => bindings::NETIF_F_GSO_MASK | bindings::NETIF_F_CSUM_MASK,
            Self::Hardware => bindings::NETIF_F_GSO_MASK & !bindings::NETIF_F_TSO,
            Self::Checksums => bindings::NETIF_F_GSO_MASK,
            Self::Gso => 0,
        };
        features & !refused
    }
}

/// # Safety
///
/// Only the core calls this, as `ndo_fix_features` of a device with a `T`.
pub(crate) unsafe extern "C" fn fix<T: Operations>(
    device: *mut bindings::net_device,
    features: Features,
) -> Features {
    // SAFETY: The caller holds the device registered.
    let offloads = unsafe { driver::<T>(device) }.fix_features();
    // A device may have only one of the two checksum features.
    let other = match offloads {
        SendOffloads::Hardware => bindings::NETIF_F_HW_CSUM,
        _ => bindings::NETIF_F_IP_CSUM,
    };
    offloads.limit(features) & !other
}

/// Has the stack segment a GSO packet that the driver does not want whole. That includes one whose
/// segments exceed the MTU, so that the driver sees each oversized segment.
///
/// # Safety
///
/// Only the core calls this, as `ndo_features_check` of a device with a `T`.
pub(crate) unsafe extern "C" fn check<T: Operations>(
    raw: *mut bindings::sk_buff,
    device: *mut bindings::net_device,
    features: Features,
) -> Features {
    // SAFETY: The caller owns the packet, and lends it for this call, in which it is only read.
    let skb = ManuallyDrop::new(unsafe { Skb::from_raw(raw) });
    if !skb.is_gso() || features & GSO == 0 {
        return features;
    }
    // SAFETY: The caller holds the device.
    unsafe { check_gso::<T>(&skb, device, features) }
}

/// # Safety
///
/// `device` is registered with a `T`.
#[inline(never)]
unsafe fn check_gso<T: Operations>(
    skb: &Skb,
    device: *mut bindings::net_device,
    features: Features,
) -> Features {
    // SAFETY: The packet and the device are valid.
    if unsafe { bindings::skb_segments_exceed_mtu(skb.as_raw(), device) } {
        return SendOffloads::Checksums.limit(features);
    }
    let guard = rcu::read_lock();
    // SAFETY: By the function's contract.
    let driver = unsafe { driver::<T>(device) };
    let offloads = driver.features_check(skb, ReadSection::new(&guard));
    offloads.limit(features)
}
