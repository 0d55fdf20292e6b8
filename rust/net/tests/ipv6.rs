// SPDX-License-Identifier: GPL-2.0

//! IPv6 fragmentation, against RFC 8200.

use super::{ip::*, join, pattern};
use kernel::prelude::*;

const HOP_BY_HOP: u8 = 0;
const FRAGMENT: u8 = 44;
const MORE: u16 = 1;

/// Whether `fragments` fit `mtu`, have a fragment header for UDP at `at`, and can take the place of a
/// datagram or fragment with this `field`.
fn are_fragments(fragments: &[Bytes], at: usize, field: u16, mtu: u32) -> bool {
    let mut offset = usize::from(field & !MORE);
    fragments.iter().enumerate().all(|(index, fragment)| {
        let more = if index + 1 < fragments.len() {
            MORE
        } else {
            field & MORE
        };
        let is_placed = offset % 8 == 0 && get16(fragment, at + 2) == more | offset as u16;
        offset += fragment.len() - at - 8;
        is_placed
            && fragment.len() <= mtu as usize
            && usize::from(get16(fragment, 4)) == fragment.len() - 40
            && fragment[at] == UDP
            && fragment[at + 4..at + 8] == fragments[0][at + 4..at + 8]
    })
}

fn fragment(field: u16, payload: &[u8]) -> Result<Bytes> {
    let [high, low] = field.to_be_bytes();
    ipv6(FRAGMENT, &[UDP, 0, high, low, 1, 2, 3, 4], payload)
}

#[kunit_tests(net_ipv6)]
mod suite {
    use super::*;

    #[test]
    fn fewest_fragments_carry_the_payload() -> Result {
        for (len, mtu, count) in [(2005, 2044, 2), (65535, 2044, 33), (2464, 1280, 2)] {
            let payload = pattern(len)?;
            for linear in [1, 1024, 4096] {
                let origin = Origin { linear, ..WILLING };
                let fragments = origin.split(IPV6, &ipv6(UDP, &[], &payload)?, mtu)?;
                assert!(fragments.len() == count && are_fragments(&fragments, 40, 0, mtu));
                assert!(fragments.iter().all(|fragment| fragment[6] == FRAGMENT));
                assert_eq!(payloads(&fragments, 48)?, payload);
            }
        }
        Ok(())
    }

    #[test]
    fn only_a_willing_source_fragments() -> Result {
        let payload = pattern(3000)?;
        let (whole, part) = (ipv6(UDP, &[], &payload)?, fragment(MORE, &payload)?);
        let router = Origin {
            forwarded: true,
            ..WILLING
        };
        for (origin, packet) in [(LOCAL, &whole), (router, &whole), (FORWARDED, &part)] {
            assert_eq!(origin.split(IPV6, packet, 2044).err(), Some(EMSGSIZE));
        }
        assert_eq!(WILLING.split(IPV6, &whole, 55).err(), Some(EMSGSIZE));
        assert!(WILLING.split_stops_at_an_error(IPV6, &whole, 1280));
        Ok(())
    }

    #[test]
    fn datagrams_get_different_ids() -> Result {
        let packet = ipv6(UDP, &[], &pattern(3000)?)?;
        let first = WILLING.split(IPV6, &packet, 2044)?;
        assert!(WILLING.split(IPV6, &packet, 2044)?[0][44..48] != first[0][44..48]);
        Ok(())
    }

    #[test]
    fn each_fragment_has_the_hop_by_hop_options() -> Result {
        let options = |next_header| [next_header, 0, 5, 2, 0, 0, 1, 0];
        let payload = pattern(5000)?;
        let fragments = WILLING.split(IPV6, &ipv6(HOP_BY_HOP, &options(UDP), &payload)?, 2044)?;
        for fragment in &fragments {
            assert!(fragment[6] == HOP_BY_HOP && fragment[40..48] == options(FRAGMENT));
        }
        assert!(are_fragments(&fragments, 48, 0, 2044));
        assert_eq!(payloads(&fragments, 56)?, payload);
        Ok(())
    }

    #[test]
    fn fragments_of_a_fragment_take_its_place() -> Result {
        let payload = pattern(4000)?;
        for field in [MORE, 4000 | MORE, 8000] {
            let fragments = LOCAL.split(IPV6, &fragment(field, &payload)?, 1500)?;
            assert!(are_fragments(&fragments, 40, field, 1500));
            assert_eq!(fragments[0][44..48], [1, 2, 3, 4]);
            assert_eq!(payloads(&fragments, 48)?, payload);
        }
        Ok(())
    }

    #[test]
    fn malformed_header_is_refused() -> Result {
        let check = |bytes: &[u8]| WILLING.with_packet(IPV6, bytes, |_| Ok(()));
        let payload = pattern(40)?;
        let good = ipv6(UDP, &[], &payload)?;
        check(&good)?;
        for len in [0, 39, 79] {
            assert_eq!(check(&good[..len]), Err(EPROTO));
        }
        for bad in [
            join(&[&[0x40], &good[1..]])?,
            join(&[&good, &[0]])?,
            ipv6(HOP_BY_HOP, &[UDP, 255], &payload)?,
            ipv6(FRAGMENT, &[UDP, 0, 0, 0], &[])?,
            fragment(0xfff8, &payload)?,
        ] {
            assert_eq!(check(&bad), Err(EPROTO));
        }
        Ok(())
    }
}
