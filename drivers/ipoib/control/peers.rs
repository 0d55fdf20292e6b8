// SPDX-License-Identifier: GPL-2.0

//! Unicast destinations: their routes, and the connections that we open to them.

use super::{
    journal::NO_CAUSE,
    listing::PeerRow,
    outgoing::{Fitness, Outgoing, Peering},
    pass::{Pass, RETRY_INTERVAL},
    paths::{Entry, Paths},
    sa_probe::SaProbe,
    trouble::Trouble,
};
use crate::{
    datapath::{Destination, News, UdRoute, MAX_CONNECTIONS, MAX_PEERS},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{lru::Eviction, machine::outgoing::GRACE, route::UdStatus, Millis};
use kernel::{prelude::*, sync::Arc};
use rdma::{sa::Path, UdDest};

/// A new peer uses a record of up to this age at once. For an older one it asks again, and waits
/// for the answer for up to [`GRACE`].
const FRESH_AGE: Millis = 1000;

/// Idle connections are closed early to keep this many slots free, since closing one takes time.
const SPARE_CONNECTIONS: usize = 64;

/// A connection that has carried a packet within this is never closed to make room.
const BUSY_AGE: Millis = 2000;

/// What is known of the way to a peer.
pub(super) struct Route {
    pub(super) path: Path,
    target: Arc<UdDest>,
}

/// How far a peer has come with finding a current record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Waiting,
    Settled,
}

struct Peer {
    destination: Arc<Destination>,
    /// It follows the record in [`Paths`].
    route: Option<Route>,
    /// Whether packets may use the route.
    status: UdStatus,
    stage: Stage,
    /// One for each lane that has had a packet for it.
    lanes: KVec<Outgoing>,
    used_at: Millis,
    made_at: Millis,
    trouble: Option<Trouble>,
}

