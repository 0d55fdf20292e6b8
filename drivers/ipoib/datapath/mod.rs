// SPDX-License-Identifier: GPL-2.0

//! The packet path: the state that `ndo_start_xmit` and NAPI use while an interface is up.
//!
//! This file has [`Datapath`], which holds that state, its [`Lane`]s, and the methods through which
//! the control path's worker reads and changes it. [`tx`] sends, [`rx`] has the NAPI poll,
//! [`neigh`] has the tables of peers and multicast groups, [`gso`] has the messages that are
//! GSO packets, and [`reap`] tells the worker when the send CQs need polling.

mod gso;
mod neigh;
mod reap;
mod rx;
mod tx;

pub(crate) use neigh::{Neigh, NeighEvents, NeighTable};
pub(crate) use rx::{discard_receives, OwnRq, RcRx};
pub(crate) use tx::{NeighTx, Packet, RcTx, TxCtx, TxRing, UdRing, UdRoute, UdTxHealth};

use crate::{
    shared::{ReadySet, Shared},
    stats::Counter,
};
use ipoib_proto::{
    backpressure::Sharing,
    wire::{Features, Gid, LinkAddress, Pkey},
    Millis,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Full, Relaxed, Release},
        Arc,
    },
};
use net::TxCell;
use reap::ReapPending;
use sync_ext::{new_spinlock_bh, InlineAtomic, PendingSet, RcuCell, RcuTable, SpinLockBh};
use tx::{Handoff, PmtuQueue, UdTx};

/// A receive CQ whose buffers come from page pools.
pub(crate) type RecvCq = rdma::RecvCq<net::PagePool>;
/// An SRQ, or a QP's own receive queue, whose buffers come from page pools.
pub(crate) type RecvQueue = rdma::RecvQueue<net::PagePool>;

/// The most RC connections that an interface may open.
pub(crate) const MAX_ACTIVE: usize = PendingSet::CAPACITY;
/// The most that it accepts: all lanes of 2,048 hosts, and one each for 4,096 more.
pub(crate) const MAX_PASSIVE: usize = ReadySet::CAPACITY;
/// While this many QPs wait to be destroyed, no new ones are created.
pub(crate) const MAX_DRAINS: usize = 4096;
/// Beyond this many peers, the worker forgets the least recently used.
pub(crate) const MAX_PEERS: usize = 16384;
/// The capacity of the table of multicast groups.
pub(crate) const MAX_GROUPS: usize = 4096;

/// The most peers that packets may add to the table before the worker has evicted some.
const PEER_TABLE_SIZE: usize = ReadySet::CAPACITY;
/// The most groups that packets may add. The rest of the table is kept for groups that the host
/// listens to.
const ON_DEMAND_GROUPS: usize = MAX_GROUPS - MAX_GROUPS / 4;

/// A lane: one transmit queue with its NAPI instance and its CQs, which share an interrupt vector.
///
/// Each lane opens its own RC connection to a peer, so that lanes send without a common lock. The
/// [`Datapath`] owns its lanes. The lane's transmit lock guards `slots` and `sharing`, and is held
/// to change the other transmit fields. The receive fields are used by the lane's NAPI poll, and
/// the worker reaches them through RCU or atomics.
#[repr(align(64))]
pub(super) struct Lane {
    /// The neighbour of each of the lane's connections, indexed by [`RcTx::slot`].
    pub(super) slots: TxCell<KVVec<Option<Arc<Neigh>>>>,
    /// The slots of the connections whose doorbell is deferred to the end of the `xmit_more` batch.
    pub(super) deferred: PendingSet,
    /// The UD QP's doorbell is deferred to the end of the batch.
    pub(super) has_deferred_datagrams: InlineAtomic<bool>,
    /// Which destinations use the transmit queue.
    pub(super) sharing: TxCell<Sharing>,
    /// The destination that `sharing` was last told is ready, or 0. Most packets only compare this.
    pub(super) last_ready: InlineAtomic<usize>,
    /// The transmit queue is stopped for a full connection, or because the port's memory budget is
    /// running out.
    pub(super) is_throttled: InlineAtomic<bool>,
    /// [`Datapath::wake_early`] should wake the transmit queue.
    wakes_early: InlineAtomic<bool>,
    /// The slots of the connections that may have sends outstanding. The reap tick polls these.
    pub(super) busy: PendingSet,
    /// The packets that other lanes have queued for this lane's connections.
    pub(super) handoff: Pin<KBox<Handoff>>,
    /// The lane's CQ for RC receives from the SRQ, if there is an SRQ.
    pub(super) recv_cq: Option<RecvCq>,
    /// If there is no SRQ, one cell for the receive queue of each connection that the lane may
    /// accept.
    pub(super) own_rqs: KVec<RcuCell<OwnRq>>,
    /// The index in `own_rqs` at which the latest poll began.
    pub(super) rotation: InlineAtomic<usize>,
    /// How many more RC receive CQEs NAPI must handle for [`Datapath::flush_receives`]. NAPI sets
    /// this to zero early if it empties the CQs. The worker waits for zero.
    pub(super) owed: InlineAtomic<u32>,
}

