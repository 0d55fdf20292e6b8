// SPDX-License-Identifier: GPL-2.0

//! One unicast neighbour: its path and AH, and the RC connections that we open to it.

use crate::{
    control::{
        change::NO_CAUSE,
        cm::ActiveConn,
        ctx::WorkCtx,
        hw::ReqSlot,
        sa::{PathKey, PathRef, PathView},
        table::Link,
        time::{NEVER, RETRY_INTERVAL},
    },
    datapath::{Neigh, NeighEvents, NeighTable, UdRoute},
    shared::Waker,
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::{active::ActiveLane, pacing::Rank},
    failure::Failure,
    lru::next_sample,
    machine::outgoing::GRACE,
    route::UdStatus,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{sa::Path, UdDest};
use sync_ext::Notify;

/// A new peer uses a record that had no other user at once if the record is no older than this.
/// For an older record it queries the SA again, and waits up to [`GRACE`] for the answer.
const FRESH_AGE: Millis = 1000;

/// A repeated ARP request or solicitation casts no doubt on a record that is younger than this.
const TRUSTED_AGE: Millis = 2000;

/// A peer that the operator has had forgotten is removed after this time, unless it is used again.
/// Its connections have drained by then.
const FORGETTING_TIME: Millis = 1000;

/// A peer's path record, and the AH that was made from it for that peer's UD QP.
pub(super) struct PeerPath {
    pub(super) path: Path,
    target: Arc<UdDest>,
}

/// What has happened outside the packet path since a peer's last visit.
#[derive(Default)]
pub(crate) struct Pending {
    /// There has been a port event. Open connections must show that they still deliver packets, and
    /// failed ones lose their backoff.
    pub(crate) doubt: bool,
    /// The interface offers other features, so connections must be opened again.
    pub(crate) renegotiate: bool,
    /// The operator has asked that the path and the connections be forgotten.
    pub(crate) forget: bool,
}

/// The control path's state for one unicast [`Neigh`]. `Peers` owns it, under the control mutex.
pub(super) struct Peer {
    pub(super) neigh: Arc<Neigh>,
    /// Has the peer visited.
    waker: Arc<dyn Notify>,
    /// The port's path record for the peer, once the interface has joined the broadcast group.
    path: Option<PathRef>,
    /// [`PathView::started`] and [`PathView::ended`] as of the last visit.
    queries: (u32, u32),
    /// While packets wait for an old record to be confirmed: until when they do.
    awaits_fresh_until: Option<Millis>,
    /// The path record and AH in use, which are kept in step with `path`.
    pub(super) route: Option<PeerPath>,
    /// Whether packets may use the route.
    pub(super) status: UdStatus,
    /// The connection state of each lane that has had a packet for this peer.
    pub(super) lanes: KVec<ActiveConn>,
    /// The peer's place among those that have a REQ to send.
    pub(super) turn: Link<(Rank, u64)>,
    pub(super) pending: Pending,
    pub(super) used_at: Millis,
    pub(super) made_at: Millis,
    /// When the operator had the peer forgotten, unless it has been used since.
    forgotten_at: Option<Millis>,
    pub(super) failure: Option<Failure>,
}

impl Peer {
    /// Makes the peer with this `number` from the oldest new neighbour in `table`.
    pub(super) fn adopt(number: usize, table: &NeighTable, ctx: &WorkCtx<'_>) -> Result<Self> {
        let (waker, turn) = (Waker::for_peer(&ctx.ib.shared, number)?, Link::new(number)?);
        let neigh = table.take_arrival().ok_or(ENOENT)?;
        neigh.set_number(number);
        Ok(Self {
            neigh,
            waker,
            path: None,
            queries: (0, 0),
            awaits_fresh_until: None,
            route: None,
            status: UdStatus::Coming,
            lanes: KVec::new(),
            turn,
            pending: Pending::default(),
            used_at: ctx.now,
            made_at: ctx.now,
            forgotten_at: None,
            failure: None,
        })
    }

    pub(super) fn note(&self, event: &str, cause: &str, ctx: &WorkCtx<'_>) {
        let lid = self.route.as_ref().map_or(0, |route| route.path.lid());
        ctx.note_path(&self.neigh.address, lid, event, cause);
    }

    /// Reads the state of the peer's path, which the first call looks up.
    fn view_path(&mut self, traffic_class: u8, ctx: &WorkCtx<'_>) -> Option<PathView> {
        if let Some(path) = &self.path {
            return path.view(traffic_class);
        }
        let key = PathKey {
            destination: self.neigh.address.gid,
            pkey: ctx.datapath.pkey.get(),
            source: ctx.datapath.address.gid,
        };
        let (path, view, was_idle) = ctx.sa.path(key, traffic_class, self.waker.clone()).ok()?;
        self.queries = (view.started, view.ended);
        let is_old = |at: Millis| at.saturating_add(FRESH_AGE) < ctx.now;
        if was_idle && view.answered_at.is_some_and(is_old) {
            path.refresh(ctx.now);
            self.awaits_fresh_until = (!ctx.sa.is_silent()).then(|| ctx.after(GRACE));
        }
        self.path = Some(path);
        Some(view)
    }

    /// Updates the peer's route and status from its path. Returns when to do so again, if no change
    /// of the path comes first.
    fn follow_path(&mut self, path: &PathView, ctx: &mut WorkCtx<'_>) -> Millis {
        let (started, ended) = mem::replace(&mut self.queries, (path.started, path.ended));
        if started != path.started {
            self.note("querying", NO_CAUSE, ctx);
        }
        let outcome = (ended != path.ended).then_some(path.outcome);
        if let Some(Err(failure)) = outcome {
            self.fail(failure, ctx);
        }
        (self.awaits_fresh_until).take_if(|until| outcome.is_some() || ctx.now >= *until);
        let record = path
            .record
            .as_ref()
            .filter(|_| self.awaits_fresh_until.is_none());
        if self
            .use_record(record, outcome == Some(Ok(())), ctx)
            .is_err()
        {
            self.fail(Failure::LocalError, ctx);
        }
        let (status, next) = match (self.awaits_fresh_until, path.status) {
            (Some(until), _) => (UdStatus::Coming, until),
            (_, UdStatus::Up) if self.route.is_none() => {
                (UdStatus::Coming, ctx.after(RETRY_INTERVAL))
            }
            (_, status) => (status, NEVER),
        };
        if status == UdStatus::Down {
            self.failure.get_or_insert(Failure::SaRefused);
        }
        self.status = status;
        next
    }

    fn fail(&mut self, failure: Failure, ctx: &WorkCtx<'_>) {
        self.failure = Some(failure);
        ctx.count(Counter::PathFailure);
        self.note("failed", failure.name(), ctx);
    }

    /// Replaces the route if `record` differs from it, and closes the connections that were made on
    /// the old route. `is_answer` says that the SA has just given `record`.
    fn use_record(
        &mut self,
        record: Option<&Path>,
        is_answer: bool,
        ctx: &mut WorkCtx<'_>,
    ) -> Result {
        if self
            .route
            .as_ref()
            .zip(record)
            .is_some_and(|(route, path)| route.path.is_same_route(path))
        {
            if is_answer {
                self.note("confirmed", NO_CAUSE, ctx);
            }
            return Ok(());
        }
        if self.route.take().is_some() {
            self.close_all(
                if record.is_some() {
                    "new-path"
                } else {
                    "no-path"
                },
                ctx,
            );
        }
        if let Some(&path) = record {
            let qpn = self.neigh.address.qpn.get();
            let target = UdDest::unicast(&ctx.ib.pd, &path, qpn)?;
            self.route = Some(PeerPath { path, target });
            self.note("resolved", NO_CAUSE, ctx);
        }
        Ok(())
    }

    pub(super) fn close_all(&mut self, cause: &'static str, ctx: &mut WorkCtx<'_>) {
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.start_over(cause, ctx));
    }

    /// Closes the connections, and stops using the path record until the SA has given it again.
    fn forget(&mut self, ctx: &mut WorkCtx<'_>) {
        self.close_all("operator", ctx);
        self.path.iter().for_each(|path| path.discard(ctx.now));
        (self.failure, self.forgotten_at) = (None, Some(ctx.now));
    }

    pub(super) fn is_connected(&self) -> bool {
        self.lanes.iter().any(|lane| lane.mtu().is_some())
    }

    /// Whether `events` suggest that the peer is no longer where `path` says.
    fn has_moved(&self, events: NeighEvents, path: &PathView, now: Millis) -> bool {
        let is_trusted = |at: Millis| now < at.saturating_add(TRUSTED_AGE);
        // A query is on its way already for a peer that the SA has not answered for yet.
        let Some(record) = &path.record else {
            return path.ended != 0 && events.has(NeighEvents::ANNOUNCED | NeighEvents::UNHEARD);
        };
        (events.has(NeighEvents::ANNOUNCED) && record.lid() != self.neigh.announced_lid())
            || (events.has(NeighEvents::UNHEARD) && !path.answered_at.is_some_and(is_trusted))
    }

    /// Handles the peer's events, path and connections. Returns when to visit it next, or `None` if
    /// it is idle and should be removed.
    pub(super) fn advance(&mut self, ctx: &mut WorkCtx<'_>) -> Option<Millis> {
        let (events, pending) = (self.neigh.take_events(), mem::take(&mut self.pending));
        let mut next = self.add_lanes(events, ctx);
        if pending.forget {
            self.forget(ctx);
        }
        let mut is_outdated = false;
        if let Some(traffic_class) = ctx.traffic_class {
            next = next.min(match self.view_path(traffic_class, ctx) {
                Some(path) => {
                    is_outdated = self.has_moved(events, &path, ctx.now);
                    self.follow_path(&path, ctx)
                }
                None => ctx.after(RETRY_INTERVAL),
            });
        }

        let route = self.route.as_ref().filter(|_| self.status == UdStatus::Up);
        let ud = match route {
            Some(route) => UdRoute::Up(route.target.clone()),
            None if self.status == UdStatus::Down => UdRoute::Down,
            None => UdRoute::Coming,
        };
        let (mut is_busy, mut has_backlog) = (false, false);
        for index in 0..self.lanes.len() {
            let own = self.lanes.get(index)?.lane;
            let all = self.lanes.iter().map(|lane| (lane.lane, &lane.policy));
            let sibling = ActiveLane::sibling(all, own);
            let lane = self.lanes.get_mut(index)?;
            let fitness = lane.policy.fitness();
            if pending.doubt || events.has(NeighEvents::ANNOUNCED) {
                lane.doubt(ctx);
            }
            if events.has(NeighEvents::HEARD) {
                lane.note_heard();
            }
            if pending.renegotiate {
                lane.evict(ctx);
            }
            next = next.min(lane.advance(&ud, sibling, ctx));
            is_outdated |= lane.policy.take_doubts_path();
            self.failure = lane.policy.take_failure().or(self.failure);
            self.used_at = self.used_at.max(lane.policy.used_at());
            is_busy |= lane.policy.is_busy();
            has_backlog |= lane.policy.has_backlog();
            if index != 0 && lane.policy.fitness() != fitness {
                // The lanes before this one have yet to see its new state.
                next = ctx.now;
            }
        }
        match &self.path {
            Some(path) if is_outdated => path.refresh(ctx.now),
            Some(path) if has_backlog && self.status == UdStatus::Coming => path.hurry(ctx.now),
            _ => {}
        }
        let sample_at = next_sample(self.used_at, ctx.idle_limit, ctx.now);
        self.forgotten_at
            .take_if(|at| is_busy || self.used_at > *at);
        let ends_at = self
            .forgotten_at
            .map_or(NEVER, |at| at.saturating_add(FORGETTING_TIME));
        let is_idle = ctx.is_idle(self.used_at) || ctx.now >= ends_at;
        (is_busy || !is_idle).then_some(next.min(sample_at).min(ends_at))
    }

    /// Sends the REQ of one lane that waits with this `rank`.
    pub(super) fn send_req(&mut self, rank: Rank, slot: ReqSlot, ctx: &mut WorkCtx<'_>) {
        let mut lanes = self.lanes.iter_mut();
        if let Some(lane) = lanes.find(|lane| lane.waiting_rank() == Some(rank)) {
            let path = self.route.as_ref().map(|route| &route.path);
            lane.send_req(path, slot, &self.waker, ctx);
        }
    }

    /// Creates an [`ActiveConn`] for each lane that `events` names and that has none yet. Returns
    /// when to try again.
    fn add_lanes(&mut self, events: NeighEvents, ctx: &WorkCtx<'_>) -> Millis {
        let mut next = NEVER;
        for lane in events.lanes() {
            if self.lanes.iter().any(|known| known.lane == lane) {
                continue;
            }
            let connection = ActiveConn::new(self.neigh.clone(), lane, ctx.now);
            if self.lanes.push(connection, GFP_KERNEL).is_err() {
                self.neigh.restore_events(NeighEvents::lane(lane));
                next = ctx.after(RETRY_INTERVAL);
            }
        }
        next
    }
}
