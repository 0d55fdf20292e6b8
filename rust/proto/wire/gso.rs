// SPDX-License-Identifier: GPL-2.0

//! A GSO packet that crosses a connection as one message. `Documentation/extensions.md` has the
//! format.
//!
//! The message says only what the packet's own headers cannot. The receiver reads all else from
//! those headers, and the sender runs the same parser to learn whether the receiver would agree.

use super::{
    traffic::{be16, words, IPV6_HEADER_LEN, TCP, UDP, UDP_HEADER_LEN},
    Header, IPV4, IPV6,
};
use zerocopy::byteorder::network_endian::U16;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const GRE: u8 = 47;

/// The least segment size that Linux's TCP uses. It bounds the work that one message can cause.
const LEAST_TCP_SEGMENT: u16 = 8;
/// Linux's `UDP_MAX_SEGMENTS`.
const MOST_UDP_SEGMENTS: u16 = 128;

/// What stands in front of a GSO packet, in place of the plain [`Header`].
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct GsoHeader {
    header: Header,
    segment_size: U16,
    inner_mac: u8,
    inner_network: u8,
    reserved: [u8; 2],
    /// The Internet checksum of the whole message, or zeros for none.
    pub checksum: [u8; 2],
}

/// The headers of a sound GSO packet. Offsets count from its first IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GsoLayout {
    /// The payload of each segment but the last.
    pub segment_size: u16,
    /// How many segments there are. At least two.
    pub segments: u16,
    /// The protocol whose payload is cut.
    pub protocol: Segmented,
    /// Whether the IP header in front of that protocol's is IPv6's.
    pub is_ipv6: bool,
    /// Where that protocol's header starts.
    pub transport: u16,
    /// Where the payload starts. Each segment repeats all before it.
    pub headers_len: u16,
    /// The tunnel around them.
    pub tunnel: Option<Tunnel>,
}

/// A protocol that GSO can cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segmented {
    /// TCP.
    Tcp {
        /// The header has ECN's CWR flag, which only the first segment may keep.
        has_cwr: bool,
    },
    /// UDP, where each segment is a datagram.
    Udp,
}

/// The outer headers of a tunnelled GSO packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    /// GRE, and not a UDP tunnel such as VXLAN or Geneve.
    pub is_gre: bool,
    /// The UDP or GRE header has a checksum, which each segment needs too.
    pub has_checksum: bool,
    /// Where that header starts.
    pub transport: u16,
    /// Where the tunnel's own headers end.
    pub inner_mac: u16,
    /// Where the inner IP header starts.
    pub inner_network: u16,
}

impl GsoHeader {
    /// The size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// A header without a checksum. `inner` has a tunnel's `inner_mac` and `inner_network`.
    pub fn new(ether_type: u16, segment_size: u16, inner: Option<[u16; 2]>) -> Option<Self> {
        let [inner_mac, inner_network] = inner.unwrap_or_default().map(u8::try_from);
        Some(Self {
            header: Header::new(ether_type).with_gso_mark(),
            segment_size: U16::new(segment_size),
            inner_mac: inner_mac.ok()?,
            inner_network: inner_network.ok()?,
            reserved: [0; 2],
            checksum: [0; 2],
        })
    }

    /// The packet's EtherType.
    #[inline]
    pub fn ether_type(&self) -> u16 {
        self.header.ether_type()
    }

    /// Checks this header against a packet of `len` bytes, whose headers must all be in `head`.
    pub fn layout(&self, head: &[u8], len: usize) -> Option<GsoLayout> {
        let packet = Packet {
            head,
            len: len.try_into().ok()?,
        };
        let outer = packet.ip_header(0)?;
        let ether_type = if outer.is_ipv6 { IPV6 } else { IPV4 };
        if self.header != Header::new(ether_type).with_gso_mark() || self.reserved != [0; 2] {
            return None;
        }
        let (tunnel, ip) = match [self.inner_mac, self.inner_network].map(u16::from) {
            [0, 0] => (None, outer),
            [mac, network] => (
                Some(packet.tunnel(outer, mac, network)?),
                packet.ip_header(network)?,
            ),
        };
        let (protocol, headers_len) = packet.transport_header(ip)?;
        let segment_size = self.segment_size.get();
        let payload = packet.len.checked_sub(headers_len)?;
        let segments = (1..payload)
            .contains(&segment_size)
            .then(|| payload.div_ceil(segment_size))?;
        let is_sensible = match protocol {
            Segmented::Tcp { .. } => segment_size >= LEAST_TCP_SEGMENT,
            Segmented::Udp => segments <= MOST_UDP_SEGMENTS,
        };
        (is_sensible && usize::from(headers_len) <= head.len()).then_some(GsoLayout {
            segment_size,
            segments,
            protocol,
            is_ipv6: ip.is_ipv6,
            transport: ip.end,
            headers_len,
            tunnel,
        })
    }
}

