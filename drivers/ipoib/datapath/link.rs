// SPDX-License-Identifier: GPL-2.0

//! All that the packet path uses while an interface is up. It is published under RCU.

use super::{
    burst::Burst,
    destination::{Destination, Directory},
    detour::Detour,
    inlet::{Inlet, OwnReceiver},
    outbox::Outbox,
    oversize::Complaints,
    pulse::Pulse,
    sender::Sender,
    way::Way,
    RecvCq,
};
use crate::{common::Common, statistics::Counter};
use ipoib_proto::wire::{Gid, LinkAddress, Pkey};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Full, Relaxed, Release},
        Arc,
    },
};
use net::TxCell;
use sync_ext::{new_spinlock_bh, InlineAtomic, PendingSet, RcuCell, RcuTable, SpinLockBh};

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
    pub(super) slots: TxCell<KVVec<Option<Arc<Destination>>>>,
    /// The connections whose doorbell waits for the end of the burst.
    pub(super) deferred: PendingSet,
    pub(super) has_deferred_datagrams: InlineAtomic<bool>,
    /// Its transmit queue is stopped because the port's memory is scarce.
    pub(super) is_throttled: InlineAtomic<bool>,
    /// The connections that may have packets outstanding.
    pub(super) busy: PendingSet,
    pub(super) detour: Pin<KBox<Detour>>,
    /// The lane's completion queue on the SRQ.
    pub(super) recv_cq: Option<RecvCq>,
    /// With no SRQ: a place for each connection that the lane may accept.
    pub(super) own_receivers: KVec<RcuCell<OwnReceiver>>,
    /// Which of those is polled first.
    pub(super) rotation: InlineAtomic<usize>,
    /// The worker waits until NAPI has handled this many completions, or all that there are.
    pub(super) owed: InlineAtomic<u32>,
}

/// The receive queues of a new link.
pub(crate) struct Receivers {
    pub(crate) datagrams: RecvCq,
    /// One for each lane, or none.
    pub(crate) shared: KVec<RecvCq>,
    /// For each lane, how many connections may have a receive queue of their own.
    pub(crate) own_per_lane: usize,
}

#[pin_data]
pub(crate) struct Link {
    pub(crate) common: Arc<Common>,
    pub(crate) address: LinkAddress,
    pub(crate) pkey: Pkey,
    pub(crate) broadcast: Gid,
    ud_mtu: InlineAtomic<u32>,
    lanes: KVec<Lane>,
    pub(crate) datagrams: OwnReceiver,
    /// A receive queue could not be refilled in the softirq.
    pub(super) is_starved: InlineAtomic<bool>,
    pub(crate) pulse: Pulse,
    #[pin]
    pub(crate) peers: Directory,
    #[pin]
    pub(crate) groups: Directory,
    #[pin]
    pub(crate) inlets: RcuTable<Inlet>,
    #[pin]
    pub(crate) outbox: SpinLockBh<Outbox>,
    #[pin]
    pub(crate) complaints: Complaints,
}

impl Lane {
    fn new(common: &Common, index: u16, receivers: &Receivers) -> Result<Self> {
        let slots = KVVec::from_elem(None, MAX_CONNECTIONS, GFP_KERNEL)?;
        let mut own_receivers = KVec::with_capacity(receivers.own_per_lane, GFP_KERNEL)?;
        for _ in 0..receivers.own_per_lane {
            own_receivers.push(RcuCell::empty(), GFP_KERNEL)?;
        }
        Ok(Self {
            slots: TxCell::new(&common.device, index, slots).ok_or(EINVAL)?,
            deferred: PendingSet::empty(),
            has_deferred_datagrams: InlineAtomic::new(false),
            is_throttled: InlineAtomic::new(false),
            busy: PendingSet::empty(),
            detour: KBox::pin_init(Detour::new(&common.budget), GFP_KERNEL)?,
            recv_cq: receivers.shared.get(usize::from(index)).cloned(),
            own_receivers,
            rotation: InlineAtomic::new(0),
            owed: InlineAtomic::new(0),
        })
    }
}

