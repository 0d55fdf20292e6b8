// SPDX-License-Identifier: GPL-2.0

//! The sending side of a connection, and how its silence is judged.

use super::pipe::{Pipe, SWEEP_INTERVAL};
use crate::statistics::Statistics;
use ipoib_proto::{budget::Progress, machine::outgoing::PATIENCE};
use rdma::WcStatus;

/// From this silence on, the peer counts as stuck.
const STALL_SWEEPS: u32 = 2;

/// The silence that ends a connection whose peer may have restarted or moved. The adapter's own
/// retries would take two seconds.
const PROBATION_SWEEPS: u32 = 4;

/// The silence that ends any connection, should the adapter never give up.
const DEAD_SWEEPS: u32 = (PATIENCE / SWEEP_INTERVAL) as u32;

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

pub(crate) struct Sender {
    pub(crate) pipe: Pipe<()>,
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

impl Sender {
    pub(crate) fn new(pipe: Pipe<()>, slot: usize) -> Self {
        Self {
            pipe,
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
    pub(super) fn put_on_probation(&mut self, statistics: &Statistics) {
        self.pipe.reap(statistics);
        self.probation = Some(self.pipe.delivered());
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.pipe.silent_sweeps() >= STALL_SWEEPS
    }

    pub(super) fn progress(&self) -> Progress {
        match self.pipe.delivered() == self.delivered_when_idle {
            true => Progress::Connected,
            false => Progress::Delivering,
        }
    }

    /// Whether the packets that it has not delivered may have arrived all the same. A peer that has
    /// no buffer for one message discards the later ones too.
    pub(super) fn may_have_lost_acks(&self) -> bool {
        self.pipe.failure() != Some(WcStatus::RnrRetryExcErr)
    }

    pub(super) fn health(&self) -> Health {
        let silence = self.pipe.silent_sweeps();
        if self.pipe.has_failed() || self.pipe.qp().has_failed() || silence > DEAD_SWEEPS {
            Health::Failed(self.pipe.failure())
        } else if silence >= PROBATION_SWEEPS && self.probation == Some(self.pipe.delivered()) {
            Health::Forgotten
        } else if self.pipe.outstanding() == 0 {
            Health::Idle
        } else {
            Health::Busy
        }
    }
}
