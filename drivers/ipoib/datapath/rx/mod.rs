// SPDX-License-Identifier: GPL-2.0

//! The NAPI poll of a lane.
//!
//! A poll first does the lane's pending transmit work: send completions, packets from other lanes,
//! and turns at the UD QP. It then polls the lane's receive CQs. [`mod@deliver`] builds an skb for each
//! message, and [`queues`] has the receive state that NAPI shares with the worker.

mod deliver;
mod queues;

pub(crate) use queues::{OwnRq, RcRx};

use super::{Datapath, Lane, RecvCq};
use crate::{
    shared::{Shared, UD_LANE},
    stats::Counter,
};
use deliver::{deliver, deliver_gso, Message};
use ipoib_proto::wire::{is_announcement, Delivery, Features, Grh, Header, LinkAddress, Qpn};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Relaxed, Release},
};
use net::{Napi, PacketType};
use rdma::{Polled, WcStatus};
use sync_ext::{Notify, PendingSet, ReadSection};

/// Drops the packets that have arrived on `recv_cq` since NAPI last polled it. The [`Datapath`]
/// must no longer be published.
pub(crate) fn discard_receives(recv_cq: &RecvCq, shared: &Shared) -> Polled {
    recv_cq.disarm();
    recv_cq.poll(recv_cq.queue().count(), |message| {
        shared
            .stats
            .add(Counter::ReceiveLinkDown, message.is_ok().into());
    })
}

impl Datapath {
    /// The NAPI poll of one lane. Returns how much of `budget` was used.
    #[inline(always)]
    pub(crate) fn poll(&self, napi: &mut Napi<'_>, budget: u32) -> u32 {
        let index = napi.index();
        let Some(lane) = self.lane(index) else {
            return 0;
        };
        let completed = self.shared.completed(index).filter(|set| !set.is_empty());
        if let Some(completed) = completed {
            self.complete_sends(index, completed);
        }
        if lane.handoff.is_used() {
            self.send_handed_off(index);
        }
        if index == UD_LANE && self.shared.take_ud_completed() {
            self.complete_datagrams();
        }
        if self.shared.is_fallback_lane(index) {
            self.send_fallback(index);
        }
        if napi.is_busy_polling() {
            self.disarm(index, lane, napi.section());
        }
        // UD first gets half of the budget, so that neither transport can starve the other.
        let share = budget.div_ceil(2);
        let datagrams = match index == UD_LANE && !self.datagrams.recv_cq.is_armed() {
            true => self.poll_datagrams(napi, share),
            false => 0,
        };
        let connected = self.poll_connections(napi, lane, budget.wrapping_sub(datagrams));
        let done = datagrams.wrapping_add(connected);
        match datagrams == share && done < budget {
            true => done.wrapping_add(self.poll_datagrams(napi, budget.wrapping_sub(done))),
            false => done,
        }
    }

    /// Makes this poll read all of a lane's receive CQs, without waiting for their interrupts.
    #[cold]
    fn disarm(&self, index: u16, lane: &Lane, section: ReadSection<'_>) {
        let datagrams = (index == UD_LANE).then_some(&self.datagrams);
        let own_rqs = lane.own_rqs.iter().filter_map(|cell| cell.get(section));
        let own = Iterator::chain(own_rqs, datagrams).map(|own| &own.recv_cq);
        Iterator::chain(own, &lane.recv_cq)
            .filter(|recv_cq| recv_cq.is_armed())
            .for_each(RecvCq::disarm);
    }

    /// Polls the send CQs of the connections in `completed`, which have raised an interrupt.
    #[inline(never)]
    fn complete_sends(&self, lane: u16, completed: &PendingSet) {
        self.with_tx_ctx(lane, |ctx| {
            let mut wakes = false;
            ctx.drain(completed, |tx, to| wakes |= tx.complete(false, to, ctx));
            if wakes {
                ctx.unthrottle();
            }
            Some(())
        });
    }

    /// Polls the UD QP's send CQ.
    #[inline(never)]
    fn complete_datagrams(&self) {
        self.ud_tx.lock().complete(&self.shared);
    }