/// The receive CQs that the control path passes to [`Datapath::new`].
pub(crate) struct RecvCqs {
    /// The UD QP's receive CQ.
    pub(crate) datagrams: RecvCq,
    /// One CQ on the SRQ for each lane. Empty if there is no SRQ.
    pub(crate) srq_cqs: KVec<RecvCq>,
    /// For each lane, how many connections may have a receive queue of their own.
    pub(crate) own_per_lane: usize,
}

/// The packet path's state for one session. A session is the time from bringing an interface up
/// until it goes down or a fault makes the driver rebuild its queues.
///
/// The control path's `Session` creates the `Datapath` and publishes it under RCU, where
/// `ndo_start_xmit` and NAPI find it. No single lock guards it: each [`Lane`] has its transmit
/// lock, and `ud_tx`, `pmtu_queue` and the tables have their own locks, which nest inside a
/// transmit lock.
#[pin_data]
pub(crate) struct Datapath {
    pub(crate) shared: Arc<Shared>,
    pub(crate) address: LinkAddress,
    pub(crate) pkey: Pkey,
    pub(crate) broadcast: Gid,
    ud_mtu: InlineAtomic<u32>,
    /// One for each of the netdev's queues, even if it is not in use, so that `ethtool -L` need not
    /// close any connection.
    lanes: KVec<Lane>,
    /// The UD QP's receive queue.
    pub(crate) datagrams: OwnRq,
    /// A receive queue could not be refilled in the softirq.
    pub(super) is_starved: InlineAtomic<bool>,
    /// A connection's own receive queue has been flushed.
    pub(super) has_flushed_rq: InlineAtomic<bool>,
    /// When the latest reap tick began, which is as good a clock as `Lane::sharing` needs.
    pub(super) ticked_at: InlineAtomic<Millis>,
    /// Whether the worker must run reap ticks.
    pub(crate) reap_pending: ReapPending,
    /// A lane has asked for [`Datapath::wake_early`].
    has_early_wake: InlineAtomic<bool>,
    /// The unicast neighbours.
    #[pin]
    pub(crate) peers: NeighTable,
    /// The multicast neighbours.
    #[pin]
    pub(crate) groups: NeighTable,
    /// The connections that peers have opened, by QP.
    #[pin]
    pub(crate) rc_rxs: RcuTable<RcRx>,
    #[pin]
    pub(crate) ud_tx: SpinLockBh<UdTx>,
    #[pin]
    pub(crate) pmtu_queue: PmtuQueue,
}

impl Lane {
    fn new(shared: &Shared, index: u16, recv_cqs: &RecvCqs) -> Result<Self> {
        let slots = KVVec::from_elem(None, MAX_ACTIVE, GFP_KERNEL)?;
        let mut own_rqs = KVec::with_capacity(recv_cqs.own_per_lane, GFP_KERNEL)?;
        for _ in 0..recv_cqs.own_per_lane {
            own_rqs.push(RcuCell::empty(), GFP_KERNEL)?;
        }
        Ok(Self {
            slots: TxCell::new(&shared.device, index, slots).ok_or(EINVAL)?,
            deferred: PendingSet::empty(),
            has_deferred_datagrams: InlineAtomic::new(false),
            sharing: TxCell::new(&shared.device, index, Sharing::default()).ok_or(EINVAL)?,
            last_ready: InlineAtomic::new(0),
            is_throttled: InlineAtomic::new(false),
            wakes_early: InlineAtomic::new(false),
            busy: PendingSet::empty(),
            handoff: KBox::pin_init(Handoff::new(&shared.budget), GFP_KERNEL)?,
            recv_cq: recv_cqs.srq_cqs.get(usize::from(index)).cloned(),
            own_rqs,
            rotation: InlineAtomic::new(0),
            owed: InlineAtomic::new(0),
        })
    }
}

