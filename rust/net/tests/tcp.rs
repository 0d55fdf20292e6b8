// SPDX-License-Identifier: GPL-2.0

//! Splitting TCP segments with GSO.

use super::{ip::*, join, pattern};
use kernel::prelude::*;

const TCP: u8 = 6;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;

/// The first sequence number, chosen so that it wraps within the tests' segments.
const SEQUENCE: u32 = u32::MAX - 3000;
const TIMESTAMP: &[u8] = &[1, 1, 8, 10, 0, 0, 0, 19, 0, 0, 0, 29];

/// Each EtherType, with the length of its IP header.
const VERSIONS: &[(u16, usize)] = &[
    (IPV4, 20),
    #[cfg(CONFIG_IPV6)]
    (IPV6, 40),
];

/// A packet that may not be fragmented, with only the pseudo-header in its checksum.
fn segment(protocol: u16, flags: u8, options: &[u8], payload: &[u8]) -> Result<Bytes> {
    let words = 5 + options.len() as u8 / 4;
    let rest = [0, 0, 0, 1, words << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
    let tcp = join(&[
        &[0, 1, 0, 2],
        &SEQUENCE.to_be_bytes(),
        &rest,
        options,
        payload,
    ])?;
    let mut packet = match protocol {
        IPV4 => ipv4(TCP, DONT_FRAGMENT, &[], &tcp),
        _ => ipv6(TCP, &[], &tcp),
    }?;
    let start = packet.len() - tcp.len();
    let pseudo = pseudo_sum(&packet, start, TCP);
    put16(&mut packet, start + 16, pseudo);
    Ok(packet)
}

fn has_good_ip_header(segment: &[u8]) -> bool {
    match segment[0] >> 4 {
        4 => {
            usize::from(get16(segment, 2)) == segment.len()
                && get16(segment, 6) == DONT_FRAGMENT
                && sum(&[&segment[..20]]) == 0xffff
        }
        _ => usize::from(get16(segment, 4)) == segment.len() - 40 && segment[6] == TCP,
    }
}

/// Whether `segments` are sound segments in sequence, of which only the last has PSH and FIN.
fn are_segments(segments: &[Bytes], start: usize) -> bool {
    let mut sequence = SEQUENCE;
    segments.iter().enumerate().all(|(index, segment)| {
        let (tcp, is_last) = (&segment[start..], index + 1 == segments.len());
        let is_placed = tcp[4..8] == sequence.to_be_bytes();
        sequence = sequence.wrapping_add((tcp.len() - 20 - TIMESTAMP.len()) as u32);
        is_placed
            && tcp[13] == if is_last { ACK | PSH | FIN } else { ACK }
            && tcp[20..].starts_with(TIMESTAMP)
            && has_good_ip_header(segment)
            && transport_sum_is_good(segment, start, TCP)
    })
}

#[kunit_tests(net_tcp)]
mod suite {
    use super::*;

    #[test]
    fn segments_fill_the_mtu_and_carry_the_stream() -> Result {
        for &(protocol, start) in VERSIONS {
            for (len, mtu, linear) in [(2013, 2044, 4096), (65000, 2044, 72), (9001, 1281, 500)] {
                let payload = pattern(len)?;
                let packet = segment(protocol, ACK | PSH | FIN, TIMESTAMP, &payload)?;
                let partial_sum = Some((start as u16, 16));
                let origin = Origin {
                    linear,
                    partial_sum,
                    ..LOCAL
                };
                let segments = origin.split(protocol, &packet, mtu)?;
                let (last, full) = segments.split_last().ok_or(ENOENT)?;
                assert!(full.iter().all(|segment| segment.len() == mtu as usize));
                assert!(last.len() <= mtu as usize && are_segments(&segments, start));
                assert_eq!(payloads(&segments, start + 32)?, payload);
            }
        }
        Ok(())
    }

    #[test]
    fn forwarded_signed_and_special_segments_stay_whole() -> Result {
        let payload = pattern(3000)?;
        let md5 = join(&[&[1, 1, 19, 18], &[0; 16]])?;
        let authentication = join(&[TIMESTAMP, &[29, 4, 0, 0]])?;
        for &(protocol, _) in VERSIONS {
            for (origin, flags, options) in [
                (FORWARDED, ACK, TIMESTAMP),
                (LOCAL, SYN, TIMESTAMP),
                (LOCAL, RST, TIMESTAMP),
                (LOCAL, ACK | URG, TIMESTAMP),
                (LOCAL, ACK, &md5),
                (LOCAL, ACK, &authentication),
            ] {
                let packet = segment(protocol, flags, options, &payload)?;
                assert_eq!(origin.split(protocol, &packet, 2044).err(), Some(EMSGSIZE));
            }
        }
        Ok(())
    }

    #[test]
    fn header_that_is_too_short_or_fills_the_mtu_is_refused() -> Result {
        for &(protocol, start) in VERSIONS {
            let mut packet = segment(protocol, ACK, TIMESTAMP, &pattern(5000)?)?;
            assert!(LOCAL.split_stops_at_an_error(protocol, &packet, 2044));
            let no_room = start as u32 + 32;
            assert_eq!(
                LOCAL.split(protocol, &packet, no_room).err(),
                Some(EMSGSIZE)
            );
            packet[start + 12] = 4 << 4;
            assert_eq!(LOCAL.split(protocol, &packet, 2044).err(), Some(EMSGSIZE));
        }
        Ok(())
    }
}
