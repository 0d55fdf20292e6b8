// SPDX-License-Identifier: GPL-2.0

//! What a host keeps for each peer: the driver's path record and lanes, each with its model.

use super::{
    cm::{self, Cm},
    fabric::{Fabric, Lid, Packet},
    lane::{Lane, LaneIo},
    rc,
    sa::{Answer, Pending, Query},
};
use ipoib_proto::{
    cm::active::{ActiveLane, Conditions},
    failure::Failure,
    machine::{record, validity},
    mtu::Mode,
    route::UdStatus,
    wire::{Hello, LinkAddress, MAX_RECEIVE_SIZE},
    Millis,
};
use std::mem;
use zerocopy::transmute;

pub const UD_MTU: u32 = 2044;

/// The silence after which a connection that we opened is closed, and its path is not kept fresh.
const IDLE_LIMIT: Millis = 20_000;

/// The parts of a host that its peers and groups use.
#[derive(Debug)]
pub struct Port {
    pub address: LinkAddress,
    pub lid: Lid,
    pub mode: Mode,
    pub lanes: u16,
    pub cm: Cm,
}

impl Port {
    pub fn hello(&self) -> cm::PrivateData {
        transmute!(Hello::new(self.address.qpn, MAX_RECEIVE_SIZE))
    }
}

#[derive(Debug)]
pub struct Peer {
    address: LinkAddress,
    record: record::Machine,
    query: Option<Pending>,
    lid: Option<Lid>,
    lanes: Vec<(ActiveLane, Lane)>,
    used_at: Millis,
    /// All lanes must be visited.
    pub is_due: bool,
    wake_at: Option<Millis>,
}

impl Peer {
    pub fn new(fabric: &mut Fabric, address: LinkAddress, lanes: u16) -> Self {
        let lane = |_| {
            (
                ActiveLane::new(fabric.now, fabric.rng.u32()),
                Lane::default(),
            )
        };
        Self {
            address,
            lanes: (0..lanes).map(lane).collect(),
            record: record::Machine::new(fabric.rng.u32()),
            query: None,
            lid: None,
            used_at: fabric.now,
            is_due: false,
            wake_at: None,
        }
    }

