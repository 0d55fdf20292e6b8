// SPDX-License-Identifier: GPL-2.0

//! What must hold of each parser for any bytes. The fuzz targets and `cargo test` both run these.

use ipoib_proto::{
    lane::lane,
    mtu::Mode,
    wire::{
        is_announcement, Delivery, Gid, Grh, GsoHeader, HardHeader, Header, Hello, HelloError,
        Outline, Pkey, Segmented, Traffic, Unclassified,
    },
};
use zerocopy::{FromBytes, IntoBytes};

/// Checks the address code. `input` is a hard header as a packet socket writes it, a P_Key, a count
/// of lanes, and a GRH.
pub fn address(input: &[u8]) {
    let Ok((HardHeader { destination, .. }, rest)) = HardHeader::read_from_prefix(input) else {
        return assert!(input.len() < 24);
    };
    let Ok(([pkey, lanes], rest)) = <[u16; 2]>::read_from_prefix(rest) else {
        return;
    };
    let broadcast = Gid::BROADCAST.with_pkey(Pkey::new(pkey));
    let known = destination.canonical(&broadcast);
    assert_eq!(known.canonical(&broadcast), known);
    assert_eq!(known.is_multicast(), input[4] == 0xff);
    assert_eq!(known.is_deliverable(), destination.is_deliverable());
    assert_eq!(known.as_bytes()[10..], input[10..20]);
    assert!(!known.accepts_rc() && lane(&known, 0, lanes) < lanes.max(1));

    let Ok((grh, _)) = Grh::read_from_prefix(rest) else {
        return;
    };
    let delivery = grh.delivery(known.qpn.get(), &known, &broadcast);
    let to_group = rest[24] == 0xff;
    assert_eq!(delivery != Delivery::Unicast, to_group);
    assert_eq!(
        delivery == Delivery::Echo,
        to_group && rest[8..24] == known.gid.0
    );
}

/// Checks the parser of a REQ's or a REP's private data.
pub fn hello(input: &[u8]) {
    let parsed = Hello::parse(input);
    let Some(bytes) = input.first_chunk() else {
        return assert_eq!(parsed, Err(HelloError::Truncated));
    };
    let number = u64::from_be_bytes(*bytes);
    let (qpn, size) = ((number >> 32) as u32 & 0xff_ffff, number as u32);
    assert_eq!(
        parsed.is_ok(),
        ![0, 1, 0xff_ffff].contains(&qpn) && size >= 68 + 4
    );
    if let Ok(hello) = parsed {
        assert_eq!(
            (hello.qpn().get(), hello.mtu()),
            (qpn, (size - 4).min(65520))
        );
        assert_eq!(Hello::parse(hello.as_bytes()), parsed);
    }
}

/// Checks the parser of what is written to the `mode` file.
pub fn mode(input: &[u8]) {
    let text = String::from_utf8_lossy(input).to_ascii_lowercase();
    let expected = match text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        ["datagram"] => Some(Mode::Datagram),
        ["connected"] => Some(Mode::Connected),
        _ => None,
    };
    assert_eq!(Mode::parse(input), expected);
}

/// Checks the classifiers on a packet as it is on the wire.
pub fn packet(input: &[u8]) {
    /// IPv4 and TCP, both with all the options that fit.
    const LONGEST_HEADERS: usize = 120;
    let Ok((header, packet)) = Header::read_from_prefix(input) else {
        return assert!(input.len() < 4);
    };
    let ether_type = header.ether_type();
    let class = Traffic::of(ether_type, packet);
    for len in 0..=packet.len().min(LONGEST_HEADERS) {
        let early = Traffic::of(ether_type, &packet[..len]);
        if early == Err(Unclassified::Truncated) {
            assert!(len < Traffic::LOOKAHEAD);
        } else {
            assert_eq!(early, class);
        }
        assert!(Outline::of(ether_type, &packet[..len]).headers_len <= len);
    }
    assert!(Outline::of(ether_type, packet).headers_len <= LONGEST_HEADERS);
    if is_announcement(ether_type, packet) {
        assert!(matches!(class, Ok(Traffic::Discovery | Traffic::Answer)));
    }
}

/// Checks the parser of GSO messages. `input` is the length of a packet, and the message's start.
pub fn gso(input: &[u8]) {
    let Some((len, message)) = input.split_first_chunk() else {
        return;
    };
    let len = usize::from(u16::from_be_bytes(*len));
    let Ok((header, head)) = GsoHeader::read_from_prefix(message) else {
        return assert!(message.len() < 12);
    };
    let Some(layout) = header.layout(head, len) else {
        return;
    };
    let [size, segments, transport, headers_len] = [
        layout.segment_size,
        layout.segments,
        layout.transport,
        layout.headers_len,
    ]
    .map(usize::from);
    assert!(segments >= 2 && (len - headers_len).div_ceil(size) == segments);
    match layout.protocol {
        Segmented::Tcp { .. } => assert!(size >= 8 && transport + 20 <= headers_len),
        Segmented::Udp => assert!(segments <= 128 && transport + 8 == headers_len),
    }
    let network = layout.tunnel.map_or(0, |tunnel| {
        assert!(20 <= tunnel.transport && tunnel.transport + 4 <= tunnel.inner_mac);
        assert!(tunnel.inner_mac <= tunnel.inner_network);
        tunnel.inner_network.into()
    });
    assert!(network + 20 <= transport);
    assert_eq!(head[network] >> 4, if layout.is_ipv6 { 6 } else { 4 });
    // Only the headers decide, and all of them are needed.
    assert_eq!(header.layout(&head[..headers_len], len), Some(layout));
    assert_eq!(header.layout(&head[..headers_len - 1], len), None);
    assert_eq!(header.layout(head, len + 1), None);
}
