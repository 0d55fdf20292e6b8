// SPDX-License-Identifier: GPL-2.0

//! Whether the last path record for a remote port may still be used.
//!
//! An outdated record can name a LID that now belongs to another port, and the adapter would
//! deliver to that port. But hosts must go on communicating when there is no subnet manager. So a
//! record is given up when the subnet administrator (SA) refuses the query, and is kept when the SA
//! does not answer.

use crate::{route::UdStatus, Millis};

/// The longest that packets wait for a record to be confirmed. The wait ends before the packets
/// would expire.
pub const CONFIRMATION_LIMIT: Millis = 4_000;

/// The refusals in a row after which packets no longer wait. A port that has just come up may be
/// missing from the SA's tables for a moment.
const REFUSALS: u8 = 3;

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Time has passed.
    Tick,
    /// The SA has given a record.
    Resolved,
    /// An SA that is known to work has said that there is no path.
    Refused,
    /// The SA has not answered.
    Unanswered,
    /// LIDs may have changed, or a query was refused and it is not yet known whether the SA works.
    Suspected,
    /// The SA has given the record's LID for another GID, or the operator distrusts the record. Only
    /// aliases of one port share a LID.
    Disputed,
}

/// What is known about the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// There is no record, and this many queries in a row were refused.
    Missing {
        refusals: u8,
    },
    Confirmed,
    /// The record is in doubt, and packets wait for the SA to confirm it.
    Suspected {
        until: Millis,
    },
    /// The record is in doubt, but is used because the SA has not answered.
    Unconfirmed,
    /// The record is not used until the SA has given it again.
    Disputed,
}

/// The validity of one remote port's path record. A [`record::Machine`](super::record::Machine)
/// owns it.
#[derive(Clone, Copy, Debug)]
pub struct Machine(State);

impl Default for Machine {
    /// A machine with no record.
    fn default() -> Self {
        Self(State::Missing { refusals: 0 })
    }
}

impl Machine {
    /// Handles an event.
    pub fn handle(&mut self, event: Event, now: Millis) {
        self.0 = match (self.0, event) {
            (_, Event::Resolved) => State::Confirmed,
            (State::Missing { refusals }, Event::Refused) => State::Missing {
                refusals: refusals.saturating_add(1),
            },
            (_, Event::Refused) => State::Missing { refusals: 1 },
            (state @ State::Missing { .. }, _) => state,
            (_, Event::Disputed) => State::Disputed,
            (State::Confirmed | State::Unconfirmed, Event::Suspected) => State::Suspected {
                until: now.saturating_add(CONFIRMATION_LIMIT),
            },
            (State::Suspected { until }, Event::Suspected) => State::Suspected {
                until: until.min(now.saturating_add(CONFIRMATION_LIMIT)),
            },
            (State::Suspected { .. }, Event::Unanswered) => State::Unconfirmed,
            (State::Suspected { until }, Event::Tick) if now >= until => State::Unconfirmed,
            (state, _) => state,
        };
    }

    /// What the packet path should assume.
    pub const fn status(&self) -> UdStatus {
        match self.0 {
            State::Confirmed | State::Unconfirmed => UdStatus::Up,
            State::Missing { refusals } if refusals >= REFUSALS => UdStatus::Down,
            _ => UdStatus::Coming,
        }
    }

    /// Whether nothing has put the record in doubt since the SA gave it.
    pub const fn is_confirmed(&self) -> bool {
        matches!(self.0, State::Confirmed)
    }

    /// When the next tick is due.
    pub const fn deadline(&self) -> Option<Millis> {
        match self.0 {
            State::Suspected { until } => Some(until),
            _ => None,
        }
    }
}
