// SPDX-License-Identifier: GPL-2.0

//! What a physical function knows of its virtual ones.

use crate::bindings;

/// What a virtual function is told of the link.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum VfLinkState {
    /// The physical port's state.
    #[default]
    Auto = bindings::IFLA_VF_LINK_STATE_AUTO,
    /// Always up.
    Enable = bindings::IFLA_VF_LINK_STATE_ENABLE,
    /// Always down.
    Disable = bindings::IFLA_VF_LINK_STATE_DISABLE,
}

impl VfLinkState {
    pub(crate) fn from_raw(raw: u32) -> Option<Self> {
        [Self::Auto, Self::Enable, Self::Disable]
            .into_iter()
            .find(|state| *state as u32 == raw)
    }
}

/// What has been set for a virtual function.
#[derive(Clone, Copy, Default)]
#[expect(missing_docs)]
pub struct VfSettings {
    pub link_state: VfLinkState,
    pub node_guid: u64,
    pub port_guid: u64,
}

/// A new value for one of the [`VfSettings`].
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub enum VfSetting {
    LinkState(VfLinkState),
    NodeGuid(u64),
    PortGuid(u64),
}

/// A virtual function's traffic. Each field is as in `ifla_vf_stats`.
#[derive(Clone, Copy, Default)]
#[expect(missing_docs)]
pub struct VfStats {
    pub rx_packets: u64,
    pub tx_packets: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    pub multicast: u64,
}
