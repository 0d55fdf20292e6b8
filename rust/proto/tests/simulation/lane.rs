// SPDX-License-Identifier: GPL-2.0

//! What the driver's [`ActiveLane`] acts on: models of a QP, a CM ID and a lane's packet path.
//!
//! [`ActiveLane`]: ipoib_proto::cm::active::ActiveLane

use super::{
    cm,
    fabric::{Fabric, Fate, Lid, Message, Packet},
    peer::{Port, UD_MTU},
    rc,
};
use ipoib_proto::{
    cm::{
        active::{CmEvent, Io, Needs, Note, Report, Sent},
        health::Monitor,
    },
    failure::Failure,
    machine::outgoing::{Refusal, PATIENCE},
    route::{prefers_rc, route, RcStatus, Route, UdStatus},
    wire::{Hello, LinkAddress, ServiceForm, Traffic},
    Millis,
};
use std::{collections::VecDeque, mem};

#[derive(Debug)]
struct Connection {
    id: cm::Id,
    events: VecDeque<cm::Event>,
    sender: Option<rc::Sender>,
    monitor: Monitor,
}

/// One lane's connection to one peer, and its packet path.
#[derive(Debug, Default)]
pub struct Lane {
    connection: Option<Connection>,
    /// A REQ for this service ID waits for its turn.
    waiting: Option<ServiceForm>,
    /// The REQ could not be sent, and the policy has yet to close the attempt.
    is_unsent: bool,
    status: RcStatus,
    shared_lane: Option<u16>,
    backlog: Vec<Packet>,
    /// The packets for the lane that it shares, with that lane's number.
    pub handed_off: Vec<(u16, Packet)>,
    report: Report,
    /// The packet path or the CM has asked for a visit.
    pub has_event: bool,
}

impl Lane {
    /// Queues an event for the lane, if `id` is its own.
    pub fn offer(&mut self, id: cm::Id, event: cm::Event) -> bool {
        let own = self.connection.as_mut().filter(|own| own.id == id);
        let is_own = own.map(|own| own.events.push_back(event)).is_some();
        self.has_event |= is_own;
        is_own
    }

    pub fn sender(&mut self) -> Option<&mut rc::Sender> {
        self.connection.as_mut()?.sender.as_mut()
    }

    fn has_dialled(&self) -> bool {
        self.connection.is_some() || self.waiting.is_some() || self.is_unsent
    }

    pub fn is_at_rest(&self) -> bool {
        !self.has_dialled() && self.backlog.is_empty() && self.handed_off.is_empty()
    }
}

pub struct LaneIo<'a> {
    pub lane: &'a mut Lane,
    pub fabric: &'a mut Fabric,
    pub port: &'a mut Port,
    pub peer: LinkAddress,
    pub lid: Option<Lid>,
    pub ud: UdStatus,
}

impl LaneIo<'_> {
    pub fn submit(&mut self, packet: Packet) {
        self.lane.report.was_used = true;
        self.dispatch(packet);
        self.lane.has_event |= !self.lane.backlog.is_empty();
    }

    /// Sends the REQ that waits, and returns whether there was one. So few hosts never have to wait
    /// for a slot.
    pub fn take_turn(&mut self) -> bool {
        let Some(form) = self.lane.waiting.take() else {
            return false;
        };
        let lid = self.lid.filter(|_| !self.fabric.call_fails());
        let (service, hello) = (form.service_id(self.peer.qpn), self.port.hello());
        self.lane.is_unsent = lid.is_none();
        self.lane.connection = lid.map(|lid| Connection {
            id: self.port.cm.request(self.fabric, lid, service, hello),
            events: VecDeque::new(),
            sender: None,
            monitor: Monitor::default(),
        });
        true
    }

    fn dispatch(&mut self, packet: Packet) {
        let lane = &mut *self.lane;
        let rc = prefers_rc(self.port.mode, &self.peer, Traffic::Data).then_some(lane.status);
        match (rc, lane.shared_lane) {
            (None | Some(RcStatus::Up), _) => {}
            (_, Some(other)) => return lane.handed_off.push((other, packet)),
            _ => lane.has_event |= !mem::replace(&mut lane.report.wants_rc, true),
        }
        match route(rc, self.ud, packet.len <= UD_MTU) {
            Route::Rc => {
                lane.report.used_rc = true;
                lane.sender().unwrap().post(self.fabric, packet);
            }
            Route::Ud => {
                let message = Message::Unicast(self.peer, packet);
                self.fabric.send(self.port.lid, self.lid.unwrap(), message);
            }
            Route::Wait if self.fabric.now < packet.sent_at + PATIENCE => lane.backlog.push(packet),
            Route::Wait if self.ud != UdStatus::Up => self.fabric.record(packet, Fate::Unreachable),
            Route::Wait | Route::TooBig => self.fabric.record(packet, Fate::TooBig),
            Route::Unreachable => self.fabric.record(packet, Fate::Unreachable),
        }
    }

    fn flush_backlog(&mut self) {
        for packet in mem::take(&mut self.lane.backlog) {
            self.dispatch(packet);
        }
    }
}

