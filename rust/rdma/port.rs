// SPDX-License-Identifier: GPL-2.0

//! An adapter's ports.

use crate::{bindings, device::gid_from_raw, mtu_bytes, Device, Gid};
use core::ptr;
use dma_ext::{GuidKind, VirtualFunctions};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

/// One port of an adapter: a reference to the [`Device`] and a port number.
///
/// # Invariants
///
/// The device has port `number`.
#[derive(Clone)]
pub struct Port {
    device: Arc<Device>,
    number: u32,
}

/// A snapshot of a port's state, as the subnet manager has configured it. Most fields come from
/// `struct ib_port_attr`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PortState {
    /// Whether the port is `IB_PORT_ACTIVE`, and so carries traffic.
    pub active: bool,
    /// Whether the link is up. The port still needs a subnet manager to become active.
    pub has_link: bool,
    /// The active MTU: the largest message that the link carries, in bytes.
    pub active_mtu: u32,
    /// The maximum MTU: the largest message that the port can send on UD, in bytes.
    pub max_mtu: u32,
    /// The port's LID.
    pub lid: u32,
    /// The subnet manager's LID.
    pub sm_lid: u32,
    /// The first entry of the port's GID table.
    pub gid: Gid,
    /// The first entry of the port's P_Key table.
    pub pkey: u16,
}

