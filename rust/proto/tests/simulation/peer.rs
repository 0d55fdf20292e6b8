// SPDX-License-Identifier: GPL-2.0

//! What a host keeps for each peer: it carries out the path's and the outgoing machine's actions.

use super::{
    cm::{self, Cm},
    fabric::{Fabric, Fate, Lid, Message, Packet},
    rc,
    sa::{Answer, Pending, Query},
};
use ipoib_proto::{
    machine::{
        outgoing::{self, Action, Event},
        path,
    },
    mtu::Mode,
    route::{prefers_rc, route, RcStatus, Route, UdStatus},
    wire::{Hello, LinkAddress, Traffic, MAX_RECEIVE_SIZE},
    Millis,
};
use std::mem;
use zerocopy::transmute;

pub const UD_MTU: u32 = 2044;

/// The silence after which a connection that we opened is closed.
const IDLE_LIMIT: Millis = 20_000;

/// The parts of a host that its peers and groups use.
#[derive(Debug)]
pub struct Port {
    pub address: LinkAddress,
    pub lid: Lid,
    pub mode: Mode,
    pub cm: Cm,
}

impl Port {
    pub fn hello(&self) -> cm::PrivateData {
        transmute!(Hello::new(self.address.qpn, MAX_RECEIVE_SIZE))
    }
}

#[derive(Debug)]
struct Connection {
    id: cm::Id,
    sender: Option<rc::Sender>,
    is_finishing: bool,
}

#[derive(Debug)]
pub struct Peer {
    address: LinkAddress,
    path: path::Machine,
    query: Option<Pending>,
    lid: Option<Lid>,
    outgoing: outgoing::Machine,
    connection: Option<Connection>,
    backlog: Vec<Packet>,
    used_at: Millis,
    /// When the outgoing machine last asked to be ticked.
    tick_at: Option<Millis>,
}

impl Peer {
    pub fn new(fabric: &mut Fabric, address: LinkAddress) -> Self {
        Self {
            address,
            path: path::Machine::new(fabric.rng.u32()),
            query: None,
            lid: None,
            outgoing: outgoing::Machine::new(fabric.rng.u32()),
            connection: None,
            backlog: Vec::new(),
            used_at: fabric.now,
            tick_at: None,
        }
    }

    pub fn queue(&mut self, packet: Packet) {
        self.used_at = packet.sent_at;
        self.backlog.push(packet);
    }

    pub fn drive(&mut self, fabric: &mut Fabric, port: &mut Port, event: Event) {
        let action = self.outgoing.handle(event, fabric.now);
        self.tick_at = self.outgoing.deadline(fabric.now);
        match action {
            Some(Action::Dial(form)) => {
                self.close(fabric, port);
                if fabric.call_fails() {
                    return self.drive(fabric, port, Event::Failed);
                }
                let service = form.service_id(self.address.qpn);
                self.connection = Some(Connection {
                    id: port
                        .cm
                        .request(fabric, self.lid.unwrap(), service, port.hello()),
                    sender: None,
                    is_finishing: false,
                });
            }
            Some(Action::Finish) => self.connection.as_mut().unwrap().is_finishing = true,
            Some(Action::Close) => {
                let is_dialing = self.connection.as_ref().is_some_and(|c| c.sender.is_none());
                if event == Event::Tick {
                    fabric.note(if is_dialing {
                        "dial limit"
                    } else {
                        "finish limit"
                    });
                }
                self.close(fabric, port);
                if matches!(event, Event::Failed | Event::Tick) {
                    self.outdate(fabric);
                }
            }
            None => {}
        }
    }

    fn close(&mut self, fabric: &mut Fabric, port: &mut Port) {
        if let Some(connection) = self.connection.take() {
            port.cm.destroy(fabric, connection.id);
        }
    }

    pub fn outdate(&mut self, fabric: &Fabric) {
        self.path.handle(path::Event::Outdated, fabric.now);
    }

    pub fn owns(&self, id: cm::Id) -> bool {
        self.connection
            .as_ref()
            .is_some_and(|connection| connection.id == id)
    }

    pub fn on_cm_event(&mut self, fabric: &mut Fabric, port: &mut Port, event: cm::Event) {
        let connection = self.connection.as_mut().unwrap();
        let event = match event {
            cm::Event::Reply(data) => {
                assert_eq!(Hello::parse(&data).unwrap().qpn(), self.address.qpn);
                connection.sender = Some(rc::Sender::new(port.cm.confirm(fabric, connection.id)));
                Event::Connected
            }
            cm::Event::Rejected(reason) => Event::Refused(reason),
            cm::Event::Disconnected => Event::Disconnected,
            cm::Event::TimedOut => Event::Failed,
            cm::Event::Request(_) | cm::Event::Established => unreachable!(),
        };
        self.drive(fabric, port, event);
    }

