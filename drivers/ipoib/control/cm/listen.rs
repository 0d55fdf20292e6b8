// SPDX-License-Identifier: GPL-2.0

//! Deciding on peers' connection requests. Nothing that a request says is trusted.

use super::passive::{PassiveConn, RxQp};
use crate::{
    control::{
        ctx::{WorkCtx, NO_CAUSE},
        hw::IbResources,
        paths::Paths,
    },
    datapath::{Datapath, RecvCq, MAX_CONNECTIONS},
    params,
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    wire::{Gid, Hello, LinkAddress, Pkey, Qpn, ServiceForm},
    Millis,
};
use kernel::prelude::*;
use rdma::cm::{Listener, Reject, Request};

/// The most requests that wait for the worker, on each service ID.
const BACKLOG: usize = 256;

/// The rate at which requests are answered. It leaves the worker time for all else in a flood.
const ANSWERS_PER_WINDOW: u32 = 16;
const WINDOW: Millis = 10;

/// The most connections that have had our REP and have not answered.
const MAX_HALF_OPEN: usize = 256;

/// A half-open connection gives way to a new one only from this age, so that in a rush of requests
/// each has the time to be confirmed.
const HALF_OPEN_GRACE: Millis = 500;

/// The most from one address: one for each of its lanes, and as many that it has forgotten.
const MAX_PER_PEER: usize = 16;

pub(crate) struct Listeners {
    listeners: KVec<Listener>,
    pub(crate) connections: KVVec<PassiveConn>,
    next_lane: u16,
    window_end: Millis,
    /// The answers that are left of this window.
    allowance: u32,
    should_close_all: bool,
}

/// The address of the peer, if the request is meant for this interface and is well-formed.
fn examine(request: &Request, ctx: &WorkCtx<'_>) -> Option<LinkAddress> {
    let datapath = ctx.datapath;
    let (hello, gid) = (
        Hello::parse(&request.private).ok()?,
        Gid(request.remote_gid),
    );
    let is_sound = request.is_reliable
        && request.port == ctx.ib.port().number()
        && request.local_gid == datapath.address.gid.0
        && Pkey::new(request.packet_pkey) == datapath.pkey
        && Pkey::new(request.path_pkey) == datapath.pkey
        && !gid.is_multicast();
    is_sound.then(|| LinkAddress::new(hello.qpn(), gid, false))
}

