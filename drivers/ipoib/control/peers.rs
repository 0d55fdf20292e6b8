// SPDX-License-Identifier: GPL-2.0

//! Unicast neighbours: their paths and AHs, and the RC connections that we open to them.

use super::{
    cm::ActiveConn,
    ctx::{WorkCtx, NO_CAUSE},
    paths::{Entry, Paths, PeerPath},
    sa_probe::SaProbe,
    time::RETRY_INTERVAL,
};
use crate::{
    datapath::{Datapath, Neigh, NeighEvents, UdRoute, MAX_CONNECTIONS, MAX_PEERS},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::active::ActiveLane, failure::Failure, lru::Eviction, machine::outgoing::GRACE, mtu::Mode,
    route::UdStatus, wire::LinkAddress, Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{sa::Path, UdDest};

/// A new peer uses a cached path record at once if the record is no older than this. For an older
/// record it queries the SA again, and waits up to [`GRACE`] for the answer.
const FRESH_AGE: Millis = 1000;

/// Idle connections are closed early to keep this many slots free, since closing one takes time.
const SPARE_CONNECTIONS: usize = 64;

/// A connection that has carried a packet this recently is never closed to make room.
const BUSY_AGE: Millis = 2000;

/// How far a new peer has come in getting a fresh path record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The peer has not looked at the cached record yet.
    New,
    /// The cached record is old, and packets wait while the SA is queried again.
    Waiting,
    /// The peer uses whatever record the cache has.
    Settled,
}

/// A row of the debugfs table `peers`. `Documentation/diagnostics.md` describes the fields.
pub(crate) struct PeerRow {
    pub(crate) address: LinkAddress,
    pub(crate) lid: u32,
    pub(crate) transport: &'static str,
    pub(crate) state: &'static str,
    pub(crate) mtu: u32,
    pub(crate) lanes: usize,
    pub(crate) accepted: usize,
    pub(crate) made_at: Millis,
    pub(crate) tx_packets: u64,
    pub(crate) rx_packets: u64,
    pub(crate) reconnects: u32,
    pub(crate) last_error: Option<Failure>,
    pub(crate) ud_reason: Option<&'static str>,
}

impl PeerRow {
    /// The row of a peer that we do not send to.
    pub(super) fn receiving(address: LinkAddress, lid: u32, made_at: Millis) -> Self {
        Self {
            address,
            lid,
            transport: "none",
            state: "receiving",
            mtu: 0,
            lanes: 0,
            accepted: 0,
            made_at,
            tx_packets: 0,
            rx_packets: 0,
            reconnects: 0,
            last_error: None,
            ud_reason: None,
        }
    }
}

/// The control path's state for one unicast [`Neigh`]. [`Peers`] owns it, under the control mutex.
struct Peer {
    neigh: Arc<Neigh>,
    /// The path record and AH in use, which are kept in step with the entry in [`Paths`].
    route: Option<PeerPath>,
    /// Whether packets may use the route.
    status: UdStatus,
    stage: Stage,
    /// The connection state of each lane that has had a packet for this peer.
    lanes: KVec<ActiveConn>,
    used_at: Millis,
    made_at: Millis,
    failure: Option<Failure>,
}

