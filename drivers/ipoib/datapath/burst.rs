// SPDX-License-Identifier: GPL-2.0

//! Sending under one lane's transmit lock, with one doorbell for each queue pair at the end.

use super::{
    backlog::Packet,
    checksum,
    destination::Destination,
    link::{Lane, Link},
    way::Way,
};
use crate::{
    common::Common,
    statistics::{or_discard, Counter, Statistics},
};
use core::cell::Cell;
use ipoib_proto::wire::LinkAddress;
use kernel::sync::{atomic::Relaxed, Arc};
use net::{Skb, TxQueue};
use rdma::UdDest;
use sync_ext::PendingSet;

pub(crate) struct Burst<'a> {
    pub(super) link: &'a Link,
    pub(super) lane: &'a Lane,
    pub(super) queue: &'a TxQueue<'a>,
    /// The stack has promised another packet, so the doorbells can wait for that.
    more: Cell<bool>,
}

impl<'a> Burst<'a> {
    #[inline]
    pub(crate) fn new(link: &'a Link, queue: &'a TxQueue<'a>, more: bool) -> Option<Self> {
        Some(Self {
            link,
            lane: link.lane(queue.index())?,
            queue,
            more: Cell::new(more),
        })
    }

    #[inline]
    pub(super) fn common(&self) -> &'a Common {
        &self.link.common
    }

    #[inline]
    pub(super) fn statistics(&self) -> &'a Statistics {
        &self.link.common.statistics
    }

    #[inline]
    pub(super) fn has_more(&self) -> bool {
        self.more.get()
    }

    #[inline(always)]
    fn destination(&self, address: &LinkAddress) -> Result<&'a Destination, Counter> {
        // A peer's address is in its canonical form but for the flags.
        match self.link.peers.get(address, self.queue.section()) {
            Some(peer) => Ok(peer),
            None => self.find_or_add(*address),
        }
    }

    #[inline(never)]
    fn find_or_add(&self, address: LinkAddress) -> Result<&'a Destination, Counter> {
        let address = address.canonical(&self.link.broadcast);
        let directory = self.link.directory(&address);
        if let Some(destination) = directory.get(&address, self.queue.section()) {
            return Ok(destination);
        }
        let address = match directory.add(address, true, self.common()) {
            Err(_) if address.gid.is_solicited_node() => LinkAddress::group(self.link.broadcast),
            result => result.map(|()| address)?,
        };
        directory
            .get(&address, self.queue.section())
            .ok_or(Counter::DropNoMemory)
    }

    /// Sends a packet from the stack, or keeps it until it can be sent.
    #[inline(always)]
    pub(crate) fn submit(&self, address: &LinkAddress, packet: Packet) -> Result<(), Counter> {
        let to = or_discard!(self.destination(address), packet.skb);
        to.note_flags(address);
        let mut way = or_discard!(to.way(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        way.count_packet();
        way.submit(packet, to, self)
    }

    /// The same for one that another lane, or a destination that is gone, has had.
    pub(super) fn resubmit(&self, address: &LinkAddress, packet: Packet) -> Result<(), Counter> {
        let to = or_discard!(self.destination(address), packet.skb);
        let mut way = or_discard!(to.way(self.queue).ok_or(Counter::DropLinkDown), packet.skb);
        way.submit(packet, to, self)
    }

    /// Notes ARP, neighbour discovery or DHCP. If it `heralds_rc`, a connection is begun.
    #[cold]
    pub(crate) fn note_discovery(&self, address: LinkAddress, heralds_rc: bool) {
        // On failure, so does the packet itself, and is counted.
        if let Ok(destination) = self.find_or_add(address) {
            if let Some(mut way) = destination.way(self.queue) {
                way.note_discovery(heralds_rc, destination, self);
            }
        }
    }

    /// Hands a packet that fits the UD MTU to the outbox.
    ///
    /// One that `stands_in` for RC never stops the queue, or a dead peer could hold up the others.
    #[inline]
    pub(super) fn send_datagram(
        &self,
        mut skb: Skb,
        target: &Arc<UdDest>,
        stands_in: bool,
        is_last: bool,
    ) -> Result<(), Counter> {
        let (common, size) = (self.common(), skb.len());
        or_discard!(checksum::prepare_for_ud(&mut skb, common), skb);
        let mut outbox = self.link.outbox.lock();
        let result = outbox.push(skb, target.clone(), stands_in, common);
        if !stands_in && outbox.push_back_on(self.queue) {
            self.more.set(false);
        }
        let defers = !is_last || self.has_more();
        if !defers {
            outbox.post(common);
        }
        self.link.pulse.beat(&common.worker);
        drop(outbox);
        self.lane.has_deferred_datagrams.store(defers, Relaxed);
        result.map(|()| common.statistics.count_sent(self.queue.index(), size))
    }

    /// Has the stack hold packets back until the lane's next send completion, or the next sweep.
    /// One packet then gets in for each that leaves, and no peer can keep the queue stopped.
    pub(super) fn throttle(&self) {
        self.queue.stop();
        self.more.set(false);
        self.lane.is_throttled.store(true, Relaxed);
        self.link.pulse.beat(&self.common().worker);
    }

    #[inline]
    pub(super) fn unthrottle(&self) {
        if self.lane.is_throttled.load(Relaxed) {
            self.lane.is_throttled.store(false, Relaxed);
            self.common().device.tx_wake_queue(self.queue.index());
        }
    }

    /// Empties a set of connections' slots, and passes the way of each to `visit`.
    pub(super) fn drain(&self, set: &PendingSet, mut visit: impl FnMut(&mut Way, &Destination)) {
        let Some(slots) = self.lane.slots.get(self.queue) else {
            return;
        };
        set.drain(|slot| {
            if let Some(Some(destination)) = slots.get(slot) {
                if let Some(mut way) = destination.way(self.queue) {
                    visit(&mut way, destination);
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
        self.drain(&self.lane.deferred, |way, destination| {
            way.post(destination, self)
        });
        if self.lane.has_deferred_datagrams.load(Relaxed) {
            self.lane.has_deferred_datagrams.store(false, Relaxed);
            self.link.outbox.lock().post(self.common());
        }
    }
}
