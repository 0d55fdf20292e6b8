// SPDX-License-Identifier: GPL-2.0

//! A stand-in for the driver: it feeds the machines, and carries out what they say.

use super::{
    cm::{self, Cm},
    fabric::{Datagram, Envelope, Fabric, Fate, Lid, Message, Packet},
    peer::{Peer, Port},
    rc,
    sa::{self, Answer, Pending, Query, BROADCAST},
};
use ipoib_proto::{
    cm::request::{self, Verdict},
    machine::{group, incoming, record},
    mtu::Mode,
    wire::{Gid, Hello, LinkAddress, Qpn, ServiceForm},
    Millis,
};
use std::collections::BTreeMap;

/// The group that only some hosts listen to.
pub const GROUP: usize = 1;

/// How often idleness is sampled, and the stack's ARP tells others our address.
const SWEEP_INTERVAL: Millis = 5_000;

/// The IB core's.
const JOIN_TIMEOUT: Millis = 3_000;

const TICK: incoming::Event = incoming::Event::Tick { idle_limit: 60_000 };

/// What stays the same over a reboot.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub mode: Mode,
    pub advertises_rc: bool,
    pub listens_on: &'static [ServiceForm],
    /// How many connections it accepts.
    pub limit: usize,
    pub lanes: u16,
    pub listens_to_group: bool,
    /// How often the CM sends a message that gets no answer.
    pub cm_tries: u32,
}

impl Config {
    pub const USUAL: Self = Self {
        mode: Mode::Connected,
        advertises_rc: true,
        listens_on: &[ServiceForm::Linux, ServiceForm::Rfc],
        limit: 4096,
        lanes: 1,
        listens_to_group: true,
        cm_tries: 16,
    };
}

#[derive(Debug)]
struct Group {
    machine: group::Machine,
    join: Option<Pending>,
    is_open: bool,
}

#[derive(Debug)]
struct Accepted {
    machine: incoming::Machine,
    receiver: rc::Receiver,
    summary: request::Accepted,
}

#[derive(Debug)]
pub struct Host {
    index: usize,
    limit: usize,
    pub port: Port,
    neighbours: BTreeMap<usize, LinkAddress>,
    /// Every address that was ever sent to, so that no machine escapes the final check.
    peers: BTreeMap<(Gid, u32), Peer>,
    accepted: BTreeMap<cm::Id, Accepted>,
    groups: [Group; 2],
    sweep_at: Millis,
    pub wake_at: Millis,
}

impl Host {
    /// A host whose queue pairs are numbered from `qpn`.
    pub fn boot(fabric: &mut Fabric, index: usize, config: Config, lid: Lid, qpn: u32) -> Self {
        let gid = Gid([index as u8; 16]);
        let address = LinkAddress::new(Qpn::new(qpn), gid, config.advertises_rc);
        let services = config
            .listens_on
            .iter()
            .map(|form| form.service_id(address.qpn));
        Self {
            index,
            limit: config.limit,
            port: Port {
                address,
                lid,
                mode: config.mode,
                lanes: config.lanes,
                cm: Cm::new(gid, lid, services.collect(), config.cm_tries, qpn),
            },
            neighbours: BTreeMap::new(),
            peers: BTreeMap::new(),
            accepted: BTreeMap::new(),
            groups: [true, config.listens_to_group].map(|listens| Group {
                machine: group::Machine::new(
                    group::JoinState::of(&Gid::BROADCAST, listens),
                    fabric.rng.u32(),
                ),
                join: None,
                is_open: false,
            }),
            sweep_at: fabric.now + SWEEP_INTERVAL,
            wake_at: fabric.now,
        }
    }

    pub fn send(&mut self, fabric: &mut Fabric, to: usize, packet: Packet) {
        let Some(&address) = self.neighbours.get(&to) else {
            return fabric.record(packet, Fate::Unreachable);
        };
        let peer = self.peers.entry((address.gid, address.qpn.get()));
        peer.or_insert_with(|| Peer::new(fabric, address, self.port.lanes))
            .send(fabric, &mut self.port, packet);
    }

    pub fn multicast(&self, fabric: &mut Fabric, group: usize, datagram: Datagram) {
        if self.groups[group].is_open {
            fabric.send(self.port.lid, sa::LID, Message::Multicast(group, datagram));
        }
    }

