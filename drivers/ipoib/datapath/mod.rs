// SPDX-License-Identifier: GPL-2.0

//! All that the packet path uses while an interface is up. It is published under RCU.

mod neigh;
mod reap;
mod rx;
mod tx;

pub(crate) use neigh::{Neigh, NeighEvents, NeighTable};
pub(crate) use rx::{discard_receives, OwnRq, RcRx};
pub(crate) use tx::{NeighTx, Packet, RcTx, TxCtx, TxRing, UdRing, UdRoute, UdTxHealth};

use crate::{shared::Shared, stats::Counter};
use ipoib_proto::wire::{Gid, LinkAddress, Pkey};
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
/// An SRQ, or a QP's own receive queue, with such buffers.
pub(crate) type RecvQueue = rdma::RecvQueue<net::PagePool>;

/// The most connections in each direction.
pub(crate) const MAX_CONNECTIONS: usize = PendingSet::CAPACITY;
/// Beyond this many peers, the worker forgets the least recently used.
pub(crate) const MAX_PEERS: usize = 16384;
pub(crate) const MAX_GROUPS: usize = 4096;

/// What packets may add to the tables before the worker has made room.
const PEER_TABLE_SIZE: usize = MAX_PEERS + MAX_PEERS / 4;
const ON_DEMAND_GROUPS: usize = MAX_GROUPS - MAX_GROUPS / 4;

/// A transmit queue and a NAPI instance, whose completion queues share an interrupt vector.
pub(super) struct Lane {
    /// The destination of each of the lane's connections, by slot.
    pub(super) slots: TxCell<KVVec<Option<Arc<Neigh>>>>,
    /// The connections whose doorbell waits for the end of the burst.
    pub(super) deferred: PendingSet,
    pub(super) has_deferred_datagrams: InlineAtomic<bool>,
    /// Its transmit queue is stopped because the port's memory is scarce.
    pub(super) is_throttled: InlineAtomic<bool>,
    /// The connections that may have packets outstanding.
    pub(super) busy: PendingSet,
    pub(super) handoff: Pin<KBox<Handoff>>,
    /// The lane's completion queue on the SRQ.
    pub(super) recv_cq: Option<RecvCq>,
    /// With no SRQ: a place for each connection that the lane may accept.
    pub(super) own_rqs: KVec<RcuCell<OwnRq>>,
    /// Which of those is polled first.
    pub(super) rotation: InlineAtomic<usize>,
    /// The worker waits until NAPI has handled this many completions, or all that there are.
    pub(super) owed: InlineAtomic<u32>,
}

/// The receive queues of a new link.
pub(crate) struct RecvCqs {
    pub(crate) datagrams: RecvCq,
    /// One for each lane, or none.
    pub(crate) srq_cqs: KVec<RecvCq>,
    /// For each lane, how many connections may have a receive queue of their own.
    pub(crate) own_per_lane: usize,
}

#[pin_data]
pub(crate) struct Datapath {
    pub(crate) shared: Arc<Shared>,
    pub(crate) address: LinkAddress,
    pub(crate) pkey: Pkey,
    pub(crate) broadcast: Gid,
    ud_mtu: InlineAtomic<u32>,
    lanes: KVec<Lane>,
    pub(crate) datagrams: OwnRq,
    /// A receive queue could not be refilled in the softirq.
    pub(super) is_starved: InlineAtomic<bool>,
    pub(crate) reap_pending: ReapPending,
    #[pin]
    pub(crate) peers: NeighTable,
    #[pin]
    pub(crate) groups: NeighTable,
    #[pin]
    pub(crate) rc_rxs: RcuTable<RcRx>,
    #[pin]
    pub(crate) ud_tx: SpinLockBh<UdTx>,
    #[pin]
    pub(crate) pmtu_queue: PmtuQueue,
}

