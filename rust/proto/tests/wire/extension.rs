// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::wire::{ChecksumPlace, Features, Greeting, Header, Hello, Qpn};
use zerocopy::IntoBytes;

const HELLO: Hello = Hello::new(Qpn::new(0x48), 65524);

const CHECKSUMS: Features = Features::UNFINISHED_CHECKSUMS;
const DEADLINE: Features = Features::SEND_DEADLINE;
const BOTH: Features = CHECKSUMS.with(DEADLINE, true);

/// Each set of features, and what follows the hello for it. Drivers that know only of checksums
/// send the first two, so these bytes must never change.
const OFFERS: [(Features, &[u8; 6]); 4] = [
    (Features::NONE, &[0; 6]),
    (CHECKSUMS, b"IPRS\x01\x01"),
    (DEADLINE, b"IPRS\x01\x02"),
    (BOTH, b"IPRS\x01\x03"),
];

/// How a driver that knows only of checksums reads the private data.
fn older_driver_sees_checksums(data: &[u8]) -> bool {
    matches!(data.get(8..14), Some([b'I', b'P', b'R', b'S', 1, bits]) if bits & 1 != 0)
}

#[test]
fn the_offer_follows_the_hello_and_is_otherwise_zeros() {
    for (features, tail) in OFFERS {
        let greeting = Greeting::new(HELLO, features);
        assert_eq!(greeting.as_bytes(), [HELLO.as_bytes(), tail].concat());
        assert_eq!(Hello::parse(greeting.as_bytes()), Ok(HELLO));
        assert_eq!(Features::parse(greeting.as_bytes()), features);
    }
}

#[test]
fn an_older_driver_and_this_one_read_the_same_offer_of_checksums() {
    for (features, _) in OFFERS {
        let sees = older_driver_sees_checksums(Greeting::new(HELLO, features).as_bytes());
        assert_eq!(sees, features.has(CHECKSUMS));
    }
    for_seeds(2000, |rng| {
        // The CM pads private data with zeros.
        let mut data = [HELLO.as_bytes(), rng.pick(&OFFERS).1, &[0; 78]].concat();
        data[8 + rng.below(8)] ^= rng.pick(&[0, 1, 2, 0x80, 0xff]);
        data.truncate(rng.pick(&[13, 14, 92]));
        assert_eq!(
            Features::parse(&data).has(CHECKSUMS),
            older_driver_sees_checksums(&data)
        );
    });
}

#[test]
fn only_what_both_sides_offer_is_agreed() {
    let agreed = |ours: Features, bits: u8| {
        ours.common(Features::parse(
            &[HELLO.as_bytes(), b"IPRS\x01", &[bits]].concat(),
        ))
    };
    assert_eq!(agreed(BOTH, 0x01), CHECKSUMS);
    assert_eq!(agreed(BOTH, 0xff), BOTH);
    assert_eq!(agreed(DEADLINE, 0x01), Features::NONE);
    assert_eq!(agreed(DEADLINE.with(CHECKSUMS, false), 0x03), DEADLINE);
}

#[test]
fn only_our_magic_version_and_bit_are_an_offer() {
    let offers = |tail: &[u8]| Features::parse(&[HELLO.as_bytes(), tail].concat()).has(CHECKSUMS);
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
