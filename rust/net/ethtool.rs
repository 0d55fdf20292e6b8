// SPDX-License-Identifier: GPL-2.0

//! The ethtool operations of a network driver.
//!
//! C header: [`include/linux/ethtool.h`](srctree/include/linux/ethtool.h)

use crate::{
    bindings,
    operations::{driver, with_rtnl},
    rtnl_link::ExtAckError,
    Rtnl,
};
use core::{marker::PhantomData, slice};
use kernel::{
    error::{from_result, VTABLE_DEFAULT_ERROR},
    prelude::*,
};

/// The strings of `struct ethtool_drvinfo`, which `ethtool -i` shows. A string that is too long is
/// truncated.
pub struct DrvInfo<'a> {
    /// The driver's name.
    pub driver: &'a [u8],
    /// The driver's version.
    pub version: &'a [u8],
    /// The firmware's version.
    pub fw_version: &'a [u8],
    /// The device's bus address.
    pub bus_info: &'a [u8],
}

/// The receive interrupt coalescing settings of `struct ethtool_coalesce`: `ethtool -c`.
#[derive(Clone, Copy)]
pub struct Coalesce {
    /// `rx-usecs`.
    pub rx_coalesce_usecs: u32,
    /// `rx-frames`.
    pub rx_max_coalesced_frames: u32,
    /// `adaptive-rx`.
    pub is_adaptive: bool,
}

/// The ring sizes of `struct ethtool_ringparam`: `ethtool -g`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rings {
    /// `rx`.
    pub rx_pending: u32,
    /// `tx`.
    pub tx_pending: u32,
}

/// A setting's current value and its maximum.
pub struct Bounded<T> {
    /// The current value.
    pub now: T,
    /// The largest value that users may set.
    pub max: T,
}

