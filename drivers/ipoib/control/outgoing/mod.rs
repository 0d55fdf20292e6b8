// SPDX-License-Identifier: GPL-2.0

//! The connection that one lane opens to one peer.

mod handshake;
mod sharing;

pub(super) use sharing::Fitness;

use super::{
    drain::Role,
    journal::NO_CAUSE,
    pass::{Pass, NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    peers::Route,
    trouble::Trouble,
};
use crate::{
    datapath::{Destination, Health, Report, Sender, UdRoute},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::outgoing::{Action, Event, Machine, Refusal},
    mtu::Mode,
    route::RcStatus,
    wire::LinkAddress,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{cm::Id, Qp};
use sync_ext::random_u32;

/// The connections in a row that may deliver nothing before their packets are given up.
const FRUITLESS_LIMIT: u8 = 3;

enum Stage {
    Closed,
    Dialing {
        id: Id,
        sender: KBox<Sender>,
    },
    /// The lane has the sender.
    Open {
        id: Id,
        qp: Arc<Qp>,
        mtu: u32,
    },
}

/// What a peer's lanes have in common.
pub(super) struct Peering<'a> {
    pub(super) route: Option<&'a Route>,
    pub(super) ud: &'a UdRoute,
    /// The fittest other lane that has a connection to the peer, or is making one.
    pub(super) sibling: Option<(Fitness, u16)>,
}

pub(super) struct Outgoing {
    destination: Arc<Destination>,
    pub(super) lane: u16,
    machine: Machine,
    stage: Stage,
    /// It could have no connection of its own, and uses another lane's while there is any.
    is_sharing: bool,
    /// Since the last visit, the peer or our own limits have denied it a connection.
    was_denied: bool,
    /// Since when it has tried for a connection, and another lane has had one.
    trying_since: Option<Millis>,
    had_open_sibling: bool,
    fruitless: u8,
    /// The peer has stopped answering on this path.
    pub(super) doubts_path: bool,
    /// When the lane last had a packet for the peer.
    pub(super) used_at: Millis,
    rc_used_at: Millis,
    has_waiting_packets: bool,
    visit_at: Millis,
    /// How many connections it has had.
    opened: u32,
    /// What has gone wrong since it last had one.
    pub(super) trouble: Option<Trouble>,
    /// What has gone wrong since the peer last asked.
    news: Option<Trouble>,
}

impl Outgoing {
    pub(super) fn new(destination: Arc<Destination>, lane: u16, now: Millis) -> Self {
        Self {
            destination,
            lane,
            machine: Machine::new(random_u32()),
            stage: Stage::Closed,
            is_sharing: false,
            was_denied: false,
            trying_since: None,
            had_open_sibling: false,
            fruitless: 0,
            doubts_path: false,
            used_at: now,
            rc_used_at: now,
            has_waiting_packets: false,
            visit_at: now,
            opened: 0,
            trouble: None,
            news: None,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.has_waiting_packets || !matches!(self.stage, Stage::Closed)
    }

    /// The largest packet of its connection, if it has one.
    pub(super) fn mtu(&self) -> Option<u32> {
        match self.stage {
            Stage::Open { mtu, .. } => Some(mtu),
            _ => None,
        }
    }

    pub(super) fn is_dialing(&self) -> bool {
        matches!(self.stage, Stage::Dialing { .. })
    }

    /// When its connection last carried a packet, if it has one that takes more.
    pub(super) fn last_use(&self, now: Millis) -> Option<Millis> {
        (self.machine.status(now) == RcStatus::Up).then_some(self.rc_used_at)
    }

    /// Has its connection closed, once that has sent what it holds.
    pub(super) fn give_way(&mut self, pass: &mut Pass<'_>) {
        self.handle(Event::Unwanted, None, pass);
        self.visit_at = pass.now;
        pass.wake_after(0);
    }

    pub(super) fn reconnects(&self) -> u32 {
        self.opened.saturating_sub(1)
    }

    /// Its latest trouble, once.
    pub(super) fn take_trouble(&mut self) -> Option<Trouble> {
        self.news.take()
    }

    fn note(&self, event: &str, cause: &str, pass: &Pass<'_>) {
        pass.note_connection(&self.destination.address, Some(self.lane), event, cause);
    }

    /// Counts and tells of `trouble`, and returns it as the machine knows it.
    fn suffer(&mut self, trouble: Trouble, pass: &Pass<'_>) -> Event {
        (self.trouble, self.news) = (Some(trouble), Some(trouble));
        self.note("failed", trouble.name(), pass);
        let (counter, event) = match trouble {
            Trouble::NoListener => (Counter::Rejected, Event::Refused(Refusal::NoListener)),
            Trouble::Stale => (Counter::Rejected, Event::Refused(Refusal::Stale)),
            Trouble::PeerFull | Trouble::Rejected => {
                (Counter::Rejected, Event::Refused(Refusal::Other))
            }
            Trouble::BadReply | Trouble::OwnLimit => {
                (Counter::Refused, Event::Refused(Refusal::Other))
            }
            // As if its DREQ had reached us.
            Trouble::Forgotten => (Counter::ConnectionFailed, Event::Disconnected),
            _ => (Counter::ConnectionFailed, Event::Failed),
        };
        pass.count(counter);
        event
    }

    /// Closes what there is, and forgets earlier failures.
    pub(super) fn start_over(&mut self, cause: &str, pass: &mut Pass<'_>) {
        self.close(cause, pass);
        (self.machine, self.trying_since) = (Machine::new(random_u32()), None);
    }

    /// Takes a sign that the peer or the fabric has changed.
    pub(super) fn doubt(&mut self, pass: &mut Pass<'_>) {
        match self.machine.status(pass.now) {
            RcStatus::Up => {
                pass.link
                    .with_way(&self.destination, self.lane, |way, burst| {
                        way.put_on_probation(burst)
                    });
            }
            RcStatus::Coming => {}
            RcStatus::Doubtful | RcStatus::Down => self.start_over("peer-changed", pass),
        }
    }

    /// Looks at the lane if `is_due`, or if the connection has news of its own.
    pub(super) fn advance(&mut self, mut is_due: bool, peer: &Peering<'_>, pass: &mut Pass<'_>) {
        while let Some(event) = self.id().and_then(Id::take_event) {
            if let Some(event) = self.interpret(event, pass) {
                self.handle(event, peer.route, pass);
                if matches!(
                    (event, &self.stage),
                    (Event::Refused(Refusal::NoListener), Stage::Closed)
                ) {
                    self.doubt_address(pass);
                }
            }
            is_due = true;
        }
        is_due |= matches!(&self.stage, Stage::Open { qp, .. } if qp.has_failed());
        if is_due || pass.now >= self.visit_at {
            self.visit(peer, pass);
        }
        pass.wake_at(Some(self.visit_at));
    }

    /// Nobody listens on either service ID, so the peer has probably restarted with another
    /// address. The stack would take most of a minute to find that out.
    fn doubt_address(&self, pass: &Pass<'_>) {
        pass.link.common.device.forget_neighbours(|address| {
            LinkAddress::ref_from_prefix(address).is_ok_and(|(address, _)| {
                address.canonical(&pass.link.broadcast) == self.destination.address
            })
        });
    }

    fn id(&self) -> Option<&Id> {
        match &self.stage {
            Stage::Closed => None,
            Stage::Dialing { id, .. } | Stage::Open { id, .. } => Some(id),
        }
    }

    fn visit(&mut self, peer: &Peering<'_>, pass: &mut Pass<'_>) {
        let route = peer.route;
        let report = pass
            .link
            .with_way(&self.destination, self.lane, |way, burst| way.report(burst));
        let report = report.unwrap_or_default();
        self.follow_report(&report, route, pass);
        self.handle(Event::Tick, route, pass);

        if self.is_sharing && peer.sibling.is_none() {
            self.share(None, pass);
        }
        let uses_rc = pass.link.common.mode() == Mode::Connected && !self.is_sharing;
        if !uses_rc || pass.is_idle(self.rc_used_at) {
            self.trying_since = None;
            self.handle(Event::Unwanted, route, pass);
        }
        let is_wanted = report.wants_rc && uses_rc && route.is_some() && pass.is_online;
        let is_heard = is_wanted && self.machine.is_idle() && pass.spend_effort();
        if is_heard {
            self.rc_used_at = pass.now;
            self.trying_since.get_or_insert(pass.now);
            match peer.sibling.is_some() && pass.drains.has_plenty() {
                true => self.was_denied = true,
                false => self.handle(Event::Wanted, route, pass),
            }
        }
        self.share_if_denied(peer, pass);

        let (to, status) = (&*self.destination, self.machine.status(pass.now));
        let update = pass.link.with_way(to, self.lane, |way, burst| {
            if is_heard || !uses_rc {
                way.clear_wish();
            }
            (
                way.update(status, peer.ud.clone(), pass.now, to, burst),
                way.wants_rc(),
            )
        });
        let (has_waiting_packets, wants_rc) = update.unwrap_or_default();
        self.has_waiting_packets = has_waiting_packets;

        let is_finishing = matches!(self.stage, Stage::Open { .. }) && status != RcStatus::Up;
        let could_dial =
            wants_rc && uses_rc && route.is_some() && pass.is_online && self.machine.is_idle();
        let visit_at = match (could_dial, is_finishing, has_waiting_packets) {
            (true, ..) => pass.now,
            (_, true, _) => pass.after(POLL_INTERVAL),
            (.., true) => pass.after(RETRY_INTERVAL),
            _ => NEVER,
        };
        self.visit_at = visit_at.min(self.machine.deadline(pass.now).unwrap_or(NEVER));
    }

    fn follow_report(&mut self, report: &Report, route: Option<&Route>, pass: &mut Pass<'_>) {
        if report.was_used {
            self.used_at = pass.now;
        }
        if report.used_rc || report.wants_rc {
            self.rc_used_at = pass.now;
        }
        let trouble = match report.sender {
            None | Some(Health::Busy) => return,
            Some(Health::Idle) => return self.handle(Event::Flushed, route, pass),
            Some(Health::Forgotten) => Trouble::Forgotten,
            Some(Health::Failed(status)) => Trouble::of_send(status),
        };
        self.doubts_path = true;
        let event = self.suffer(trouble, pass);
        self.handle(event, route, pass);
    }

    fn handle(&mut self, event: Event, route: Option<&Route>, pass: &mut Pass<'_>) {
        self.was_denied |= event == Event::Refused(Refusal::Other);
        let has_timed_out = event == Event::Tick && self.is_dialing();
        let cause = match event {
            Event::Disconnected => "peer",
            Event::Failed | Event::Refused(_) => "error",
            _ => "unwanted",
        };
        match self.machine.handle(event, pass.now) {
            Some(Action::Dial(form)) => {
                self.close(cause, pass);
                self.note("dialing", NO_CAUSE, pass);
                let trouble = match route
                    .ok_or(EHOSTUNREACH)
                    .and_then(|route| self.dial(form, route, pass))
                {
                    Ok(()) => return,
                    Err(ENOSPC) => Trouble::OwnLimit,
                    Err(_) => Trouble::LocalError,
                };
                let event = self.suffer(trouble, pass);
                self.handle(event, route, pass);
            }
            Some(Action::Close) => {
                if has_timed_out {
                    self.suffer(Trouble::NoAnswer, pass);
                }
                self.close(cause, pass);
            }
            // The lane learns of it from the new status.
            Some(Action::Finish) | None => {}
        }
    }

    fn close(&mut self, cause: &str, pass: &mut Pass<'_>) {
        match mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Closed => {}
            Stage::Dialing { sender, .. } => self.drain(sender, false, pass),
            Stage::Open { id, .. } => {
                self.note("closed", cause, pass);
                // The queue pair stops first, or the peer would be told while we still send.
                if let Some(mut sender) = pass.link.detach(&self.destination, self.lane) {
                    sender.pipe.reap(&pass.link.common.statistics);
                    self.fruitless = match (sender.pipe.delivered(), sender.pipe.stranded()) {
                        (0, 1..) => self.fruitless.saturating_add(1),
                        _ => 0,
                    };
                    let requeues = sender.pipe.stranded() != 0 && self.fruitless <= FRUITLESS_LIMIT;
                    if requeues {
                        self.used_at = pass.now;
                        pass.link
                            .with_way(&self.destination, self.lane, |way, _| way.expect_requeue());
                    }
                    self.drain(sender, requeues, pass);
                }
                drop(id);
            }
        }
    }

    fn drain(&self, sender: KBox<Sender>, requeues: bool, pass: &mut Pass<'_>) {
        let qp = sender.pipe.qp().clone();
        let requeue_to = requeues.then(|| self.destination.clone());
        pass.drains
            .add(qp, self.lane, Role::Sender { sender, requeue_to });
    }
}
