// SPDX-License-Identifier: GPL-2.0

//! The reasons for which an interface can be without a carrier.

/// Why an interface has no carrier. `Documentation/troubleshooting.md` says what to do about each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoCarrier {
    AdapterFailed,
    InterfaceDown,
    PortDown,
    NoSubnetManager,
    NoPkey,
    NoGid,
    NoBroadcastGroup,
    Mismatch,
    JoinRefused,
    Joining,
}

impl NoCarrier {
    /// The text of the sysfs file `link_state_reason`. `None` means that the carrier is on.
    pub(crate) fn name(reason: Option<Self>) -> &'static str {
        let Some(reason) = reason else {
            return "none";
        };
        match reason {
            Self::AdapterFailed => "adapter failed",
            Self::InterfaceDown => "interface down",
            Self::PortDown => "port down",
            Self::NoSubnetManager => "no SM",
            Self::NoPkey => "P_Key not on the port",
            Self::NoGid => "GID not on the port",
            Self::NoBroadcastGroup => "no broadcast group",
            Self::Mismatch => "rate or MTU mismatch",
            Self::JoinRefused => "join refused",
            Self::Joining => "joining",
        }
    }
}
