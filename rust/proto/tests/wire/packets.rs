// SPDX-License-Identifier: GPL-2.0

//! Well-formed packets, which are built to be of a known kind.

use crate::seeded::Rng;
use ipoib_proto::wire::Traffic::{self, Answer, Data, Discovery};

#[derive(Debug)]
pub struct Packet {
    pub ether_type: u16,
    pub bytes: Vec<u8>,
    pub traffic: Traffic,
    /// Where the payload starts, if this is TCP or UDP.
    pub payload_at: Option<usize>,
}

/// What follows an IP header.
struct Transport {
    protocol: u8,
    header: Vec<u8>,
    traffic: Traffic,
}

impl Packet {
    pub fn any(rng: &mut Rng) -> Self {
        let kinds = [ipv4, ipv4, ipv6, ipv6, later_fragment, arp];
        rng.pick(&kinds)(rng)
    }
}

fn arp(rng: &mut Rng) -> Packet {
    let (ether_type, operation, traffic) = rng.pick(&[
        (0x0806, 1, Discovery),
        (0x0806, 2, Answer),
        (0x8035, 3, Discovery),
        (0x8035, 4, Discovery),
    ]);
    let fixed = [0, 32, 0x08, 0x00, 20, 4, 0, operation];
    Packet {
        ether_type,
        bytes: [&fixed[..], &rng.array::<48>()].concat(),
        traffic,
        payload_at: None,
    }
}

fn ipv4(rng: &mut Rng) -> Packet {
    let transport = match rng.below(4) {
        0 => tcp(rng),
        1 => other(rng, &[1, 2, 47, 50, 58, 132]),
        _ => udp(rng, [67, 68]),
    };
    let words = rng.pick(&[5, 5, 6, 9, 15]);
    let mut header = rng.array::<60>()[..4 * usize::from(words)].to_vec();
    header[0] = 0x40 + words;
    // Any flags, and a fragment offset of 0.
    header[6] &= 0xe0;
    header[7] = 0;
    header[9] = transport.protocol;
    assemble(rng, 0x0800, &header, transport)
}

/// Its first bytes are payload, however much they look like a header.
fn later_fragment(rng: &mut Rng) -> Packet {
    let mut packet = ipv4(rng);
    let [high, low] = (1u16 << rng.below(13)).to_be_bytes();
    packet.bytes[6] |= high;
    packet.bytes[7] |= low;
    Packet {
        traffic: Data,
        payload_at: None,
        ..packet
    }
}

fn ipv6(rng: &mut Rng) -> Packet {
    let transport = match rng.below(4) {
        0 => tcp(rng),
        1 => other(rng, &[1, 47, 50, 132]),
        2 => udp(rng, [546, 547]),
        _ => icmpv6(rng),
    };
    let mut header: [u8; 40] = rng.array();
    header[0] = 0x60;
    header[6] = transport.protocol;
    assemble(rng, 0x86dd, &header, transport)
}

fn assemble(rng: &mut Rng, ether_type: u16, ip: &[u8], transport: Transport) -> Packet {
    let is_tcp_or_udp = [6, 17].contains(&transport.protocol);
    Packet {
        ether_type,
        bytes: [ip, &transport.header, &rng.bytes(150)].concat(),
        traffic: transport.traffic,
        payload_at: is_tcp_or_udp.then_some(ip.len() + transport.header.len()),
    }
}

/// A header that starts with two ports, each DHCP's or nearly so, and the destination port.
fn ports(rng: &mut Rng, len: usize) -> (Vec<u8>, u16) {
    const PORTS: [u16; 10] = [66, 67, 68, 69, 545, 546, 547, 548, 67 << 8, 5001];
    let (source, destination) = (rng.pick(&PORTS), rng.pick(&PORTS));
    let mut header = [source, destination].map(u16::to_be_bytes).concat();
    header.resize_with(len, || rng.u32() as u8);
    (header, destination)
}

fn tcp(rng: &mut Rng) -> Transport {
    let words = rng.within(5..=15) as u8;
    let (mut header, _) = ports(rng, 4 * usize::from(words));
    header[12] = words * 16 + header[12] % 16;
    Transport {
        protocol: 6,
        header,
        traffic: Data,
    }
}

fn udp(rng: &mut Rng, dhcp: [u16; 2]) -> Transport {
    let (header, port) = ports(rng, 8);
    Transport {
        protocol: 17,
        header,
        traffic: if dhcp.contains(&port) {
            Discovery
        } else {
            Data
        },
    }
}

fn icmpv6(rng: &mut Rng) -> Transport {
    let (kind, traffic) = rng.pick(&[
        (2, Data),
        (128, Data),
        (132, Data),
        (133, Discovery),
        (134, Discovery),
        (135, Discovery),
        (136, Answer),
        (137, Discovery),
        (138, Data),
    ]);
    Transport {
        protocol: 58,
        header: [&[kind][..], &rng.array::<7>()].concat(),
        traffic,
    }
}

/// A protocol that is data, although it starts as a neighbour advertisement and as DHCP do.
fn other(rng: &mut Rng, protocols: &[u8]) -> Transport {
    Transport {
        protocol: rng.pick(protocols),
        header: vec![136, 0, 0, 67],
        traffic: Data,
    }
}