    /// Takes an answer to query `id`, which may be another's. With no `id`, looks for a timeout.
    pub fn on_answer(
        &mut self,
        fabric: &mut Fabric,
        port: &mut Port,
        id: Option<u64>,
        answer: Answer,
    ) {
        if !Pending::ends(&mut self.query, fabric, id) {
            return;
        }
        let Answer::Path(lid) = answer else {
            fabric.note("no path");
            self.path.handle(path::Event::Failed, fabric.now);
            return;
        };
        self.path.handle(path::Event::Resolved, fabric.now);
        if self.lid.replace(lid).is_some_and(|old| old != lid) {
            fabric.note("new LID");
            self.drive(fabric, port, Event::Unwanted);
        }
    }

    pub fn sender(&mut self) -> Option<&mut rc::Sender> {
        self.connection.as_mut()?.sender.as_mut()
    }

    /// Does all that is due, and sends what can be sent.
    pub fn work(&mut self, fabric: &mut Fabric, port: &mut Port) {
        self.on_answer(fabric, port, None, Answer::TimedOut);
        if self.tick_at.is_some_and(|at| at <= fabric.now) {
            self.drive(fabric, port, Event::Tick);
        }
        if self.sender().is_some_and(|sender| sender.fails(fabric)) {
            fabric.note("RC retries exhausted");
            self.drive(fabric, port, Event::Failed);
        }
        if self
            .connection
            .as_ref()
            .is_some_and(|connection| connection.is_finishing)
            && self.sender().unwrap().deadline().is_none()
        {
            self.drive(fabric, port, Event::Flushed);
        }
        for packet in mem::take(&mut self.backlog) {
            self.transmit(fabric, port, packet);
        }
    }

    fn transmit(&mut self, fabric: &mut Fabric, port: &mut Port, packet: Packet) {
        let now = fabric.now;
        if self.path.handle(path::Event::Needed, now).is_some() {
            let query = Pending::send(fabric, port.lid, Query::Path(self.address.gid));
            assert!(self.query.replace(query).is_none(), "two queries");
        }
        let ud = match (self.lid, &self.query) {
            (Some(_), _) => UdStatus::Up,
            (None, Some(_)) => UdStatus::Coming,
            (None, None) => UdStatus::Down,
        };
        let rc = prefers_rc(port.mode, &self.address, Traffic::Data).then(|| {
            if ud == UdStatus::Up {
                self.drive(fabric, port, Event::Wanted);
            }
            self.outgoing.status(now)
        });
        match route(rc, ud, packet.len <= UD_MTU) {
            Route::Rc => self.sender().unwrap().post(fabric, packet),
            Route::Ud => {
                assert!(packet.len <= UD_MTU);
                fabric.send(
                    port.lid,
                    self.lid.unwrap(),
                    Message::Unicast(self.address, packet),
                );
            }
            Route::Wait => {
                assert!(
                    now < packet.sent_at + 60_000,
                    "{packet:?} is stuck in {self:?}"
                );
                self.backlog.push(packet);
            }
            Route::TooBig => fabric.record(packet, Fate::TooBig),
            Route::Unreachable => fabric.record(packet, Fate::Unreachable),
        }
    }

    /// Closes the connection if it is idle. An attempt is left to its machine's own limit.
    pub fn sweep(&mut self, fabric: &mut Fabric, port: &mut Port) {
        let is_up = self.outgoing.status(fabric.now) == RcStatus::Up;
        if is_up && fabric.now >= self.used_at + IDLE_LIMIT {
            self.drive(fabric, port, Event::Unwanted);
        }
    }

    pub fn deadline(&mut self) -> Option<Millis> {
        let resend = self.sender().and_then(|sender| sender.deadline());
        let query = self.query.as_ref().map(|query| query.sent.due);
        [self.tick_at, resend, query].into_iter().flatten().min()
    }

    /// Whether nothing is held, and both machines would start afresh on traffic.
    pub fn is_at_rest(&self, now: Millis) -> bool {
        let (mut path, mut outgoing) = (self.path, self.outgoing);
        self.backlog.is_empty()
            && self.query.is_none()
            && self.connection.is_none()
            && path
                .handle(path::Event::Needed, now + path::MAX_AGE)
                .is_some()
            && outgoing.handle(Event::Wanted, now).is_some()
    }
}