    fn with_lane(
        &mut self,
        number: u16,
        (fabric, port): (&mut Fabric, &mut Port),
        act: impl FnOnce(&mut ActiveLane, &mut LaneIo<'_>),
    ) {
        let (policy, lane) = &mut self.lanes[usize::from(number)];
        let ud = self.record.status();
        let mut io = LaneIo {
            lane,
            fabric,
            port,
            peer: self.address,
            lid: self.lid.filter(|_| ud == UdStatus::Up),
            ud,
        };
        act(policy, &mut io);
    }

    fn with_each_lane(
        &mut self,
        fabric: &mut Fabric,
        port: &mut Port,
        act: impl Fn(&mut ActiveLane, &mut LaneIo<'_>),
    ) {
        (0..port.lanes).for_each(|number| self.with_lane(number, (fabric, port), &act));
        self.is_due = true;
    }

    pub fn send(&mut self, fabric: &mut Fabric, port: &mut Port, packet: Packet) {
        self.used_at = fabric.now;
        let number = fabric.rng.below(self.lanes.len()) as u16;
        self.with_lane(number, (fabric, port), |_, io| io.submit(packet));
    }

    /// Takes the peer's announcement of itself, which came from `lid`.
    pub fn announced(&mut self, fabric: &mut Fabric, port: &mut Port, lid: Lid) {
        if self.lid != Some(lid) {
            self.record.refresh(fabric.now);
        }
        self.with_each_lane(fabric, port, |policy, io| policy.doubt(io));
    }

    /// Takes the news that there is a new subnet manager.
    pub fn reregister(&mut self, fabric: &mut Fabric, port: &mut Port, spread: Millis) {
        self.query = None;
        (self.record).doubt(
            validity::Event::Suspected,
            fabric.now,
            spread,
            fabric.rng.u32(),
        );
        self.with_each_lane(fabric, port, |policy, io| policy.doubt(io));
    }

    /// Queues an event for the lane whose ID it is for, if there is one.
    pub fn offer(&mut self, id: cm::Id, event: cm::Event) -> bool {
        self.lanes.iter_mut().any(|(_, lane)| lane.offer(id, event))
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
        let (result, lid) = match answer {
            Answer::Path(lid) => (Ok(()), Some(lid)),
            Answer::TimedOut => (Err(Failure::SaSilent), self.lid),
            _ => (Err(Failure::SaRefused), None),
        };
        result.unwrap_or_else(|failure| fabric.note(failure.name()));
        self.record.adapt_timeout(result == Err(Failure::SaSilent));
        self.record.end_query(result, fabric.now);
        self.is_due = true;
        if mem::replace(&mut self.lid, lid).is_some_and(|old| Some(old) != lid) {
            fabric.note("path changed");
            self.with_each_lane(fabric, port, |policy, io| policy.start_over("new-path", io));
        }
    }

    pub fn senders(&mut self) -> impl Iterator<Item = &mut rc::Sender> {
        self.lanes.iter_mut().filter_map(|(_, lane)| lane.sender())
    }

    /// Does all that is due, and sends what can be sent.
    pub fn work(&mut self, fabric: &mut Fabric, port: &mut Port) {
        self.on_answer(fabric, port, None, Answer::TimedOut);
        let before = self.record.status();
        self.record.tick(false, fabric.now);
        self.is_due |= self.record.status() != before;
        let rounds = (0..16).position(|_| !self.advance_lanes(fabric, port));
        assert!(rounds.is_some(), "the lanes do not settle: {self:#?}");
        if self.lanes.iter().any(|(policy, _)| policy.has_backlog()) {
            self.record.hurry(fabric.now);
        }
        self.wake_at = self.record.tick(false, fabric.now);

        if fabric.now < self.used_at + IDLE_LIMIT {
            if let Some(timeout_ms) = self.record.start_query(fabric.now) {
                let query = Query::Path(self.address.gid);
                let query = Pending::send(fabric, port.lid, query, timeout_ms.into());
                assert!(self.query.replace(query).is_none(), "two queries");
            }
            let query_at = self.record.query_at();
            let query_at = query_at.filter(|&at| at < self.used_at + IDLE_LIMIT);
            self.wake_at = self.wake_at.into_iter().chain(query_at).min();
        }
    }

    /// Returns whether any lane has more to do at once.
    fn advance_lanes(&mut self, fabric: &mut Fabric, port: &mut Port) -> bool {
        let (is_due, now) = (mem::take(&mut self.is_due), fabric.now);
        for number in 0..port.lanes {
            let all = (0..).zip(self.lanes.iter().map(|(policy, _)| policy));
            let conditions = Conditions {
                mode: port.mode,
                is_reachable: self.record.status() == UdStatus::Up,
                idle_limit: IDLE_LIMIT,
                are_qps_scarce: false,
                sibling: ActiveLane::sibling(all, number),
            };
            let (mut doubts_path, mut has_dialled, mut handed_off) = (false, false, Vec::new());
            self.with_lane(number, (fabric, port), |policy, io| {
                let is_late = (io.lane.sender()).is_some_and(|sender| sender.work(io.fabric));
                let has_event = mem::take(&mut io.lane.has_event);
                let has_deadline = policy.deadline().is_some_and(|at| at <= now);
                if is_due || is_late || has_event || has_deadline {
                    policy.advance(&conditions, io);
                }
                io.lane.has_event = false;
                has_dialled = io.take_turn();
                doubts_path = policy.take_doubts_path();
                handed_off = mem::take(&mut io.lane.handed_off);
            });
            self.is_due |= has_dialled;
            if doubts_path {
                self.record.refresh(now);
            }
            for (other, packet) in handed_off {
                self.with_lane(other, (fabric, port), |_, io| io.submit(packet));
                self.is_due = true;
            }
        }
        self.is_due || (self.lanes.iter()).any(|(policy, _)| policy.deadline() == Some(now))
    }

    pub fn deadline(&mut self) -> Option<Millis> {
        let resend = self.senders().filter_map(|sender| sender.deadline()).min();
        let query = self.query.as_ref().map(|query| query.sent.due);
        let visits = self.lanes.iter().map(|(policy, _)| policy.deadline());
        visits.chain([self.wake_at, resend, query]).flatten().min()
    }

    /// Whether nothing is held or awaited.
    pub fn is_at_rest(&self) -> bool {
        let rests = |(policy, lane): &(ActiveLane, Lane)| !policy.is_busy() && lane.is_at_rest();
        self.query.is_none() && self.lanes.iter().all(rests)
    }
}
