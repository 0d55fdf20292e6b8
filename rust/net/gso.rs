// SPDX-License-Identifier: GPL-2.0

//! GSO packets: what an skb says of its segments, and cutting it into them.
//!
//! C header: [`include/net/gso.h`](srctree/include/net/gso.h)

use crate::{bindings, Device, DropReason, Skb};
use core::{mem, ptr};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

const TCP_CHECKSUM: u16 = 16;
const UDP_CHECKSUM: u16 = 6;

/// The GSO state of a `CHECKSUM_PARTIAL` skb. Offsets count from its network header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gso {
    /// `gso_size`: the payload of each segment.
    pub size: u16,
    /// The protocol whose payload is cut.
    pub kind: GsoKind,
    /// `SKB_GSO_TCP_ECN`.
    pub has_ecn: bool,
    /// Where that protocol's header starts, and its checksum's range.
    pub transport: u16,
    /// The tunnel around it.
    pub tunnel: Option<GsoTunnel>,
}

/// The innermost protocol in `gso_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum GsoKind {
    /// `SKB_GSO_TCPV4`.
    TcpV4 = bindings::SKB_GSO_TCPV4 as u32,
    /// `SKB_GSO_TCPV6`.
    TcpV6 = bindings::SKB_GSO_TCPV6 as u32,
    /// `SKB_GSO_UDP_L4`.
    Udp = bindings::SKB_GSO_UDP_L4 as u32,
}

/// The tunnel in `gso_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum TunnelKind {
    /// `SKB_GSO_UDP_TUNNEL`.
    Udp = bindings::SKB_GSO_UDP_TUNNEL as u32,
    /// `SKB_GSO_UDP_TUNNEL_CSUM`.
    UdpWithChecksum = bindings::SKB_GSO_UDP_TUNNEL_CSUM as u32,
    /// `SKB_GSO_GRE`.
    Gre = bindings::SKB_GSO_GRE as u32,
    /// `SKB_GSO_GRE_CSUM`.
    GreWithChecksum = bindings::SKB_GSO_GRE_CSUM as u32,
}

/// The state of an skb that has `encapsulation` set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GsoTunnel {
    /// What follows the outer IP header.
    pub kind: TunnelKind,
    /// Where that starts: `transport_header`.
    pub transport: u16,
    /// `inner_mac_header`.
    pub inner_mac: u16,
    /// `inner_network_header`.
    pub inner_network: u16,
}

impl Gso {
    fn gso_type(&self) -> u32 {
        let ecn = u32::from(self.has_ecn) * bindings::SKB_GSO_TCP_ECN as u32;
        self.kind as u32 | ecn | self.tunnel.map_or(0, |tunnel| tunnel.kind as u32)
    }

    fn csum_offset(&self) -> u16 {
        match self.kind {
            GsoKind::Udp => UDP_CHECKSUM,
            _ => TCP_CHECKSUM,
        }
    }

    /// Gives a new skb this state, as a device does that cannot vouch for it (`SKB_GSO_DODGY`).
    ///
    /// The skb's data starts at its network header, and it is no clone.
    pub(crate) fn apply(&self, skb: &mut Skb) -> Result {
        const IP_LEN: usize = 20;
        const GRE_LEN: usize = 4;

        let (head, transport) = (skb.linear(), usize::from(self.transport));
        let header_len = match (self.kind, head.get(transport + 12)) {
            (GsoKind::Udp, _) => 8,
            (_, Some(&byte @ 0x50..)) => usize::from(byte >> 4) * 4,
            _ => return Err(EINVAL),
        };
        // The stack reads each of the headers without a check of its own.
        let inner = match self.tunnel {
            None => 0,
            Some(tunnel) => {
                let [outer, mac, network] =
                    [tunnel.transport, tunnel.inner_mac, tunnel.inner_network].map(usize::from);
                (IP_LEN <= outer && outer + GRE_LEN <= mac && mac <= network)
                    .then_some(network)
                    .ok_or(EINVAL)?
            }
        };
        let payload = (skb.len() as usize).saturating_sub(transport + header_len);
        let is_sound = inner + IP_LEN <= transport
            && transport + header_len <= head.len()
            && (1..payload.min(bindings::GSO_BY_FRAGS as usize)).contains(&self.size.into());
        if !is_sound {
            return Err(EINVAL);
        }
        let segments = payload.div_ceil(self.size.into()).try_into()?;
        let inner_protocol = match head[inner] >> 4 {
            6 => bindings::ETH_P_IPV6,
            _ => bindings::ETH_P_IP,
        };
        let (raw, info) = (skb.as_raw(), skb.shared_info());
        // SAFETY: The packet and its shared info are ours, and all these offsets are in order and
        // in its linear data.
        unsafe {
            if !bindings::skb_partial_csum_set(raw, self.transport, self.csum_offset()) {
                return Err(EINVAL);
            }
            if let Some(tunnel) = self.tunnel {
                let offsets = bindings::rs_tunnel_offsets {
                    transport: tunnel.transport.into(),
                    inner_mac: tunnel.inner_mac.into(),
                    inner_network: tunnel.inner_network.into(),
                    inner_transport: self.transport.into(),
                };
                bindings::skb_set_tunnel(raw, &offsets, inner_protocol as u16);
            }
            (*info).gso_size = self.size;
            (*info).gso_segs = segments;
            (*info).gso_type = self.gso_type() | bindings::SKB_GSO_DODGY as u32;
        }
        Ok(())
    }
}