impl Peer {
    /// Why packets go by UD, if they do.
    fn ud_reason(&self, mode: Mode) -> Option<&'static str> {
        Some(
            match self.lanes.iter().find_map(|lane| lane.policy.failure()) {
                _ if mode == Mode::Datagram => "datagram-mode",
                _ if !self.neigh.accepts_rc() => "peer-has-no-rc",
                _ if self.is_connected() => return None,
                Some(failure) if failure.is_refusal() => "refused",
                Some(_) => "failed",
                None if self.lanes.iter().any(ActiveConn::is_connecting) => "connecting",
                None => "idle",
            },
        )
    }

    fn row(&self, datapath: &Datapath) -> PeerRow {
        let lid = self.route.as_ref().map(|route| route.path.lid());
        let mtus = || self.lanes.iter().filter_map(ActiveConn::mtu);
        let ud_reason = lid.and(self.ud_reason(datapath.shared.mode()));
        let (transport, mtu) = match (lid, ud_reason) {
            (None, _) => ("none", 0),
            (_, Some(_)) => ("ud", datapath.ud_mtu()),
            (_, None) => ("rc", mtus().min().unwrap_or(0)),
        };
        let state = match lid {
            None if self.status == UdStatus::Down => "unreachable",
            None => "resolving",
            _ if self.is_connected() => "connected",
            _ if self.lanes.iter().any(ActiveConn::is_connecting) => "connecting",
            _ => "resolved",
        };
        let reconnects = self.lanes.iter().map(|lane| lane.policy.reconnects());
        PeerRow {
            transport,
            state,
            mtu,
            lanes: mtus().count(),
            tx_packets: datapath.packets_for(&self.neigh),
            reconnects: reconnects.fold(0, u32::saturating_add),
            last_error: self.failure,
            ud_reason,
            ..PeerRow::receiving(self.neigh.address, lid.unwrap_or(0), self.made_at)
        }
    }

    fn note(&self, event: &str, cause: &str, ctx: &WorkCtx<'_>) {
        let lid = self.route.as_ref().map_or(0, |route| route.path.lid());
        ctx.note_path(&self.neigh.address, lid, event, cause);
    }

    /// Updates the peer's route and status from its path entry. Returns whether anything has
    /// happened that the lanes must be told of.
    fn follow_path(&mut self, path: &mut Entry, sa: &SaProbe, ctx: &mut WorkCtx<'_>) -> bool {
        let is_fresh = path
            .answered_at
            .is_some_and(|at| at.saturating_add(FRESH_AGE) >= self.made_at);
        if self.stage == Stage::New && path.answered_at.is_some() && !is_fresh {
            path.refresh(ctx.now);
        }
        let patience_end = self.made_at.saturating_add(GRACE);
        self.stage = match is_fresh || sa.is_silent() || ctx.now >= patience_end {
            false if self.stage != Stage::Settled && path.answered_at.is_some() => Stage::Waiting,
            _ => Stage::Settled,
        };
        let record = path
            .record
            .as_ref()
            .filter(|_| self.stage == Stage::Settled);
        let has_changed = path.outcome.is_some() || record.is_some() != self.route.is_some();
        if let Some(Err(failure)) = path.outcome {
            self.fail(failure, ctx);
        }
        if has_changed
            && self
                .adopt(record, path.outcome == Some(Ok(())), ctx)
                .is_err()
        {
            ctx.count(Counter::PathFailure);
            self.fail(Failure::LocalError, ctx);
        }
        let status = match (self.stage, path.status()) {
            (Stage::Waiting, _) => {
                ctx.wake_at(Some(patience_end));
                UdStatus::Coming
            }
            (_, UdStatus::Up) if self.route.is_none() => {
                ctx.wake_after(RETRY_INTERVAL);
                UdStatus::Coming
            }
            (_, status) => status,
        };
        if status == UdStatus::Down {
            self.failure.get_or_insert(Failure::SaRefused);
        }
        (mem::replace(&mut self.status, status) != status) | has_changed
    }

    fn fail(&mut self, failure: Failure, ctx: &WorkCtx<'_>) {
        self.failure = Some(failure);
        self.note("failed", failure.name(), ctx);
    }

    /// Replaces the route if `record` differs from it, and closes the connections that were made on
    /// the old route. `is_answer` says that the SA has just given `record`.
    fn adopt(&mut self, record: Option<&Path>, is_answer: bool, ctx: &mut WorkCtx<'_>) -> Result {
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

    fn close_all(&mut self, cause: &'static str, ctx: &mut WorkCtx<'_>) {
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.start_over(cause, ctx));
    }

    fn is_connected(&self) -> bool {
        self.lanes.iter().any(|lane| lane.mtu().is_some())
    }

    /// Handles the peer's events, path and connections for one run of the worker. Returns false if
    /// the peer was idle and has been removed from the neighbour table.
    fn advance(
        &mut self,
        is_doubted: bool,
        paths: &mut Paths,
        sa: &SaProbe,
        ctx: &mut WorkCtx<'_>,
    ) -> bool {
        let Ok((path, queries)) = paths.lookup(self.neigh.address.gid, ctx.now) else {
            ctx.wake_after(RETRY_INTERVAL);
            return true;
        };
        let events = self.neigh.take_events();
        self.add_lanes(events, ctx);
        if events.has(NeighEvents::ANNOUNCED) || events.has(NeighEvents::UNHEARD) {
            path.refresh(ctx.now);
        }
        let may_have_moved = is_doubted || events.has(NeighEvents::ANNOUNCED);
        let has_changed = self.follow_path(path, sa, ctx);

        let mut is_busy = false;
        let is_due = has_changed || may_have_moved || ctx.is_full_scan || !events.is_empty();
        let route = self.route.as_ref().filter(|_| self.status == UdStatus::Up);
        let ud = match route {
            Some(route) => UdRoute::Up(route.target.clone()),
            None if self.status == UdStatus::Down => UdRoute::Down,
            None => UdRoute::Coming,
        };
        for index in 0..self.lanes.len() {
            let Some(own) = self.lanes.get(index).map(|lane| lane.lane) else {
                break;
            };
            let all = self.lanes.iter().map(|lane| (lane.lane, &lane.policy));
            let sibling = ActiveLane::sibling(all, own);
            let Some(lane) = self.lanes.get_mut(index) else {
                break;
            };
            if may_have_moved {
                lane.doubt(ctx);
            }
            lane.advance(is_due, (route, &ud), sibling, ctx);
            if lane.policy.take_doubts_path() {
                path.refresh(ctx.now);
            }
            self.failure = lane.policy.take_failure().or(self.failure);
            self.used_at = self.used_at.max(lane.policy.used_at());
            is_busy |= lane.policy.is_busy();
        }
        if !is_busy && ctx.is_full_scan && ctx.is_idle(self.used_at) {
            self.note("forgotten", "idle", ctx);
            ctx.datapath.retire(&self.neigh);
            return false;
        }
        if path.ask(queries, ctx) {
            self.note("querying", NO_CAUSE, ctx);
            if let Some(Err(failure @ Failure::LocalError)) = path.outcome {
                self.fail(failure, ctx);
            }
        }
        true
    }

    /// Creates an [`ActiveConn`] for each lane that `events` names and that has none yet.
    fn add_lanes(&mut self, events: NeighEvents, ctx: &mut WorkCtx<'_>) {
        for lane in events.lanes() {
            let is_known = self.lanes.iter().any(|known| known.lane == lane);
            if !is_known
                && self
                    .lanes
                    .push(
                        ActiveConn::new(self.neigh.clone(), lane, ctx.now),
                        GFP_KERNEL,
                    )
                    .is_err()
            {
                self.neigh.restore_events(NeighEvents::lane(lane));
                ctx.wake_after(RETRY_INTERVAL);
            }
        }
    }
}

