// SPDX-License-Identifier: GPL-2.0

//! A model of one host's ib_cm: the exchange of messages, its retries, and the check for staleness.

use super::fabric::{self, Envelope, Fabric, Lid, Repeated};
use ipoib_proto::{machine::outgoing::Refusal, wire::Gid, Millis};
use std::collections::{BTreeMap, VecDeque};

pub type Id = u64;
pub type PrivateData = [u8; 8];

const RESPONSE_TIMEOUT: Millis = 512;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub kind: Kind,
    from: End,
    /// Unknown until the other side has answered.
    to: Option<Id>,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Req(u64, PrivateData),
    Rep(PrivateData),
    Rtu,
    Rej(Refusal),
    Dreq,
    Drep,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
struct End {
    id: Id,
    port: Gid,
    qpn: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Request(Gid, PrivateData),
    Reply(PrivateData),
    Established,
    Rejected(Refusal),
    Disconnected,
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    Ended,
}

#[derive(Debug)]
struct Connection {
    state: State,
    local: End,
    remote: Option<End>,
    /// Ours and the peer's.
    lids: (Lid, Lid),
    unanswered: Option<Repeated>,
}

impl Connection {
    fn envelope(&self, kind: Kind) -> Envelope {
        let message = fabric::Message::Cm(Message {
            kind,
            from: self.local,
            to: self.remote.map(|remote| remote.id),
        });
        let (from, to) = self.lids;
        Envelope { from, to, message }
    }

    fn tell(&self, fabric: &mut Fabric, kind: Kind) {
        let Envelope { from, to, message } = self.envelope(kind);
        fabric.send(from, to, message);
    }

    fn ask(&mut self, fabric: &mut Fabric, kind: Kind, state: State, tries: u32) {
        let envelope = self.envelope(kind);
        self.unanswered = Some(Repeated::send(fabric, envelope, tries, RESPONSE_TIMEOUT));
        self.state = state;
    }

    fn enter(&mut self, state: State) {
        self.unanswered = None;
        self.state = state;
    }

    /// The remote end, if it is on `port` and the connection has not ended.
    fn live_end_on(&self, port: Gid) -> Option<End> {
        self.remote
            .filter(|end| end.port == port && self.state != State::Ended)
    }
}

#[derive(Debug)]
pub struct Cm {
    port: Gid,
    lid: Lid,
    services: Vec<u64>,
    tries: u32,
    next_qpn: u32,
    connections: BTreeMap<Id, Connection>,
    pub events: VecDeque<(Id, Event)>,
}

