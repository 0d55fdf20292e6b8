// SPDX-License-Identifier: GPL-2.0

//! One multicast group: its join, its attachment and its address handle.
//!
//! A neighbour solicitation goes to the broadcast group if its own group cannot be joined in time or
//! gives no answer, as ARP always does. So IPv6 neighbours can be found with no subnet manager, or a
//! swamped one.

use super::{
    journal::NO_CAUSE,
    listing::GroupRow,
    pass::{Pass, NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    reason::Reason,
    refusal::Refusal,
    sa_probe::SaProbe,
    subnet::Subnet,
    trouble::Trouble,
};
use crate::{
    datapath::{Destination, News, UdRoute},
    statistics::Counter,
};
use ipoib_proto::{
    machine::{
        group::{Action, Event, JoinState, Machine},
        outgoing::GRACE,
        sa::Ticket,
    },
    route::RcStatus,
    Millis,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use rdma::{
    sa::{self, JoinEvent, JoinRequest, Membership},
    McastAttachment, UdDest,
};
use sync_ext::random_u32;

/// The longest wait for the IB core to send a leave. It sends none while another consumer of the
/// port is a member.
const LEAVE_PATIENCE: Millis = 1000;

/// How far a group that the host no longer listens to has come with leaving.
///
/// The IB core lets a join overtake a leave. If a send-only join does that, opensm takes the leave
/// for the end of both memberships, and never deletes the group. So packets wait until the leave
/// has been sent, and only then make a new group.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leaving {
    No,
    /// It will, as soon as no join is in flight.
    Due,
    Since(Millis),
}

pub(super) struct Group {
    pub(super) destination: Arc<Destination>,
    is_broadcast: bool,
    machine: Machine,
    leaving: Leaving,
    attachment: Option<McastAttachment>,
    membership: Option<Membership>,
    /// The join was refused, and the probe with this ticket will show whether by a working SA.
    refusal: Option<Ticket>,
    /// The LID of the latest join, and the way to it.
    target: Option<(u16, Arc<UdDest>)>,
    /// What the packet path is given. It outlives a membership, and so the subnet manager.
    route: UdRoute,
    /// The subnet's `broadcast_changes`, if the lanes were last given the broadcast group's route.
    borrowed_route: Option<u32>,
    /// A solicitation has been repeated. The subnet manager deletes a solicited-node group with its
    /// owner's membership and tells no sender, so the route may lead nowhere.
    was_unheard: bool,
    /// There was a packet since the last join failed.
    is_needed: bool,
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
            machine: Machine::new(
                JoinState::of(&destination.address.gid, listens),
                random_u32(),
            ),
            destination,
            is_broadcast,
            leaving: Leaving::No,
            refusal: None,
            borrowed_route: None,
            was_unheard: false,
            is_needed: true,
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

    /// Whether only neighbour solicitations use it.
    pub(super) fn solicits(&self) -> bool {
        !self.listens() && self.destination.address.gid.is_solicited_node()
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
        (self.trouble, self.is_needed) = (Some(trouble), false);
        pass.count(Counter::JoinFailure);
        self.note("failed", trouble.name(), pass);
    }

    /// Says whether the host wants the group's packets.
    pub(super) fn set_wanted(&mut self, is_wanted: bool) {
        if !is_wanted {
            if self.listens() && self.leaving == Leaving::No {
                self.leaving = Leaving::Due;
            }
            return;
        }
        let has_left = matches!(self.leaving, Leaving::Since(_));
        if has_left || !self.listens() {
            self.destination.is_listened_to.store(true, Relaxed);
            (self.machine, self.refusal) = (Machine::new(JoinState::Full, random_u32()), None);
            self.visit_at = 0;
        }
        self.leaving = Leaving::No;
    }

    /// Why it should be forgotten now, if it should.
    pub(super) fn cause_to_end(&self, pass: &mut Pass<'_>) -> Option<&'static str> {
        let Leaving::Since(since) = self.leaving else {
            let is_idle = pass.is_idle(self.used_at) && !self.has_waiting_packets();
            return (is_idle && !self.listens()).then_some("idle");
        };
        let gid = &self.destination.address.gid;
        if pass.now < since.saturating_add(LEAVE_PATIENCE)
            && pass.hardware.port().receives_from(&gid.0)
        {
            pass.wake_after(POLL_INTERVAL);
            return None;
        }
        Some("unwanted")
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
        self.refusal = None;
        self.machine.handle(Event::Lost, now);
    }

    /// Takes the news that `lid` is another group's. Groups can share a LID, but one that has yet to
    /// be joined again has no claim to it.
    pub(super) fn yield_lid(&mut self, lid: u16, subnet: &mut Subnet) {
        if self.lid() == lid && (self.is_joining() || self.machine.is_due_to_join()) {
            self.withdraw_route(subnet);
        }
    }

    fn withdraw_route(&mut self, subnet: &mut Subnet) {
        if self.target.take().is_some() {
            self.set_route(UdRoute::Coming, subnet);
        }
    }

    /// `has_turn` says that another join may be in flight.
    /// Returns the group's LID, if it has just been joined.
    pub(super) fn advance(
        &mut self,
        has_turn: bool,
        subnet: &mut Subnet,
        sa: &mut SaProbe,
        pass: &mut Pass<'_>,
    ) -> Option<u16> {
        let joins = self.joins;
        if let Some(event) = self.membership.as_ref().and_then(Membership::take_event) {
            self.take_answer(event, subnet, sa, pass);
        }
        if let Some(is_meant) = self.refusal.and_then(|ticket| sa.verdict(ticket)) {
            self.refusal = None;
            self.give_up(
                if is_meant {
                    Trouble::SaRefused
                } else {
                    Trouble::SaSilent
                },
                subnet,
                pass,
            );
        }
        if self.leaving == Leaving::Due && !self.is_joining() {
            self.leaving = Leaving::Since(pass.now);
            (self.attachment, self.membership) = (None, None);
            self.withdraw_route(subnet);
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
            _ if self.leaving != Leaving::No => NEVER,
            (true, true) => 0,
            // Most addresses are solicited only once, so the join is repeated only for more packets.
            (true, false)
                if self.solicits() && !self.is_needed && self.machine.is_due_to_join() =>
            {
                NEVER
            }
            (true, false) if has_turn || !self.machine.is_due_to_join() => subnet.joins_from(),
            (true, false) => pass.after(RETRY_INTERVAL),
        };
        if pass.now >= allowed_from {
            self.handle(Event::Tick, subnet, pass);
        }
        pass.wake_at(self.machine.deadline().map(|due| due.max(allowed_from)));

        let news = self.destination.take_news();
        if news.has(News::UNHEARD) {
            // A peer cannot answer our ARP unless the SA gives it a path.
            sa.suspect(pass);
            self.was_unheard = true;
        }
        let is_stale = self
            .borrowed_route
            .is_some_and(|seen| seen != subnet.broadcast_changes);
        if !news.is_empty() || is_stale || pass.is_thorough || pass.now >= self.visit_at {
            let is_late = pass.now >= self.made_at.saturating_add(GRACE);
            self.visit_lanes(
                is_late || self.trouble.is_some() || sa.is_silent(),
                subnet,
                pass,
            );
        }
        pass.wake_at(Some(self.visit_at));
        (self.joins != joins).then(|| self.lid())
    }

    fn take_answer(
        &mut self,
        answer: JoinEvent,
        subnet: &mut Subnet,
        sa: &mut SaProbe,
        pass: &mut Pass<'_>,
    ) {
        match answer {
            JoinEvent::Lost => {
                self.note("lost", NO_CAUSE, pass);
                self.lose(subnet, pass.now);
            }
            // The answer to a join that was superseded.
            _ if !self.is_joining() => {}
            JoinEvent::Joined(group) => {
                sa.note_answer(pass);
                if self.adopt(&group, subnet, pass).is_err() {
                    return self.give_up(Trouble::LocalError, subnet, pass);
                }
                self.joins = self.joins.saturating_add(1);
                self.note("joined", NO_CAUSE, pass);
                self.handle(Event::Joined, subnet, pass);
            }
            JoinEvent::Refused => self.refusal = Some(sa.inquire()),
            JoinEvent::Unanswered => {
                sa.inquire();
                self.give_up(Trouble::SaSilent, subnet, pass);
            }
            JoinEvent::Failed => self.give_up(Trouble::LocalError, subnet, pass),
        }
    }

    /// Ends a join that has failed.
    fn give_up(&mut self, trouble: Trouble, subnet: &mut Subnet, pass: &mut Pass<'_>) {
        self.fail(trouble, pass);
        if self.is_broadcast && trouble == Trouble::SaSilent {
            subnet.refusal = Refusal::known(Reason::NoSubnetManager);
        }
        if trouble == Trouble::SaRefused {
            self.withdraw_route(subnet);
            self.handle(Event::Refused, subnet, pass);
        } else {
            self.handle(Event::Failed, subnet, pass);
        }
    }

    fn adopt(&mut self, group: &sa::Group, subnet: &mut Subnet, pass: &mut Pass<'_>) -> Result {
        let target = UdDest::multicast(&pass.hardware.pd, group)?;
        if self.listens() && self.attachment.as_ref().map(McastAttachment::lid) != Some(group.lid())
        {
            // mlx4 and mlx5 know an attachment by its GID alone, so the old one must go first.
            self.attachment = None;
            self.attachment = Some(McastAttachment::new(&subnet.ud_qp, group)?);
        }
        if self.is_broadcast {
            subnet.adopt(group, pass)?;
        }
        let old = self.target.replace((group.lid(), target));
        if old.is_none_or(|(lid, _)| lid != group.lid()) || matches!(self.route, UdRoute::Down) {
            self.set_route(UdRoute::Coming, subnet);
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
                self.set_route(target.map_or(UdRoute::Down, UdRoute::Up), subnet);
                if self.is_broadcast {
                    subnet.open(pass);
                }
            }
            Some(Action::Shut) => {
                self.set_route(UdRoute::Down, subnet);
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

    fn set_route(&mut self, route: UdRoute, subnet: &mut Subnet) {
        if self.is_broadcast {
            subnet.broadcast_route = route.clone();
            subnet.broadcast_changes = subnet.broadcast_changes.wrapping_add(1);
        }
        self.route = route;
        self.visit_at = 0;
    }

    /// Gives the lanes the route. Solicitations that `cannot_wait` for one go by broadcast.
    pub(super) fn visit_lanes(&mut self, cannot_wait: bool, subnet: &Subnet, pass: &Pass<'_>) {
        let lacks_route = cannot_wait && !matches!(self.route, UdRoute::Up(_));
        let borrows = self.solicits() && (lacks_route || self.was_unheard);
        let route = if borrows {
            &subnet.broadcast_route
        } else {
            &self.route
        };
        self.borrowed_route = borrows.then_some(subnet.broadcast_changes);
        let (to, mut is_waiting) = (&*self.destination, false);
        for lane in pass.link.lanes() {
            pass.link.with_way(to, lane, |way, burst| {
                if way.report(burst).was_used {
                    (self.used_at, self.is_needed) = (pass.now, true);
                }
                is_waiting |= way.update(RcStatus::Down, route.clone(), pass.now, to, burst);
            });
        }
        self.visit_at = if is_waiting {
            pass.after(RETRY_INTERVAL)
        } else {
            NEVER
        };
    }
}
