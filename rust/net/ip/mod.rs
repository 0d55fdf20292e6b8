// SPDX-License-Identifier: GPL-2.0

//! Fragmenting or segmenting IP packets that are too large for the next hop, on a link whose MTU
//! depends on the destination.
//!
//! Such a packet may come from a packet socket, so its headers are validated first: the kernel's
//! helpers hit `BUG()` if the lengths are wrong.

mod tcp;
mod v4;
#[cfg(CONFIG_IPV6)]
mod v6;

use crate::{bindings, Device, DropReason, Skb};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::rcu,
};

/// Enough for the IP and TCP headers with all options, and for the usual IPv6 extension headers.
const HEADERS_LEN: usize = 256;

/// The headroom of each fragment.
const HEADROOM: c_uint = 32;

/// The result of parsing a well-formed packet's IP headers.
#[derive(Clone, Copy)]
struct Layout {
    is_v6: bool,
    /// The length of the headers that every fragment repeats.
    header_len: usize,
    /// The protocol that follows those headers, unless the packet is itself a fragment.
    transport: Option<u8>,
    may_fragment: bool,
}

/// How an oversized packet is split: by IP fragmentation, or by TCP segmentation with GSO.
#[derive(Clone, Copy)]
enum Method {
    Fragment,
    Segment { headers_len: usize },
}

/// An owned skb whose data starts with a validated IPv4 or IPv6 header.
///
/// # Invariants
///
/// `layout` describes `skb`, whose length is what its IP header says, and whose first
/// [`HEADERS_LEN`] bytes, or all of them, are linear and are not shared with a clone. Its checksum
/// is finished, and its socket, if it has one, is a full socket (`sk_fullsock()`).
pub struct Packet<'a> {
    skb: Skb,
    layout: Layout,
    device: &'a Device,
}

impl<'a> Packet<'a> {
    /// Validates a packet of EtherType `protocol` that is being sent on `device`. Frees the packet
    /// on failure.
    ///
    /// A GSO packet is rejected.
    pub fn new(mut skb: Skb, protocol: u16, device: &'a Device) -> Result<Self> {
        match Self::examine(&mut skb, protocol, device) {
            Ok(layout) => Ok(Self {
                skb,
                layout,
                device,
            }),
            Err(error) => {
                skb.free_reason(drop_reason(error));
                Err(error)
            }
        }
    }

    /// Establishes the type's invariants.
    fn examine(skb: &mut Skb, protocol: u16, device: &Device) -> Result<Layout> {
        if skb.is_gso() {
            return Err(EMSGSIZE);
        }
        skb.may_pull(HEADERS_LEN.min(skb.len() as usize))?;
        skb.checksum_help()?;
        let raw = skb.as_raw();
        // SAFETY: The packet is valid and ours, and the device is valid.
        unsafe {
            to_result(bindings::skb_unclone(raw))?;
            bindings::skb_set_network(raw, device.as_raw(), protocol);
            // Orphan the skb unless its socket is a full socket. Fragments are charged to the
            // socket, and other kinds of socket lack the fields for that.
            if bindings::skb_has_partial_sock(raw) {
                skb.orphan();
            }
        }
        let layout = match protocol.into() {
            bindings::ETH_P_IP => v4::layout(skb),
            #[cfg(CONFIG_IPV6)]
            bindings::ETH_P_IPV6 if crate::has_ipv6() => v6::layout(skb),
            _ => None,
        };
        layout.ok_or(EPROTO)
    }

    /// Returns the skb.
    pub fn into_skb(self) -> Skb {
        self.skb
    }

    fn method(&self, mtu: u32) -> Option<Method> {
        // A fragment header and the least payload that a fragment can have.
        const MIN_PAYLOAD: usize = 16;
        let fits = |headers_len| headers_len + MIN_PAYLOAD <= mtu as usize;
        match tcp::headers_len(&self.skb, &self.layout) {
            Some(headers_len) if fits(headers_len) => Some(Method::Segment { headers_len }),
            _ => (self.layout.may_fragment && fits(self.layout.header_len))
                .then_some(Method::Fragment),
        }
    }

