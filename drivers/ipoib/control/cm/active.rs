// SPDX-License-Identifier: GPL-2.0

//! The active side: the RC connection that one lane opens to one peer.
//!
//! [`ActiveLane`] makes the decisions. This file carries them out on the QP, the CM and the packet
//! path.

use crate::{
    control::{
        change::NO_CAUSE,
        ctx::WorkCtx,
        hw::{ReqSlot, Role, CONN_PARAM},
        time::NEVER,
    },
    datapath::{Neigh, NeighTx, RcTx, TxCtx, UdRoute},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::{
        active::{ActiveLane, CmEvent, Conditions, Fitness, Io, Needs, Note, Report, Sent},
        health::least_ack_timeout,
        pacing::Rank,
    },
    failure::Failure,
    route::RcStatus,
    wire::{Features, Greeting, Hello, LinkAddress, ServiceForm},
    Micros, Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, ConnParam, Id, Reject},
    sa::Path,
};
use sync_ext::{now_us, random_u32, Notify};

/// The CM repeats a REQ after this long, so a later REP does not show the round trip.
const REQ_TIMEOUT: Micros = 800_000;

/// A REQ in flight. The packet path does not know of its QP yet.
struct Attempt {
    id: Id,
    rc_tx: KBox<RcTx>,
    slot: ReqSlot,
    form: ServiceForm,
    sent_at: Micros,
}

/// The CM ID and the QP of an [`ActiveConn`], by the stage that the connection has reached.
enum Connection {
    None,
    /// A REQ for this service ID waits for its turn.
    Waiting(ServiceForm),
    /// The REQ could not be sent, and the policy has yet to hear of it.
    Unsent(Failure),
    Connecting(Attempt),
    /// The connection is established, and the packet path owns the [`RcTx`].
    Open {
        id: Id,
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
    rank: Rank,
}

/// The [`Io`] through which [`ActiveLane`] acts on the QP, the CM and the packet path. It borrows
/// the rest of an [`ActiveConn`] for one call of the policy.
struct LaneIo<'a, 'w> {
    lane: u16,
    neigh: &'a Arc<Neigh>,
    connection: &'a mut Connection,
    rank: &'a mut Rank,
    /// The peer's UD route. Only [`ActiveConn::advance`] needs it.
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
            rank: Rank::default(),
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
        self.policy.fitness() == Some(Fitness::Connecting)
    }

    /// The rank of the REQ that waits for [`ActiveConn::send_req`], if there is one.
    pub(crate) fn waiting_rank(&self) -> Option<Rank> {
        matches!(self.connection, Connection::Waiting(_)).then_some(self.rank)
    }

    /// Notes that the peer is alive, so that a REQ for it neither waits behind dead peers nor soon
    /// gives way to them.
    pub(crate) fn note_heard(&mut self) {
        if matches!(
            self.connection,
            Connection::Waiting(_) | Connection::Connecting(_)
        ) {
            self.rank = Rank::HEARD;
        }
    }

    /// Whether the connection has carried a packet since the last visit.
    pub(crate) fn is_in_use(&self, ctx: &WorkCtx<'_>) -> bool {
        ctx.datapath
            .with_tx(&self.neigh, self.lane, |tx, _| tx.has_used_rc())
            == Some(true)
    }

