// SPDX-License-Identifier: GPL-2.0

//! What an adapter's offloads know of an IPoIB frame.

use crate::smp::{get16, get32, put};
use core::ops::Range;

/// The length of the IPoIB header.
pub const IP: usize = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const TYPE_IPV4: u16 = 0x0800;
const TYPE_IPV6: u16 = 0x86dd;

/// Offsets in a frame that holds IPv4.
mod v4 {
    use super::IP;

    pub(super) const LENGTH: usize = IP + 2;
    pub(super) const IDENTIFIER: usize = IP + 4;
    pub(super) const FRAGMENT: usize = IP + 6;
    pub(super) const PROTOCOL: usize = IP + 9;
    pub(super) const CHECKSUM: usize = IP + 10;
    pub(super) const ADDRESSES: usize = IP + 12;
    pub(super) const OPTIONS: usize = IP + 20;

    pub(super) const DONT_FRAGMENT: u16 = 0x4000;
}

/// Offsets in a frame that holds IPv6.
mod v6 {
    use super::IP;

    pub(super) const LENGTH: usize = IP + 4;
    pub(super) const NEXT_HEADER: usize = IP + 6;
    pub(super) const ADDRESSES: usize = IP + 8;
    pub(super) const PAYLOAD: usize = IP + 40;
}

/// Offsets in a TCP header, and its flags.
mod tcp {
    pub(super) const SEQUENCE: usize = 4;
    pub(super) const WORDS: usize = 12;
    pub(super) const FLAGS: usize = 13;
    pub(super) const CHECKSUM: usize = 16;
    pub(super) const OPTIONS: usize = 20;

    pub(super) const FIN: u8 = 0x01;
    pub(super) const PSH: u8 = 0x08;
    pub(super) const CWR: u8 = 0x80;
}

const UDP_CHECKSUM: usize = 6;
const UDP_HEADER_LEN: usize = 8;

/// The longest that the three headers of a TCP segment can be.
pub const MAX_HEADERS_LEN: usize = IP + 60 + 60;

/// Adds up 16-bit words, leaving the carries above them.
fn sum(bytes: &[u8]) -> u64 {
    let words = bytes.chunks_exact(4);
    let mut last = [0; 4];
    put(&mut last, 0, words.remainder());
    let whole =
        words.map(|word| u64::from(u32::from_be_bytes([word[0], word[1], word[2], word[3]])));
    whole.sum::<u64>() + u64::from(u32::from_be_bytes(last))
}