impl Cm {
    pub fn new(port: Gid, lid: Lid, services: Vec<u64>, tries: u32, first_qpn: u32) -> Self {
        Self {
            port,
            lid,
            services,
            tries,
            next_qpn: first_qpn,
            connections: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    /// Makes an ID and a queue pair.
    fn create(&mut self, fabric: &mut Fabric, to: Lid, remote: Option<End>) -> Connection {
        self.next_qpn += 1;
        let local = End {
            id: fabric.unique(),
            port: self.port,
            qpn: self.next_qpn,
        };
        Connection {
            state: State::ReqReceived,
            local,
            remote,
            lids: (self.lid, to),
            unanswered: None,
        }
    }

    pub fn request(&mut self, fabric: &mut Fabric, to: Lid, service: u64, data: PrivateData) -> Id {
        let mut connection = self.create(fabric, to, None);
        connection.ask(fabric, Kind::Req(service, data), State::ReqSent, self.tries);
        let id = connection.local.id;
        self.connections.insert(id, connection);
        id
    }

    pub fn reply(&mut self, fabric: &mut Fabric, id: Id, data: PrivateData) {
        let connection = self.connections.get_mut(&id).unwrap();
        connection.ask(fabric, Kind::Rep(data), State::RepSent, self.tries);
    }

    /// Sends the RTU. Returns where the connection leads.
    pub fn confirm(&mut self, fabric: &mut Fabric, id: Id) -> ((Lid, Lid), Id) {
        let connection = self.connections.get_mut(&id).unwrap();
        connection.enter(State::Established);
        connection.tell(fabric, Kind::Rtu);
        (connection.lids, connection.remote.unwrap().id)
    }

    pub fn notify(&mut self, fabric: &mut Fabric, id: Id) {
        let connection = self.connections.get_mut(&id).unwrap();
        if connection.state == State::RepSent && !fabric.call_fails() {
            fabric.note("established by data");
            connection.enter(State::Established);
            self.events.push_back((id, Event::Established));
        }
    }

    /// Takes leave of the peer with one message, which is not repeated.
    pub fn destroy(&mut self, fabric: &mut Fabric, id: Id) {
        let connection = self.connections.remove(&id).expect("destroyed twice");
        self.events.retain(|&(of, _)| of != id);
        match connection.state {
            State::Established => connection.tell(fabric, Kind::Dreq),
            State::DreqSent | State::Ended => {}
            _ => connection.tell(fabric, Kind::Rej(Refusal::Other)),
        }
    }

    pub fn receive(&mut self, fabric: &mut Fabric, from: Lid, message: Message) {
        let sender = message.from;
        let known = self.connections.iter().find_map(|(&id, connection)| {
            (connection.live_end_on(sender.port)?.id == sender.id).then_some(id)
        });
        let id = message.to.or(known);
        match (
            message.kind,
            id.filter(|id| self.connections.contains_key(id)),
        ) {
            (_, Some(id)) => self.advance(fabric, id, message),
            (Kind::Req(service, data), None) => {
                let connection = self.create(fabric, from, Some(sender));
                if self.is_stale(fabric, sender) {
                    connection.tell(fabric, Kind::Rej(Refusal::Stale));
                } else if !self.services.contains(&service) {
                    fabric.note("no listener");
                    connection.tell(fabric, Kind::Rej(Refusal::NoListener));
                } else {
                    self.events
                        .push_back((connection.local.id, Event::Request(message.from.port, data)));
                    self.connections.insert(connection.local.id, connection);
                }
            }
            (Kind::Dreq, None) => self
                .create(fabric, from, Some(sender))
                .tell(fabric, Kind::Drep),
            _ => {}
        }
    }

    /// Whether another connection has the same remote queue pair. That one is then disconnected.
    fn is_stale(&mut self, fabric: &mut Fabric, end: End) -> bool {
        let clashes = |old: End| old.qpn == end.qpn && old.id != end.id;
        let mut connections = self.connections.values_mut();
        let Some(old) = connections.find(|old| old.live_end_on(end.port).is_some_and(clashes))
        else {
            return false;
        };
        fabric.note("stale");
        if old.state == State::Established {
            old.ask(fabric, Kind::Dreq, State::DreqSent, self.tries);
        }
        true
    }

    fn advance(&mut self, fabric: &mut Fabric, id: Id, message: Message) {
        use State::*;
        let state = self.connections[&id].state;
        let is_stale = matches!((state, message.kind), (ReqSent, Kind::Rep(_)))
            && self.is_stale(fabric, message.from);
        let connection = self.connections.get_mut(&id).unwrap();
        // A late copy of a REQ makes a second passive end, which is a stranger to this connection.
        if connection
            .remote
            .is_some_and(|remote| remote.id != message.from.id)
            && state != DreqSent
        {
            return;
        }
        let (state, event) = match (state, message.kind) {
            // The REQ is repeated at its timeout, and then gets another queue pair.
            (ReqSent, Kind::Rep(_)) if is_stale => {
                connection.remote = Some(message.from);
                connection.tell(fabric, Kind::Rej(Refusal::Stale));
                connection.remote = None;
                return;
            }
            (ReqSent, Kind::Rep(data)) => {
                connection.remote = Some(message.from);
                (RepReceived, Event::Reply(data))
            }
            (Established, Kind::Rep(_)) => return connection.tell(fabric, Kind::Rtu),
            (RepSent, Kind::Rtu) => (Established, Event::Established),
            (ReqSent | RepSent | Established | DreqSent, Kind::Rej(reason)) => {
                (Ended, Event::Rejected(reason))
            }
            (RepSent | Established | DreqSent, Kind::Dreq) => {
                connection.tell(fabric, Kind::Drep);
                (Ended, Event::Disconnected)
            }
            (DreqSent, Kind::Drep) => (Ended, Event::Disconnected),
            _ => return,
        };
        connection.enter(state);
        self.events.push_back((id, event));
    }

    pub fn tick(&mut self, fabric: &mut Fabric) {
        for (&id, connection) in &mut self.connections {
            if connection
                .unanswered
                .as_mut()
                .is_some_and(|sent| sent.expires(fabric))
            {
                fabric.note("CM timeout");
                connection.enter(State::Ended);
                self.events.push_back((id, Event::TimedOut));
            }
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        let unanswered = self
            .connections
            .values()
            .flat_map(|connection| &connection.unanswered);
        unanswered.map(|sent| sent.due).min()
    }

    /// How many IDs, each with a queue pair, exist.
    pub fn ids(&self) -> usize {
        self.connections.len()
    }
}
