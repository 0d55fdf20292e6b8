// SPDX-License-Identifier: GPL-2.0

//! Which lane, and so which connection, carries a packet.
//!
//! A lane is a transmit queue with its NAPI instance and CQs.

use crate::wire::{LinkAddress, IPV4, IPV6};

const GOLDEN_RATIO: u32 = 0x9e37_79b1;

#[inline]
pub(crate) fn mix(words: impl IntoIterator<Item = u32>) -> u32 {
    let step = |mixed: u32, word: u32| (mixed ^ word).wrapping_mul(GOLDEN_RATIO);
    words.into_iter().fold(0, step)
}

#[inline]
fn scale(mixed: u32, lanes: u16) -> u16 {
    (u64::from(mixed).wrapping_mul(lanes.into()) >> u32::BITS) as u16
}

/// Chooses one of `lanes` lanes for a flow to `destination`. `flow` is the flow's hash, or 0 for
/// packets that belong to no particular flow.
#[inline]
pub fn lane(destination: &LinkAddress, flow: u32, lanes: u16) -> u16 {
    // GUIDs and QP numbers count up in their last bytes, so swap those into the low bits.
    let home = scale(
        mix(destination.distinguishing_words().map(u32::swap_bytes)),
        lanes,
    );
    let lane = home.wrapping_add(scale(mix([flow]), lanes));
    lane.checked_sub(lanes).unwrap_or(lane)
}

/// A flow hash of a packet's IP addresses.
///
/// The ports are left out because later fragments have none. Hashing them would put a whole
/// datagram on one lane and the fragments of the next on another.
pub fn flow_of_addresses(ether_type: u16, packet: &[u8]) -> u32 {
    let addresses = match ether_type {
        IPV4 => packet.get(12..20),
        IPV6 => packet.get(8..40),
        _ => None,
    };
    let words = addresses.unwrap_or_default().chunks_exact(4);
    mix(words.filter_map(|word| Some(u32::from_be_bytes(*word.first_chunk()?))))
}
