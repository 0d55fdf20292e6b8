// SPDX-License-Identifier: GPL-2.0

//! Splitting a TCP segment into smaller ones, with the stack's GSO.

use super::{Layout, Packet};
use crate::{bindings, gso, Skb};
use kernel::prelude::*;

const TCP: u8 = 6;
const FIXED_LEN: usize = 20;

/// The length of the IP and TCP headers, if the packet is a TCP segment that may be split.
///
/// A forwarded segment may not be split. Its checksum has not been verified, and GSO would give
/// corrupt data a valid checksum.
pub(super) fn headers_len(skb: &Skb, layout: &Layout) -> Option<usize> {
    const SYN_RST_URG: u8 = 0x26;
    if layout.transport != Some(TCP) || !skb.is_local() {
        return None;
    }
    let tcp = skb.linear().get(layout.header_len..)?;
    let fixed: &[u8; FIXED_LEN] = tcp.first_chunk()?;
    let len = usize::from(fixed[12] >> 4) * 4;
    let is_plain = fixed[13] & SYN_RST_URG == 0 && !is_signed(tcp.get(FIXED_LEN..len)?);
    is_plain.then_some(layout.header_len + len)
}

/// Whether the TCP options include TCP-MD5 or TCP-AO, which authenticate the whole segment.
fn is_signed(mut options: &[u8]) -> bool {
    const END: u8 = 0;
    const NO_OPERATION: u8 = 1;
    const MD5: u8 = 19;
    const AUTHENTICATION: u8 = 29;
    loop {
        let len = match *options {
            [MD5 | AUTHENTICATION, ..] => return true,
            [NO_OPERATION, ..] => 1,
            [kind, len @ 2..=u8::MAX, ..] if kind != END => len.into(),
            _ => return false,
        };
        options = options.get(len..).unwrap_or_default();
    }
}

/// Splits the packet with `__skb_gso_segment()`. The caller has checked that the packet is larger
/// than `mtu`, and that `mtu` is larger than `headers_len`.
pub(super) fn segment(
    packet: &mut Packet<'_>,
    headers_len: usize,
    mtu: u32,
    emit: impl FnMut(Skb) -> Result,
) -> Result {
    let (skb, info) = (packet.skb.as_raw(), packet.skb.shared_info());
    let payload = u16::try_from(mtu as usize - headers_len)?;
    let kind = match packet.layout.is_v6 {
        true => bindings::SKB_GSO_TCPV6,
        false => bindings::SKB_GSO_TCPV4,
    };
    // SAFETY: By `Packet`'s invariants the shared info is ours to write, and the packet is TCP with
    // its device and network header set.
    unsafe {
        (*info).gso_size = payload;
        (*info).gso_type = kind as c_uint;
        (*info).gso_segs = 0;
        gso::segment(skb, emit)
    }
}
