// SPDX-License-Identifier: GPL-2.0

//! The transmit path.
//!
//! This file has [`TxCtx`], which looks up a packet's neighbour under one lane's transmit lock and
//! rings each QP's doorbell once at the end of an `xmit_more` batch. [`route`] chooses the
//! transport for the packet. [`rc`] and [`ud`] are the two transports, and both post through
//! [`ring`]. [`queue`] and [`flows`] hold the packets that must wait, [`handoff`] moves packets
//! between lanes, [`frag`] handles those that exceed an MTU, and [`csum`] finishes checksums.

mod csum;
mod flows;
mod frag;
mod handoff;
mod queue;
mod rc;
mod ring;
mod route;
mod ud;

pub(super) use frag::PmtuQueue;
pub(super) use handoff::Handoff;
pub(crate) use queue::Packet;
pub(crate) use rc::RcTx;
pub(crate) use ring::TxRing;
pub(crate) use route::{NeighTx, UdRoute};
pub(crate) use ud::{UdRing, UdTxHealth};
pub(super) use ud::{UdTx, Waiter};

use super::{neigh::Neigh, Datapath, Lane};
use crate::{
    shared::Shared,
    stats::{or_discard, Counter, Stats},
};
use core::cell::Cell;
use dma_ext::{Gather, Offload};
use ipoib_proto::{
    backpressure::{Sharing, CONTROL_PRIORITY},
    wire::{Header, LinkAddress},
    Millis,
};
use kernel::sync::{
    atomic::{Full, Relaxed},
    Arc,
};
use net::{Gso, GsoKind, Skb, TxQueue};
use rdma::UdDest;
use sync_ext::PendingSet;

/// The context for sending on one lane. It exists only while that lane's transmit lock is held.
///
/// `ndo_start_xmit` creates one on its stack for each packet, and NAPI and the worker get one from
/// [`Datapath::with_tx_ctx`]. Its creator must end it with [`TxCtx::finish`].
pub(crate) struct TxCtx<'a> {
    pub(super) datapath: &'a Datapath,
    pub(crate) lane: &'a Lane,
    pub(super) queue: &'a TxQueue<'a>,
    /// The stack has promised another packet (`xmit_more`), so doorbells can be deferred.
    more: Cell<bool>,
    /// The packet has just come from this lane's qdisc, so stopping the queue holds its flow back.
    pub(super) is_from_stack: bool,
}

impl<'a> TxCtx<'a> {
    /// `more` is `xmit_more` in `ndo_start_xmit`, and `None` elsewhere.
    #[inline]
    pub(crate) fn new(
        datapath: &'a Datapath,
        queue: &'a TxQueue<'a>,
        more: Option<bool>,
    ) -> Option<Self> {
        Some(Self {
            datapath,
            lane: datapath.lane(queue.index())?,
            queue,
            more: Cell::new(more == Some(true)),
            is_from_stack: more.is_some(),
        })
    }

