// SPDX-License-Identifier: GPL-2.0

//! The unicast neighbours that an interface sends to: which to visit, whose REQ is next, and which
//! to give up at a cap.

mod peer;
mod row;

pub(crate) use row::PeerRow;

use super::{
    cm::ActiveConn,
    ctx::WorkCtx,
    hw::ReqSlot,
    status::{Cap, Resource},
    table::{Table, Turns},
    time::RETRY_INTERVAL,
};
use crate::{
    datapath::{Datapath, MAX_ACTIVE, MAX_PEERS},
    stats::Counter,
};
use core::ops::Range;
use ipoib_proto::{
    cm::pacing::{Rank, TURN_POLL},
    lru::Eviction,
    wire::LinkAddress,
    Millis,
};
use peer::Peer;

/// Idle connections are closed early to keep this many slots free, since closing one takes time.
const SPARE_CONNECTIONS: usize = 64;

/// A connection that has carried a packet this recently is never closed to make room.
const BUSY_AGE: Millis = 2000;

/// The least time between two searches for something to evict, each of which reads every peer.
const EVICTION_INTERVAL: Millis = 250;

/// The unicast neighbours that the interface sends to. The session owns them, under the control
/// mutex.
pub(super) struct Peers {
    table: Table<Peer>,
    /// The peers that have a REQ to send.
    turns: Turns<Rank>,
    evict_at: Millis,
    /// A REQ has been sent or attempted since connections were last evicted.
    has_connected: bool,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self {
            table: Table::new(),
            turns: Turns::new(),
            evict_at: 0,
            has_connected: false,
        }
    }

    /// The numbers that peers may have.
    pub(super) fn numbers(&self) -> Range<usize> {
        self.table.numbers()
    }

    pub(super) fn row(&self, number: usize, datapath: &Datapath) -> Option<PeerRow> {
        Some(self.table.get(number)?.row(datapath))
    }

    pub(super) fn cap(&self) -> Cap {
        Cap(Resource::Peers, self.table.len(), MAX_PEERS)
    }

    /// Marks the peers that `is_meant` accepts to be forgotten. Returns whether there is one.
    pub(super) fn forget(&mut self, is_meant: impl Fn(&LinkAddress) -> bool) -> bool {
        let mut is_found = false;
        for number in self.table.numbers() {
            let peer = self.table.get_mut(number);
            if let Some(peer) = peer.filter(|peer| is_meant(&peer.neigh.address)) {
                (peer.pending.forget, is_found) = (true, true);
                self.table.visit_by(number, 0);
            }
        }
        is_found
    }

    /// Has every peer visited, after a change that concerns them all.
    pub(super) fn visit_all(&mut self) {
        self.table.visit_all_by(0);
    }

    /// Applies `change` to every peer, and has them all visited.
    pub(super) fn change_all(&mut self, change: fn(&mut peer::Pending)) {
        for number in self.table.numbers() {
            if let Some(peer) = self.table.get_mut(number) {
                change(&mut peer.pending);
            }
        }
        self.visit_all();
    }

    /// Takes over the neighbours that the packet path has added, visits the peers that have an
    /// event or a deadline, sends their REQs, and enforces the limits on peers and connections.
    pub(super) fn advance(&mut self, ctx: &mut WorkCtx<'_>) {
        let (arrivals, shared) = (&ctx.datapath.peers, &ctx.datapath.shared);
        while arrivals.has_arrivals() {
            match self
                .table
                .insert(|number| Peer::adopt(number, arrivals, ctx))
            {
                Ok(number) => self.table.visit_by(number, ctx.now),
                Err(_) => {
                    ctx.wake_after(RETRY_INTERVAL);
                    break;
                }
            }
        }
        (shared.ready_peers).drain(|number| self.table.visit_by(number, ctx.now));
        while ctx.take_visit() {
            match self.table.take_due(ctx.now) {
                Some(number) => self.visit(number, ctx),
                None => break,
            }
        }
        self.send_reqs(ctx);
        self.evict(ctx);
        ctx.wake_at(self.table.deadline());
    }

    fn visit(&mut self, number: usize, ctx: &mut WorkCtx<'_>) {
        let Some(peer) = self.table.get_mut(number) else {
            return;
        };
        let Some(next) = peer.advance(ctx) else {
            return self.remove(number, "idle", ctx);
        };
        let rank = peer.lanes.iter().filter_map(ActiveConn::waiting_rank).min();
        self.turns.set(&mut peer.turn, rank);
        match next > ctx.now {
            true => self.table.set_timer(number, Some(next)),
            // A timer that is due already would be taken again in this run, ahead of other work.
            false => ctx.datapath.shared.notify_peer(number),
        }
    }

    fn remove(&mut self, number: usize, cause: &'static str, ctx: &mut WorkCtx<'_>) {
        if let Some(mut peer) = self.table.remove(number) {
            self.turns.set(&mut peer.turn, None);
            peer.close_all(cause, ctx);
            peer.note("forgotten", cause, ctx);
            ctx.datapath.retire(&peer.neigh);
        }
    }

    /// Sends REQs while the port has slots for them.
    fn send_reqs(&mut self, ctx: &mut WorkCtx<'_>) {
        while let Some(rank) = self.turns.rank() {
            let Some(slot) = ReqSlot::take(&ctx.ib.req_slots, rank, ctx.now) else {
                return ctx.wake_after(TURN_POLL);
            };
            let turn = ctx.take_qp_budget().then(|| self.turns.next()).flatten();
            let Some((number, peer)) = turn.and_then(|n| Some((n, self.table.get_mut(n)?))) else {
                return;
            };
            self.turns.set(&mut peer.turn, None);
            peer.send_req(rank, slot, ctx);
            self.has_connected = true;
            self.visit(number, ctx);
        }
    }

    fn evict(&mut self, ctx: &mut WorkCtx<'_>) {
        const PLENTY: usize = MAX_ACTIVE - SPARE_CONNECTIONS;
        let excess_peers = self.table.len().saturating_sub(MAX_PEERS);
        let excess_connections = match self.has_connected {
            true => ctx.drains.active().saturating_sub(PLENTY),
            false => 0,
        };
        if (excess_peers, excess_connections) == (0, 0) {
            return;
        }
        if ctx.now < self.evict_at {
            return ctx.wake_at(Some(self.evict_at));
        }
        (self.evict_at, self.has_connected) = (ctx.after(EVICTION_INTERVAL), false);
        self.evict_peers(excess_peers, ctx);
        self.evict_connections(excess_connections, ctx);
    }

    /// Removes the `count` least recently used peers that have no connection.
    fn evict_peers(&mut self, count: usize, ctx: &mut WorkCtx<'_>) {
        let rank = |peer: &Peer| (!peer.is_connected()).then_some(peer.used_at);
        let mut eviction = Eviction::new(self.table.iter().filter_map(rank), count);
        for number in self.table.numbers() {
            let peer = self.table.get(number);
            let Some(peer) = peer.filter(|peer| rank(peer).is_some_and(|at| eviction.takes(at)))
            else {
                continue;
            };
            ctx.datapath.purge(&peer.neigh, Counter::DropTableFull);
            self.remove(number, "evicted", ctx);
        }
    }

    /// Closes the `count` least recently used connections, unless they are busy.
    fn evict_connections(&mut self, count: usize, ctx: &mut WorkCtx<'_>) {
        let now = ctx.now;
        let idle_since = |lane: &ActiveConn| {
            let used_at = lane.policy.rc_used_at(now);
            used_at.filter(|&at| now.saturating_sub(at) >= BUSY_AGE)
        };
        let lanes = self.table.iter().flat_map(|peer| peer.lanes.iter());
        let mut eviction = Eviction::new(lanes.filter_map(idle_since), count);
        for number in self.table.numbers() {
            let Some(peer) = self.table.get_mut(number) else {
                continue;
            };
            for lane in peer.lanes.iter_mut() {
                // An idle connection is seldom looked at, so it may be in use again.
                if idle_since(lane).is_some_and(|at| eviction.takes(at)) && !lane.is_in_use(ctx) {
                    ctx.count(Counter::Evicted);
                    lane.evict(ctx);
                    ctx.datapath.shared.notify_peer(number);
                }
            }
        }
    }

    /// Closes every active connection, and drops the packets that wait for any peer.
    pub(super) fn stop(&mut self, ctx: &mut WorkCtx<'_>) {
        self.turns = Turns::new();
        for number in self.table.numbers() {
            if let Some(mut peer) = self.table.remove(number) {
                peer.close_all("link-down", ctx);
                ctx.datapath.purge(&peer.neigh, Counter::DropLinkDown);
            }
        }
        while let Some(neigh) = ctx.datapath.peers.take_arrival() {
            ctx.datapath.purge(&neigh, Counter::DropLinkDown);
        }
    }
}
