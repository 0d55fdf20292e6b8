// SPDX-License-Identifier: GPL-2.0

//! Building the skb for a received message, and passing it to the stack.

use crate::{
    datapath::gso,
    stats::{Counter, Stats},
};
use core::mem;
use ipoib_proto::wire::{
    ChecksumPlace, Features, GsoHeader, GsoLayout, HardHeader, Header, Outline,
};
use kernel::{page::PAGE_SIZE, prelude::*};
use net::{DropReason, Napi, PacketType, PagePool, RxSkb};

/// A packet up to this size is copied, which costs less than replacing its page.
///
/// A socket is charged for the whole page, so with large pages all datagrams are copied. A default
/// socket would otherwise hold only three.
const COPY_LIMIT: usize = if PAGE_SIZE > 4096 { PAGE_SIZE / 4 } else { 256 };

/// A completed receive: the fields of its CQE, and its buffer.
pub(super) type Message<'a> = rdma::Message<'a, PagePool>;

fn no_memory(_: Error) -> Counter {
    Counter::ReceiveNoMemory
}

/// Appends the bytes of `message` from `start` on to `packet`, in their own pages.
#[inline(always)]
fn add_pages(packet: &mut RxSkb<'_>, message: Message<'_>, mut start: usize) -> Result {
    let add = |(page, end)| packet.add_rx_frag(page, mem::take(&mut start), end);
    message.into_pages().try_for_each(add)
}

/// Builds an skb from the frame that starts at `offset` of `message`, and passes it to the stack.
/// Returns the packet's size without the IPoIB header.
///
/// `connection` has the features of the connection that it came by, and is `None` on UD.
#[inline(always)]
pub(super) fn deliver(
    napi: &mut Napi<'_>,
    message: Message<'_>,
    offset: usize,
    packet_type: PacketType,
    connection: Option<Features>,
) -> Result<usize, Counter> {
    let frame = message.head().get(offset..);
    let parts = frame.and_then(|frame| Header::read_from_prefix(frame).ok());
    let (header, head) = parts.ok_or(Counter::ReceiveLengthError)?;
    // The header was read successfully, so neither operation can wrap.
    let start = offset.wrapping_add(Header::LEN);
    let size = message.size().wrapping_sub(start);
    // Skip GRO only for a lone packet that fits its first buffer. For a large packet, GRO's single
    // pass over the checksum saves more than GRO costs.
    let skips_gro = message.is_alone && head.len() == size;
    let leaves_checksums = connection.is_some_and(|it| it.has(Features::UNFINISHED_CHECKSUMS));
    let place = match leaves_checksums && header.has_unfinished_checksum() {
        true => ChecksumPlace::of(header.ether_type(), head),
        false => None,
    };
    let header = place.map_or(header, |_| header.with_unfinished_checksum(false));
    let (link_header, has_good_checksums) =
        (HardHeader::received(header), message.has_good_checksums);
    // All of UD's flows share one poll, where GRO would hold only eight of them without a hash.
    let hash = |outline: Outline| outline.flow_hash.filter(|_| connection.is_none());
    let (mut packet, mut result);
    // A head this short is the whole packet, and a longer one spares the parser its bounds checks.
    if head.len() <= COPY_LIMIT {
        packet = napi
            .alloc_skb(link_header.as_bytes(), head)
            .map_err(no_memory)?;
        packet.set_hash(hash(Outline::of(header.ether_type(), head)));
        if !has_good_checksums && place.is_none() {
            packet.set_csum_complete();
        }
        result = Ok(());
    } else {
        let outline = Outline::of(header.ether_type(), head);
        let least = place.map_or(0, ChecksumPlace::end);
        let copied = head.get(..outline.headers_len.max(least)).unwrap_or(head);
        let (rest, end) = (start.wrapping_add(copied.len()), message.size());
        if !outline.is_sctp && Napi::can_build_skb(HardHeader::LEN, &(start..rest), end) {
            let page = message
                .into_first_page()
                .ok_or(Counter::ReceiveLengthError)?;
            packet = napi
                .build_skb(link_header.as_bytes(), page, start..rest, end)
                .map_err(no_memory)?;
            result = Ok(());
        } else {
            packet = napi
                .alloc_skb(link_header.as_bytes(), copied)
                .map_err(no_memory)?;
            result = add_pages(&mut packet, message, rest);
        }
        if outline.is_sctp {
            // SCTP would make this copy too, but go on counting the freed pages. Its socket's
            // backlog would then overflow much sooner.
            packet.linearize();
        }
        packet.set_hash(hash(outline));
    }
    if let Some(place) = place {
        result = result.and(packet.partial_csum_set(place.start, place.offset));
    } else if has_good_checksums {
        packet.set_csum_unnecessary();
    }
    if result.is_err() {
        packet.free_reason(DropReason::DevHdr);
        return Err(Counter::ReceiveLengthError);
    }
    packet.deliver(header.ether_type(), packet_type, skips_gro);
    Ok(size)
}

/// Checks a message that should be a GSO packet, and passes it to the stack as one. Returns the
/// packet's size and layout. `features` are those of its connection.
pub(super) fn deliver_gso(
    napi: &mut Napi<'_>,
    message: Message<'_>,
    features: Features,
    stats: &Stats,
) -> Result<(usize, GsoLayout), Counter> {
    let (header, head) =
        GsoHeader::read_from_prefix(message.head()).map_err(|_| Counter::GsoMalformed)?;
    let size = message.size().saturating_sub(GsoHeader::LEN);
    let layout = header.layout(head, size).ok_or(Counter::GsoMalformed)?;
    let copied = head.get(..layout.headers_len.into()).unwrap_or(head);
    let start = GsoHeader::LEN.saturating_add(copied.len());
    let link_header = HardHeader::received(Header::new(header.ether_type()));
    let mut packet = napi
        .alloc_skb(link_header.as_bytes(), copied)
        .map_err(no_memory)?;
    let built = add_pages(&mut packet, message, start)
        .and_then(|()| packet.set_gso(&gso::skb_state(&layout)));
    if built.is_err() {
        packet.free_reason(DropReason::DevHdr);
        return Err(Counter::GsoMalformed);
    }
    // The stack verifies no checksum of such a packet, so this one stands for them all.
    let is_exempt = header.checksum == [0; 2] && features.has(Features::UNFINISHED_CHECKSUMS);
    if !is_exempt && packet.checksum_after(header.as_bytes()) != [0; 2] {
        packet.free_reason(DropReason::Checksum);
        return Err(Counter::GsoChecksum);
    }
    if features.has(Features::UNFINISHED_CHECKSUMS) {
        packet.shun_fraglist_gro();
    }
    if packet.deliver_gso(header.ether_type()).map_err(no_memory)? {
        stats.count(Counter::GsoSegmentedOnReceipt);
    }
    Ok((size, layout))
}
