// SPDX-License-Identifier: GPL-2.0

//! The active side: the RC connection that one lane opens to one peer.
//!
//! [`ActiveLane`] makes the decisions. This file carries them out on the QP, the CM and the packet
//! path.

use crate::{
    control::{
        ctx::{WorkCtx, NO_CAUSE},
        hw::{Role, CONN_PARAM},
        paths::PeerPath,
    },
    datapath::{Neigh, NeighTx, RcTx, TxCtx, UdRoute},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::active::{ActiveLane, CmEvent, Conditions, Fitness, Io, Needs, Note, Report, Sent},
    failure::Failure,
    route::RcStatus,
    wire::{Greeting, Hello, LinkAddress, ServiceForm},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, Id, Reject},
    Qp,
};
use sync_ext::random_u32;

/// The CM ID and the QP of an [`ActiveConn`], by the stage that the connection has reached.
enum Connection {
    None,
    /// The REQ has been sent, and the packet path does not know of the QP yet.
    Connecting {
        id: Id,
        rc_tx: KBox<RcTx>,
    },
    /// The connection is established, and the packet path owns the [`RcTx`].
    Open {
        id: Id,
        qp: Arc<Qp>,
        mtu: u32,
    },
}

/// One lane's connection to a peer. The peer owns it, under the control mutex.
///
/// Unless it is idle, call [`ActiveConn::start_over`] before dropping it, so that its QP is
/// drained.
pub(crate) struct ActiveConn {
    pub(crate) policy: ActiveLane,
    pub(crate) lane: u16,
    neigh: Arc<Neigh>,
    connection: Connection,
}

/// The [`Io`] through which [`ActiveLane`] acts on the QP, the CM and the packet path. It borrows
/// the rest of an [`ActiveConn`] for one call of the policy.
struct LaneIo<'a, 'w> {
    lane: u16,
    neigh: &'a Arc<Neigh>,
    connection: &'a mut Connection,
    /// The peer's path and UD route. Only [`ActiveConn::advance`] needs them.
    path: Option<&'a PeerPath>,
    ud: &'a UdRoute,
    ctx: &'a mut WorkCtx<'w>,
}

impl ActiveConn {
    pub(crate) fn new(neigh: Arc<Neigh>, lane: u16, now: Millis) -> Self {
        Self {
            policy: ActiveLane::new(now, random_u32()),
            lane,
            neigh,
            connection: Connection::None,
        }
    }

    /// The largest IP packet that the connection carries, or `None` if it is not established.
    pub(crate) fn mtu(&self) -> Option<u32> {
        match self.connection {
            Connection::Open { mtu, .. } => Some(mtu),
            _ => None,
        }
    }

    pub(crate) fn is_connecting(&self) -> bool {
        matches!(self.connection, Connection::Connecting { .. })
    }

    /// Borrows the policy and its [`Io`] separately, so that one can be passed to the other.
    fn split<'a, 'w>(
        &'a mut self,
        ctx: &'a mut WorkCtx<'w>,
    ) -> (&'a mut ActiveLane, LaneIo<'a, 'w>) {
        let io = LaneIo {
            lane: self.lane,
            neigh: &self.neigh,
            connection: &mut self.connection,
            path: None,
            ud: &UdRoute::Coming,
            ctx,
        };
        (&mut self.policy, io)
    }

    /// Runs the connection's policy; see [`ActiveLane::advance`]. `path` is `None` while packets
    /// may not use the peer's path record.
    pub(crate) fn advance(
        &mut self,
        is_due: bool,
        (path, ud): (Option<&PeerPath>, &UdRoute),
        sibling: Option<(Fitness, u16)>,
        ctx: &mut WorkCtx<'_>,
    ) {
        let conditions = Conditions {
            mode: ctx.datapath.shared.mode(),
            is_reachable: ctx.is_online && path.is_some(),
            idle_limit: ctx.idle_limit,
            are_qps_scarce: ctx.drains.are_qps_scarce(),
            sibling,
        };
        let (policy, io) = self.split(ctx);
        policy.advance(is_due, &conditions, &mut LaneIo { path, ud, ..io });
        ctx.wake_at(self.policy.deadline());
    }

    /// Closes the connection to make room for others; see [`ActiveLane::evict`].
    pub(crate) fn evict(&mut self, ctx: &mut WorkCtx<'_>) {
        let (policy, mut io) = self.split(ctx);
        policy.evict(&mut io);
        ctx.wake_at(self.policy.deadline());
    }

