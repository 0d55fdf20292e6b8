// SPDX-License-Identifier: GPL-2.0

//! Operations on the device and its ports.

use super::errno;
use crate::{bindings, device::Context, Features, Mad, Provider, MAD_LEN};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The flags that user space can see, and those that only the kernel can.
fn capabilities(features: &Features) -> (u64, u64) {
    use bindings::*;

    let mut device = ib_device_cap_flags_IB_DEVICE_SYS_IMAGE_GUID
        | ib_device_cap_flags_IB_DEVICE_RC_RNR_NAK_GEN
        | ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS;
    let mut kernel = ib_kernel_cap_flags_IBK_LOCAL_DMA_LKEY;
    if features.checksum {
        device |= ib_device_cap_flags_IB_DEVICE_UD_IP_CSUM;
    }
    if features.lso {
        kernel |= ib_kernel_cap_flags_IBK_UD_TSO;
    }
    if features.block_loopback {
        kernel |= ib_kernel_cap_flags_IBK_BLOCK_MULTICAST_LOOPBACK;
    }
    if features.is_vf {
        kernel |= ib_kernel_cap_flags_IBK_VIRTUAL_FUNCTION;
    }
    (device as u64, kernel.into())
}

pub(super) unsafe extern "C" fn query_device<T: Provider>(
    device: *mut bindings::ib_device,
    attr: *mut bindings::ib_device_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (context, guid, attr) =
        unsafe { (Context::<T>::of(device), (*device).node_guid, &mut *attr) };
    let limits = context.limits;
    attr.sys_image_guid = guid;
    (attr.device_cap_flags, attr.kernel_cap_flags) = capabilities(&context.features);
    attr.max_qp = compat::limit(limits.max_qp);
    attr.max_qp_wr = compat::limit(limits.max_qp_wr);
    attr.max_send_sge = compat::limit(limits.max_send_sge);
    attr.max_recv_sge = compat::limit(limits.max_recv_sge);
    attr.max_sge_rd = compat::limit(limits.max_send_sge);
    attr.max_mr = compat::limit(limits.max_mr);
    attr.max_mr_size = u64::MAX;
    attr.page_size_cap = u64::from(!(PAGE_SIZE as u32 - 1));
    attr.max_fast_reg_page_list_len = limits.max_fast_reg_page_list_len;
    attr.max_qp_rd_atom = limits.max_qp_rd_atom.into();
    attr.max_qp_init_rd_atom = limits.max_qp_rd_atom.into();
    attr.max_res_rd_atom = compat::limit(limits.max_qp * u32::from(limits.max_qp_rd_atom));
    attr.max_cq = compat::limit(limits.max_cq);
    attr.max_cqe = compat::limit(limits.max_cqe);
    attr.max_pd = compat::limit(limits.max_pd);
    attr.max_ah = compat::limit(limits.max_ah);
    attr.max_srq = compat::limit(limits.max_srq);
    attr.max_srq_wr = compat::limit(limits.max_srq_wr);
    attr.max_srq_sge = compat::limit(limits.max_srq_sge);
    attr.max_mcast_grp = compat::limit(limits.max_mcast_grp);
    attr.max_mcast_qp_attach = compat::limit(limits.max_qp);
    attr.max_total_mcast_qp_attach = compat::limit(limits.max_mcast_grp);
    attr.max_pkeys = limits.max_pkeys;
    attr.local_ca_ack_delay = limits.local_ca_ack_delay;
    0
}

pub(super) unsafe extern "C" fn get_dev_fw_str<T: Provider>(
    device: *mut bindings::ib_device,
    text: *mut c_char,
) {
    // SAFETY: The core passes our device.
    let version = unsafe { Context::<T>::of(device) }.features.firmware;
    let len = (version.len()).min(bindings::IB_FW_VERSION_NAME_MAX as usize - 1);
    // SAFETY: The core passes room for `IB_FW_VERSION_NAME_MAX` bytes.
    unsafe {
        text.copy_from_nonoverlapping(version.as_ptr(), len);
        text.add(len).write(0);
    }
}

pub(super) unsafe extern "C" fn get_port_immutable<T: Provider>(
    device: *mut bindings::ib_device,
    _port: u32,
    immutable: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: The core passes our device, and a structure that is ours to fill.
    let (context, immutable) = unsafe { (Context::<T>::of(device), &mut *immutable) };
    immutable.pkey_tbl_len = context.limits.max_pkeys.into();
    immutable.gid_tbl_len = context.limits.gids.into();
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
        raw.gid_tbl_len = context.limits.gids.into();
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
    index: c_int,
    raw: *mut bindings::ib_gid,
) -> c_int {
    // SAFETY: The core passes our device, and a GID that is ours to fill.
    unsafe {
        let gid = Context::<T>::of(device)
            .provider
            .query_gid(port, index as usize);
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

pub(super) unsafe extern "C" fn alloc_hw_port_stats(
    _device: *mut bindings::ib_device,
    _port: u32,
) -> *mut bindings::rdma_hw_stats {
    const COUNTER: &bindings::rdma_stat_desc = &bindings::rdma_stat_desc {
        name: kernel::str::as_char_ptr_in_const_context(c"out_of_buffer"),
        ..pin_init::zeroed()
    };
    // SAFETY: There is one description, and it is static.
    unsafe { bindings::rdma_alloc_hw_stats_struct(COUNTER, 1, 0) }
}

pub(super) unsafe extern "C" fn get_hw_stats<T: Provider>(
    device: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    port: u32,
    _index: c_int,
) -> c_int {
    // SAFETY: The core passes our device, and what `alloc_hw_port_stats` has made for one value.
    kernel::error::from_result(|| unsafe {
        let count = Context::<T>::of(device).provider.out_of_buffer(port)?;
        (&raw mut (*stats).value).cast::<u64>().write(count);
        Ok(1)
    })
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

/// There are no user contexts, but the core moves only a device that has this to a namespace.
pub(super) unsafe extern "C" fn disassociate_ucontext(_context: *mut bindings::ib_ucontext) {}

pub(super) extern "C" fn rdma_netdev_get_params(
    _device: *mut bindings::ib_device,
    _port: u32,
    _kind: bindings::rdma_netdev_t,
    _params: *mut bindings::rdma_netdev_alloc_params,
) -> c_int {
    // On `EOPNOTSUPP` the caller would make a plain netdev instead.
    ENODEV.to_errno()
}