    /// Sends the REQ that waits. `waker` is told of the connection's events.
    pub(crate) fn send_req(
        &mut self,
        path: Option<&Path>,
        slot: ReqSlot,
        waker: &Arc<dyn Notify>,
        ctx: &mut WorkCtx<'_>,
    ) {
        if let Connection::Waiting(form) = self.connection {
            self.connection = match self.split(ctx).1.connect(path, form, slot, waker) {
                Ok(attempt) => Connection::Connecting(attempt),
                Err(ENOSPC) => Connection::Unsent(Failure::OwnLimit),
                Err(_) => Connection::Unsent(Failure::LocalError),
            };
        }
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
            rank: &mut self.rank,
            ud: &UdRoute::Coming,
            ctx,
        };
        (&mut self.policy, io)
    }

    /// Runs the connection's policy; see [`ActiveLane::advance`]. Returns when to do so again.
    pub(crate) fn advance(
        &mut self,
        ud: &UdRoute,
        sibling: Option<(Fitness, u16)>,
        ctx: &mut WorkCtx<'_>,
    ) -> Millis {
        let conditions = Conditions {
            mode: ctx.datapath.shared.mode(),
            is_reachable: ctx.is_online && matches!(ud, UdRoute::Up(_)),
            idle_limit: ctx.idle_limit,
            are_qps_scarce: ctx.drains.are_qps_scarce(),
            sibling,
        };
        let (policy, io) = self.split(ctx);
        let mut io = LaneIo { ud, ..io };
        policy.advance(&conditions, &mut io);
        io.give_way().min(policy.deadline().unwrap_or(NEVER))
    }

    /// Closes the connection once it has sent what it holds; see [`ActiveLane::evict`].
    pub(crate) fn evict(&mut self, ctx: &mut WorkCtx<'_>) {
        let (policy, mut io) = self.split(ctx);
        policy.evict(&mut io);
    }

    /// Closes the connection at once and resets its backoff; see [`ActiveLane::start_over`].
    pub(crate) fn start_over(&mut self, cause: &'static str, ctx: &mut WorkCtx<'_>) {
        let (policy, mut io) = self.split(ctx);
        policy.start_over(cause, &mut io);
    }

    /// Reports that the peer may have restarted or the fabric changed; see [`ActiveLane::doubt`].
    pub(crate) fn doubt(&mut self, ctx: &mut WorkCtx<'_>) {
        self.rank = Rank::default();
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
    fn connect(
        &mut self,
        path: Option<&Path>,
        form: ServiceForm,
        slot: ReqSlot,
        waker: &Arc<dyn Notify>,
    ) -> Result<Attempt> {
        let (ib, datapath, path) = (self.ctx.ib, self.ctx.datapath, path.ok_or(EHOSTUNREACH)?);
        let rc_tx = self.ctx.drains.track_rc_tx(|number| {
            let recv_cq = datapath.srq_cq(self.lane);
            let ring = ib.new_rc_ring(recv_cq, self.lane, number, waker.clone())?;
            Ok(KBox::new(
                RcTx::new(ring, number, &ib.shared.budget),
                GFP_KERNEL,
            )?)
        })?;
        let service_id = form.service_id(self.neigh.address.qpn);
        let greeting = Greeting::new(self.ctx.hello(), self.ctx.features());
        let (qp, private, sent_at) = (rc_tx.ring.qp(), greeting.as_bytes(), now_us());
        match Id::send_req(qp, path, service_id, &CONN_PARAM, private, waker.clone()) {
            Ok(id) => Ok(Attempt {
                id,
                rc_tx,
                slot,
                form,
                sent_at,
            }),
            Err(error) => {
                self.drain(rc_tx, false);
                Err(error)
            }
        }
    }

    /// Withdraws an unanswered REQ if others need its slot. Otherwise returns when to look again.
    fn give_way(&mut self) -> Millis {
        let Connection::Connecting(attempt) = &*self.connection else {
            return NEVER;
        };
        let (form, sent_at) = (attempt.form, attempt.sent_at / 1000);
        let until = attempt
            .slot
            .history()
            .keep_until(*self.rank, sent_at, self.ctx.now);
        if until.is_none() {
            self.close(|_| false);
            (*self.connection, *self.rank) = (Connection::Waiting(form), self.rank.lowered());
        }
        until.unwrap_or(NEVER)
    }

    /// Answers a REP with an RTU, and gives the QP to the packet path.
    fn confirm(&mut self, private: &[u8]) -> Result<(), Failure> {
        let Connection::Connecting(Attempt {
            id, rc_tx, sent_at, ..
        }) = &mut *self.connection
        else {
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
        let round_trip = Some(now_us().saturating_sub(*sent_at)).filter(|&time| time < REQ_TIMEOUT);
        let (round_trip, mtu) = (round_trip.unwrap_or(0), theirs.mtu());
        let param = ConnParam {
            min_ack_timeout: least_ack_timeout(round_trip),
            ..CONN_PARAM
        };
        id.send_rtu(rc_tx.ring.qp(), &param, ours.as_bytes())
            .map_err(|_| Failure::LocalError)?;
        rc_tx.mtu = mtu;
        rc_tx.features = self.ctx.features().common(Features::parse(private));
        rc_tx.ring.assume_round_trip(round_trip);
        if let Connection::Connecting(attempt) = mem::replace(self.connection, Connection::None) {
            if let Some(rc_tx) = datapath.attach(self.neigh, self.lane, attempt.rc_tx) {
                *self.connection = Connection::Connecting(Attempt { rc_tx, ..attempt });
                return Err(Failure::LocalError);
            }
            *self.connection = Connection::Open {
                id: attempt.id,
                mtu,
            };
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

    fn send_req(&mut self, form: ServiceForm) {
        *self.connection = Connection::Waiting(form);
    }

    fn take_cm_event(&mut self) -> Option<CmEvent> {
        let event = match &*self.connection {
            Connection::None | Connection::Waiting(_) => return None,
            &Connection::Unsent(failure) => {
                *self.connection = Connection::None;
                return Some(CmEvent::Failed(failure));
            }
            Connection::Connecting(attempt) => {
                let event = attempt.id.take_event()?;
                if matches!(event, cm::Event::TimedOut) {
                    *self.rank = self.rank.lowered();
                } else {
                    *self.rank = Rank::default();
                    attempt.slot.note_answer(self.ctx.now);
                }
                event
            }
            Connection::Open { id, .. } => id.take_event()?,
        };
        Some(match event {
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

    fn close(&mut self, requeues: impl FnOnce(Sent) -> bool) {
        *self.rank = Rank::default().max(*self.rank);
        match mem::replace(self.connection, Connection::None) {
            Connection::None | Connection::Waiting(_) | Connection::Unsent(_) => {}
            Connection::Connecting(attempt) => self.drain(attempt.rc_tx, false),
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
                backlog_age: tx.update(status, self.ud.clone(), self.ctx.now, self.neigh, tx_ctx),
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
