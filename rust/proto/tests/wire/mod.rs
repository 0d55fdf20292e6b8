// SPDX-License-Identifier: GPL-2.0

//! Wire formats, against known bytes and against packets that are built here.

mod address;
mod extension;
mod frame;
pub mod gso;
mod handshake;
pub mod packets;
mod traffic;

use ipoib_proto::wire::Gid;
use std::net::Ipv6Addr;

/// A GID in its usual notation, which is IPv6's.
pub fn gid(text: &str) -> Gid {
    Gid(text.parse::<Ipv6Addr>().unwrap().octets())
}
