// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::wire::{ChecksumPlace, Greeting, Header, Hello, Qpn};
use zerocopy::IntoBytes;

const HELLO: Hello = Hello::new(Qpn::new(0x48), 65524);

#[test]
fn the_offer_follows_the_hello_and_is_otherwise_zeros() {
    for (offers, tail) in [(true, b"IPRS\x01\x01"), (false, &[0; 6])] {
        let greeting = Greeting::new(HELLO, offers);
        assert_eq!(greeting.as_bytes(), [HELLO.as_bytes(), tail].concat());
        assert_eq!(Hello::parse(greeting.as_bytes()), Ok(HELLO));
        assert_eq!(Greeting::offers_checksums(greeting.as_bytes()), offers);
    }
}

#[test]
fn only_our_magic_version_and_bit_are_an_offer() {
    let offers = |tail: &[u8]| Greeting::offers_checksums(&[HELLO.as_bytes(), tail].concat());
    assert!(offers(b"IPRS\x01\xff and more"));
    for tail in [&b""[..], b"IPRS\x01", b"IPRS\x02\x01", b"IPRS\x01\xfe"] {
        assert!(!offers(tail), "{tail:?}");
    }
    for_seeds(500, |rng| assert!(!offers(&rng.bytes(24))));
}

#[test]
fn the_last_reserved_bit_says_that_a_checksum_is_unfinished() {
    let header = Header::new(0x0800).with_unfinished_checksum(true);
    assert_eq!(header.as_bytes(), [0x08, 0x00, 0, 1]);
    assert!(header.has_unfinished_checksum());
    assert_eq!(header.with_unfinished_checksum(false), Header::new(0x0800));
    assert!(!Header::new(0x0800).has_unfinished_checksum());
}

#[test]
fn only_plain_tcp_and_udp_have_a_checksums_place() {
    let ipv4 = |first: u8, fragment: u16, protocol: u8, len: usize| {
        let mut packet = vec![0; len];
        (packet[0], packet[9]) = (first, protocol);
        packet[6..8].copy_from_slice(&fragment.to_be_bytes());
        ChecksumPlace::of(0x0800, &packet).map(|place| (place.start, place.offset))
    };
    assert_eq!(ipv4(0x45, 0x4000, 17, 28), Some((20, 6)));
    assert_eq!(ipv4(0x4f, 0, 6, 78), Some((60, 16)));
    assert_eq!(ipv4(0x4f, 0, 6, 77), None, "too short");
    assert_eq!(ipv4(0x44, 0, 17, 99), None, "a header of 16 bytes");
    assert_eq!(ipv4(0x45, 0x2000, 17, 99), None, "a first fragment");
    assert_eq!(ipv4(0x45, 1, 17, 99), None, "a later one");
    assert_eq!(ipv4(0x45, 0, 47, 99), None, "GRE");

    let ipv6 = |next: u8| ChecksumPlace::of(0x86dd, &[next; 99]).map(ChecksumPlace::end);
    assert_eq!([6, 17, 44].map(ipv6), [Some(58), Some(48), None]);
    assert_eq!(ChecksumPlace::of(0x0806, &[17; 99]), None);
}