impl Datapath {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        address: LinkAddress,
        pkey: Pkey,
        broadcast: Gid,
        recv_cqs: RecvCqs,
    ) -> Result<Arc<Self>> {
        let mut lanes = KVec::with_capacity(shared.device.queues().into(), GFP_KERNEL)?;
        for index in 0..shared.device.queues() {
            lanes.push(Lane::new(shared, index, &recv_cqs)?, GFP_KERNEL)?;
        }
        Arc::try_pin_init(
            try_pin_init!(Self {
                shared: shared.clone(),
                address,
                pkey,
                broadcast,
                ud_mtu: InlineAtomic::new(0),
                lanes,
                datagrams: OwnRq::new(recv_cqs.datagrams),
                is_starved: InlineAtomic::new(false),
                has_flushed_rq: InlineAtomic::new(false),
                ticked_at: InlineAtomic::new(0),
                reap_pending: ReapPending::new(),
                has_early_wake: InlineAtomic::new(false),
                peers <- NeighTable::new(PEER_TABLE_SIZE, PEER_TABLE_SIZE),
                groups <- NeighTable::new(MAX_GROUPS, ON_DEMAND_GROUPS),
                rc_rxs <- RcuTable::new(MAX_PASSIVE + MAX_DRAINS),
                ud_tx <- new_spinlock_bh!(UdTx::new(&shared.budget)),
                pmtu_queue <- PmtuQueue::new(&shared.budget),
            }),
            GFP_KERNEL,
        )
    }

    #[inline]
    pub(super) fn lane(&self, index: u16) -> Option<&Lane> {
        self.lanes.get(usize::from(index))
    }

    pub(crate) fn lanes(&self) -> core::ops::Range<u16> {
        0..self.lanes.len() as u16
    }

    #[inline]
    pub(super) fn table(&self, address: &LinkAddress) -> &NeighTable {
        match address.is_multicast() {
            true => &self.groups,
            false => &self.peers,
        }
    }

    /// The largest IP packet that can be sent by UD. The worker sets this before it gives any
    /// neighbour a UD route.
    #[inline]
    pub(crate) fn ud_mtu(&self) -> u32 {
        self.ud_mtu.load(Relaxed)
    }

    pub(crate) fn set_ud_mtu(&self, mtu: u32) {
        self.ud_mtu.store(mtu, Relaxed);
    }

    /// Runs `locked` under a lane's transmit lock, and then rings any deferred doorbells.
    ///
    /// This is for NAPI and the worker. In `ndo_start_xmit` the stack holds the lock already.
    #[inline]
    pub(super) fn with_tx_ctx<R>(
        &self,
        lane: u16,
        locked: impl FnOnce(&TxCtx<'_>) -> Option<R>,
    ) -> Option<R> {
        self.shared.device.with_tx_lock(lane, |queue| {
            let ctx = TxCtx::new(self, queue, None)?;
            let result = locked(&ctx);
            ctx.finish();
            result
        })?
    }
}

