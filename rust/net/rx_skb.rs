// SPDX-License-Identifier: GPL-2.0

//! Building received skbs in a NAPI poll, and handing them to the stack.

use crate::{bindings, gso, DropReason, Gso, Napi, PoolPage, Skb, TunnelKind};
use core::{marker::PhantomData, mem, ops::Range};
use kernel::{page::PAGE_SIZE, prelude::*};

/// Where in its page the head of an skb from [`Napi::build_skb`] starts.
const HEAD_START: usize = PAGE_SIZE - bindings::SKB_BUILD_HEAD;

/// The `pkt_type` of a received skb, which says to whom the packet was addressed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum PacketType {
    /// Addressed to this interface.
    Host = bindings::PACKET_HOST as u8,
    /// Addressed to the broadcast address.
    Broadcast = bindings::PACKET_BROADCAST as u8,
    /// Addressed to a multicast group.
    Multicast = bindings::PACKET_MULTICAST as u8,
}

/// Copies `len` bytes. The usual lengths of headers take two overlapping moves, and no call.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_headers(from: *const u8, to: *mut u8, len: usize) {
    const MOVE: usize = 32;
    // SAFETY: Each copy is within the `len` bytes.
    unsafe {
        if !(MOVE..=2 * MOVE).contains(&len) {
            return to.copy_from_nonoverlapping(from, len);
        }
        to.copy_from_nonoverlapping(from, MOVE);
        to.add(len - MOVE)
            .copy_from_nonoverlapping(from.add(len - MOVE), MOVE);
    }
}

impl Napi<'_> {
    /// Allocates an skb with `napi_alloc_skb()`, and copies `link_header` and then `head` into its
    /// linear data.
    #[inline]
    pub fn alloc_skb(&mut self, link_header: &[u8], head: &[u8]) -> Result<RxSkb<'_>> {
        let link_len = c_uint::from(u8::try_from(link_header.len())?);
        let head_len = c_uint::from(u16::try_from(head.len())?);
        // SAFETY: We are polling this instance.
        let raw = unsafe { bindings::napi_alloc_received(self.raw, link_len, head_len) };
        // SAFETY: Any packet is new, and has room for both parts.
        unsafe { self.start_skb(raw, 0, link_header, head.as_ptr(), head.len()) }
    }

    /// Whether [`Napi::build_skb`] takes these arguments, with a link header of `link_len` bytes.
    ///
    /// The fragment must be too large for the head. `skb_condense()` would otherwise move it there,
    /// and stop charging the socket for a page that the skb still holds.
    #[inline]
    pub fn can_build_skb(link_len: usize, head: &Range<usize>, end: usize) -> bool {
        let room = bindings::SKB_BUILD_ROOM.max(0) as usize;
        head.start <= head.end
            && link_len.saturating_add(head.len()) <= room
            && head.end.saturating_add(room) < end
            && end <= HEAD_START
    }

    /// Makes an skb of a packet that leaves the end of its order-0 `page` free, with
    /// `napi_build_skb()`. The skb's head is there, which saves allocating, clearing and freeing one.
    ///
    /// `link_header` and the bytes in `head` become the linear data, and those from there to `end`
    /// a fragment.
    #[inline]
    pub fn build_skb(
        &mut self,
        link_header: &[u8],
        page: PoolPage,
        head: Range<usize>,
        end: usize,
    ) -> Result<RxSkb<'_>> {
        if !Self::can_build_skb(link_header.len(), &head, end) || page.size() != PAGE_SIZE {
            return Err(EINVAL);
        }
        let (offset, len) = (head.end as c_int, (end - head.end) as c_int);
        // SAFETY: We are polling, the page is ours alone, and the fragment ends before the head.
        let raw = unsafe {
            let (link_len, head_len) = (link_header.len() as c_uint, head.len() as c_uint);
            bindings::napi_build_received(self.raw, link_len, head_len, page.as_raw(), offset, len)
        };
        if raw.is_null() {
            return Err(ENOMEM);
        }
        mem::forget(page);
        // SAFETY: The packet has taken the page over, and has room for both parts. `head` is in the
        // page, before the packet's own head.
        unsafe {
            let bytes = (*raw).head.sub(HEAD_START);
            self.start_skb(raw, 1, link_header, bytes.add(head.start), head.len())
        }
    }

    /// # Safety
    ///
    /// `raw` is null, or a new packet whose fragments are `pages` pool pages. Its linear data is
    /// room for the `len` bytes at `head`, with room for `link_header` in front.
    #[inline]
    unsafe fn start_skb(
        &mut self,
        raw: *mut bindings::sk_buff,
        pages: u32,
        link_header: &[u8],
        head: *const u8,
        len: usize,
    ) -> Result<RxSkb<'_>> {
        if raw.is_null() {
            return Err(ENOMEM);
        }
        // SAFETY: By the function's contract.
        let skb = unsafe {
            let (data, link_len) = ((*raw).data, link_header.len());
            data.sub(link_len)
                .copy_from_nonoverlapping(link_header.as_ptr(), link_len);
            copy_headers(head, data, len);
            Skb::from_raw(raw)
        };
        Ok(RxSkb {
            skb,
            pages,
            hash: 0,
            is_verified: false,
            shuns_gro: false,
            is_udp_tunnel: false,
            napi: self.raw,
            queue: self.queue,
            features: self.features,
            _polling: PhantomData,
        })
    }
}

