// SPDX-License-Identifier: GPL-2.0

//! The life of one path record: when to query for it, with what timeout, and whether to use it.
//!
//! This combines [`path`], which times the queries, with [`validity`], which judges the answers.

use super::{path, validity};
use crate::{failure::Failure, route::UdStatus, Millis};

/// The timeout of a first query. The IB core sends the query ten times within it.
pub const FIRST_TIMEOUT_MS: u32 = 1000;

/// The longest timeout. Each query that times out doubles the timeout of the next, so that a slow
/// SA gets fewer queries.
pub const LONGEST_TIMEOUT_MS: u32 = 8000;

/// The most queries that a port has in flight, beside its probe of the SA. NVIDIA's OFED lets all
/// users of a port have 16 together.
pub const MAX_QUERIES: usize = 12;

/// The time over which a port spreads its queries after a port event, if it has this many records.
/// Every host gets such an event at once when a subnet manager starts.
pub fn spread(records: usize) -> Millis {
    (records as Millis).saturating_mul(20).max(2000)
}

/// How much depends on a query. The more urgent are sent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Packets wait for the answer, or may be going astray.
    Awaited,
    /// The record is in use, and is only due to be confirmed.
    Routine,
    /// The last query has failed.
    Retry,
    /// No peer uses the record.
    Idle,
}

impl Urgency {
    /// Such a query may start only while fewer than this many are in flight, so that each kind
    /// leaves room for the more urgent ones.
    pub const fn limit(self) -> usize {
        match self {
            Self::Awaited => MAX_QUERIES,
            Self::Routine | Self::Retry => MAX_QUERIES / 2,
            Self::Idle => 1,
        }
    }
}

/// The state of the path record for one remote GID. The driver's `Paths` owns it, under the SA
/// mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    queries: path::Machine,
    validity: validity::Machine,
    timeout_ms: u32,
    /// The next query is [`Urgency::Awaited`], unless it is a retry.
    is_awaited: bool,
}

impl Machine {
    /// A machine with no record, whose first query is due at once.
    pub fn new(seed: u32) -> Self {
        Self {
            queries: path::Machine::new(seed),
            validity: validity::Machine::default(),
            timeout_ms: FIRST_TIMEOUT_MS,
            is_awaited: true,
        }
    }

    /// Whether packets may use the record.
    pub const fn status(&self) -> UdStatus {
        self.validity.status()
    }

    /// Whether nothing has put the record in doubt since the SA gave it.
    pub const fn is_confirmed(&self) -> bool {
        self.validity.is_confirmed()
    }

    /// When the next query is due, unless one is in flight.
    pub const fn query_at(&self) -> Option<Millis> {
        self.queries.deadline()
    }

    /// How urgent the next query is, given whether any peer `is_using` the record.
    pub const fn urgency(&self, is_using: bool) -> Urgency {
        match (is_using, self.queries.is_retrying(), self.is_awaited) {
            (false, ..) => Urgency::Idle,
            (_, true, _) => Urgency::Retry,
            (.., true) => Urgency::Awaited,
            (.., false) => Urgency::Routine,
        }
    }

    /// Starts a query if one is due, and returns its timeout in milliseconds.
    pub fn start_query(&mut self, now: Millis) -> Option<u32> {
        let action = self.queries.handle(path::Event::Needed, now);
        action.map(|path::Action::Query| self.timeout_ms)
    }

    /// Records the result of a query. The caller reports a refusal only once a probe has shown that
    /// the SA works: see [`sa`](super::sa).
    pub fn end_query(&mut self, result: Result<(), Failure>, now: Millis) {
        let (event, verdict) = match result {
            Ok(()) => (path::Event::Resolved, validity::Event::Resolved),
            Err(Failure::SaRefused) => (path::Event::Failed, validity::Event::Refused),
            Err(Failure::SaSilent) => (path::Event::Failed, validity::Event::Unanswered),
            Err(_) => (path::Event::Failed, validity::Event::Tick),
        };
        self.queries.handle(event, now);
        self.validity.handle(verdict, now);
        self.is_awaited = self.query_at() == Some(now);
    }

    /// Sets the next timeout, by whether the last query has `timed_out`.
    pub fn adapt_timeout(&mut self, timed_out: bool) {
        self.timeout_ms = match timed_out {
            true => LONGEST_TIMEOUT_MS.min(self.timeout_ms.saturating_mul(2)),
            false => FIRST_TIMEOUT_MS,
        };
    }

    /// Makes packets wait while it is not yet known whether a refusal came from a working SA.
    pub fn suspect(&mut self, now: Millis) {
        self.validity.handle(validity::Event::Suspected, now);
    }

    /// Makes a new query due. The record stays in use meanwhile.
    pub fn refresh(&mut self, now: Millis) {
        self.queries.handle(path::Event::Outdated, now);
        self.is_awaited = true;
        // A wait for confirmation was counted from the delayed query, which is now due.
        if self.validity.deadline().is_some() {
            self.suspect(now);
        }
    }

    /// Restarts the query schedule, and passes `event` to [`validity`], which decides whether
    /// packets wait for the answer. The caller must abandon any query in flight.
    ///
    /// The query is due at some time within `spread`, or sooner after [`Machine::hurry`].
    pub fn doubt(&mut self, event: validity::Event, now: Millis, spread: Millis, seed: u32) {
        self.queries = path::Machine::delayed(seed, now, spread);
        (self.timeout_ms, self.is_awaited) = (FIRST_TIMEOUT_MS, spread == 0);
        self.validity.handle(event, self.query_at().unwrap_or(now));
    }

    /// Brings a query that [`Machine::doubt`] has delayed forward, because packets wait for it.
    /// Returns whether that has changed anything.
    pub fn hurry(&mut self, now: Millis) -> bool {
        if self.is_awaited || self.status() != UdStatus::Coming || self.queries.is_retrying() {
            return false;
        }
        if self.query_at().is_some() {
            self.refresh(now);
        }
        self.is_awaited = true;
        self.suspect(now);
        true
    }

    /// Stops waiting for the SA to confirm the record, if the time is up or the SA `is_silent`. If
    /// the wait goes on, returns when it will end.
    pub fn tick(&mut self, is_silent: bool, now: Millis) -> Option<Millis> {
        let event = match is_silent {
            true => validity::Event::Unanswered,
            false => validity::Event::Tick,
        };
        self.validity.handle(event, now);
        self.validity.deadline()
    }
}
