// SPDX-License-Identifier: GPL-2.0

//! Whether, and how, a port can do connected mode.

use crate::params;
use ipoib_proto::wire::MAX_RECEIVE_SIZE;
use kernel::{fmt, prelude::*};

/// `ib_ipoib` keeps its connected-mode MTU this far below the size of its receive buffers.
const MTU_MARGIN: u32 = 16;

/// How a port receives on RC connections: through an SRQ, through a receive queue for each
/// connection, or not at all. It is probed once, when the parent interface is created.
#[derive(Clone, Copy)]
pub(crate) enum ConnectedMode {
    Shared { buffer_size: u32 },
    PerConnection { buffer_size: u32 },
    Unavailable(Error),
}

impl ConnectedMode {
    fn buffer_size(self) -> Option<u32> {
        match self {
            Self::Shared { buffer_size } | Self::PerConnection { buffer_size } => Some(buffer_size),
            Self::Unavailable(_) => None,
        }
    }

    /// The largest MTU of connected mode.
    pub(crate) fn mtu(self) -> Option<u32> {
        self.buffer_size()
            .map(|size| size.saturating_sub(MTU_MARGIN))
    }

    /// The receive buffer size that our CM private data advertises to peers.
    pub(super) fn receive_size(self) -> Option<u32> {
        self.buffer_size().map(|size| size.min(MAX_RECEIVE_SIZE))
    }
}

impl fmt::Display for ConnectedMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mtu = self.mtu().unwrap_or(0);
        match self {
            Self::Shared { .. } => write!(out, "connected mode available, MTU up to {mtu}"),
            Self::PerConnection { .. } => write!(
                out,
                "connected mode available without a shared receive queue, MTU up to {mtu}, for {} peers",
                params::max_connections_without_srq()
            ),
            Self::Unavailable(ENOSPC) => {
                write!(out, "connected mode unavailable: no shared receive queue, and max_nonsrq_conn_qp=0")
            }
            Self::Unavailable(error) => {
                write!(out, "connected mode unavailable: cannot create an RC queue pair ({error:?})")
            }
        }
    }
}
