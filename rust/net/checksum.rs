// SPDX-License-Identifier: GPL-2.0

//! Checksums that the stack has left to a device.

use crate::{bindings, Skb};
use kernel::{error::to_result, prelude::*};

/// What a device does to the packets that it sends.
#[derive(Clone, Copy)]
pub enum SendOffloads {
    /// Nothing.
    None,
    /// What [`Config::offloads_sends`](crate::Config::offloads_sends) says.
    Hardware,
    /// The driver sees to any checksum.
    Checksums,
}

impl Skb {
    /// Whether the device must cut the packet into segments.
    #[inline]
    pub fn is_gso(&self) -> bool {
        self.gso_size() != 0
    }

    /// If its checksum is unfinished and lies in its data: where the sum starts, and how far from
    /// there the result goes.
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

    /// Whether this host has made it, and has not received it on any interface.
    #[inline]
    pub fn is_local(&self) -> bool {
        // SAFETY: The packet is valid.
        unsafe { bindings::skb_iif(self.as_raw()) == 0 }
    }

    /// Computes the checksum, if that is left to the device. Fails if it needs segmentation.
    #[inline]
    pub fn checksum_help(&mut self) -> Result {
        match self.needs_offload() {
            true => self.compute_checksum(),
            false => Ok(()),
        }
    }

    fn compute_checksum(&mut self) -> Result {
        // A packet socket may name any place, and the helper warns of one that it cannot reach.
        let is_in_head = |(start, offset)| start + offset + 2 <= self.linear().len();
        if self.is_gso() || !self.csum_partial().is_some_and(is_in_head) {
            return Err(EINVAL);
        }
        // SAFETY: The packet is valid and ours.
        to_result(unsafe { bindings::skb_checksum_help(self.as_raw()) })
    }
}
