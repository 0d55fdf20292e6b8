// SPDX-License-Identifier: GPL-2.0

//! The sending side of an RC connection.

use super::{csum, flows::FlowQueues, queue::Packet, ring::TxRing, TxCtx};
use crate::{
    budget::Budget,
    stats::{or_discard, Counter, Stats},
};
use core::mem;
use ipoib_proto::{
    cm::health::{Health, Monitor, Sends},
    failure::Failure,
    wire::Features,
};
use kernel::sync::Arc;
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

    /// Adds `packet` to the send queue, which must have room for it.
    #[inline(always)]
    pub(super) fn push(&mut self, packet: Packet, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let (size, mut skb) = (packet.skb.len(), packet.skb);
        let leaves_checksums = self.features.has(Features::UNFINISHED_CHECKSUMS);
        or_discard!(csum::prepare_for_rc(&mut skb, leaves_checksums), skb);
        // The ring keeps only the skb, so `is_repeat` is saved in the skb's tag.
        skb.set_tag(packet.is_repeat);
        self.ring.push(skb, ())?;
        self.was_used = true;
        if !mem::replace(&mut self.is_listed, true) {
            ctx.lane.busy.insert(self.slot);
        }
        ctx.datapath.reap_pending.set(&ctx.shared().worker);
        ctx.stats().count_sent(ctx.queue.index(), size);
        Ok(())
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
