// SPDX-License-Identifier: GPL-2.0

//! The sending side of an RC connection.

use super::ring::TxRing;
use crate::stats::Stats;
use ipoib_proto::{
    cm::health::{Health, Monitor, Sends},
    failure::Failure,
};
use rdma::WcStatus;

pub(crate) struct RcTx {
    pub(crate) ring: TxRing<()>,
    /// Its number among the interface's connections.
    pub(crate) slot: usize,
    /// The largest IP packet that the peer can receive.
    pub(crate) mtu: u32,
    /// Both ends have agreed that checksums may stay unfinished.
    pub(crate) leaves_checksums: bool,
    /// It has carried a packet since the worker last looked.
    pub(super) was_used: bool,
    /// It is in its lane's set of those to sweep.
    pub(super) is_listed: bool,
    /// It is in its lane's set of those to post at the end of the burst.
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

    /// Doubts the connection until it next delivers a packet.
    pub(super) fn put_on_probation(&mut self, stats: &Stats) {
        self.ring.reap(stats);
        self.monitor.put_on_probation(self.ring.delivered());
    }

    /// Whether the packets that it has not delivered may have arrived all the same. A peer that has
    /// no buffer for one message discards the later ones too.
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
