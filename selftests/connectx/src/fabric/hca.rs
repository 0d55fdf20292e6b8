// SPDX-License-Identifier: GPL-2.0

//! The part of an adapter that is the same in every card, and what a card asks of it.

use super::{Cable, Context, Count, Event, Port, Qp, QpKind, QpState, Request, Status};
use crate::{
    host::{Interrupts, Memory},
    require, violation,
    violation::{Checked, Violation, Violations},
};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use subnet::{
    agent::{Agent, Change, MAX_GUIDS, PKEYS},
    bits,
    faults::{Action, Kind, Menu, Rules, Verb},
    port_info::MTU_4096,
    smp::{self, attribute, Data, Node, Query, Rejection, DATA_LEN},
    Gid, Mad,
};

/// Mellanox's company ID, and then room for an adapter's index and a port's number.
const FIRST_GUID: u64 = 0x0002_c903_0047_0000;

/// The verbs that are commands to the firmware.
static REFUSALS: Menu = Menu {
    struck: "refused",
    counted: bits!(Verb: AllocPd CreateCq ModifyCq CreateSrq ModifySrq CreateQp ModifyQp AttachMcast Any),
    switched: 0,
    groups: &[],
};

pub struct Hca {
    pub name: String,
    pub guid: u64,
    pub description: Data,
    pub ports: Vec<Port>,
    /// How many of `ports` the card has with its present options.
    pub fitted_ports: usize,
    pub qps: BTreeMap<u32, Qp>,
    pub memory: Memory,
    pub interrupts: Interrupts,
    pub violations: Violations,
    pub refusals: Rules<Verb>,
    /// The QPs that are attached to each multicast group.
    pub(super) attached: BTreeSet<(Gid, u32)>,
    pub(super) events: VecDeque<Event>,
    /// The QPs that may have a send to go on with.
    pub(super) awake: VecDeque<u32>,
    is_running: bool,
}