impl Port {
    /// The ports of `device` whose link layer is InfiniBand.
    pub fn all_of(device: &Arc<Device>) -> impl Iterator<Item = Self> + '_ {
        let raw = device.as_raw();
        // SAFETY: The device is valid.
        unsafe { bindings::rdma_start_port(raw)..=bindings::rdma_end_port(raw) }
            // SAFETY: The device is valid while it is borrowed, and has that port.
            .filter(move |&number| unsafe { bindings::rdma_protocol_ib(raw, number) })
            .map(|number| Self {
                device: device.clone(),
                number,
            })
    }

    /// The adapter.
    #[inline]
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The port's number, which starts from 1 except on a switch.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Reads the port's state with `ib_query_port()`, `rdma_query_gid()` and `ib_query_pkey()`.
    /// Sleeps.
    pub fn state(&self) -> Result<PortState> {
        let (raw, number) = (self.device.as_raw(), self.number);
        let mut attributes: bindings::ib_port_attr = pin_init::zeroed();
        let mut gid: bindings::ib_gid = pin_init::zeroed();
        let mut pkey = 0;
        // SAFETY: The device has this port, and the results are valid for writes.
        unsafe {
            to_result(bindings::ib_query_port(raw, number, &mut attributes))?;
            to_result(bindings::rdma_query_gid(raw, number, 0, &mut gid))?;
            to_result(bindings::ib_query_pkey(raw, number, 0, &mut pkey))?;
        }
        Ok(PortState {
            active: attributes.state == bindings::ib_port_state_IB_PORT_ACTIVE,
            has_link: attributes.state > bindings::ib_port_state_IB_PORT_DOWN,
            active_mtu: mtu_bytes(attributes.active_mtu),
            // SAFETY: The device has this port.
            max_mtu: unsafe { bindings::rdma_mtu_from_attr(raw, number, &mut attributes) }
                .max(256)
                .unsigned_abs(),
            lid: attributes.lid,
            sm_lid: attributes.sm_lid,
            gid: gid_from_raw(&gid),
            pkey,
        })
    }

    /// Reads the link's speed, in Mb/s, with `ib_query_port()`. Sleeps.
    pub fn speed(&self) -> Result<u32> {
        let mut attributes: bindings::ib_port_attr = pin_init::zeroed();
        let mut speed: bindings::ib_port_speed_info = pin_init::zeroed();
        // SAFETY: The device has this port, and the results are valid for writes.
        unsafe {
            to_result(bindings::ib_query_port(
                self.device.as_raw(),
                self.number,
                &mut attributes,
            ))?;
            to_result(bindings::ib_port_attr_to_speed_info(
                &mut attributes,
                &mut speed,
            ))?;
        }
        Ok(speed.rate.unsigned_abs() * 100)
    }

    /// Reads the hardware counter that sysfs shows as `hw_counters/<name>`. Fails with `EOPNOTSUPP`
    /// if the adapter has no such counter. Sleeps.
    pub fn hw_counter(&self, name: &CStr) -> Result<u64> {
        let (device, mut value) = (self.device.as_raw(), 0);
        // SAFETY: The device has this port, and the result is valid for writes.
        to_result(unsafe {
            bindings::ib_read_hw_counter(device, self.number, name.as_char_ptr(), &mut value)
        })?;
        Ok(value)
    }

    /// The first index in the port's P_Key table at which it is a full member.
    pub(crate) fn find_full_pkey(&self) -> Option<u16> {
        // SAFETY: The device is registered and has this port.
        let index = unsafe { bindings::ib_find_full_pkey(self.device.as_raw(), self.number) };
        index.try_into().ok()
    }

    /// The index and the entry that the IB core's cache has for the partition of `pkey`. A
    /// full-member entry is preferred to a limited-member one.
    fn cached_pkey(&self, pkey: u16) -> Option<(u16, u16)> {
        let (device, mut index, mut entry) = (self.device.as_raw(), 0, 0);
        // SAFETY: The device has this port, and the results are valid for writes.
        let is_found = unsafe {
            bindings::ib_find_cached_pkey(device, self.number, pkey, &mut index) == 0
                && bindings::ib_get_cached_pkey(device, self.number, index.into(), &mut entry) == 0
        };
        is_found.then_some((index, entry))
    }

    /// Whether the IB core's cache of the P_Key table has the partition of `pkey`.
    pub fn has_cached_pkey(&self, pkey: u16) -> bool {
        self.cached_pkey(pkey).is_some()
    }

    /// Returns the index of `pkey`'s partition in the port's P_Key table. Sleeps.
    ///
    /// The cache stays wrong if an event is lost, or if two of its updates overtake each other. So
    /// on an active port the adapter has the last word, which usually takes it one command.
    pub fn find_pkey(&self, state: &PortState, pkey: u16) -> Result<Option<u16>> {
        let (device, cached) = (self.device.as_raw(), self.cached_pkey(pkey));
        if !state.active {
            return Ok(cached.map(|(index, _)| index));
        }
        if let Some((index, entry)) = cached {
            let mut found = 0;
            // SAFETY: The device has this port, and the result is valid for writes.
            to_result(unsafe { bindings::ib_query_pkey(device, self.number, index, &mut found) })?;
            if found == entry {
                return Ok(Some(index));
            }
        }
        let mut index = 0;
        // SAFETY: The device has this port, and the result is valid for writes.
        match to_result(unsafe { bindings::ib_find_pkey(device, self.number, pkey, &mut index) }) {
            Err(error) if error == ENOENT => Ok(None),
            result => result.map(|()| Some(index)),
        }
    }

    /// Whether the port's P_Key table has the partition of `pkey` only with limited membership.
    pub fn is_limited_member(&self, pkey: u16) -> bool {
        const FULL_MEMBER: u16 = 0x8000;
        self.cached_pkey(pkey)
            .is_some_and(|(_, entry)| entry & FULL_MEMBER == 0)
    }

    /// Whether `rdma_find_gid_by_port()` finds `gid` in the port's GID table.
    pub fn has_gid(&self, gid: &Gid) -> bool {
        let gid = bindings::ib_gid { raw: *gid };
        let kind = bindings::ib_gid_type_IB_GID_TYPE_IB;
        // SAFETY: The device has this port. An entry that is found is given back at once.
        unsafe {
            let (device, netdev) = (self.device.as_raw(), ptr::null_mut());
            let entry = bindings::rdma_find_gid_by_port(device, &gid, kind, self.number, netdev);
            from_err_ptr(entry.cast_mut())
                .inspect(|&entry| bindings::rdma_put_gid_attr(entry))
                .is_ok()
        }
    }

    /// The combined JoinState bits of all consumers that have joined `group` on this port.
    fn join_state(&self, group: &Gid) -> Option<u8> {
        let mut group = bindings::ib_gid { raw: *group };
        let mut record: bindings::ib_sa_mcmember_rec = pin_init::zeroed();
        // SAFETY: The device has this port, and the result is valid for writes.
        let status = unsafe {
            bindings::ib_sa_get_mcmember_rec(
                self.device.as_raw(),
                self.number,
                &mut group,
                &mut record,
            )
        };
        (status == 0).then_some(record.join_state)
    }

    /// Whether any consumer has joined `group` on this port in order to receive from it.
    ///
    /// The result stays true until the IB core has sent the leave request for the last such
    /// consumer.
    pub fn receives_from(&self, group: &Gid) -> bool {
        const FULL_OR_NON_MEMBER: u8 = 0b11;
        self.join_state(group)
            .is_some_and(|state| state & FULL_OR_NON_MEMBER != 0)
    }

    /// Whether any consumer is a member of `group` on this port, or the IB core is joining or
    /// leaving it.
    pub fn knows_group(&self, group: &Gid) -> bool {
        self.join_state(group).is_some()
    }

    /// Checks `vf`, and returns the device, VF and port arguments for the `ib_*_vf_*()` functions.
    fn virtual_function(&self, vf: u16) -> Result<(*mut bindings::ib_device, c_int, u32)> {
        let device = self.device.as_raw();
        // SAFETY: The device is valid, and holds its parent.
        let count = self.device.parent().map_or(0, |_| unsafe {
            bindings::dev_num_vf(bindings::ib_device_parent(device))
        });
        if count == 0 || self.device.is_virtual_function() {
            return Err(EOPNOTSUPP);
        }
        // Check the range here, because mlx5 uses the VF number as an index without checking it.
        if c_int::from(vf) >= count {
            return Err(EINVAL);
        }
        Ok((device, vf.into(), self.number))
    }
}

