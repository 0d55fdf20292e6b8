// SPDX-License-Identifier: GPL-2.0

//! The flags of a send WR.

use crate::bindings;
use kernel::impl_flags;

impl_flags!(
    /// A set of [`SendFlag`]s. Each WR starts with an empty one, and flags are only added.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct SendFlags(u32);

    /// A flag of one send WR. Corresponds to `enum ib_send_flags`.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub enum SendFlag {
        /// Wait for the QP's earlier RDMA READs.
        Fence = bindings::ib_send_flags_IB_SEND_FENCE as u32,
        /// Generate a CQE. The send queue adds this flag where it needs a CQE.
        Signalled = bindings::ib_send_flags_IB_SEND_SIGNALED as u32,
        /// Raise a completion event at a receiver that is armed only for solicited messages.
        Solicited = bindings::ib_send_flags_IB_SEND_SOLICITED as u32,
        /// Compute an IP packet's checksums. The queue adds this for an offload.
        IpChecksum = bindings::ib_send_flags_IB_SEND_IP_CSUM as u32,
    }
);