/// The operations of `struct ethtool_ops`. They run under RTNL.
#[vtable]
pub trait Operations: Send + Sync + Sized + 'static {
    /// The number of items that [`Operations::get_ethtool_stats`] gives.
    const STATS_COUNT: u16 = 0;

    /// The names of the private flags, by bit.
    const PRIV_FLAGS: &'static [&'static str] = &[];

    /// `ethtool -i`: passes the driver's description to `report`.
    fn get_drvinfo(&self, _report: impl FnOnce(DrvInfo<'_>)) {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -S`: the name and value of each statistic, always in the same order.
    fn get_ethtool_stats(&self) -> impl Iterator<Item = (&'static str, u64)> {
        core::iter::empty()
    }

    /// `ethtool`: the speed in Mb/s. Called only while the device has a carrier.
    fn get_link_ksettings(&self) -> Result<u32> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -c`.
    fn get_coalesce(&self) -> Coalesce {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -C`.
    fn set_coalesce(&self, _rtnl: &Rtnl, _coalesce: Coalesce) -> Result<(), ExtAckError> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -g`.
    fn get_ringparam(&self) -> Bounded<Rings> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -G`. The core has checked the sizes against their limits.
    fn set_ringparam(&self, _rtnl: &Rtnl, _rings: Rings) -> Result<(), ExtAckError> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -l`: the number of combined channels.
    fn get_channels(&self) -> Bounded<u16> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool -L`. The core has checked `count` against its limit.
    fn set_channels(&self, _rtnl: &Rtnl, _count: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool --show-priv-flags`: the flags that are on.
    fn get_priv_flags(&self) -> u32 {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ethtool --set-priv-flags`. Only bits that have a name can be set.
    fn set_priv_flags(&self, _rtnl: &Rtnl, _flags: u32) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ethtool_ops {
    &Vtable::<T>::OPS
}

fn copy_text(field: &mut [u8], text: &[u8]) {
    let len = text.len().min(field.len() - 1);
    field.fill(0);
    field[..len].copy_from_slice(&text[..len]);
}

/// The `struct ethtool_ops` of a driver `T`, and the C callbacks in it.
struct Vtable<T>(PhantomData<T>);

// The safety contract of these callbacks: only the ethtool core calls them, under RTNL, for a
// device that is registered with a `T`. Their arguments are initialised and writable, and each
// array has room for as many entries as `get_sset_count` returned.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    const OPS: bindings::ethtool_ops = bindings::ethtool_ops {
        get_drvinfo: optional!(T::HAS_GET_DRVINFO, Self::get_drvinfo),
        get_link: Some(bindings::ethtool_op_get_link),
        get_ts_info: Some(bindings::ethtool_op_get_ts_info),
        get_sset_count: Some(Self::get_sset_count),
        get_strings: Some(Self::get_strings),
        get_ethtool_stats: Some(Self::get_ethtool_stats),
        get_link_ksettings: optional!(T::HAS_GET_LINK_KSETTINGS, Self::get_link_ksettings),
        supported_coalesce_params: bindings::ETHTOOL_COALESCE_RX_USECS
            | bindings::ETHTOOL_COALESCE_RX_MAX_FRAMES
            | bindings::ETHTOOL_COALESCE_USE_ADAPTIVE_RX,
        get_coalesce: optional!(T::HAS_GET_COALESCE, Self::get_coalesce),
        set_coalesce: optional!(T::HAS_SET_COALESCE, Self::set_coalesce),
        get_ringparam: optional!(T::HAS_GET_RINGPARAM, Self::get_ringparam),
        set_ringparam: optional!(T::HAS_SET_RINGPARAM, Self::set_ringparam),
        get_channels: optional!(T::HAS_GET_CHANNELS, Self::get_channels),
        set_channels: optional!(T::HAS_SET_CHANNELS, Self::set_channels),
        get_priv_flags: optional!(T::HAS_GET_PRIV_FLAGS, Self::get_priv_flags),
        set_priv_flags: optional!(T::HAS_SET_PRIV_FLAGS, Self::set_priv_flags),
        ..pin_init::zeroed()
    };

    unsafe extern "C" fn get_drvinfo(
        device: *mut bindings::net_device,
        info: *mut bindings::ethtool_drvinfo,
    ) {
        // SAFETY: By the callbacks' contract.
        let (driver, info) = unsafe { (driver::<T>(device), &mut *info) };
        driver.get_drvinfo(|drvinfo| {
            copy_text(&mut info.driver, drvinfo.driver);
            copy_text(&mut info.version, drvinfo.version);
            copy_text(&mut info.fw_version, drvinfo.fw_version);
            copy_text(&mut info.bus_info, drvinfo.bus_info);
        });
    }

    extern "C" fn get_sset_count(_device: *mut bindings::net_device, set: c_int) -> c_int {
        match set as bindings::ethtool_stringset {
            bindings::ethtool_stringset_ETH_SS_STATS => T::STATS_COUNT.into(),
            bindings::ethtool_stringset_ETH_SS_PRIV_FLAGS => T::PRIV_FLAGS.len() as c_int,
            _ => EOPNOTSUPP.to_errno(),
        }
    }

    unsafe extern "C" fn get_strings(device: *mut bindings::net_device, set: u32, out: *mut u8) {
        let Ok(count) = Self::get_sset_count(device, set as c_int).try_into() else {
            return;
        };
        let out = out.cast::<[u8; bindings::ETH_GSTRING_LEN as usize]>();
        // SAFETY: By the callbacks' contract.
        let (driver, out) = unsafe { (driver::<T>(device), slice::from_raw_parts_mut(out, count)) };
        let mut fields = out.iter_mut();
        let mut write = |name: &str| {
            if let Some(field) = fields.next() {
                copy_text(field, name.as_bytes());
            }
        };
        match set {
            bindings::ethtool_stringset_ETH_SS_STATS => {
                driver.get_ethtool_stats().for_each(|(name, _)| write(name))
            }
            _ => T::PRIV_FLAGS.iter().for_each(|name| write(name)),
        }
    }

    unsafe extern "C" fn get_priv_flags(device: *mut bindings::net_device) -> u32 {
        // SAFETY: By the callbacks' contract.
        unsafe { driver::<T>(device) }.get_priv_flags()
    }

    unsafe extern "C" fn set_priv_flags(device: *mut bindings::net_device, flags: u32) -> c_int {
        if flags.checked_shr(T::PRIV_FLAGS.len() as u32).unwrap_or(0) != 0 {
            return EINVAL.to_errno();
        }
        // SAFETY: By the callbacks' contract.
        from_result(|| unsafe {
            with_rtnl(device, |driver: &T, rtnl| {
                driver.set_priv_flags(rtnl, flags)
            })?;
            Ok(0)
        })
    }

    unsafe extern "C" fn get_ethtool_stats(
        device: *mut bindings::net_device,
        _request: *mut bindings::ethtool_stats,
        out: *mut u64,
    ) {
        // SAFETY: By the callbacks' contract.
        let (driver, out) = unsafe {
            (
                driver::<T>(device),
                slice::from_raw_parts_mut(out, T::STATS_COUNT.into()),
            )
        };
        for (field, (_, value)) in out.iter_mut().zip(driver.get_ethtool_stats()) {
            *field = value;
        }
    }

    unsafe extern "C" fn get_link_ksettings(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_link_ksettings,
    ) -> c_int {
        const NO_PHY: u8 = 0xff;
        // SAFETY: By the callbacks' contract.
        let (driver, carrier_ok, out) = unsafe {
            (
                driver::<T>(device),
                bindings::netif_carrier_ok(device),
                &mut (*out).base,
            )
        };
        from_result(|| {
            (out.speed, out.duplex) = (
                bindings::SPEED_UNKNOWN as u32,
                bindings::DUPLEX_UNKNOWN as u8,
            );
            if carrier_ok {
                (out.speed, out.duplex) =
                    (driver.get_link_ksettings()?, bindings::DUPLEX_FULL as u8);
                (out.autoneg, out.port) =
                    (bindings::AUTONEG_ENABLE as u8, bindings::PORT_OTHER as u8);
                out.phy_address = NO_PHY;
            }
            Ok(0)
        })
    }

    unsafe extern "C" fn get_coalesce(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_coalesce,
        _newer: *mut bindings::kernel_ethtool_coalesce,
        _ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        let (now, out) = unsafe { (driver::<T>(device).get_coalesce(), &mut *out) };
        (out.rx_coalesce_usecs, out.rx_max_coalesced_frames) =
            (now.rx_coalesce_usecs, now.rx_max_coalesced_frames);
        out.use_adaptive_rx_coalesce = now.is_adaptive.into();
        0
    }

    unsafe extern "C" fn set_coalesce(
        device: *mut bindings::net_device,
        wanted: *mut bindings::ethtool_coalesce,
        _newer: *mut bindings::kernel_ethtool_coalesce,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            let wanted = Coalesce {
                rx_coalesce_usecs: (*wanted).rx_coalesce_usecs,
                rx_max_coalesced_frames: (*wanted).rx_max_coalesced_frames,
                is_adaptive: (*wanted).use_adaptive_rx_coalesce != 0,
            };
            ExtAckError::report(
                with_rtnl(device, |driver: &T, rtnl| driver.set_coalesce(rtnl, wanted)),
                ack,
            )
        }
    }

    unsafe extern "C" fn get_ringparam(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_ringparam,
        _newer: *mut bindings::kernel_ethtool_ringparam,
        _ack: *mut bindings::netlink_ext_ack,
    ) {
        // SAFETY: By the callbacks' contract.
        let (Bounded { now, max }, out) =
            unsafe { (driver::<T>(device).get_ringparam(), &mut *out) };
        (out.rx_pending, out.rx_max_pending) = (now.rx_pending, max.rx_pending);
        (out.tx_pending, out.tx_max_pending) = (now.tx_pending, max.tx_pending);
    }

    unsafe extern "C" fn set_ringparam(
        device: *mut bindings::net_device,
        wanted: *mut bindings::ethtool_ringparam,
        _newer: *mut bindings::kernel_ethtool_ringparam,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            let wanted = Rings {
                rx_pending: (*wanted).rx_pending,
                tx_pending: (*wanted).tx_pending,
            };
            ExtAckError::report(
                with_rtnl(device, |driver: &T, rtnl| {
                    driver.set_ringparam(rtnl, wanted)
                }),
                ack,
            )
        }
    }

    unsafe extern "C" fn get_channels(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_channels,
    ) {
        // SAFETY: By the callbacks' contract.
        let (Bounded { now, max }, out) =
            unsafe { (driver::<T>(device).get_channels(), &mut *out) };
        (out.combined_count, out.max_combined) = (now.into(), max.into());
    }

    unsafe extern "C" fn set_channels(
        device: *mut bindings::net_device,
        wanted: *mut bindings::ethtool_channels,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        from_result(|| unsafe {
            let count = (*wanted).combined_count.try_into()?;
            with_rtnl(device, |driver: &T, rtnl| driver.set_channels(rtnl, count))?;
            Ok(0)
        })
    }
}
