// SPDX-License-Identifier: GPL-2.0

//! Telling of each transition: to its tracepoint, and to the log if a module parameter asks.

use super::pass::Pass;
use crate::parameters;
use core::net::Ipv6Addr;
use ipoib_proto::wire::LinkAddress;
use ipoib_trace::{Change, Subject};
use net::netdev_log;

/// The cause of an event that needs none.
pub(super) const NO_CAUSE: &str = "none";

impl Pass<'_> {
    pub(super) fn note_connection(
        &self,
        peer: &LinkAddress,
        lane: Option<u16>,
        event: &str,
        cause: &str,
    ) {
        self.note(Subject::Connection(lane), peer, 0, event, cause);
    }

    pub(super) fn note_path(&self, peer: &LinkAddress, lid: u32, event: &str, cause: &str) {
        self.note(Subject::Path, peer, lid, event, cause);
    }

    pub(super) fn note_group(&self, group: &LinkAddress, lid: u16, event: &str, cause: &str) {
        self.note(Subject::Group, group, lid.into(), event, cause);
    }

    fn note(&self, subject: Subject, address: &LinkAddress, lid: u32, event: &str, cause: &str) {
        let (device, gid, qpn) = (&self.link.common.device, &address.gid.0, address.qpn.get());
        let change = Change {
            subject,
            gid,
            qpn,
            lid,
            event,
            cause,
        };
        change.trace(self.hardware.port(), device);
        if parameters::wants_log(address.is_multicast()) {
            let what = match subject {
                Subject::Connection(_) => "connection",
                Subject::Path => "path",
                Subject::Group | Subject::Port => "group",
            };
            let gid = Ipv6Addr::from(*gid);
            netdev_log!(
                device,
                Debug,
                "{:?} QP {:#08x}: {} {}, cause {}\n",
                gid,
                qpn,
                what,
                event,
                cause
            );
        }
    }
}
