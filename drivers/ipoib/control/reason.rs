// SPDX-License-Identifier: GPL-2.0

//! Why an interface has no carrier.

use super::Control;
use ipoib_trace::{Change, Subject};
use net::netdev_log;

/// `Documentation/troubleshooting.md` says what to do about each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    None,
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

impl Reason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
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

impl Control {
    /// The first of the steps to a carrier that is not done.
    fn find_reason(&self) -> Reason {
        if self.hardware.common.device.carrier_ok() {
            Reason::None
        } else if self.events.is_fatal() {
            Reason::AdapterFailed
        } else if !self.is_up {
            Reason::InterfaceDown
        } else if !self.port.has_link {
            Reason::PortDown
        } else if !self.port.active {
            Reason::NoSubnetManager
        } else if let Err(reason) = self.identity.pkey_index() {
            reason
        } else {
            let session = self.session.as_ref();
            session.map_or(Reason::Joining, |session| session.obstacle())
        }
    }

    /// Returns the reason, and logs it if it is another than before.
    pub(crate) fn explain(&mut self) -> Reason {
        let reason = self.find_reason();
        if core::mem::replace(&mut self.reason, reason) == reason {
            return reason;
        }
        let (device, is_on) = (&self.hardware.common.device, reason == Reason::None);
        self.trace(if is_on { "carrier" } else { "no-carrier" }, reason.name());
        match (self.hardware.common.state_log.allow(), is_on) {
            (true, true) => netdev_log!(device, Info, "carrier is on\n"),
            (true, false) => netdev_log!(device, Info, "no carrier: {}\n", reason.name()),
            (false, _) => {}
        }
        reason
    }

    pub(super) fn trace(&self, event: &str, cause: &str) {
        let change = Change {
            subject: Subject::Port,
            gid: &self.identity.gid.0,
            qpn: 0,
            lid: self.port.lid,
            event,
            cause,
        };
        change.trace(self.hardware.port(), &self.hardware.common.device);
    }
}
