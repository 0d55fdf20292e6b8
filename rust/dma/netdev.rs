// SPDX-License-Identifier: GPL-2.0

//! Types that a network interface and its adapter exchange.

use crate::bindings;
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::prelude::*;

/// A counted reference to a `struct net_device`. Unregistering the device waits until the reference
/// is dropped.
///
/// # Invariants
///
/// The value owns one untracked reference.
pub struct HeldNetdev(NonNull<bindings::net_device>);

impl HeldNetdev {
    /// Takes a reference with `dev_hold()`.
    ///
    /// # Safety
    ///
    /// `device` was found registered, or linked to a registered device, in the current RCU
    /// read-side section.
    pub unsafe fn new(device: NonNull<bindings::net_device>) -> Self {
        // SAFETY: Unregistering waits for a grace period before it counts the references.
        unsafe { bindings::dev_hold(device.as_ptr()) };
        Self(device)
    }

    /// Hands the reference to C.
    pub fn into_raw(self) -> *mut bindings::net_device {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Drop for HeldNetdev {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::dev_put(self.0.as_ptr()) }
    }
}

/// Which of a virtual function's GUIDs is meant.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum GuidKind {
    /// The node GUID.
    Node = bindings::IFLA_VF_IB_NODE_GUID as i32,
    /// The port GUID.
    Port = bindings::IFLA_VF_IB_PORT_GUID as i32,
}

/// The settings of an adapter's virtual functions on one port. Each call may sleep.
///
/// The number `vf` comes from user space, and may be out of range.
pub trait VirtualFunctions {
    /// Sets the link's state to one of `IFLA_VF_LINK_STATE_*`.
    fn set_link_state(&self, vf: u16, state: u32) -> Result;

    /// Sets a GUID.
    fn set_guid(&self, vf: u16, kind: GuidKind, guid: u64) -> Result;

    /// Reads the VF's configuration from the adapter.
    fn config(&self, vf: u16, config: &mut bindings::ifla_vf_info) -> Result;

    /// Reads the counters.
    fn stats(&self, vf: u16, stats: &mut bindings::ifla_vf_stats) -> Result;

    /// Reads the GUIDs.
    fn guids(
        &self,
        vf: u16,
        node: &mut bindings::ifla_vf_guid,
        port: &mut bindings::ifla_vf_guid,
    ) -> Result;
}
