// SPDX-License-Identifier: GPL-2.0

//! The virtual functions of an adapter. They have settings, but are not adapters themselves.

use kernel::fmt;
use rdma_provider::{VfLinkState, VfSetting, VfSettings, VfStats};

#[derive(Clone, Copy, Default)]
pub(crate) struct Vf {
    pub(crate) settings: VfSettings,
    stats_reads: u64,
}

impl Vf {
    pub(crate) fn set(&mut self, setting: VfSetting) {
        match setting {
            VfSetting::LinkState(state) => self.settings.link_state = state,
            VfSetting::NodeGuid(guid) => self.settings.node_guid = guid,
            VfSetting::PortGuid(guid) => self.settings.port_guid = guid,
        }
    }

    /// It has no traffic, so only the count of readings shows that they reach it.
    pub(crate) fn stats(&mut self) -> VfStats {
        self.stats_reads += 1;
        VfStats::default()
    }

    pub(crate) fn show(&self, index: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let link_state = match self.settings.link_state {
            VfLinkState::Auto => "auto",
            VfLinkState::Enable => "enable",
            VfLinkState::Disable => "disable",
        };
        writeln!(
            f,
            "vf{index} link_state={link_state} node_guid={:#018x} port_guid={:#018x} \
             stats_reads={}",
            self.settings.node_guid, self.settings.port_guid, self.stats_reads,
        )
    }
}
