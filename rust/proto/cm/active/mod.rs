// SPDX-License-Identifier: GPL-2.0

//! When one lane opens, closes or shares its connection to one peer.
//!
//! A lane is a transmit queue with its NAPI instance and CQs. An [`ActiveLane`] makes the decisions
//! for one, and carries them out through [`Io`]. The driver implements that trait on QPs and the
//! CM, and the host tests implement it on a simulated fabric.

mod sharing;

pub use sharing::Fitness;

use super::health::Health;
use crate::{
    failure::Failure,
    machine::outgoing::{Action, Event, Machine, Refusal, GRACE},
    mtu::Mode,
    route::RcStatus,
    wire::ServiceForm,
    Millis,
};
use core::mem;

/// How many connections in a row may deliver nothing before their unsent packets are dropped
/// instead of being sent again.
const FRUITLESS_LIMIT: u8 = 3;

/// The same for connections that ended in an RNR NAK, whose peer is known to be alive.
const NOT_READY_LIMIT: u8 = 16;

/// How often a lane is polled while its connection finishes its sends.
const FINISH_POLL: Millis = 5;

/// How often a lane is polled while it has waiting packets, so that the packets can expire. Once
/// they are [`GRACE`] old, that interval is used instead.
const BACKLOG_POLL: Millis = 50;

/// What the packet path has seen since it was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// The stack has sent a packet.
    pub was_used: bool,
    /// A packet has gone by RC.
    pub used_rc: bool,
    /// A packet has asked for a connection.
    pub wants_rc: bool,
    /// The health of the lane's connection, if it has one.
    pub health: Option<Health>,
}

/// What the packet path still needs after [`Io::update`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// The age of the oldest waiting packet, if only another update will send or drop it.
    pub backlog_age: Option<Millis>,
    /// A packet has asked for a connection.
    pub wants_rc: bool,
}

/// What the CM has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmEvent {
    /// The REP has been answered with an RTU, and the packet path has the QP.
    Connected,
    /// The peer has sent a DREQ.
    Disconnected,
    /// The attempt to connect has failed.
    Failed(Failure),
}

/// What became of a closed connection's packets.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// The peer has acknowledged at least one packet.
    pub any_delivered: bool,
    /// At least one packet is unacknowledged.
    pub any_stranded: bool,
}

/// A transition to count and to trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// A REQ is about to be sent.
    Connecting,
    /// The connection is established.
    Opened,
    /// An established connection is about to be closed, for this cause.
    Closed(&'static str),
    /// The attempt or the connection has failed.
    Failed(Failure),
    /// The lane now uses another lane's connection.
    Shared,
}

/// The operations through which an [`ActiveLane`] acts on its connection (the QP and the CM ID) and
/// on its lane's packet path.
pub trait Io {
    /// The present time.
    fn now(&self) -> Millis;

    /// A seed for the jitter of retries.
    fn seed(&mut self) -> u32;

    /// Has a QP created and a REQ sent, as soon as [`pacing`](super::pacing) allows. The result is
    /// a [`CmEvent`]. This is called only while the lane has no other attempt or connection.
    fn send_req(&mut self, form: ServiceForm);

    /// The CM's next event for the attempt or the connection.
    fn take_cm_event(&mut self) -> Option<CmEvent>;

    /// Ends the attempt or the connection. For a connection, `requeues` decides whether its
    /// unacknowledged packets are sent again.
    fn close(&mut self, requeues: impl FnOnce(Sent) -> bool);

    /// Asks the packet path what it has seen.
    fn report(&mut self) -> Report;

    /// Tells the packet path the connection's status. With `clears_request`, the packet path first
    /// forgets that it has asked for a connection.
    fn update(&mut self, status: RcStatus, clears_request: bool) -> Needs;

    /// Calls [`Monitor::put_on_probation`](super::health::Monitor::put_on_probation).
    fn put_on_probation(&mut self);

    /// Makes the packet path hand the packets that prefer RC to `lane`. `None` ends that.
    fn share(&mut self, lane: Option<u16>);

    /// Makes the stack resolve the peer's link address again.
    fn forget_neighbour(&mut self);

    /// Counts and traces a transition.
    fn note(&mut self, note: Note);
}

/// What the interface and the peer's other lanes allow at present.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The interface's mode.
    pub mode: Mode,
    /// The port is active, and there is a path to the peer.
    pub is_reachable: bool,
    /// How long a connection may go unused.
    pub idle_limit: Millis,
    /// Few QPs are left, and those are kept for peers that have no connection at all.
    pub are_qps_scarce: bool,
    /// The other lane whose connection to the peer has come furthest, if any has one or is opening
    /// one.
    pub sibling: Option<(Fitness, u16)>,
}