    #[inline(never)]
    fn poll_datagrams(&self, napi: &mut Napi<'_>, budget: u32) -> u32 {
        let (own, mut packets, mut bytes) = (&self.datagrams, 0u32, 0usize);
        let done = self.poll_queue(
            &own.recv_cq,
            Some(own),
            budget,
            #[inline(always)]
            |message| {
                bytes = bytes.wrapping_add(self.receive_datagram(napi, message)?);
                packets = packets.wrapping_add(1);
                Ok(())
            },
        );
        self.shared
            .stats
            .count_received(napi.index(), packets, bytes);
        done
    }

    /// Polls one CQ of RC receives.
    #[inline(never)]
    fn poll_recv_cq(
        &self,
        napi: &mut Napi<'_>,
        recv_cq: &RecvCq,
        own: Option<&OwnRq>,
        budget: u32,
    ) -> u32 {
        self.poll_queue(
            recv_cq,
            own,
            budget,
            #[inline(always)]
            |message| self.receive_connected(napi, message),
        )
    }

    /// Polls the receive CQs of a lane's connections when there is no SRQ. With `is_forced`, CQs
    /// that are armed are polled too.
    ///
    /// Each call starts at the next CQ, so that one busy connection cannot always take the budget.
    #[inline(never)]
    fn poll_own_rqs(&self, napi: &mut Napi<'_>, lane: &Lane, budget: u32, is_forced: bool) -> u32 {
        let (cells, section) = (&lane.own_rqs, napi.section());
        let first = lane.rotation.load(Relaxed).wrapping_add(1);
        let first = first.checked_rem(cells.len()).unwrap_or(0);
        lane.rotation.store(first, Relaxed);
        let cells = cells.iter().cycle().skip(first).take(cells.len());
        cells
            .filter_map(|cell| cell.get(section))
            .fold(0, |done, own| {
                if is_forced {
                    own.recv_cq.disarm();
                }
                let left = budget.saturating_sub(done);
                done.saturating_add(self.poll_recv_cq(napi, &own.recv_cq, Some(own), left))
            })
    }

    /// Polls a lane's RC receives, and wakes the worker once a request from
    /// [`Datapath::flush_receives`] is finished.
    #[inline(always)]
    fn poll_connections(&self, napi: &mut Napi<'_>, lane: &Lane, budget: u32) -> u32 {
        let owed = lane.owed.load(Acquire);
        let done = match &lane.recv_cq {
            Some(recv_cq) if owed == 0 && recv_cq.is_armed() => 0,
            Some(recv_cq) => {
                if owed != 0 {
                    recv_cq.disarm();
                }
                self.poll_recv_cq(napi, recv_cq, None, budget)
            }
            None => self.poll_own_rqs(napi, lane, budget, owed != 0),
        };
        if owed != 0 {
            let left = if done < budget {
                0
            } else {
                owed.saturating_sub(done)
            };
            lane.owed.store(left, Release);
            if left == 0 {
                self.shared.notify_unicast();
            }
        }
        done
    }

