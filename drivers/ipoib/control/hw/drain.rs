// SPDX-License-Identifier: GPL-2.0

//! Draining and destroying RC QPs without blocking the worker.
//!
//! The worker takes a closed QP through the stages of [`ipoib_proto::machine::drain`]. The QP's
//! flushed sends go back to the packet path, and are sent again by another route.

use super::{srq::SrqRef, OWN_RQ_SIZE};
use crate::{
    control::time::NEVER,
    datapath::{discard_receives, Datapath, Neigh, RcTx, MAX_ACTIVE, MAX_DRAINS},
    stats::Counter,
};
use ipoib_proto::{
    machine::drain::{Machine, QpState},
    Millis,
};
use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{rcu, Arc},
    time::{delay::fsleep, Delta},
};
use rdma::Qp;
use sync_ext::{now_ms, ones, ReadSection};

/// Once there are this many active connections, the rest are kept for peers that have no connection
/// yet.
const SCARCE_FROM: usize = MAX_ACTIVE / 2;

/// Which side of a connection a draining QP served, and what must be released with it.
pub(crate) enum Role {
    /// The QP of an active connection.
    Tx {
        rc_tx: KBox<RcTx>,
        /// The neighbour to which the unsent packets are requeued, or `None` to drop them.
        requeue_to: Option<Arc<Neigh>>,
    },
    /// The QP of a passive connection.
    Rx {
        /// The QP's index in its lane's `own_rqs`, if it has its own receive queue.
        place: Option<usize>,
    },
}

/// A QP that has been closed and is not yet destroyed. [`Drains`] owns it.
struct Drain {
    qp: Arc<Qp>,
    lane: u16,
    role: Role,
    machine: Machine,
}

impl Drain {
    /// Moves the QP to the error state, unless that is done already or the time for flushing is
    /// over.
    fn stop(&mut self) {
        self.machine.stop(|| self.qp.modify_to_err().is_ok());
    }

    /// Collects what the adapter has flushed, and requeues the sends once they are all back.
    fn flush(&mut self, datapath: &Datapath, now: Millis) {
        if !self.machine.is_flushing() {
            return;
        }
        self.stop();
        let stats = &datapath.shared.stats;
        let mut state = QpState {
            may_hold_srq_buffers: self.qp.uses_srq() && !self.qp.last_wqe_reached(),
            has_sends: false,
            has_lost_cq: self.qp.has_lost_cq(),
        };
        if let Role::Tx { rc_tx, requeue_to } = &mut self.role {
            rc_tx.ring.reap(stats);
            state.has_sends = !rc_tx.ring.is_settled();
            if let Some(to) = requeue_to.take_if(|_| self.machine.has_all_sends(&state, now)) {
                datapath.with_tx(&to, self.lane, |tx, tx_ctx| tx.requeue(rc_tx, &to, tx_ctx));
            }
        }
        if self.machine.check_flush(&state, now) {
            stats.count(Counter::DrainTimeout);
        }
    }

    /// Accounts for what is lost when the QP is destroyed: SRQ buffers, a failed CQ, and
    /// undelivered packets, which are counted under `loss`.
    fn write_off(&self, datapath: &Datapath, srq_ref: Option<&SrqRef>, loss: Counter) {
        if let Some(srq_ref) = srq_ref.filter(|_| self.machine.has_lost_buffers()) {
            srq_ref.doubt_buffers();
        }
        let stats = &datapath.shared.stats;
        // Count a CQ error only now, because the adapter may report the QP's failure before the
        // CQ's. An error on a lane's shared CQ is counted when the session restarts, and not here.
        let has_own_cq = !matches!(self.role, Role::Rx { place: None });
        if has_own_cq && self.qp.has_lost_send_cq() {
            stats.count(Counter::CqError);
        }
        if let Role::Tx { rc_tx, .. } = &self.role {
            stats.add(loss, rc_tx.ring.stranded());
        }
    }

    /// Releases the QP's send slot, or its entries in the datapath's receive tables, for reuse.
    fn vacate(&self, datapath: &Datapath, slots: &mut IdPool) {
        match self.role {
            Role::Tx { ref rc_tx, .. } => slots.release_id(rc_tx.slot),
            Role::Rx { place } => {
                datapath.rc_rxs.remove(&self.qp.key());
                if let Some(cell) = place.and_then(|place| datapath.own_rqs(self.lane).get(place)) {
                    drop(cell.replace(None));
                }
            }
        }
    }
}

/// The RC QPs that are draining, and a count of those in use. The session owns it, under the
/// control mutex.
///
/// Room in the list is reserved when a QP is created, so that closing a QP never has to allocate.
pub(crate) struct Drains {
    list: KVVec<Drain>,
    /// How many QPs are in use. `list` has spare capacity for all of them.
    in_use: usize,
    /// How many of those are active connections'.
    active: usize,
    /// The slot numbers of active connections, by which NAPI finds the ones with send completions.
    slots: IdPool,
}