/// The connection policy of one lane toward one peer. The driver's `ActiveConn` owns it, under the
/// control mutex.
#[derive(Clone, Copy, Debug)]
pub struct ActiveLane {
    machine: Machine,
    /// How far [`Io`]'s connection has come, if it has one.
    fitness: Option<Fitness>,
    sharing: sharing::State,
    /// How many connections in a row were given packets and delivered none.
    fruitless: u8,
    doubts_path: bool,
    used_at: Millis,
    rc_used_at: Millis,
    has_backlog: bool,
    visit_at: Option<Millis>,
    opened: u32,
    failure: Option<Failure>,
    unreported_failure: Option<Failure>,
}

impl ActiveLane {
    /// A lane with no connection, for which [`ActiveLane::advance`] is due at once.
    pub fn new(now: Millis, seed: u32) -> Self {
        Self {
            machine: Machine::new(seed),
            fitness: None,
            sharing: sharing::State::default(),
            fruitless: 0,
            doubts_path: false,
            used_at: now,
            rc_used_at: now,
            has_backlog: false,
            visit_at: Some(now),
            opened: 0,
            failure: None,
            unreported_failure: None,
        }
    }

    /// How far the lane's own connection has come, if it has one.
    pub fn fitness(&self) -> Option<Fitness> {
        self.fitness
    }

    /// Whether packets wait for a route or a connection.
    pub fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    /// Whether the lane has a connection, an attempt to connect or waiting packets.
    pub fn is_busy(&self) -> bool {
        self.has_backlog || self.fitness.is_some()
    }

    /// When the lane last had a packet for the peer.
    pub fn used_at(&self) -> Millis {
        self.used_at
    }

    /// When the lane's connection last carried a packet, or `None` unless that connection is up.
    pub fn rc_used_at(&self, now: Millis) -> Option<Millis> {
        (self.machine.status(now) == RcStatus::Up).then_some(self.rc_used_at)
    }

    /// How many connections the lane has had after its first.
    pub fn reconnects(&self) -> u32 {
        self.opened.saturating_sub(1)
    }

    /// The latest failure since the lane last established a connection.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Takes the latest failure, so that each is reported only once.
    pub fn take_failure(&mut self) -> Option<Failure> {
        self.unreported_failure.take()
    }

    /// Whether the peer has stopped answering since the last call, so that the caller should
    /// refresh the path record.
    pub fn take_doubts_path(&mut self) -> bool {
        mem::take(&mut self.doubts_path)
    }

    /// When [`ActiveLane::advance`] must next be called, even with no event.
    pub fn deadline(&self) -> Option<Millis> {
        self.visit_at
    }

    /// Starts closing the lane's connection, which first gets time to finish its sends.
    pub fn evict(&mut self, io: &mut impl Io) {
        self.handle(Event::Unwanted, io);
        self.visit_at = Some(io.now());
    }

    /// Closes the attempt or the connection at once, and resets the backoff.
    pub fn start_over(&mut self, cause: &'static str, io: &mut impl Io) {
        self.close(cause, io);
        self.machine = Machine::new(io.seed());
        self.sharing.trying_since = None;
    }

    /// Handles a sign that the peer has restarted or that the fabric has changed. An established
    /// connection is put on probation, and a lane that is late or has failed starts over.
    pub fn doubt(&mut self, io: &mut impl Io) {
        match self.machine.status(io.now()) {
            RcStatus::Up => io.put_on_probation(),
            RcStatus::Coming => {}
            RcStatus::Doubtful | RcStatus::Down => self.start_over("peer-changed", io),
        }
    }

    /// Handles the CM's events. Then exchanges state with the packet path, and acts on it.
    pub fn advance(&mut self, conditions: &Conditions, io: &mut impl Io) {
        while let Some(event) = io.take_cm_event() {
            self.take_cm_event(event, io);
        }
        self.visit(conditions, io);
    }

    fn take_cm_event(&mut self, event: CmEvent, io: &mut impl Io) {
        match event {
            CmEvent::Connected => {
                (self.fitness, self.failure) = (Some(Fitness::Open), None);
                (self.opened, self.rc_used_at) = (self.opened.saturating_add(1), io.now());
                self.sharing.trying_since = None;
                io.note(Note::Opened);
                self.handle(Event::Connected, io);
            }
            CmEvent::Disconnected => self.handle(Event::Disconnected, io),
            CmEvent::Failed(failure) => {
                self.doubts_path |= failure == Failure::NoAnswer;
                self.fail(failure, io);
                // Nobody listens on either service ID, so the peer has probably restarted with
                // another address. The stack would take most of a minute to find that out.
                if failure == Failure::NoListener && self.fitness.is_none() {
                    io.forget_neighbour();
                }
            }
        }
    }

