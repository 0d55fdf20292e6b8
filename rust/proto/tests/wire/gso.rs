// SPDX-License-Identifier: GPL-2.0

//! GSO messages: each kind is understood, and none that is unsound.

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::wire::{GsoHeader, GsoLayout, Header, Segmented, Tunnel};
use zerocopy::{FromBytes, IntoBytes};

/// A sound message, up to the end of its headers.
#[derive(Clone, Debug)]
pub struct Message {
    pub bytes: Vec<u8>,
    /// Of the whole packet, without the 12 bytes in front.
    pub len: usize,
    layout: GsoLayout,
}

/// Puts an IP header in front of `rest`, which `payload` more bytes follow.
fn ip(rng: &mut Rng, is_ipv6: bool, protocol: u8, rest: &[u8], payload: usize) -> Vec<u8> {
    let mut header = rng.array::<60>().to_vec();
    if is_ipv6 {
        header.truncate(40);
        (header[0], header[6]) = (0x60, protocol);
        header[4..6].copy_from_slice(&((rest.len() + payload) as u16).to_be_bytes());
    } else {
        let words = rng.pick(&[5, 5, 6, 15]);
        header.truncate(4 * usize::from(words));
        (header[0], header[6], header[7], header[9]) =
            (0x40 | words, header[6] & 0x40, 0, protocol);
        let len = header.len() + rest.len() + payload;
        header[2..4].copy_from_slice(&(len as u16).to_be_bytes());
    }
    [&header, rest].concat()
}

fn udp(len: usize, has_checksum: bool) -> Vec<u8> {
    [1, 2, 8 + len as u16, has_checksum.into()]
        .map(u16::to_be_bytes)
        .concat()
}

impl Message {
    pub fn any(rng: &mut Rng) -> Self {
        let size = rng.within(8..=2000) as usize;
        let payload = rng.within(size as u64 + 1..=(128 * size as u64).min(65000)) as usize;
        let (protocol, number, transport) = if rng.percent(60) {
            let (words, mut header) = (rng.within(5..=15) as u8, rng.array::<60>().to_vec());
            header.truncate(4 * usize::from(words));
            header[12] = words << 4;
            let has_cwr = header[13] >= 0x80;
            (Segmented::Tcp { has_cwr }, 6, header)
        } else {
            (Segmented::Udp, 17, udp(payload, true))
        };
        let is_ipv6 = rng.percent(50);
        let mut packet = ip(rng, is_ipv6, number, &transport, payload);
        let tunnel = rng.percent(60).then(|| {
            let (is_gre, has_checksum, has_option) =
                (rng.percent(50), rng.percent(50), rng.percent(50));
            let (inner, link) = (packet.len(), rng.pick(&[0, 14, 18]));
            let header = if is_gre {
                let mut header =
                    vec![0; 4 + 4 * (usize::from(has_checksum) + usize::from(has_option))];
                header[0] = 0x80 * u8::from(has_checksum) + 0x20 * u8::from(has_option);
                header
            } else {
                let own = vec![0; if has_option { 24 } else { 8 }];
                [udp(own.len() + link + inner + payload, has_checksum), own].concat()
            };
            let rest = [&header[..], &vec![0; link], &packet].concat();
            let is_ipv6 = rng.percent(50);
            packet = ip(rng, is_ipv6, if is_gre { 47 } else { 17 }, &rest, payload);
            Tunnel {
                is_gre,
                has_checksum,
                transport: (packet.len() - rest.len()) as u16,
                inner_mac: (packet.len() - inner - link) as u16,
                inner_network: (packet.len() - inner) as u16,
            }
        });
        let ether_type = if packet[0] >> 4 == 6 { 0x86dd } else { 0x0800 };
        let inner = tunnel.map(|tunnel| [tunnel.inner_mac, tunnel.inner_network]);
        let header = GsoHeader::new(ether_type, size as u16, inner).unwrap();
        Self {
            bytes: [header.as_bytes(), &packet].concat(),
            len: packet.len() + payload,
            layout: GsoLayout {
                segment_size: size as u16,
                segments: payload.div_ceil(size) as u16,
                protocol,
                is_ipv6,
                transport: (packet.len() - transport.len()) as u16,
                headers_len: packet.len() as u16,
                tunnel,
            },
        }
    }

    fn parse(&self) -> Option<GsoLayout> {
        let (header, head) = GsoHeader::read_from_prefix(&self.bytes).unwrap();
        header.layout(head, self.len)
    }

