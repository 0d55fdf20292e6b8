// SPDX-License-Identifier: GPL-2.0

use super::gid;
use crate::seeded::for_seeds;
use ipoib_proto::wire::{Gid, LinkAddress, Pkey, Qpn};
use zerocopy::{transmute, IntoBytes};

/// Reads an address as `ip link` prints it.
fn address(text: &str) -> LinkAddress {
    let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16));
    let bytes: Vec<u8> = bytes.map(Result::unwrap).collect();
    transmute!(<[u8; LinkAddress::LEN]>::try_from(bytes).unwrap())
}

#[test]
fn an_address_is_flags_then_qpn_then_gid() {
    let (qpn, port) = (Qpn::new(0x12_3456), gid("fe80::2:c903:a:bcde"));
    assert_eq!(
        LinkAddress::new(qpn, port, true),
        address("80:12:34:56:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:de")
    );
    assert_eq!(
        LinkAddress::new(qpn, port, false),
        address("00:12:34:56:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:de")
    );
}

#[test]
fn only_the_top_flag_advertises_rc() {
    for flags in 0..=u8::MAX {
        let peer: LinkAddress = transmute!([flags; 20]);
        assert_eq!(peer.accepts_rc(), flags >= 128, "{flags:#x}");
    }
}

#[test]
fn the_broadcast_address_names_the_partition() {
    assert_eq!(
        LinkAddress::group(Gid::BROADCAST),
        address("00:ff:ff:ff:ff:12:40:1b:ff:ff:00:00:00:00:00:00:ff:ff:ff:ff")
    );
    assert_eq!(
        Gid::BROADCAST.with_pkey(Pkey::new(0x0123)),
        gid("ff12:401b:8123::ffff:ffff")
    );
}

#[test]
fn both_memberships_of_a_partition_have_one_key() {
    for partition in 0..0x8000 {
        let key = Pkey::new(partition);
        assert_eq!(key, Pkey::new(partition + 0x8000));
        assert_eq!(key.get(), partition + 0x8000);
        assert_eq!(key.is_valid(), partition != 0);
    }
}

#[test]
fn a_qpn_keeps_24_bits() {
    for_seeds(200, |rng| {
        let number = rng.u32();
        assert_eq!(Qpn::new(number).get(), number % (1 << 24));
    });
}

#[test]
fn nothing_is_sent_to_a_ports_reserved_queue_pairs() {
    let deliverable = |to| {
        [0, 1, 2, 0xff_fffe, 0xff_ffff]
            .map(|qpn| LinkAddress::new(Qpn::new(qpn), gid(to), false).is_deliverable())
    };
    assert_eq!(deliverable("fe80::1"), [false, false, true, true, false]);
    assert_eq!(deliverable("ff12:401b:ffff::1"), [true; 5]);
}

#[test]
fn a_group_is_known_by_its_mgid_in_our_partition() {
    for (written, broadcast, known) in [
        ("ff12:401b::1", "ff12:401b:ffff::", "ff12:401b:ffff::1"),
        (
            "ff12:401b::f01:203",
            "ff15:401b:ffff::",
            "ff15:401b:ffff::f01:203",
        ),
        (
            "ff12:601b::1:ff00:1234",
            "ff12:401b:ffff::",
            "ff12:601b:ffff::1:ff00:1234",
        ),
        ("ff15:401b:ffff::1", "ff12:401b:8102::", "ff12:401b:8102::1"),
    ] {
        let group = LinkAddress::new(Qpn::new(7), gid(written), true).canonical(&gid(broadcast));
        assert_eq!(group.as_bytes()[..4], [0, 0xff, 0xff, 0xff]);
        assert_eq!(group.gid, gid(known));
    }
}

#[test]
fn a_peer_is_known_by_all_but_its_flags() {
    for_seeds(50, |rng| {
        let broadcast = Gid::BROADCAST.with_pkey(Pkey::new(rng.u32() as u16));
        let mut bytes: [u8; 20] = rng.array();
        bytes[4] = 0xfe;
        let known = |bytes: [u8; 20]| LinkAddress::canonical(transmute!(bytes), &broadcast);
        for bit in 0..160 {
            let mut other = bytes;
            other[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(known(other) == known(bytes), bit < 8, "bit {bit}");
        }
    });
}

#[test]
fn the_hashed_words_cover_the_qpn_and_the_guid() {
    for_seeds(50, |rng| {
        let bytes: [u8; 20] = rng.array();
        let words = |bytes: [u8; 20]| LinkAddress::distinguishing_words(&transmute!(bytes));
        for at in 0..20 {
            let mut other = bytes;
            other[at] ^= 1 << rng.below(8);
            let counts = matches!(at, 1..=3 | 12..);
            assert_eq!(words(other) != words(bytes), counts, "byte {at}");
        }
    });
}

/// A cluster's adapters have consecutive GUIDs, and often all the same QP number.
#[test]
fn a_gid_keeps_its_prefix_with_another_guid() {
    let gid = Gid(core::array::from_fn(|index| index as u8));
    assert_eq!(gid.guid(), [8, 9, 10, 11, 12, 13, 14, 15]);
    let alias = gid.with_guid([0xaa; 8]);
    assert_eq!((&alias.0[..8], alias.guid()), (&gid.0[..8], [0xaa; 8]));
}
