// SPDX-License-Identifier: GPL-2.0

//! The differences between kernels that C cannot hide from Rust: members of operation tables, and
//! code that must be inlined on the packet path.
//!
//! This is the only crate that sees the `LACKS_` results of `probes.c`. The abstraction crates use
//! it, and drivers never do.

#[cfg_attr(
    any(LACKS_PAGE_POOL_DMA_MAPPED, LACKS_PAGE_POOL_NETDEV),
    path = "plain_pages.rs"
)]
mod page_pool;

pub use page_pool::{Mapping, RxPages};

use ffi_ext as bindings;
use kernel::prelude::*;

/// Converts a limit of `struct ib_device_attr`, which older kernels declare as signed.
pub fn unsigned(limit: impl Into<i64>) -> u32 {
    limit.into().try_into().unwrap_or(0)
}

/// The reverse of [`unsigned`]. A value that does not fit gives 0.
pub fn limit<T: TryFrom<u32> + Default>(value: u32) -> T {
    value.try_into().unwrap_or_default()
}

/// `netdev_priv()`.
///
/// # Safety
///
/// `device` is allocated.
#[inline(always)]
pub unsafe fn netdev_priv(device: *const bindings::net_device) -> *mut c_void {
    #[cfg(not(LACKS_NETDEV_PRIV))]
    let offset = core::mem::offset_of!(bindings::net_device, priv_);
    #[cfg(LACKS_NETDEV_PRIV)]
    let offset =
        size_of::<bindings::net_device>().next_multiple_of(bindings::NETDEV_ALIGN as usize);
    // SAFETY: The private area is part of the device's allocation.
    unsafe { device.byte_add(offset) }.cast_mut().cast()
}

/// Sets `ndo_work`. Where there is none, `netdev_work.c` calls the function.
#[cfg_attr(LACKS_NDO_WORK, allow(unused_variables))]
pub const fn with_ndo_work(
    work: bindings::rs_netdev_work_fn,
    ops: bindings::net_device_ops,
) -> bindings::net_device_ops {
    bindings::net_device_ops {
        #[cfg(not(LACKS_NDO_WORK))]
        ndo_work: work,
        ..ops
    }
}

/// The `newlink` operation of a link kind, in the form that Linux 7.3 calls.
pub trait Newlink {
    /// Registers `device`.
    ///
    /// # Safety
    ///
    /// Only rtnetlink calls this, as that operation.
    unsafe extern "C" fn newlink(
        device: *mut bindings::net_device,
        params: *mut bindings::rtnl_newlink_params,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int;
}

/// Makes `T` the `newlink` operation of `ops`.
#[cfg(not(LACKS_NEWLINK_PARAMS))]
pub fn set_newlink<T: Newlink>(ops: &mut bindings::rtnl_link_ops) {
    ops.newlink = Some(T::newlink);
}

/// Makes `T` the `newlink` operation of `ops`.
#[cfg(LACKS_NEWLINK_PARAMS)]
pub fn set_newlink<T: Newlink>(ops: &mut bindings::rtnl_link_ops) {
    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn newlink<T: Newlink>(
        link_net: *mut bindings::net,
        device: *mut bindings::net_device,
        tb: *mut *mut bindings::nlattr,
        data: *mut *mut bindings::nlattr,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        let mut params = bindings::rtnl_newlink_params { link_net, tb, data };
        // SAFETY: By the function's contract.
        unsafe { T::newlink(device, &mut params, ack) }
    }
    ops.newlink = Some(newlink::<T>);
}

/// Whether GRO holds no packet for `napi`, and is not set to wait for later ones.
///
/// # Safety
///
/// The caller is polling `napi`.
#[inline(always)]
pub unsafe fn gro_is_idle(napi: *const bindings::napi_struct) -> bool {
    // SAFETY: By the function's contract. Users may change the timeout at any time.
    unsafe {
        #[cfg(not(LACKS_GRO_NODE))]
        let is_empty = (*napi).gro.bitmask == 0 && (*napi).gro.rx_count == 0;
        #[cfg(LACKS_GRO_NODE)]
        let is_empty = (*napi).gro_bitmask == 0 && (*napi).rx_count == 0;
        #[cfg(not(LACKS_NAPI_FLUSH_TIMEOUT))]
        let timeout = &raw const (*napi).gro_flush_timeout;
        #[cfg(LACKS_NAPI_FLUSH_TIMEOUT)]
        let timeout = &raw const (*(*napi).dev).gro_flush_timeout;
        is_empty && timeout.read_volatile() == 0
    }
}

/// The offset and the length of a fragment of an skb.
#[inline(always)]
pub fn skb_frag_range(frag: &bindings::skb_frag_t) -> (u32, u32) {
    #[cfg(not(LACKS_SKB_FRAG_LEN))]
    return (frag.offset, frag.len);
    #[cfg(LACKS_SKB_FRAG_LEN)]
    return (frag.bv_offset, frag.bv_len);
}

/// Gives a provider a `reg_user_mr` operation that always fails with `EOPNOTSUPP`.
pub fn refuse_user_mrs(ops: &mut bindings::ib_device_ops) {
    extern "C" fn reg_user_mr(
        _pd: *mut bindings::ib_pd,
        _start: u64,
        _length: u64,
        _address: u64,
        _access: c_int,
        #[cfg(not(LACKS_DMAH))] _dmah: *mut bindings::ib_dmah,
        _udata: *mut bindings::ib_udata,
    ) -> *mut bindings::ib_mr {
        EOPNOTSUPP.to_ptr()
    }
    ops.reg_user_mr = Some(reg_user_mr);
}

/// Sets a provider's `pre_destroy_cq` operation, if the core has it.
#[cfg_attr(LACKS_PRE_DESTROY_CQ, allow(unused_variables))]
pub fn set_pre_destroy_cq(
    ops: &mut bindings::ib_device_ops,
    operation: unsafe extern "C" fn(*mut bindings::ib_cq) -> c_int,
) {
    #[cfg(not(LACKS_PRE_DESTROY_CQ))]
    let () = ops.pre_destroy_cq = Some(operation);
}