impl Skb {
    /// Whether this is a GSO packet, which the device must segment. Equivalent to `skb_is_gso()`.
    #[inline]
    pub fn is_gso(&self) -> bool {
        self.gso_size() != 0
    }

    /// The packet's GSO state, if a [`Gso`] can say all of it. The network header must follow a link
    /// header of `link_len` bytes.
    pub fn gso(&self, link_len: usize) -> Option<Gso> {
        use {GsoKind::*, TunnelKind as Outer};

        let place = |offset: c_int| {
            let offset = usize::try_from(offset).ok()?.checked_sub(link_len)?;
            u16::try_from(offset).ok()
        };
        let mut offsets: bindings::rs_tunnel_offsets = pin_init::zeroed();
        // SAFETY: The packet is valid, and its `gso_type` does not change while it is shared.
        let (gso_type, network, is_tunnel) = unsafe {
            (
                (*self.shared_info()).gso_type & !(bindings::SKB_GSO_DODGY as u32),
                bindings::skb_network_offset(self.as_raw()),
                bindings::skb_get_tunnel(self.as_raw(), &mut offsets),
            )
        };
        let has = |bit: u32| gso_type & bit != 0;
        let tunnels = [
            Outer::Udp,
            Outer::UdpWithChecksum,
            Outer::Gre,
            Outer::GreWithChecksum,
        ];
        let tunnel = match is_tunnel {
            false => None,
            true => Some(GsoTunnel {
                kind: tunnels.into_iter().find(|&kind| has(kind as u32))?,
                transport: place(offsets.transport)?,
                inner_mac: place(offsets.inner_mac)?,
                inner_network: place(offsets.inner_network)?,
            }),
        };
        let (start, offset) = self.csum_partial()?;
        let gso = Gso {
            size: self.gso_size(),
            kind: [TcpV4, TcpV6, Udp]
                .into_iter()
                .find(|&kind| has(kind as u32))?,
            has_ecn: has(bindings::SKB_GSO_TCP_ECN as u32),
            transport: place(start.try_into().ok()?)?,
            tunnel,
        };
        let is_whole = gso.gso_type() == gso_type && usize::from(gso.csum_offset()) == offset;
        (is_whole && gso.size != 0 && place(network) == Some(0)).then_some(gso)
    }

    /// Copies the fragments to new pages if their owner can still write to them, as after
    /// `sendfile()`. A checksum of the packet is then sure to stay right.
    pub fn unshare_frags(&mut self) -> Result {
        // SAFETY: The packet is valid and ours.
        to_result(unsafe { bindings::skb_copy_shared_frags(self.as_raw()) })
    }

    /// Cuts a GSO packet that the stack has given to `device` into segments, as the stack would for
    /// a device without offloads. `emit` gets them in order, each with the link header.
    pub fn segment(self, device: &Device, mut emit: impl FnMut(Skb)) -> Result {
        let raw = self.as_raw();
        // SAFETY: The packet is valid.
        let link_len = usize::try_from(unsafe { bindings::skb_network_offset(raw) });
        // SAFETY: The shared info is valid.
        let gso_type = unsafe { (*self.shared_info()).gso_type };
        // The first segment of a fragment list would be this skb itself.
        let can_cut = self.is_gso() && gso_type & bindings::SKB_GSO_FRAGLIST as u32 == 0;
        let result = match link_len {
            // SAFETY: The packet is ours, its link header is linear, and its device is valid during
            // the call.
            Ok(len) if len <= self.linear().len() && can_cut => unsafe {
                bindings::skb_set_device(raw, device.as_raw());
                segment(raw, |segment| {
                    emit(segment);
                    Ok(())
                })
            },
            _ => Err(EINVAL),
        };
        match result {
            Ok(()) => self.consume(),
            Err(error) => self.free_reason(error.into()),
        }
        result
    }
}

/// Calls `__skb_gso_segment()`, and passes each segment to `emit` until that fails.
///
/// # Safety
///
/// `skb` is a GSO packet that the caller owns. Its device is valid, and its network header is in its
/// linear data.
pub(crate) unsafe fn segment(
    skb: *mut bindings::sk_buff,
    mut emit: impl FnMut(Skb) -> Result,
) -> Result {
    // SAFETY: By the function's contract.
    let list = unsafe { bindings::__skb_gso_segment(skb, bindings::NETIF_F_SG, true) };
    let mut next = from_err_ptr(list)?;
    let mut result = if next.is_null() { Err(EINVAL) } else { Ok(()) };
    while !next.is_null() {
        // SAFETY: The segments are new packets of ours, and each is taken off the list.
        let segment = unsafe {
            let after = mem::replace(&mut *bindings::skb_next(next), ptr::null_mut());
            Skb::from_raw(mem::replace(&mut next, after))
        };
        match result {
            Ok(()) => result = emit(segment),
            Err(error) => segment.free_reason(DropReason::from(error)),
        }
    }
    result
}
