// SPDX-License-Identifier: GPL-2.0

//! Unicast destinations: their paths, and the connections that we open to them.

use super::{
    journal::NO_CAUSE,
    listing::PeerRow,
    outgoing::{Fitness, Outgoing, Peering},
    pass::{Pass, NEVER, RETRY_INTERVAL},
    trouble::Trouble,
};
use crate::{
    datapath::{Destination, News, UdRoute},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::path::{Action, Event, Machine},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    sa::{Path, PathQuery, PathRequest},
    UdTarget,
};
use sync_ext::random_u32;

/// The most path queries in flight.
const MAX_QUERIES: usize = 64;

/// The core repeats a query ten times within this.
const QUERY_TIMEOUT_MS: u32 = 1000;

/// Each timeout doubles the next, up to this. An SA that is slow must not be asked ever more.
const LONGEST_QUERY_TIMEOUT_MS: u32 = 8000;

/// The refusals after which packets no longer wait. An SA that has just started refuses too.
const REFUSALS: u8 = 3;

/// What is known of the way to a peer.
pub(super) struct Route {
    pub(super) path: Path,
    target: Arc<UdTarget>,
}

/// What a pass allows path queries.
struct Queries {
    in_flight: usize,
    /// Known once the broadcast group was joined.
    traffic_class: Option<u8>,
}

struct Peer {
    destination: Arc<Destination>,
    machine: Machine,
    query: Option<PathQuery>,
    timeout_ms: u32,
    /// The latest answer. It is used until there is another, with or without a subnet manager.
    route: Option<Route>,
    refusals: u8,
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
            is_unreachable: matches!(self.ud_route(), UdRoute::Down),
            lanes: &self.lanes,
            made_at: self.made_at,
            trouble: self.trouble,
        }
    }

    fn note(&self, event: &str, cause: &str, pass: &Pass<'_>) {
        let lid = self.route.as_ref().map_or(0, |route| route.path.lid());
        pass.note_path(&self.destination.address, lid, event, cause);
    }

    fn ud_route(&self) -> UdRoute {
        match &self.route {
            Some(route) => UdRoute::Up(route.target.clone()),
            None if self.refusals >= REFUSALS => UdRoute::Down,
            None => UdRoute::Coming,
        }
    }

    /// Returns whether it is still needed.
    fn advance(&mut self, is_doubted: bool, queries: &mut Queries, pass: &mut Pass<'_>) -> bool {
        let news = self.destination.take_news();
        self.add_lanes(news, pass);
        if is_doubted {
            // The core would repeat a query to a subnet manager that is gone, for all of its
            // timeout.
            self.end_query(queries);
            self.machine = Machine::new(random_u32());
            self.timeout_ms = QUERY_TIMEOUT_MS;
        }
        let may_have_moved = is_doubted || news.has(News::ANNOUNCED);
        if may_have_moved || news.has(News::UNHEARD) {
            self.machine.handle(Event::Outdated, pass.now);
        }
        let has_answer = self.take_answer(queries, pass);

        let mut is_busy = false;
        let is_due = has_answer || may_have_moved || pass.is_thorough || !news.is_empty();
        let ud = self.ud_route();
        for index in 0..self.lanes.len() {
            let peering = Peering {
                route: self.route.as_ref(),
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
                self.machine.handle(Event::Outdated, pass.now);
            }
            self.trouble = lane.take_trouble().or(self.trouble);
            self.used_at = self.used_at.max(lane.used_at);
            is_busy |= lane.is_busy();
        }
        if !is_busy && pass.is_thorough && pass.is_idle(self.used_at) {
            self.end_query(queries);
            self.note("forgotten", "idle", pass);
            pass.link.retire(&self.destination);
            return false;
        }
        self.ask(queries, pass);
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

    fn ask(&mut self, queries: &mut Queries, pass: &mut Pass<'_>) {
        let Some(traffic_class) = queries.traffic_class.filter(|_| pass.is_online) else {
            return;
        };
        let due = self.machine.deadline().unwrap_or(NEVER);
        if pass.now >= due && queries.in_flight >= MAX_QUERIES {
            return pass.wake_after(RETRY_INTERVAL);
        }
        if self.machine.handle(Event::Needed, pass.now) == Some(Action::Query) {
            let request = PathRequest::Unicast {
                source: pass.link.address.gid.0,
                destination: self.destination.address.gid.0,
                pkey: pass.link.pkey.get(),
                traffic_class,
            };
            self.note("querying", NO_CAUSE, pass);
            self.query = pass.ask(request, self.timeout_ms);
            match self.query {
                Some(_) => queries.in_flight = queries.in_flight.saturating_add(1),
                None => self.fail(Trouble::LocalError, pass),
            }
        }
        pass.wake_at(self.machine.deadline());
    }

    fn end_query(&mut self, queries: &mut Queries) {
        if self.query.take().is_some() {
            queries.in_flight = queries.in_flight.saturating_sub(1);
        }
    }

    fn fail(&mut self, trouble: Trouble, pass: &Pass<'_>) {
        self.trouble = Some(trouble);
        pass.count(Counter::PathFailure);
        self.note("failed", trouble.name(), pass);
        self.machine.handle(Event::Failed, pass.now);
    }

    fn take_answer(&mut self, queries: &mut Queries, pass: &mut Pass<'_>) -> bool {
        let Some(answer) = self.query.as_ref().and_then(PathQuery::take_answer) else {
            return false;
        };
        self.end_query(queries);
        self.timeout_ms = match answer {
            Err(ETIMEDOUT) => LONGEST_QUERY_TIMEOUT_MS.min(self.timeout_ms.saturating_mul(2)),
            _ => QUERY_TIMEOUT_MS,
        };
        self.refusals = self
            .refusals
            .saturating_add(matches!(answer, Err(EINVAL)).into());
        let answer = answer.map_err(|error| match error {
            EINVAL => Trouble::SaRefused,
            ETIMEDOUT => Trouble::SaSilent,
            _ => Trouble::LocalError,
        });
        match answer.and_then(|path| self.adopt(path, pass)) {
            Ok(()) => drop(self.machine.handle(Event::Resolved, pass.now)),
            Err(trouble) => self.fail(trouble, pass),
        }
        true
    }

    fn adopt(&mut self, path: Path, pass: &mut Pass<'_>) -> Result<(), Trouble> {
        let address = &self.destination.address;
        if path.destination() != address.gid.0 {
            return Err(Trouble::BadReply);
        }
        if self
            .route
            .as_ref()
            .is_some_and(|route| route.path.is_same_route(&path))
        {
            self.note("confirmed", NO_CAUSE, pass);
            return Ok(());
        }
        let target = UdTarget::unicast(&pass.hardware.pd, &path, address.qpn.get());
        let target = target.map_err(|_| Trouble::LocalError)?;
        self.route = Some(Route { path, target });
        self.note("resolved", NO_CAUSE, pass);
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.start_over("new-path", pass));
        Ok(())
    }
}

