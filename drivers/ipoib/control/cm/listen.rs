// SPDX-License-Identifier: GPL-2.0

//! Listening for peers' REQs, and accepting or rejecting them. Nothing in a REQ is trusted.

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
    cm::request::{admit, Pacer, Req, Verdict},
    wire::{Gid, LinkAddress, Pkey, Qpn, ServiceForm},
};
use kernel::prelude::*;
use rdma::cm::{Listener, Reject, Request};

/// The most REQs that may wait for the worker, on each service ID.
const BACKLOG: usize = 256;

/// An interface's CM listeners, and the passive connections that they have accepted. The session
/// owns them, under the control mutex.
pub(crate) struct Listeners {
    listeners: KVec<Listener>,
    pub(crate) connections: KVVec<PassiveConn>,
    next_lane: u16,
    /// Limits the rate at which REQs are answered.
    pacer: Pacer,
    should_close_all: bool,
}

/// Returns the peer's address if the REQ is meant for this interface and is well-formed.
fn examine(request: &Request, ctx: &WorkCtx<'_>) -> Option<LinkAddress> {
    let req = Req {
        is_reliable: request.is_reliable,
        port: request.port,
        bth_pkey: Pkey::new(request.bth_pkey),
        path_pkey: Pkey::new(request.path_pkey),
        local_gid: Gid(request.local_gid),
        remote_gid: Gid(request.remote_gid),
        private: &request.private,
    };
    req.check(
        ctx.ib.port().number(),
        ctx.datapath.address.gid,
        ctx.datapath.pkey,
    )
}

impl Listeners {
    /// Listens on both Linux's and RFC 4755's form of the service ID, if the interface's address
    /// has the RC flag. It does so in datagram mode too.
    pub(crate) fn new(ib: &IbResources, datapath: &Datapath) -> Result<Self> {
        let mut listeners = KVec::new();
        for form in [ServiceForm::Linux, ServiceForm::Rfc] {
            if datapath.address.accepts_rc() {
                let id = form.service_id(datapath.address.qpn);
                let listener = Listener::new(
                    &ib.pd,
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
            pacer: Pacer::default(),
            should_close_all: false,
        })
    }

    /// Has the next run of the worker close every passive connection, after our LID has changed.
    /// The DREQs make the peers reconnect sooner than their own timeouts would.
    pub(crate) fn close_all(&mut self) {
        self.should_close_all = true;
    }

    /// The receive CQs of the connections that have their own receive queue instead of the SRQ.
    pub(crate) fn own_rqs(&self) -> impl Iterator<Item = &RecvCq> {
        self.connections
            .iter()
            .filter_map(|connection| connection.rx_qp.own_rq())
    }

    /// Runs each passive connection, and then answers as many waiting REQs as the pacer allows.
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

        while self.pacer.wait_until(ctx.now).is_none() {
            let Some(request) = self.listeners.iter().find_map(Listener::take_request) else {
                return;
            };
            self.pacer.count(ctx.now);
            self.answer(request, paths, ctx);
        }
        ctx.wake_at(self.pacer.wait_until(ctx.now));
    }

    /// Accepts or rejects one REQ.
    fn answer(&mut self, request: Request, paths: &mut Paths, ctx: &mut WorkCtx<'_>) {
        let outcome = examine(&request, ctx)
            .ok_or(Reject::CONSUMER_DEFINED)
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
                // This cannot fail, since `accept` has reserved the capacity.
                let _ = self.connections.push_within_capacity(connection);
            }
            Err(reason) => {
                ctx.count(Counter::Refused);
                let peer = LinkAddress::new(Qpn::new(0), Gid(request.remote_gid), false);
                let cause = if reason == Reject::CONSUMER_DEFINED {
                    "bad-request"
                } else {
                    "no-resources"
                };
                ctx.note_connection(&peer, None, "refused", cause);
                // If this fails, dropping the CM ID sends a REJ.
                let _ = request.id.send_rej(reason, ctx.hello().as_bytes());
            }
        }
    }

    /// Makes room for a connection from `peer`, creates its QP and sends the REP.
    fn accept(
        &mut self,
        request: &Request,
        peer: &LinkAddress,
        ctx: &mut WorkCtx<'_>,
    ) -> Result<RxQp> {
        self.make_room(peer, ctx)?;
        self.connections.reserve(1, GFP_KERNEL)?;
        let rx_qp = self.new_rx_qp(ctx.agrees_on_checksums(&request.private), ctx)?;
        rx_qp
            .accept(&request.id, ctx)
            .inspect_err(|_| rx_qp.close(ctx))?;
        Ok(rx_qp)
    }

    /// Evicts connections until `peer` can have another, or fails.
    fn make_room(&mut self, peer: &LinkAddress, ctx: &mut WorkCtx<'_>) -> Result {
        let limit = match ctx.datapath.srq_cq(0) {
            Some(_) => MAX_CONNECTIONS,
            None => params::max_connections_without_srq(),
        };
        loop {
            let accepted = self.connections.iter().map(PassiveConn::summary);
            match admit(accepted, peer, limit, ctx.now) {
                Verdict::Accept => return Ok(()),
                Verdict::Reject => return Err(ENOSPC),
                Verdict::Evict(index) => {
                    ctx.count(Counter::Evicted);
                    self.connections.remove(index)?.close("evicted", ctx);
                }
            }
        }
    }

    /// Creates a passive connection's QP on the next lane that has room, in round-robin order.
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
