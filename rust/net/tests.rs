// SPDX-License-Identifier: GPL-2.0

//! KUnit suites for what needs no registered device. The selftests cover the rest.

mod idle;
mod ip;
mod ipv4;
#[cfg(CONFIG_IPV6)]
mod ipv6;
mod queues;
mod skb;
mod skb_queue;
mod tcp;

use crate::{bindings, Skb};
use kernel::{error::to_result, prelude::*};

fn join(parts: &[&[u8]]) -> Result<KVVec<u8>> {
    let mut bytes = KVVec::new();
    for part in parts {
        bytes.extend_from_slice(part, GFP_KERNEL)?;
    }
    Ok(bytes)
}

/// Returns a repeating byte pattern whose period, 251, divides no usual packet length.
fn pattern(len: usize) -> Result<KVVec<u8>> {
    let mut bytes = KVVec::from_elem(0, len, GFP_KERNEL)?;
    (bytes.iter_mut().zip((1..=251).cycle())).for_each(|(byte, value)| *byte = value);
    Ok(bytes)
}

/// A packet with no headroom, whose bytes after the first `linear` are in single pages.
fn skb_of(bytes: &[u8], linear: usize) -> Result<Skb> {
    let linear = linear.min(bytes.len());
    let (paged, mut error) = (bytes.len() - linear, 0);
    // SAFETY: `error` is valid for writes.
    let raw = unsafe {
        bindings::alloc_skb_with_frags(linear, paged, 0, &mut error, bindings::GFP_KERNEL)
    };
    if raw.is_null() {
        return Err(ENOMEM);
    }
    // SAFETY: The packet is new, and has room for exactly these lengths.
    unsafe {
        let skb = Skb::from_raw(raw);
        bindings::skb_put(raw, linear as c_uint);
        (*raw).data_len = paged as c_uint;
        (*raw).len += paged as c_uint;
        let (from, len) = (bytes.as_ptr().cast(), bytes.len() as c_int);
        to_result(bindings::skb_store_bits(raw, 0, from, len)).map(|()| skb)
    }
}

fn bytes_of(skb: &Skb) -> Result<KVVec<u8>> {
    let mut bytes = KVVec::from_elem(0, skb.len() as usize, GFP_KERNEL)?;
    let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len() as c_int);
    // SAFETY: The packet is valid, and there is room for all of it.
    to_result(unsafe { bindings::skb_copy_bits(skb.as_raw(), 0, to, len) }).map(|()| bytes)
}

/// Shares the packet's data, as a retransmit queue or a tap would.
fn clone_of(skb: &Skb) -> Result<Skb> {
    // SAFETY: The packet is valid.
    let raw = unsafe { bindings::skb_clone(skb.as_raw(), bindings::GFP_KERNEL) };
    if raw.is_null() {
        return Err(ENOMEM);
    }
    // SAFETY: A clone is a new packet of ours.
    Ok(unsafe { Skb::from_raw(raw) })
}
