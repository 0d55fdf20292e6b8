// SPDX-License-Identifier: GPL-2.0

//! The sending side of an RC connection.

use super::ring::TxRing;
use crate::stats::Stats;
use ipoib_proto::{
    cm::health::{Health, Monitor, Sends},
    failure::Failure,
};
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
    /// Both ends have agreed that checksums may stay unfinished.
    pub(crate) leaves_checksums: bool,
    /// The connection has carried a packet since the last report to the worker.
    pub(super) was_used: bool,
    /// The slot is in the lane's `busy` set, so the reap tick polls this connection.
    pub(super) is_listed: bool,
    /// The slot is in the lane's `deferred` set, so the doorbell is rung at the end of the batch.
    pub(super) is_deferred: bool,
    pub(super) monitor: Monitor,
}

impl RcTx {
    pub(crate) fn new(ring: TxRing<()>, slot: usize) -> Self {
        Self {
            ring,
            slot,
            mtu: 0,
            leaves_checksums: false,
            was_used: false,
            is_listed: false,
            is_deferred: false,
            monitor: Monitor::default(),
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