/// The unicast neighbours that the interface sends to. The session owns them, under the control
/// mutex.
pub(super) struct Peers {
    list: KVVec<Peer>,
    is_doubted: bool,
}

impl Peers {
    pub(crate) fn new() -> Self {
        Self {
            list: KVVec::new(),
            is_doubted: false,
        }
    }

    pub(super) fn rows<'a>(&'a self, datapath: &'a Datapath) -> impl Iterator<Item = PeerRow> + 'a {
        self.list.iter().map(|peer| peer.row(datapath))
    }

    /// Marks every connection as suspect after a port event. In the worker's next run, open
    /// connections must start to show that they still deliver packets, and failed ones lose their
    /// backoff.
    pub(super) fn doubt_all(&mut self) {
        self.is_doubted = true;
    }

    /// Takes over the neighbours that the packet path has added, runs every peer, and enforces the
    /// limits on peers and connections.
    pub(crate) fn advance(&mut self, paths: &mut Paths, sa: &SaProbe, ctx: &mut WorkCtx<'_>) {
        let datapath = ctx.datapath;
        ctx.take_arrivals(&datapath.peers, &mut self.list, |neigh, ctx| Peer {
            neigh,
            route: None,
            status: UdStatus::Coming,
            stage: Stage::New,
            lanes: KVec::new(),
            used_at: ctx.now,
            made_at: ctx.now,
            failure: None,
        });
        let is_doubted = mem::take(&mut self.is_doubted);
        self.list
            .retain(|peer| peer.advance(is_doubted, paths, sa, ctx));
        self.evict_peers(ctx);
        self.evict_connections(ctx);
    }

    /// Removes the least recently used peers that have no connection, while there are more than
    /// [`MAX_PEERS`].
    fn evict_peers(&mut self, ctx: &mut WorkCtx<'_>) {
        let Some(excess @ 1..) = self.list.len().checked_sub(MAX_PEERS) else {
            return;
        };
        let candidates = self.list.iter().filter(|peer| !peer.is_connected());
        let mut eviction = Eviction::new(candidates.map(|peer| peer.used_at), excess);
        self.list.retain(|peer| {
            let is_evicted = !peer.is_connected() && eviction.takes(peer.used_at);
            if is_evicted {
                peer.close_all("evicted", ctx);
                peer.note("forgotten", "evicted", ctx);
                ctx.datapath.purge(&peer.neigh, Counter::DropTableFull);
                ctx.datapath.retire(&peer.neigh);
            }
            !is_evicted
        });
    }

    /// Closes the least recently used connections when few slots are left.
    fn evict_connections(&mut self, ctx: &mut WorkCtx<'_>) {
        const PLENTY: usize = MAX_CONNECTIONS - SPARE_CONNECTIONS;
        if ctx.drains.in_use() <= PLENTY {
            return;
        }
        let (now, lanes) = (ctx.now, self.list.iter().flat_map(|peer| peer.lanes.iter()));
        let taken = lanes
            .clone()
            .filter(|lane| lane.is_connecting() || lane.policy.rc_used_at(now).is_some());
        let idle_since = |lane: &ActiveConn| {
            lane.policy
                .rc_used_at(now)
                .filter(|&at| now.saturating_sub(at) >= BUSY_AGE)
        };
        let excess = taken.count().saturating_sub(PLENTY);
        let mut eviction = Eviction::new(lanes.filter_map(idle_since), excess);
        for lane in self.list.iter_mut().flat_map(|peer| peer.lanes.iter_mut()) {
            if idle_since(lane).is_some_and(|at| eviction.takes(at)) {
                ctx.count(Counter::Evicted);
                lane.evict(ctx);
            }
        }
    }

    /// Closes every active connection, and drops the packets that wait for any peer.
    pub(crate) fn stop(&mut self, ctx: &mut WorkCtx<'_>) {
        for mut peer in self.list.drain_all() {
            peer.close_all("link-down", ctx);
            ctx.datapath.purge(&peer.neigh, Counter::DropLinkDown);
        }
        while let Some(neigh) = ctx.datapath.peers.take_arrival() {
            ctx.datapath.purge(&neigh, Counter::DropLinkDown);
        }
    }
}
