// SPDX-License-Identifier: GPL-2.0

//! One multicast group: its join, its attachment and its address handle.

use super::{
    journal::NO_CAUSE,
    listing::GroupRow,
    pass::{Pass, NEVER, RETRY_INTERVAL},
    reason::Reason,
    refusal::Refusal,
    subnet::Subnet,
    trouble::Trouble,
};
use crate::{
    datapath::{Destination, UdRoute},
    statistics::Counter,
};
use ipoib_proto::{
    machine::group::{Action, Event, JoinState, Machine},
    route::RcStatus,
    Millis,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use rdma::{
    sa::{self, JoinEvent, JoinRequest, Membership},
    Attachment, UdTarget,
};
use sync_ext::random_u32;

pub(super) struct Group {
    pub(super) destination: Arc<Destination>,
    is_broadcast: bool,
    machine: Machine,
    attachment: Option<Attachment>,
    membership: Option<Membership>,
    /// The LID of the latest join, and the way to it.
    target: Option<(u16, Arc<UdTarget>)>,
    /// What the packet path is given. It outlives a membership, and so the subnet manager.
    route: UdRoute,
    /// The subnet's generation at the latest join.
    generation: u32,
    pub(super) used_at: Millis,
    /// When the lanes must next be visited.
    visit_at: Millis,
    made_at: Millis,
    joins: u32,
    trouble: Option<Trouble>,
}

impl Group {
    pub(super) fn new(
        destination: Arc<Destination>,
        is_broadcast: bool,
        listens: bool,
        now: Millis,
    ) -> Self {
        destination.is_listened_to.store(listens, Relaxed);
        Self {
            destination,
            is_broadcast,
            machine: Machine::new(listens, random_u32()),
            attachment: None,
            membership: None,
            target: None,
            route: UdRoute::Coming,
            generation: 0,
            used_at: now,
            visit_at: 0,
            made_at: now,
            joins: 0,
            trouble: None,
        }
    }

    pub(super) fn listens(&self) -> bool {
        self.machine.listens()
    }

    pub(super) fn is_joining(&self) -> bool {
        self.machine.is_joining()
    }

    pub(super) fn has_waiting_packets(&self) -> bool {
        self.visit_at != NEVER
    }

    pub(super) fn row(&self) -> GroupRow<'_> {
        GroupRow {
            destination: &self.destination,
            lid: self.lid(),
            listens: self.listens(),
            state: match (
                self.machine.is_joining(),
                self.machine.is_due_to_join(),
                &self.route,
            ) {
                (false, false, _) => "joined",
                (.., UdRoute::Down) => "refused",
                _ => "joining",
            },
            made_at: self.made_at,
            rejoins: self.joins.saturating_sub(1),
            trouble: self.trouble,
        }
    }

    fn lid(&self) -> u16 {
        self.target.as_ref().map_or(0, |(lid, _)| *lid)
    }

    pub(super) fn note(&self, event: &str, cause: &str, pass: &Pass<'_>) {
        pass.note_group(&self.destination.address, self.lid(), event, cause);
    }

    fn fail(&mut self, trouble: Trouble, pass: &Pass<'_>) {
        self.trouble = Some(trouble);
        pass.count(Counter::JoinFailure);
        self.note("failed", trouble.name(), pass);
    }

    /// Turns a send-only membership into a full one.
    pub(super) fn start_listening(&mut self) {
        self.destination.is_listened_to.store(true, Relaxed);
        self.machine = Machine::new(true, random_u32());
    }

    pub(super) fn follow_port(&mut self, is_active: bool, subnet: &mut Subnet, now: Millis) {
        if is_active {
            self.machine.handle(Event::PortChanged, now);
        } else {
            self.membership = None;
            self.lose(subnet, now);
        }
    }

    fn lose(&mut self, subnet: &mut Subnet, now: Millis) {
        subnet.note_loss(self.is_broadcast, now);
        self.machine.handle(Event::Lost, now);
    }

    /// `has_turn` says that another join may be in flight.
    pub(super) fn advance(&mut self, has_turn: bool, subnet: &mut Subnet, pass: &mut Pass<'_>) {
        if let Some(event) = self.membership.as_ref().and_then(Membership::take_event) {
            self.take_answer(event, subnet, pass);
        }
        if !self.is_broadcast
            && self.generation != subnet.generation
            && self.membership.take().is_some()
        {
            // The group can be made anew only once all have left it.
            self.lose(subnet, pass.now);
        }
        let allowed_from = match (pass.is_online, self.is_broadcast) {
            (false, _) => NEVER,
            (true, true) => 0,
            (true, false) if has_turn || !self.machine.is_due_to_join() => subnet.joins_from(),
            (true, false) => pass.after(RETRY_INTERVAL),
        };
        if pass.now >= allowed_from {
            self.handle(Event::Tick, subnet, pass);
        }
        pass.wake_at(self.machine.deadline().map(|due| due.max(allowed_from)));

        if !self.destination.take_news().is_empty() || pass.is_thorough || pass.now >= self.visit_at
        {
            self.visit_lanes(pass);
        }
        pass.wake_at(Some(self.visit_at));
    }

    fn take_answer(&mut self, answer: JoinEvent, subnet: &mut Subnet, pass: &mut Pass<'_>) {
        let trouble = match answer {
            JoinEvent::Lost => {
                self.note("lost", NO_CAUSE, pass);
                return self.lose(subnet, pass.now);
            }
            // The answer to a join that was superseded.
            _ if !self.is_joining() => return,
            JoinEvent::Joined(group) => self
                .adopt(&group, subnet, pass)
                .err()
                .map(|_| Trouble::LocalError),
            JoinEvent::Refused => Some(Trouble::SaRefused),
            JoinEvent::Unanswered => Some(Trouble::SaSilent),
            JoinEvent::Failed => Some(Trouble::LocalError),
        };
        let Some(trouble) = trouble else {
            self.joins = self.joins.saturating_add(1);
            self.note("joined", NO_CAUSE, pass);
            return self.handle(Event::Joined, subnet, pass);
        };
        self.fail(trouble, pass);
        if self.is_broadcast && trouble == Trouble::SaSilent {
            subnet.refusal = Refusal::known(Reason::NoSubnetManager);
        }
        let event = match trouble {
            Trouble::SaRefused => Event::Refused,
            _ => Event::Failed,
        };
        self.handle(event, subnet, pass);
    }

    fn adopt(&mut self, group: &sa::Group, subnet: &mut Subnet, pass: &mut Pass<'_>) -> Result {
        let target = UdTarget::multicast(&pass.hardware.pd, group)?;
        if self.listens() && self.attachment.as_ref().map(Attachment::lid) != Some(group.lid()) {
            // mlx4 and mlx5 know an attachment by its GID alone, so the old one must go first.
            self.attachment = None;
            self.attachment = Some(Attachment::new(&subnet.ud_qp, group)?);
        }
        if self.is_broadcast {
            subnet.adopt(group, pass)?;
        }
        let old = self.target.replace((group.lid(), target));
        if old.is_none_or(|(lid, _)| lid != group.lid()) || matches!(self.route, UdRoute::Down) {
            self.set_route(UdRoute::Coming);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event, subnet: &mut Subnet, pass: &mut Pass<'_>) {
        match self.machine.handle(event, pass.now) {
            Some(Action::Join(state)) => {
                self.note("joining", NO_CAUSE, pass);
                if self.join(state, subnet, pass).is_err() {
                    self.fail(Trouble::LocalError, pass);
                    self.machine.handle(Event::Failed, pass.now);
                }
            }
            Some(Action::Open) => {
                let target = self.target.as_ref().map(|(_, target)| target.clone());
                self.set_route(target.map_or(UdRoute::Down, UdRoute::Up));
                if self.is_broadcast {
                    subnet.open(pass);
                }
            }
            Some(Action::Shut) => {
                self.set_route(UdRoute::Down);
                if self.is_broadcast {
                    subnet.shut(pass);
                }
            }
            None => {}
        }
    }

    /// The earlier membership ends only now, so that the group is not left in between.
    fn join(&mut self, state: JoinState, subnet: &Subnet, pass: &Pass<'_>) -> Result {
        let request = JoinRequest {
            group: self.destination.address.gid.0,
            member: pass.link.address.gid.0,
            pkey: pass.link.pkey.get(),
            join_state: state as u8,
            model: subnet.model.as_ref().filter(|_| !self.is_broadcast),
        };
        let hardware = pass.hardware;
        self.membership = Some(Membership::new(
            &hardware.sa,
            hardware.port(),
            &request,
            hardware.alarm(),
        )?);
        self.generation = subnet.generation;
        Ok(())
    }

    fn set_route(&mut self, route: UdRoute) {
        self.route = route;
        self.visit_at = 0;
    }

    fn visit_lanes(&mut self, pass: &Pass<'_>) {
        let (to, mut is_waiting) = (&*self.destination, false);
        for lane in pass.link.lanes() {
            pass.link.with_way(to, lane, |way, burst| {
                if way.report(burst).was_used {
                    self.used_at = pass.now;
                }
                is_waiting |= way.update(RcStatus::Down, self.route.clone(), pass.now, to, burst);
            });
        }
        self.visit_at = if is_waiting {
            pass.after(RETRY_INTERVAL)
        } else {
            NEVER
        };
    }
}
