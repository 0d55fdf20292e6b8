// SPDX-License-Identifier: GPL-2.0

//! The end of an RC queue pair, without ever waiting for it.
//!
//! It is moved to the error state. Its sends are flushed, and are sent again by another route. Once
//! it has left the SRQ, NAPI handles its last receives, which destroying it would throw away with
//! their buffers. Then it is destroyed, and only that frees memory which never came back.

use super::{
    hardware::OWN_BUFFERS,
    pass::{Pass, POLL_INTERVAL, RETRY_INTERVAL},
    shared_queue::Lease,
};
use crate::{
    datapath::{discard_receives, Destination, Link, Sender, MAX_CONNECTIONS},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::Millis;
use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{rcu, Arc},
    time::{delay::fsleep, Delta},
};
use rdma::Qp;
use sync_ext::{now_ms, ones, ReadSection};

/// How long the adapter gets to flush a queue pair.
const FLUSH_LIMIT: Millis = 500;

/// With this many waiting to be destroyed, no more are made.
const MAX_DRAINS: usize = MAX_CONNECTIONS;

/// With this many queue pairs in use, the rest are kept for peers that have none.
const PLENTY: usize = MAX_CONNECTIONS / 2;

pub(super) enum Role {
    Sender {
        sender: KBox<Sender>,
        /// Where its unsent packets go, unless they are to be dropped.
        requeue_to: Option<Arc<Destination>>,
    },
    RecvCq {
        /// Its place among its lane's own receivers, if it has one.
        place: Option<usize>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Flushing,
    /// The adapter has finished with it.
    Flushed,
    /// NAPI has been asked for its last receives.
    Polling,
    Done,
}

struct Drain {
    qp: Arc<Qp>,
    lane: u16,
    role: Role,
    stage: Stage,
    deadline: Millis,
    /// It is destroyed while it may still hold buffers of the SRQ.
    may_hold_buffers: bool,
}

impl Drain {
    fn flush(&mut self, link: &Link, now: Millis) {
        if self.stage == Stage::Running && self.qp.modify_to_err().is_ok() {
            self.stage = Stage::Flushing;
        }
        if !matches!(self.stage, Stage::Running | Stage::Flushing) {
            return;
        }
        let statistics = &link.common.statistics;
        // A failed completion queue reports nothing more.
        let is_mute = self.qp.has_lost_cq();
        let mut is_flushed =
            self.stage == Stage::Flushing && (!self.qp.uses_srq() || self.qp.last_wqe_reached());
        if let Role::Sender { sender, requeue_to } = &mut self.role {
            sender.pipe.reap(statistics);
            let has_all = sender.pipe.is_settled();
            is_flushed &= has_all || is_mute;
            if let Some(to) = requeue_to.take_if(|_| has_all || is_mute || now >= self.deadline) {
                link.with_way(&to, self.lane, |way, burst| way.requeue(sender, &to, burst));
            }
        }
        if is_flushed || now >= self.deadline {
            statistics.add(Counter::DrainTimeout, (!is_flushed && !is_mute).into());
            self.may_hold_buffers = self.qp.uses_srq() && !self.qp.last_wqe_reached();
            self.stage = Stage::Flushed;
        }
    }

    /// Counts what is lost with it.
    fn write_off(&self, link: &Link, lease: Option<&Lease>, loss: Counter) {
        if let Some(lease) = lease.filter(|_| self.may_hold_buffers) {
            lease.doubt_buffers();
        }
        let statistics = &link.common.statistics;
        // Only now, since the queue pair's own failure may be reported first. The session counts a
        // lane's completion queue.
        let has_own_cq = !matches!(self.role, Role::RecvCq { place: None });
        if has_own_cq && self.qp.has_lost_send_cq() {
            statistics.count(Counter::CqError);
        }
        if let Role::Sender { sender, .. } = &self.role {
            statistics.add(loss, sender.pipe.stranded());
        }
    }

