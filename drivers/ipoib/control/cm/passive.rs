// SPDX-License-Identifier: GPL-2.0

//! The passive side: an RC connection that a peer has opened. We only receive on it.

use crate::{
    control::{
        change::NO_CAUSE,
        ctx::WorkCtx,
        hw::{passive_param, Role},
    },
    datapath::{OwnRq, RcRx, RecvCq},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::request::Accepted,
    lru::next_sample,
    machine::incoming::{Action, Event, Machine},
    wire::{Features, Greeting, LinkAddress},
    Millis,
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};
use rdma::{
    cm::{self, Id, Request},
    Qp,
};
use sync_ext::{Notify, ReadSection};

/// The active side is the one to close an idle connection. The passive side closes it only after
/// this many times the idle limit, in case the peer has vanished.
const IDLE_FACTOR: Millis = 4;

/// The QP of a passive connection, registered in the datapath so that NAPI can handle its CQEs. Its
/// [`PassiveConn`] owns it, under the control mutex.
pub(crate) struct RxQp {
    qp: Arc<Qp>,
    lane: u16,
    /// Without an SRQ: the QP's index in the lane's `own_rqs`, and its own receive queue.
    own: Option<(usize, Arc<OwnRq>)>,
    rc_rx: Arc<RcRx>,
}

impl RxQp {
    /// Creates the QP on `lane`, or fails with `ENOSPC` if there is no room. `waker` is told of its
    /// events. Call [`RxQp::close`] before dropping the result, so that the QP is drained.
    pub(crate) fn new(
        lane: u16,
        features: Features,
        waker: &Arc<dyn Notify>,
        ctx: &mut WorkCtx<'_>,
    ) -> Result<Self> {
        let (ib, datapath) = (ctx.ib, ctx.datapath);
        let rx_qp = ctx.drains.track(|| {
            let (qp, own) = match datapath.srq_cq(lane) {
                Some(recv_cq) => (recv_cq.new_qp(waker.clone())?, None),
                None => {
                    let mut cells = datapath.own_rqs(lane).iter();
                    let place = cells
                        .position(|cell| cell.get(ReadSection::new(&rcu::read_lock())).is_none());
                    let place = place.ok_or(ENOSPC)?;
                    let (qp, recv_cq) = ib.new_own_rq(lane, waker.clone())?;
                    (
                        qp,
                        Some((place, Arc::new(OwnRq::new(recv_cq), GFP_KERNEL)?)),
                    )
                }
            };
            let rc_rx = Arc::new(RcRx::new(qp.key(), features, waker.clone()), GFP_KERNEL)?;
            datapath.rc_rxs.insert(rc_rx.clone(), GFP_KERNEL)?;
            Ok(Self {
                qp,
                lane,
                own,
                rc_rx,
            })
        })?;
        if let Some((place, own)) = &rx_qp.own {
            if let Some(cell) = datapath.own_rqs(lane).get(*place) {
                drop(cell.replace(Some(own.clone())));
            }
            // Schedule NAPI once, because the new CQ is armed at the end of a poll.
            datapath.shared.device.napi_schedule_from_task(lane);
        }
        Ok(rx_qp)
    }

    /// Moves the QP to RTR, makes sure that it has receive buffers, and sends the REP.
    pub(super) fn accept(&self, id: &Id, ctx: &WorkCtx<'_>) -> Result {
        let greeting = Greeting::new(ctx.hello(), self.rc_rx.features);
        id.send_rep(
            &self.qp,
            &passive_param(self.rc_rx.features),
            greeting.as_bytes(),
            || match self.own_rq() {
                Some(recv_cq) => recv_cq.queue().fill(u32::MAX).map(drop),
                None => ctx.srq_ref.ok_or(ENODEV)?.prime(),
            },
        )
    }

    pub(super) fn own_rq(&self) -> Option<&RecvCq> {
        self.own.as_ref().map(|(_, own)| &own.recv_cq)
    }

    fn has_failed(&self) -> bool {
        self.qp.has_failed() || self.own.as_ref().is_some_and(|(_, own)| own.has_failed())
    }

    /// Hands the QP over to be drained and destroyed.
    pub(super) fn close(&self, ctx: &mut WorkCtx<'_>) {
        let place = self.own.as_ref().map(|(place, own)| {
            // Stop refilling, or NAPI would post each flushed buffer again.
            own.recv_cq.queue().pause();
            *place
        });
        ctx.drains
            .add(self.qp.clone(), self.lane, Role::Rx { place });
    }
}

