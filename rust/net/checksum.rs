// SPDX-License-Identifier: GPL-2.0

//! Checksums that the stack has left to a device.

use crate::{bindings, Skb};
use kernel::{error::to_result, prelude::*};

/// The transmit offloads that a device currently offers to the stack.
#[derive(Clone, Copy)]
pub enum SendOffloads {
    /// No offloads.
    None,
    /// The hardware's IPv4 checksum offload and TSO; see
    /// [`Config::offloads_sends`](crate::Config::offloads_sends).
    Hardware,
    /// `NETIF_F_HW_CSUM` without TSO: the driver takes care of the checksum of any protocol.
    Checksums,
}

impl Skb {
    /// Whether this is a GSO packet, which the device must segment. Equivalent to `skb_is_gso()`.
    #[inline]
    pub fn is_gso(&self) -> bool {
        self.gso_size() != 0
    }

    /// For a `CHECKSUM_PARTIAL` packet whose checksum starts within its data, returns
    /// `skb_checksum_start_offset()` and `csum_offset`.
    #[inline]
    pub fn csum_partial(&self) -> Option<(usize, usize)> {
        let raw = self.as_raw();
        // SAFETY: The packet is valid, and has these two fields if its checksum is unfinished.
        unsafe {
            if !bindings::skb_csum_is_partial(raw) {
                return None;
            }
            let start = bindings::skb_checksum_start_offset(raw).try_into().ok()?;
            Some((start, bindings::skb_csum_offset(raw).into()))
        }
    }

    /// Whether the packet originated on this host, rather than arriving on an interface (`skb_iif`
    /// is 0).
    #[inline]
    pub fn is_local(&self) -> bool {
        // SAFETY: The packet is valid.
        unsafe { bindings::skb_iif(self.as_raw()) == 0 }
    }

    /// Completes a `CHECKSUM_PARTIAL` checksum in software, with `skb_checksum_help()`. Fails for a
    /// GSO packet.
    #[inline]
    pub fn checksum_help(&mut self) -> Result {
        match self.needs_offload() {
            true => self.compute_checksum(),
            false => Ok(()),
        }
    }

    fn compute_checksum(&mut self) -> Result {
        // Check the offsets first. A packet socket can set any, and `skb_checksum_help()` warns if
        // they lie outside the linear data.
        let is_in_head = |(start, offset)| start + offset + 2 <= self.linear().len();
        if self.is_gso() || !self.csum_partial().is_some_and(is_in_head) {
            return Err(EINVAL);
        }
        // SAFETY: The packet is valid and ours.
        to_result(unsafe { bindings::skb_checksum_help(self.as_raw()) })
    }
}