pub(super) struct Peers {
    list: KVVec<Peer>,
    queries: Queries,
    is_doubted: bool,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self {
            list: KVVec::new(),
            queries: Queries {
                in_flight: 0,
                traffic_class: None,
            },
            is_doubted: false,
        }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = PeerRow<'_>> {
        self.list.iter().map(Peer::row)
    }

    /// Has every path asked for again, and every connection prove itself.
    pub(super) fn doubt_all(&mut self) {
        self.is_doubted = true;
    }

    pub(super) fn advance(&mut self, traffic_class: Option<u8>, pass: &mut Pass<'_>) {
        let link = pass.link;
        pass.take_arrivals(&link.peers, &mut self.list, |destination, pass| Peer {
            destination,
            machine: Machine::new(random_u32()),
            query: None,
            timeout_ms: QUERY_TIMEOUT_MS,
            route: None,
            refusals: 0,
            lanes: KVec::new(),
            used_at: pass.now,
            made_at: pass.now,
            trouble: None,
        });
        self.queries.traffic_class = traffic_class;
        let is_doubted = mem::take(&mut self.is_doubted);
        self.list
            .retain(|peer| peer.advance(is_doubted, &mut self.queries, pass));
    }

    /// Closes every connection.
    pub(super) fn stop(&mut self, pass: &mut Pass<'_>) {
        for mut peer in self.list.drain_all() {
            peer.lanes
                .iter_mut()
                .for_each(|lane| lane.start_over("link-down", pass));
            pass.link.purge(&peer.destination);
        }
        while let Some(destination) = pass.link.peers.take_arrival() {
            pass.link.purge(&destination);
        }
    }
}
