// SPDX-License-Identifier: GPL-2.0

//! The active side of a connection: one that we open, which is the only kind that we send on.
//!
//! The machine takes no account of connections that the same peer opens to us. RFC 4755 section 3.3
//! would reject one of two crossing REQs, but Linux and Windows send only on their own connection,
//! so both connections must stay.

use super::Backoff;
use crate::{route::RcStatus, wire::ServiceForm, Millis};

/// How long all packets wait for a connection, so that a flow does not start on two transports.
pub const GRACE: Millis = 250;
/// How long packets that UD cannot carry wait for a connection, before their source gets a too-big
/// error.
pub const PATIENCE: Millis = 5_000;
/// How long an attempt to connect may take. This is longer than the CM's own retries.
pub const CONNECT_LIMIT: Millis = 15_000;
/// How long a connection that is no longer wanted gets to send what it holds.
pub const FINISH_LIMIT: Millis = 1_000;
/// The age from which a connection counts as stable: the backoff is reset, so that its end is not
/// held against the peer.
pub const STABLE_AGE: Millis = 2_000;

/// How often to retry at once after a REJ for a stale connection. Each such REJ clears one of the
/// connections that the peer remembers from before our restart.
const STALE_RETRIES: u8 = 3;
/// How many connections younger than [`STABLE_AGE`] a peer may close before we back off.
const FREE_DISCONNECTS: u32 = 2;

/// How many connections in a row may end in an RNR NAK at their first message before the next one
/// is delayed, and before packets go by UD.
const FREE_RNR_NAKS: u8 = 4;
const PATIENT_RNR_NAKS: u8 = 9;

/// Why a peer sent a REJ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Nothing listens on the service ID.
    NoListener,
    /// The peer remembers a connection with the same QP number.
    Stale,
    /// Any other reason, or a REP that we cannot accept.
    Other,
}

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Time has passed.
    Tick,
    /// There is traffic for the peer, and a path to it.
    Wanted,
    /// The connection is idle or on an old path, or the mode has changed.
    Unwanted,
    /// The REP has come and the queue pair can send.
    Connected,
    /// The peer rejected the REQ, or we rejected its REP.
    Refused(Refusal),
    /// The attempt or the connection failed.
    Failed,
    /// The connection failed because the peer had no receive buffer. This many connections in a row
    /// have ended so without delivering anything.
    NotReady(u8),
    /// The peer closed the connection.
    Disconnected,
    /// Every send on the connection has completed.
    Flushed,
}

/// What the caller must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Close any earlier attempt, and send a REQ from a new queue pair.
    SendReq(ServiceForm),
    /// Give the connection no more packets, and report [`Event::Flushed`].
    Finish,
    /// Close the attempt or the connection.
    Close,
}

/// How far the connection has come.
#[derive(Clone, Copy, Debug)]
enum State {
    /// There is no connection, and an attempt may start.
    Idle,
    /// A REQ has been sent.
    Connecting(Attempt),
    /// The connection carries packets.
    Up { since: Millis },
    /// The connection takes no more packets, and is closed once its sends have completed.
    Finishing { until: Millis },
    /// No attempt may start yet. The packet path is given `status` meanwhile.
    BackingOff { until: Millis, status: RcStatus },
}

/// One attempt to connect, which may take several REQs.
#[derive(Clone, Copy, Debug)]
struct Attempt {
    since: Millis,
    form: ServiceForm,
    stale_retries: u8,
}

/// The state machine of one lane's connection to one peer. An
/// [`ActiveLane`](crate::cm::active::ActiveLane) owns it.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    state: State,
    /// The last attempt or connection failed, so the next is not expected to come soon.
    doubtful: bool,
    /// The time spent, since the last connection, on failed attempts and the backoff after them.
    wasted: Millis,
    backoff: Backoff,
}

type Step = (State, Option<Action>);

impl Machine {
    /// A machine with no connection.
    pub const fn new(seed: u32) -> Self {
        Self {
            state: State::Idle,
            doubtful: false,
            wasted: 0,
            backoff: Backoff::new(seed),
        }
    }

    /// Handles an event, and returns what the caller must do.
    pub fn handle(&mut self, event: Event, now: Millis) -> Option<Action> {
        let (state, action) = match (self.state, event) {
            (State::Idle, Event::Wanted) => send_req(Attempt {
                since: now,
                form: ServiceForm::Linux,
                stale_retries: 0,
            }),
            (State::Connecting(attempt), _) => self.while_connecting(attempt, event, now),
            (State::Up { since }, _) => self.while_up(since, event, now),
            (State::Finishing { until }, Event::Tick) if now >= until => CLOSE,
            (
                State::Finishing { .. },
                Event::Flushed | Event::Failed | Event::NotReady(_) | Event::Disconnected,
            ) => CLOSE,
            (State::BackingOff { until, .. }, Event::Tick) if now >= until => (State::Idle, None),
            (state, _) => (state, None),
        };
        self.state = state;
        action
    }

