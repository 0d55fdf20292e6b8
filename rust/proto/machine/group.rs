// SPDX-License-Identifier: GPL-2.0

//! Membership of a multicast group (RFC 4391 section 10).

use super::Backoff;
use crate::{wire::Gid, Millis};

/// How long to wait after a join before sending to the group.
///
/// opensm answers before it has programmed the switches, and a packet sent in between is lost.
pub const SETTLE_TIME: Millis = 100;

/// How many joins in a row may fail before a refusal shuts a group that was in use.
///
/// Some are tolerated because a subnet manager that has just started refuses too, and losing the
/// broadcast group takes the carrier away.
const TOLERATED_FAILURES: u32 = 2;

/// The kinds of membership, with their bits in a member record's JoinState.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum JoinState {
    /// Sends and receives. Creates the group.
    Full = 1,
    /// Only sends, to a group that exists. Every subnet manager supports this kind.
    SendOnly = 4,
    /// Only sends. Creates the group, so that later listeners are reached.
    SendOnlyFull = 8,
}

impl JoinState {
    /// How to join `group`, given whether the host `listens` to it.
    ///
    /// A host that only sends does not create a solicited-node group. The owner of the address
    /// creates it, and otherwise a scan of absent addresses would use up the fabric's multicast
    /// LIDs.
    pub const fn of(group: &Gid, listens: bool) -> Self {
        match (listens, group.is_solicited_node()) {
            (true, _) => Self::Full,
            (false, true) => Self::SendOnly,
            (false, false) => Self::SendOnlyFull,
        }
    }
}

/// An input to [`Machine::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Time has passed, and a join could be sent.
    Tick,
    /// The join succeeded.
    Joined,
    /// The subnet administrator refused the join.
    Refused,
    /// The join got no answer, or could not be sent or put to use.
    Failed,
    /// The membership is void or of the wrong kind, and must be made again.
    Lost,
    /// The port has changed, so a join that failed may work now.
    PortChanged,
}

/// What the caller must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a join that replaces any earlier membership, and report its result as an event.
    Join(JoinState),
    /// Start sending to the group.
    Open,
    /// Drop what is sent to the group, until the next action.
    Shut,
}

/// How far the join has come.
#[derive(Clone, Copy, Debug)]
enum State {
    /// The next join may be sent at this time.
    Due { at: Millis },
    /// A join of this kind is in flight.
    Joining(JoinState),
    /// The join has succeeded, and [`SETTLE_TIME`] has yet to pass.
    Settling { until: Millis },
    /// The group may be sent to.
    Member,
}

/// The membership of one multicast group. The driver's `Group` owns it, under the control mutex.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    state: State,
    /// The kind of membership to ask for first.
    kind: JoinState,
    is_open: bool,
    backoff: Backoff,
}

impl Machine {
    /// A machine that will join at the first tick, as a member of this `kind`.
    pub const fn new(kind: JoinState, seed: u32) -> Self {
        Self {
            state: State::Due { at: 0 },
            kind,
            is_open: false,
            backoff: Backoff::new(seed),
        }
    }

    /// Whether the host wants the group's packets.
    pub const fn listens(&self) -> bool {
        matches!(self.kind, JoinState::Full)
    }

    /// Handles an event, and returns what the caller must do.
    pub fn handle(&mut self, event: Event, now: Millis) -> Option<Action> {
        let join = |kind| (State::Joining(kind), Some(Action::Join(kind)));
        let (state, action) = match (self.state, event) {
            (State::Due { at }, Event::Tick) if now >= at => join(self.kind),
            (State::Joining(JoinState::SendOnlyFull), Event::Refused) => join(JoinState::SendOnly),
            (State::Joining(_), Event::Refused | Event::Failed) => {
                let at = self.backoff.retry_at(now);
                let is_tolerated = self.is_open && self.backoff.failures() <= TOLERATED_FAILURES;
                let shuts = event == Event::Refused && !is_tolerated;
                self.is_open &= !shuts;
                (State::Due { at }, shuts.then_some(Action::Shut))
            }
            (State::Joining(_), Event::Joined) => {
                self.backoff.reset();
                let until = now.saturating_add(SETTLE_TIME);
                (State::Settling { until }, None)
            }
            (State::Settling { until }, Event::Tick) if now >= until => {
                self.is_open = true;
                (State::Member, Some(Action::Open))
            }
            (State::Due { .. }, Event::PortChanged) | (_, Event::Lost) => {
                self.backoff.reset();
                (State::Due { at: now }, None)
            }
            (State::Joining(_), Event::PortChanged) => {
                self.backoff.reset();
                (self.state, None)
            }
            (state, _) => (state, None),
        };
        self.state = state;
        action
    }

    /// Whether a join is unanswered.
    pub const fn is_joining(&self) -> bool {
        matches!(self.state, State::Joining(_))
    }

    /// Whether the next action will be a join.
    pub const fn is_due_to_join(&self) -> bool {
        matches!(self.state, State::Due { .. })
    }

    /// When the next tick is due.
    pub const fn deadline(&self) -> Option<Millis> {
        match self.state {
            State::Due { at } | State::Settling { until: at } => Some(at),
            State::Joining(_) | State::Member => None,
        }
    }
}
