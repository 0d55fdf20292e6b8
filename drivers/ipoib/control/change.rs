// SPDX-License-Identifier: GPL-2.0

//! Reporting a change of state, to its tracepoint and to the listeners on netlink.

use crate::{
    shared::Shared,
    uapi::{change, command, FAMILY},
};
use ipoib_trace::{Change, Subject};
use rdma::Port;
use sync_ext::NoIo;

/// The `cause` to report for an event that has none.
pub(super) const NO_CAUSE: &str = "none";

/// Reports a change at the interface that has `shared`. Sleeps.
pub(super) fn report(what: &Change<'_>, port: &Port, shared: &Shared) {
    what.trace(port, &shared.device);
    // A reader of sysfs can get here too, holding the mutex that I/O over this interface may need.
    let _noio = NoIo::enter();
    FAMILY.notify(&shared.device, command::CHANGE_NTF, |message| {
        let (subject, lane) = match what.subject {
            Subject::Port => (0, None),
            Subject::Path => (1, None),
            Subject::Connection(lane) => (2, lane),
            Subject::Group => (3, None),
        };
        message.put_u32(change::SUBJECT, subject);
        message.put_bytes(change::GID, what.gid);
        message.put_u32(change::QPN, what.qpn);
        message.put_u32(change::LID, what.lid);
        if let Some(lane) = lane {
            message.put_u32(change::LANE, lane.into());
        }
        message.put_string(change::EVENT, what.event.as_bytes());
        if what.cause != NO_CAUSE {
            message.put_string(change::CAUSE, what.cause.as_bytes());
        }
    });
}
