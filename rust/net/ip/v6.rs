// SPDX-License-Identifier: GPL-2.0

//! IPv6 fragmentation.

use super::{
    be16, ignores_df, is_from_local_tunnel, linear_mut, new_skb, Layout, Packet, HEADROOM,
};
use crate::{bindings, Skb};
use core::ptr;
use kernel::prelude::*;

const FIXED_LEN: usize = 40;
const FRAGMENT: u8 = 44;
const FRAGMENT_HEADER_LEN: usize = 8;
const MORE_FRAGMENTS: u16 = 1;
const OFFSET: u16 = 0xfff8;
const ICMPV6: u8 = 58;
const MLD2_REPORT: u8 = 143;

/// The length of the headers that every fragment repeats, and the field that names the next one.
///
/// The caller has set the network header, and checked that the fixed IPv6 header is linear.
fn unfragmentable(skb: &Skb) -> Option<(usize, *mut u8)> {
    let mut next_header = ptr::null_mut();
    // SAFETY: The packet is valid. The call reads only the linear part, and checks its length.
    let len = unsafe { bindings::ip6_find_1stfragopt(skb.as_raw(), &mut next_header) };
    Some((len.try_into().ok()?, next_header))
}

pub(super) fn layout(skb: &Skb) -> Option<Layout> {
    let bytes = skb.linear();
    let fixed: &[u8; FIXED_LEN] = bytes.first_chunk()?;
    if fixed[0] >> 4 != 6 || usize::from(be16(fixed, 4)?) + FIXED_LEN != skb.len() as usize {
        return None;
    }
    let (header_len, next_header) = unfragmentable(skb)?;
    let following = bytes.get(header_len..)?.get(..FRAGMENT_HEADER_LEN)?;
    // SAFETY: The field is in one of the headers before `header_len`, which are linear.
    let next_header = unsafe { *next_header };
    let is_fragment = next_header == FRAGMENT;
    let is_report = next_header == ICMPV6 && following[0] == MLD2_REPORT;
    let mut end = skb.len() as usize - FIXED_LEN;
    if is_fragment {
        end += usize::from(be16(following, 2)? & OFFSET);
        end -= FRAGMENT_HEADER_LEN;
    }
    (end <= u16::MAX.into()).then(|| Layout {
        is_v6: true,
        header_len,
        transport: (!is_fragment).then_some(next_header),
        // A local fragment may be fragmented again. The stack's fragments do not inherit
        // `ignore_df`, but they exist only because the original packet had it set.
        may_fragment: skb.is_local()
            && (is_fragment || is_report || ignores_df(skb) || is_from_local_tunnel(skb)),
    })
}

/// Fragments the packet with `ip6_frag_next()`. The caller is an RCU reader, and has checked that
/// `mtu` leaves room after the headers.
pub(super) fn fragment(
    packet: &mut Packet<'_>,
    mtu: u32,
    mut emit: impl FnMut(Skb) -> Result,
) -> Result {
    let skb = packet.skb.as_raw();
    let (header_len, next_header) = unfragmentable(&packet.skb).ok_or(EINVAL)?;
    let following = packet.skb.linear().get(header_len..).ok_or(EINVAL)?;
    let &[inner, _, high, low, a, b, c, d] = following.first_chunk().ok_or(EINVAL)?;
    let room = mtu - (header_len + FRAGMENT_HEADER_LEN) as u32;
    let mut state: bindings::ip6_frag_state = pin_init::zeroed();
    // SAFETY: By `Packet`'s invariants the headers are linear and the lengths are true.
    unsafe {
        let (len, headroom) = (header_len as c_uint, HEADROOM as c_int);
        bindings::ip6_frag_init(
            skb,
            len,
            room,
            0,
            headroom,
            next_header,
            *next_header,
            0,
            &mut state,
        );
    }

    let mut is_last = true;
    if packet.layout.transport.is_some() {
        // SAFETY: The two addresses are in the fixed header, and the caller is an RCU reader.
        state.frag_id = unsafe {
            let (source, destination) = ((*skb).data.add(8), (*skb).data.add(24));
            let namespace = bindings::dev_net_rcu(packet.device.as_raw());
            bindings::ipv6_select_ident(namespace, destination.cast(), source.cast())
        };
    } else {
        // The packet is already a fragment. The new fragments take its place in the original
        // datagram, so they keep its ID and offset, and their fragment headers replace its own.
        let field = u16::from_be_bytes([high, low]);
        is_last = field & MORE_FRAGMENTS == 0;
        state.nexthdr = inner;
        state.frag_id = u32::from_ne_bytes([a, b, c, d]);
        state.offset = (field & OFFSET).into();
        state.ptr += FRAGMENT_HEADER_LEN as c_int;
        state.left -= FRAGMENT_HEADER_LEN as c_uint;
    }

    while state.left > 0 {
        // SAFETY: `state` belongs to the packet, and some of it is left.
        let mut fragment = unsafe { new_skb(bindings::ip6_frag_next(skb, &mut state)) }?;
        if !is_last {
            // SAFETY: The fragment is new, so it has no clone.
            let header = unsafe { linear_mut(&mut fragment) };
            *header.get_mut(header_len + 3).ok_or(EINVAL)? |= MORE_FRAGMENTS as u8;
        }
        emit(fragment)?;
    }
    Ok(())
}
