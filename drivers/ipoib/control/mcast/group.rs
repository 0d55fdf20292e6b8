// SPDX-License-Identifier: GPL-2.0

//! One multicast group: its join, its attachment to the UD QP, and its AH.
//!
//! A neighbour solicitation goes to the broadcast group, as ARP always does, if its own group
//! cannot be joined in time or gives no answer. So IPv6 neighbours can be found while the subnet
//! manager is absent or overloaded.

use super::{broadcast::Broadcast, diagnosis::Diagnosis};
use crate::{
    control::{
        change::NO_CAUSE,
        ctx::WorkCtx,
        hw::FullMember,
        status::{GroupState, NoCarrier},
        time::{NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    },
    datapath::{Datapath, Neigh, NeighEvents, UdRoute},
    stats::Counter,
};
use ipoib_proto::{
    failure::Failure,
    machine::{
        group::{Action, Event, JoinState, Machine},
        outgoing::GRACE,
        sa::Ticket,
    },
    route::RcStatus,
    wire::Gid,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    sa::{self, JoinEvent, JoinRequest, Membership},
    McastAttachment, UdDest,
};
use sync_ext::random_u32;

/// The longest wait for the IB core to send a leave. The core sends none while another consumer of
/// the port is a member.
const LEAVE_PATIENCE: Millis = 1000;

/// How far a group that the host no longer listens to has come with leaving.
///
/// The IB core lets a join overtake a leave. If a send-only join does that, opensm takes the leave
/// for the end of both memberships, and never deletes the group. So packets wait until the leave
/// has been sent, and only then cause a new [`Group`] and a send-only join.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leaving {
    No,
    /// The group will be left as soon as it has no join in flight.
    Due,
    /// The membership was dropped at this time, and the IB core may not have sent the leave yet.
    Since(Millis),
}

/// A row of the table `groups`. `Documentation/diagnostics.md` describes the fields.
pub(crate) struct GroupRow {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) listens: bool,
    pub(crate) state: GroupState,
    pub(crate) mtu: u32,
    pub(crate) made_at: Millis,
    pub(crate) tx_packets: u64,
    pub(crate) rejoins: u32,
    pub(crate) last_error: Option<Failure>,
}

/// The control path's state for one multicast group, which the host listens to or only sends to.
/// `Groups` owns it, under the control mutex.
pub(crate) struct Group {
    pub(super) neigh: Arc<Neigh>,
    /// Higher than that of each group that came before it.
    pub(crate) serial: u64,
    is_broadcast: bool,
    machine: Machine,
    leaving: Leaving,
    attachment: Option<McastAttachment>,
    membership: Option<Membership>,
    /// The entry in the port's list of full members, made once the host listens. It is kept
    /// after the membership is dropped, because the IB core sends the leave later.
    full_member: Option<FullMember>,
    /// Set after a join was refused. The SA probe with this ticket will show whether the refusal
    /// came from a working SA, and so whether to believe it.
    refusal: Option<Ticket>,
    /// The MLID from the latest join, and the UD destination (AH) for it.
    target: Option<(u16, Arc<UdDest>)>,
    /// The route that the packet path is given. It outlives the membership, so that sending goes on
    /// while there is no subnet manager.
    route: UdRoute,
    /// If the lanes were last given the broadcast group's route in place of this group's: the value
    /// of [`Broadcast::route_changes`] at that time.
    borrowed_route: Option<u32>,
    /// A neighbour solicitation to this group has been repeated. The subnet manager deletes a
    /// solicited-node group when its owner leaves, and does not tell the send-only members, so the
    /// route may lead nowhere.
    was_unheard: bool,
    /// A packet has been sent to the group since its last join failed.
    is_needed: bool,
    /// The value of [`Broadcast::generation`] at the latest join.
    generation: u32,
    pub(crate) used_at: Millis,
    /// When [`Group::visit_lanes`] is next due.
    visit_at: Millis,
    made_at: Millis,
    joins: u32,
    failure: Option<Failure>,
}

impl Group {
    pub(crate) fn new(
        neigh: Arc<Neigh>,
        serial: u64,
        is_broadcast: bool,
        listens: bool,
        now: Millis,
    ) -> Self {
        Self {
            machine: Machine::new(JoinState::of(&neigh.address.gid, listens), random_u32()),
            neigh,
            serial,
            is_broadcast,
            leaving: Leaving::No,
            refusal: None,
            borrowed_route: None,
            was_unheard: false,
            is_needed: true,
            attachment: None,
            membership: None,
            full_member: None,
            target: None,
            route: UdRoute::Coming,
            generation: 0,
            used_at: now,
            visit_at: 0,
            made_at: now,
            joins: 0,
            failure: None,
        }
    }

