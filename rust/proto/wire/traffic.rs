// SPDX-License-Identifier: GPL-2.0

//! Looks into a packet just far enough to choose its transport (RFC 4755 section 7), to recognise
//! an announcement, and to find its headers and its checksum.

use crate::lane::{flow_of_addresses, mix};
use core::ops::Range;

/// IPv4's EtherType.
pub const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const RARP: u16 = 0x8035;
/// IPv6's EtherType.
pub const IPV6: u16 = 0x86dd;
const TIPC: u16 = 0x88ca;

pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
const ICMPV6: u8 = 58;

const ARP_REPLY: u16 = 2;
const ROUTER_SOLICITATION: u8 = 133;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const DHCP_PORTS: [u16; 2] = [67, 68];
const DHCPV6_PORTS: [u16; 2] = [546, 547];

const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

pub(super) const IPV6_HEADER_LEN: usize = 40;
pub(super) const UDP_HEADER_LEN: usize = 8;

/// The class of an outgoing packet, which decides whether it may use a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Anything that may use a connection.
    Data,
    /// ARP, neighbour discovery or DHCP, which must work before any connection does.
    Discovery,
    /// Discovery that tells a peer our address, so data is likely to follow.
    Answer,
}

/// Why a packet has no [`Traffic`] class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unclassified {
    /// The bytes end before the fields that decide.
    Truncated,
    /// IPoIB does not carry this EtherType.
    ForeignProtocol,
}

impl Traffic {
    /// The most bytes that [`Traffic::of`] looks at: IPv4 with all options, and the UDP ports.
    pub const LOOKAHEAD: usize = 64;

    /// Classifies the packet that starts with `packet`, at its network header.
    #[inline]
    pub fn of(ether_type: u16, packet: &[u8]) -> Result<Self, Unclassified> {
        let class = match ether_type {
            IPV4 => Self::of_ipv4(packet),
            IPV6 => Self::of_ipv6(packet),
            ARP => be16(packet, 6).map(|operation| match operation {
                ARP_REPLY => Self::Answer,
                _ => Self::Discovery,
            }),
            RARP => Some(Self::Discovery),
            TIPC => Some(Self::Data),
            _ => return Err(Unclassified::ForeignProtocol),
        };
        class.ok_or(Unclassified::Truncated)
    }

    #[inline]
    fn of_ipv4(packet: &[u8]) -> Option<Self> {
        match ipv4_transport(packet)? {
            (Some(UDP), start) => Self::of_udp(packet.get(start..)?, DHCP_PORTS),
            _ => Some(Self::Data),
        }
    }

    #[inline]
    fn of_ipv6(packet: &[u8]) -> Option<Self> {
        let payload = packet.get(IPV6_HEADER_LEN..)?;
        match *packet.get(6)? {
            UDP => Self::of_udp(payload, DHCPV6_PORTS),
            ICMPV6 => Some(match *payload.first()? {
                NEIGHBOUR_ADVERTISEMENT => Self::Answer,
                ROUTER_SOLICITATION..=REDIRECT => Self::Discovery,
                _ => Self::Data,
            }),
            _ => Some(Self::Data),
        }
    }

    #[inline]
    fn of_udp(udp: &[u8], dhcp_ports: [u16; 2]) -> Option<Self> {
        let is_dhcp = dhcp_ports.contains(&be16(udp, 2)?);
        Some(if is_dhcp { Self::Discovery } else { Self::Data })
    }
}

/// Whether a packet that came by multicast is a gratuitous ARP or a neighbour advertisement, which
/// a host sends when it has restarted or moved.
pub fn is_announcement(ether_type: u16, packet: &[u8]) -> bool {
    const SENDER_IP: Range<usize> = 28..32;
    const TARGET_IP: Range<usize> = 52..56;
    match ether_type {
        ARP => packet
            .get(TARGET_IP)
            .is_some_and(|ip| packet.get(SENDER_IP) == Some(ip)),
        IPV6 => Traffic::of_ipv6(packet) == Some(Traffic::Answer),
        _ => false,
    }
}

/// What a receiver needs to know of a packet to build its skb, as far as is cheap to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outline {
    /// How many of the first bytes are network and transport headers. Never more than there are.
    ///
    /// A receiver copies these and leaves the payload in its pages, which is how GRO merges best.
    pub headers_len: usize,
    /// Whether an SCTP header directly follows the IP header.
    pub is_sctp: bool,
    /// A hash of the addresses and ports of a TCP or UDP packet that is no fragment. GRO uses its
    /// low bits, and RPS its high ones.
    pub flow_hash: Option<u32>,
}