    /// Frees its slot or its place for another.
    fn vacate(&self, link: &Link, slots: &mut IdPool) {
        match self.role {
            Role::Sender { ref sender, .. } => slots.release_id(sender.slot),
            Role::RecvCq { place } => {
                link.inlets.remove(&self.qp.key());
                if let Some(cell) = place.and_then(|place| link.own_receivers(self.lane).get(place))
                {
                    drop(cell.replace(None));
                }
            }
        }
    }
}

/// Keeps count of a session's RC queue pairs, so that ending one never has to allocate.
pub(super) struct Drains {
    list: KVVec<Drain>,
    /// The queue pairs that are in use. `list` has room for them all.
    in_use: usize,
    slots: IdPool,
}

impl Drains {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            list: KVVec::new(),
            in_use: 0,
            slots: IdPool::with_capacity(MAX_CONNECTIONS, GFP_KERNEL)?,
        })
    }

    /// How many queue pairs are in use, in both directions.
    pub(super) fn in_use(&self) -> usize {
        self.in_use
    }

    pub(super) fn has_plenty(&self) -> bool {
        self.in_use >= PLENTY
    }

    /// Has `create` make a queue pair, which must end with [`Drains::add`].
    pub(super) fn track<T>(&mut self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.list.len() >= MAX_DRAINS {
            return Err(ENOSPC);
        }
        let in_use = self.in_use.saturating_add(1);
        self.list.reserve(in_use, GFP_KERNEL)?;
        create().inspect(|_| self.in_use = in_use)
    }

    /// The same for one that sends, which is given a slot. `ENOSPC` means that there is none.
    pub(super) fn track_sender(
        &mut self,
        create: impl FnOnce(usize) -> Result<KBox<Sender>>,
    ) -> Result<KBox<Sender>> {
        let slot = self.slots.find_unused_id(0).ok_or(ENOSPC)?.acquire();
        self.track(|| create(slot))
            .inspect_err(|_| self.slots.release_id(slot))
    }

    pub(super) fn add(&mut self, qp: Arc<Qp>, lane: u16, role: Role) {
        let stage = match qp.has_started() {
            // A failure is tried again.
            true => qp
                .modify_to_err()
                .map_or(Stage::Running, |()| Stage::Flushing),
            false => Stage::Done,
        };
        let deadline = now_ms().saturating_add(FLUSH_LIMIT);
        self.in_use = self.in_use.saturating_sub(1);
        // `track` has made room.
        let _ = self.list.push_within_capacity(Drain {
            qp,
            lane,
            role,
            stage,
            deadline,
            may_hold_buffers: false,
        });
    }

    pub(super) fn advance(pass: &mut Pass<'_>) {
        let link = pass.link;
        let bit = |lane: u16| 1u64.wrapping_shl(lane.into());
        let flushed = link.lanes().filter(|&lane| link.has_flushed_receives(lane));
        let flushed_lanes = flushed.fold(0, |lanes, lane| lanes | bit(lane));
        let mut lanes_to_flush = 0;

        let mut list = mem::take(&mut pass.drains.list);
        list.retain(|drain| {
            drain.flush(link, pass.now);
            match drain.stage {
                Stage::Flushed if flushed_lanes & bit(drain.lane) != 0 => {
                    lanes_to_flush |= bit(drain.lane);
                    drain.stage = Stage::Polling;
                }
                Stage::Polling if flushed_lanes & bit(drain.lane) != 0 => drain.stage = Stage::Done,
                Stage::Running => pass.wake_after(RETRY_INTERVAL),
                Stage::Flushing => pass.wake_after(POLL_INTERVAL),
                _ => {}
            }
            let is_over = drain.stage == Stage::Done && pass.spend_effort();
            if is_over {
                drain.write_off(link, pass.lease, Counter::DropExpired);
                drain.vacate(link, &mut pass.drains.slots);
            }
            !is_over
        });
        pass.drains.list = list;

        for lane in ones(lanes_to_flush).map(|lane| lane as u16) {
            let own = OWN_BUFFERS.saturating_mul(link.own_receivers(lane).len() as u32);
            link.flush_receives(lane, pass.lease.map_or(own, |lease| lease.srq.count()));
        }
    }

    /// Ends them all, once the link is no longer published.
    pub(super) fn finish(&mut self, link: &Link, lease: Option<&Lease>) {
        loop {
            let mut is_flushed = true;
            for drain in self.list.iter_mut() {
                if let Role::Sender { requeue_to, .. } = &mut drain.role {
                    *requeue_to = None;
                }
                drain.flush(link, now_ms());
                is_flushed &= !matches!(drain.stage, Stage::Running | Stage::Flushing);
            }
            if let Some(lease) = lease {
                return_buffers(link, lease);
            }
            if is_flushed {
                break;
            }
            fsleep(Delta::from_millis(1));
        }
        for cell in link.lanes().flat_map(|lane| link.own_receivers(lane)) {
            if let Some(own) = cell.get(ReadSection::new(&rcu::read_lock())) {
                discard_receives(&own.recv_cq, &link.common);
            }
        }
        for drain in self.list.drain_all() {
            drain.write_off(link, lease, Counter::DropLinkDown);
        }
    }
}

/// Throws away the receives that NAPI has left, since other interfaces still need their buffers.
fn return_buffers(link: &Link, lease: &Lease) {
    for recv_cq in link.lanes().filter_map(|lane| link.shared_receiver(lane)) {
        let polled = discard_receives(recv_cq, &link.common);
        if recv_cq.has_lost_cq() {
            return lease.give_up();
        }
        if polled.needs_repair {
            lease.want_buffers(true);
        }
    }
    if link.take_starved() {
        lease.want_buffers(true);
    }
}