    pub(super) fn listens(&self) -> bool {
        self.machine.listens()
    }

    pub(super) fn is_joining(&self) -> bool {
        self.machine.is_joining()
    }

    /// Whether this is a solicited-node group that the host only sends neighbour solicitations to.
    pub(super) fn solicits(&self) -> bool {
        !self.listens() && self.neigh.address.gid.is_solicited_node()
    }

    pub(super) fn has_waiting_packets(&self) -> bool {
        self.visit_at != NEVER
    }

    pub(crate) fn row(&self, datapath: &Datapath) -> GroupRow {
        GroupRow {
            gid: self.neigh.address.gid,
            mtu: datapath.ud_mtu(),
            tx_packets: datapath.packets_for(&self.neigh),
            lid: self.lid(),
            listens: self.listens(),
            state: match (
                self.machine.is_joining(),
                self.machine.is_due_to_join(),
                &self.route,
            ) {
                (false, false, _) => GroupState::Joined,
                (.., UdRoute::Down) => GroupState::Refused,
                _ => GroupState::Joining,
            },
            made_at: self.made_at,
            rejoins: self.joins.saturating_sub(1),
            last_error: self.failure,
        }
    }

    fn lid(&self) -> u16 {
        self.target.as_ref().map_or(0, |(lid, _)| *lid)
    }

    pub(super) fn note(&self, event: &str, cause: &str, ctx: &WorkCtx<'_>) {
        ctx.note_group(&self.neigh.address, self.lid(), event, cause);
    }

    fn fail(&mut self, failure: Failure, ctx: &WorkCtx<'_>) {
        (self.failure, self.is_needed) = (Some(failure), false);
        ctx.count(Counter::JoinFailure);
        self.note("failed", failure.name(), ctx);
    }

    /// Records whether the host wants to receive from the group, which leads to a full join or a
    /// leave.
    pub(super) fn set_wanted(&mut self, is_wanted: bool) {
        if !is_wanted {
            if self.listens() && self.leaving == Leaving::No {
                self.leaving = Leaving::Due;
            }
            return;
        }
        let has_left = matches!(self.leaving, Leaving::Since(_));
        if has_left || !self.listens() {
            (self.machine, self.refusal) = (Machine::new(JoinState::Full, random_u32()), None);
            self.visit_at = 0;
        }
        self.leaving = Leaving::No;
    }

