// SPDX-License-Identifier: GPL-2.0

//! What `ethtool -i` and `ethtool -S` show.
//!
//! C header: [`include/linux/ethtool.h`](srctree/include/linux/ethtool.h)

use crate::{bindings, operations::driver};
use core::{marker::PhantomData, slice};
use kernel::prelude::*;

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

/// A driver's answers to ethtool.
pub trait Operations: Send + Sync + Sized + 'static {
    /// The number of statistics.
    const STATISTICS: u16;

    /// Passes the driver's identity to `report`.
    fn identify(&self, report: impl FnOnce(Identity<'_>));

    /// The name and value of each statistic, always in the same order.
    fn statistics(&self) -> impl Iterator<Item = (&'static str, u64)>;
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

// Only the ethtool core calls these, for a device that it holds registered with a `T`, and with
// zeroed room for as many entries as `count` gave. That is their contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    const OPS: bindings::ethtool_ops = bindings::ethtool_ops {
        get_drvinfo: Some(Self::identify),
        get_link: Some(bindings::ethtool_op_get_link),
        get_ts_info: Some(bindings::ethtool_op_get_ts_info),
        get_sset_count: Some(Self::count),
        get_strings: Some(Self::names),
        get_ethtool_stats: Some(Self::values),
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
            _ => EOPNOTSUPP.to_errno(),
        }
    }

    unsafe extern "C" fn names(device: *mut bindings::net_device, set: u32, out: *mut u8) {
        if set != bindings::ethtool_stringset_ETH_SS_STATS {
            return;
        }
        let out = out.cast::<[u8; bindings::ETH_GSTRING_LEN as usize]>();
        // SAFETY: By the callbacks' contract.
        let (driver, out) = unsafe {
            (
                driver::<T>(device),
                slice::from_raw_parts_mut(out, T::STATISTICS.into()),
            )
        };
        for (field, (name, _)) in out.iter_mut().zip(driver.statistics()) {
            copy_text(field, name.as_bytes());
        }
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
}