    #[inline]
    pub(super) fn shared(&self) -> &'a Shared {
        &self.datapath.shared
    }

    #[inline]
    pub(super) fn stats(&self) -> &'a Stats {
        &self.datapath.shared.stats
    }

    #[inline]
    pub(super) fn has_more(&self) -> bool {
        self.more.get()
    }

    /// Looks up the neighbour for a packet's address, and creates it if there is none.
    #[inline(always)]
    fn neigh(&self, address: &LinkAddress) -> Result<&'a Neigh, Counter> {
        // Try the peers first, with the address as it is. A unicast address differs from its
        // canonical form only in the flags, which the lookup ignores.
        match self.datapath.peers.get(address, self.queue.section()) {
            Some(peer) => Ok(peer),
            None => self.find_or_add(*address),
        }
    }

    /// The slow path of [`TxCtx::neigh`], for groups and new peers. If a solicited-node group
    /// cannot be added, the broadcast group is used instead.
    #[inline(never)]
    fn find_or_add(&self, address: LinkAddress) -> Result<&'a Neigh, Counter> {
        let address = address.canonical(&self.datapath.broadcast);
        let table = self.datapath.table(&address);
        if let Some(neigh) = table.get(&address, self.queue.section()) {
            return Ok(neigh);
        }
        let address = match table.add(address, true, self.shared()) {
            Err(_) if address.gid.is_solicited_node() => {
                LinkAddress::group(self.datapath.broadcast)
            }
            result => result.map(|()| address)?,
        };
        table
            .get(&address, self.queue.section())
            .ok_or(Counter::DropNoMemory)
    }

    /// Sends a packet from the stack, or keeps it until it can be sent. Only a packet that
    /// `is_data` makes its destination count as a user of the transmit queue.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        address: &LinkAddress,
        packet: Packet,
        is_data: bool,
    ) -> Result<(), Counter> {
        let to = or_discard!(self.neigh(address), packet.skb);
        to.note_flags(address);
        if self.lane.last_ready.load(Relaxed) != to.id() && is_data {
            self.note_ready(to, packet.skb.priority());
        }
        let mut tx = or_discard!(to.tx(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        tx.count_packet();
        tx.submit(packet, to, self)
    }

    /// Like [`TxCtx::submit`], for a packet that was submitted before: on another lane, or to a
    /// neighbour that has since been removed.
    pub(super) fn resubmit(&self, address: &LinkAddress, packet: Packet) -> Result<(), Counter> {
        let to = or_discard!(self.neigh(address), packet.skb);
        let mut tx = or_discard!(to.tx(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        tx.submit(packet, to, self)
    }

    /// Notes an outgoing ARP, neighbour discovery or DHCP packet. If it `heralds_rc`, the worker is
    /// asked for a connection.
    #[cold]
    pub(crate) fn note_discovery(&self, address: LinkAddress, heralds_rc: bool) {
        // A failure is ignored here: submitting the packet then fails too, and counts the drop.
        if let Ok(neigh) = self.find_or_add(address) {
            if let Some(mut tx) = neigh.tx(self.queue) {
                tx.note_discovery(heralds_rc, neigh, self);
            }
        }
    }

    /// Whether the adapter can cut this GSO packet into datagrams. It knows only plain TCP over IPv4.
    fn cuts_on_ud(&self, packet: &Packet) -> bool {
        let is_plain =
            |gso: Gso| gso.kind == GsoKind::TcpV4 && !gso.has_ecn && gso.tunnel.is_none();
        self.shared().offloads_sends
            && packet.skb.gso(Header::LEN).is_some_and(is_plain)
            && packet.datagram_size() <= self.datapath.ud_mtu()
    }

    /// Passes a packet that fits the UD MTU to the [`UdTx`]. The doorbell is deferred unless the
    /// packet `is_last` and the stack has no more.
    ///
    /// A packet that `is_fallback` for RC never stops the transmit queue, because a dead peer could
    /// then hold up all other peers.
    #[inline]
    pub(super) fn send_ud(
        &self,
        mut skb: Skb,
        target: &Arc<UdDest>,
        is_fallback: bool,
        is_last: bool,
    ) -> Result<(), Counter> {
        let (shared, size) = (self.shared(), skb.len());
        let offload = skb.is_gso().then(|| skb.offload());
        or_discard!(csum::prepare_for_ud(&mut skb, shared), skb);
        let mut ud_tx = self.datapath.ud_tx.lock();
        let result = ud_tx.push(skb, target.clone(), is_fallback, shared);
        if !is_fallback && ud_tx.push_back_on(self.queue) {
            self.more.set(false);
        }
        let defers = !is_last || self.has_more();
        if !defers {
            ud_tx.post(shared);
        }
        self.datapath.reap_pending.set(&shared.worker);
        drop(ud_tx);
        self.lane.has_deferred_datagrams.store(defers, Relaxed);
        result?;
        let lane = self.queue.index();
        shared.stats.count_sent(lane, size);
        if let Some(Offload::Segmentation {
            header_len,
            payload_len,
        }) = offload
        {
            let payload = size.saturating_sub(header_len.into());
            let segments = payload.div_ceil(payload_len.max(1).into());
            shared
                .stats
                .count_sent_segments(lane, segments, header_len.into());
        }
        Ok(())
    }

    /// Runs `visit` on the lane's [`Sharing`], with the time for it.
    pub(super) fn with_sharing<R>(
        &self,
        visit: impl FnOnce(&mut Sharing, Millis) -> R,
    ) -> Option<R> {
        let mut sharing = self.lane.sharing.get(self.queue)?;
        Some(visit(&mut sharing, self.datapath.ticked_at.load(Relaxed)))
    }

    #[inline(never)]
    fn note_ready(&self, to: &Neigh, priority: u32) {
        if to.address.is_multicast() && priority == CONTROL_PRIORITY {
            // The kernel's IGMP and MLD reports are no reason to keep the queue open.
            return;
        }
        self.lane.last_ready.store(to.id(), Relaxed);
        self.with_sharing(|sharing, now| sharing.note_ready(to.id(), now));
    }

    /// Notes that the connection to `to` is full. Returns whether the queue may be stopped for it.
    pub(super) fn note_full(&self, to: &Neigh) -> bool {
        self.with_sharing(|sharing, now| sharing.note_full(to.id(), now)) == Some(true)
    }

    /// Stops the transmit queue until RC sends have completed on the lane, or until a reap tick.
    /// No peer that is silent can put that off for more than four ticks.
    pub(super) fn throttle(&self) {
        self.queue.stop();
        self.more.set(false);
        self.lane.is_throttled.store(true, Relaxed);
        self.datapath.reap_pending.set(&self.shared().worker);
    }

    /// Has the worker call [`TxCtx::unthrottle`] soon.
    pub(super) fn request_early_wake(&self) {
        self.lane.wakes_early.store(true, Relaxed);
        if !self.datapath.has_early_wake.xchg(true, Full) {
            self.shared().worker.wake();
        }
    }

    /// Wakes the transmit queue if [`TxCtx::throttle`] has stopped it.
    #[inline]
    pub(super) fn unthrottle(&self) {
        if self.lane.is_throttled.load(Relaxed) {
            self.lane.is_throttled.store(false, Relaxed);
            self.shared().device.tx_wake_queue(self.queue.index());
        }
    }

    /// Empties a set of connection slots, and calls `visit` with the [`NeighTx`] and the neighbour
    /// of each connection.
    pub(super) fn drain(&self, set: &PendingSet, mut visit: impl FnMut(&mut NeighTx, &Neigh)) {
        let Some(slots) = self.lane.slots.get(self.queue) else {
            return;
        };
        set.drain(|slot| {
            if let Some(Some(neigh)) = slots.get(slot) {
                if let Some(mut tx) = neigh.tx(self.queue) {
                    visit(&mut tx, neigh);
                }
            }
        });
    }

    /// Rings the deferred doorbells, unless the stack has promised another packet.
    #[inline(always)]
    pub(crate) fn finish(self) {
        let owes = !self.lane.deferred.is_empty() || self.lane.has_deferred_datagrams.load(Relaxed);
        if owes && !self.has_more() {
            self.post_deferred();
        }
    }

    #[inline(never)]
    fn post_deferred(&self) {
        self.drain(&self.lane.deferred, |tx, neigh| tx.post(neigh, self));
        if self.lane.has_deferred_datagrams.load(Relaxed) {
            self.lane.has_deferred_datagrams.store(false, Relaxed);
            self.datapath.ud_tx.lock().post(self.shared());
        }
    }
}
