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
    /// It is on an SRQ, and has not raised the last-WQE event.
    pub may_hold_srq_buffers: bool,
    /// Sends are outstanding.
    pub has_sends: bool,
    /// One of its CQs has failed, so no more completions will come.
    pub has_lost_cq: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Running,
    Flushing,
    Flushed,
    Polling,
    Done,
}

/// The machine for one QP.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    stage: Stage,
    flush_until: Millis,
    has_lost_buffers: bool,
}

impl Machine {
    /// A machine for a QP that has just been closed. Unless it `has_started`, it is still in RESET,
    /// and has nothing to flush.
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

    /// Whether it waits for the adapter.
    pub const fn is_flushing(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Flushing)
    }

    /// Whether no more sends will come back, so that those which did can be sent again.
    pub fn has_all_sends(&self, qp: &QpState, now: Millis) -> bool {
        !qp.has_sends || qp.has_lost_cq || now >= self.flush_until
    }

    /// Ends the wait for the adapter if it has finished or is out of time. Returns true, once, if
    /// it is out of time with no failed CQ to explain that.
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

    /// Takes the news that NAPI on the QP's lane has done all that it was asked to. Returns whether
    /// to ask it now to handle the receives that have completed.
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

    /// When to look at the adapter again. In the later stages NAPI says when.
    pub fn deadline(&self, now: Millis) -> Option<Millis> {
        match self.stage {
            Stage::Running => Some(now.saturating_add(RETRY_INTERVAL)),
            Stage::Flushing => Some(now.saturating_add(POLL_INTERVAL)),
            _ => None,
        }
    }
}