impl VirtualFunctions for Port {
    fn set_link_state(&self, vf: u16, state: u32) -> Result {
        let (device, vf, port) = self.virtual_function(vf)?;
        // SAFETY: The device has the function and the port, and the provider checks the value.
        to_result(unsafe { bindings::ib_set_vf_link_state(device, vf, port, state as c_int) })
    }

    fn set_guid(&self, vf: u16, kind: GuidKind, guid: u64) -> Result {
        let (device, vf, port) = self.virtual_function(vf)?;
        // SAFETY: The device has the function and the port, and the provider checks the value.
        to_result(unsafe { bindings::ib_set_vf_guid(device, vf, port, guid, kind as c_int) })
    }

    fn config(&self, vf: u16, config: &mut bindings::ifla_vf_info) -> Result {
        let (device, vf, port) = self.virtual_function(vf)?;
        // SAFETY: The device has the function and the port, and the result is valid for writes.
        to_result(unsafe { bindings::ib_get_vf_config(device, vf, port, config) })
    }

    fn stats(&self, vf: u16, stats: &mut bindings::ifla_vf_stats) -> Result {
        let (device, vf, port) = self.virtual_function(vf)?;
        // SAFETY: The device has the function and the port, and the result is valid for writes.
        to_result(unsafe { bindings::ib_get_vf_stats(device, vf, port, stats) })
    }

    fn guids(
        &self,
        vf: u16,
        node: &mut bindings::ifla_vf_guid,
        own: &mut bindings::ifla_vf_guid,
    ) -> Result {
        let (device, vf, port) = self.virtual_function(vf)?;
        // SAFETY: The device has the function and the port, and the results are valid for writes.
        to_result(unsafe { bindings::ib_get_vf_guid(device, vf, port, node, own) })
    }
}
