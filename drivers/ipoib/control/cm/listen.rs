// SPDX-License-Identifier: GPL-2.0

//! Listening for peers' REQs, and accepting or rejecting them. Nothing in a REQ is trusted.

use super::passive::{PassiveConn, RxQp};
use crate::{
    control::{
        change::NO_CAUSE,
        ctx::WorkCtx,
        hw::IbResources,
        status::{Cap, Resource},
        table::{Index, Link, Table},
        time::POLL_INTERVAL,
    },
    datapath::{Datapath, RecvCq, MAX_PASSIVE},
    params,
    shared::Waker,
    stats::Counter,
};
use core::ops::Range;
use ipoib_proto::{
    cm::request::{admit, Pacer, Req, Verdict, HALF_OPEN_GRACE, MAX_HALF_OPEN},
    wire::{Features, Gid, LinkAddress, Pkey, Qpn, ServiceForm},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::cm::{Listener, Reject, Request};
use sync_ext::Notify;

/// The most REQs that may wait for the worker, on each service ID: all lanes of 2,000 hosts.
const BACKLOG: usize = 16384;

/// How many connections are considered for one eviction.
const EVICTION_SAMPLE: usize = 128;

/// The most marked connections that one run of the worker closes.
const CLOSES_PER_RUN: usize = 64;

/// A peer's link address, in a form that can be sorted.
type PeerKey = (Gid, u32);

fn peer_key(address: &LinkAddress) -> PeerKey {
    (address.gid, address.qpn.get())
}

/// A passive connection, and its places in the indexes of [`Listeners`].
struct Entry {
    connection: PassiveConn,
    peer: Link<PeerKey>,
    half_open_since: Link<Millis>,
    /// Why the connection is to be closed, if it is.
    closes_for: Option<&'static str>,
}

/// An interface's CM listeners, and the passive connections that they have accepted. The session
/// owns them, under the control mutex.
pub(crate) struct Listeners {
    listeners: KVec<Listener>,
    table: Table<Entry>,
    by_peer: Index<PeerKey>,
    half_open: Index<Millis>,
    /// Where in `table` the next search for a connection to evict begins.
    eviction_from: usize,
    /// The part of `table` that may still have connections which are to be closed.
    marked: Range<usize>,
    next_lane: u16,
    /// Limits the rate at which REQs are answered.
    pacer: Pacer,
}

fn most_connections(datapath: &Datapath) -> usize {
    match datapath.srq_cq(0) {
        Some(_) => MAX_PASSIVE,
        None => params::max_connections_without_srq(),
    }
}

/// Returns the peer's address if the REQ is meant for this interface and is well-formed.
fn examine(request: &Request, ctx: &WorkCtx<'_>) -> Option<LinkAddress> {
    let req = Req {
        is_reliable: request.is_reliable,
        port: request.port,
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
                    Waker::for_session(&ib.shared)?,
                )?;
                listeners.push(listener, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            listeners,
            table: Table::new(),
            by_peer: Index::new(),
            half_open: Index::new(),
            eviction_from: 0,
            marked: 0..0,
            next_lane: 0,
            pacer: Pacer::default(),
        })
    }

    /// The numbers that connections may have.
    pub(crate) fn numbers(&self) -> Range<usize> {
        self.table.numbers()
    }

    pub(crate) fn connection(&self, number: usize) -> Option<&PassiveConn> {
        Some(&self.table.get(number)?.connection)
    }

    pub(crate) fn caps(&self, datapath: &Datapath) -> [Cap; 3] {
        let waiting = self.listeners.iter().map(Listener::waiting).max();
        [
            Cap(
                Resource::IncomingConnections,
                self.table.len(),
                most_connections(datapath),
            ),
            Cap(
                Resource::HalfOpenConnections,
                self.half_open.len(),
                MAX_HALF_OPEN,
            ),
            Cap(Resource::WaitingReqs, waiting.unwrap_or(0), BACKLOG),
        ]
    }

    /// The connections that `peer` has opened.
    pub(crate) fn connections_from(
        &self,
        peer: &LinkAddress,
    ) -> impl Iterator<Item = &PassiveConn> + Clone {
        let entries = self.by_peer.all(peer_key(peer));
        entries.filter_map(|number| Some(&self.table.get(number)?.connection))
    }

    /// The receive CQs of the connections that have their own receive queue instead of the SRQ.
    pub(crate) fn own_rqs(&self) -> impl Iterator<Item = &RecvCq> {
        self.table
            .iter()
            .filter_map(|entry| entry.connection.rx_qp.own_rq())
    }

    /// Has every connection visited, after a change that concerns them all.
    pub(crate) fn visit_all(&mut self) {
        self.table.visit_all_by(0);
    }

    fn close(&mut self, number: usize, cause: &str, ctx: &mut WorkCtx<'_>) {
        if let Some(mut entry) = self.table.remove(number) {
            self.by_peer.set(&mut entry.peer, None);
            self.half_open.set(&mut entry.half_open_since, None);
            entry.connection.close(cause, ctx);
        }
    }

    /// Marks the connections that pass `test`, for [`Listeners::close_marked`]. Returns whether any
    /// does.
    fn mark(&mut self, cause: &'static str, test: impl Fn(&PassiveConn) -> bool) -> bool {
        let mut is_found = false;
        for number in self.table.numbers() {
            if let Some(entry) = self
                .table
                .get_mut(number)
                .filter(|entry| test(&entry.connection))
            {
                (entry.closes_for, is_found) = (Some(cause), true);
            }
        }
        self.marked = self.table.numbers();
        is_found
    }

    /// Closes some of the marked connections. Thousands at once would hold the worker up, and leave
    /// no room for the connections that replace them.
    fn close_marked(&mut self, ctx: &mut WorkCtx<'_>) {
        for _ in 0..CLOSES_PER_RUN {
            let cause = |number| Some((number, self.table.get(number)?.closes_for?));
            let next = (!ctx.drains.is_crowded()).then(|| self.marked.find_map(cause));
            match next.flatten() {
                Some((number, cause)) => self.close(number, cause, ctx),
                None => break,
            }
        }
        if !self.marked.is_empty() {
            ctx.wake_after(POLL_INTERVAL);
        }
    }

    /// Has every connection closed soon.
    pub(crate) fn close_all(&mut self, cause: &'static str) {
        self.mark(cause, |_| true);
    }

    /// Has the connections of the peers that `is_meant` accepts closed soon. Returns whether there
    /// is one.
    pub(crate) fn forget(&mut self, is_meant: impl Fn(&LinkAddress) -> bool) -> bool {
        self.mark("operator", |connection| is_meant(&connection.peer))
    }

    /// Has peers open their connections again if these are on a lane from `first_lane` on. Only
    /// peers that would do so at once are asked to.
    pub(crate) fn reopen(&mut self, first_lane: u16) {
        self.mark("reconfigured", |connection| {
            connection.follows_dreq && connection.lane() >= first_lane
        });
    }

    /// Visits the connections that have an event or a deadline, and then answers waiting REQs.
    pub(crate) fn advance(&mut self, ctx: &mut WorkCtx<'_>) {
        let shared = &ctx.datapath.shared;
        (shared.ready_passive).drain(|number| self.table.visit_by(number, ctx.now));
        while ctx.take_visit() {
            match self.table.take_due(ctx.now) {
                Some(number) => self.visit(number, ctx),
                None => break,
            }
        }
        self.close_marked(ctx);
        let overflows = self.listeners.iter().map(Listener::take_overflows);
        overflows.for_each(|count| shared.stats.add(Counter::Refused, count));
        let resume_at = self.answer_all(ctx);
        ctx.wake_at(resume_at);
        ctx.wake_at(self.table.deadline());
    }

    fn visit(&mut self, number: usize, ctx: &mut WorkCtx<'_>) {
        let Some(entry) = self.table.get_mut(number) else {
            return;
        };
        match entry.connection.advance(ctx) {
            Ok(next) => {
                if !entry.connection.is_half_open() {
                    self.half_open.set(&mut entry.half_open_since, None);
                }
                self.table.set_timer(number, Some(next.max(ctx.after(1))));
            }
            Err(cause) => self.close(number, cause, ctx),
        }
    }

    /// Answers REQs until none waits, or returns the time until which the rest must wait.
    fn answer_all(&mut self, ctx: &mut WorkCtx<'_>) -> Option<Millis> {
        while self
            .listeners
            .iter()
            .any(|listener| listener.waiting() != 0)
        {
            if let Some(time) = self.pacer.wait_until(ctx.now) {
                return Some(time);
            }
            if self.half_open.len() >= MAX_HALF_OPEN {
                let (since, oldest) = self.half_open.first()?;
                if ctx.now < since.saturating_add(HALF_OPEN_GRACE) {
                    return Some(since.saturating_add(HALF_OPEN_GRACE));
                }
                ctx.count(Counter::Evicted);
                self.close(oldest, "evicted", ctx);
            }
            let request = self.listeners.iter().find_map(Listener::take_request)?;
            self.pacer.count(ctx.now);
            self.answer(request, ctx);
        }
        None
    }

    /// Accepts or rejects one REQ.
    fn answer(&mut self, request: Request, ctx: &mut WorkCtx<'_>) {
        let (lid, gid) = (request.remote_lid, Gid(request.remote_gid));
        let peer = examine(&request, ctx);
        let mut request = Some(request);
        let (reason, cause) = match peer.map(|peer| self.accept(&mut request, peer, ctx)) {
            Some(Ok(())) => return ctx.sa.question_lid(lid, gid, ctx.now),
            // The peer has withdrawn the REQ while it waited.
            Some(Err(ECONNRESET)) => return,
            Some(Err(_)) => (Reject::NO_RESOURCES, "no-resources"),
            None => (Reject::CONSUMER_DEFINED, "bad-request"),
        };
        ctx.count(Counter::Refused);
        ctx.note_connection(
            &LinkAddress::new(Qpn::new(0), gid, false),
            None,
            "refused",
            cause,
        );
        if let Some(request) = request {
            // If this fails, dropping the CM ID sends a REJ.
            let _ = request.id.send_rej(reason, ctx.hello().as_bytes());
        }
    }

    /// Makes room for a connection from `peer`, creates its QP and sends the REP. Takes `request`
    /// only on success.
    fn accept(
        &mut self,
        request: &mut Option<Request>,
        peer: LinkAddress,
        ctx: &mut WorkCtx<'_>,
    ) -> Result {
        if request
            .as_ref()
            .is_none_or(|request| request.id.take_event().is_some())
        {
            return Err(ECONNRESET);
        }
        self.make_room(&peer, ctx)?;
        let number = self.table.insert(|number| {
            let (peer_link, half_open_since) = (Link::new(number)?, Link::new(number)?);
            let waker = Waker::for_passive(&ctx.ib.shared, number)?;
            let Request { id, private, .. } = request.as_ref().ok_or(EINVAL)?;
            let features = ctx.features().common(Features::parse(private));
            let rx_qp = new_rx_qp(&mut self.next_lane, features, &waker, ctx)?;
            id.set_notify(waker);
            rx_qp.accept(id, ctx).inspect_err(|_| rx_qp.close(ctx))?;
            Ok(Entry {
                connection: PassiveConn::new(request.take().ok_or(EINVAL)?, rx_qp, peer, ctx.now),
                peer: peer_link,
                half_open_since,
                closes_for: None,
            })
        })?;
        if let Some(entry) = self.table.get_mut(number) {
            self.by_peer.set(&mut entry.peer, Some(peer_key(&peer)));
            self.half_open
                .set(&mut entry.half_open_since, Some(ctx.now));
            ctx.count(Counter::Accepted);
            entry.connection.note("accepted", NO_CAUSE, ctx);
        }
        ctx.datapath.note_heard(&peer);
        self.visit(number, ctx);
        Ok(())
    }

    /// Evicts connections until `peer` can have another, or fails.
    fn make_room(&mut self, peer: &LinkAddress, ctx: &mut WorkCtx<'_>) -> Result {
        let limit = most_connections(ctx.datapath);
        loop {
            let (total, all) = (self.table.len(), self.table.numbers());
            let size = if total >= limit {
                EVICTION_SAMPLE.min(all.end)
            } else {
                0
            };
            let sample = Iterator::chain(self.eviction_from..all.end, all.clone()).take(size);
            let summary = |number| Some((number, self.table.get(number)?.connection.summary()));
            let others = sample
                .filter_map(summary)
                .filter(|(_, one)| one.peer != *peer);
            let own = self.by_peer.all(peer_key(peer)).filter_map(summary);
            let mut known = KVec::new();
            for one in Iterator::chain(own, others) {
                known.push(one, GFP_KERNEL)?;
            }
            let verdict = admit(known.iter().copied(), peer, (total, limit), ctx.now);
            self.eviction_from = self
                .eviction_from
                .saturating_add(size)
                .checked_rem(all.end)
                .unwrap_or(0);
            match verdict {
                Verdict::Accept => return Ok(()),
                Verdict::Reject => return Err(ENOSPC),
                Verdict::Evict(number) => {
                    ctx.count(Counter::Evicted);
                    self.close(number, "evicted", ctx);
                }
            }
        }
    }

    /// Stops listening, and closes every connection.
    pub(crate) fn stop(&mut self, ctx: &mut WorkCtx<'_>) {
        self.listeners.clear();
        for number in self.table.numbers() {
            self.close(number, "link-down", ctx);
        }
    }
}

/// Creates a passive connection's QP. The lanes in use take turns, and the others serve only if
/// those have no room.
fn new_rx_qp(
    next_lane: &mut u16,
    features: Features,
    waker: &Arc<dyn Notify>,
    ctx: &mut WorkCtx<'_>,
) -> Result<RxQp> {
    let first = next_lane.checked_rem(ctx.ib.shared.lanes()).unwrap_or(0);
    *next_lane = first.saturating_add(1);
    for lane in Iterator::chain(core::iter::once(first), ctx.datapath.lanes()) {
        match RxQp::new(lane, features, waker, ctx) {
            Err(ENOSPC) => {}
            result => return result,
        }
    }
    Err(ENOSPC)
}