impl Lane {
    fn new(shared: &Shared, index: u16, recv_cqs: &RecvCqs) -> Result<Self> {
        let slots = KVVec::from_elem(None, MAX_CONNECTIONS, GFP_KERNEL)?;
        let mut own_rqs = KVec::with_capacity(recv_cqs.own_per_lane, GFP_KERNEL)?;
        for _ in 0..recv_cqs.own_per_lane {
            own_rqs.push(RcuCell::empty(), GFP_KERNEL)?;
        }
        Ok(Self {
            slots: TxCell::new(&shared.device, index, slots).ok_or(EINVAL)?,
            deferred: PendingSet::empty(),
            has_deferred_datagrams: InlineAtomic::new(false),
            is_throttled: InlineAtomic::new(false),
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
        let mut lanes = KVec::with_capacity(shared.lanes().into(), GFP_KERNEL)?;
        for index in 0..shared.lanes() {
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
                reap_pending: ReapPending::new(),
                peers <- NeighTable::new(PEER_TABLE_SIZE, PEER_TABLE_SIZE),
                groups <- NeighTable::new(MAX_GROUPS, ON_DEMAND_GROUPS),
                // Those that are open, and as many that are draining.
                rc_rxs <- RcuTable::new(2 * MAX_CONNECTIONS),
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

    /// The largest IP packet that goes by UD. It is known before any route is.
    #[inline]
    pub(crate) fn ud_mtu(&self) -> u32 {
        self.ud_mtu.load(Relaxed)
    }

    pub(crate) fn set_ud_mtu(&self, mtu: u32) {
        self.ud_mtu.store(mtu, Relaxed);
    }

    /// Takes a lane's transmit lock, for something other than a packet from the stack.
    #[inline]
    pub(super) fn with_tx_ctx<R>(
        &self,
        lane: u16,
        locked: impl FnOnce(&TxCtx<'_>) -> Option<R>,
    ) -> Option<R> {
        self.shared.device.with_tx_lock(lane, |queue| {
            let ctx = TxCtx::new(self, queue, false)?;
            let result = locked(&ctx);
            ctx.finish();
            result
        })?
    }
}

/// The worker's side.
impl Datapath {
    pub(crate) fn with_tx<R>(
        &self,
        to: &Neigh,
        lane: u16,
        locked: impl FnOnce(&mut NeighTx, &TxCtx<'_>) -> R,
    ) -> Option<R> {
        self.with_tx_ctx(lane, |ctx| Some(locked(&mut *to.tx(ctx.queue)?, ctx)))
    }

    /// How many packets the stack has sent to a destination.
    pub(crate) fn packets_for(&self, to: &Neigh) -> u64 {
        let counts = self
            .lanes()
            .filter_map(|lane| self.with_tx(to, lane, |tx, _| tx.packets()));
        counts.fold(0, u64::wrapping_add)
    }

    /// Gives a lane a connection. Whatever comes back must be closed by the caller.
    pub(crate) fn attach(
        &self,
        to: &Arc<Neigh>,
        lane: u16,
        rc_tx: KBox<RcTx>,
    ) -> Option<KBox<RcTx>> {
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

    /// Forgets a destination that has no connection. A packet that came just now makes a new one.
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

    /// Drops a destination's packets, and counts them under `cause`.
    pub(crate) fn purge(&self, neigh: &Neigh, cause: Counter) {
        for lane in self.lanes() {
            self.with_tx(neigh, lane, |tx, ctx| {
                tx.take_backlog().purge(cause, ctx.stats())
            });
        }
    }

    /// Reaps the sends that raised no interrupt, and notices those that do not complete.
    pub(crate) fn reap_tick(&self) {
        let mut is_busy = self.reap_pending.begin_tick();
        for lane in self.lanes() {
            self.with_tx_ctx(lane, |ctx| {
                ctx.drain(&ctx.lane.busy, |tx, to| tx.complete(true, to, ctx));
                ctx.unthrottle();
                is_busy |= !ctx.lane.busy.is_empty();
                Some(())
            });
        }
        is_busy |= self.ud_tx.lock().reap_tick(&self.shared);
        if !is_busy {
            self.reap_pending.clear();
        }
    }

    /// Follows the UD queue pair's return from the SQE state.
    pub(crate) fn resume_datagrams(&self) {
        let mut ud_tx = self.ud_tx.lock();
        ud_tx.resume(&self.shared);
        self.reap_pending.set(&self.shared.worker);
    }

    /// Frees what was removed from the tables. Returns whether some of it must wait.
    pub(crate) fn reclaim(&self) -> bool {
        self.peers.reclaim() | self.groups.reclaim() | self.rc_rxs.reclaim()
    }

    /// Whether a receive queue has needed refilling since the last call.
    pub(crate) fn take_starved(&self) -> bool {
        self.is_starved.xchg(false, Full)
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

    /// Has NAPI handle the RC receives that have completed by now, of which there are at most
    /// `depth`. The last such request must be done.
    pub(crate) fn flush_receives(&self, index: u16, depth: u32) {
        if let Some(lane) = self.lane(index) {
            lane.owed.store(depth, Release);
            self.shared.device.napi_schedule_from_task(index);
        }
    }
}
