// SPDX-License-Identifier: GPL-2.0

//! Addresses, headers and the private data of connection set-up.

mod address;
mod extension;
mod frame;
mod gso;
mod handshake;
mod traffic;

pub use address::{Gid, Guid, LinkAddress, Pkey, Qpn};
pub use extension::{Features, Greeting};
pub use frame::{Delivery, Grh, HardHeader, Header};
pub use gso::{GsoHeader, GsoLayout, Segmented, Tunnel};
pub use handshake::{Hello, HelloError, ServiceForm, MAX_RECEIVE_SIZE};
pub use traffic::{is_announcement, ChecksumPlace, Outline, Traffic, Unclassified, IPV4, IPV6};
