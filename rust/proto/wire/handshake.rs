// SPDX-License-Identifier: GPL-2.0

//! Service IDs and the private data of CM messages (RFC 4755 sections 3.5 and 6).

use super::{Header, Qpn};
use zerocopy::{byteorder::network_endian::U32, FromBytes as _};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The largest message on a connection: Linux's MTU of 65520, and the header.
pub const MAX_RECEIVE_SIZE: u32 = 65524;

/// The smallest receive size that is of any use: IPv4's least MTU, and the header.
const MIN_RECEIVE_SIZE: u32 = 72;

/// The two layouts of a service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceForm {
    /// What Linux and Windows use. Its first byte differs from the RFC's.
    Linux,
    /// What RFC 4755 specifies.
    Rfc,
}

impl ServiceForm {
    /// The ID on which the interface with this UD queue pair listens.
    pub fn service_id(self, qpn: Qpn) -> u64 {
        let prefix = match self {
            Self::Linux => 0x1000_0000_0000_0000,
            Self::Rfc => 0x0100_0000_0000_0000,
        };
        prefix | u64::from(qpn.get())
    }
}

/// The private data that RFC 4755 defines for a REQ, REP, RTU or REJ: the UD QP number and the
/// receive buffer size of the interface that sends the message.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Hello {
    reserved: u8,
    qpn: Qpn,
    receive_size: U32,
}

/// Why private data was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelloError {
    /// There are fewer than eight bytes.
    Truncated,
    /// No interface can have the queue pair number.
    BadQpn,
    /// No IP packet fits the receive size.
    TooSmall,
}

impl Hello {
    /// Describes an interface whose buffers hold `receive_size` bytes, header included.
    pub const fn new(qpn: Qpn, receive_size: u32) -> Self {
        Self {
            reserved: 0,
            qpn,
            receive_size: U32::new(receive_size),
        }
    }

    /// Reads the start of a REQ's or REP's private data.
    pub fn parse(private_data: &[u8]) -> Result<Self, HelloError> {
        let (hello, _) = Self::read_from_prefix(private_data).map_err(|_| HelloError::Truncated)?;
        let receive_size = hello.receive_size.get();
        if !hello.qpn.is_unicast() {
            Err(HelloError::BadQpn)
        } else if receive_size < MIN_RECEIVE_SIZE {
            Err(HelloError::TooSmall)
        } else {
            Ok(Self::new(hello.qpn, receive_size.min(MAX_RECEIVE_SIZE)))
        }
    }

    /// The UD QP number of the interface that sent the message.
    pub const fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// The largest IP packet that the interface which sent the message can receive.
    pub const fn mtu(&self) -> u32 {
        self.receive_size.get().saturating_sub(Header::LEN as u32)
    }
}