    fn while_connecting(&mut self, attempt: Attempt, event: Event, now: Millis) -> Step {
        match event {
            Event::Connected => {
                self.doubtful = false;
                self.wasted = 0;
                (State::Up { since: now }, None)
            }
            Event::Refused(Refusal::NoListener) if attempt.form == ServiceForm::Linux => {
                send_req(Attempt {
                    form: ServiceForm::Rfc,
                    ..attempt
                })
            }
            Event::Refused(Refusal::Stale) if attempt.stale_retries < STALE_RETRIES => {
                send_req(Attempt {
                    stale_retries: attempt.stale_retries.saturating_add(1),
                    ..attempt
                })
            }
            Event::Refused(_) | Event::Disconnected => self.rest(RcStatus::Down, false, now),
            Event::Failed | Event::NotReady(_) => self.give_up(attempt, now),
            Event::Tick if now >= attempt.since.saturating_add(CONNECT_LIMIT) => {
                self.give_up(attempt, now)
            }
            Event::Unwanted => CLOSE,
            Event::Tick | Event::Wanted | Event::Flushed => (self.state, None),
        }
    }

    /// Closes an attempt that has failed or timed out, and backs off.
    ///
    /// The failure may be that of a local verb, which says nothing about the peer. So packets go on
    /// waiting, until the failed attempts add up to [`PATIENCE`].
    fn give_up(&mut self, attempt: Attempt, now: Millis) -> Step {
        let began = attempt.since.saturating_sub(self.wasted);
        let status = match now.saturating_sub(began) < PATIENCE {
            true => RcStatus::Doubtful,
            false => RcStatus::Down,
        };
        let until = self.backoff.retry_at(now);
        self.wasted = until.saturating_sub(began);
        self.doubtful = true;
        (State::BackingOff { until, status }, Some(Action::Close))
    }

    fn while_up(&mut self, since: Millis, event: Event, now: Millis) -> Step {
        if now >= since.saturating_add(STABLE_AGE) {
            self.backoff.reset();
        }
        match event {
            Event::Unwanted => {
                let until = now.saturating_add(FINISH_LIMIT);
                (State::Finishing { until }, Some(Action::Finish))
            }
            Event::Disconnected if self.backoff.failures() < FREE_DISCONNECTS => {
                self.backoff.retry_at(now);
                CLOSE
            }
            // The peer is alive, and a new connection takes far less time than the 655 ms for which
            // `ib_ipoib` asks a sender to pause. Packets wait for it, so that they stay in order.
            Event::NotReady(..=FREE_RNR_NAKS) => CLOSE,
            Event::NotReady(count @ ..=PATIENT_RNR_NAKS) => {
                let pause = 1u64.wrapping_shl(count.saturating_sub(FREE_RNR_NAKS).into());
                let (until, status) = (now.saturating_add(pause), RcStatus::Coming);
                (State::BackingOff { until, status }, Some(Action::Close))
            }
            Event::Disconnected | Event::Failed | Event::NotReady(_) | Event::Refused(_) => {
                self.rest(RcStatus::Doubtful, true, now)
            }
            Event::Tick | Event::Wanted | Event::Connected | Event::Flushed => (self.state, None),
        }
    }

    /// Closes the attempt or the connection, and backs off with this `status`.
    fn rest(&mut self, status: RcStatus, doubtful: bool, now: Millis) -> Step {
        self.doubtful = doubtful;
        let until = self.backoff.retry_at(now);
        (State::BackingOff { until, status }, Some(Action::Close))
    }

    /// Whether [`Event::Wanted`] would start an attempt.
    pub const fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// What the packet path should assume.
    pub fn status(&self, now: Millis) -> RcStatus {
        match self.state {
            State::Up { .. } => RcStatus::Up,
            State::BackingOff { status, .. } => status,
            State::Connecting(Attempt { since, .. }) if now >= since.saturating_add(PATIENCE) => {
                RcStatus::Down
            }
            State::Connecting(Attempt { since, .. }) if now >= since.saturating_add(GRACE) => {
                RcStatus::Doubtful
            }
            _ if self.doubtful => RcStatus::Doubtful,
            _ => RcStatus::Coming,
        }
    }

    /// When the next tick is due, or the status changes by itself.
    pub fn deadline(&self, now: Millis) -> Option<Millis> {
        match self.state {
            State::Connecting(Attempt { since, .. }) => {
                Some(since.saturating_add(match self.status(now) {
                    RcStatus::Down => CONNECT_LIMIT,
                    RcStatus::Doubtful => PATIENCE,
                    RcStatus::Coming | RcStatus::Up => GRACE,
                }))
            }
            State::Finishing { until } | State::BackingOff { until, .. } => Some(until),
            State::Idle | State::Up { .. } => None,
        }
    }
}

const CLOSE: Step = (State::Idle, Some(Action::Close));

fn send_req(attempt: Attempt) -> Step {
    (
        State::Connecting(attempt),
        Some(Action::SendReq(attempt.form)),
    )
}