    /// Returns the cause to log if the group should be removed now, or `None` to keep it.
    pub(super) fn cause_to_end(&self, ctx: &mut WorkCtx<'_>) -> Option<&'static str> {
        let Leaving::Since(since) = self.leaving else {
            let is_idle = ctx.is_idle(self.used_at) && !self.has_waiting_packets();
            return (is_idle && !self.listens()).then_some("idle");
        };
        let gid = &self.neigh.address.gid;
        if ctx.now < since.saturating_add(LEAVE_PATIENCE) && ctx.ib.port().receives_from(&gid.0) {
            ctx.wake_after(POLL_INTERVAL);
            return None;
        }
        Some("unwanted")
    }

    pub(super) fn follow_port(&mut self, is_active: bool, broadcast: &mut Broadcast, now: Millis) {
        if is_active {
            self.machine.handle(Event::PortChanged, now);
        } else {
            self.membership = None;
            self.lose(broadcast, now);
        }
    }

    /// Handles the loss of the membership, so that the group is joined again.
    fn lose(&mut self, broadcast: &mut Broadcast, now: Millis) {
        broadcast.note_loss(self.is_broadcast, now);
        self.refusal = None;
        self.machine.handle(Event::Lost, now);
    }

    /// Withdraws this group's route if its MLID is `lid`, which the SA has just given for another
    /// group. Groups can share an MLID, so this applies only while this group has yet to be joined
    /// again.
    pub(super) fn yield_lid(&mut self, lid: u16, broadcast: &mut Broadcast) {
        if self.lid() == lid && (self.is_joining() || self.machine.is_due_to_join()) {
            self.withdraw_route(broadcast);
        }
    }

    fn withdraw_route(&mut self, broadcast: &mut Broadcast) {
        if self.target.take().is_some() {
            self.set_route(UdRoute::Coming, broadcast);
        }
    }

    /// Handles the group's join, leave and waiting packets for one run of the worker. `has_turn`
    /// says that the limit on joins in flight allows one more. Returns the group's MLID if a join
    /// has just succeeded.
    pub(super) fn advance(
        &mut self,
        has_turn: bool,
        broadcast: &mut Broadcast,
        ctx: &mut WorkCtx<'_>,
    ) -> Option<u16> {
        let joins = self.joins;
        // After a failure, the join tries this again.
        let _ = self.list_full_member(ctx);
        if let Some(event) = self.membership.as_ref().and_then(Membership::take_event) {
            self.take_answer(event, broadcast, ctx);
        }
        if let Some(is_meant) = self.refusal.and_then(|ticket| ctx.sa.verdict(ticket)) {
            self.refusal = None;
            self.give_up(
                if is_meant {
                    Failure::SaRefused
                } else {
                    Failure::SaSilent
                },
                broadcast,
                ctx,
            );
        }
        if self.leaving == Leaving::Due && !self.is_joining() {
            self.leaving = Leaving::Since(ctx.now);
            (self.attachment, self.membership) = (None, None);
            self.withdraw_route(broadcast);
        }
        if !self.is_broadcast
            && self.generation != broadcast.generation
            && self.membership.take().is_some()
        {
            // The broadcast group's parameters have changed. Leave before joining again, because
            // the SA can recreate the group with the new parameters only once all members have
            // left.
            self.lose(broadcast, ctx.now);
        }
        let allowed_from = match (ctx.is_online, self.is_broadcast) {
            (false, _) => NEVER,
            _ if self.leaving != Leaving::No => NEVER,
            (true, true) => 0,
            // Most addresses are solicited only once, so a failed join of a solicited-node group is
            // repeated only if there is another packet for it.
            (true, false)
                if self.solicits() && !self.is_needed && self.machine.is_due_to_join() =>
            {
                NEVER
            }
            (true, false) if has_turn || !self.machine.is_due_to_join() => broadcast.joins_from(),
            (true, false) => ctx.after(RETRY_INTERVAL),
        };
        if ctx.now >= allowed_from {
            self.handle(Event::Tick, broadcast, ctx);
        }
        ctx.wake_at(self.machine.deadline().map(|due| due.max(allowed_from)));

        let events = self.neigh.take_events();
        if events.has(NeighEvents::UNHEARD) {
            // Probe the SA, because a peer cannot answer our ARP unless the SA gives it a path.
            ctx.sa.suspect(ctx.now);
            self.was_unheard = true;
        }
        let is_stale = self
            .borrowed_route
            .is_some_and(|seen| seen != broadcast.route_changes);
        if !events.is_empty() || is_stale || ctx.is_full_scan || ctx.now >= self.visit_at {
            let is_late = ctx.now >= self.made_at.saturating_add(GRACE);
            self.visit_lanes(
                is_late || self.failure.is_some() || ctx.sa.is_silent(),
                broadcast,
                ctx,
            );
        }
        ctx.wake_at(Some(self.visit_at));
        (self.joins != joins).then(|| self.lid())
    }

    fn take_answer(&mut self, answer: JoinEvent, broadcast: &mut Broadcast, ctx: &mut WorkCtx<'_>) {
        match answer {
            JoinEvent::Lost => {
                self.note("lost", NO_CAUSE, ctx);
                self.lose(broadcast, ctx.now);
            }
            // Ignore the answer to a join that was superseded.
            _ if !self.is_joining() => {}
            JoinEvent::Joined(group) => {
                ctx.sa.note_answer(ctx.now);
                if self.adopt(&group, broadcast, ctx).is_err() {
                    return self.give_up(Failure::LocalError, broadcast, ctx);
                }
                self.joins = self.joins.saturating_add(1);
                self.note("joined", NO_CAUSE, ctx);
                self.handle(Event::Joined, broadcast, ctx);
            }
            JoinEvent::Refused => self.refusal = Some(ctx.sa.inquire()),
            JoinEvent::Unanswered => {
                ctx.sa.inquire();
                self.give_up(Failure::SaSilent, broadcast, ctx);
            }
            JoinEvent::Failed => self.give_up(Failure::LocalError, broadcast, ctx),
        }
    }

    /// Ends a join that has failed.
    fn give_up(&mut self, failure: Failure, broadcast: &mut Broadcast, ctx: &mut WorkCtx<'_>) {
        self.fail(failure, ctx);
        if self.is_broadcast && failure == Failure::SaSilent {
            broadcast.diagnosis = Diagnosis::known(NoCarrier::NoSubnetManager);
        }
        if failure == Failure::SaRefused {
            self.withdraw_route(broadcast);
            self.handle(Event::Refused, broadcast, ctx);
        } else {
            self.handle(Event::Failed, broadcast, ctx);
        }
    }

    /// Uses the result of a successful join: creates the AH and, if the host listens to the group,
    /// attaches the UD QP to it.
    fn adopt(
        &mut self,
        group: &sa::Group,
        broadcast: &mut Broadcast,
        ctx: &mut WorkCtx<'_>,
    ) -> Result {
        let target = UdDest::multicast(&ctx.ib.pd, group)?;
        if self.listens() && self.attachment.as_ref().map(McastAttachment::lid) != Some(group.lid())
        {
            // Detach before attaching again, because mlx4 and mlx5 identify an attachment by its
            // MGID alone.
            self.attachment = None;
            self.attachment = Some(McastAttachment::new(&broadcast.ud_qp, group)?);
        }
        if self.is_broadcast {
            broadcast.adopt(group, ctx)?;
        }
        let old = self.target.replace((group.lid(), target));
        if old.is_none_or(|(lid, _)| lid != group.lid()) || matches!(self.route, UdRoute::Down) {
            self.set_route(UdRoute::Coming, broadcast);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event, broadcast: &mut Broadcast, ctx: &mut WorkCtx<'_>) {
        match self.machine.handle(event, ctx.now) {
            Some(Action::Join(state)) => {
                self.note("joining", NO_CAUSE, ctx);
                if self.join(state, broadcast, ctx).is_err() {
                    self.fail(Failure::LocalError, ctx);
                    self.machine.handle(Event::Failed, ctx.now);
                }
            }
            Some(Action::Open) => {
                let target = self.target.as_ref().map(|(_, target)| target.clone());
                self.set_route(target.map_or(UdRoute::Down, UdRoute::Up), broadcast);
                if self.is_broadcast {
                    broadcast.open(ctx);
                }
            }
            Some(Action::Shut) => {
                self.set_route(UdRoute::Down, broadcast);
                if self.is_broadcast {
                    broadcast.shut(ctx);
                }
            }
            None => {}
        }
    }

    /// Sends a join. Any earlier membership is dropped only after the new one has been requested,
    /// so that the group is not left in between.
    fn join(&mut self, state: JoinState, broadcast: &Broadcast, ctx: &WorkCtx<'_>) -> Result {
        let request = JoinRequest {
            group: self.neigh.address.gid.0,
            member: ctx.datapath.address.gid.0,
            pkey: ctx.datapath.pkey.get(),
            join_state: state as u8,
            model: broadcast.model.as_ref().filter(|_| !self.is_broadcast),
        };
        let ib = ctx.ib;
        self.list_full_member(ctx)?;
        self.membership = Some(Membership::new(&ib.sa, ib.port(), &request, ib.notify())?);
        self.generation = broadcast.generation;
        Ok(())
    }

    fn list_full_member(&mut self, ctx: &WorkCtx<'_>) -> Result {
        if self.listens() && self.full_member.is_none() {
            let gid = self.neigh.address.gid;
            self.full_member = Some(FullMember::new(&ctx.ib.full_members, gid)?);
        }
        Ok(())
    }

    fn set_route(&mut self, route: UdRoute, broadcast: &mut Broadcast) {
        if self.is_broadcast {
            broadcast.route = route.clone();
            broadcast.route_changes = broadcast.route_changes.wrapping_add(1);
        }
        self.route = route;
        self.visit_at = 0;
    }

    /// Gives each lane the group's route, and notes whether the group was used and whether packets
    /// wait. If `cannot_wait`, solicitations that have no route yet use the broadcast group's.
    pub(super) fn visit_lanes(
        &mut self,
        cannot_wait: bool,
        broadcast: &Broadcast,
        ctx: &WorkCtx<'_>,
    ) {
        let lacks_route = cannot_wait && !matches!(self.route, UdRoute::Up(_));
        let borrows = self.solicits() && (lacks_route || self.was_unheard);
        let route = if borrows {
            &broadcast.route
        } else {
            &self.route
        };
        self.borrowed_route = borrows.then_some(broadcast.route_changes);
        let (to, mut is_waiting) = (&*self.neigh, false);
        for lane in ctx.datapath.lanes() {
            ctx.datapath.with_tx(to, lane, |tx, tx_ctx| {
                if tx.report(tx_ctx).was_used {
                    (self.used_at, self.is_needed) = (ctx.now, true);
                }
                is_waiting |= tx
                    .update(RcStatus::Down, route.clone(), ctx.now, to, tx_ctx)
                    .is_some();
            });
        }
        self.visit_at = if is_waiting {
            ctx.after(RETRY_INTERVAL)
        } else {
            NEVER
        };
    }
}