    /// Whether it is refused with these bytes at this offset in the message.
    fn is_refused_with(&self, at: usize, bytes: &[u8]) -> bool {
        let mut other = self.clone();
        other.bytes[at..][..bytes.len()].copy_from_slice(bytes);
        other.parse().is_none()
    }

    /// Whether it is refused with these bits of one of the packet's bytes inverted.
    fn is_refused_inverted(&self, at: u16, bits: u8) -> bool {
        let at = 12 + usize::from(at);
        self.is_refused_with(at, &[self.bytes[at] ^ bits])
    }
}

#[test]
fn the_header_is_as_the_manual_says() {
    let header = GsoHeader::new(0x86dd, 1398, Some([56, 70])).unwrap();
    assert_eq!(
        header.as_bytes(),
        [0x86, 0xdd, 0, 6, 0x05, 0x76, 56, 70, 0, 0, 0, 0]
    );
    assert_eq!(GsoHeader::new(0x0800, 1398, Some([242, 256])), None);
}

#[test]
fn no_wrong_bit_makes_the_mark_that_of_a_plain_packet() {
    for bit in 0..16 {
        let bytes = (0x0800_0006u32 ^ (1 << bit)).to_be_bytes();
        assert!(Header::read_from_bytes(&bytes).unwrap().has_other_mark());
    }
    let plain = Header::new(0x0800);
    assert!(!plain.has_other_mark() && !plain.with_unfinished_checksum(true).has_other_mark());
}

#[test]
fn each_kind_of_packet_is_understood() {
    for_seeds(5000, |rng| {
        let message = Message::any(rng);
        assert_eq!(message.parse(), Some(message.layout), "{message:x?}");
    });
}

#[test]
fn a_segment_size_that_cuts_nothing_or_too_finely_is_refused() {
    for_seeds(2000, |rng| {
        let message = Message::any(rng);
        let payload = message.len as u16 - message.layout.headers_len;
        let least = match message.layout.protocol {
            Segmented::Tcp { .. } => 8,
            Segmented::Udp => payload.div_ceil(128),
        };
        for size in [0, least - 1, least, payload - 1, payload, 0xffff] {
            let is_refused = message.is_refused_with(4, &size.to_be_bytes());
            assert_eq!(
                is_refused,
                !(least..payload).contains(&size),
                "{size} in {message:x?}"
            );
        }
    });
}

#[test]
fn another_ether_type_mark_or_reserved_byte_is_refused() {
    for_seeds(500, |rng| {
        let message = Message::any(rng);
        let other_version = if message.bytes[0] == 8 {
            [0x86, 0xdd]
        } else {
            [8, 0]
        };
        for (at, bytes) in [
            (0, other_version),
            (0, [8, 6]),
            (2, [0, 7]),
            (2, [1, 6]),
            (8, [0, 1]),
        ] {
            assert!(message.is_refused_with(at, &bytes), "{at} in {message:x?}");
        }
    });
}

#[test]
fn a_fragment_or_a_wrong_length_in_any_header_is_refused() {
    for_seeds(2000, |rng| {
        let message = Message::any(rng);
        let GsoLayout {
            tunnel, transport, ..
        } = message.layout;
        let mut faults = Vec::new();
        for ip in [0, tunnel.map_or(0, |tunnel| tunnel.inner_network)] {
            match message.bytes[12 + usize::from(ip)] >> 4 {
                4 => faults.extend([(ip + 3, 1), (ip + 6, 0x20), (ip + 7, 1), (ip + 9, 0x80)]),
                _ => faults.extend([(ip + 5, 1), (ip + 6, 0x80)]),
            }
        }
        match message.layout.protocol {
            Segmented::Udp => faults.extend([(transport + 5, 1), (transport + 7, 1)]),
            _ => faults.push((
                transport + 12,
                message.bytes[24 + usize::from(transport)] ^ 0x40,
            )),
        }
        faults.extend(tunnel.map(|tunnel| match tunnel.is_gre {
            true => (tunnel.transport, 0x10),
            false => (tunnel.transport + 5, 1),
        }));
        for (at, bits) in faults {
            assert!(
                message.is_refused_inverted(at, bits),
                "{at} in {message:x?}"
            );
        }
    });
}

#[test]
fn inner_headers_out_of_order_are_refused() {
    for_seeds(2000, |rng| {
        let message = Message::any(rng);
        let Some(tunnel) = message.layout.tunnel else {
            return assert!(message.is_refused_with(6, &[0, 1]));
        };
        for mac in [0, tunnel.transport + 3, tunnel.inner_network + 1] {
            assert!(
                message.is_refused_with(6, &[mac as u8]),
                "{mac} in {message:x?}"
            );
        }
    });
}