    /// Polls up to `budget` CQEs, and passes each successful receive to `receive`. Asks the worker
    /// to refill the receive queue if that could not be done here.
    ///
    /// `own` is the receive queue that `recv_cq` serves, or `None` if it serves the SRQ.
    #[inline(always)]
    fn poll_queue(
        &self,
        recv_cq: &RecvCq,
        own: Option<&OwnRq>,
        budget: u32,
        mut receive: impl FnMut(Message<'_>) -> Result<(), Counter>,
    ) -> u32 {
        let polled = recv_cq.poll(
            budget,
            #[inline(always)]
            |message| match message {
                Ok(message) => {
                    receive(message).unwrap_or_else(|cause| self.shared.stats.count(cause))
                }
                Err(status) => self.note_failure(status, own),
            },
        );
        if polled.needs_repair {
            self.is_starved.store(true, Relaxed);
            self.shared.notify();
        }
        polled.count
    }

    /// Handles a receive CQE that has an error status.
    #[cold]
    fn note_failure(&self, status: WcStatus, own: Option<&OwnRq>) {
        match (status, own) {
            (WcStatus::WrFlushErr, None) => {}
            (WcStatus::WrFlushErr, Some(own)) => {
                own.was_flushed.store(true, Relaxed);
                self.has_flushed_rq.store(true, Release);
                self.shared.notify();
            }
            _ => self.shared.stats.count(Counter::ReceiveError),
        }
    }

    #[inline(always)]
    fn receive_connected(&self, napi: &mut Napi<'_>, message: Message<'_>) -> Result<(), Counter> {
        let rc_rx = self.rc_rxs.get(&message.qp, napi.section());
        if let Some(rc_rx) = rc_rx {
            rc_rx.note_packet();
        }
        let header = Header::ref_from_prefix(message.head());
        if header.is_ok_and(|(header, _)| header.has_other_mark()) {
            // Once the connection is forgotten, nothing says what the mark meant.
            let features = rc_rx.ok_or(Counter::GsoMalformed)?.features;
            if features.has(Features::GSO) {
                return self.receive_gso(napi, message, features);
            }
        }
        let features = rc_rx.map_or(Features::NONE, |rc_rx| rc_rx.features);
        let size = deliver(napi, message, 0, PacketType::Host, Some(features))?;
        self.shared.stats.count_received(napi.index(), 1, size);
        Ok(())
    }

    #[inline(never)]
    fn receive_gso(
        &self,
        napi: &mut Napi<'_>,
        message: Message<'_>,
        features: Features,
    ) -> Result<(), Counter> {
        let (size, layout) = deliver_gso(napi, message, features, &self.shared.stats)?;
        let (stats, lane) = (&self.shared.stats, napi.index());
        stats.add(Counter::GsoReceived, 1);
        stats.count_received(lane, 1, size);
        stats.count_received_segments(lane, layout.segments.into(), layout.headers_len.into());
        Ok(())
    }

    /// Returns the packet's size.
    #[inline(always)]
    fn receive_datagram(
        &self,
        napi: &mut Napi<'_>,
        message: Message<'_>,
    ) -> Result<usize, Counter> {
        let (grh, offset) = message.grh().ok_or(Counter::ReceiveLengthError)?;
        if !message.has_grh {
            return deliver(napi, message, offset, PacketType::Host, None);
        }
        let grh = Grh::ref_from_bytes(grh).map_err(|_| Counter::ReceiveLengthError)?;
        let packet_type = match grh.delivery(message.src_qp, &self.address, &self.broadcast) {
            Delivery::Echo => return Err(Counter::OwnMulticast),
            Delivery::Unicast => PacketType::Host,
            Delivery::Broadcast => PacketType::Broadcast,
            Delivery::Multicast => PacketType::Multicast,
        };
        if packet_type != PacketType::Host {
            let source = LinkAddress::new(Qpn::new(message.src_qp), grh.source, false);
            let frame = message.head().get(offset..).unwrap_or_default();
            self.look_for_announcement(&source, message.slid, frame, napi.section());
        }
        let size = deliver(napi, message, offset, packet_type, None)?;
        if packet_type == PacketType::Multicast {
            self.shared.stats.count_multicast(napi.index(), size);
        }
        Ok(size)
    }

    /// Tells the worker if a multicast frame announces that a known peer has restarted or moved.
    fn look_for_announcement(
        &self,
        source: &LinkAddress,
        lid: u32,
        frame: &[u8],
        section: ReadSection<'_>,
    ) {
        let parts = Header::ref_from_prefix(frame);
        if parts.is_ok_and(|(header, packet)| is_announcement(header.ether_type(), packet)) {
            if let Some(peer) = self.peers.get(source, section) {
                peer.note_announcement(lid, &self.shared);
            }
        }
    }

    /// Arms a lane's receive CQs at the end of a poll. Returns false if NAPI must poll again.
    #[inline]
    pub(crate) fn arm(&self, index: u16, section: ReadSection<'_>) -> bool {
        let Some(lane) = self.lane(index) else {
            return true;
        };
        let mut is_armed = index != UD_LANE || self.datagrams.recv_cq.arm();
        is_armed &= lane.recv_cq.as_ref().is_none_or(RecvCq::arm);
        for own in lane.own_rqs.iter().filter_map(|cell| cell.get(section)) {
            is_armed &= own.recv_cq.arm();
        }
        is_armed
    }
}
