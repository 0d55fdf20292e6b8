// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of the `ipoib_rs` trace system. They are defined in C, because Rust cannot
//! define tracepoints.
//!
//! # Examples
//!
//! ```
//! use ipoib_trace::{Change, Subject};
//!
//! fn trace_join(group: &rdma::Gid, port: &rdma::Port, device: &net::Device) {
//!     let change = Change {
//!         subject: Subject::Group,
//!         gid: group,
//!         qpn: 0xff_ffff,
//!         lid: 0,
//!         event: "joining",
//!         cause: "none",
//!     };
//!     change.trace(port, device);
//! }
//! ```

use ffi_ext as bindings;

/// The kind of object that changed state, which selects the tracepoint.
#[derive(Clone, Copy)]
pub enum Subject {
    /// A connection to or from a peer, with its lane. A connection that was refused has no lane.
    Connection(Option<u16>),
    /// The path to a peer.
    Path,
    /// The membership of a group.
    Group,
    /// The interface's own port.
    Port,
}

/// One state transition to trace. Nothing is copied or formatted unless its tracepoint is enabled.
pub struct Change<'a> {
    /// What has changed.
    pub subject: Subject,
    /// The GID of the peer, the group or the port.
    pub gid: &'a rdma::Gid,
    /// The peer's UD QPN.
    pub qpn: u32,
    /// The LID, or 0 if it is not known.
    pub lid: u32,
    /// What has happened.
    pub event: &'a str,
    /// The cause of the event.
    pub cause: &'a str,
}

impl Change<'_> {
    /// Fires the tracepoint for this change, attributing it to `device` on `port`.
    #[inline]
    pub fn trace(&self, port: &rdma::Port, device: &net::Device) {
        let change = bindings::ipoib_rs_change {
            adapter: port.device().as_raw(),
            dev: device.as_raw(),
            gid: self.gid.as_ptr(),
            event: self.event.as_ptr(),
            cause: self.cause.as_ptr(),
            event_len: self.event.len(),
            cause_len: self.cause.len(),
            port: port.number(),
            qpn: self.qpn,
            lid: self.lid,
            lane: match self.subject {
                Subject::Connection(Some(lane)) => lane.into(),
                _ => -1,
            },
        };
        // SAFETY: Each pointer is borrowed for the call, and each text has its length.
        unsafe {
            match self.subject {
                Subject::Connection(_) => bindings::trace_connection(&change),
                Subject::Path => bindings::trace_path(&change),
                Subject::Group => bindings::trace_group(&change),
                Subject::Port => bindings::trace_port(&change),
            }
        }
    }
}