impl Link {
    pub(crate) fn new(
        common: &Arc<Common>,
        address: LinkAddress,
        pkey: Pkey,
        broadcast: Gid,
        receivers: Receivers,
    ) -> Result<Arc<Self>> {
        let mut lanes = KVec::with_capacity(common.lanes().into(), GFP_KERNEL)?;
        for index in 0..common.lanes() {
            lanes.push(Lane::new(common, index, &receivers)?, GFP_KERNEL)?;
        }
        Arc::try_pin_init(
            try_pin_init!(Self {
                common: common.clone(),
                address,
                pkey,
                broadcast,
                ud_mtu: InlineAtomic::new(0),
                lanes,
                datagrams: OwnReceiver::new(receivers.datagrams),
                is_starved: InlineAtomic::new(false),
                pulse: Pulse::asleep(),
                peers <- Directory::new(PEER_TABLE_SIZE, PEER_TABLE_SIZE),
                groups <- Directory::new(MAX_GROUPS, ON_DEMAND_GROUPS),
                // Those that are open, and as many that are draining.
                inlets <- RcuTable::new(2 * MAX_CONNECTIONS),
                outbox <- new_spinlock_bh!(Outbox::new(&common.budget)),
                complaints <- Complaints::new(&common.budget),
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
    pub(super) fn directory(&self, address: &LinkAddress) -> &Directory {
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
    pub(super) fn with_burst<R>(
        &self,
        lane: u16,
        locked: impl FnOnce(&Burst<'_>) -> Option<R>,
    ) -> Option<R> {
        self.common.device.with_tx_lock(lane, |queue| {
            let burst = Burst::new(self, queue, false)?;
            let result = locked(&burst);
            burst.finish();
            result
        })?
    }
}

/// The worker's side.
impl Link {
    pub(crate) fn with_way<R>(
        &self,
        to: &Destination,
        lane: u16,
        locked: impl FnOnce(&mut Way, &Burst<'_>) -> R,
    ) -> Option<R> {
        self.with_burst(lane, |burst| {
            Some(locked(&mut *to.way(burst.queue)?, burst))
        })
    }

    /// How many packets the stack has sent to a destination.
    pub(crate) fn packets_for(&self, to: &Destination) -> u64 {
        let counts = self
            .lanes()
            .filter_map(|lane| self.with_way(to, lane, |way, _| way.packets()));
        counts.fold(0, u64::wrapping_add)
    }

    /// Gives a lane a connection. Whatever comes back must be closed by the caller.
    pub(crate) fn attach(
        &self,
        to: &Arc<Destination>,
        lane: u16,
        sender: KBox<Sender>,
    ) -> Option<KBox<Sender>> {
        let mut spare = Some(sender);
        self.with_burst(lane, |burst| {
            let mut way = to.way(burst.queue)?;
            *burst
                .lane
                .slots
                .get(burst.queue)?
                .get_mut(spare.as_ref()?.slot)? = Some(to.clone());
            spare = way.attach(spare.take()?);
            Some(())
        });
        spare
    }

    pub(crate) fn detach(&self, to: &Destination, lane: u16) -> Option<KBox<Sender>> {
        self.with_burst(lane, |burst| {
            let mut slots = burst.lane.slots.get(burst.queue)?;
            let sender = to.way(burst.queue)?.detach(to, burst)?;
            if let Some(slot) = slots.get_mut(sender.slot) {
                *slot = None;
            }
            Some(sender)
        })
    }

    /// Forgets a destination that has no connection. A packet that came just now makes a new one.
    pub(crate) fn retire(&self, destination: &Destination) {
        self.directory(&destination.address).remove(destination);
        for lane in self.lanes() {
            self.with_burst(lane, |burst| {
                let mut backlog = destination.way(burst.queue)?.take_backlog();
                while let Some((packet, ())) = backlog.pop() {
                    if let Err(reason) = burst.resubmit(&destination.address, packet) {
                        self.common.statistics.count(reason);
                    }
                }
                Some(())
            });
        }
    }

    /// Drops a destination's packets, and counts them under `cause`.
    pub(crate) fn purge(&self, destination: &Destination, cause: Counter) {
        for lane in self.lanes() {
            self.with_way(destination, lane, |way, burst| {
                way.take_backlog().purge(cause, burst.statistics())
            });
        }
    }

    /// Reaps the sends that raised no interrupt, and notices those that do not complete.
    pub(crate) fn sweep(&self) {
        let mut is_busy = self.pulse.begin_sweep();
        for lane in self.lanes() {
            self.with_burst(lane, |burst| {
                burst.drain(&burst.lane.busy, |way, to| way.complete(true, to, burst));
                burst.unthrottle();
                is_busy |= !burst.lane.busy.is_empty();
                Some(())
            });
        }
        is_busy |= self.outbox.lock().sweep(&self.common);
        if !is_busy {
            self.pulse.sleep();
        }
    }

    /// Follows the UD queue pair's return from the SQE state.
    pub(crate) fn resume_datagrams(&self) {
        let mut outbox = self.outbox.lock();
        outbox.resume(&self.common);
        self.pulse.beat(&self.common.worker);
    }

    /// Frees what was removed from the tables. Returns whether some of it must wait.
    pub(crate) fn reclaim(&self) -> bool {
        self.peers.reclaim() | self.groups.reclaim() | self.inlets.reclaim()
    }

    /// Whether a receive queue has needed refilling since the last call.
    pub(crate) fn take_starved(&self) -> bool {
        self.is_starved.xchg(false, Full)
    }

    pub(crate) fn shared_receiver(&self, lane: u16) -> Option<&RecvCq> {
        self.lane(lane)?.recv_cq.as_ref()
    }

    pub(crate) fn own_receivers(&self, lane: u16) -> &[RcuCell<OwnReceiver>] {
        self.lane(lane).map_or(&[], |lane| &lane.own_receivers)
    }

    /// Whether NAPI has done what [`Link::flush_receives`] asked of it.
    pub(crate) fn has_flushed_receives(&self, lane: u16) -> bool {
        self.lane(lane)
            .is_none_or(|lane| lane.owed.load(Acquire) == 0)
    }

    /// Has NAPI handle the RC receives that have completed by now, of which there are at most
    /// `depth`. The last such request must be done.
    pub(crate) fn flush_receives(&self, index: u16, depth: u32) {
        if let Some(lane) = self.lane(index) {
            lane.owed.store(depth, Release);
            self.common.device.napi_schedule_from_task(index);
        }
    }
}