impl Io for LaneIo<'_> {
    fn now(&self) -> Millis {
        self.fabric.now
    }

    fn seed(&mut self) -> u32 {
        self.fabric.rng.u32()
    }

    fn send_req(&mut self, form: ServiceForm) {
        assert!(!self.lane.has_dialled(), "two connections");
        self.lane.waiting = Some(form);
    }

    fn take_cm_event(&mut self) -> Option<CmEvent> {
        if self.lane.is_unsent {
            return Some(CmEvent::Failed(Failure::LocalError));
        }
        let connection = self.lane.connection.as_mut()?;
        Some(match connection.events.pop_front()? {
            cm::Event::Reply(data) => {
                assert_eq!(Hello::parse(&data).unwrap().qpn(), self.peer.qpn);
                let ends = self.port.cm.confirm(self.fabric, connection.id);
                connection.sender = Some(rc::Sender::new(ends));
                CmEvent::Connected
            }
            cm::Event::Rejected(Refusal::NoListener) => CmEvent::Failed(Failure::NoListener),
            cm::Event::Rejected(Refusal::Stale) => CmEvent::Failed(Failure::Stale),
            cm::Event::Rejected(Refusal::Other) => CmEvent::Failed(Failure::Rejected),
            cm::Event::Disconnected => CmEvent::Disconnected,
            cm::Event::TimedOut => CmEvent::Failed(Failure::NoAnswer),
            cm::Event::Request(..) | cm::Event::Established => unreachable!(),
        })
    }

    /// The model sends nothing again, so that a packet which arrives twice is a fault.
    fn close(&mut self, requeues: impl FnOnce(Sent) -> bool) {
        assert!(self.lane.has_dialled(), "nothing to close");
        (self.lane.waiting, self.lane.is_unsent) = (None, false);
        let Some(connection) = self.lane.connection.take() else {
            return;
        };
        if let Some(sends) = connection.sender.map(|it| it.sends(self.fabric.now)) {
            requeues(Sent {
                any_delivered: sends.delivered != 0,
                any_stranded: sends.outstanding != 0,
            });
            self.lane.status = RcStatus::Coming;
        }
        self.port.cm.destroy(self.fabric, connection.id);
    }

    fn report(&mut self) -> Report {
        let connection = self.lane.connection.as_ref();
        let health = connection.and_then(|connection| {
            let sends = connection.sender.as_ref()?.sends(self.fabric.now);
            Some(connection.monitor.health(&sends))
        });
        let report = self.lane.report;
        (self.lane.report.was_used, self.lane.report.used_rc) = (false, false);
        Report { health, ..report }
    }

    fn update(&mut self, status: RcStatus, clears_request: bool) -> Needs {
        self.lane.status = status;
        self.lane.report.wants_rc &= !clears_request && status != RcStatus::Up;
        self.flush_backlog();
        let oldest = self.lane.backlog.iter().map(|packet| packet.sent_at).min();
        Needs {
            backlog_age: oldest.map(|at| self.fabric.now - at),
            wants_rc: self.lane.report.wants_rc,
        }
    }

    fn put_on_probation(&mut self) {
        let connection = self.lane.connection.as_mut().unwrap();
        let sends = connection.sender.as_ref().unwrap().sends(self.fabric.now);
        connection.monitor.put_on_probation(sends.delivered);
    }

    fn share(&mut self, lane: Option<u16>) {
        self.lane.shared_lane = lane;
        self.flush_backlog();
    }

    fn forget_neighbour(&mut self) {
        self.fabric.note("neighbour forgotten");
    }

    fn note(&mut self, note: Note) {
        match note {
            Note::Failed(failure) => self.fabric.note(failure.name()),
            Note::Shared => self.fabric.note("shared"),
            Note::Connecting | Note::Opened | Note::Closed(_) => {}
        }
    }
}
