// SPDX-License-Identifier: GPL-2.0

//! Why a packet is dropped, as the `skb:kfree_skb` tracepoint and the drop monitor show it.
//!
//! C header: [`include/net/dropreason-core.h`](srctree/include/net/dropreason-core.h)

use crate::bindings;
use kernel::prelude::*;

/// The values of `enum skb_drop_reason` that a driver needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    /// The packet's link header, or the offload that it asks for, is not valid.
    DevHdr,
    /// The packet has been damaged.
    Checksum,
    /// The link does not carry the packet's protocol.
    UnhandledProto,
    /// The device cannot send.
    DevReady,
    /// An allocation or a DMA mapping failed.
    NoMem,
    /// A queue is full.
    FullRing,
    /// The packet's destination could not be reached in time.
    NeighFailed,
    /// No neighbour entry could be created for the packet's destination.
    NeighCreateFail,
    /// There is no such destination.
    NoTxTarget,
    /// The packet is too large, and may not be fragmented or segmented.
    PktTooBig,
    /// The packet was on a queue that was purged or destroyed.
    QueuePurge,
}

impl DropReason {
    pub(crate) fn as_raw(self) -> bindings::skb_drop_reason {
        match self {
            Self::DevHdr => bindings::SKB_DROP_REASON_DEV_HDR,
            Self::Checksum => bindings::SKB_DROP_REASON_SKB_CSUM,
            Self::UnhandledProto => bindings::SKB_DROP_REASON_UNHANDLED_PROTO,
            Self::DevReady => bindings::SKB_DROP_REASON_DEV_READY,
            Self::NoMem => bindings::SKB_DROP_REASON_NOMEM,
            Self::FullRing => bindings::SKB_DROP_REASON_FULL_RING,
            Self::NeighFailed => bindings::SKB_DROP_REASON_NEIGH_FAILED,
            Self::NeighCreateFail => bindings::SKB_DROP_REASON_NEIGH_CREATEFAIL,
            Self::NoTxTarget => bindings::SKB_DROP_REASON_NO_TX_TARGET,
            Self::PktTooBig => bindings::SKB_DROP_REASON_PKT_TOO_BIG,
            Self::QueuePurge => bindings::SKB_DROP_REASON_QUEUE_PURGE,
        }
    }
}

impl From<Error> for DropReason {
    fn from(error: Error) -> Self {
        match error {
            EINVAL | EOPNOTSUPP => Self::DevHdr,
            EMSGSIZE => Self::PktTooBig,
            ENOSPC => Self::FullRing,
            ENODEV => Self::QueuePurge,
            _ => Self::NoMem,
        }
    }
}