impl Hca {
    pub(super) fn new(name: &str, index: usize, sockets: &[u8]) -> Self {
        let guid = FIRST_GUID + 0x100 * (index as u64 + 1);
        let mut description = [0; DATA_LEN];
        description
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, from)| *to = from);
        Self {
            name: name.into(),
            guid,
            description,
            ports: (guid + 1..)
                .zip(sockets)
                .map(|(guid, at)| Port::new(guid, *at))
                .collect(),
            fitted_ports: sockets.len(),
            qps: BTreeMap::new(),
            memory: Memory::default(),
            interrupts: Interrupts::default(),
            violations: Violations::default(),
            refusals: Rules::new(&REFUSALS),
            attached: BTreeSet::new(),
            events: VecDeque::new(),
            awake: VecDeque::new(),
            is_running: false,
        }
    }

    pub fn violate(&mut self, violation: Violation) {
        self.violations.record(&self.name, violation);
    }

    /// Counts the violation, if that is what `result` is.
    pub fn check<T>(&mut self, result: Checked<T>) -> Option<T> {
        result.map_err(|violation| self.violate(violation)).ok()
    }

    /// Counts the violation that a work request is, and returns the `status` with which it fails.
    pub fn fail_with(&mut self, violation: Violation, status: Status) -> Status {
        self.violate(violation);
        status
    }

    /// Whether a test wants the firmware to be out of resources for this `verb`.
    pub fn refuses(&mut self, verb: Verb) -> bool {
        // Each rule counts the command, whatever the other says.
        self.refusals.strikes(verb) | self.refusals.strikes(Verb::Any)
    }

    /// Brings up the links, with nothing left of what a subnet manager has set.
    pub fn start(&mut self) {
        for port in &mut self.ports {
            port.agent = Agent::new(port.agent.guid(), MAX_GUIDS);
        }
        self.is_running = true;
    }

    pub fn stop(&mut self) {
        self.is_running = false;
        self.qps.clear();
        self.attached.clear();
        self.events.clear();
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// A port whose link is to come up or go down, and which of the two.
    pub(super) fn link_to_train(&self) -> Option<(usize, bool)> {
        self.ports.iter().enumerate().find_map(|(index, port)| {
            let up = self.is_running && port.is_open && port.cable != Cable::Down;
            (up != port.is_trained || port.wants_training).then_some((index, up))
        })
    }

    /// Gives `f` a port's agent, and the means to tell the host of a change.
    pub(super) fn change<R>(
        &mut self,
        index: usize,
        f: impl FnOnce(&mut Agent, &mut dyn FnMut(Change)) -> R,
    ) -> R {
        let (port, mut changes) = (&mut self.ports[index], Vec::new());
        let result = f(&mut port.agent, &mut |change| changes.push(change));
        changes.retain(|_| self.is_running && !port.strikes(Action::Drop, Kind::PortEvent));
        self.events
            .extend(changes.into_iter().map(|change| Event::Port(index, change)));
        result
    }

    /// The reply of the subnet management agent to a request that came in by the port at `index`.
    pub fn ask_agent(&mut self, index: usize, request: &Mad) -> Option<Mad> {
        smp::respond(request, |query| self.answer(index, query))
    }

    /// The reply to a request that the driver passes to the firmware.
    pub fn process_mad(&mut self, index: usize, request: &Mad) -> Mad {
        self.ask_agent(index, request)
            .unwrap_or_else(|| smp::unsupported(request))
    }

    fn answer(&mut self, index: usize, query: &Query<'_>) -> Result<Data, Rejection> {
        let local = index as u8 + 1;
        match query.attribute {
            attribute::PKEY_TABLE => self.change(index, |it, tell| it.answer_pkeys(query, tell)),
            attribute::GUID_INFO => self.change(index, |it, tell| it.answer_guids(query, tell)),
            attribute::PORT_INFO => {
                let subject = (query.modifier as usize & 0xff)
                    .checked_sub(1)
                    .unwrap_or(index);
                self.ports.get(subject).ok_or(Rejection::InvalidValue)?;
                if let Some(new) = query.set {
                    let retrain = self.change(subject, |it, tell| it.set_info(new, tell))?;
                    self.ports[subject].wants_training |= retrain;
                }
                Ok(self.ports[subject].agent.info.get(local))
            }
            _ => Node {
                is_switch: false,
                ports: self.fitted_ports as u8,
                guid: self.guid,
                description: &self.description,
            }
            .answer(query, local, self.ports[index].agent.guid()),
        }
    }

    pub fn qp(&mut self, qpn: u32) -> Checked<&mut Qp> {
        (self.qps.get_mut(&qpn)).ok_or_else(|| violation!(BadCommand, "there is no QP {qpn:#x}"))
    }

    /// Counts on the port of a QP.
    pub fn count(&mut self, qpn: u32, count: Count) {
        if let Some(qp) = self.qps.get(&qpn).filter(|qp| qp.fault_kind().is_some()) {
            self.ports[qp.context.port].count(count);
        }
    }

    /// Gives a QP a new context and state, if the context makes sense in that state.
    pub fn modify_qp(&mut self, qpn: u32, context: Context, state: QpState) -> Checked {
        let (ports, qp) = (self.fitted_ports, self.qp(qpn)?);
        require!(
            context.port < ports,
            BadModify,
            "QP {qpn:#x} is given a port that is not there"
        );
        let pkey_index = usize::from(context.pkey_index);
        require!(
            pkey_index < PKEYS,
            BadModify,
            "QP {qpn:#x} is given P_Key {pkey_index}"
        );
        if qp.kind == QpKind::Rc && state == QpState::Rtr && !context.is_internal {
            let has_path = context.path.dlid != 0 && (1..=MTU_4096).contains(&context.mtu);
            require!(
                has_path,
                BadModify,
                "QP {qpn:#x} goes to RTR without a LID or an MTU"
            );
        }
        qp.context = context;
        self.set_state(qpn, state);
        Ok(())
    }

    pub fn set_state(&mut self, qpn: u32, state: QpState) {
        let Some(qp) = self.qps.get_mut(&qpn).filter(|qp| qp.state != state) else {
            return;
        };
        qp.state = state;
        if state == QpState::Reset {
            *qp = Qp::new(qp.kind, qp.context);
        } else if state == QpState::Error && qp.context.uses_srq {
            self.raise(
                qpn,
                Kind::LastWqe,
                Count::LastWqeEvents,
                Event::LastWqe(qpn),
            );
        } else if state == QpState::Error {
            self.events.push_back(Event::Flush(qpn));
        }
        self.wake(qpn);
    }

    /// Tells the host of a QP's event, unless a test wants that `kind` lost.
    pub(super) fn raise(&mut self, qpn: u32, kind: Kind, count: Count, event: Event) {
        let port = &mut self.ports[self.qps[&qpn].context.port];
        if !port.strikes(Action::Drop, kind) {
            port.count(count);
            self.events.push_back(event);
        }
    }

    /// One of a QP's sends has failed.
    pub(super) fn fail_sends(&mut self, qpn: u32) {
        match self.qps.get(&qpn).map(|qp| (qp.kind, qp.state)) {
            Some((QpKind::Rc, _)) => self.set_state(qpn, QpState::Error),
            Some((_, QpState::Rts)) => self.set_state(qpn, QpState::SendError),
            _ => {}
        }
    }

    /// A QP has failed for a reason that no completion can give.
    pub fn break_qp(&mut self, qpn: u32) {
        self.events.push_back(Event::Fatal(qpn));
        self.set_state(qpn, QpState::Error);
    }

    /// Breaks at most `count` of a port's working QPs, and says how many.
    pub fn break_qps(&mut self, port: usize, kind: QpKind, count: usize) -> usize {
        let working = self.qps.iter().filter(|(_, qp)| {
            (qp.context.port, qp.kind) == (port, kind) && qp.can_receive() && qp.is_consumers()
        });
        let broken: Vec<_> = working.map(|(qpn, _)| *qpn).take(count).collect();
        broken.iter().for_each(|qpn| self.break_qp(*qpn));
        broken.len()
    }

    pub fn destroy_qp(&mut self, qpn: u32) -> Checked {
        self.qp(qpn)?;
        self.qps.remove(&qpn);
        let groups = self.attached.len();
        self.attached.retain(|(_, member)| *member != qpn);
        require!(
            self.attached.len() == groups,
            ObjectInUse,
            "QP {qpn:#x} is still in a group"
        );
        Ok(())
    }

    pub fn attach(&mut self, qpn: u32, group: Gid) -> Checked {
        let fits = self.qp(qpn)?.kind == QpKind::Ud && group[0] == 0xff;
        require!(
            fits,
            BadCommand,
            "QP {qpn:#x} cannot be attached to {group:02x?}"
        );
        self.attached.insert((group, qpn));
        Ok(())
    }

    /// Says whether the QP was attached.
    pub fn detach(&mut self, qpn: u32, group: Gid) -> bool {
        self.attached.remove(&(group, qpn))
    }

    pub fn post(&mut self, qpn: u32, request: Request) -> Checked {
        let qp = self.qp(qpn)?;
        let is_early = matches!(qp.state, QpState::Reset | QpState::Init | QpState::Rtr);
        require!(!is_early, SendBeforeRts, "QP {qpn:#x} is in {:?}", qp.state);
        qp.sends.push_back(request);
        self.count(qpn, Count::SendWrs);
        self.wake(qpn);
        Ok(())
    }

    pub(super) fn wake(&mut self, qpn: u32) {
        if self.awake.back() != Some(&qpn) {
            self.awake.push_back(qpn);
        }
    }

    pub fn objects(&self) -> Vec<(&'static str, usize)> {
        let qps = || self.qps.values().filter(|qp| qp.is_consumers());
        vec![
            ("qp_ud", qps().filter(|qp| qp.kind == QpKind::Ud).count()),
            ("qp_rc", qps().filter(|qp| qp.kind == QpKind::Rc).count()),
            (
                "qp_remote_access",
                qps().filter(|qp| qp.context.allows_rdma).count(),
            ),
            ("mcast_attachments", self.attached.len()),
        ]
    }
}

impl Qp {
    fn is_consumers(&self) -> bool {
        !self.context.is_internal && self.context.sends_for.is_none()
    }
}