    /// Reads the packet path's report, connects or closes as that calls for, and tells the packet
    /// path the result.
    fn visit(&mut self, conditions: &Conditions, io: &mut impl Io) {
        let (now, report) = (io.now(), io.report());
        self.follow_report(&report, io);
        self.handle(Event::Tick, io);

        if self.sharing.is_active && conditions.sibling.is_none() {
            self.share(None, io);
        }
        let uses_rc = conditions.mode == Mode::Connected && !self.sharing.is_active;
        if !uses_rc || now.saturating_sub(self.rc_used_at) >= conditions.idle_limit {
            self.sharing.trying_since = None;
            self.handle(Event::Unwanted, io);
        }
        let may_connect = uses_rc && conditions.is_reachable;
        let connects = report.wants_rc && may_connect && self.machine.is_idle();
        if connects {
            self.rc_used_at = now;
            self.sharing.trying_since.get_or_insert(now);
            match conditions.sibling.is_some() && conditions.are_qps_scarce {
                true => self.sharing.was_denied = true,
                false => self.handle(Event::Wanted, io),
            }
        }
        self.share_if_denied(conditions.sibling, io);

        let status = self.machine.status(now);
        let needs = io.update(status, connects || !uses_rc);
        self.has_backlog = needs.backlog_age.is_some();
        let could_connect = needs.wants_rc && may_connect && self.machine.is_idle();
        let is_finishing = self.fitness == Some(Fitness::Open) && status != RcStatus::Up;
        let delay = match (could_connect, is_finishing, needs.backlog_age) {
            (true, ..) => Some(0),
            (_, true, _) => Some(FINISH_POLL),
            (.., Some(GRACE..)) => Some(GRACE),
            (.., age) => age.map(|_| BACKLOG_POLL),
        };
        let poll_at = delay.map(|delay| now.saturating_add(delay));
        self.visit_at = poll_at.into_iter().chain(self.machine.deadline(now)).min();
    }

    fn follow_report(&mut self, report: &Report, io: &mut impl Io) {
        if report.was_used {
            self.used_at = io.now();
        }
        if report.used_rc || report.wants_rc {
            self.rc_used_at = io.now();
        }
        match report.health {
            None | Some(Health::Busy) => {}
            Some(Health::Idle) => self.handle(Event::Flushed, io),
            Some(Health::Failed(failure)) => {
                self.doubts_path |= failure != Failure::RnrRetriesExceeded;
                self.fail(failure, io);
            }
        }
    }

    fn note_failure(&mut self, failure: Failure, io: &mut impl Io) {
        (self.failure, self.unreported_failure) = (Some(failure), Some(failure));
        io.note(Note::Failed(failure));
    }

    fn fail(&mut self, failure: Failure, io: &mut impl Io) {
        self.note_failure(failure, io);
        let event = match failure {
            Failure::NoListener => Event::Refused(Refusal::NoListener),
            Failure::Stale => Event::Refused(Refusal::Stale),
            _ if failure.is_refusal() => Event::Refused(Refusal::Other),
            // The peer has probably restarted and could not send a DREQ, so act as if it had.
            Failure::Forgotten => Event::Disconnected,
            Failure::RnrRetriesExceeded => {
                self.close_within(NOT_READY_LIMIT, "error", io);
                Event::NotReady(self.fruitless)
            }
            _ => Event::Failed,
        };
        self.handle(event, io);
    }

    /// Passes `event` to the connection's state machine, and carries out the resulting action.
    fn handle(&mut self, event: Event, io: &mut impl Io) {
        self.sharing.was_denied |= event == Event::Refused(Refusal::Other);
        let cause = match event {
            Event::Disconnected => "peer",
            Event::Failed | Event::Refused(_) => "error",
            _ => "unwanted",
        };
        match self.machine.handle(event, io.now()) {
            Some(Action::SendReq(form)) => {
                self.close(cause, io);
                io.note(Note::Connecting);
                io.send_req(form);
                self.fitness = Some(Fitness::Connecting);
            }
            Some(Action::Close) => {
                if event == Event::Tick && self.fitness == Some(Fitness::Connecting) {
                    self.doubts_path = true;
                    self.note_failure(Failure::NoAnswer, io);
                }
                self.close(cause, io);
            }
            // The packet path learns of `Finish` from the status in the next update.
            Some(Action::Finish) | None => {}
        }
    }

    fn close(&mut self, cause: &'static str, io: &mut impl Io) {
        self.close_within(FRUITLESS_LIMIT, cause, io);
    }

    /// Closes the attempt or the connection. Its unacknowledged packets are sent again, unless more
    /// than `limit` connections in a row have delivered nothing.
    fn close_within(&mut self, limit: u8, cause: &'static str, io: &mut impl Io) {
        match self.fitness.take() {
            None => return,
            Some(Fitness::Connecting) => {}
            Some(Fitness::Open) => io.note(Note::Closed(cause)),
        }
        let now = io.now();
        io.close(|sent| {
            self.fruitless = match sent.any_stranded && !sent.any_delivered {
                true => self.fruitless.saturating_add(1),
                false => 0,
            };
            let requeues = sent.any_stranded && self.fruitless <= limit;
            if requeues {
                self.used_at = now;
            }
            requeues
        });
    }
}
