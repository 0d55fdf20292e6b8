// SPDX-License-Identifier: GPL-2.0

//! The stages that an RC QP goes through between its last use and its destruction.
//!
//! The QP is moved to the error state, and the adapter flushes its sends. Once it has also raised
//! the last-WQE event, NAPI handles its last receives. Destroying it earlier would throw those
//! away, together with their SRQ buffers.

use crate::Millis;

/// How long the adapter gets to flush a QP.
pub const FLUSH_LIMIT: Millis = 500;

/// How soon to repeat a move to the error state that has failed.
const RETRY_INTERVAL: Millis = 50;

/// How often to look for flushed sends, which raise no interrupt.
const POLL_INTERVAL: Millis = 5;

/// What the adapter has reported of the QP so far.
#[derive(Clone, Copy, Debug)]
pub struct QpState {
    /// The QP is on an SRQ, and has not raised the last-WQE event.
    pub may_hold_srq_buffers: bool,
    /// Sends are outstanding.
    pub has_sends: bool,
    /// One of its CQs has failed, so no more completions will come.
    pub has_lost_cq: bool,
}

/// How far a drain has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The QP has yet to be moved to the error state.
    Running,
    /// The QP is in the error state, and the adapter is flushing it.
    Flushing,
    /// The flush has finished or timed out. NAPI has yet to be asked for the last receives.
    Flushed,
    /// NAPI has been asked to handle the last receives.
    Polling,
    /// The QP may be destroyed.
    Done,
}

/// The drain of one QP. The driver's `Drains` owns it, under the control mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    stage: Stage,
    flush_until: Millis,
    has_lost_buffers: bool,
}

impl Machine {
    /// A machine for a QP that has just been closed. Unless `has_started` is set, the QP is still
    /// in RESET and has nothing to flush.
    pub const fn new(has_started: bool, now: Millis) -> Self {
        Self {
            stage: if has_started {
                Stage::Running
            } else {
                Stage::Done
            },
            flush_until: now.saturating_add(FLUSH_LIMIT),
            has_lost_buffers: false,
        }
    }

    /// Calls `modify_to_err` unless that has succeeded before, or the time for flushing is over.
    pub fn stop(&mut self, modify_to_err: impl FnOnce() -> bool) {
        if self.stage == Stage::Running && modify_to_err() {
            self.stage = Stage::Flushing;
        }
    }

    /// Whether the drain is waiting for the adapter.
    pub const fn is_flushing(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Flushing)
    }

    /// Whether no more sends will be flushed, so that the flushed ones can be sent again.
    pub fn has_all_sends(&self, qp: &QpState, now: Millis) -> bool {
        !qp.has_sends || qp.has_lost_cq || now >= self.flush_until
    }

    /// Ends the wait for the adapter if the flush has finished or timed out. Returns true, once, if
    /// the flush has timed out and no failed CQ explains that.
    pub fn check_flush(&mut self, qp: &QpState, now: Millis) -> bool {
        let is_flushed = self.stage == Stage::Flushing
            && !qp.may_hold_srq_buffers
            && (!qp.has_sends || qp.has_lost_cq);
        if !self.is_flushing() || !(is_flushed || now >= self.flush_until) {
            return false;
        }
        (self.stage, self.has_lost_buffers) = (Stage::Flushed, qp.may_hold_srq_buffers);
        !is_flushed && !qp.has_lost_cq
    }

    /// Records that NAPI on the QP's lane has finished every earlier request. Returns whether the
    /// caller must now ask NAPI to handle the receives that have completed.
    pub fn napi_is_idle(&mut self) -> bool {
        self.stage = match self.stage {
            Stage::Flushed => Stage::Polling,
            Stage::Polling => Stage::Done,
            stage => stage,
        };
        self.stage == Stage::Polling
    }

    /// Whether the QP may be destroyed.
    pub const fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    /// Whether destroying the QP may take SRQ buffers with it.
    pub const fn has_lost_buffers(&self) -> bool {
        self.has_lost_buffers
    }

    /// When to check the QP again. The later stages have no deadline, because NAPI wakes the
    /// caller.
    pub fn deadline(&self, now: Millis) -> Option<Millis> {
        match self.stage {
            Stage::Running => Some(now.saturating_add(RETRY_INTERVAL)),
            Stage::Flushing => Some(now.saturating_add(POLL_INTERVAL)),
            _ => None,
        }
    }
}
