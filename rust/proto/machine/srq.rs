// SPDX-License-Identifier: GPL-2.0

//! How many buffers a port's SRQ has, when to post them, and when to stop trusting the SRQ.
//!
//! No adapter can resize an SRQ, so it is created with room for the most buffers that it may have.
//! It stays empty until a connection needs it, and is then filled to its *level*, at which NAPI
//! keeps it. The level doubles when the adapter reports that buffers are low, and halves when that
//! has not happened for a while.

use crate::Millis;

/// The pause after a failed refill, and between a limit event and arming the limit again.
pub const RETRY_INTERVAL: Millis = 50;

/// The time without a limit event after which the level is halved.
pub const SHRINK_INTERVAL: Millis = 5_000;

/// The most buffers that an SRQ grows to. At 200 Gb/s they last for 10 ms of the largest messages,
/// and for 330 µs of 2 KiB ones, which is longer than the pause after an RNR NAK.
///
/// mlx4 and mlx5 add one entry to an SRQ and to each CQ, and then round up to a power of two.
pub const MAX_LEVEL: u32 = 4095;

/// How long it may take from the loss of buffers until [`Event::BuffersDoubted`].
const DOUBT_DELAY: Millis = 2_000;

/// The most buffers of `size` bytes that an SRQ grows to on a host with `memory` bytes: a sixteenth
/// of that memory.
pub fn max_level(memory: usize, size: usize) -> u32 {
    let count = (memory / 16).checked_div(size).unwrap_or(0);
    count.min(MAX_LEVEL as usize) as u32
}

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// There is a connection.
    Needed,
    /// NAPI has failed to repost buffers.
    Starved,
    /// The adapter has raised the limit event.
    LimitReached {
        /// How many more buffers the host can spare the memory for.
        affordable: u32,
    },
    /// [`Action::Fill`] has posted the last buffer.
    Filled,
    /// [`Action::Fill`] has failed.
    FillFailed,
    /// [`Action::ArmLimit`] has succeeded.
    Armed,
    /// [`Action::ArmLimit`] has failed. Not every adapter has the event.
    ArmFailed,
    /// The time for [`Action::Shrink`] has come.
    Quiet,
    /// [`Action::Trim`] has left no more buffers than the level.
    Trimmed,
    /// [`Action::Trim`] has failed.
    TrimFailed,
    /// A QP was destroyed before its last-WQE event, and may have taken buffers with it.
    BuffersDoubted,
}

/// What the caller must do, as [`Machine::due`] returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Post a batch of buffers, up to [`Machine::level`].
    Fill,
    /// Ask for the limit event when fewer than this many buffers are left.
    ArmLimit(u32),
    /// Report [`Event::Quiet`].
    Shrink,
    /// Free a batch of the buffers beyond [`Machine::level`].
    Trim,
}

/// How far the SRQ has been filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Empty,
    Filling,
    Full,
}

/// The refill state of one SRQ, which starts out empty. The driver's `PortSrq` owns it, under its
/// own mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    state: State,
    level: u32,
    least: u32,
    most: u32,
    fill_at: Millis,
    /// When to arm the limit, unless that has been tried since the last event or change of level.
    arm_at: Option<Millis>,
    shrink_at: Millis,
    trim_at: Option<Millis>,
    /// The limit event has been armed at least once.
    has_limit_event: bool,
    low_at: Option<Millis>,
    may_have_leaked: bool,
    is_trusted: bool,
}

impl Machine {
    /// A machine whose level starts at `least`, and stays within `least..=most`.
    pub const fn new(least: u32, most: u32) -> Self {
        Self {
            state: State::Empty,
            level: least,
            least,
            most,
            fill_at: 0,
            arm_at: Some(0),
            shrink_at: 0,
            trim_at: None,
            has_limit_event: false,
            low_at: None,
            may_have_leaked: false,
            is_trusted: true,
        }
    }

    /// Handles an event.
    pub fn handle(&mut self, event: Event, now: Millis) {
        let later = now.saturating_add(RETRY_INTERVAL);
        match (event, self.state) {
            (Event::Needed, State::Empty) | (Event::Starved, State::Full) => {
                self.state = State::Filling;
            }
            (Event::Needed | Event::Starved, _) => {}
            (Event::LimitReached { affordable }, _) => {
                let room = self.most.saturating_sub(self.level);
                let growth = self.level.min(room).min(affordable);
                (self.state, self.level) = (State::Filling, self.level.saturating_add(growth));
                // With no new buffers, the limit would only be reached again at once.
                self.arm_at = Some(if growth == 0 { later } else { now });
                (self.shrink_at, self.trim_at) = (now.saturating_add(SHRINK_INTERVAL), None);
                self.low_at = Some(now);
                self.is_trusted &= !self.may_have_leaked;
            }
            (Event::Filled, _) => self.state = State::Full,
            (Event::FillFailed, _) => self.fill_at = later,
            (Event::Armed, _) => (self.arm_at, self.has_limit_event) = (None, true),
            (Event::ArmFailed, _) => self.arm_at = None,
            (Event::Quiet, _) => {
                self.level = self.least.max(self.level / 2);
                (self.arm_at, self.trim_at) = (Some(now), Some(now));
                self.shrink_at = now.saturating_add(SHRINK_INTERVAL);
            }
            (Event::Trimmed, _) => self.trim_at = None,
            (Event::TrimFailed, _) => self.trim_at = Some(now.saturating_add(SHRINK_INTERVAL)),
            // An SRQ that was never filled had no buffers to lose.
            (Event::BuffersDoubted, State::Empty) => {}
            (Event::BuffersDoubted, _) => {
                let was_low = (self.low_at).is_some_and(|at| now < at.saturating_add(DOUBT_DELAY));
                self.may_have_leaked = true;
                self.is_trusted &= self.has_limit_event && !was_low;
            }
        }
    }

    fn next(&self) -> Option<(Action, Millis)> {
        match (self.state, self.arm_at) {
            (State::Empty, _) => None,
            // A level that cannot be reached for lack of memory must come down again too.
            (State::Filling, _) if self.level > self.least && self.shrink_at <= self.fill_at => {
                Some((Action::Shrink, self.shrink_at))
            }
            (State::Filling, _) => Some((Action::Fill, self.fill_at)),
            // A limit of 0 would disarm the event.
            (State::Full, Some(at)) => Some((Action::ArmLimit((self.level / 4).max(1)), at)),
            (State::Full, None) => {
                let shrink = (self.level > self.least).then_some((Action::Shrink, self.shrink_at));
                let trim = self.trim_at.map(|at| (Action::Trim, at));
                shrink.into_iter().chain(trim).min_by_key(|&(_, at)| at)
            }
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

    /// How many buffers the SRQ should have.
    pub const fn level(&self) -> u32 {
        self.level
    }

    /// Whether no connection has needed the SRQ yet.
    pub const fn is_empty(&self) -> bool {
        matches!(self.state, State::Empty)
    }

    /// Whether the SRQ may stay in use.
    ///
    /// An SRQ that may have lost buffers is trusted only while the limit event is armed and is not
    /// raised, which shows that enough buffers are left.
    pub const fn is_trusted(&self) -> bool {
        self.is_trusted
    }
}
