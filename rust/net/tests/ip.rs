// SPDX-License-Identifier: GPL-2.0

//! Helpers that build and split IP packets, for the suites of each protocol.

use super::{bytes_of, clone_of, idle, join, skb_of};
use crate::{bindings, ip::Packet, Skb};
use kernel::prelude::*;

pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const UDP: u8 = 17;
pub(super) const ID: u16 = 0x1234;
pub(super) const DONT_FRAGMENT: u16 = 0x4000;

pub(super) type Bytes = KVVec<u8>;

pub(super) fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub(super) fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The ones' complement sum. Only the last part may have an odd length.
pub(super) fn sum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    words.fold(0, |sum: u16, word| {
        let word = u16::from_be_bytes([word[0], word.get(1).copied().unwrap_or(0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

/// `field` holds the flags and the fragment offset.
pub(super) fn ipv4(protocol: u8, field: u16, options: &[u8], payload: &[u8]) -> Result<Bytes> {
    let header_len = 20 + options.len();
    let start = [
        0x40 | (header_len / 4) as u8,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        64,
        protocol,
        0,
        0,
    ];
    let mut packet = join(&[&start, &[192, 0, 2, 1, 192, 0, 2, 2], options, payload])?;
    put16(&mut packet, 2, (header_len + payload.len()) as u16);
    put16(&mut packet, 4, ID);
    put16(&mut packet, 6, field);
    let checksum = !sum(&[&packet[..header_len]]);
    put16(&mut packet, 10, checksum);
    Ok(packet)
}

pub(super) fn ipv6(next_header: u8, extensions: &[u8], payload: &[u8]) -> Result<Bytes> {
    let address = |host| {
        [
            0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host,
        ]
    };
    let start = [0x60, 0, 0, 0, 0, 0, next_header, 64];
    let mut packet = join(&[&start, &address(1), &address(2), extensions, payload])?;
    put16(&mut packet, 4, (extensions.len() + payload.len()) as u16);
    Ok(packet)
}

/// The sum of the pseudo-header of a packet whose transport header is at `start`.
pub(super) fn pseudo_sum(packet: &[u8], start: usize, protocol: u8) -> u16 {
    let addresses = if packet[0] >> 4 == 4 { 12..20 } else { 8..40 };
    let len = (packet.len() - start) as u16;
    sum(&[&packet[addresses], &[0, protocol], &len.to_be_bytes()])
}

pub(super) fn transport_sum_is_good(packet: &[u8], start: usize, protocol: u8) -> bool {
    let pseudo = pseudo_sum(packet, start, protocol).to_be_bytes();
    sum(&[&pseudo, &packet[start..]]) == 0xffff
}

/// How a packet reaches the driver.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) forwarded: bool,
    /// Whether the packet's socket lets this host fragment it (`skb->ignore_df`).
    pub(super) ignore_df: bool,
    /// The number of bytes in the skb's linear data.
    pub(super) linear: usize,
    /// The `csum_start` and `csum_offset` of a `CHECKSUM_PARTIAL` packet.
    pub(super) partial_sum: Option<(u16, u16)>,
}

pub(super) const LOCAL: Origin = Origin {
    forwarded: false,
    ignore_df: false,
    linear: 1024,
    partial_sum: None,
};

pub(super) const WILLING: Origin = Origin {
    ignore_df: true,
    ..LOCAL
};

pub(super) const FORWARDED: Origin = Origin {
    forwarded: true,
    ..LOCAL
};

impl Origin {
    fn skb(self, bytes: &[u8]) -> Result<Skb> {
        let skb = skb_of(bytes, self.linear)?;
        // SAFETY: The packet is valid and ours, and the second call checks its offsets.
        let is_sound = unsafe {
            bindings::skb_set_origin(skb.as_raw(), self.forwarded.into(), self.ignore_df);
            (self.partial_sum)
                .is_none_or(|(start, to)| bindings::skb_partial_csum_set(skb.as_raw(), start, to))
        };
        is_sound.then_some(skb).ok_or(EINVAL)
    }

    /// Gives `f` the packet, and fails with `EFAULT` if that changes a clone's view of it.
    pub(super) fn with_packet<R>(
        self,
        protocol: u16,
        bytes: &[u8],
        f: impl FnOnce(Packet<'_>) -> Result<R>,
    ) -> Result<R> {
        let (skb, device) = (self.skb(bytes)?, idle::device(c"test%d", 1)?);
        let clone = clone_of(&skb)?;
        let result = f(Packet::new(skb, protocol, &device)?);
        (bytes_of(&clone)? == bytes)
            .then_some(result)
            .ok_or(EFAULT)?
    }

    /// Splits a packet into fragments or segments. Fails with `EDOM` if the outcome contradicts
    /// [`Packet::may_split`].
    pub(super) fn split(self, protocol: u16, bytes: &[u8], mtu: u32) -> Result<KVec<Bytes>> {
        let mut skbs = KVec::with_capacity(256, GFP_KERNEL)?;
        self.with_packet(protocol, bytes, |packet| {
            let foretold = packet.may_split(mtu) && bytes.len() > mtu as usize;
            let result = packet.split(mtu, |fragment| Ok(skbs.push_within_capacity(fragment)?));
            (result.is_ok() == foretold).then_some(result).ok_or(EDOM)?
        })?;
        let mut fragments = KVec::new();
        for skb in &skbs {
            fragments.push(bytes_of(skb)?, GFP_KERNEL)?;
        }
        Ok(fragments)
    }

    /// Whether the split returns an error from emitting the second packet, and emits no third.
    pub(super) fn split_stops_at_an_error(self, protocol: u16, bytes: &[u8], mtu: u32) -> bool {
        let mut fragments = 0;
        let result = self.with_packet(protocol, bytes, |packet| {
            packet.split(mtu, |_| {
                fragments += 1;
                (fragments != 2).then_some(()).ok_or(ENOSPC)
            })
        });
        result == Err(ENOSPC) && fragments == 2
    }
}

/// Concatenates the payloads that follow the first `header_len` bytes of each packet.
pub(super) fn payloads(fragments: &[Bytes], header_len: usize) -> Result<Bytes> {
    let mut bytes = Bytes::new();
    for fragment in fragments {
        bytes.extend_from_slice(&fragment[header_len..], GFP_KERNEL)?;
    }
    Ok(bytes)
}
