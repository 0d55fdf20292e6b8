// SPDX-License-Identifier: GPL-2.0

//! The extension to RFC 4755 on which two hosts with this driver may agree.
//! `Documentation/checksums.md` has the format.

use super::Hello;
use zerocopy::{FromBytes as _, FromZeros};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const MAGIC: [u8; 4] = *b"IPRS";
const VERSION: u8 = 1;
const UNFINISHED_CHECKSUMS: u8 = 1 << 0;

/// The whole private data of a CM message: the standard [`Hello`], and then the extensions that
/// this driver offers.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Greeting {
    hello: Hello,
    magic: [u8; 4],
    version: u8,
    features: u8,
}

impl Greeting {
    /// Builds the private data. With nothing to offer, all that follows `hello` is zeros, as with
    /// any other driver.
    pub fn new(hello: Hello, offers_checksums: bool) -> Self {
        match offers_checksums {
            true => Self {
                hello,
                magic: MAGIC,
                version: VERSION,
                features: UNFINISHED_CHECKSUMS,
            },
            false => Self {
                hello,
                ..Self::new_zeroed()
            },
        }
    }

    /// Whether a REQ or a REP lets packets cross with their checksums unfinished.
    pub fn offers_checksums(private_data: &[u8]) -> bool {
        Self::read_from_prefix(private_data).is_ok_and(|(greeting, _)| {
            greeting.magic == MAGIC
                && greeting.version == VERSION
                && greeting.features & UNFINISHED_CHECKSUMS != 0
        })
    }
}
