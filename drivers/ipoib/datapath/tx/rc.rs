// SPDX-License-Identifier: GPL-2.0

//! The sending side of a connection, and how its silence is judged.

use super::ring::{TxRing, REAP_INTERVAL};
use crate::stats::Stats;
use ipoib_proto::{budget::Progress, machine::outgoing::PATIENCE};
use rdma::WcStatus;

/// From this silence on, the peer counts as stuck.
const STALL_TICKS: u32 = 2;

/// The silence that ends a connection whose peer may have restarted or moved. The adapter's own
/// retries would take two seconds.
const PROBATION_TICKS: u32 = 4;

/// The silence that ends any connection, should the adapter never give up.
const DEAD_TICKS: u32 = (PATIENCE / REAP_INTERVAL) as u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Health {
    /// Nothing is outstanding.
    Idle,
    Busy,
    /// It was on probation, and the peer does not answer.
    Forgotten,
    /// With the end of the send that failed, if one has.
    Failed(Option<WcStatus>),
}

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
    /// How many packets had been delivered when it was last put on probation.
    probation: Option<u64>,
    /// How many had been delivered when a sweep last found nothing outstanding.
    pub(super) delivered_when_idle: u64,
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
            probation: None,
            delivered_when_idle: 0,
        }
    }

    /// Doubts the connection until it next delivers a packet.
    pub(super) fn put_on_probation(&mut self, stats: &Stats) {
        self.ring.reap(stats);
        self.probation = Some(self.ring.delivered());
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.ring.silent_ticks() >= STALL_TICKS
    }

    pub(super) fn progress(&self) -> Progress {
        match self.ring.delivered() == self.delivered_when_idle {
            true => Progress::Connected,
            false => Progress::Delivering,
        }
    }

    /// Whether the packets that it has not delivered may have arrived all the same. A peer that has
    /// no buffer for one message discards the later ones too.
    pub(super) fn may_have_lost_acks(&self) -> bool {
        self.ring.failure() != Some(WcStatus::RnrRetryExcErr)
    }

    pub(super) fn health(&self) -> Health {
        let silence = self.ring.silent_ticks();
        if self.ring.has_failed() || self.ring.qp().has_failed() || silence > DEAD_TICKS {
            Health::Failed(self.ring.failure())
        } else if silence >= PROBATION_TICKS && self.probation == Some(self.ring.delivered()) {
            Health::Forgotten
        } else if self.ring.outstanding() == 0 {
            Health::Idle
        } else {
            Health::Busy
        }
    }
}