impl Peer {
    fn row(&self) -> PeerRow<'_> {
        PeerRow {
            destination: &self.destination,
            lid: self.route.as_ref().map(|route| route.path.lid()),
            is_unreachable: self.status == UdStatus::Down,
            lanes: &self.lanes,
            made_at: self.made_at,
            trouble: self.trouble,
        }
    }

    fn note(&self, event: &str, cause: &str, pass: &Pass<'_>) {
        let lid = self.route.as_ref().map_or(0, |route| route.path.lid());
        pass.note_path(&self.destination.address, lid, event, cause);
    }

    /// Returns whether the lanes have anything to learn.
    fn follow_path(&mut self, path: &mut Entry, sa: &SaProbe, pass: &mut Pass<'_>) -> bool {
        let is_fresh = path
            .answered_at
            .is_some_and(|at| at.saturating_add(FRESH_AGE) >= self.made_at);
        if self.stage == Stage::New && path.answered_at.is_some() && !is_fresh {
            path.refresh(pass.now);
        }
        let patience_end = self.made_at.saturating_add(GRACE);
        self.stage = match is_fresh || sa.is_silent() || pass.now >= patience_end {
            false if self.stage != Stage::Settled && path.answered_at.is_some() => Stage::Waiting,
            _ => Stage::Settled,
        };
        let record = path
            .record
            .as_ref()
            .filter(|_| self.stage == Stage::Settled);
        let is_news = path.outcome.is_some() || record.is_some() != self.route.is_some();
        if let Some(Err(trouble)) = path.outcome {
            self.fail(trouble, pass);
        }
        if is_news
            && self
                .adopt(record, path.outcome == Some(Ok(())), pass)
                .is_err()
        {
            pass.count(Counter::PathFailure);
            self.fail(Trouble::LocalError, pass);
        }
        let status = match (self.stage, path.status()) {
            (Stage::Waiting, _) => {
                pass.wake_at(Some(patience_end));
                UdStatus::Coming
            }
            (_, UdStatus::Up) if self.route.is_none() => {
                pass.wake_after(RETRY_INTERVAL);
                UdStatus::Coming
            }
            (_, status) => status,
        };
        if status == UdStatus::Down {
            self.trouble.get_or_insert(Trouble::SaRefused);
        }
        (mem::replace(&mut self.status, status) != status) | is_news
    }

    fn fail(&mut self, trouble: Trouble, pass: &Pass<'_>) {
        self.trouble = Some(trouble);
        self.note("failed", trouble.name(), pass);
    }

    /// Makes the route follow `record`. Connections do not outlive the route that they were made on.
    fn adopt(&mut self, record: Option<&Path>, is_answer: bool, pass: &mut Pass<'_>) -> Result {
        if self
            .route
            .as_ref()
            .zip(record)
            .is_some_and(|(route, path)| route.path.is_same_route(path))
        {
            if is_answer {
                self.note("confirmed", NO_CAUSE, pass);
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
                pass,
            );
        }
        if let Some(&path) = record {
            let qpn = self.destination.address.qpn.get();
            let target = UdDest::unicast(&pass.hardware.pd, &path, qpn)?;
            self.route = Some(Route { path, target });
            self.note("resolved", NO_CAUSE, pass);
        }
        Ok(())
    }

    fn close_all(&mut self, cause: &str, pass: &mut Pass<'_>) {
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.start_over(cause, pass));
    }

    fn is_connected(&self) -> bool {
        self.lanes.iter().any(|lane| lane.mtu().is_some())
    }

    /// Returns whether it is still needed.
    fn advance(
        &mut self,
        is_doubted: bool,
        paths: &mut Paths,
        sa: &SaProbe,
        pass: &mut Pass<'_>,
    ) -> bool {
        let Ok((path, queries)) = paths.lookup(self.destination.address.gid, pass.now) else {
            pass.wake_after(RETRY_INTERVAL);
            return true;
        };
        let news = self.destination.take_news();
        self.add_lanes(news, pass);
        if news.has(News::ANNOUNCED) || news.has(News::UNHEARD) {
            path.refresh(pass.now);
        }
        let may_have_moved = is_doubted || news.has(News::ANNOUNCED);
        let has_changed = self.follow_path(path, sa, pass);

        let mut is_busy = false;
        let is_due = has_changed || may_have_moved || pass.is_thorough || !news.is_empty();
        let route = self.route.as_ref().filter(|_| self.status == UdStatus::Up);
        let ud = match route {
            Some(route) => UdRoute::Up(route.target.clone()),
            None if self.status == UdStatus::Down => UdRoute::Down,
            None => UdRoute::Coming,
        };
        for index in 0..self.lanes.len() {
            let peering = Peering {
                route,
                ud: &ud,
                sibling: self.sibling_of(index),
            };
            let Some(lane) = self.lanes.get_mut(index) else {
                break;
            };
            if may_have_moved {
                lane.doubt(pass);
            }
            lane.advance(is_due, &peering, pass);
            if mem::take(&mut lane.doubts_path) {
                path.refresh(pass.now);
            }
            self.trouble = lane.take_trouble().or(self.trouble);
            self.used_at = self.used_at.max(lane.used_at);
            is_busy |= lane.is_busy();
        }
        if !is_busy && pass.is_thorough && pass.is_idle(self.used_at) {
            self.note("forgotten", "idle", pass);
            pass.link.retire(&self.destination);
            return false;
        }
        if path.ask(queries, pass) {
            self.note("querying", NO_CAUSE, pass);
            if let Some(Err(trouble @ Trouble::LocalError)) = path.outcome {
                self.fail(trouble, pass);
            }
        }
        true
    }

    fn sibling_of(&self, index: usize) -> Option<(Fitness, u16)> {
        let others = self.lanes.iter().enumerate().filter(|&(at, _)| at != index);
        let fit = others.filter_map(|(_, other)| Some((other.fitness()?, other.lane)));
        fit.max()
    }

    fn add_lanes(&mut self, news: News, pass: &mut Pass<'_>) {
        for lane in news.lanes() {
            let is_known = self.lanes.iter().any(|known| known.lane == lane);
            if !is_known
                && self
                    .lanes
                    .push(
                        Outgoing::new(self.destination.clone(), lane, pass.now),
                        GFP_KERNEL,
                    )
                    .is_err()
            {
                self.destination.put_back(News::lane(lane));
                pass.wake_after(RETRY_INTERVAL);
            }
        }
    }
}

