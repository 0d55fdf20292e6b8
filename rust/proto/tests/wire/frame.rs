// SPDX-License-Identifier: GPL-2.0

use super::gid;
use ipoib_proto::wire::{Delivery, Grh, HardHeader, Header, LinkAddress, Qpn};
use zerocopy::{transmute, FromBytes, IntoBytes};

#[test]
fn the_header_is_the_ether_type_and_two_zeros() {
    let sent: [u8; Header::LEN] = transmute!(Header::new(0x86dd));
    assert_eq!(sent, [0x86, 0xdd, 0, 0]);
}

#[test]
fn a_received_headers_reserved_bytes_are_ignored() {
    let header: Header = transmute!([0x08u8, 0x06, 0xab, 0xcd]);
    assert_eq!(header.ether_type(), 0x0806);
}

#[test]
fn the_stack_sees_twenty_zeros_before_the_header() {
    let seen: [u8; HardHeader::LEN] = transmute!(HardHeader::received(Header::new(0x0806)));
    assert_eq!(seen[..20], [0; 20]);
    assert_eq!(seen[20..], [0x08, 0x06, 0, 0]);
}

#[test]
fn only_our_own_multicast_is_an_echo() {
    const US: &str = "fe80::1";
    const PEER: &str = "fe80::2";
    const BROADCAST: &str = "ff12:401b:ffff::ffff:ffff";
    const GROUP: &str = "ff12:401b:ffff::1";
    let own = LinkAddress::new(Qpn::new(0x48), gid(US), true);
    for (qpn, from, to, expected) in [
        (0x48, PEER, US, Delivery::Unicast),
        (0x48, US, US, Delivery::Unicast),
        (0x48, PEER, BROADCAST, Delivery::Broadcast),
        (0x48, PEER, GROUP, Delivery::Multicast),
        (0x49, US, BROADCAST, Delivery::Broadcast),
        (0x49, US, GROUP, Delivery::Multicast),
        (0x48, US, BROADCAST, Delivery::Echo),
        (0x48, US, GROUP, Delivery::Echo),
    ] {
        let bytes = [&[0xff; 8], gid(from).as_bytes(), gid(to).as_bytes()].concat();
        assert_eq!(bytes.len(), Grh::LEN);
        let grh = Grh::read_from_bytes(&bytes).unwrap();
        let delivery = grh.delivery(qpn, &own, &gid(BROADCAST));
        assert_eq!(delivery, expected, "{qpn:#x} at {from} to {to}");
    }
}