    /// A new subnet manager asks every port to register again.
    pub fn reregister(&mut self, fabric: &mut Fabric) {
        for index in [BROADCAST, GROUP] {
            self.drive_group(fabric, index, group::Event::PortChanged);
            self.drive_group(fabric, index, group::Event::Lost);
        }
        let spread = record::spread(self.peers.len());
        for peer in self.peers.values_mut() {
            peer.reregister(fabric, &mut self.port, spread);
        }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.port.mode = mode;
        self.peers.values_mut().for_each(|peer| peer.is_due = true);
    }

    pub fn receive(&mut self, fabric: &mut Fabric, Envelope { from, to, message }: Envelope) {
        match message {
            Message::Cm(message) => self.port.cm.receive(fabric, from, message),
            Message::Rc(ack) if ack.packet.is_none() => {
                let senders = self.peers.values_mut().flat_map(Peer::senders);
                senders.for_each(|sender| sender.receive(fabric, ack));
            }
            Message::Rc(data) => {
                let accepted = self.accepted.get_mut(&data.connection);
                if accepted.is_some_and(|qp| qp.receiver.receive(fabric, (to, from), data)) {
                    self.drive_accepted(fabric, data.connection, incoming::Event::Data);
                }
            }
            Message::Answer(id, answer) => {
                self.on_join_answer(fabric, Some(id), answer);
                for peer in self.peers.values_mut() {
                    peer.on_answer(fabric, &mut self.port, Some(id), answer);
                }
            }
            Message::Unicast(address, _) if address != self.port.address => {}
            Message::Unicast(_, packet) | Message::Multicast(_, Datagram::Data(packet)) => {
                fabric.record(packet, Fate::ByUd);
            }
            Message::Multicast(_, Datagram::Arp(host, address)) => {
                self.neighbours.insert(host, address);
            }
            Message::Multicast(_, Datagram::Announcement(host, address)) => {
                self.neighbours.insert(host, address);
                if let Some(peer) = self.peers.get_mut(&(address.gid, address.qpn.get())) {
                    peer.announced(fabric, &mut self.port, from);
                }
                self.multicast(
                    fabric,
                    BROADCAST,
                    Datagram::Arp(self.index, self.port.address),
                );
            }
            Message::Query(..) => unreachable!(),
        }
    }

    fn on_join_answer(&mut self, fabric: &mut Fabric, id: Option<u64>, answer: Answer) {
        for index in [BROADCAST, GROUP] {
            if Pending::ends(&mut self.groups[index].join, fabric, id) {
                let event = match answer {
                    Answer::Joined => group::Event::Joined,
                    Answer::Refused => group::Event::Refused,
                    _ => group::Event::Failed,
                };
                self.drive_group(fabric, index, event);
            }
        }
    }

    fn drive_group(&mut self, fabric: &mut Fabric, index: usize, event: group::Event) {
        let group = &mut self.groups[index];
        match group.machine.handle(event, fabric.now) {
            Some(group::Action::Join(_)) if fabric.call_fails() => {
                group.join = None;
                self.drive_group(fabric, index, group::Event::Failed);
            }
            Some(group::Action::Join(kind)) => {
                group.join = Some(Pending::send(
                    fabric,
                    self.port.lid,
                    Query::Join(index, kind),
                    JOIN_TIMEOUT,
                ));
            }
            Some(group::Action::Open) => {
                group.is_open = true;
                if index == BROADCAST {
                    let announcement = Datagram::Announcement(self.index, self.port.address);
                    self.multicast(fabric, index, announcement);
                }
            }
            Some(group::Action::Shut) => {
                fabric.note("join refused");
                group.is_open = false;
            }
            None => {}
        }
    }

    fn on_cm_event(&mut self, fabric: &mut Fabric, id: cm::Id, event: cm::Event) {
        if let Some(peer) = self
            .peers
            .values_mut()
            .find_map(|peer| peer.offer(id, event).then_some(peer))
        {
            return peer.work(fabric, &mut self.port);
        }
        match event {
            cm::Event::Request(gid, data) => {
                let hello = Hello::parse(&data).unwrap();
                assert_eq!(hello.mtu(), 65520);
                self.answer(fabric, id, LinkAddress::new(hello.qpn(), gid, false));
            }
            cm::Event::Established => self.drive_accepted(fabric, id, incoming::Event::Established),
            _ => self.drive_accepted(fabric, id, incoming::Event::Ended),
        }
    }

