// SPDX-License-Identifier: GPL-2.0

//! The adapter's own half of an IPoIB interface, which is called enhanced IPoIB.
//!
//! It is enough for the driver written in C to make its interface, and it carries no packets.

use crate::{bindings, device::Context, Netdevs, Provider};
use kernel::prelude::*;

/// For the interface's address. No queue pair is behind it.
const QP_NUMBER: [u8; 3] = [0, 0, 2];

pub(super) unsafe extern "C" fn rdma_netdev_get_params<T: Provider>(
    device: *mut bindings::ib_device,
    _port: u32,
    kind: bindings::rdma_netdev_t,
    params: *mut bindings::rdma_netdev_alloc_params,
) -> c_int {
    if kind != bindings::rdma_netdev_t::RDMA_NETDEV_IPOIB {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes our device.
    if unsafe { Context::<T>::of(device) }.netdevs == Netdevs::Refused {
        // On `EOPNOTSUPP` the caller would make a plain netdev instead.
        return ENODEV.to_errno();
    }
    // SAFETY: The core passes a structure that is ours to fill.
    unsafe {
        params.write(bindings::rdma_netdev_alloc_params {
            sizeof_priv: size_of::<bindings::rdma_netdev>(),
            txqs: 1,
            rxqs: 1,
            param: core::ptr::null_mut(),
            initialize_rdma_netdev: Some(initialize::<T>),
        })
    };
    0
}

unsafe extern "C" fn initialize<T: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    netdev: *mut bindings::net_device,
    _param: *mut c_void,
) -> c_int {
    const NETDEV_OPS: &bindings::net_device_ops = &bindings::net_device_ops {
        ndo_init: Some(init),
        ndo_uninit: Some(uninit),
        ndo_open: Some(open_or_stop),
        ndo_stop: Some(open_or_stop),
        ..pin_init::zeroed()
    };
    // The driver's own would use completion queues that it has not made.
    const ETHTOOL_OPS: &bindings::ethtool_ops = &bindings::ethtool_ops {
        get_link: Some(bindings::ethtool_op_get_link),
        ..pin_init::zeroed()
    };

    // SAFETY: The core passes our device.
    if unsafe { Context::<T>::of(device) }.netdevs != Netdevs::Enhanced {
        return ENODEV.to_errno();
    }
    // SAFETY: The netdev is new, and its private data is an `rdma_netdev`. It is unregistered
    // before our device, so the operations outlive it.
    unsafe {
        (*netdev).netdev_ops = NETDEV_OPS;
        (*netdev).ethtool_ops = ETHTOOL_OPS;
        let private = bindings::netdev_priv(netdev).cast::<bindings::rdma_netdev>();
        (*private).hca = device;
        (*private).port_num = port;
        (*private).send = Some(send);
        (*private).attach_mcast = Some(attach_mcast);
        (*private).detach_mcast = Some(detach_mcast);
    }
    0
}

unsafe extern "C" fn init(netdev: *mut bindings::net_device) -> c_int {
    // SAFETY: The netdev is being registered, and its address is longer than this.
    unsafe { bindings::dev_addr_mod(netdev, 1, QP_NUMBER.as_ptr().cast(), QP_NUMBER.len()) };
    0
}

unsafe extern "C" fn uninit(_netdev: *mut bindings::net_device) {}

unsafe extern "C" fn open_or_stop(_netdev: *mut bindings::net_device) -> c_int {
    0
}

unsafe extern "C" fn send(
    netdev: *mut bindings::net_device,
    skb: *mut bindings::sk_buff,
    _ah: *mut bindings::ib_ah,
    _qpn: u32,
) -> c_int {
    // SAFETY: The netdev is live, and the packet is ours.
    unsafe { bindings::provider_drop_packet(netdev, skb) };
    0
}

unsafe extern "C" fn attach_mcast(
    _netdev: *mut bindings::net_device,
    _device: *mut bindings::ib_device,
    _gid: *mut bindings::ib_gid,
    _lid: u16,
    _set_qkey: c_int,
    _qkey: u32,
) -> c_int {
    0
}

unsafe extern "C" fn detach_mcast(
    _netdev: *mut bindings::net_device,
    _device: *mut bindings::ib_device,
    _gid: *mut bindings::ib_gid,
    _lid: u16,
) -> c_int {
    0
}
