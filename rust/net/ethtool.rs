// SPDX-License-Identifier: GPL-2.0

//! What ethtool shows and sets.
//!
//! C header: [`include/linux/ethtool.h`](srctree/include/linux/ethtool.h)

use crate::{
    bindings,
    link_kind::Rejection,
    operations::{driver, with_rtnl},
    Rtnl,
};
use core::{marker::PhantomData, slice};
use kernel::{error::from_result, prelude::*};

/// The text of `ethtool -i`. What is too long is cut.
pub struct Identity<'a> {
    /// The driver's name.
    pub driver: &'a [u8],
    /// Its version.
    pub version: &'a [u8],
    /// The firmware's version.
    pub firmware: &'a [u8],
    /// The hardware's place on its bus.
    pub bus: &'a [u8],
}

/// How long a receive interrupt may be put off: `ethtool -c`.
#[derive(Clone, Copy)]
pub struct Coalescing {
    /// `rx-usecs`.
    pub microseconds: u32,
    /// `rx-frames`.
    pub frames: u32,
    /// `adaptive-rx`.
    pub is_adaptive: bool,
}

/// The entries of a device's queues: `ethtool -g`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rings {
    /// `rx`.
    pub receive: u32,
    /// `tx`.
    pub transmit: u32,
}

/// A setting, and the most that users may make of it.
pub struct Bounded<T> {
    /// Its value.
    pub now: T,
    /// Its limit.
    pub max: T,
}

