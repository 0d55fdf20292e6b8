// SPDX-License-Identifier: GPL-2.0

//! Packets that wait for a path, a join, a connection, or room on one.

use super::fifo::Fifo;
use crate::statistics::Counter;
use dma_ext::{Gather, Offload};
use ipoib_proto::{wire::Header, Millis};
use kernel::sync::atomic::{Atomic, Relaxed};
use net::Skb;
use sync_ext::now_ms;

/// The memory that one destination's packets may take on one lane: 64 of the largest, each in an
/// allocation of twice its size.
const BACKLOG_LIMIT: usize = 9 << 20;

/// The memory that all of an interface's backlogs may take.
const TOTAL_LIMIT: usize = 64 << 20;

/// A packet that starts with its [`Header`].
pub(crate) struct Packet {
    pub(super) skb: Skb,
    pub(super) prefers_rc: bool,
    /// When it first had to wait.
    held_since: Option<Millis>,
}

impl Packet {
    #[inline]
    pub(crate) fn new(skb: Skb, prefers_rc: bool) -> Self {
        Self {
            skb,
            prefers_rc,
            held_since: None,
        }
    }

    /// The size that an MTU limits.
    #[inline]
    pub(super) fn ip_size(&self) -> u32 {
        self.skb.size().saturating_sub(Header::LEN as u32)
    }

    /// The same on UD, where the adapter may cut it into segments.
    #[inline]
    pub(super) fn datagram_size(&self) -> u32 {
        match self.skb.offload() {
            Offload::Segmentation {
                header_len,
                payload_len,
            } => u32::from(header_len)
                .saturating_add(payload_len.into())
                .saturating_sub(Header::LEN as u32),
            _ => self.ip_size(),
        }
    }
}

/// The bytes in all of an interface's backlogs.
pub(super) struct Total(Atomic<usize>);

impl Total {
    pub(super) const fn zero() -> Self {
        Self(Atomic::new(0))
    }
}

pub(super) struct Backlog {
    /// Each packet, with the bytes that it was charged.
    packets: Fifo<(Packet, usize)>,
    bytes: usize,
}

impl Backlog {
    pub(super) const fn new() -> Self {
        Self {
            packets: Fifo::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// A backlog may be no larger than what all of them leave free, so that dead peers cannot take
    /// the room that a new one needs.
    pub(super) fn push(&mut self, mut packet: Packet, total: &Total) -> Result<(), Counter> {
        let charge = packet.skb.footprint() as usize;
        let bytes = self.bytes.saturating_add(charge);
        if bytes > BACKLOG_LIMIT.min(TOTAL_LIMIT.saturating_sub(total.0.load(Relaxed))) {
            return Err(Counter::DropQueueFull.discard(packet.skb));
        }
        packet.held_since.get_or_insert_with(now_ms);
        self.packets
            .push((packet, charge))
            .map_err(|(packet, _)| Counter::DropNoMemory.discard(packet.skb))?;
        self.bytes = bytes;
        total.0.add(charge, Relaxed);
        Ok(())
    }

    pub(super) fn pop(&mut self, total: &Total) -> Option<Packet> {
        let (packet, charge) = self.packets.pop()?;
        self.bytes = self.bytes.saturating_sub(charge);
        total.0.fetch_sub(charge, Relaxed);
        Some(packet)
    }

    /// How long the first packet has waited.
    pub(super) fn age(&mut self, now: Millis) -> Option<Millis> {
        let (packet, _) = self.packets.front()?;
        Some(now.saturating_sub(packet.held_since?))
    }

    pub(super) fn take(&mut self) -> Self {
        core::mem::replace(self, Self::new())
    }

    pub(super) fn append(&mut self, later: Self) {
        self.bytes = self.bytes.saturating_add(later.bytes);
        self.packets.append(later.packets);
    }

    /// Gives the sockets their credit back, so that they can send to other destinations.
    pub(super) fn release_senders(&mut self) {
        self.packets.for_each(|(packet, _)| packet.skb.orphan());
    }
}
