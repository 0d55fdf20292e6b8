// SPDX-License-Identifier: GPL-2.0

//! Operations on the device and its ports.

use super::errno;
use crate::{bindings, device::Context, Mad, Provider, MAD_LEN};
use kernel::prelude::*;

pub(super) unsafe extern "C" fn query_device<T: Provider>(
    device: *mut bindings::ib_device,
    attr: *mut bindings::ib_device_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (limits, guid, attr) = unsafe {
        (
            Context::<T>::of(device).limits,
            (*device).node_guid,
            &mut *attr,
        )
    };
    attr.sys_image_guid = guid;
    attr.device_cap_flags = (bindings::ib_device_cap_flags_IB_DEVICE_SYS_IMAGE_GUID
        | bindings::ib_device_cap_flags_IB_DEVICE_RC_RNR_NAK_GEN)
        as u64;
    attr.kernel_cap_flags = u64::from(
        bindings::ib_kernel_cap_flags_IBK_LOCAL_DMA_LKEY
            | bindings::ib_kernel_cap_flags_IBK_BLOCK_MULTICAST_LOOPBACK,
    );
    attr.max_qp = limits.max_qp;
    attr.max_qp_wr = limits.max_qp_wr;
    attr.max_send_sge = limits.max_send_sge;
    attr.max_recv_sge = limits.max_recv_sge;
    attr.max_cq = limits.max_cq;
    attr.max_cqe = limits.max_cqe;
    attr.max_pd = limits.max_pd;
    attr.max_ah = limits.max_ah;
    attr.max_srq = limits.max_srq;
    attr.max_srq_wr = limits.max_srq_wr;
    attr.max_srq_sge = limits.max_srq_sge;
    attr.max_mcast_grp = limits.max_mcast_grp;
    attr.max_mcast_qp_attach = limits.max_qp;
    attr.max_total_mcast_qp_attach = limits.max_mcast_grp;
    attr.max_pkeys = limits.max_pkeys;
    attr.local_ca_ack_delay = limits.local_ca_ack_delay;
    0
}

pub(super) unsafe extern "C" fn get_port_immutable<T: Provider>(
    device: *mut bindings::ib_device,
    _port: u32,
    immutable: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: The core passes our device, and a structure that is ours to fill.
    let (context, immutable) = unsafe { (Context::<T>::of(device), &mut *immutable) };
    immutable.pkey_tbl_len = context.limits.max_pkeys.into();
    immutable.gid_tbl_len = 1;
    immutable.core_cap_flags = bindings::RDMA_CORE_PORT_IBA_IB;
    immutable.max_mad_size = MAD_LEN as u32;
    0
}

pub(super) unsafe extern "C" fn query_port<T: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    raw: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (context, raw) = unsafe { (Context::<T>::of(device), &mut *raw) };
    errno(context.provider.query_port(port).map(|attrs| {
        raw.state = attrs.state.into();
        raw.phys_state = attrs.phys_state;
        raw.lid = attrs.lid.into();
        raw.lmc = attrs.lmc;
        raw.sm_lid = attrs.sm_lid.into();
        raw.sm_sl = attrs.sm_sl;
        raw.subnet_timeout = attrs.subnet_timeout;
        raw.port_cap_flags = attrs.port_cap_flags;
        raw.max_mtu = attrs.max_mtu.into();
        raw.active_mtu = attrs.active_mtu.into();
        raw.active_width = attrs.active_width;
        raw.active_speed = attrs.active_speed.into();
        raw.max_msg_sz = attrs.max_msg_sz;
        raw.max_vl_num = 1;
        raw.gid_tbl_len = 1;
        raw.pkey_tbl_len = context.limits.max_pkeys;
    }))
}

pub(super) unsafe extern "C" fn modify_port<T: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    mask: c_int,
    change: *mut bindings::ib_port_modify,
) -> c_int {
    // SAFETY: The core passes our device and a valid change.
    let (context, change) = unsafe { (Context::<T>::of(device), &*change) };
    if mask != 0 {
        return EOPNOTSUPP.to_errno();
    }
    let (set, clear) = (change.set_port_cap_mask, change.clr_port_cap_mask);
    errno(context.provider.modify_port(port, set, clear))
}

pub(super) unsafe extern "C" fn query_gid<T: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    _index: c_int,
    raw: *mut bindings::ib_gid,
) -> c_int {
    // SAFETY: The core passes our device, and a GID that is ours to fill.
    unsafe {
        let gid = Context::<T>::of(device).provider.query_gid(port);
        errno(gid.map(|gid| (*raw).raw = gid))
    }
}

pub(super) unsafe extern "C" fn query_pkey<T: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    index: u16,
    raw: *mut u16,
) -> c_int {
    // SAFETY: The core passes our device, and a key that is ours to fill.
    unsafe {
        let pkey = Context::<T>::of(device).provider.query_pkey(port, index);
        errno(pkey.map(|pkey| raw.write(pkey)))
    }
}

pub(super) unsafe extern "C" fn process_mad<T: Provider>(
    device: *mut bindings::ib_device,
    _flags: c_int,
    port: u32,
    _wc: *const bindings::ib_wc,
    _grh: *const bindings::ib_grh,
    request: *const bindings::ib_mad,
    reply: *mut bindings::ib_mad,
    _reply_size: *mut usize,
    _reply_pkey_index: *mut u16,
) -> c_int {
    static_assert!(size_of::<bindings::ib_mad>() == MAD_LEN);
    // SAFETY: The core passes our device and a whole MAD.
    let (context, request) = unsafe { (Context::<T>::of(device), &*request.cast::<Mad>()) };
    let mut result = bindings::ib_mad_result_IB_MAD_RESULT_SUCCESS;
    if let Some(answer) = context.provider.process_mad(port, request) {
        // SAFETY: The core passes room for a whole MAD.
        unsafe { reply.cast::<Mad>().write(answer) };
        result |= bindings::ib_mad_result_IB_MAD_RESULT_REPLY;
    }
    result as c_int
}

pub(super) unsafe extern "C" fn rdma_netdev_get_params(
    _device: *mut bindings::ib_device,
    _port: u32,
    _kind: bindings::rdma_netdev_t,
    _params: *mut bindings::rdma_netdev_alloc_params,
) -> c_int {
    // On `EOPNOTSUPP` the caller would make a plain netdev instead.
    ENODEV.to_errno()
}

/// There are no user contexts, but the core moves only a device that has this to a namespace.
pub(super) unsafe extern "C" fn disassociate_ucontext(_context: *mut bindings::ib_ucontext) {}

pub(super) unsafe extern "C" fn get_dma_mr(
    _pd: *mut bindings::ib_pd,
    _access: c_int,
) -> *mut bindings::ib_mr {
    EOPNOTSUPP.to_ptr()
}

pub(super) unsafe extern "C" fn reg_user_mr(
    _pd: *mut bindings::ib_pd,
    _start: u64,
    _length: u64,
    _address: u64,
    _access: c_int,
    _dmah: *mut bindings::ib_dmah,
    _udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    EOPNOTSUPP.to_ptr()
}

pub(super) unsafe extern "C" fn dereg_mr(
    _mr: *mut bindings::ib_mr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    EINVAL.to_errno()
}
