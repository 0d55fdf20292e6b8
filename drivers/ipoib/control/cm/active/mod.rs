// SPDX-License-Identifier: GPL-2.0

//! The connection that one lane opens to one peer.

mod handshake;
mod sharing;

pub(crate) use sharing::Fitness;

use crate::{
    control::{
        ctx::{WorkCtx, NO_CAUSE},
        hw::Role,
        paths::PeerPath,
        status::Failure,
        time::{NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    },
    datapath::{Health, Neigh, RcTx, Report, UdRoute},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::outgoing::{Action, Event, Machine, Refusal},
    mtu::Mode,
    route::RcStatus,
    wire::LinkAddress,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{cm::Id, Qp};
use sync_ext::random_u32;

/// The connections in a row that may deliver nothing before their packets are given up.
const FRUITLESS_LIMIT: u8 = 3;

pub(super) enum Stage {
    Closed,
    Dialing {
        id: Id,
        rc_tx: KBox<RcTx>,
    },
    /// The lane has the sender.
    Open {
        id: Id,
        qp: Arc<Qp>,
        mtu: u32,
    },
}

/// What a peer's lanes have in common.
pub(crate) struct Peering<'a> {
    pub(crate) route: Option<&'a PeerPath>,
    pub(crate) ud: &'a UdRoute,
    /// The fittest other lane that has a connection to the peer, or is making one.
    pub(crate) sibling: Option<(Fitness, u16)>,
}

pub(crate) struct ActiveConn {
    neigh: Arc<Neigh>,
    pub(crate) lane: u16,
    machine: Machine,
    stage: Stage,
    /// It could have no connection of its own, and uses another lane's while there is any.
    is_sharing: bool,
    /// Since the last visit, the peer or our own limits have denied it a connection.
    was_denied: bool,
    /// Since when it has tried for a connection, and another lane has had one.
    trying_since: Option<Millis>,
    had_open_sibling: bool,
    fruitless: u8,
    /// The peer has stopped answering on this path.
    pub(crate) doubts_path: bool,
    /// When the lane last had a packet for the peer.
    pub(crate) used_at: Millis,
    rc_used_at: Millis,
    has_waiting_packets: bool,
    visit_at: Millis,
    /// How many connections it has had.
    opened: u32,
    /// What has gone wrong since it last had one.
    pub(crate) failure: Option<Failure>,
    /// What has gone wrong since the peer last asked.
    events: Option<Failure>,
}

impl ActiveConn {
    pub(crate) fn new(neigh: Arc<Neigh>, lane: u16, now: Millis) -> Self {
        Self {
            neigh,
            lane,
            machine: Machine::new(random_u32()),
            stage: Stage::Closed,
            is_sharing: false,
            was_denied: false,
            trying_since: None,
            had_open_sibling: false,
            fruitless: 0,
            doubts_path: false,
            used_at: now,
            rc_used_at: now,
            has_waiting_packets: false,
            visit_at: now,
            opened: 0,
            failure: None,
            events: None,
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.has_waiting_packets || !matches!(self.stage, Stage::Closed)
    }

    /// The largest packet of its connection, if it has one.
    pub(crate) fn mtu(&self) -> Option<u32> {
        match self.stage {
            Stage::Open { mtu, .. } => Some(mtu),
            _ => None,
        }
    }

    pub(crate) fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Dialing { .. })
    }

    /// When its connection last carried a packet, if it has one that takes more.
    pub(crate) fn last_use(&self, now: Millis) -> Option<Millis> {
        (self.machine.status(now) == RcStatus::Up).then_some(self.rc_used_at)
    }

    /// Has its connection closed, once that has sent what it holds.
    pub(crate) fn give_way(&mut self, ctx: &mut WorkCtx<'_>) {
        self.handle(Event::Unwanted, None, ctx);
        self.visit_at = ctx.now;
        ctx.wake_after(0);
    }

    pub(crate) fn reconnects(&self) -> u32 {
        self.opened.saturating_sub(1)
    }

    /// Its latest trouble, once.
    pub(crate) fn take_failure(&mut self) -> Option<Failure> {
        self.events.take()
    }

    fn note(&self, event: &str, cause: &str, ctx: &WorkCtx<'_>) {
        ctx.note_connection(&self.neigh.address, Some(self.lane), event, cause);
    }

    /// Counts and tells of `failure`, and returns it as the machine knows it.
    fn suffer(&mut self, failure: Failure, ctx: &WorkCtx<'_>) -> Event {
        (self.failure, self.events) = (Some(failure), Some(failure));
        self.note("failed", failure.name(), ctx);
        let (counter, event) = match failure {
            Failure::NoListener => (Counter::Rejected, Event::Refused(Refusal::NoListener)),
            Failure::Stale => (Counter::Rejected, Event::Refused(Refusal::Stale)),
            Failure::PeerFull | Failure::Rejected => {
                (Counter::Rejected, Event::Refused(Refusal::Other))
            }
            Failure::BadReply | Failure::OwnLimit => {
                (Counter::Refused, Event::Refused(Refusal::Other))
            }
            // As if its DREQ had reached us.
            Failure::Forgotten => (Counter::ConnectionFailed, Event::Disconnected),
            _ => (Counter::ConnectionFailed, Event::Failed),
        };
        ctx.count(counter);
        event
    }

    /// Closes what there is, and forgets earlier failures.
    pub(crate) fn start_over(&mut self, cause: &str, ctx: &mut WorkCtx<'_>) {
        self.close(cause, ctx);
        (self.machine, self.trying_since) = (Machine::new(random_u32()), None);
    }

    /// Takes a sign that the peer or the fabric has changed.
    pub(crate) fn doubt(&mut self, ctx: &mut WorkCtx<'_>) {
        match self.machine.status(ctx.now) {
            RcStatus::Up => {
                ctx.datapath.with_tx(&self.neigh, self.lane, |tx, tx_ctx| {
                    tx.put_on_probation(tx_ctx)
                });
            }
            RcStatus::Coming => {}
            RcStatus::Doubtful | RcStatus::Down => self.start_over("peer-changed", ctx),
        }
    }

    /// Looks at the lane if `is_due`, or if the connection has news of its own.
    pub(crate) fn advance(&mut self, mut is_due: bool, peer: &Peering<'_>, ctx: &mut WorkCtx<'_>) {
        while let Some(event) = self.id().and_then(Id::take_event) {
            if let Some(event) = self.interpret(event, ctx) {
                self.handle(event, peer.route, ctx);
                if matches!(
                    (event, &self.stage),
                    (Event::Refused(Refusal::NoListener), Stage::Closed)
                ) {
                    self.doubt_address(ctx);
                }
            }
            is_due = true;
        }
        is_due |= matches!(&self.stage, Stage::Open { qp, .. } if qp.has_failed());
        if is_due || ctx.now >= self.visit_at {
            self.visit(peer, ctx);
        }
        ctx.wake_at(Some(self.visit_at));
    }

    /// Nobody listens on either service ID, so the peer has probably restarted with another
    /// address. The stack would take most of a minute to find that out.
    fn doubt_address(&self, ctx: &WorkCtx<'_>) {
        ctx.datapath.shared.device.forget_neighbours(|address| {
            LinkAddress::ref_from_prefix(address).is_ok_and(|(address, _)| {
                address.canonical(&ctx.datapath.broadcast) == self.neigh.address
            })
        });
    }

    fn id(&self) -> Option<&Id> {
        match &self.stage {
            Stage::Closed => None,
            Stage::Dialing { id, .. } | Stage::Open { id, .. } => Some(id),
        }
    }

    fn visit(&mut self, peer: &Peering<'_>, ctx: &mut WorkCtx<'_>) {
        let route = peer.route;
        let report = ctx
            .datapath
            .with_tx(&self.neigh, self.lane, |tx, tx_ctx| tx.report(tx_ctx));
        let report = report.unwrap_or_default();
        self.follow_report(&report, route, ctx);
        self.handle(Event::Tick, route, ctx);

        if self.is_sharing && peer.sibling.is_none() {
            self.share(None, ctx);
        }
        let uses_rc = ctx.datapath.shared.mode() == Mode::Connected && !self.is_sharing;
        if !uses_rc || ctx.is_idle(self.rc_used_at) {
            self.trying_since = None;
            self.handle(Event::Unwanted, route, ctx);
        }
        let is_wanted = report.wants_rc && uses_rc && route.is_some() && ctx.is_online;
        let is_heard = is_wanted && self.machine.is_idle() && ctx.take_qp_budget();
        if is_heard {
            self.rc_used_at = ctx.now;
            self.trying_since.get_or_insert(ctx.now);
            match peer.sibling.is_some() && ctx.drains.has_plenty() {
                true => self.was_denied = true,
                false => self.handle(Event::Wanted, route, ctx),
            }
        }
        self.share_if_denied(peer, ctx);

        let (to, status) = (&*self.neigh, self.machine.status(ctx.now));
        let update = ctx.datapath.with_tx(to, self.lane, |tx, tx_ctx| {
            if is_heard || !uses_rc {
                tx.clear_rc_request();
            }
            (
                tx.update(status, peer.ud.clone(), ctx.now, to, tx_ctx),
                tx.wants_rc(),
            )
        });
        let (has_waiting_packets, wants_rc) = update.unwrap_or_default();
        self.has_waiting_packets = has_waiting_packets;

        let is_finishing = matches!(self.stage, Stage::Open { .. }) && status != RcStatus::Up;
        let could_dial =
            wants_rc && uses_rc && route.is_some() && ctx.is_online && self.machine.is_idle();
        let visit_at = match (could_dial, is_finishing, has_waiting_packets) {
            (true, ..) => ctx.now,
            (_, true, _) => ctx.after(POLL_INTERVAL),
            (.., true) => ctx.after(RETRY_INTERVAL),
            _ => NEVER,
        };
        self.visit_at = visit_at.min(self.machine.deadline(ctx.now).unwrap_or(NEVER));
    }

    fn follow_report(&mut self, report: &Report, route: Option<&PeerPath>, ctx: &mut WorkCtx<'_>) {
        if report.was_used {
            self.used_at = ctx.now;
        }
        if report.used_rc || report.wants_rc {
            self.rc_used_at = ctx.now;
        }
        let failure = match report.rc_tx {
            None | Some(Health::Busy) => return,
            Some(Health::Idle) => return self.handle(Event::Flushed, route, ctx),
            Some(Health::Forgotten) => Failure::Forgotten,
            Some(Health::Failed(status)) => Failure::of_send(status),
        };
        self.doubts_path = true;
        let event = self.suffer(failure, ctx);
        self.handle(event, route, ctx);
    }

    fn handle(&mut self, event: Event, route: Option<&PeerPath>, ctx: &mut WorkCtx<'_>) {
        self.was_denied |= event == Event::Refused(Refusal::Other);
        let has_timed_out = event == Event::Tick && self.is_connecting();
        let cause = match event {
            Event::Disconnected => "peer",
            Event::Failed | Event::Refused(_) => "error",
            _ => "unwanted",
        };
        match self.machine.handle(event, ctx.now) {
            Some(Action::Dial(form)) => {
                self.close(cause, ctx);
                self.note("dialing", NO_CAUSE, ctx);
                let failure = match route
                    .ok_or(EHOSTUNREACH)
                    .and_then(|route| self.dial(form, route, ctx))
                {
                    Ok(()) => return,
                    Err(ENOSPC) => Failure::OwnLimit,
                    Err(_) => Failure::LocalError,
                };
                let event = self.suffer(failure, ctx);
                self.handle(event, route, ctx);
            }
            Some(Action::Close) => {
                if has_timed_out {
                    self.suffer(Failure::NoAnswer, ctx);
                }
                self.close(cause, ctx);
            }
            // The lane learns of it from the new status.
            Some(Action::Finish) | None => {}
        }
    }

    fn close(&mut self, cause: &str, ctx: &mut WorkCtx<'_>) {
        match mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Closed => {}
            Stage::Dialing { rc_tx, .. } => self.drain(rc_tx, false, ctx),
            Stage::Open { id, .. } => {
                self.note("closed", cause, ctx);
                // The queue pair stops first, or the peer would be told while we still send.
                if let Some(mut rc_tx) = ctx.datapath.detach(&self.neigh, self.lane) {
                    rc_tx.ring.reap(&ctx.datapath.shared.stats);
                    self.fruitless = match (rc_tx.ring.delivered(), rc_tx.ring.stranded()) {
                        (0, 1..) => self.fruitless.saturating_add(1),
                        _ => 0,
                    };
                    let requeues = rc_tx.ring.stranded() != 0 && self.fruitless <= FRUITLESS_LIMIT;
                    if requeues {
                        self.used_at = ctx.now;
                        ctx.datapath
                            .with_tx(&self.neigh, self.lane, |tx, _| tx.expect_requeue());
                    }
                    self.drain(rc_tx, requeues, ctx);
                }
                drop(id);
            }
        }
    }

    fn drain(&self, rc_tx: KBox<RcTx>, requeues: bool, ctx: &mut WorkCtx<'_>) {
        let qp = rc_tx.ring.qp().clone();
        let requeue_to = requeues.then(|| self.neigh.clone());
        ctx.drains
            .add(qp, self.lane, Role::Tx { rc_tx, requeue_to });
    }
}
