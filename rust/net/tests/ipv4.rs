// SPDX-License-Identifier: GPL-2.0

//! IPv4 fragmentation, against RFC 791.

use super::{ip::*, join, pattern};
use kernel::prelude::*;

const MORE: u16 = 0x2000;

/// Whether `fragments` fit `mtu`, and can take the place of a datagram or fragment with this `field`.
fn are_fragments(fragments: &[Bytes], header_len: usize, field: u16, mtu: u32) -> bool {
    let mut offset = usize::from(field & !MORE) * 8;
    fragments.iter().enumerate().all(|(index, fragment)| {
        let more = if index + 1 < fragments.len() {
            MORE
        } else {
            field & MORE
        };
        let is_placed = offset % 8 == 0 && get16(fragment, 6) == more | (offset / 8) as u16;
        offset += fragment.len() - header_len;
        is_placed
            && fragment.len() <= mtu as usize
            && usize::from(get16(fragment, 2)) == fragment.len()
            && get16(fragment, 4) == get16(&fragments[0], 4)
            && sum(&[&fragment[..header_len]]) == 0xffff
    })
}

#[kunit_tests(net_ipv4)]
mod suite {
    use super::*;

    #[test]
    fn fewest_fragments_carry_the_payload() -> Result {
        let sizes = [
            (2025, 2044, 2),
            (65515, 2044, 33),
            (4048, 2051, 2),
            (100, 36, 7),
        ];
        for (len, mtu, count) in sizes {
            let payload = pattern(len)?;
            for linear in [1, 1024, 4096] {
                let origin = Origin {
                    linear,
                    ..FORWARDED
                };
                let fragments = origin.split(IPV4, &ipv4(UDP, 0, &[], &payload)?, mtu)?;
                assert_eq!((fragments.len(), get16(&fragments[0], 4)), (count, ID));
                assert!(are_fragments(&fragments, 20, 0, mtu));
                assert_eq!(payloads(&fragments, 20)?, payload);
            }
        }
        Ok(())
    }

    #[test]
    fn df_holds_unless_the_socket_lets_it_go() -> Result {
        let packet = ipv4(UDP, DONT_FRAGMENT, &[], &pattern(3000)?)?;
        assert_eq!(LOCAL.split(IPV4, &packet, 2044).err(), Some(EMSGSIZE));
        let fragments = WILLING.split(IPV4, &packet, 2044)?;
        assert!(fragments.len() == 2 && are_fragments(&fragments, 20, 0, 2044));
        // The two datagrams had the same ID, so their fragments must get different ones.
        let next = WILLING.split(IPV4, &packet, 2044)?;
        assert!(get16(&next[0], 4) != get16(&fragments[0], 4));
        Ok(())
    }

    #[test]
    fn fragments_of_a_fragment_take_its_place() -> Result {
        let payload = pattern(4000)?;
        for field in [MORE, MORE | 500, 1000] {
            let packet = ipv4(UDP, DONT_FRAGMENT | field, &[], &payload)?;
            let fragments = WILLING.split(IPV4, &packet, 1500)?;
            assert!(are_fragments(&fragments, 20, field, 1500) && get16(&fragments[0], 4) == ID);
            assert_eq!(payloads(&fragments, 20)?, payload);
        }
        Ok(())
    }

    #[test]
    fn later_fragments_have_only_the_copied_options() -> Result {
        // The options are Record Route, No Operation and Router Alert.
        let options = [7, 7, 4, 0, 0, 0, 0, 1, 0x94, 4, 0, 0];
        let payload = pattern(5000)?;
        let fragments = LOCAL.split(IPV4, &ipv4(UDP, 0, &options, &payload)?, 2044)?;
        assert_eq!(fragments[0][20..32], options);
        for fragment in &fragments[1..] {
            assert_eq!(fragment[20..32], [1, 1, 1, 1, 1, 1, 1, 1, 0x94, 4, 0, 0]);
        }
        assert!(are_fragments(&fragments, 32, 0, 2044));
        assert_eq!(payloads(&fragments, 32)?, payload);
        Ok(())
    }

    #[test]
    fn option_with_a_bad_length_spares_the_payload() -> Result {
        let payload = pattern(5000)?;
        for options in [[7, 0, 0, 0], [7, 1, 0, 0], [7, 5, 0, 0], [1, 1, 1, 7]] {
            let fragments = LOCAL.split(IPV4, &ipv4(UDP, 0, &options, &payload)?, 2044)?;
            assert!(are_fragments(&fragments, 24, 0, 2044));
            assert_eq!(payloads(&fragments, 24)?, payload);
        }
        Ok(())
    }

    #[test]
    fn checksum_is_finished_before_the_cut() -> Result {
        let mut packet = ipv4(UDP, 0, &[], &pattern(3001)?)?;
        let pseudo = pseudo_sum(&packet, 20, UDP);
        put16(&mut packet, 26, pseudo);
        let origin = Origin {
            partial_sum: Some((20, 6)),
            ..LOCAL
        };
        let payload = payloads(&origin.split(IPV4, &packet, 2044)?, 20)?;
        assert!(transport_sum_is_good(
            &join(&[&packet[..20], &payload])?,
            20,
            UDP
        ));
        Ok(())
    }

    #[test]
    fn packet_that_fits_or_mtu_that_holds_no_data_is_refused() -> Result {
        let packet = ipv4(UDP, 0, &[], &pattern(80)?)?;
        for mtu in [0, 20, 27, 100, u32::MAX] {
            assert_eq!(LOCAL.split(IPV4, &packet, mtu).err(), Some(EMSGSIZE));
        }
        assert!(LOCAL.split_stops_at_an_error(IPV4, &packet, 36));
        Ok(())
    }

    #[test]
    fn malformed_header_is_refused() -> Result {
        let check = |protocol, bytes: &[u8]| LOCAL.with_packet(protocol, bytes, |_| Ok(()));
        let good = ipv4(UDP, 0, &[], &pattern(20)?)?;
        check(IPV4, &good)?;
        assert_eq!(check(0x0806, &good), Err(EPROTO));
        for len in [0, 19, 39] {
            assert_eq!(check(IPV4, &good[..len]), Err(EPROTO));
        }
        // Corrupt in turn the version, the header length, the total length, and the offset so that
        // the packet ends beyond 65535.
        for (at, word) in [
            (0, 0x6500),
            (0, 0x4400),
            (0, 0x4b00),
            (2, 0),
            (2, 39),
            (6, 0x1fff),
        ] {
            let mut bad = join(&[&good])?;
            put16(&mut bad, at, word);
            assert_eq!(check(IPV4, &bad), Err(EPROTO));
        }
        Ok(())
    }
}
