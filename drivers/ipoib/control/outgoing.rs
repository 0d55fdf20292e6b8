// SPDX-License-Identifier: GPL-2.0

//! The connection that one lane opens to one peer.

use super::{
    drain::Role,
    hardware::TUNING,
    pass::{Pass, NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    peers::Route,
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
    wire::{Greeting, Hello, LinkAddress, ServiceForm},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, Id, Reject},
    Qp,
};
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
    },
}

/// What a peer's lanes have in common.
pub(super) struct Peering<'a> {
    pub(super) route: Option<&'a Route>,
    pub(super) ud: &'a UdRoute,
    /// Another lane that has a connection to the peer, or is making one.
    pub(super) sibling: Option<u16>,
}

pub(super) struct Outgoing {
    destination: Arc<Destination>,
    pub(super) lane: u16,
    machine: Machine,
    stage: Stage,
    /// It could have no connection of its own, and uses another lane's from then on.
    is_sharing: bool,
    /// Since the last visit, the peer or our own limits have denied it a connection.
    was_denied: bool,
    fruitless: u8,
    /// The peer has stopped answering on this path.
    pub(super) doubts_path: bool,
    /// When the lane last had a packet for the peer.
    pub(super) used_at: Millis,
    rc_used_at: Millis,
    has_waiting_packets: bool,
    visit_at: Millis,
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
            fruitless: 0,
            doubts_path: false,
            used_at: now,
            rc_used_at: now,
            has_waiting_packets: false,
            visit_at: now,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.has_waiting_packets || !matches!(self.stage, Stage::Closed)
    }

    /// How fit it is for other lanes to share, if it is at all.
    pub(super) fn fitness(&self) -> Option<u8> {
        match self.stage {
            Stage::Closed => None,
            Stage::Dialing { .. } => Some(0),
            Stage::Open { .. } => Some(1),
        }
    }

    /// Closes what there is, and forgets earlier failures.
    pub(super) fn start_over(&mut self, pass: &mut Pass<'_>) {
        self.close(pass);
        self.machine = Machine::new(random_u32());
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
            RcStatus::Doubtful | RcStatus::Down => self.start_over(pass),
        }
    }

    /// Looks at the lane if `is_due`, or if the connection has news of its own.
    pub(super) fn advance(&mut self, mut is_due: bool, peer: &Peering<'_>, pass: &mut Pass<'_>) {
        while let Some(event) = self.id().and_then(Id::take_event) {
            if let Some(event) = self.interpret(event, pass) {
                pass.log(
                    &self.destination.address,
                    fmt!("our connection: {:?}", event),
                );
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

    /// Nobody listens on either service ID, so the peer has probably restarted with another address.
    /// The stack would take most of a minute to find that out.
    fn doubt_address(&self, pass: &Pass<'_>) {
        pass.link.common.device.forget_neighbours(|address| {
            LinkAddress::ref_from_prefix(address).is_ok_and(|(address, _)| {
                address.canonical(pass.link.pkey) == self.destination.address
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
            .with_way(&self.destination, self.lane, |way, _| way.report());
        let report = report.unwrap_or_default();
        self.follow_report(&report, route, pass);
        self.handle(Event::Tick, route, pass);

        let uses_rc = pass.link.common.mode() == Mode::Connected && !self.is_sharing;
        if !uses_rc || pass.is_idle(self.rc_used_at) {
            self.handle(Event::Unwanted, route, pass);
        }
        let is_wanted = report.wants_rc && uses_rc && route.is_some() && pass.is_online;
        let is_heard = is_wanted && self.machine.is_idle() && pass.spend_effort();
        if is_heard {
            self.rc_used_at = pass.now;
            match peer.sibling.is_some() && pass.drains.has_plenty() {
                true => self.was_denied = true,
                false => self.handle(Event::Wanted, route, pass),
            }
        }
        if let (true, Some(lane)) = (mem::take(&mut self.was_denied), peer.sibling) {
            self.share(lane, pass);
        }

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

    /// A lane that shares never connects again, so no packet can be passed round in a circle.
    fn share(&mut self, lane: u16, pass: &mut Pass<'_>) {
        self.start_over(pass);
        self.is_sharing = true;
        pass.count(Counter::LaneShared);
        let to = &*self.destination;
        pass.link
            .with_way(to, self.lane, |way, burst| way.share(lane, to, burst));
    }

    fn follow_report(&mut self, report: &Report, route: Option<&Route>, pass: &mut Pass<'_>) {
        if report.was_used {
            self.used_at = pass.now;
        }
        if report.used_rc || report.wants_rc {
            self.rc_used_at = pass.now;
        }
        let event = match report.sender {
            None | Some(Health::Busy) => return,
            Some(Health::Idle) => return self.handle(Event::Flushed, route, pass),
            // As if its DREQ had reached us.
            Some(Health::Forgotten) => Event::Disconnected,
            Some(Health::Failed) => Event::Failed,
        };
        pass.count(Counter::ConnectionFailed);
        pass.log(
            &self.destination.address,
            fmt!("our connection: {:?}", event),
        );
        self.doubts_path = true;
        self.handle(event, route, pass);
    }

    fn interpret(&mut self, event: cm::Event, pass: &mut Pass<'_>) -> Option<Event> {
        Some(match event {
            cm::Event::Reply(private) => self.confirm(&private, pass),
            cm::Event::Rejected(reason) => {
                pass.count(Counter::Rejected);
                Event::Refused(match reason {
                    Reject::INVALID_SERVICE_ID => Refusal::NoListener,
                    Reject::STALE => Refusal::Stale,
                    _ => Refusal::Other,
                })
            }
            cm::Event::Disconnected => Event::Disconnected,
            cm::Event::Unanswered => {
                pass.count(Counter::ConnectionFailed);
                self.doubts_path = true;
                Event::Failed
            }
            cm::Event::Established => return None,
        })
    }

    /// Answers the REP.
    fn confirm(&mut self, private: &[u8], pass: &mut Pass<'_>) -> Event {
        let Stage::Dialing { id, sender } = &mut self.stage else {
            return Event::Tick;
        };
        let ours = pass.hello();
        // A connection that carries less than UD does is of no use.
        let is_sound = |hello: &Hello| {
            hello.qpn() == self.destination.address.qpn && hello.mtu() >= pass.link.ud_mtu()
        };
        let Some(theirs) = Hello::parse(private).ok().filter(is_sound) else {
            pass.count(Counter::Refused);
            // Dropping the ID sends a REJ too.
            let _ = id.reject(Reject::CONSUMER, ours.as_bytes());
            return Event::Refused(Refusal::Other);
        };
        if id
            .confirm(sender.pipe.qp(), &TUNING, ours.as_bytes())
            .is_err()
        {
            pass.count(Counter::ConnectionFailed);
            return Event::Failed;
        }
        sender.mtu = theirs.mtu();
        sender.leaves_checksums =
            pass.link.common.negotiates_checksums() && Greeting::offers_checksums(private);
        if let Stage::Dialing { id, sender } = mem::replace(&mut self.stage, Stage::Closed) {
            let qp = sender.pipe.qp().clone();
            if let Some(sender) = pass.link.attach(&self.destination, self.lane, sender) {
                self.stage = Stage::Dialing { id, sender };
                return Event::Failed;
            }
            self.stage = Stage::Open { id, qp };
        }
        pass.count(Counter::Opened);
        self.rc_used_at = pass.now;
        Event::Connected
    }

    fn handle(&mut self, event: Event, route: Option<&Route>, pass: &mut Pass<'_>) {
        self.was_denied |= event == Event::Refused(Refusal::Other);
        match self.machine.handle(event, pass.now) {
            Some(Action::Dial(form)) => {
                self.close(pass);
                let (counter, event) = match route
                    .ok_or(EHOSTUNREACH)
                    .and_then(|route| self.dial(form, route, pass))
                {
                    Ok(()) => return,
                    Err(ENOSPC) => (Counter::Refused, Event::Refused(Refusal::Other)),
                    Err(_) => (Counter::ConnectionFailed, Event::Failed),
                };
                pass.count(counter);
                self.handle(event, route, pass);
            }
            Some(Action::Close) => self.close(pass),
            // The lane learns of it from the new status.
            Some(Action::Finish) | None => {}
        }
    }

    fn dial(&mut self, form: ServiceForm, route: &Route, pass: &mut Pass<'_>) -> Result {
        let (hardware, receiver) = (pass.hardware, pass.link.shared_receiver(self.lane));
        let sender = pass.drains.track_sender(|slot| {
            let pipe = hardware.new_pipe(receiver, self.lane, slot)?;
            Ok(KBox::new(Sender::new(pipe, slot), GFP_KERNEL)?)
        })?;
        let service_id = form.service_id(self.destination.address.qpn);
        let greeting = Greeting::new(pass.hello(), pass.link.common.negotiates_checksums());
        match Id::connect(
            sender.pipe.qp(),
            &route.path,
            service_id,
            &TUNING,
            greeting.as_bytes(),
            hardware.alarm(),
        ) {
            Ok(id) => {
                self.stage = Stage::Dialing { id, sender };
                Ok(())
            }
            Err(error) => {
                self.drain(sender, false, pass);
                Err(error)
            }
        }
    }

    fn close(&mut self, pass: &mut Pass<'_>) {
        match mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Closed => {}
            Stage::Dialing { sender, .. } => self.drain(sender, false, pass),
            Stage::Open { id, .. } => {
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