/// The methods that the control path calls, with the control mutex held.
impl Datapath {
    /// Runs `locked` on a neighbour's state for `lane`, under that lane's transmit lock.
    pub(crate) fn with_tx<R>(
        &self,
        to: &Neigh,
        lane: u16,
        locked: impl FnOnce(&mut NeighTx, &TxCtx<'_>) -> R,
    ) -> Option<R> {
        self.with_tx_ctx(lane, |ctx| Some(locked(&mut *to.tx(ctx.queue)?, ctx)))
    }

    /// Has the worker told that `peer` is alive, if it is a neighbour.
    pub(crate) fn note_heard(&self, peer: &LinkAddress) {
        self.with_tx_ctx(0, |ctx| {
            let neigh = self.peers.get(peer, ctx.queue.section())?;
            neigh.notify_worker(NeighEvents::HEARD, &self.shared);
            Some(())
        });
    }

    /// How many packets the stack has sent to a neighbour, over all lanes.
    pub(crate) fn packets_for(&self, to: &Neigh) -> u64 {
        let counts = self
            .lanes()
            .filter_map(|lane| self.with_tx(to, lane, |tx, _| tx.packets()));
        counts.fold(0, u64::wrapping_add)
    }

    /// Gives `lane` an established connection to the neighbour `to`.
    ///
    /// Returns the connection that this replaces, or `rc_tx` itself if it could not be attached.
    /// The caller must close the returned connection.
    pub(crate) fn attach(
        &self,
        to: &Arc<Neigh>,
        lane: u16,
        rc_tx: KBox<RcTx>,
    ) -> Option<KBox<RcTx>> {
        to.set_takes_gso(rc_tx.features.has(Features::GSO));
        let mut spare = Some(rc_tx);
        self.with_tx_ctx(lane, |ctx| {
            let mut tx = to.tx(ctx.queue)?;
            *ctx.lane
                .slots
                .get(ctx.queue)?
                .get_mut(spare.as_ref()?.slot)? = Some(to.clone());
            spare = tx.attach(spare.take()?);
            Some(())
        });
        spare
    }

    /// Takes `lane`'s connection to the neighbour `to` out of the packet path.
    pub(crate) fn detach(&self, to: &Neigh, lane: u16) -> Option<KBox<RcTx>> {
        self.with_tx_ctx(lane, |ctx| {
            let mut slots = ctx.lane.slots.get(ctx.queue)?;
            let rc_tx = to.tx(ctx.queue)?.detach(to, ctx)?;
            if let Some(slot) = slots.get_mut(rc_tx.slot) {
                *slot = None;
            }
            Some(rc_tx)
        })
    }

    /// Removes a neighbour that has no connection from its table.
    ///
    /// A packet may have entered the backlog since the worker chose to remove the neighbour. Such a
    /// packet is submitted again, which creates a new entry.
    pub(crate) fn retire(&self, neigh: &Neigh) {
        self.table(&neigh.address).remove(neigh);
        for lane in self.lanes() {
            self.with_tx_ctx(lane, |ctx| {
                let mut backlog = neigh.tx(ctx.queue)?.take_backlog();
                while let Some((packet, ())) = backlog.pop() {
                    if let Err(reason) = ctx.resubmit(&neigh.address, packet) {
                        self.shared.stats.count(reason);
                    }
                }
                Some(())
            });
        }
    }

    /// Drops the packets in a neighbour's backlogs, and counts them under `cause`.
    pub(crate) fn purge(&self, neigh: &Neigh, cause: Counter) {
        for lane in self.lanes() {
            self.with_tx(neigh, lane, |tx, ctx| {
                tx.take_backlog().purge(cause, ctx.stats())
            });
        }
    }

    /// Runs one reap tick: polls the send CQs for completions that raised no interrupt, and notices
    /// send queues that make no progress.
    pub(crate) fn reap_tick(&self, now: Millis) {
        self.ticked_at.store(now, Relaxed);
        let mut is_busy = self.reap_pending.begin_tick();
        for lane in self.lanes() {
            self.with_tx_ctx(lane, |ctx| {
                ctx.lane.last_ready.store(0, Relaxed);
                let mut wakes = true;
                ctx.drain(&ctx.lane.busy, |tx, to| wakes &= tx.complete(true, to, ctx));
                if wakes {
                    ctx.unthrottle();
                }
                is_busy |= !ctx.lane.busy.is_empty();
                Some(())
            });
        }
        is_busy |= self.ud_tx.lock().reap_tick(&self.shared);
        if !is_busy {
            self.reap_pending.clear();
        }
    }

    /// Whether a lane has asked for [`Datapath::wake_early`].
    pub(crate) fn has_early_wake(&self) -> bool {
        self.has_early_wake.load(Relaxed)
    }

    /// Wakes the transmit queues that should not wait for a completion.
    pub(crate) fn wake_early(&self) {
        self.has_early_wake.xchg(false, Full);
        for lane in self.lanes() {
            self.with_tx_ctx(lane, |ctx| {
                ctx.lane.wakes_early.load(Relaxed).then(|| {
                    ctx.lane.wakes_early.store(false, Relaxed);
                    ctx.unthrottle();
                })
            });
        }
    }

    /// Resumes sending by UD, after the worker has recovered the UD QP from the SQE state.
    pub(crate) fn resume_datagrams(&self) {
        let mut ud_tx = self.ud_tx.lock();
        ud_tx.resume(&self.shared);
        self.reap_pending.set(&self.shared.worker);
    }

    /// Frees the entries that were removed from the tables. Returns whether some must still wait
    /// for an RCU grace period.
    pub(crate) fn reclaim(&self) -> bool {
        self.peers.reclaim() | self.groups.reclaim() | self.rc_rxs.reclaim()
    }

    /// Whether a receive queue has needed refilling since the last call.
    pub(crate) fn take_starved(&self) -> bool {
        self.is_starved.xchg(false, Full)
    }

    /// Whether a connection's own receive queue has been flushed since the last call.
    pub(crate) fn take_flushed_rq(&self) -> bool {
        self.has_flushed_rq.xchg(false, Full)
    }

    pub(crate) fn srq_cq(&self, lane: u16) -> Option<&RecvCq> {
        self.lane(lane)?.recv_cq.as_ref()
    }

    pub(crate) fn own_rqs(&self, lane: u16) -> &[RcuCell<OwnRq>] {
        self.lane(lane).map_or(&[], |lane| &lane.own_rqs)
    }

    /// Whether NAPI has done what [`Datapath::flush_receives`] asked of it.
    pub(crate) fn has_flushed_receives(&self, lane: u16) -> bool {
        self.lane(lane)
            .is_none_or(|lane| lane.owed.load(Acquire) == 0)
    }

    /// Asks a lane's NAPI to handle the RC receives that have completed so far, of which there are
    /// at most `depth`.
    ///
    /// The previous request must have finished: see [`Datapath::has_flushed_receives`].
    pub(crate) fn flush_receives(&self, index: u16, depth: u32) {
        if let Some(lane) = self.lane(index) {
            lane.owed.store(depth, Release);
            self.shared.device.napi_schedule_from_task(index);
        }
    }
}