/// A received skb that is being built in a NAPI poll. The poll owns it until it is delivered or
/// freed.
///
/// # Invariants
///
/// `skb` is no clone, and all its fragments are pool pages. `pages` is their number, or is
/// `SKB_MAX_FRAGS` if no more may be added.
pub struct RxSkb<'a> {
    skb: Skb,
    pages: u32,
    hash: u32,
    is_verified: bool,
    shuns_gro: bool,
    /// `skb` is a GSO packet in a UDP tunnel, and its headers are linear.
    is_udp_tunnel: bool,
    napi: *mut bindings::napi_struct,
    queue: u16,
    features: bindings::netdev_features_t,
    _polling: PhantomData<&'a mut ()>,
}

impl RxSkb<'_> {
    /// Copies the fragments to the linear area if there is memory for that, and lowers `truesize`
    /// by the pages that it frees. No fragment can be added afterwards.
    #[cold]
    pub fn linearize(&mut self) {
        self.pages = bindings::SKB_MAX_FRAGS;
        // SAFETY: We own the packet, and no socket has been charged for it.
        unsafe { bindings::skb_linearize_received(self.skb.as_raw()) }
    }

    /// Appends the bytes of `page` from `start` to `end` as a fragment, with `skb_add_rx_frag()`.
    /// The page returns to its pool when the skb is freed.
    #[inline]
    pub fn add_rx_frag(&mut self, page: PoolPage, start: usize, end: usize) -> Result {
        let size = page.size();
        if start >= end || end > size || self.pages >= bindings::SKB_MAX_FRAGS {
            return Err(EINVAL);
        }
        // SAFETY: The next fragment is free, the range is in the page, and the packet takes it
        // over.
        unsafe {
            bindings::skb_add_rx_page(
                self.skb.as_raw(),
                self.pages as c_int,
                page.into_raw(),
                start as c_int,
                (end - start) as c_int,
                size as c_uint,
            )
        };
        self.pages += 1;
        Ok(())
    }

    /// Marks the skb `CHECKSUM_UNNECESSARY`, because the hardware has verified its checksums. Does
    /// nothing if the user has turned off `NETIF_F_RXCSUM`.
    #[inline]
    pub fn set_csum_unnecessary(&mut self) {
        self.is_verified = self.has_feature(bindings::NETIF_F_RXCSUM);
    }

    /// Sums a packet that is all linear, and marks it `CHECKSUM_COMPLETE`. For a few bytes that are
    /// in the cache, that costs less than the stack's own way to the same sum.
    #[inline]
    pub fn set_csum_complete(&mut self) {
        if self.pages == 0 {
            self.pages = bindings::SKB_MAX_FRAGS;
            // SAFETY: The packet is ours, and has no fragments.
            unsafe { bindings::skb_set_csum_complete(self.skb.as_raw()) };
        }
    }

    /// Gives the skb a hash of its addresses and ports, unless the user has turned off
    /// `NETIF_F_RXHASH`. GRO then holds more flows, and RPS need not dissect the packet.
    #[inline]
    pub fn set_hash(&mut self, hash: Option<u32>) {
        if self.has_feature(bindings::NETIF_F_RXHASH) {
            self.hash = hash.unwrap_or(0);
        }
    }

    #[inline]
    fn has_feature(&self, feature: bindings::netdev_features_t) -> bool {
        self.features & feature != 0
    }

    /// Marks the skb `CHECKSUM_PARTIAL` with `skb_partial_csum_set()`. The stack completes the
    /// checksum if it forwards the packet.
    ///
    /// The checksum covers the data from `start` on, and is stored `offset` bytes after `start`.
    /// That field must be in the linear data.
    #[inline]
    pub fn partial_csum_set(&mut self, start: u8, offset: u8) -> Result {
        if usize::from(start) + usize::from(offset) + 2 > self.skb.linear().len() {
            return Err(EINVAL);
        }
        // SAFETY: The packet is valid and ours.
        let is_set = unsafe {
            bindings::skb_partial_csum_set(self.skb.as_raw(), start.into(), offset.into())
        };
        self.shun_fraglist_gro();
        is_set.then_some(()).ok_or(EINVAL)
    }

    /// Bypasses GRO if fraglist GRO is on, as each packet with a partial checksum does: the stack
    /// segments such a list again without completing them. Their flow's other packets need this to
    /// stay in order.
    #[inline]
    pub fn shun_fraglist_gro(&mut self) {
        self.shuns_gro = self.has_feature(bindings::NETIF_F_GRO_FRAGLIST);
    }

    /// Makes it a GSO packet whose checksums the stack leaves unverified, and completes in the
    /// segments if it forwards them. Call this last. All the headers must be in the linear data.
    pub fn set_gso(&mut self, gso: &Gso) -> Result {
        self.pages = bindings::SKB_MAX_FRAGS;
        let kind = gso.tunnel.map(|tunnel| tunnel.kind);
        self.is_udp_tunnel = matches!(kind, Some(TunnelKind::Udp | TunnelKind::UdpWithChecksum));
        gso.apply(&mut self.skb)
            .inspect_err(|_| self.is_udp_tunnel = false)
    }

    /// See [`Skb::checksum_after`]. The link header is not part of the packet.
    pub fn checksum_after(&self, prefix: &[u8]) -> [u8; 2] {
        self.skb.checksum_after(prefix)
    }

    /// Drops the packet.
    pub fn free_reason(self, reason: DropReason) {
        self.skb.free_reason(reason);
    }

    /// [Delivers](RxSkb::deliver) a packet for this host that has had [`RxSkb::set_gso`]. Returns
    /// whether it had to be cut into segments for that.
    ///
    /// A packet in a UDP tunnel stays whole only if a tunnel of this namespace ends it, which is
    /// GRO's rule too. A plain socket would get it as one datagram.
    pub fn deliver_gso(self, protocol: u16) -> Result<bool> {
        let raw = self.skb.as_raw();
        // SAFETY: The packet is ours, and `is_udp_tunnel` vouches for its headers.
        if !self.is_udp_tunnel || unsafe { bindings::skb_is_for_udp_tunnel(raw) } {
            self.deliver(protocol, PacketType::Host, true);
            return Ok(false);
        }
        // SAFETY: As above. We are polling the instance, so its device is valid. Each segment starts
        // with the link header, and is given away.
        let result = unsafe {
            bindings::skb_set_received(raw, protocol, PacketType::Host as u8, self.queue, 0, false);
            let link_len = bindings::skb_push_mac(raw) as usize;
            gso::segment(raw, |mut segment| {
                segment.pull(link_len)?;
                bindings::napi_gro_receive(self.napi, segment.into_raw());
                Ok(())
            })
        };
        match result {
            Ok(()) => self.skb.consume(),
            Err(error) => self.skb.free_reason(error.into()),
        }
        result.map(|()| true)
    }

    /// Passes the packet to `napi_gro_receive()`. `protocol` is the packet's EtherType.
    ///
    /// If `is_alone`, the packet is the only one in its poll and has nothing to merge with. It then
    /// goes straight to `netif_receive_skb()`, unless GRO holds earlier packets or is set to wait
    /// for later ones.
    #[inline]
    pub fn deliver(self, protocol: u16, packet_type: PacketType, is_alone: bool) {
        let skb = self.skb.into_raw();
        // SAFETY: We are still polling the instance, and give the packet away.
        unsafe {
            bindings::skb_set_received(
                skb,
                protocol,
                packet_type as u8,
                self.queue,
                self.hash,
                self.is_verified,
            );
            if self.shuns_gro || (is_alone && compat::gro_is_idle(self.napi)) {
                bindings::napi_receive_skb(self.napi, skb);
            } else {
                bindings::napi_gro_receive(self.napi, skb);
            }
        }
    }
}
