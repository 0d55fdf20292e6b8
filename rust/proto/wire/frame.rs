// SPDX-License-Identifier: GPL-2.0

//! The headers in front of a packet (RFC 4391 section 6).

use super::{Gid, LinkAddress};
use zerocopy::{byteorder::network_endian::U16, FromZeros};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The 4-byte IPoIB header on the wire, which is the same on UD and on RC.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Header {
    ether_type: U16,
    reserved: [u8; 2],
}

impl Header {
    /// The size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// The header of a packet of this EtherType.
    #[inline]
    pub const fn new(ether_type: u16) -> Self {
        Self {
            ether_type: U16::new(ether_type),
            reserved: [0; 2],
        }
    }

    /// The packet's EtherType.
    #[inline]
    pub const fn ether_type(&self) -> u16 {
        self.ether_type.get()
    }

    /// Sets or clears the mark for an unfinished checksum. The mark may be set only on a connection
    /// whose ends have agreed on unfinished checksums.
    #[inline]
    pub fn with_unfinished_checksum(self, is_unfinished: bool) -> Self {
        let reserved = [0, is_unfinished.into()];
        Self { reserved, ..self }
    }

    /// Whether the header has the mark for an unfinished checksum. The mark means nothing unless
    /// both ends of the connection have agreed on it.
    #[inline]
    pub fn has_unfinished_checksum(&self) -> bool {
        self.reserved == [0, 1]
    }

    /// Sets the mark with which a [`GsoHeader`](super::GsoHeader) starts. It has two bits, so that
    /// no error in one bit makes a plain packet of the message.
    #[inline]
    pub(super) fn with_gso_mark(self) -> Self {
        let reserved = [0, 6];
        Self { reserved, ..self }
    }

    /// Whether the reserved bytes have anything but zeros or the mark for an unfinished checksum.
    /// On a connection that carries GSO packets, the message is then one of them, or is damaged.
    #[inline]
    pub fn has_other_mark(&self) -> bool {
        u16::from_be_bytes(self.reserved) > 1
    }
}

/// The header that Linux's stack and packet sockets see. The address never goes on the wire.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct HardHeader {
    /// Where a packet goes. All zeros in a received one.
    pub destination: LinkAddress,
    /// The part that is sent.
    pub header: Header,
}

impl HardHeader {
    /// The size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// The form in which a packet that came with `header` is handed to the stack.
    #[inline]
    pub fn received(header: Header) -> Self {
        Self {
            destination: LinkAddress::new_zeroed(),
            header,
        }
    }
}

/// The global route header (GRH). Every UD receive buffer begins with room for one.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Grh {
    routing: [u8; 8],
    /// The sending port.
    pub source: Gid,
    /// Our port, or a group.
    pub destination: Gid,
}

/// To whom a UD packet was addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// To this interface alone.
    Unicast,
    /// To the broadcast group.
    Broadcast,
    /// To another group.
    Multicast,
    /// To a group, by ourselves. The stack has already looped back its own copy.
    Echo,
}

impl Grh {
    /// The size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// Classifies a packet that QP `src_qp` sent to the interface whose address is `own`.
    #[inline]
    pub fn delivery(&self, src_qp: u32, own: &LinkAddress, broadcast: &Gid) -> Delivery {
        if !self.destination.is_multicast() {
            Delivery::Unicast
        } else if src_qp == own.qpn.get() && self.source == own.gid {
            Delivery::Echo
        } else if self.destination == *broadcast {
            Delivery::Broadcast
        } else {
            Delivery::Multicast
        }
    }
}
