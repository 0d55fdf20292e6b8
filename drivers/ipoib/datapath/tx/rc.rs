// SPDX-License-Identifier: GPL-2.0

//! The sending side of an RC connection.

use super::{csum, flows::FlowQueues, queue::Packet, ring::TxRing, TxCtx};
use crate::{
    budget::Budget,
    datapath::gso,
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use ipoib_proto::{
    cm::health::{Health, Monitor, Sends},
    failure::Failure,
    wire::{Features, GsoHeader, Header},
};
use kernel::sync::Arc;
use net::Skb;
use rdma::WcStatus;

/// The sending side of an RC connection that this interface has opened.
///
/// While the connection is established, a `NeighTx` owns it and the lane's transmit lock guards it.
/// During the CM handshake, and while the QP drains, the control path owns it under the control
/// mutex.
pub(crate) struct RcTx {
    pub(crate) ring: TxRing<()>,
    /// The connection's number within the interface. It indexes the lane's `slots` and its sets of
    /// connections.
    pub(crate) slot: usize,
    /// The largest IP packet that the peer can receive.
    pub(crate) mtu: u32,
    /// The extensions that both ends have agreed on.
    pub(crate) features: Features,
    /// The connection has carried a packet since the last report to the worker.
    pub(super) was_used: bool,
    /// The slot is in the lane's `busy` set, so the reap tick polls this connection.
    pub(super) is_listed: bool,
    /// The slot is in the lane's `deferred` set, so the doorbell is rung at the end of the batch.
    pub(super) is_deferred: bool,
    /// The transmit queue has been stopped for this connection since it last completed a send.
    pub(super) has_stopped_queue: bool,
    pub(super) monitor: Monitor,
    /// The packets that wait for room in `ring`.
    pub(super) flows: FlowQueues,
}

impl RcTx {
    pub(crate) fn new(ring: TxRing<()>, slot: usize, budget: &Arc<Budget>) -> Self {
        Self {
            ring,
            slot,
            mtu: 0,
            features: Features::NONE,
            was_used: false,
            is_listed: false,
            is_deferred: false,
            has_stopped_queue: false,
            monitor: Monitor::default(),
            flows: FlowQueues::new(budget),
        }
    }

    /// Whether `packet`, which is a GSO packet, can cross as one message. If so, it is made ready.
    #[inline(never)]
    pub(super) fn takes_whole(&self, packet: &mut Packet) -> bool {
        let size = packet
            .ip_size()
            .saturating_add((GsoHeader::LEN - Header::LEN) as u32);
        let skb = &mut packet.skb;
        self.features.has(Features::GSO)
            && size <= self.mtu
            && gso::describe(skb).is_some_and(|(_, layout)| {
                !gso::is_summed(&layout, csum::may_skip(skb, self.features))
                    || skb.unshare_frags().is_ok()
            })
            && skb.fits_sges(self.ring.max_sge())
    }

    /// Adds `packet` to the send queue, which must have room for it. A GSO packet must be one that
    /// the connection [takes whole](RcTx::takes_whole).
    #[inline(always)]
    pub(super) fn push(&mut self, packet: Packet, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let (size, mut skb) = (packet.skb.len(), packet.skb);
        let mut segments = None;
        if skb.is_gso() {
            let may_skip = csum::may_skip(&skb, self.features);
            let (wrapped, layout) = gso::wrap(skb, may_skip)?;
            (skb, segments) = (wrapped, Some((layout.segments, layout.headers_len)));
        } else {
            or_discard!(csum::prepare_for_rc(&mut skb, self.features), skb);
        }
        // The ring keeps only the skb, so `is_repeat` is saved in the skb's tag.
        skb.set_tag(packet.is_repeat);
        self.ring.push(skb, ())?;
        self.was_used = true;
        if !mem::replace(&mut self.is_listed, true) {
            ctx.lane.busy.insert(self.slot);
        }
        ctx.datapath.reap_pending.set(&ctx.shared().worker);
        let (stats, lane) = (ctx.stats(), ctx.queue.index());
        stats.count_sent(lane, size);
        if let Some((segments, headers_len)) = segments {
            let headers_len = u32::from(headers_len).saturating_add(Header::LEN as u32);
            stats.add(Counter::GsoSent, 1);
            stats.count_sent_segments(lane, segments.into(), headers_len);
        }
        Ok(())
    }

    /// Undoes what [`RcTx::push`] has done to the header of an skb that was not delivered.
    pub(super) fn withdraw(skb: &mut Skb) -> Result<(), Counter> {
        match skb.is_gso() {
            true => Ok(gso::unwrap(skb)?),
            false => csum::withdraw(skb),
        }
    }

    /// Shortens the time that the connection may go without a completion, until it next delivers a
    /// packet. This is for a peer that may have restarted or moved.
    pub(super) fn put_on_probation(&mut self, stats: &Stats) {
        self.ring.reap(stats);
        self.monitor.put_on_probation(self.ring.delivered());
    }

    /// Whether unacknowledged packets may have reached the peer all the same.
    ///
    /// They cannot have if the RNR retries ran out, because a peer that has no buffer for one
    /// message discards the later ones too.
    pub(super) fn may_have_lost_acks(&self) -> bool {
        self.ring.failure() != Some(WcStatus::RnrRetryExcErr)
    }

    pub(super) fn health(&self) -> Health {
        let failure = match self.ring.failure() {
            Some(WcStatus::RetryExcErr) => Some(Failure::RetriesExceeded),
            Some(WcStatus::RnrRetryExcErr) => Some(Failure::RnrRetriesExceeded),
            None if !self.ring.qp().has_failed() => None,
            _ => Some(Failure::QueueFailed),
        };
        self.monitor.health(&Sends {
            delivered: self.ring.delivered(),
            outstanding: self.ring.outstanding(),
            silent_ticks: self.ring.silent_ticks(),
            failure,
        })
    }
}
