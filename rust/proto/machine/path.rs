// SPDX-License-Identifier: GPL-2.0

//! When to ask the subnet administrator (SA) for the path record of a peer.
//!
//! [`validity`](super::validity) decides whether the last answer may be used meanwhile.

use super::Backoff;
use crate::Millis;

/// The greatest age of a path record in use. Records must be refreshed, because a peer's LID can
/// change with no event at our port.
pub const MAX_AGE: Millis = 300_000;

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// There is traffic for the peer.
    Needed,
    /// The query gave a path.
    Resolved,
    /// The query failed, or could not be sent.
    Failed,
    /// The fabric has changed, or the peer has stopped answering.
    Outdated,
}

/// What the caller must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a path query, and report its result as an event.
    Query,
}

/// Whether a query is in flight.
#[derive(Clone, Copy, Debug)]
enum State {
    /// The next query may start at this time.
    Due { at: Millis },
    /// A query is in flight. If it is `outdated`, another is due as soon as it succeeds.
    Querying { outdated: bool },
}

/// The query schedule for one path record. A [`record::Machine`](super::record::Machine) owns it.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    state: State,
    backoff: Backoff,
}

impl Machine {
    /// A machine that will query at the first [`Event::Needed`].
    pub const fn new(seed: u32) -> Self {
        Self {
            state: State::Due { at: 0 },
            backoff: Backoff::new(seed),
        }
    }

    /// A machine that will query at a random time in the second half of `spread`, from `now`.
    pub fn delayed(seed: u32, now: Millis, spread: Millis) -> Self {
        let mut backoff = Backoff::new(seed);
        let at = now.saturating_add(backoff.jitter(spread));
        Self {
            state: State::Due { at },
            backoff,
        }
    }

    /// Handles an event, and returns what the caller must do.
    pub fn handle(&mut self, event: Event, now: Millis) -> Option<Action> {
        if let (State::Querying { .. }, Event::Resolved) | (_, Event::Outdated) =
            (self.state, event)
        {
            self.backoff.reset();
        }
        self.state = match (self.state, event) {
            (State::Due { at }, Event::Needed) if now >= at => {
                self.state = State::Querying { outdated: false };
                return Some(Action::Query);
            }
            (State::Querying { .. }, Event::Outdated) => State::Querying { outdated: true },
            (State::Due { .. }, Event::Outdated)
            | (State::Querying { outdated: true }, Event::Resolved) => State::Due { at: now },
            (State::Querying { .. }, Event::Resolved) => State::Due {
                at: now.saturating_add(self.backoff.jitter(MAX_AGE)),
            },
            (State::Querying { .. }, Event::Failed) => State::Due {
                at: self.backoff.retry_at(now),
            },
            (state, _) => state,
        };
        None
    }

    /// Whether the last query has failed.
    pub const fn is_retrying(&self) -> bool {
        self.backoff.failures() != 0
    }

    /// When [`Event::Needed`] will next start a query.
    pub const fn deadline(&self) -> Option<Millis> {
        match self.state {
            State::Due { at } => Some(at),
            State::Querying { .. } => None,
        }
    }
}