impl Listeners {
    /// Listens on Linux's service ID and on the RFC's, in either mode, if the address says so.
    pub(crate) fn new(ib: &IbResources, datapath: &Datapath) -> Result<Self> {
        let mut listeners = KVec::new();
        for form in [ServiceForm::Linux, ServiceForm::Rfc] {
            if datapath.address.accepts_rc() {
                let (adapter, id) = (ib.port().device(), form.service_id(datapath.address.qpn));
                let listener = Listener::new(
                    adapter,
                    id,
                    BACKLOG,
                    ib.hello(datapath).as_bytes(),
                    ib.notify(),
                )?;
                listeners.push(listener, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            listeners,
            connections: KVVec::new(),
            next_lane: 0,
            window_end: 0,
            allowance: 0,
            should_close_all: false,
        })
    }

    /// Makes the peers connect again, which a DREQ does sooner than their own timeouts.
    pub(crate) fn close_all(&mut self) {
        self.should_close_all = true;
    }

    pub(crate) fn own_rqs(&self) -> impl Iterator<Item = &RecvCq> {
        self.connections
            .iter()
            .filter_map(|connection| connection.rx_qp.own_rq())
    }

    pub(crate) fn advance(&mut self, paths: &mut Paths, ctx: &mut WorkCtx<'_>) {
        let should_close = mem::take(&mut self.should_close_all);
        self.connections.retain(|connection| {
            let result = match should_close {
                true => Err("new-lid"),
                false => connection.advance(ctx),
            };
            result
                .inspect_err(|cause| connection.close(cause, ctx))
                .is_ok()
        });
        let overflows = self.listeners.iter().map(Listener::take_overflows);
        overflows.for_each(|count| ctx.datapath.shared.stats.add(Counter::Refused, count));

        if ctx.now >= self.window_end {
            (self.window_end, self.allowance) = (ctx.after(WINDOW), ANSWERS_PER_WINDOW);
        }
        while let Some(allowance) = self.allowance.checked_sub(1) {
            let Some(request) = self.listeners.iter().find_map(Listener::take_request) else {
                return;
            };
            self.allowance = allowance;
            self.answer(request, paths, ctx);
        }
        ctx.wake_at(Some(self.window_end));
    }

    fn answer(&mut self, request: Request, paths: &mut Paths, ctx: &mut WorkCtx<'_>) {
        let outcome = examine(&request, ctx)
            .ok_or(Reject::CONSUMER)
            .and_then(|peer| {
                let rx_qp = self.accept(&request, &peer, ctx);
                rx_qp
                    .map(|rx_qp| (rx_qp, peer))
                    .map_err(|_| Reject::NO_RESOURCES)
            });
        match outcome {
            Ok((rx_qp, peer)) => {
                ctx.count(Counter::Accepted);
                if paths.question_lid(request.remote_lid, peer.gid, ctx.now) {
                    ctx.wake_after(0);
                }
                let connection =
                    PassiveConn::new(request.id, rx_qp, peer, request.remote_lid, ctx.now);
                connection.note("accepted", NO_CAUSE, ctx);
                // `accept` has made room.
                let _ = self.connections.push_within_capacity(connection);
            }
            Err(reason) => {
                ctx.count(Counter::Refused);
                let peer = LinkAddress::new(Qpn::new(0), Gid(request.remote_gid), false);
                let cause = if reason == Reject::CONSUMER {
                    "bad-request"
                } else {
                    "no-resources"
                };
                ctx.note_connection(&peer, None, "refused", cause);
                // Dropping the ID sends a REJ too.
                let _ = request.id.send_rej(reason, ctx.hello().as_bytes());
            }
        }
    }

    fn accept(
        &mut self,
        request: &Request,
        peer: &LinkAddress,
        ctx: &mut WorkCtx<'_>,
    ) -> Result<RxQp> {
        let half_open = self
            .connections
            .iter()
            .filter(|connection| connection.is_half_open());
        let now = ctx.now;
        let is_late = |connection: &PassiveConn| {
            connection.is_half_open() && now.saturating_sub(connection.made_at) >= HALF_OPEN_GRACE
        };
        if half_open.count() >= MAX_HALF_OPEN && !self.evict(is_late, ctx) {
            return Err(ENOSPC);
        }
        // A peer that restarts leaves its connections behind, and they must not lock it out.
        let is_own = |connection: &PassiveConn| connection.peer == *peer;
        if self
            .connections
            .iter()
            .filter(|connection| is_own(connection))
            .count()
            >= MAX_PER_PEER
        {
            self.evict(is_own, ctx);
        }
        let limit = match ctx.datapath.srq_cq(0) {
            Some(_) => MAX_CONNECTIONS,
            None => params::max_connections_without_srq(),
        };
        // The second half is kept for peers that have no connection. One that is refused shares the
        // one that it has, unless it has restarted, in which case that one is silent.
        let is_served =
            |connection: &PassiveConn| connection.peer == *peer && connection.is_lively(ctx.now);
        let count = self.connections.len();
        if count >= limit.div_ceil(2) && self.connections.iter().any(is_served) {
            return Err(ENOSPC);
        }
        if count >= limit && !self.evict(|connection| !connection.is_lively(now), ctx) {
            return Err(ENOSPC);
        }
        self.connections.reserve(1, GFP_KERNEL)?;
        let rx_qp = self.new_rx_qp(ctx.agrees_on_checksums(&request.private), ctx)?;
        rx_qp
            .accept(&request.id, ctx)
            .inspect_err(|_| rx_qp.close(ctx))?;
        Ok(rx_qp)
    }

    /// Closes the quietest connection that `may_go`, a half-open one first. Returns whether there
    /// was one.
    fn evict(&mut self, may_go: impl Fn(&PassiveConn) -> bool, ctx: &mut WorkCtx<'_>) -> bool {
        let candidates = self
            .connections
            .iter()
            .enumerate()
            .filter(|(_, connection)| may_go(connection));
        let quietest = candidates
            .min_by_key(|(_, connection)| (!connection.is_half_open(), connection.heard_at))
            .map(|(index, _)| index);
        let Some(Ok(connection)) = quietest.map(|index| self.connections.remove(index)) else {
            return false;
        };
        ctx.count(Counter::Evicted);
        connection.close("evicted", ctx);
        true
    }

    /// Connections take turns at the lanes.
    fn new_rx_qp(&mut self, leaves_checksums: bool, ctx: &mut WorkCtx<'_>) -> Result<RxQp> {
        let lanes = ctx.datapath.lanes();
        for _ in lanes.clone() {
            let lane = self.next_lane;
            self.next_lane = lane.wrapping_add(1).checked_rem(lanes.end).unwrap_or(0);
            match RxQp::new(lane, leaves_checksums, ctx) {
                Err(ENOSPC) => {}
                result => return result,
            }
        }
        Err(ENOSPC)
    }

    /// Stops listening, and closes every connection.
    pub(crate) fn stop(&mut self, ctx: &mut WorkCtx<'_>) {
        self.listeners.clear();
        for connection in self.connections.drain_all() {
            connection.close("link-down", ctx);
        }
    }
}