    /// Closes the connection at once and resets its backoff; see [`ActiveLane::start_over`].
    pub(crate) fn start_over(&mut self, cause: &'static str, ctx: &mut WorkCtx<'_>) {
        let (policy, mut io) = self.split(ctx);
        policy.start_over(cause, &mut io);
    }

    /// Reports that the peer may have restarted or the fabric changed; see [`ActiveLane::doubt`].
    pub(crate) fn doubt(&mut self, ctx: &mut WorkCtx<'_>) {
        let (policy, mut io) = self.split(ctx);
        policy.doubt(&mut io);
    }
}

impl LaneIo<'_, '_> {
    /// Runs `locked` on this lane's transmit state for the peer, under the transmit queue's lock.
    fn with_tx<R: Default>(&self, locked: impl FnOnce(&mut NeighTx, &TxCtx<'_>) -> R) -> R {
        let datapath = self.ctx.datapath;
        datapath
            .with_tx(self.neigh, self.lane, locked)
            .unwrap_or_default()
    }

    /// Creates an RC QP, and sends a REQ to the peer's service ID of the given `form`.
    fn connect(&mut self, form: ServiceForm) -> Result {
        let path = &self.path.ok_or(EHOSTUNREACH)?.path;
        let (ib, datapath) = (self.ctx.ib, self.ctx.datapath);
        let rc_tx = self.ctx.drains.track_rc_tx(|slot| {
            let ring = ib.new_rc_ring(datapath.srq_cq(self.lane), self.lane, slot)?;
            Ok(KBox::new(RcTx::new(ring, slot), GFP_KERNEL)?)
        })?;
        let service_id = form.service_id(self.neigh.address.qpn);
        let greeting = Greeting::new(self.ctx.hello(), datapath.shared.negotiates_checksums());
        let (qp, private) = (rc_tx.ring.qp(), greeting.as_bytes());
        match Id::send_req(qp, path, service_id, &CONN_PARAM, private, ib.notify()) {
            Ok(id) => {
                *self.connection = Connection::Connecting { id, rc_tx };
                Ok(())
            }
            Err(error) => {
                self.drain(rc_tx, false);
                Err(error)
            }
        }
    }

    /// Answers a REP with an RTU, and gives the QP to the packet path.
    fn confirm(&mut self, private: &[u8]) -> Result<(), Failure> {
        let Connection::Connecting { id, rc_tx } = &mut *self.connection else {
            return Err(Failure::BadReply);
        };
        let (ours, datapath) = (self.ctx.hello(), self.ctx.datapath);
        // Accept the REP only if it names the QPN that we connected to, and an MTU of at least
        // UD's. A connection that carries less than UD does would be of no use.
        let is_sound = |hello: &Hello| {
            hello.qpn() == self.neigh.address.qpn && hello.mtu() >= datapath.ud_mtu()
        };
        let Some(theirs) = Hello::parse(private).ok().filter(is_sound) else {
            // If this fails, dropping the ID sends a REJ.
            let _ = id.send_rej(Reject::CONSUMER_DEFINED, ours.as_bytes());
            return Err(Failure::BadReply);
        };
        let (qp, mtu) = (rc_tx.ring.qp().clone(), theirs.mtu());
        id.send_rtu(&qp, &CONN_PARAM, ours.as_bytes())
            .map_err(|_| Failure::LocalError)?;
        rc_tx.mtu = mtu;
        rc_tx.leaves_checksums = self.ctx.agrees_on_checksums(private);
        if let Connection::Connecting { id, rc_tx } =
            mem::replace(self.connection, Connection::None)
        {
            if let Some(rc_tx) = datapath.attach(self.neigh, self.lane, rc_tx) {
                *self.connection = Connection::Connecting { id, rc_tx };
                return Err(Failure::LocalError);
            }
            *self.connection = Connection::Open { id, qp, mtu };
        }
        Ok(())
    }

    /// Hands the QP over to be drained and destroyed. If `requeues`, its flushed packets are sent
    /// again.
    fn drain(&mut self, rc_tx: KBox<RcTx>, requeues: bool) {
        let qp = rc_tx.ring.qp().clone();
        let requeue_to = requeues.then(|| self.neigh.clone());
        let role = Role::Tx { rc_tx, requeue_to };
        self.ctx.drains.add(qp, self.lane, role);
    }
}

impl Io for LaneIo<'_, '_> {
    fn now(&self) -> Millis {
        self.ctx.now
    }

    fn seed(&mut self) -> u32 {
        random_u32()
    }

