// SPDX-License-Identifier: GPL-2.0

//! Operations on virtual functions. A negative index becomes one that is too large.

use super::errno;
use crate::{bindings, device::Context, Provider, VfLinkState, VfSetting};
use kernel::prelude::*;

pub(super) unsafe extern "C" fn set_vf_link_state<T: Provider>(
    device: *mut bindings::ib_device,
    vf: c_int,
    _port: u32,
    state: c_int,
) -> c_int {
    // SAFETY: The core passes our device.
    let provider = &unsafe { Context::<T>::of(device) }.provider;
    let state = VfLinkState::from_raw(state as u32).ok_or(EINVAL);
    errno(state.and_then(|state| provider.set_vf(vf as usize, VfSetting::LinkState(state))))
}

pub(super) unsafe extern "C" fn set_vf_guid<T: Provider>(
    device: *mut bindings::ib_device,
    vf: c_int,
    _port: u32,
    guid: u64,
    kind: c_int,
) -> c_int {
    // SAFETY: The core passes our device.
    let provider = &unsafe { Context::<T>::of(device) }.provider;
    let setting = match kind as u32 {
        bindings::IFLA_VF_IB_NODE_GUID => VfSetting::NodeGuid(guid),
        bindings::IFLA_VF_IB_PORT_GUID => VfSetting::PortGuid(guid),
        _ => return EINVAL.to_errno(),
    };
    errno(provider.set_vf(vf as usize, setting))
}

pub(super) unsafe extern "C" fn get_vf_config<T: Provider>(
    device: *mut bindings::ib_device,
    vf: c_int,
    _port: u32,
    info: *mut bindings::ifla_vf_info,
) -> c_int {
    // SAFETY: The core passes our device, and a structure that is ours to fill.
    unsafe {
        let settings = Context::<T>::of(device).provider.vf_settings(vf as usize);
        errno(settings.map(|settings| {
            info.write(bindings::ifla_vf_info {
                linkstate: settings.link_state as u32,
                ..pin_init::zeroed()
            })
        }))
    }
}

pub(super) unsafe extern "C" fn get_vf_guid<T: Provider>(
    device: *mut bindings::ib_device,
    vf: c_int,
    _port: u32,
    node: *mut bindings::ifla_vf_guid,
    port: *mut bindings::ifla_vf_guid,
) -> c_int {
    // SAFETY: The core passes our device, and two structures that are ours to fill.
    unsafe {
        let settings = Context::<T>::of(device).provider.vf_settings(vf as usize);
        errno(settings.map(|settings| {
            (*node).guid = settings.node_guid;
            (*port).guid = settings.port_guid;
        }))
    }
}

pub(super) unsafe extern "C" fn get_vf_stats<T: Provider>(
    device: *mut bindings::ib_device,
    vf: c_int,
    _port: u32,
    raw: *mut bindings::ifla_vf_stats,
) -> c_int {
    // SAFETY: The core passes our device, and a structure that is ours to fill.
    unsafe {
        let stats = Context::<T>::of(device).provider.vf_stats(vf as usize);
        errno(stats.map(|stats| {
            (*raw).rx_packets = stats.rx_packets;
            (*raw).tx_packets = stats.tx_packets;
            (*raw).rx_bytes = stats.rx_bytes;
            (*raw).tx_bytes = stats.tx_bytes;
            (*raw).multicast = stats.multicast;
        }))
    }
}
