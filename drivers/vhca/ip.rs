// SPDX-License-Identifier: GPL-2.0

//! What the offloads know of an IPoIB frame that holds IPv4.

use crate::smp::{get16, get32, put};

/// The length of the IPoIB header.
const IP: usize = 4;
const TYPE_IPV4: u16 = 0x0800;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// Offsets in the frame.
mod at {
    use super::IP;

    pub(super) const LENGTH: usize = IP + 2;
    pub(super) const IDENTIFIER: usize = IP + 4;
    pub(super) const FRAGMENT: usize = IP + 6;
    pub(super) const PROTOCOL: usize = IP + 9;
    pub(super) const CHECKSUM: usize = IP + 10;
    pub(super) const ADDRESSES: usize = IP + 12;
    pub(super) const OPTIONS: usize = IP + 20;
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
pub(crate) const MAX_HEADERS_LEN: usize = IP + 60 + 60;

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

/// Where the IP header ends, if the frame has a whole one.
fn header_end(frame: &[u8]) -> Option<usize> {
    let first = *frame.get(IP)?;
    let end = IP + 4 * usize::from(first & 0xf);
    let is_ipv4 = get16(frame, 0) == TYPE_IPV4 && first >> 4 == 4;
    (is_ipv4 && (at::OPTIONS..=frame.len()).contains(&end)).then_some(end)
}

/// The place of the checksum of a whole TCP segment or UDP datagram at `start`, and the sum of all
/// that it covers.
fn transport(frame: &[u8], start: usize) -> Option<(usize, u64)> {
    const DONT_FRAGMENT: u16 = 0x4000;

    let protocol = frame[at::PROTOCOL];
    let (field, least) = match protocol {
        TCP => (tcp::CHECKSUM, tcp::OPTIONS),
        UDP => (UDP_CHECKSUM, UDP_HEADER_LEN),
        _ => return None,
    };
    let body = frame.get(start..IP + usize::from(get16(frame, at::LENGTH)))?;
    if body.len() < least || get16(frame, at::FRAGMENT) & !DONT_FRAGMENT != 0 {
        return None;
    }
    let pseudo = sum(&frame[at::ADDRESSES..at::OPTIONS]) + u64::from(protocol) + body.len() as u64;
    Some((start + field, pseudo + sum(body)))
}

/// Computes the checksums, whatever their fields hold. Fails if the frame is not IPv4.
pub(crate) fn insert_checksums(frame: &mut [u8]) -> Option<()> {
    let end = header_end(frame)?;
    put(frame, at::CHECKSUM, &[0, 0]);
    let value = checksum(sum(&frame[IP..end]));
    put(frame, at::CHECKSUM, &value.to_be_bytes());

    if let Some((field, sum)) = transport(frame, end) {
        // Adding a word's complement takes it out of the sum.
        let value = match checksum(sum + u64::from(!get16(frame, field))) {
            // Zero would say that there is none.
            0 if frame[at::PROTOCOL] == UDP => 0xffff,
            value => value,
        };
        put(frame, field, &value.to_be_bytes());
    }
    Some(())
}

/// Whether the frame is TCP or UDP, with both checksums there and good.
pub(crate) fn has_good_checksums(frame: &[u8]) -> bool {
    let Some(end) = header_end(frame).filter(|end| checksum(sum(&frame[IP..*end])) == 0) else {
        return false;
    };
    transport(frame, end).is_some_and(|(field, sum)| {
        checksum(sum) == 0 && (frame[at::PROTOCOL] == TCP || get16(frame, field) != 0)
    })
}

/// Whether these are exactly the three headers of a TCP segment.
pub(crate) fn are_tcp_headers(headers: &[u8]) -> bool {
    header_end(headers).is_some_and(|end| {
        let tcp = &headers[end..];
        headers[at::PROTOCOL] == TCP
            && tcp.len() >= tcp::OPTIONS
            && tcp.len() == 4 * usize::from(tcp[tcp::WORDS] >> 4)
    })
}

/// Adjusts the headers, which passed [`are_tcp_headers`], of segment `number` of an LSO send.
pub(crate) fn make_segment(
    frame: &mut [u8],
    number: usize,
    mss: usize,
    is_last: bool,
) -> Option<()> {
    let start = header_end(frame)?;
    let length = (frame.len() - IP) as u16;
    put(frame, at::LENGTH, &length.to_be_bytes());
    let identifier = get16(frame, at::IDENTIFIER).wrapping_add(number as u16);
    put(frame, at::IDENTIFIER, &identifier.to_be_bytes());

    let segment = &mut frame[start..];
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
