// SPDX-License-Identifier: GPL-2.0

//! The flags of a send request.

use crate::bindings;
use kernel::impl_flags;

impl_flags!(
    /// A set of [`SendFlag`]s. Each request starts with an empty one, and flags are only added.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct SendFlags(u32);

    /// Something that one request asks of the adapter.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub enum SendFlag {
        /// Wait for the queue pair's earlier RDMA READs.
        Fence = bindings::ib_send_flags_IB_SEND_FENCE as u32,
        /// Report the completion. The queue adds this where it needs one.
        Signalled = bindings::ib_send_flags_IB_SEND_SIGNALED as u32,
        /// Interrupt a receiver that waits only for such messages.
        Solicited = bindings::ib_send_flags_IB_SEND_SOLICITED as u32,
        /// Compute an IP packet's checksums. The queue adds this for an offload.
        IpChecksum = bindings::ib_send_flags_IB_SEND_IP_CSUM as u32,
    }
);
