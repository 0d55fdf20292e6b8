// SPDX-License-Identifier: GPL-2.0

//! Link addresses and their parts (RFC 4391 sections 4 and 9.1.1, RFC 4755 section 3.1).

use core::ops::Range;
use zerocopy::byteorder::little_endian;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The global identifier of a port or of a multicast group.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

/// The globally unique identifier of a port, which is the low half of its GID.
pub type Guid = [u8; 8];

impl Gid {
    /// The default partition's usual broadcast group, which has link-local scope.
    pub const BROADCAST: Self = Self([
        0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff,
    ]);

    /// Whether this names a group.
    #[inline]
    pub const fn is_multicast(&self) -> bool {
        self.0[0] == 0xff
    }

    /// The part of a port's identifier that follows the subnet's prefix.
    pub const fn guid(&self) -> Guid {
        let [.., a, b, c, d, e, f, g, h] = self.0;
        [a, b, c, d, e, f, g, h]
    }

    /// Whether this is the group of an IPv6 solicited-node address, to which neighbour
    /// solicitations go.
    pub const fn is_solicited_node(&self) -> bool {
        matches!(
            self.0,
            [0xff, _, 0x60, 0x1b, _, _, 0, 0, 0, 0, 0, 1, 0xff, ..]
        )
    }

    /// The MGID that this group has in partition `pkey`.
    pub const fn with_pkey(mut self, pkey: Pkey) -> Self {
        [self.0[4], self.0[5]] = pkey.get().to_be_bytes();
        self
    }

    /// The GID that `guid` has in the same subnet.
    pub const fn with_guid(&self, [i, j, k, l, m, n, o, p]: Guid) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = self.0;
        Self([a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p])
    }
}

/// A partition key (P_Key). Its full-membership bit is always set, as it is in an MGID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pkey(u16);

impl Pkey {
    const FULL_MEMBER: u16 = 0x8000;

    /// The partition that `raw` names, for a full or a limited member.
    pub const fn new(raw: u16) -> Self {
        Self(raw | Self::FULL_MEMBER)
    }

    /// The key, with the membership bit.
    pub const fn get(self) -> u16 {
        self.0
    }

    /// False for the value that marks an empty entry of a P_Key table.
    pub const fn is_valid(self) -> bool {
        self.0 != Self::FULL_MEMBER
    }
}

/// A queue pair's 24-bit number.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Qpn([u8; 3]);

impl Qpn {
    /// The number that every multicast packet is sent to.
    pub const MULTICAST: Self = Self([0xff; 3]);

    /// The numbers that an interface's QP can have. QP 0 and QP 1 belong to management.
    const UNICAST: Range<u32> = 2..Self::MULTICAST.get();

    /// The low 24 bits of `number`.
    pub const fn new(number: u32) -> Self {
        let [_, high, middle, low] = number.to_be_bytes();
        Self([high, middle, low])
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        u32::from_be_bytes([0, self.0[0], self.0[1], self.0[2]])
    }

    /// Whether an interface can have this number.
    #[inline]
    pub fn is_unicast(self) -> bool {
        Self::UNICAST.contains(&self.get())
    }
}

/// The 20-byte address of an interface or a group.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct LinkAddress {
    flags: u8,
    /// The interface's UD queue pair.
    pub qpn: Qpn,
    /// The port or the group.
    pub gid: Gid,
}

impl LinkAddress {
    /// The size in bytes.
    pub const LEN: usize = size_of::<Self>();

    const FLAG_RC: u8 = 0x80;

    /// The address of an interface, which says whether it accepts RC connections.
    pub const fn new(qpn: Qpn, gid: Gid, accepts_rc: bool) -> Self {
        let flags = if accepts_rc { Self::FLAG_RC } else { 0 };
        Self { flags, qpn, gid }
    }

    /// The address of a group.
    pub const fn group(gid: Gid) -> Self {
        Self::new(Qpn::MULTICAST, gid, false)
    }

    /// The address as three words: the flags with the QPN, and the two halves of the GID.
    ///
    /// Per-packet code reads these words, because the compiler would otherwise take the address
    /// apart into bytes.
    #[inline(always)]
    fn words(&self) -> (u32, u64, u64) {
        let Words { head, prefix, guid } = zerocopy::transmute!(*self);
        (head.get(), prefix.get(), guid.get())
    }

    /// Whether the interface advertises RC.
    #[inline(always)]
    pub fn accepts_rc(&self) -> bool {
        self.words().0 as u8 & Self::FLAG_RC != 0
    }

    /// Whether this names a group.
    #[inline(always)]
    pub fn is_multicast(&self) -> bool {
        self.words().1 as u8 == 0xff
    }

    /// Whether the two addresses differ in nothing but their flags.
    #[inline(always)]
    pub fn is_like(&self, other: &Self) -> bool {
        let (own, other) = (self.words(), other.words());
        (own.0 ^ other.0) >> 8 == 0 && own.1 == other.1 && own.2 == other.2
    }

    /// The form under which this address is looked up on an interface whose broadcast group is
    /// `broadcast`.
    ///
    /// The flags are cleared, since they are no part of a peer's identity. A group takes the
    /// broadcast group's scope and P_Key, because programs that write their own headers leave the
    /// P_Key out, and the stack's copies of an address outlive a change of either.
    #[inline]
    pub fn canonical(mut self, broadcast: &Gid) -> Self {
        const SCOPE: u8 = 0x0f;
        self.flags = 0;
        if self.is_multicast() {
            let (group, model) = (&mut self.gid.0, &broadcast.0);
            group[1] = group[1] & !SCOPE | model[1] & SCOPE;
            [group[4], group[5]] = [model[4], model[5]];
            self.qpn = Qpn::MULTICAST;
        }
        self
    }

    /// Whether a packet can be sent here: to a group, or to a queue pair that may carry IP.
    #[inline(always)]
    pub fn is_deliverable(&self) -> bool {
        let qpn = self.words().0.swap_bytes() & Qpn::MULTICAST.get();
        Qpn::UNICAST.contains(&qpn) || self.is_multicast()
    }

    /// The words that tell the addresses of one subnet apart (the QPN and the GUID), for hashing.
    #[inline(always)]
    pub fn distinguishing_words(&self) -> [u32; 3] {
        let (head, _, guid) = self.words();
        [head >> 8, guid as u32, (guid >> 32) as u32]
    }
}

/// The bytes of a [`LinkAddress`] as three little-endian words, for [`LinkAddress::words`].
#[derive(FromBytes)]
#[repr(C)]
struct Words {
    head: little_endian::U32,
    prefix: little_endian::U64,
    guid: little_endian::U64,
}