#[derive(Clone, Copy)]
struct IpHeader {
    is_ipv6: bool,
    protocol: u8,
    end: u16,
}

/// The first bytes of a packet, and its whole length.
struct Packet<'a> {
    head: &'a [u8],
    len: u16,
}

impl Packet<'_> {
    /// The `N` bytes from `start` on, and the length of the packet from there.
    fn at<const N: usize>(&self, start: u16) -> Option<(&[u8; N], u16)> {
        let bytes = self.head.get(start.into()..)?.first_chunk()?;
        Some((bytes, self.len.checked_sub(start)?))
    }

    /// Accepts the header of a packet that is no fragment, and that ends where this one does.
    fn ip_header(&self, start: u16) -> Option<IpHeader> {
        const FRAGMENT: u16 = 0x3fff;
        let (bytes, rest) = self.at::<20>(start)?;
        let (is_ipv6, protocol, header_len, len) = match bytes[0] {
            0x45..=0x4f if be16(bytes, 6)? & FRAGMENT == 0 => {
                (false, bytes[9], words(bytes[0] & 0xf), be16(bytes, 2)?)
            }
            0x60..=0x6f => {
                let len = be16(bytes, 4)?.checked_add(IPV6_HEADER_LEN as u16)?;
                (true, bytes[6], IPV6_HEADER_LEN, len)
            }
            _ => return None,
        };
        let end = start.checked_add(header_len as u16)?;
        (len == rest).then_some(IpHeader {
            is_ipv6,
            protocol,
            end,
        })
    }

    /// Accepts a UDP header with the right length, and says whether it has a checksum.
    fn udp_header(&self, start: u16) -> Option<bool> {
        let (bytes, rest) = self.at::<UDP_HEADER_LEN>(start)?;
        (be16(bytes, 4)? == rest).then_some(be16(bytes, 6)? != 0)
    }

    /// The protocol of the header that follows `ip`, and where that header ends.
    fn transport_header(&self, ip: IpHeader) -> Option<(Segmented, u16)> {
        const CWR: u8 = 0x80;
        let (protocol, len) = match ip.protocol {
            TCP => {
                let (bytes, _) = self.at::<20>(ip.end)?;
                let len = Some(words(bytes[12] >> 4)).filter(|&len| len >= bytes.len())?;
                let has_cwr = bytes[13] & CWR != 0;
                (Segmented::Tcp { has_cwr }, len)
            }
            UDP if self.udp_header(ip.end)? => (Segmented::Udp, UDP_HEADER_LEN),
            _ => return None,
        };
        Some((protocol, ip.end.checked_add(len as u16)?))
    }

    /// Checks the header that follows `outer`. What stands between it and the inner IP header is
    /// copied to each segment as it is, so it needs no check.
    fn tunnel(&self, outer: IpHeader, inner_mac: u16, inner_network: u16) -> Option<Tunnel> {
        const CHECKSUM: u16 = 0x8000;
        const KEY: u16 = 0x2000;
        let tunnel_len = inner_mac.checked_sub(outer.end)?;
        let has_checksum = match outer.protocol {
            UDP if usize::from(tunnel_len) >= UDP_HEADER_LEN => self.udp_header(outer.end)?,
            // Any other flag, such as that for sequence numbers, differs between segments.
            GRE => match (be16(self.head, outer.end.into())?, tunnel_len) {
                (0, 4) | (KEY, 8) => false,
                (CHECKSUM, 8) => true,
                (flags, 12) if flags == CHECKSUM | KEY => true,
                _ => return None,
            },
            _ => return None,
        };
        (inner_mac <= inner_network).then_some(Tunnel {
            is_gre: outer.protocol == GRE,
            has_checksum,
            transport: outer.end,
            inner_mac,
            inner_network,
        })
    }
}
