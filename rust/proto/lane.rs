// SPDX-License-Identifier: GPL-2.0

//! Which transmit queue, and so which connection, carries a packet.

use crate::wire::{LinkAddress, IPV4, IPV6};

const GOLDEN_RATIO: u32 = 0x9e37_79b1;

#[inline]
fn mix(words: impl IntoIterator<Item = u32>) -> u32 {
    let step = |mixed: u32, word: u32| (mixed ^ word).wrapping_mul(GOLDEN_RATIO);
    words.into_iter().fold(0, step)
}

#[inline]
fn scale(mixed: u32, lanes: u16) -> u16 {
    (u64::from(mixed).wrapping_mul(lanes.into()) >> u32::BITS) as u16
}

/// The lane, below `lanes`, of a flow to `destination`. Flow 0 is all that belongs to no other.
#[inline]
pub fn lane(destination: &LinkAddress, flow: u32, lanes: u16) -> u16 {
    // GUIDs and queue pair numbers count up in their last bytes, which must be the low bits here.
    let home = scale(
        mix(destination.distinguishing_words().map(u32::swap_bytes)),
        lanes,
    );
    let lane = home.wrapping_add(scale(mix([flow]), lanes));
    lane.checked_sub(lanes).unwrap_or(lane)
}

/// The flow of a packet by its IP addresses. Its ports would part a datagram from the next one's
/// fragments.
pub fn flow_of_addresses(ether_type: u16, packet: &[u8]) -> u32 {
    let addresses = match ether_type {
        IPV4 => packet.get(12..20),
        IPV6 => packet.get(8..40),
        _ => None,
    };
    let words = addresses.unwrap_or_default().chunks_exact(4);
    mix(words.filter_map(|word| Some(u32::from_be_bytes(*word.first_chunk()?))))
}
