// SPDX-License-Identifier: GPL-2.0

//! Outgoing packets, and the queue in which they wait for anything but the adapter.

use crate::{
    budget::{Account, Budget},
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use dma_ext::{Gather, Offload};
use ipoib_proto::{
    wire::{is_announcement, Header},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use net::{Skb, SkbQueue};
use sync_ext::now_ms;

/// A packet that starts with its [`Header`].
pub(crate) struct Packet {
    pub(super) skb: Skb,
    pub(super) prefers_rc: bool,
    /// It may have arrived once already, over a connection that then failed.
    pub(super) is_repeat: bool,
    /// Its destination has had room for it, so it is not dropped for want of that later.
    pub(super) is_admitted: bool,
    /// When it first had to wait.
    held_since: Option<Millis>,
}

impl Packet {
    #[inline]
    pub(crate) fn new(skb: Skb, prefers_rc: bool) -> Self {
        Self {
            skb,
            prefers_rc,
            is_repeat: false,
            is_admitted: false,
            held_since: None,
        }
    }

    /// The memory that it takes.
    #[inline]
    pub(super) fn truesize(&self) -> usize {
        self.skb.truesize() as usize
    }

    /// Whether this ARP, neighbour discovery or DHCP packet expects an answer.
    #[cold]
    pub(crate) fn is_question(&self) -> bool {
        Header::ref_from_prefix(self.skb.linear())
            .is_ok_and(|(header, packet)| !is_announcement(header.ether_type(), packet))
    }

    /// The size that an MTU limits.
    #[inline]
    pub(super) fn ip_size(&self) -> u32 {
        self.skb.len().saturating_sub(Header::LEN as u32)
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

/// The rest of a [`Packet`], as it is kept in `skb->cb` while the packet waits.
struct Cb {
    prefers_rc: bool,
    is_repeat: bool,
    is_admitted: bool,
    held_since: Millis,
}

/// Packets that wait, each with a `T` that says where it goes. Their memory counts against the
/// port's [`Budget`].
pub(crate) struct Backlog<T = ()> {
    packets: SkbQueue<(Cb, T)>,
    account: Account,
}

impl<T> Backlog<T> {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            packets: SkbQueue::default(),
            account: Account::new(budget),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.packets.len()
    }

    /// The memory that its packets take.
    pub(super) fn bytes(&self) -> usize {
        self.account.held()
    }

    /// Drops `packet` if it would take the backlog past `limit` bytes, or the port past its cap.
    pub(super) fn push(&mut self, packet: Packet, to: T, limit: usize) -> Result<(), Counter> {
        let size = packet.truesize();
        if self.bytes().saturating_add(size) > limit {
            return Err(Counter::DropQueueFull.discard(packet.skb));
        }
        or_discard!(self.account.charge(size), packet.skb);
        let cb = Cb {
            prefers_rc: packet.prefers_rc,
            is_repeat: packet.is_repeat,
            is_admitted: packet.is_admitted,
            held_since: packet.held_since.unwrap_or_else(now_ms),
        };
        self.packets.queue_tail(packet.skb, (cb, to));
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<(Packet, T)> {
        let (skb, (cb, to)) = self.packets.dequeue()?;
        let packet = Packet {
            skb,
            prefers_rc: cb.prefers_rc,
            is_repeat: cb.is_repeat,
            is_admitted: cb.is_admitted,
            held_since: Some(cb.held_since),
        };
        self.account.uncharge(packet.truesize());
        self.account.settle();
        Some((packet, to))
    }

    /// Drops all packets, and counts them under `cause`.
    pub(crate) fn purge(&mut self, cause: Counter, stats: &Stats) {
        while let Some((packet, _)) = self.pop() {
            stats.count_drop(cause, packet.skb);
        }
    }

    /// How long the first packet has waited.
    pub(super) fn age(&mut self, now: Millis) -> Option<Millis> {
        let (cb, _) = self.packets.front()?;
        Some(now.saturating_sub(cb.held_since))
    }

    pub(super) fn take(&mut self) -> Self {
        Self {
            packets: mem::take(&mut self.packets),
            account: self.account.take(),
        }
    }

    pub(super) fn append(&mut self, later: Self) {
        self.account.merge(later.account);
        self.packets.splice_tail(later.packets);
    }

    /// Says whether the packets' destination is stuck.
    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.account.set_stuck(is_stuck);
    }

    /// Gives the sockets their credit back, so that they can send to other destinations.
    pub(super) fn release_senders(&mut self) {
        self.packets.orphan_all();
    }
}
