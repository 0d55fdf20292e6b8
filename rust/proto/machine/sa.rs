// SPDX-License-Identifier: GPL-2.0

//! Whether the subnet administrator (SA) works.
//!
//! A refusal alone does not show that: a host whose subnet manager has exited refuses every
//! request, and the IB core does not pass the status on. So the driver sends a probe, which is a
//! query that a working SA must grant. A refusal is believed only if a probe that was sent after it
//! succeeds.

use super::Backoff;
use crate::Millis;

/// The least time between two probes for [`Event::Suspected`], which any absent address can cause.
pub const SUSPICION_GAP: Millis = 10_000;

/// [`Event::Suspected`] is ignored for this long after the SA has granted a request.
pub const TRUST_TIME: Millis = 2_000;

/// [`Machine::check`] sends no probe sooner than this after the last answer or timeout, because any
/// user can ask for one.
pub const LEAST_CHECK_AGE: Millis = 1_000;

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Time has passed, and a probe could be sent.
    Tick,
    /// The probe was granted.
    Granted,
    /// The probe was refused, or got no answer.
    Denied,
    /// The probe could not be sent.
    Unsent,
    /// The SA has granted another request.
    Heard,
    /// Something that needs the SA has failed, perhaps at a peer.
    Suspected,
    /// There may be a new subnet manager.
    PortChanged,
}

/// What the caller must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a probe, and report its result as an event.
    Probe,
}

/// The number of the probe that will decide whether a refusal is believed. [`Machine::inquire`]
/// issues it, and [`Machine::verdict`] takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

/// One port's knowledge of the SA. The driver's `SaProbe` owns it, under the SA mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    is_silent: bool,
    /// When the next probe is due, if one is wanted.
    due_at: Option<Millis>,
    /// The earliest time of a probe for [`Event::Suspected`].
    rested_at: Millis,
    trusted_until: Millis,
    /// When the SA last granted a request, or a probe failed.
    known_at: Option<Millis>,
    /// The probe that [`Machine::check`] has asked for last.
    checked_by: Ticket,
    /// How many probes have started, and how many have ended. At most one is in flight.
    started: u64,
    ended: u64,
    was_granted: bool,
    backoff: Backoff,
}

impl Machine {
    /// A machine that assumes that the SA works.
    pub const fn new(seed: u32) -> Self {
        Self {
            is_silent: false,
            due_at: None,
            rested_at: 0,
            trusted_until: 0,
            known_at: None,
            checked_by: Ticket(0),
            started: 0,
            ended: 0,
            was_granted: false,
            backoff: Backoff::new(seed),
        }
    }

    fn probe_by(&mut self, time: Millis) {
        self.due_at = Some(self.due_at.map_or(time, |due| due.min(time)));
    }

    /// Handles an event, and returns what the caller must do.
    pub fn handle(&mut self, event: Event, now: Millis) -> Option<Action> {
        let is_probing = self.started != self.ended;
        match event {
            Event::Tick if self.deadline().is_some_and(|due| now >= due) => {
                self.started = self.started.wrapping_add(1);
                (self.due_at, self.rested_at) = (None, now.saturating_add(SUSPICION_GAP));
                return Some(Action::Probe);
            }
            Event::Granted if is_probing => {
                (self.ended, self.was_granted, self.is_silent) = (self.started, true, false);
                self.known_at = Some(now);
                self.backoff.reset();
            }
            Event::Denied | Event::Unsent if is_probing => {
                (self.ended, self.was_granted) = (self.started, false);
                self.is_silent |= event == Event::Denied;
                self.known_at = Some(now);
                let retry_at = self.backoff.retry_at(now);
                self.probe_by(retry_at);
            }
            Event::Heard => {
                (self.is_silent, self.trusted_until) = (false, now.saturating_add(TRUST_TIME));
                self.known_at = Some(now);
            }
            Event::Suspected if now >= self.trusted_until => self.probe_by(self.rested_at),
            Event::PortChanged => {
                // The probe in flight may have gone to the old subnet manager, so its result is
                // ignored.
                if is_probing {
                    (self.ended, self.was_granted) = (self.started, false);
                }
                (self.is_silent, self.known_at) = (false, None);
                self.backoff.reset();
            }
            _ => {}
        }
        None
    }

    /// Asks for a probe at once, after a request was refused or got no answer.
    pub fn inquire(&mut self) -> Ticket {
        self.probe_by(0);
        Ticket(self.started.wrapping_add(1))
    }

    /// Asks for a probe if what is known of the SA is older than `max_age`. A probe that is in
    /// flight serves.
    pub fn check(&mut self, max_age: Millis, now: Millis) {
        let is_fresh = |at: Millis| now.saturating_sub(at) < max_age.max(LEAST_CHECK_AGE);
        if !self.known_at.is_some_and(is_fresh) {
            self.checked_by = match self.started == self.ended {
                true => self.inquire(),
                false => Ticket(self.started),
            };
        }
    }

    /// Whether a probe that [`Machine::check`] has asked for has yet to end.
    pub fn is_checking(&self) -> bool {
        self.verdict(self.checked_by).is_none()
    }

    /// Whether the SA has worked since `ticket` was issued, or `None` until that probe has ended.
    pub fn verdict(&self, ticket: Ticket) -> Option<bool> {
        (self.ended >= ticket.0).then_some(self.was_granted)
    }

    /// Whether the latest evidence is that the SA does not work.
    pub const fn is_silent(&self) -> bool {
        self.is_silent
    }

    /// When the next tick is due.
    pub fn deadline(&self) -> Option<Millis> {
        self.due_at.filter(|_| self.started == self.ended)
    }
}
