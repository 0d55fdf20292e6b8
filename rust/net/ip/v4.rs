// SPDX-License-Identifier: GPL-2.0

//! IPv4 fragmentation.

use super::{
    be16, ignores_df, is_from_local_tunnel, linear_mut, new_skb, Layout, Packet, HEADROOM,
};
use crate::{bindings, Skb};
use kernel::prelude::*;

const FIXED_LEN: usize = 20;
const FRAGMENT_FIELD: usize = 6;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const OFFSET: u16 = 0x1fff;
const IGMP: u8 = 2;

pub(super) fn layout(skb: &Skb) -> Option<Layout> {
    let bytes = skb.linear();
    let fixed: &[u8; FIXED_LEN] = bytes.first_chunk()?;
    let header_len = usize::from(fixed[0] & 0xf) * 4;
    let field = be16(fixed, FRAGMENT_FIELD)?;
    let total_len = be16(fixed, 2)?;
    let is_sound = fixed[0] >> 4 == 4
        && (FIXED_LEN..=bytes.len()).contains(&header_len)
        && u32::from(total_len) == skb.len()
        && total_len.checked_add((field & OFFSET) * 8).is_some();
    is_sound.then(|| Layout {
        is_v6: false,
        header_len,
        transport: (field & (MORE_FRAGMENTS | OFFSET) == 0).then_some(fixed[9]),
        may_fragment: field & DONT_FRAGMENT == 0
            || ignores_df(skb)
            || is_from_local_tunnel(skb)
            || (fixed[9] == IGMP && skb.is_local()),
    })
}

/// Fragments the packet with `ip_frag_next()`. The caller is an RCU reader, and has checked that
/// `mtu` leaves room after the header.
pub(super) fn fragment(
    packet: &mut Packet<'_>,
    mtu: u32,
    mut emit: impl FnMut(Skb) -> Result,
) -> Result {
    let skb = packet.skb.as_raw();
    let header_len = packet.layout.header_len;
    let field = be16(packet.skb.linear(), FRAGMENT_FIELD).ok_or(EINVAL)?;
    let mut state: bindings::ip_frag_state = pin_init::zeroed();
    // SAFETY: By `Packet`'s invariants the header is whole and writable, and the lengths are true.
    unsafe {
        // Choose a new IP ID. A packet with DF may have any ID, even 0, because its sender did not
        // expect reassembly.
        if field & DONT_FRAGMENT != 0 && packet.layout.transport.is_some() {
            let namespace = bindings::dev_net_rcu(packet.device.as_raw());
            bindings::__ip_select_ident(namespace, (*skb).data.cast(), 1);
        }
        let header_len = header_len as c_uint;
        bindings::ip_frag_init(
            skb,
            header_len,
            HEADROOM,
            mtu - header_len,
            false,
            &mut state,
        );
    }
    while state.left > 0 {
        // SAFETY: `state` belongs to the packet, and some of it is left.
        emit(unsafe { new_skb(bindings::ip_frag_next(skb, &mut state)) }?)?;
        // SAFETY: By `Packet`'s invariants.
        let header = unsafe { linear_mut(&mut packet.skb) };
        keep_copied_options(header.get_mut(FIXED_LEN..header_len).ok_or(EINVAL)?);
    }
    Ok(())
}

/// Blanks the options that belong in the first fragment only (RFC 791 section 3.1).
fn keep_copied_options(mut options: &mut [u8]) {
    const END: u8 = 0;
    const NO_OPERATION: u8 = 1;
    const COPIED: u8 = 0x80;
    loop {
        let len = match *options {
            [NO_OPERATION, ..] => 1,
            [kind, len @ 2..=u8::MAX, ..] if kind != END => len.into(),
            _ => return,
        };
        let Some((option, rest)) = options.split_at_mut_checked(len) else {
            return;
        };
        if option[0] & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
        options = rest;
    }
}