/// It is zero if the sum included a good checksum.
fn checksum(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

/// The one's complement sum of all that follows the IPoIB header.
pub fn packet_sum(frame: &[u8]) -> u16 {
    !checksum(sum(frame.get(IP..).unwrap_or_default()))
}

/// Where the parts of a frame are.
pub struct Layout {
    pub is_ipv4: bool,
    /// The source, and then the destination.
    pub addresses: Range<usize>,
    /// A fragment has none. IPv6's extension headers are not followed.
    pub protocol: Option<u8>,
    /// What follows the IP header. Its end is what that header claims.
    pub payload: Range<usize>,
}

impl Layout {
    /// Fails unless the frame has a whole IP header.
    pub fn of(frame: &[u8]) -> Option<Self> {
        let first = *frame.get(IP)?;
        let start = IP + 4 * usize::from(first & 0xf);
        match (get16(frame, 0), first >> 4) {
            (TYPE_IPV4, 4) if (v4::OPTIONS..=frame.len()).contains(&start) => Some(Self {
                is_ipv4: true,
                addresses: v4::ADDRESSES..v4::OPTIONS,
                protocol: (get16(frame, v4::FRAGMENT) & !v4::DONT_FRAGMENT == 0)
                    .then_some(frame[v4::PROTOCOL]),
                payload: start..IP + usize::from(get16(frame, v4::LENGTH)),
            }),
            (TYPE_IPV6, 6) if frame.len() >= v6::PAYLOAD => Some(Self {
                is_ipv4: false,
                addresses: v6::ADDRESSES..v6::PAYLOAD,
                protocol: Some(frame[v6::NEXT_HEADER]),
                payload: v6::PAYLOAD..v6::PAYLOAD + usize::from(get16(frame, v6::LENGTH)),
            }),
            _ => None,
        }
    }

    fn header_checksum(&self, frame: &[u8]) -> u16 {
        checksum(sum(&frame[IP..self.payload.start]))
    }

    /// The place of the checksum of a whole TCP segment or UDP datagram, and the sum of all that it
    /// covers.
    fn transport(&self, frame: &[u8]) -> Option<(usize, u64)> {
        let protocol = self.protocol?;
        let (field, least) = match protocol {
            TCP => (tcp::CHECKSUM, tcp::OPTIONS),
            UDP => (UDP_CHECKSUM, UDP_HEADER_LEN),
            _ => return None,
        };
        let body = frame
            .get(self.payload.clone())
            .filter(|body| body.len() >= least)?;
        let pseudo = sum(&frame[self.addresses.clone()]) + u64::from(protocol) + body.len() as u64;
        Some((self.payload.start + field, pseudo + sum(body)))
    }

    /// Computes the checksums, whatever their fields hold.
    pub fn insert_checksums(&self, frame: &mut [u8]) {
        if self.is_ipv4 {
            put(frame, v4::CHECKSUM, &[0, 0]);
            let value = self.header_checksum(frame);
            put(frame, v4::CHECKSUM, &value.to_be_bytes());
        }
        if let Some((field, sum)) = self.transport(frame) {
            // Adding a word's complement takes it out of the sum.
            let value = match checksum(sum + u64::from(!get16(frame, field))) {
                // Zero would say that there is none.
                0 if self.protocol == Some(UDP) => 0xffff,
                value => value,
            };
            put(frame, field, &value.to_be_bytes());
        }
    }

    /// Whether the frame is TCP or UDP, with every checksum there and good.
    pub fn has_good_checksums(&self, frame: &[u8]) -> bool {
        (!self.is_ipv4 || self.header_checksum(frame) == 0)
            && self.transport(frame).is_some_and(|(field, sum)| {
                checksum(sum) == 0 && (self.protocol == Some(TCP) || get16(frame, field) != 0)
            })
    }

    /// Whether the frame is exactly the three headers of a TCP segment.
    pub fn is_tcp_headers(&self, frame: &[u8]) -> bool {
        let tcp = &frame[self.payload.start..];
        self.protocol == Some(TCP)
            && tcp.len() >= tcp::OPTIONS
            && tcp.len() == 4 * usize::from(tcp[tcp::WORDS] >> 4)
    }
}

/// Adjusts the headers, which passed [`Layout::is_tcp_headers`], of segment `number` of an LSO send.
pub fn make_segment(frame: &mut [u8], number: usize, mss: usize, is_last: bool) -> Option<()> {
    let layout = Layout::of(frame)?;
    if layout.is_ipv4 {
        let length = (frame.len() - IP) as u16;
        put(frame, v4::LENGTH, &length.to_be_bytes());
        let identifier = get16(frame, v4::IDENTIFIER).wrapping_add(number as u16);
        put(frame, v4::IDENTIFIER, &identifier.to_be_bytes());
    } else {
        let length = (frame.len() - v6::PAYLOAD) as u16;
        put(frame, v6::LENGTH, &length.to_be_bytes());
    }

    let segment = &mut frame[layout.payload.start..];
    let sequence = get32(segment, tcp::SEQUENCE).wrapping_add((number * mss) as u32);
    put(segment, tcp::SEQUENCE, &sequence.to_be_bytes());
    if number != 0 {
        segment[tcp::FLAGS] &= !tcp::CWR;
    }
    if !is_last {
        segment[tcp::FLAGS] &= !(tcp::FIN | tcp::PSH);
    }
    Some(())
}