    fn answer(&mut self, fabric: &mut Fabric, id: cm::Id, peer: LinkAddress) {
        let summaries = self.accepted.values().map(|accepted| accepted.summary);
        let counts = (self.accepted.len(), self.limit);
        match request::admit(summaries.enumerate(), &peer, counts, fabric.now) {
            Verdict::Evict(index) => {
                fabric.note("evicted");
                let victim = *self.accepted.keys().nth(index).unwrap();
                self.drive_accepted(fabric, victim, incoming::Event::Ended);
                self.answer(fabric, id, peer);
            }
            Verdict::Accept if !fabric.call_fails() => {
                self.port.cm.reply(fabric, id, self.port.hello());
                let accepted = Accepted {
                    machine: incoming::Machine::new(fabric.now),
                    receiver: rc::Receiver::default(),
                    summary: request::Accepted {
                        peer,
                        is_half_open: true,
                        heard_at: fabric.now,
                        has_new_packets: false,
                    },
                };
                self.accepted.insert(id, accepted);
            }
            _ => self.port.cm.destroy(fabric, id),
        }
    }

    fn drive_accepted(&mut self, fabric: &mut Fabric, id: cm::Id, event: incoming::Event) {
        let accepted = self.accepted.get_mut(&id).unwrap();
        if event == incoming::Event::Data {
            accepted.summary.heard_at = fabric.now;
        }
        match accepted.machine.handle(event, fabric.now) {
            Some(incoming::Action::Notify) => self.port.cm.notify(fabric, id),
            Some(incoming::Action::Activate) => {
                assert!(accepted.summary.is_half_open, "activated twice");
                accepted.summary.is_half_open = false;
            }
            Some(incoming::Action::Close) => {
                if event == TICK {
                    fabric.note(if !accepted.summary.is_half_open {
                        "idle limit"
                    } else {
                        "half-open limit"
                    });
                }
                self.accepted.remove(&id);
                self.port.cm.destroy(fabric, id);
            }
            None => {}
        }
    }

    /// Ticks the accepted connections that `is_due` chooses.
    fn tick_accepted(&mut self, fabric: &mut Fabric, is_due: impl Fn(&Accepted) -> bool) {
        let due = self
            .accepted
            .iter()
            .filter(|(_, accepted)| is_due(accepted));
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.drive_accepted(fabric, id, TICK);
        }
    }

    /// Does all that is due, and sets `wake_at`.
    pub fn work(&mut self, fabric: &mut Fabric) {
        let now = fabric.now;
        let is_due = |deadline: Option<Millis>| deadline.is_some_and(|at| at <= now);
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_INTERVAL;
            self.multicast(
                fabric,
                BROADCAST,
                Datagram::Arp(self.index, self.port.address),
            );
            self.tick_accepted(fabric, |accepted| !accepted.summary.is_half_open);
            self.peers.values_mut().for_each(|peer| peer.is_due = true);
        }
        self.on_join_answer(fabric, None, Answer::TimedOut);
        for index in [BROADCAST, GROUP] {
            if is_due(self.groups[index].machine.deadline()) {
                self.drive_group(fabric, index, group::Event::Tick);
            }
        }
        self.tick_accepted(fabric, |accepted| is_due(accepted.machine.deadline()));
        self.port.cm.tick(fabric);
        while let Some((id, event)) = self.port.cm.events.pop_front() {
            self.on_cm_event(fabric, id, event);
        }
        for peer in self.peers.values_mut() {
            peer.work(fabric, &mut self.port);
        }
        self.wake_at = self
            .deadline()
            .map_or(self.sweep_at, |at| at.min(self.sweep_at));
        assert!(self.wake_at > now, "the worker spins: {self:#?}");
    }

    fn deadline(&mut self) -> Option<Millis> {
        let joins = self.groups.iter().flat_map(|group| &group.join);
        let groups = self.groups.iter().map(|group| group.machine.deadline());
        groups
            .chain(joins.map(|join| Some(join.sent.due)))
            .chain(
                self.accepted
                    .values()
                    .map(|accepted| accepted.machine.deadline()),
            )
            .chain(self.peers.values_mut().map(Peer::deadline))
            .chain([self.port.cm.deadline()])
            .flatten()
            .min()
    }

    /// Whether every group is joined, every other machine closed, and nothing held or awaited.
    pub fn is_at_rest(&mut self) -> bool {
        self.groups
            .iter()
            .all(|group| group.is_open && !group.machine.is_joining())
            && self.peers.values().all(Peer::is_at_rest)
            && self.accepted.is_empty()
            && self.port.cm.ids() == 0
            && self.deadline().is_none()
    }
}