impl Drains {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            list: KVVec::new(),
            in_use: 0,
            active: 0,
            slots: IdPool::with_capacity(MAX_ACTIVE, GFP_KERNEL)?,
        })
    }

    /// How many RC QPs are in use, active and passive together.
    pub(crate) fn in_use(&self) -> usize {
        self.in_use
    }

    pub(crate) fn active(&self) -> usize {
        self.active
    }

    pub(crate) fn are_qps_scarce(&self) -> bool {
        self.active >= SCARCE_FROM
    }

    /// Whether so many QPs are draining that only those which must be closed now should be.
    pub(crate) fn is_crowded(&self) -> bool {
        self.list.len() >= MAX_DRAINS / 4
    }

    /// Reserves room to drain one more QP, and calls `create` to make it. The QP must later be
    /// passed to [`Drains::add`]. Fails with `ENOSPC` if too many QPs are draining.
    pub(crate) fn track<T>(&mut self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.list.len() >= MAX_DRAINS {
            return Err(ENOSPC);
        }
        let in_use = self.in_use.saturating_add(1);
        self.list.reserve(in_use, GFP_KERNEL)?;
        create().inspect(|_| self.in_use = in_use)
    }

    /// Like [`Drains::track`] for an active connection, whose slot number is passed to `create`.
    /// Also fails with `ENOSPC` if no slot is free.
    pub(crate) fn track_rc_tx(
        &mut self,
        create: impl FnOnce(usize) -> Result<KBox<RcTx>>,
    ) -> Result<KBox<RcTx>> {
        let slot = self.slots.find_unused_id(0).ok_or(ENOSPC)?.acquire();
        self.track(|| create(slot))
            .inspect(|_| self.active = self.active.saturating_add(1))
            .inspect_err(|_| self.slots.release_id(slot))
    }

    /// Starts to drain a QP that was created through [`Drains::track`].
    pub(crate) fn add(&mut self, qp: Arc<Qp>, lane: u16, role: Role) {
        let is_active = matches!(role, Role::Tx { .. });
        self.active = self.active.saturating_sub(is_active.into());
        let machine = Machine::new(qp.has_started(), now_ms());
        let mut drain = Drain {
            qp,
            lane,
            role,
            machine,
        };
        drain.stop();
        self.in_use = self.in_use.saturating_sub(1);
        // `track` has reserved the room.
        let _ = self.list.push_within_capacity(drain);
    }

    /// Takes each QP a step further, and destroys those that have drained while `may_destroy`
    /// allows. Returns when to call again, or `NEVER` if only NAPI or an event is awaited.
    pub(crate) fn advance(
        &mut self,
        datapath: &Datapath,
        srq_ref: Option<&SrqRef>,
        now: Millis,
        mut may_destroy: impl FnMut() -> bool,
    ) -> Millis {
        let mut next = NEVER;
        let bit = |lane: u16| 1u64.wrapping_shl(lane.into());
        let flushed = datapath
            .lanes()
            .filter(|&lane| datapath.has_flushed_receives(lane));
        let flushed_lanes = flushed.fold(0, |lanes, lane| lanes | bit(lane));
        let mut lanes_to_flush = 0;

        self.list.retain(|drain| {
            drain.flush(datapath, now);
            if flushed_lanes & bit(drain.lane) != 0 && drain.machine.napi_is_idle() {
                lanes_to_flush |= bit(drain.lane);
            }
            next = next.min(drain.machine.deadline(now).unwrap_or(NEVER));
            let is_over = drain.machine.is_done() && may_destroy();
            if is_over {
                drain.write_off(datapath, srq_ref, Counter::DropExpired);
                drain.vacate(datapath, &mut self.slots);
            }
            !is_over
        });

        for lane in ones(lanes_to_flush).map(|lane| lane as u16) {
            let own = OWN_RQ_SIZE.saturating_mul(datapath.own_rqs(lane).len() as u32);
            datapath.flush_receives(lane, srq_ref.map_or(own, |srq_ref| srq_ref.srq.count()));
        }
        next
    }

    /// Drains and destroys all remaining QPs, sleeping until each is flushed or has timed out. Call
    /// this only after the datapath is unpublished, since it polls the receive CQs in place of
    /// NAPI.
    pub(crate) fn finish(&mut self, datapath: &Datapath, srq_ref: Option<&SrqRef>) {
        loop {
            let mut is_flushed = true;
            for drain in self.list.iter_mut() {
                if let Role::Tx { requeue_to, .. } = &mut drain.role {
                    *requeue_to = None;
                }
                drain.flush(datapath, now_ms());
                is_flushed &= !drain.machine.is_flushing();
            }
            if let Some(srq_ref) = srq_ref {
                return_buffers(datapath, srq_ref);
            }
            if is_flushed {
                break;
            }
            fsleep(Delta::from_millis(1));
        }
        for cell in datapath.lanes().flat_map(|lane| datapath.own_rqs(lane)) {
            if let Some(own) = cell.get(ReadSection::new(&rcu::read_lock())) {
                discard_receives(&own.recv_cq, &datapath.shared);
            }
        }
        for drain in self.list.drain_all() {
            drain.write_off(datapath, srq_ref, Counter::DropLinkDown);
        }
    }
}

/// Discards the receive CQEs that NAPI has left on the SRQ's CQs, so that their buffers go back to
/// the SRQ. The port's other interfaces still need them.
fn return_buffers(datapath: &Datapath, srq_ref: &SrqRef) {
    for recv_cq in datapath.lanes().filter_map(|lane| datapath.srq_cq(lane)) {
        let polled = discard_receives(recv_cq, &datapath.shared);
        if recv_cq.has_lost_cq() {
            return srq_ref.give_up();
        }
        if polled.needs_repair {
            srq_ref.want_buffers(true);
        }
    }
    if datapath.take_starved() {
        srq_ref.want_buffers(true);
    }
}
