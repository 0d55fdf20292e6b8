// SPDX-License-Identifier: GPL-2.0

//! Checksums that the stack has left to a device.

use crate::{bindings, Skb};
use kernel::{error::to_result, prelude::*};

impl Skb {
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

    /// The Internet checksum of `prefix`, whose length is even, followed by all of the packet.
    pub fn checksum_after(&self, prefix: &[u8]) -> [u8; 2] {
        let len = prefix.len().try_into().unwrap_or(0);
        // SAFETY: The packet is valid, and `prefix` has at least that many bytes.
        unsafe { bindings::skb_checksum_after(self.as_raw(), prefix.as_ptr().cast(), len) }
            .to_ne_bytes()
    }

    /// Completes a `CHECKSUM_PARTIAL` checksum in software, with `skb_checksum_help()`. Fails for a
    /// GSO packet.
    #[inline(always)]
    pub fn checksum_help(&mut self) -> Result {
        // SAFETY: The packet is valid and ours.
        to_result(unsafe { bindings::skb_finish_checksum(self.as_raw()) })
    }
}
