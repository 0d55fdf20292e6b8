// SPDX-License-Identifier: GPL-2.0

use super::packets::Packet;
use crate::seeded::for_seeds;
use ipoib_proto::wire::{is_announcement, Outline, Traffic, Unclassified};

#[test]
fn the_lookahead_is_enough_to_tell_what_a_packet_is_for() {
    for_seeds(3000, |rng| {
        let packet = Packet::any(rng);
        let start = &packet.bytes[..packet.bytes.len().min(Traffic::LOOKAHEAD)];
        for bytes in [&packet.bytes, start] {
            let class = Traffic::of(packet.ether_type, bytes);
            assert_eq!(class, Ok(packet.traffic), "{packet:x?}");
        }
    });
}

#[test]
fn a_packet_that_is_cut_short_is_never_misjudged() {
    for_seeds(500, |rng| {
        let packet = Packet::any(rng);
        for len in 0..packet.bytes.len() {
            match Traffic::of(packet.ether_type, &packet.bytes[..len]) {
                Ok(class) => assert_eq!(class, packet.traffic, "{len} bytes of {packet:x?}"),
                Err(error) => assert_eq!(error, Unclassified::Truncated),
            }
        }
    });
}

#[test]
fn part_of_an_ip_header_is_no_packet() {
    assert_eq!(
        Traffic::of(0x0800, &[0x45; 19]),
        Err(Unclassified::Truncated)
    );
    assert_eq!(
        Traffic::of(0x86dd, &[0x60; 39]),
        Err(Unclassified::Truncated)
    );
}

#[test]
fn the_ether_types_are_those_that_linux_sends() {
    let carried = (0..=u16::MAX).filter_map(|ether_type| match Traffic::of(ether_type, &[0; 64]) {
        Err(Unclassified::ForeignProtocol) => None,
        class => Some((ether_type, class.unwrap() == Traffic::Data)),
    });
    assert_eq!(
        carried.collect::<Vec<_>>(),
        [
            (0x0800, true),
            (0x0806, false),
            (0x8035, false),
            (0x86dd, true),
            (0x88ca, true)
        ]
    );
}

#[test]
fn the_headers_end_where_the_payload_starts() {
    for_seeds(3000, |rng| {
        let packet = Packet::any(rng);
        let len = Outline::of(packet.ether_type, &packet.bytes).headers_len;
        let expected = packet.payload_at.unwrap_or(packet.bytes.len().min(64));
        assert_eq!(len, expected, "{packet:x?}");
    });
}

/// TCP over IPv4, from the host and the port with these numbers.
fn segment(host: u16, port: u16) -> [u8; 40] {
    let mut packet = [0; 40];
    (packet[0], packet[9], packet[32]) = (0x45, 6, 0x50);
    packet[14..16].copy_from_slice(&host.to_be_bytes());
    packet[20..22].copy_from_slice(&port.to_be_bytes());
    packet
}

#[test]
fn only_addresses_and_ports_change_a_flows_hash_and_fragments_have_none() {
    let hash = |packet: &[u8]| Outline::of(0x0800, packet).flow_hash;
    for at in (1..40).filter(|at| ![6, 7, 9].contains(at)) {
        let mut other = segment(1, 2);
        other[at] ^= 1;
        assert_eq!(
            hash(&other) != hash(&segment(1, 2)),
            (12..24).contains(&at),
            "byte {at}"
        );
    }
    for (flags, offset, has_hash) in [(0x40, 0, true), (0x20, 0, false), (0, 1, false)] {
        let mut packet = segment(1, 2);
        (packet[6], packet[7]) = (flags, offset);
        assert_eq!(hash(&packet).is_some(), has_hash);
    }
}

#[test]
fn neighbouring_flows_spread_over_gros_buckets_and_over_cpus() {
    // Linux gives a client's sockets even ports.
    let by_port: fn(u16) -> _ = |number| segment(1, 40000 + 2 * number);
    for flow in [by_port, |number| segment(number, 988)] {
        for shift in [0, 29] {
            let mut counts = [0; 8];
            for number in 0..512 {
                let hash = Outline::of(0x0800, &flow(number)).flow_hash.unwrap();
                counts[(hash >> shift) as usize % 8] += 1;
            }
            assert!(
                counts.iter().all(|count| (32..96).contains(count)),
                "{counts:?}"
            );
        }
    }
}

#[test]
fn sctp_is_told_by_the_protocol_field_of_each_ip_version() {
    let is_sctp = |ether_type, packet: &[u8]| Outline::of(ether_type, packet).is_sctp;
    for (ether_type, field) in [(0x0800, 9), (0x86dd, 6)] {
        for place in 0..20 {
            let mut packet = [0; 20];
            packet[place] = 132;
            assert_eq!(is_sctp(ether_type, &packet), place == field);
            assert!(!is_sctp(0x0806, &packet) && !is_sctp(ether_type, &packet[..place]));
        }
    }
}

#[test]
fn an_announcement_is_an_arp_for_the_senders_own_address_or_a_neighbour_advertisement() {
    for_seeds(3000, |rng| {
        let mut packet = Packet::any(rng);
        let mut expected = packet.ether_type == 0x86dd && packet.traffic == Traffic::Answer;
        if packet.ether_type == 0x0806 && rng.percent(50) {
            // A fixed part of 8 bytes, then a link address of 20 and an IP address of 4, twice.
            packet.bytes.copy_within(8 + 20..8 + 24, 8 + 24 + 20);
            expected = true;
        }
        let found = is_announcement(packet.ether_type, &packet.bytes);
        assert_eq!(found, expected, "{packet:x?}");
    });
}
