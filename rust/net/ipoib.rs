// SPDX-License-Identifier: GPL-2.0

//! The rtnetlink attributes of the link kind `ipoib`.
//!
//! C header: [`include/uapi/linux/if_link.h`](srctree/include/uapi/linux/if_link.h)

use crate::bindings;

/// The partition key.
pub const PKEY: u16 = bindings::IFLA_IPOIB_PKEY as u16;
/// [`MODE_DATAGRAM`] or [`MODE_CONNECTED`].
pub const MODE: u16 = bindings::IFLA_IPOIB_MODE as u16;
/// Whether user space manages multicast groups.
pub const UMCAST: u16 = bindings::IFLA_IPOIB_UMCAST as u16;
/// A value of [`MODE`].
pub const MODE_DATAGRAM: u16 = bindings::IPOIB_MODE_DATAGRAM as u16;
/// A value of [`MODE`].
pub const MODE_CONNECTED: u16 = bindings::IPOIB_MODE_CONNECTED as u16;
