// SPDX-License-Identifier: GPL-2.0

//! When to fill a port's SRQ, when to arm its limit event, and when to stop trusting it.
//!
//! An SRQ stays empty until a connection needs it. Once it is full, NAPI keeps it full, and this
//! machine acts only if NAPI runs out of memory or the adapter reports that buffers are low.

use crate::Millis;

/// The pause after a failed refill, and between a limit event and arming the limit again.
pub const RETRY_INTERVAL: Millis = 50;

/// The SRQ limit for an SRQ of `size` buffers: the level below which the adapter raises the limit
/// event. It is at least 1, because 0 would disarm the event.
pub fn limit(size: u32) -> u32 {
    (size / 8).max(1)
}

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// There is a connection.
    Needed,
    /// NAPI has failed to repost buffers.
    Starved,
    /// The adapter has raised the limit event.
    LimitReached,
    /// [`Action::Fill`] has posted the last buffer.
    Filled,
    /// [`Action::Fill`] has failed.
    FillFailed,
    /// [`Action::ArmLimit`] has succeeded.
    Armed,
    /// [`Action::ArmLimit`] has failed. Not every adapter has the event.
    ArmFailed,
    /// A QP was destroyed before its last-WQE event, and may have taken buffers with it.
    BuffersDoubted,
}

/// What the caller must do, as [`Machine::due`] returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Post a batch of buffers.
    Fill,
    /// Ask for the limit event.
    ArmLimit,
}

/// How far the SRQ has been filled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Level {
    #[default]
    Empty,
    Filling,
    Full,
}

/// The refill state of one SRQ, which starts out empty. The driver's `PortSrq` owns it, under its
/// own mutex.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    level: Level,
    fill_at: Millis,
    arm_at: Millis,
    has_tried_to_arm: bool,
    /// `None` until the limit event is first armed. Then true until the event is first raised.
    has_kept_level: Option<bool>,
    may_have_leaked: bool,
}

impl Machine {
    /// Handles an event.
    pub fn handle(&mut self, event: Event, now: Millis) {
        let later = now.saturating_add(RETRY_INTERVAL);
        match (event, self.level) {
            (Event::Needed, Level::Empty) | (Event::Starved, Level::Full) => {
                self.level = Level::Filling;
            }
            (Event::Needed | Event::Starved, _) => {}
            (Event::LimitReached, _) => {
                (self.level, self.has_kept_level) = (Level::Filling, Some(false));
                (self.arm_at, self.has_tried_to_arm) = (later, false);
            }
            (Event::Filled, _) => self.level = Level::Full,
            (Event::FillFailed, _) => self.fill_at = later,
            (Event::Armed, _) => {
                self.has_tried_to_arm = true;
                self.has_kept_level.get_or_insert(true);
            }
            (Event::ArmFailed, _) => self.has_tried_to_arm = true,
            // An SRQ that was never filled had no buffers to lose.
            (Event::BuffersDoubted, level) => self.may_have_leaked |= level != Level::Empty,
        }
    }

    fn next(&self) -> Option<(Action, Millis)> {
        match self.level {
            Level::Filling => Some((Action::Fill, self.fill_at)),
            Level::Full if !self.has_tried_to_arm => Some((Action::ArmLimit, self.arm_at)),
            _ => None,
        }
    }

    /// What is due by `now`.
    pub fn due(&self, now: Millis) -> Option<Action> {
        let (action, at) = self.next()?;
        (now >= at).then_some(action)
    }

    /// When the next action is due.
    pub fn deadline(&self) -> Option<Millis> {
        self.next().map(|(_, at)| at)
    }

    /// Whether no connection has needed the SRQ yet.
    pub const fn is_empty(&self) -> bool {
        matches!(self.level, Level::Empty)
    }

    /// Whether the SRQ may stay in use.
    ///
    /// An SRQ that may have lost buffers is trusted only while the limit event has been armed and
    /// never raised, which shows that enough buffers are left.
    pub fn is_trusted(&self) -> bool {
        !self.may_have_leaked || self.has_kept_level == Some(true)
    }
}