/// A session's peers, under the control mutex.
pub(super) struct Peers {
    list: KVVec<Peer>,
    is_doubted: bool,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self {
            list: KVVec::new(),
            is_doubted: false,
        }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = PeerRow<'_>> {
        self.list.iter().map(Peer::row)
    }

    /// Has every connection prove itself.
    pub(super) fn doubt_all(&mut self) {
        self.is_doubted = true;
    }

    pub(super) fn advance(&mut self, paths: &mut Paths, sa: &SaProbe, pass: &mut Pass<'_>) {
        let link = pass.link;
        pass.take_arrivals(&link.peers, &mut self.list, |destination, pass| Peer {
            destination,
            route: None,
            status: UdStatus::Coming,
            stage: Stage::New,
            lanes: KVec::new(),
            used_at: pass.now,
            made_at: pass.now,
            trouble: None,
        });
        let is_doubted = mem::take(&mut self.is_doubted);
        self.list
            .retain(|peer| peer.advance(is_doubted, paths, sa, pass));
        self.evict_peers(pass);
        self.evict_connections(pass);
    }

    /// Forgets the least recently used peers that are beyond the cap and have no connection.
    fn evict_peers(&mut self, pass: &mut Pass<'_>) {
        let Some(excess @ 1..) = self.list.len().checked_sub(MAX_PEERS) else {
            return;
        };
        let candidates = self.list.iter().filter(|peer| !peer.is_connected());
        let mut eviction = Eviction::new(candidates.map(|peer| peer.used_at), excess);
        self.list.retain(|peer| {
            let is_evicted = !peer.is_connected() && eviction.takes(peer.used_at);
            if is_evicted {
                peer.close_all("evicted", pass);
                peer.note("forgotten", "evicted", pass);
                pass.link.purge(&peer.destination, Counter::DropTableFull);
                pass.link.retire(&peer.destination);
            }
            !is_evicted
        });
    }

    /// Closes the least recently used connections when few slots are left.
    fn evict_connections(&mut self, pass: &mut Pass<'_>) {
        const PLENTY: usize = MAX_CONNECTIONS - SPARE_CONNECTIONS;
        if pass.drains.in_use() <= PLENTY {
            return;
        }
        let (now, lanes) = (
            pass.now,
            self.list.iter().flat_map(|peer| peer.lanes.iter()),
        );
        let taken = lanes
            .clone()
            .filter(|lane| lane.is_dialing() || lane.last_use(now).is_some());
        let idle_since = |lane: &Outgoing| {
            lane.last_use(now)
                .filter(|&at| now.saturating_sub(at) >= BUSY_AGE)
        };
        let excess = taken.count().saturating_sub(PLENTY);
        let mut eviction = Eviction::new(lanes.filter_map(idle_since), excess);
        for lane in self.list.iter_mut().flat_map(|peer| peer.lanes.iter_mut()) {
            if idle_since(lane).is_some_and(|at| eviction.takes(at)) {
                pass.count(Counter::Evicted);
                lane.give_way(pass);
            }
        }
    }

    /// Closes every connection.
    pub(super) fn stop(&mut self, pass: &mut Pass<'_>) {
        for mut peer in self.list.drain_all() {
            peer.close_all("link-down", pass);
            pass.link.purge(&peer.destination, Counter::DropLinkDown);
        }
        while let Some(destination) = pass.link.peers.take_arrival() {
            pass.link.purge(&destination, Counter::DropLinkDown);
        }
    }
}
