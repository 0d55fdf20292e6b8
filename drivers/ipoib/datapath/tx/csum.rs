// SPDX-License-Identifier: GPL-2.0

//! Transmit checksums: whether the adapter, the driver or nobody finishes the checksum of a
//! `CHECKSUM_PARTIAL` skb.

use crate::{shared::Shared, stats::Counter};
use ipoib_proto::wire::{ChecksumPlace, Features, Header, IPV4};
use kernel::prelude::*;
use net::Skb;

/// The packet's EtherType, if its checksum is unfinished and is that of plain TCP or UDP.
#[inline]
fn plain_kind(skb: &Skb) -> Option<u16> {
    let (start, offset) = skb.csum_partial()?;
    let (header, packet) = Header::ref_from_prefix(skb.linear()).ok()?;
    let place = ChecksumPlace::of(header.ether_type(), packet)?;
    (start.checked_sub(Header::LEN) == Some(place.start.into()) && offset == place.offset.into())
        .then_some(header.ether_type())
}

/// Finishes the checksum in software, unless the adapter will compute it on the UD QP.
#[inline]
pub(super) fn prepare_for_ud(skb: &mut Skb, shared: &Shared) -> Result<(), Counter> {
    if skb.is_gso() || (shared.offloads_sends && plain_kind(skb) == Some(IPV4)) {
        return Ok(());
    }
    skb.checksum_help().map_err(Counter::from)
}

/// Whether a packet may cross a connection with these `features` with no checksum to protect it.
#[inline(always)]
pub(super) fn may_skip(skb: &Skb, features: Features) -> bool {
    features.has(Features::UNFINISHED_CHECKSUMS) && skb.is_local()
}

/// Finishes the checksum in software, unless it may stay unfinished on this connection.
///
/// It may if both ends have agreed to that, in `features`, and the packet is plain TCP or UDP that
/// this host has generated. The IPoIB header then tells the peer.
#[inline(always)]
pub(super) fn prepare_for_rc(skb: &mut Skb, features: Features) -> Result<(), Counter> {
    let stays_unfinished = may_skip(skb, features) && plain_kind(skb).is_some();
    if !stays_unfinished {
        skb.checksum_help().map_err(Counter::from)?;
    }
    match features.has(Features::MARKS) {
        // Always set or clear the mark, since a raw frame may have anything in the header's
        // reserved bytes.
        true => mark(skb, stays_unfinished),
        false => Ok(()),
    }
}

/// Clears the mark that [`prepare_for_rc`] may have set, for a packet that will take another route.
pub(super) fn withdraw(skb: &mut Skb) -> Result<(), Counter> {
    mark(skb, false)
}

/// Sets or clears the unfinished-checksum mark in the IPoIB header.
#[inline(always)]
fn mark(skb: &mut Skb, is_unfinished: bool) -> Result<(), Counter> {
    let (old, _) = Header::read_from_prefix(skb.linear()).map_err(|_| Counter::DropMalformed)?;
    let new = old.with_unfinished_checksum(is_unfinished);
    if new == old {
        return Ok(());
    }
    skb.pull(Header::LEN)
        .and_then(|()| skb.push(new.as_bytes()))
        .map_err(Counter::from)
}