    fn may_create_qp(&mut self) -> bool {
        self.ctx.take_qp_budget()
    }

    fn send_req(&mut self, form: ServiceForm) -> Result<(), Failure> {
        self.connect(form).map_err(|error| match error {
            ENOSPC => Failure::OwnLimit,
            _ => Failure::LocalError,
        })
    }

    fn take_cm_event(&mut self) -> Option<CmEvent> {
        let (Connection::Connecting { id, .. } | Connection::Open { id, .. }) = &*self.connection
        else {
            return None;
        };
        Some(match id.take_event()? {
            cm::Event::RepReceived(private) => match self.confirm(&private) {
                Ok(()) => CmEvent::Connected,
                Err(failure) => CmEvent::Failed(failure),
            },
            cm::Event::RejReceived(reason) => CmEvent::Failed(match reason {
                Reject::INVALID_SERVICE_ID => Failure::NoListener,
                Reject::STALE_CONN => Failure::Stale,
                Reject::NO_RESOURCES => Failure::PeerFull,
                _ => Failure::Rejected,
            }),
            cm::Event::DreqReceived => CmEvent::Disconnected,
            cm::Event::TimedOut => CmEvent::Failed(Failure::NoAnswer),
            // Only the passive side gets this event.
            cm::Event::Established => return None,
        })
    }

    fn qp_has_failed(&self) -> bool {
        matches!(&*self.connection, Connection::Open { qp, .. } if qp.has_failed())
    }

    fn close(&mut self, requeues: impl FnOnce(Sent) -> bool) {
        match mem::replace(self.connection, Connection::None) {
            Connection::None => {}
            Connection::Connecting { rc_tx, .. } => self.drain(rc_tx, false),
            Connection::Open { id, .. } => {
                if let Some(mut rc_tx) = self.ctx.datapath.detach(self.neigh, self.lane) {
                    rc_tx.ring.reap(&self.ctx.datapath.shared.stats);
                    let requeues = requeues(Sent {
                        any_delivered: rc_tx.ring.delivered() != 0,
                        any_stranded: rc_tx.ring.stranded() != 0,
                    });
                    if requeues {
                        self.with_tx(|tx, _| tx.expect_requeue());
                    }
                    self.drain(rc_tx, requeues);
                }
                // Dropping the CM ID sends the DREQ, which must wait until the QP has stopped
                // sending.
                drop(id);
            }
        }
    }

    fn report(&mut self) -> Report {
        self.with_tx(|tx, tx_ctx| tx.report(tx_ctx))
    }

    fn update(&mut self, status: RcStatus, clears_request: bool) -> Needs {
        self.with_tx(|tx, tx_ctx| {
            if clears_request {
                tx.clear_rc_request();
            }
            Needs {
                has_backlog: tx.update(status, self.ud.clone(), self.ctx.now, self.neigh, tx_ctx),
                wants_rc: tx.wants_rc(),
            }
        })
    }

    fn put_on_probation(&mut self) {
        self.with_tx(|tx, tx_ctx| tx.put_on_probation(tx_ctx));
    }

    fn share(&mut self, lane: Option<u16>) {
        self.with_tx(|tx, tx_ctx| tx.share(lane, self.neigh, tx_ctx));
    }

    fn forget_neighbour(&mut self) {
        let datapath = self.ctx.datapath;
        datapath.shared.device.forget_neighbours(|address| {
            LinkAddress::ref_from_prefix(address).is_ok_and(|(address, _)| {
                address.canonical(&datapath.broadcast) == self.neigh.address
            })
        });
    }

    fn note(&mut self, note: Note) {
        let (event, cause, counter) = match note {
            Note::Connecting => ("dialing", NO_CAUSE, None),
            Note::Opened => ("opened", NO_CAUSE, Some(Counter::Opened)),
            Note::Closed(cause) => ("closed", cause, None),
            Note::Shared => ("shared", NO_CAUSE, Some(Counter::LaneShared)),
            Note::Failed(failure) => ("failed", failure.name(), Some(counter_of(failure))),
        };
        let ctx = &*self.ctx;
        ctx.note_connection(&self.neigh.address, Some(self.lane), event, cause);
        if let Some(counter) = counter {
            ctx.count(counter);
        }
    }
}

fn counter_of(failure: Failure) -> Counter {
    match failure {
        Failure::BadReply | Failure::OwnLimit => Counter::Refused,
        _ if failure.is_refusal() => Counter::Rejected,
        _ => Counter::ConnectionFailed,
    }
}