/// A connection that a peer has opened to us. `Listeners` owns it, under the control mutex.
pub(crate) struct PassiveConn {
    id: Id,
    pub(super) rx_qp: RxQp,
    machine: Machine,
    /// The peer's address, as its REQ claimed it.
    pub(crate) peer: LinkAddress,
    /// When the worker last saw a sign of traffic from the peer.
    pub(super) heard_at: Millis,
    /// How many packets had been received by `heard_at`.
    heard_packets: u64,
    /// The QP's communication-established event has been handled.
    has_heard_in_rtr: bool,
    pub(crate) made_at: Millis,
    pub(crate) lid: u32,
    /// The peer runs this driver, and so connects again as soon as it has our DREQ. `ib_ipoib` goes
    /// on sending into the void for 2 s.
    pub(super) follows_dreq: bool,
}

impl PassiveConn {
    pub(crate) fn new(request: Request, rx_qp: RxQp, peer: LinkAddress, now: Millis) -> Self {
        Self {
            follows_dreq: Features::parse(&request.private) != Features::NONE,
            id: request.id,
            rx_qp,
            machine: Machine::new(now),
            peer,
            heard_at: now,
            has_heard_in_rtr: false,
            heard_packets: 0,
            made_at: now,
            lid: request.remote_lid,
        }
    }

    pub(super) fn is_half_open(&self) -> bool {
        self.machine.is_half_open()
    }

    pub(super) fn lane(&self) -> u16 {
        self.rx_qp.lane
    }

    pub(crate) fn packets(&self) -> u64 {
        self.rx_qp.rc_rx.packets()
    }

    /// What the admission policy needs to know in order to choose a connection to evict.
    pub(super) fn summary(&self) -> Accepted {
        Accepted {
            peer: self.peer,
            is_half_open: self.is_half_open(),
            heard_at: self.heard_at,
            has_new_packets: self.packets() != self.heard_packets,
        }
    }

    pub(super) fn note(&self, event: &str, cause: &str, ctx: &WorkCtx<'_>) {
        ctx.note_connection(&self.peer, Some(self.rx_qp.lane), event, cause);
    }

    pub(super) fn close(&self, cause: &str, ctx: &mut WorkCtx<'_>) {
        self.note("ended", cause, ctx);
        self.rx_qp.close(ctx);
    }

    /// Handles the connection's CM events, errors and timeouts. Returns when to do so again, or
    /// the cause for which the caller must close the connection.
    pub(crate) fn advance(&mut self, ctx: &mut WorkCtx<'_>) -> Result<Millis, &'static str> {
        while let Some(event) = self.id.take_event() {
            let event = match event {
                cm::Event::Established => Event::Established,
                _ => Event::Ended,
            };
            self.handle(event, ctx)?;
        }
        if self.rx_qp.has_failed() {
            ctx.count(Counter::ConnectionFailed);
            return Err("error");
        }
        // The communication-established event and the first CQE each prove that the peer has
        // received our REP.
        let has_event = self.rx_qp.qp.comm_est() && !mem::replace(&mut self.has_heard_in_rtr, true);
        let packets = self.packets();
        if mem::replace(&mut self.heard_packets, packets) != packets || has_event {
            self.heard_at = ctx.now;
            self.handle(Event::Data, ctx)?;
        }
        let idle_limit = ctx.idle_limit.saturating_mul(IDLE_FACTOR);
        self.handle(Event::Tick { idle_limit }, ctx)?;
        let sample_at = || next_sample(self.heard_at, ctx.idle_limit, ctx.now);
        Ok(self.machine.deadline().unwrap_or_else(sample_at))
    }

    fn handle(&mut self, event: Event, ctx: &WorkCtx<'_>) -> Result<(), &'static str> {
        match self.machine.handle(event, ctx.now) {
            // If `ib_cm_notify()` fails, the state machine asks for it again later.
            Some(Action::Notify) => {
                if self.id.notify_comm_est() == Ok(true) {
                    ctx.count(Counter::EstablishedByData);
                    self.note("first-data", NO_CAUSE, ctx);
                }
            }
            Some(Action::Activate) => {
                let param = passive_param(self.rx_qp.rc_rx.features);
                if self.id.modify_to_rts(&self.rx_qp.qp, &param).is_err() {
                    ctx.count(Counter::ConnectionFailed);
                    return Err("error");
                }
                self.note("established", NO_CAUSE, ctx);
            }
            Some(Action::Close) if event == Event::Ended => return Err("peer"),
            Some(Action::Close) => return Err("idle"),
            None => {}
        }
        Ok(())
    }
}
