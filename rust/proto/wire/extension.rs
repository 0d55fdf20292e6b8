// SPDX-License-Identifier: GPL-2.0

//! The extensions to RFC 4755 on which two hosts with this driver may agree.
//! `Documentation/extensions.md` has the format.

use super::Hello;
use zerocopy::{FromBytes as _, FromZeros};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const MAGIC: [u8; 4] = *b"IPRS";
const VERSION: u8 = 1;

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

/// The extensions that a REQ offers, or that a REP accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u8);

impl Features {
    /// What any other driver offers.
    pub const NONE: Self = Self(0);
    /// Packets may cross with their checksums unfinished.
    pub const UNFINISHED_CHECKSUMS: Self = Self(1 << 0);
    /// The sender gives up by itself on a connection that delivers nothing, and its other peers do
    /// not wait meanwhile. So it may be told to retry RNR NAKs without a limit.
    pub const SEND_DEADLINE: Self = Self(1 << 1);
    /// A GSO packet may cross as one message.
    pub const GSO: Self = Self(1 << 2);
    /// Those that give the reserved bytes of the IPoIB header a meaning.
    pub const MARKS: Self = Self(Self::UNFINISHED_CHECKSUMS.0 | Self::GSO.0);

    /// Reads the features from a REQ's or a REP's private data.
    pub fn parse(private_data: &[u8]) -> Self {
        match Greeting::read_from_prefix(private_data) {
            Ok((greeting, _)) if (greeting.magic, greeting.version) == (MAGIC, VERSION) => {
                Self(greeting.features)
            }
            _ => Self::NONE,
        }
    }

    /// These features, and `other` too if it `is_wanted`.
    pub const fn with(self, other: Self, is_wanted: bool) -> Self {
        Self(self.0 | if is_wanted { other.0 } else { 0 })
    }

    /// The features that are in both sets.
    pub const fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether any of `feature` is among these.
    #[inline]
    pub const fn has(self, feature: Self) -> bool {
        self.0 & feature.0 != 0
    }
}

impl Greeting {
    /// Builds the private data. With no features, all that follows `hello` is zeros, as with any
    /// other driver.
    pub fn new(hello: Hello, features: Features) -> Self {
        match features {
            Features::NONE => Self {
                hello,
                ..Self::new_zeroed()
            },
            Features(features) => Self {
                hello,
                magic: MAGIC,
                version: VERSION,
                features,
            },
        }
    }
}
