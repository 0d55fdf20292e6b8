// SPDX-License-Identifier: GPL-2.0

//! The passive side of a connection: one that a peer has opened, from the time of our REP.
//!
//! The QP can receive from the start. The RTU may be lost or may arrive after the first data, so
//! data establishes the connection as well.

use crate::Millis;

/// How long a peer may leave our REP with neither an RTU nor data.
pub const HALF_OPEN_LIMIT: Millis = 30_000;

/// How soon to repeat an [`Action::Notify`] that has had no effect.
pub const NOTIFY_INTERVAL: Millis = 100;

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Time has passed.
    Tick {
        /// The silence after which an established connection is closed.
        idle_limit: Millis,
    },
    /// The communication-established event was raised, or a receive completed.
    Data,
    /// The CM reports the connection as established, after an RTU or an [`Action::Notify`].
    Established,
    /// The peer closed the connection, or it failed.
    Ended,
}

/// What the caller must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Tell the CM that communication is established, which also stops it repeating the REP.
    Notify,
    /// Move the queue pair from RTR to RTS.
    Activate,
    /// Close the connection. No action follows.
    Close,
}

/// How far the connection has come. It is half open from our REP until the CM reports it as
/// established.
#[derive(Clone, Copy, Debug)]
enum State {
    HalfOpen { notified_at: Option<Millis> },
    Established,
    Closed,
}

/// The state machine of one accepted connection. The driver's `PassiveConn` owns it, under the
/// control mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    state: State,
    heard_at: Millis,
}

impl Machine {
    /// The machine of a connection whose REP was just sent.
    pub const fn new(now: Millis) -> Self {
        Self {
            state: State::HalfOpen { notified_at: None },
            heard_at: now,
        }
    }

    /// Handles an event, and returns what the caller must do.
    pub fn handle(&mut self, event: Event, now: Millis) -> Option<Action> {
        if event == Event::Data {
            self.heard_at = now;
        }
        let silence = now.saturating_sub(self.heard_at);
        let close = (State::Closed, Action::Close);
        let notified_at = Some(now);
        let notify = (State::HalfOpen { notified_at }, Action::Notify);
        let (state, action) = match (self.state, event) {
            (State::Closed, _) => return None,
            (_, Event::Ended) => close,
            (State::HalfOpen { .. }, Event::Established) => (State::Established, Action::Activate),
            (State::HalfOpen { notified_at: None }, Event::Data) => notify,
            (State::HalfOpen { .. }, Event::Tick { .. }) if silence >= HALF_OPEN_LIMIT => close,
            (State::HalfOpen { .. }, Event::Tick { .. }) if self.deadline() <= Some(now) => notify,
            (State::Established, Event::Tick { idle_limit }) if silence >= idle_limit => close,
            _ => return None,
        };
        self.state = state;
        Some(action)
    }

    /// Whether the connection waits to be established.
    pub const fn is_half_open(&self) -> bool {
        matches!(self.state, State::HalfOpen { .. })
    }

    /// When the next tick is due. An established connection has no deadline, because the caller
    /// checks for idleness periodically.
    pub const fn deadline(&self) -> Option<Millis> {
        match self.state {
            State::HalfOpen { notified_at } => Some(match notified_at {
                Some(at) => at.saturating_add(NOTIFY_INTERVAL),
                None => self.heard_at.saturating_add(HALF_OPEN_LIMIT),
            }),
            State::Established | State::Closed => None,
        }
    }
}