/// A driver's answers to ethtool.
pub trait Operations: Send + Sync + Sized + 'static {
    /// The number of statistics.
    const STATISTICS: u16;

    /// The names of the private flags, by bit.
    const FLAGS: &'static [&'static str];

    /// Passes the driver's identity to `report`.
    fn identify(&self, report: impl FnOnce(Identity<'_>));

    /// The name and value of each statistic, always in the same order.
    fn statistics(&self) -> impl Iterator<Item = (&'static str, u64)>;

    /// The speed of a link that has a carrier, in Mb/s.
    fn speed(&self) -> Result<u32>;

    /// The coalescing.
    fn coalescing(&self) -> Coalescing;

    /// Changes it.
    fn set_coalescing(&self, rtnl: &Rtnl, coalescing: Coalescing) -> Result<(), Rejection>;

    /// The sizes of the queues.
    fn rings(&self) -> Bounded<Rings>;

    /// Changes them, to no more than their limits.
    fn set_rings(&self, rtnl: &Rtnl, rings: Rings) -> Result<(), Rejection>;

    /// The number of queues in use.
    fn channels(&self) -> Bounded<u16>;

    /// Changes it, to no more than its limit.
    fn set_channels(&self, rtnl: &Rtnl, count: u16) -> Result;

    /// The private flags that are on.
    fn flags(&self) -> u32;

    /// Changes them. Each has a name.
    fn set_flags(&self, rtnl: &Rtnl, flags: u32) -> Result;
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ethtool_ops {
    &Vtable::<T>::OPS
}

fn copy_text(field: &mut [u8], text: &[u8]) {
    let len = text.len().min(field.len() - 1);
    field.fill(0);
    field[..len].copy_from_slice(&text[..len]);
}

struct Vtable<T>(PhantomData<T>);

// Only the ethtool core calls these, under RTNL, for a device that is registered with a `T`. Their
// arguments are initialised and theirs to write, with room for as many entries as `count` gave.
// That is their contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    const OPS: bindings::ethtool_ops = bindings::ethtool_ops {
        get_drvinfo: Some(Self::identify),
        get_link: Some(bindings::ethtool_op_get_link),
        get_ts_info: Some(bindings::ethtool_op_get_ts_info),
        get_sset_count: Some(Self::count),
        get_strings: Some(Self::names),
        get_ethtool_stats: Some(Self::values),
        get_link_ksettings: Some(Self::link),
        supported_coalesce_params: bindings::ETHTOOL_COALESCE_RX_USECS
            | bindings::ETHTOOL_COALESCE_RX_MAX_FRAMES
            | bindings::ETHTOOL_COALESCE_USE_ADAPTIVE_RX,
        get_coalesce: Some(Self::coalescing),
        set_coalesce: Some(Self::set_coalescing),
        get_ringparam: Some(Self::rings),
        set_ringparam: Some(Self::set_rings),
        get_channels: Some(Self::channels),
        set_channels: Some(Self::set_channels),
        get_priv_flags: Some(Self::flags),
        set_priv_flags: Some(Self::set_flags),
        ..pin_init::zeroed()
    };

    unsafe extern "C" fn identify(
        device: *mut bindings::net_device,
        info: *mut bindings::ethtool_drvinfo,
    ) {
        // SAFETY: By the callbacks' contract.
        let (driver, info) = unsafe { (driver::<T>(device), &mut *info) };
        driver.identify(|identity| {
            copy_text(&mut info.driver, identity.driver);
            copy_text(&mut info.version, identity.version);
            copy_text(&mut info.fw_version, identity.firmware);
            copy_text(&mut info.bus_info, identity.bus);
        });
    }

    extern "C" fn count(_device: *mut bindings::net_device, set: c_int) -> c_int {
        match set as bindings::ethtool_stringset {
            bindings::ethtool_stringset_ETH_SS_STATS => T::STATISTICS.into(),
            bindings::ethtool_stringset_ETH_SS_PRIV_FLAGS => T::FLAGS.len() as c_int,
            _ => EOPNOTSUPP.to_errno(),
        }
    }

    unsafe extern "C" fn names(device: *mut bindings::net_device, set: u32, out: *mut u8) {
        let Ok(count) = Self::count(device, set as c_int).try_into() else {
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
                driver.statistics().for_each(|(name, _)| write(name))
            }
            _ => T::FLAGS.iter().for_each(|name| write(name)),
        }
    }

    unsafe extern "C" fn flags(device: *mut bindings::net_device) -> u32 {
        // SAFETY: By the callbacks' contract.
        unsafe { driver::<T>(device) }.flags()
    }

    unsafe extern "C" fn set_flags(device: *mut bindings::net_device, flags: u32) -> c_int {
        if flags.checked_shr(T::FLAGS.len() as u32).unwrap_or(0) != 0 {
            return EINVAL.to_errno();
        }
        // SAFETY: By the callbacks' contract.
        from_result(|| unsafe {
            with_rtnl(device, |driver: &T, rtnl| driver.set_flags(rtnl, flags))?;
            Ok(0)
        })
    }

    unsafe extern "C" fn values(
        device: *mut bindings::net_device,
        _request: *mut bindings::ethtool_stats,
        out: *mut u64,
    ) {
        // SAFETY: By the callbacks' contract.
        let (driver, out) = unsafe {
            (
                driver::<T>(device),
                slice::from_raw_parts_mut(out, T::STATISTICS.into()),
            )
        };
        for (field, (_, value)) in out.iter_mut().zip(driver.statistics()) {
            *field = value;
        }
    }

    unsafe extern "C" fn link(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_link_ksettings,
    ) -> c_int {
        const NO_PHY: u8 = 0xff;
        // SAFETY: By the callbacks' contract.
        let (driver, has_carrier, out) = unsafe {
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
            if has_carrier {
                (out.speed, out.duplex) = (driver.speed()?, bindings::DUPLEX_FULL as u8);
                (out.autoneg, out.port) =
                    (bindings::AUTONEG_ENABLE as u8, bindings::PORT_OTHER as u8);
                out.phy_address = NO_PHY;
            }
            Ok(0)
        })
    }

    unsafe extern "C" fn coalescing(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_coalesce,
        _newer: *mut bindings::kernel_ethtool_coalesce,
        _ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        let (now, out) = unsafe { (driver::<T>(device).coalescing(), &mut *out) };
        (out.rx_coalesce_usecs, out.rx_max_coalesced_frames) = (now.microseconds, now.frames);
        out.use_adaptive_rx_coalesce = now.is_adaptive.into();
        0
    }

    unsafe extern "C" fn set_coalescing(
        device: *mut bindings::net_device,
        wish: *mut bindings::ethtool_coalesce,
        _newer: *mut bindings::kernel_ethtool_coalesce,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            let wish = Coalescing {
                microseconds: (*wish).rx_coalesce_usecs,
                frames: (*wish).rx_max_coalesced_frames,
                is_adaptive: (*wish).use_adaptive_rx_coalesce != 0,
            };
            Rejection::report(
                with_rtnl(device, |driver: &T, rtnl| driver.set_coalescing(rtnl, wish)),
                ack,
            )
        }
    }

    unsafe extern "C" fn rings(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_ringparam,
        _newer: *mut bindings::kernel_ethtool_ringparam,
        _ack: *mut bindings::netlink_ext_ack,
    ) {
        // SAFETY: By the callbacks' contract.
        let (Bounded { now, max }, out) = unsafe { (driver::<T>(device).rings(), &mut *out) };
        (out.rx_pending, out.rx_max_pending) = (now.receive, max.receive);
        (out.tx_pending, out.tx_max_pending) = (now.transmit, max.transmit);
    }

    unsafe extern "C" fn set_rings(
        device: *mut bindings::net_device,
        wish: *mut bindings::ethtool_ringparam,
        _newer: *mut bindings::kernel_ethtool_ringparam,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        unsafe {
            let wish = Rings {
                receive: (*wish).rx_pending,
                transmit: (*wish).tx_pending,
            };
            Rejection::report(
                with_rtnl(device, |driver: &T, rtnl| driver.set_rings(rtnl, wish)),
                ack,
            )
        }
    }

    unsafe extern "C" fn channels(
        device: *mut bindings::net_device,
        out: *mut bindings::ethtool_channels,
    ) {
        // SAFETY: By the callbacks' contract.
        let (Bounded { now, max }, out) = unsafe { (driver::<T>(device).channels(), &mut *out) };
        (out.combined_count, out.max_combined) = (now.into(), max.into());
    }

    unsafe extern "C" fn set_channels(
        device: *mut bindings::net_device,
        wish: *mut bindings::ethtool_channels,
    ) -> c_int {
        // SAFETY: By the callbacks' contract.
        from_result(|| unsafe {
            let count = (*wish).combined_count.try_into()?;
            with_rtnl(device, |driver: &T, rtnl| driver.set_channels(rtnl, count))?;
            Ok(0)
        })
    }
}
