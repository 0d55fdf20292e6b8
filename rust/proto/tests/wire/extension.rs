// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::wire::{ChecksumPlace, Greeting, Header, Hello, Qpn};
use zerocopy::{transmute, IntoBytes};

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
fn a_checksums_place_is_in_the_reserved_bytes() {
    let place = ChecksumPlace::new(0x0800, 20, 16);
    let header = Header::new(0x0800).with_checksum_place(place);
    assert_eq!(header.as_bytes(), [0x08, 0x00, 20, 16]);
    assert_eq!(header.checksum_place().map(ChecksumPlace::end), Some(38));
    assert_eq!(header.with_checksum_place(None), Header::new(0x0800));
}

#[test]
fn an_impossible_place_is_none() {
    for bytes in [
        [0x08u8, 0x00, 0, 16],
        [0x08, 0x00, 18, 6],
        [0x86, 0xdd, 38, 6],
        [0x08, 0x00, 21, 6],
        [0x08, 0x00, 20, 7],
        [0x08, 0x06, 40, 6],
    ] {
        let header: Header = transmute!(bytes);
        assert_eq!(header.checksum_place(), None, "{bytes:?}");
    }
    assert_eq!(ChecksumPlace::new(0x0800, 256, 6), None);
}
