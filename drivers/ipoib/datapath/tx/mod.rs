// SPDX-License-Identifier: GPL-2.0

//! Sending under one lane's transmit lock, with one doorbell for each queue pair at the end.

mod csum;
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
use ipoib_proto::wire::LinkAddress;
use kernel::sync::{atomic::Relaxed, Arc};
use net::{Skb, TxQueue};
use rdma::UdDest;
use sync_ext::PendingSet;

pub(crate) struct TxCtx<'a> {
    pub(super) datapath: &'a Datapath,
    pub(crate) lane: &'a Lane,
    pub(super) queue: &'a TxQueue<'a>,
    /// The stack has promised another packet, so the doorbells can wait for that.
    more: Cell<bool>,
}

impl<'a> TxCtx<'a> {
    #[inline]
    pub(crate) fn new(datapath: &'a Datapath, queue: &'a TxQueue<'a>, more: bool) -> Option<Self> {
        Some(Self {
            datapath,
            lane: datapath.lane(queue.index())?,
            queue,
            more: Cell::new(more),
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

    #[inline(always)]
    fn neigh(&self, address: &LinkAddress) -> Result<&'a Neigh, Counter> {
        // A peer's address is in its canonical form but for the flags.
        match self.datapath.peers.get(address, self.queue.section()) {
            Some(peer) => Ok(peer),
            None => self.find_or_add(*address),
        }
    }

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

    /// Sends a packet from the stack, or keeps it until it can be sent.
    #[inline(always)]
    pub(crate) fn submit(&self, address: &LinkAddress, packet: Packet) -> Result<(), Counter> {
        let to = or_discard!(self.neigh(address), packet.skb);
        to.note_flags(address);
        let mut tx = or_discard!(to.tx(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        tx.count_packet();
        tx.submit(packet, to, self)
    }

    /// The same for one that another lane, or a destination that is gone, has had.
    pub(super) fn resubmit(&self, address: &LinkAddress, packet: Packet) -> Result<(), Counter> {
        let to = or_discard!(self.neigh(address), packet.skb);
        let mut tx = or_discard!(to.tx(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        tx.submit(packet, to, self)
    }

    /// Notes ARP, neighbour discovery or DHCP. If it `heralds_rc`, a connection is begun.
    #[cold]
    pub(crate) fn note_discovery(&self, address: LinkAddress, heralds_rc: bool) {
        // On failure, so does the packet itself, and is counted.
        if let Ok(neigh) = self.find_or_add(address) {
            if let Some(mut tx) = neigh.tx(self.queue) {
                tx.note_discovery(heralds_rc, neigh, self);
            }
        }
    }

    /// Hands a packet that fits the UD MTU to the outbox.
    ///
    /// One that `is_fallback` for RC never stops the queue, or a dead peer could hold up the others.
    #[inline]
    pub(super) fn send_ud(
        &self,
        mut skb: Skb,
        target: &Arc<UdDest>,
        is_fallback: bool,
        is_last: bool,
    ) -> Result<(), Counter> {
        let (shared, size) = (self.shared(), skb.len());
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
        result.map(|()| shared.stats.count_sent(self.queue.index(), size))
    }

    /// Has the stack hold packets back until the lane's next send completion, or the next sweep.
    /// One packet then gets in for each that leaves, and no peer can keep the queue stopped.
    pub(super) fn throttle(&self) {
        self.queue.stop();
        self.more.set(false);
        self.lane.is_throttled.store(true, Relaxed);
        self.datapath.reap_pending.set(&self.shared().worker);
    }

    #[inline]
    pub(super) fn unthrottle(&self) {
        if self.lane.is_throttled.load(Relaxed) {
            self.lane.is_throttled.store(false, Relaxed);
            self.shared().device.tx_wake_queue(self.queue.index());
        }
    }

    /// Empties a set of connections' slots, and passes the way of each to `visit`.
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

    /// Rings the doorbells that were put off, unless another packet follows.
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
