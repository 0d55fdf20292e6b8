// SPDX-License-Identifier: GPL-2.0

//! [`Packet`], an outgoing skb with the driver's state for it, and [`Backlog`], the software queue
//! in which packets wait before they are posted to a QP.

use crate::{
    budget::{Account, Budget},
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use dma_ext::{Gather, Offload};
use ipoib_proto::{
    backpressure::flow_queue,
    lane::flow_of_addresses,
    wire::{is_announcement, Header},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use net::{Skb, SkbQueue};
use sync_ext::now_ms;

/// An outgoing skb, which starts with its IPoIB [`Header`], and the driver's state for it.
pub(crate) struct Packet {
    pub(super) skb: Skb,
    /// The packet should be sent by RC if there is a connection.
    pub(super) prefers_rc: bool,
    /// The packet may have reached the peer once already, over a connection that then failed.
    pub(super) is_repeat: bool,
    /// The memory budget has admitted the packet once, so a later admission check does not drop it.
    pub(super) is_admitted: bool,
    /// The packet is not dropped for waiting long for a full send queue.
    pub(super) is_patient: bool,
    /// When the packet first entered a backlog.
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
            is_patient: false,
            held_since: None,
        }
    }

    /// Splits the packet for a stay in an [`SkbQueue`].
    pub(super) fn into_parts(self) -> (Skb, Cb) {
        let cb = Cb {
            prefers_rc: self.prefers_rc,
            is_repeat: self.is_repeat,
            is_admitted: self.is_admitted,
            is_patient: self.is_patient,
            held_since: self.held_since.unwrap_or_else(now_ms),
        };
        (self.skb, cb)
    }

    /// How long the packet has waited.
    pub(super) fn age(&self, now: Millis) -> Millis {
        now.saturating_sub(self.held_since.unwrap_or(now))
    }

    /// The queue in which the packet waits for a full send queue.
    pub(super) fn flow_queue(&self) -> usize {
        let Ok((header, packet)) = Header::ref_from_prefix(self.skb.linear()) else {
            return 0;
        };
        let flow = self.skb.known_flow();
        let flow = flow.unwrap_or_else(|| flow_of_addresses(header.ether_type(), packet));
        flow_queue(self.skb.priority(), flow, header.ether_type(), packet)
    }

    /// The memory that the skb takes.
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

    /// The size without the IPoIB header, which is the size that an MTU limits.
    #[inline]
    pub(super) fn ip_size(&self) -> u32 {
        self.skb.len().saturating_sub(Header::LEN as u32)
    }

    /// The size that the UD MTU limits. For a TSO packet this is the size of one segment.
    #[inline]
    pub(super) fn datagram_size(&self) -> u32 {
        match self.skb.is_gso().then(|| self.skb.offload()) {
            Some(Offload::Segmentation {
                header_len,
                payload_len,
            }) => u32::from(header_len)
                .saturating_add(payload_len.into())
                .saturating_sub(Header::LEN as u32),
            _ => self.ip_size(),
        }
    }
}

/// The fields of a [`Packet`] other than the skb, as kept in `skb->cb` while the packet waits.
#[derive(Clone, Copy)]
pub(super) struct Cb {
    prefers_rc: bool,
    is_repeat: bool,
    is_admitted: bool,
    is_patient: bool,
    held_since: Millis,
}

impl Cb {
    pub(super) fn into_packet(self, skb: Skb) -> Packet {
        Packet {
            skb,
            prefers_rc: self.prefers_rc,
            is_repeat: self.is_repeat,
            is_admitted: self.is_admitted,
            is_patient: self.is_patient,
            held_since: Some(self.held_since),
        }
    }
}

/// A backlog: a FIFO of packets that the driver has accepted but cannot post to a QP yet.
///
/// Each packet has a `T` beside it, such as the address that it goes to. The packets' memory counts
/// against the port's [`Budget`]. A backlog has no lock of its own. Its owner's lock guards it: the
/// lane's transmit lock in a `NeighTx`, and a spinlock in `UdTx`, `Handoff` and `PmtuQueue`.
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

    /// The memory that the waiting packets take.
    pub(super) fn bytes(&self) -> usize {
        self.account.held()
    }

    /// Appends `packet`, or drops it if it would take the backlog past `limit` bytes or the port
    /// past its cap.
    pub(super) fn push(&mut self, packet: Packet, to: T, limit: usize) -> Result<(), Counter> {
        let size = packet.truesize();
        if self.bytes().saturating_add(size) > limit {
            return Err(Counter::DropQueueFull.discard(packet.skb));
        }
        or_discard!(self.account.charge(size), packet.skb);
        let (skb, cb) = packet.into_parts();
        self.packets.queue_tail(skb, (cb, to));
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<(Packet, T)> {
        let (skb, (cb, to)) = self.packets.dequeue()?;
        let packet = cb.into_packet(skb);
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

    /// Moves all packets, with their charge, to a new backlog.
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

    /// Tells the budget whether the neighbour that these packets are for is stuck.
    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.account.set_stuck(is_stuck);
    }

    /// Orphans the waiting skbs, so that their sockets can send to other neighbours.
    pub(super) fn orphan_all(&mut self) {
        self.packets.orphan_all();
    }
}
