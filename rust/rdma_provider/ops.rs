// SPDX-License-Identifier: GPL-2.0

//! The operations that the IB core calls.
//!
//! Each has one precondition: that the core calls it, as the member of `struct ib_device_ops` with
//! the same name, on a device made by `Device::<T>::new`. Its arguments are then valid for the
//! call, and each queue among them is an [`Object`].

#![expect(
    clippy::missing_safety_doc,
    reason = "it is the same for all, and given above"
)]

mod data;
mod device;
mod objects;
mod regions;
mod vf;

use crate::{bindings, object::Object, Config, Provider};

pub(crate) fn table<T: Provider>(config: &Config<'_>) -> bindings::ib_device_ops {
    let mut ops = bindings::ib_device_ops {
        owner: config.module.as_ptr(),

        query_device: Some(device::query_device::<T>),
        get_dev_fw_str: Some(device::get_dev_fw_str::<T>),
        get_port_immutable: Some(device::get_port_immutable::<T>),
        query_port: Some(device::query_port::<T>),
        modify_port: Some(device::modify_port::<T>),
        query_gid: Some(device::query_gid::<T>),
        query_pkey: Some(device::query_pkey::<T>),
        alloc_hw_port_stats: Some(device::alloc_hw_port_stats),
        get_hw_stats: Some(device::get_hw_stats::<T>),
        process_mad: Some(device::process_mad::<T>),
        disassociate_ucontext: Some(device::disassociate_ucontext),

        alloc_pd: Some(objects::alloc_pd::<T>),
        dealloc_pd: Some(objects::dealloc_pd::<T>),
        create_ah: Some(objects::create_ah::<T>),
        query_ah: Some(objects::query_ah::<T>),
        destroy_ah: Some(objects::destroy_ah::<T>),
        create_cq: Some(objects::create_cq::<T, _>),
        modify_cq: Some(objects::modify_cq::<T>),
        destroy_cq: Some(objects::destroy_cq::<T>),
        create_qp: Some(objects::create_qp::<T>),
        modify_qp: Some(objects::modify_qp::<T>),
        query_qp: Some(objects::query_qp::<T>),
        destroy_qp: Some(objects::destroy_qp::<T>),
        attach_mcast: Some(objects::attach_mcast::<T>),
        detach_mcast: Some(objects::detach_mcast::<T>),
        create_srq: Some(objects::create_srq::<T>),
        modify_srq: Some(objects::modify_srq::<T>),
        destroy_srq: Some(objects::destroy_srq::<T>),

        alloc_mr: Some(regions::alloc_mr::<T>),
        map_mr_sg: Some(regions::map_mr_sg::<T>),
        dereg_mr: Some(regions::dereg_mr::<T>),

        post_send: Some(data::post_send::<T>),
        post_recv: Some(data::post_recv::<T>),
        post_srq_recv: Some(data::post_srq_recv::<T>),
        poll_cq: Some(data::poll_cq::<T>),
        req_notify_cq: Some(data::req_notify_cq::<T>),

        size_ib_pd: size_of::<bindings::ib_pd>(),
        size_ib_ah: size_of::<bindings::ib_ah>(),
        size_ib_cq: size_of::<Object<bindings::ib_cq>>(),
        size_ib_qp: size_of::<Object<bindings::ib_qp>>(),
        size_ib_srq: size_of::<Object<bindings::ib_srq>>(),
        ..pin_init::zeroed()
    };
    compat::set_pre_destroy_cq(&mut ops, objects::pre_destroy_cq);
    if config.kernel_clients {
        // The core keeps kernel clients off a device that lacks either of these.
        ops.get_dma_mr = Some(regions::get_dma_mr);
        compat::refuse_user_mrs(&mut ops);
    }
    if config.features.vfs != 0 {
        ops.set_vf_link_state = Some(vf::set_vf_link_state::<T>);
        ops.set_vf_guid = Some(vf::set_vf_guid::<T>);
        ops.get_vf_config = Some(vf::get_vf_config::<T>);
        ops.get_vf_guid = Some(vf::get_vf_guid::<T>);
        ops.get_vf_stats = Some(vf::get_vf_stats::<T>);
    }
    if config.refuses_netdevs {
        ops.rdma_netdev_get_params = Some(device::rdma_netdev_get_params);
    }
    ops
}

fn errno(result: kernel::error::Result) -> kernel::ffi::c_int {
    result.map_or_else(|error| error.to_errno(), |()| 0)
}