    /// Whether [`Packet::split`] is allowed to split the packet to fit `mtu`.
    ///
    /// Locally generated TCP is segmented. IPv4 is fragmented by the stack's rule: DF is clear, or
    /// the socket set DF only to discover the path MTU. IPv6 is fragmented only at its source.
    ///
    /// This host's tunnel packets and multicast reports are fragmented whatever they say. The
    /// tunnel does not always pass an error on, and the reports are sized by the device's MTU.
    pub fn may_split(&self, mtu: u32) -> bool {
        self.method(mtu).is_some()
    }

    /// Splits the packet into IP fragments or TCP segments of at most `mtu` bytes, and passes them
    /// to `emit` in order.
    pub fn split(mut self, mtu: u32, emit: impl FnMut(Skb) -> Result) -> Result {
        let _for_the_namespace = rcu::read_lock();
        let result = match self.method(mtu).filter(|_| self.skb.len() > mtu) {
            None => Err(EMSGSIZE),
            Some(Method::Segment { headers_len }) => {
                tcp::segment(&mut self, headers_len, mtu, emit)
            }
            #[cfg(CONFIG_IPV6)]
            Some(Method::Fragment) if self.layout.is_v6 => v6::fragment(&mut self, mtu, emit),
            Some(Method::Fragment) => v4::fragment(&mut self, mtu, emit),
        };
        match result {
            Ok(()) => self.skb.consume(),
            Err(error) => self.skb.free_reason(drop_reason(error)),
        }
        result
    }

    /// Updates the route's path MTU to `mtu`, sends an ICMP "fragmentation needed" or "packet too
    /// big" error to the sender, and drops the packet.
    ///
    /// The ICMP error may be sent on the same device, so the caller must hold none of the device's
    /// transmit locks.
    pub fn report_too_big(self, mtu: u32) {
        let skb = self.skb.as_raw();
        let _for_the_route = rcu::read_lock();
        // SAFETY: The packet is valid, and its device, protocol and network header are set.
        unsafe {
            bindings::bh_disable();
            // Update the route directly. No ICMP error is allowed for IPv4 multicast, so the sender
            // can learn the MTU only from the route.
            bindings::skb_dst_update_pmtu(skb, mtu);
            match self.layout.is_v6 {
                #[cfg(CONFIG_IPV6)]
                true => bindings::icmpv6_too_big(skb, mtu),
                _ => bindings::icmp_frag_needed(skb, mtu),
            }
            bindings::bh_enable();
        }
        self.skb.free_reason(DropReason::PktTooBig);
    }
}

/// The drop reason for a packet that could not be split: `TooBig`, unless memory or queue space ran
/// out.
fn drop_reason(error: Error) -> DropReason {
    match error {
        ENOMEM | ENOSPC => error.into(),
        _ => DropReason::PktTooBig,
    }
}

fn ignores_df(skb: &Skb) -> bool {
    // SAFETY: The packet is valid.
    unsafe { bindings::skb_ignore_df(skb.as_raw()) }
}

fn is_from_local_tunnel(skb: &Skb) -> bool {
    // SAFETY: The packet is valid.
    skb.is_local() && unsafe { bindings::skb_has_inner_protocol(skb.as_raw()) }
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// # Safety
///
/// `raw` is an error pointer, or a new packet that the caller owns.
unsafe fn new_skb(raw: *mut bindings::sk_buff) -> Result<Skb> {
    // SAFETY: By the function's contract.
    from_err_ptr(raw).map(|raw| unsafe { Skb::from_raw(raw) })
}

/// # Safety
///
/// The packet's linear part is not shared with a clone.
unsafe fn linear_mut(skb: &mut Skb) -> &mut [u8] {
    // SAFETY: The bytes belong to the packet, and by the function's contract to it alone.
    unsafe { core::slice::from_raw_parts_mut((*skb.as_raw()).data, skb.linear().len()) }
}
