// SPDX-License-Identifier: GPL-2.0

//! InfiniBand as every card sees it: ports, the switch, subnet management, UD, RC and faults.
//!
//! A [`Card`] keeps its queues in the host's memory, in formats of its own. It puts QPs and their
//! sends in its [`Hca`], and [`Fabric::run`] calls it back with what has become of them.

mod connected;
mod datagram;
mod hca;
mod management;
mod port;
mod qp;

pub use hca::Hca;
pub use port::{Cable, Count, Port};
pub use qp::{Address, Context, Path, Piece, Qp, QpKind, QpState, Request, Status};

use crate::{pci::Identity, violation::Checked};
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};
use subnet::{
    agent::Change,
    faults::{Action, Kind},
    header::Header,
    port_info::PortState,
    switch::{self, Heap},
};

/// As on an EDR switch.
const SWITCH_PORTS: u8 = 36;

/// What a card tells its host, apart from completions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// With the port's index.
    Port(usize, Change),
    /// The first message has reached a QP in RTR.
    Established(u32),
    Fatal(u32),
    /// A QP on an SRQ is in error, and will take no more receives.
    LastWqe(u32),
    /// A QP with a receive queue of its own is in error.
    Flush(u32),
}

/// A message that has passed the checks of its QP.
pub struct Arrival<'a> {
    pub header: &'a Header,
    pub path_bits: u8,
    pub payload: &'a [u8],
}

/// Why a QP did not receive a message. For all but the first, its card has completed a receive in
/// error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    NoBuffer,
    TooLong,
    BadBuffer,
}

/// One kind of card's interface to its driver.
pub trait Card: Send {
    fn identity(&self) -> Identity;
    fn ports(&self) -> usize;

    fn read(&mut self, bar: u32, offset: usize, data: &mut [u8]);
    fn write(&mut self, hca: &mut Hca, bar: u32, offset: usize, data: &[u8]) -> Checked;

    /// The oldest send of that QP has ended.
    fn complete_send(&mut self, hca: &mut Hca, qpn: u32, status: Status) -> Checked;
    fn receive(
        &mut self,
        hca: &mut Hca,
        qpn: u32,
        arrival: &Arrival<'_>,
    ) -> Checked<Result<(), Refusal>>;
    fn notify(&mut self, hca: &mut Hca, event: Event) -> Checked;
    /// Does what is due by `now`, and says when to call again.
    fn tick(&mut self, hca: &mut Hca, now: Instant) -> Checked<Option<Instant>>;
    /// The firmware forgets every object, and waits for the driver to start it again.
    fn crash(&mut self);

    /// In the words that [`Card::set_options`] takes.
    fn options(&self) -> String;
    /// Those that are not named get their defaults.
    fn set_options(&mut self, words: &str) -> Option<()>;
    /// The counts of the objects that the [`Hca`] does not know.
    fn objects(&self, hca: &Hca) -> Vec<(&'static str, usize)>;
    /// A line for each CQ that is moderated.
    fn moderation(&self) -> String;
}

pub struct Adapter {
    pub hca: Hca,
    pub card: Box<dyn Card>,
}

impl Adapter {
    pub fn write(&mut self, bar: u32, offset: usize, data: &[u8]) {
        let result = self.card.write(&mut self.hca, bar, offset, data);
        self.hca.check(result);
    }

    pub fn crash(&mut self) {
        self.card.crash();
        self.hca.stop();
    }

    /// Makes it like a card that has just been plugged in, but for its counters.
    pub fn configure(&mut self, options: &str) -> Option<()> {
        self.card.set_options(options)?;
        self.hca.ports.iter_mut().for_each(Port::mend);
        self.hca.refusals.set("none").map(drop)
    }

    fn complete_send(&mut self, qpn: u32, status: Status) {
        let result = self.card.complete_send(&mut self.hca, qpn, status);
        self.hca.check(result);
    }
}

/// The indexes of an adapter and of one of its ports.
pub type PortRef = (usize, usize);

struct Vectors;

impl Heap for Vectors {
    type Table<T> = Vec<T>;

    fn table<T: Clone>(entry: T, len: usize) -> Option<Vec<T>> {
        Some(vec![entry; len])
    }
}

pub struct Fabric {
    pub adapters: Vec<Adapter>,
    /// From a send's doorbell to its delivery.
    pub latency: Duration,
    switch: switch::Switch<PortRef, Vectors>,
    /// When a QP, of the adapter with that index, may have a send to go on with.
    alarms: BTreeSet<(Instant, usize, u32)>,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            adapters: Vec::new(),
            latency: Duration::ZERO,
            switch: switch::Switch::new(SWITCH_PORTS).expect("a Vec is never refused"),
            alarms: BTreeSet::new(),
        }
    }
}

impl Fabric {
    /// Cables a card to the switch, unless that is full.
    pub fn add(&mut self, name: &str, card: Box<dyn Card>) -> Option<()> {
        let index = self.adapters.len();
        let sockets = (0..card.ports()).map(|port| self.switch.plug((index, port)));
        let hca = Hca::new(name, index, &sockets.collect::<Option<Vec<_>>>()?);
        self.adapters.push(Adapter { hca, card });
        Some(())
    }