impl Outline {
    /// Reads the packet that starts with `packet`, at its network header.
    #[inline(always)]
    pub fn of(ether_type: u16, packet: &[u8]) -> Self {
        const GUESS: usize = 64;
        const SCTP: u8 = 132;
        let word = |ip: &[u8; 20], at| {
            let bytes = ip.get(at..).and_then(<[u8]>::first_chunk);
            bytes.map_or(0, |bytes| u32::from_le_bytes(*bytes))
        };
        let unknown = |is_sctp| Self {
            headers_len: GUESS.min(packet.len()),
            is_sctp,
            flow_hash: None,
        };
        let (protocol, start, fragment, addresses) = match (ether_type, packet.first_chunk::<20>())
        {
            (IPV4, Some(ip @ [first, _, _, _, _, _, high, low, _, protocol, ..])) => (
                *protocol,
                words(first & 0xf),
                u16::from_be_bytes([*high, *low]) & (MORE_FRAGMENTS | FRAGMENT_OFFSET),
                mix([word(ip, 12) ^ word(ip, 16).rotate_left(16)]),
            ),
            (IPV6, Some(ip)) => (ip[6], IPV6_HEADER_LEN, 0, flow_of_addresses(IPV6, packet)),
            _ => return unknown(false),
        };
        let transport = packet.get(start..).unwrap_or_default();
        let (ports, len) = match (protocol, transport) {
            _ if fragment & FRAGMENT_OFFSET != 0 => return unknown(protocol == SCTP),
            (TCP, &[a, b, c, d, _, _, _, _, _, _, _, _, offset, ..]) => {
                ([a, b, c, d], words(offset >> 4))
            }
            (UDP, &[a, b, c, d, ..]) => ([a, b, c, d], UDP_HEADER_LEN),
            _ => return unknown(protocol == SCTP),
        };
        // A product's low bits depend on few of the bits that went in.
        let fold = |mixed: u32| mixed ^ (mixed >> 16);
        let hash = fold(mix([fold(addresses ^ u32::from_le_bytes(ports))]));
        Self {
            headers_len: start.wrapping_add(len).min(packet.len()),
            is_sctp: false,
            flow_hash: (fragment == 0).then_some(hash),
        }
    }
}

/// Where the checksum of a TCP or UDP header is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChecksumPlace {
    /// Where the sum starts, from the start of the IP header.
    pub start: u8,
    /// Where the result goes, from `start`.
    pub offset: u8,
}

impl ChecksumPlace {
    /// Locates the checksum, if the packet is not a fragment and has a TCP or UDP header right
    /// after its IP header.
    ///
    /// Other layouts give `None`, because adapters compute no other checksum, and a peer could do
    /// harm by having us finish any other.
    #[inline]
    pub fn of(ether_type: u16, packet: &[u8]) -> Option<Self> {
        let (protocol, start) = match ether_type {
            IPV4 if be16(packet, 6)? & MORE_FRAGMENTS == 0 => ipv4_transport(packet)?,
            IPV6 => (packet.get(6).copied(), IPV6_HEADER_LEN),
            _ => return None,
        };
        let offset = match protocol? {
            TCP => 16,
            UDP => 6,
            _ => return None,
        };
        let start = start.try_into().ok().filter(|&start| start >= 20)?;
        Some(Self { start, offset }).filter(|place| place.end() <= packet.len())
    }

    /// The bytes of the packet up to the end of the checksum.
    #[inline]
    pub fn end(self) -> usize {
        usize::from(self.start)
            .wrapping_add(self.offset.into())
            .wrapping_add(2)
    }
}

/// The protocol whose header follows the IPv4 header, or `None` in a later fragment, and the length
/// of the IPv4 header.
#[inline]
fn ipv4_transport(packet: &[u8]) -> Option<(Option<u8>, usize)> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let is_first_fragment = be16(header, 6)? & FRAGMENT_OFFSET == 0;
    Some((
        is_first_fragment.then_some(header[9]),
        words(header[0] & 0xf),
    ))
}

/// The bytes in `count` 32-bit words.
#[inline]
pub(super) fn words(count: u8) -> usize {
    usize::from(count) << 2
}

#[inline]
pub(super) fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
