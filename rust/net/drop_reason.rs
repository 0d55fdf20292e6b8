// SPDX-License-Identifier: GPL-2.0

//! Why a packet is dropped, as the `skb:kfree_skb` tracepoint and the drop monitor show it.
//!
//! C header: [`include/net/dropreason-core.h`](srctree/include/net/dropreason-core.h)

use crate::bindings;
use kernel::prelude::*;

/// The values of `enum skb_drop_reason` that a driver needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum DropReason {
    /// The packet's link header, or the offload that it asks for, is not valid.
    DevHdr = bindings::skb_drop_reason_SKB_DROP_REASON_DEV_HDR,
    /// The link does not carry the packet's protocol.
    UnhandledProto = bindings::skb_drop_reason_SKB_DROP_REASON_UNHANDLED_PROTO,
    /// The device cannot send.
    DevReady = bindings::skb_drop_reason_SKB_DROP_REASON_DEV_READY,
    /// An allocation or a DMA mapping failed.
    NoMem = bindings::skb_drop_reason_SKB_DROP_REASON_NOMEM,
    /// A queue is full.
    FullRing = bindings::skb_drop_reason_SKB_DROP_REASON_FULL_RING,
    /// The packet's destination could not be reached in time.
    NeighFailed = bindings::skb_drop_reason_SKB_DROP_REASON_NEIGH_FAILED,
    /// No neighbour entry could be created for the packet's destination.
    NeighCreateFail = bindings::skb_drop_reason_SKB_DROP_REASON_NEIGH_CREATEFAIL,
    /// There is no such destination.
    NoTxTarget = bindings::skb_drop_reason_SKB_DROP_REASON_NO_TX_TARGET,
    /// The packet is too large, and may not be fragmented or segmented.
    PktTooBig = bindings::skb_drop_reason_SKB_DROP_REASON_PKT_TOO_BIG,
    /// The packet was on a queue that was purged or destroyed.
    QueuePurge = bindings::skb_drop_reason_SKB_DROP_REASON_QUEUE_PURGE,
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