    /// Does all that is due by `now`, and says when there will be more.
    pub fn run(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, adapter, qpn)) = self.alarms.first().filter(|it| it.0 <= now) {
            self.alarms.pop_first();
            self.adapters[adapter].hca.wake(qpn);
        }
        while (0..self.adapters.len()).any(|index| self.step(index, now)) {}
        let ticks = self
            .adapters
            .iter_mut()
            .filter_map(|Adapter { hca, card }| {
                let next = card.tick(hca, now);
                hca.check(next)?
            });
        ticks.chain(self.alarms.first().map(|alarm| alarm.0)).min()
    }

    /// Does one piece of an adapter's work, and says whether it had any.
    fn step(&mut self, index: usize, now: Instant) -> bool {
        let Adapter { hca, card } = &mut self.adapters[index];
        if let Some(event) = hca.events.pop_front() {
            let result = card.notify(hca, event);
            hca.check(result);
        } else if let Some((port, up)) = hca.link_to_train() {
            self.train((index, port), up);
        } else if let Some(qpn) = hca.awake.pop_front() {
            while self.send_next(index, qpn, now).is_some() {}
        } else {
            return false;
        }
        true
    }

    /// Takes a QP's oldest send a step further. Returns `None` once the QP has to wait.
    fn send_next(&mut self, index: usize, qpn: u32, now: Instant) -> Option<()> {
        let adapter = &mut self.adapters[index];
        let qp = adapter.hca.qps.get_mut(&qpn)?;
        let (from, kind) = ((index, qp.context.port), qp.fault_kind());
        let port = &mut adapter.hca.ports[from.1];
        if kind.is_some_and(|kind| port.rules(Action::Hold).is_set(kind)) {
            return None;
        }
        let start = *qp
            .sends
            .front_mut()?
            .start
            .get_or_insert(now + self.latency);
        if qp.state != QpState::Rts {
            return self.finish_send(index, qpn, Status::Flushed);
        }
        // Later sends have been on their way meanwhile.
        let unseen = qp
            .sends
            .iter_mut()
            .rev()
            .take_while(|send| send.start.is_none());
        unseen.for_each(|send| send.start = Some(now + self.latency));
        if start > now {
            self.alarms.insert((start, index, qpn));
            return None;
        }
        let status = if kind.is_some_and(|kind| port.strikes(Action::Fail, kind)) {
            Status::LocalOperation
        } else if qp.kind == QpKind::Rc {
            self.send_connected(from, qpn, now)?
        } else {
            self.send_datagrams(from, qpn)?
        };
        self.finish_send(index, qpn, status)
    }

    fn finish_send(&mut self, index: usize, qpn: u32, status: Status) -> Option<()> {
        let adapter = &mut self.adapters[index];
        adapter.hca.qps.get_mut(&qpn)?.sends.pop_front();
        adapter.complete_send(qpn, status);
        if !matches!(status, Status::Success | Status::Flushed) {
            adapter.hca.fail_sends(qpn);
        }
        Some(())
    }

    fn port(&mut self, (adapter, port): PortRef) -> &mut Port {
        &mut self.adapters[adapter].hca.ports[port]
    }

    /// The port that unicast data for `dlid` reaches.
    fn route(&mut self, from: PortRef, dlid: u16) -> Option<PortRef> {
        let port = Some(self.port(from)).filter(|port| port.carries_data())?;
        if port.agent.info.has_lid(dlid) {
            return Some(from);
        }
        let socket = port.socket;
        let to = self.switch.forward(socket, dlid)?;
        let port = self.port(to);
        (port.carries_data() && port.agent.info.has_lid(dlid)).then_some(to)
    }

    /// The ports that multicast data for `mlid` reaches. An adapter makes its own copies.
    fn members(&mut self, from: PortRef, mlid: u16) -> Vec<PortRef> {
        let socket = self.port(from).socket;
        let others = self.switch.members(socket, mlid);
        let others = others.filter_map(|out| self.switch.peer(out, PortState::Armed));
        let mut members: Vec<_> = [from].into_iter().chain(others).collect();
        members.retain(|at| self.port(from).carries_data() && self.port(*at).carries_data());
        members
    }

    /// Gives a QP a message, and counts it. A QP that fails to receive it goes to the error state.
    fn deliver(
        &mut self,
        to: PortRef,
        qpn: u32,
        header: &Header,
        mut payload: &[u8],
    ) -> Result<(), Refusal> {
        const RUNT_LEN: usize = 3;

        let Adapter { hca, card } = &mut self.adapters[to.0];
        let port = &mut hca.ports[to.1];
        if header.dest_qpn > 1 && port.strikes(Action::Fail, Kind::Runt) {
            payload = &payload[..RUNT_LEN.min(payload.len())];
        }
        let is_damaged = header.dest_qpn > 1 && port.strikes(Action::Fail, Kind::Bit);
        let damaged = is_damaged.then(|| port.damage(payload));
        let arrival = Arrival {
            header,
            path_bits: (header.dlid & port.agent.info.path_mask()) as u8,
            payload: damaged.as_deref().unwrap_or(payload),
        };
        let received = card.receive(hca, qpn, &arrival);
        let result = hca.check(received).unwrap_or(Err(Refusal::BadBuffer));
        if result.is_err_and(|refusal| refusal != Refusal::NoBuffer) {
            hca.set_state(qpn, QpState::Error);
        }
        result
    }
}
