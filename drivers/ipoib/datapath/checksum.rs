// SPDX-License-Identifier: GPL-2.0

//! Who finishes the checksum of a packet that the stack has left to us.

use crate::{common::Common, statistics::Counter};
use ipoib_proto::wire::{ChecksumPlace, Header};
use kernel::prelude::*;
use net::Skb;

fn reason(error: Error) -> Counter {
    match error {
        ENOMEM => Counter::DropNoMemory,
        _ => Counter::DropMalformed,
    }
}

/// Finishes it, unless the UD queue pair will.
#[inline]
pub(super) fn prepare_for_ud(skb: &mut Skb, common: &Common) -> Result<(), Counter> {
    let is_offloaded =
        || skb.needs_segmentation() || (common.offloads_sends && skb.suits_hardware_checksum());
    if !skb.needs_offload() || is_offloaded() {
        return Ok(());
    }
    skb.finish_checksum().map_err(reason)
}

/// Finishes it, unless the connection `has_agreement` and this host has made the packet.
#[inline]
pub(super) fn prepare_for_rc(skb: &mut Skb, has_agreement: bool) -> Result<(), Counter> {
    if !has_agreement {
        return skb.finish_checksum().map_err(reason);
    }
    let header = header(skb)?;
    let place = skb.own_unfinished_checksum().and_then(|(start, offset)| {
        ChecksumPlace::new(header.ether_type(), start.checked_sub(Header::LEN)?, offset)
    });
    if place.is_none() {
        skb.finish_checksum().map_err(reason)?;
    }
    // A raw frame may have anything in the header's reserved bytes.
    rewrite(skb, header, place)
}

/// Undoes [`prepare_for_rc`], for a packet that will take another route.
pub(super) fn withdraw(skb: &mut Skb) -> Result<(), Counter> {
    rewrite(skb, header(skb)?, None)
}

#[inline]
fn header(skb: &Skb) -> Result<Header, Counter> {
    let (header, _) = Header::read_from_prefix(skb.linear()).map_err(|_| Counter::DropMalformed)?;
    Ok(header)
}

#[inline]
fn rewrite(skb: &mut Skb, old: Header, place: Option<ChecksumPlace>) -> Result<(), Counter> {
    let new = old.with_checksum_place(place);
    if new == old {
        return Ok(());
    }
    skb.strip(Header::LEN)
        .and_then(|()| skb.prepend(new.as_bytes()))
        .map_err(reason)
}
