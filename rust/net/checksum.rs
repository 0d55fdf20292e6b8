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
    pub fn needs_segmentation(&self) -> bool {
        self.segment_payload() != 0
    }

    /// If this host has made the packet and its checksum is unfinished: where in the data the sum
    /// starts, and how far from there the result goes.
    #[inline]
    pub fn own_unfinished_checksum(&self) -> Option<(usize, usize)> {
        let raw = self.as_raw();
        // SAFETY: The packet is valid, and has these two fields if its checksum is unfinished.
        unsafe {
            if !bindings::skb_csum_is_partial(raw) || bindings::skb_iif(raw) != 0 {
                return None;
            }
            let start = bindings::skb_checksum_start_offset(raw).try_into().ok()?;
            Some((start, bindings::skb_csum_offset(raw).into()))
        }
    }

    /// Whether its unfinished checksum is of the kind that [`SendOffloads::Hardware`] computes.
    #[inline]
    pub fn suits_hardware_checksum(&self) -> bool {
        // SAFETY: The packet is valid.
        unsafe { bindings::skb_is_plain_ipv4(self.as_raw()) }
    }

    /// Computes the checksum, if that is left to the device. Fails if it needs segmentation.
    #[inline]
    pub fn finish_checksum(&mut self) -> Result {
        if !self.needs_offload() {
            return Ok(());
        }
        if self.needs_segmentation() {
            return Err(EINVAL);
        }
        // SAFETY: The packet is valid and ours. The call checks the checksum's place.
        to_result(unsafe { bindings::skb_checksum_help(self.as_raw()) })
    }
}
