// SPDX-License-Identifier: GPL-2.0

//! Neighbours (peers and multicast groups), and the tables in which the packet path finds them.

use super::tx::{NeighTx, Waiter};
use crate::{params::MAX_LANES, shared::Shared, stats::Counter};
use core::{cell::RefMut, ops::BitOr};
use ipoib_proto::{wire::LinkAddress, Millis};
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        Arc,
    },
};
use net::{TxCell, TxQueue};
use sync_ext::{
    new_spinlock_bh, now_ms, ones, Bits, InlineAtomic, Keyed, Notify, RcuTable, ReadSection,
    SpinLockBh,
};

/// The least time between two announcements from one peer that are both reported to the worker. An
/// announcement is a gratuitous ARP or a multicast neighbour advertisement.
const ANNOUNCEMENT_GAP: Millis = 300;

/// A set of events that the packet path reports to the worker about one neighbour.
#[derive(Clone, Copy)]
pub(crate) struct NeighEvents(u64);

impl NeighEvents {
    /// The low bits, one for each lane. A lane sets its bit when it needs the worker's attention.
    const LANES: u64 = (1 << MAX_LANES) - 1;
    /// The peer has announced that it has restarted or moved.
    pub(crate) const ANNOUNCED: Self = Self(1 << MAX_LANES);
    /// Our ARP or neighbour discovery packets do not seem to reach the neighbour.
    pub(crate) const UNHEARD: Self = Self(2 << MAX_LANES);
    /// The peer has opened a connection to us, so it is alive.
    pub(crate) const HEARD: Self = Self(4 << MAX_LANES);

    pub(crate) const fn lane(lane: u16) -> Self {
        Self(1u64.wrapping_shl(lane as u32) & Self::LANES)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn has(self, part: Self) -> bool {
        self.0 & part.0 != 0
    }

    pub(crate) fn lanes(self) -> impl Iterator<Item = u16> {
        ones(self.0 & Self::LANES).map(|lane| lane as u16)
    }
}

impl BitOr for NeighEvents {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// One lane's part of a [`Neigh`], which shares no cache line with another lane's.
#[repr(align(64))]
struct NeighLane(TxCell<NeighTx>);

/// A peer or a multicast group that the interface sends to, identified by its link address.
///
/// This is the driver's own entry, not the stack's `struct neighbour`. A [`NeighTable`] holds it,
/// and the packet path finds it there under RCU. The worker and [`Lane::slots`](super::Lane::slots)
/// hold references too. Each [`NeighTx`] is guarded by its lane's transmit lock, and the other
/// fields that change are atomic.
#[pin_data]
pub(crate) struct Neigh {
    /// The link address, in its canonical form.
    pub(crate) address: LinkAddress,
    /// The transmit state for each lane.
    lanes: KVec<NeighLane>,
    /// The [`NeighEvents`] that the worker has not taken yet.
    events: Bits,
    /// When an announcement from this peer was last reported to the worker.
    announced_at: InlineAtomic<Millis>,
    /// The LID that the announcement came from.
    announced_lid: InlineAtomic<u32>,
    /// A peer's number in the worker's table, once the worker has taken it over.
    number: InlineAtomic<usize>,
    /// The entry was created for an outgoing packet, and not because the host listens to the group.
    is_on_demand: bool,
    /// The RC flag was set in the address of the stack's latest packet for this neighbour.
    accepts_rc: InlineAtomic<bool>,
    /// The latest connection to this peer was one for GSO packets too. It may have closed since.
    takes_gso: InlineAtomic<bool>,
    /// The node in [`NeighTable::arrivals`].
    #[pin]
    links: ListLinks,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Neigh { untracked; }
}
impl_list_item! {
    impl ListItem<0> for Neigh { using ListLinks { self.links }; }
}

impl Neigh {
    /// The state for `queue`'s lane.
    #[inline]
    pub(super) fn tx<'a>(&'a self, queue: &'a TxQueue<'_>) -> Option<RefMut<'a, NeighTx>> {
        self.lanes.get(usize::from(queue.index()))?.0.get(queue)
    }

    /// A number other than 0 that no other neighbour has at present.
    #[inline]
    pub(super) fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Has events reported for the peer with this number. Earlier ones are left for its first
    /// visit.
    pub(crate) fn set_number(&self, number: usize) {
        self.number.xchg(number, Full);
    }

    pub(crate) fn announced_lid(&self) -> u32 {
        self.announced_lid.load(Relaxed)
    }

    pub(crate) fn takes_gso(&self) -> bool {
        self.takes_gso.load(Relaxed)
    }

    pub(super) fn set_takes_gso(&self, takes_gso: bool) {
        self.takes_gso.store(takes_gso, Relaxed);
    }

    fn wake_worker(&self, shared: &Shared) {
        match self.address.is_multicast() {
            true => shared.notify(),
            false => shared.notify_peer(self.number.load(Relaxed)),
        }
    }

    /// Records whether `address`, which the stack has put on a packet, has the RC flag.
    #[inline]
    pub(super) fn note_flags(&self, address: &LinkAddress) {
        if self.accepts_rc() != address.accepts_rc() {
            self.accepts_rc.store(address.accepts_rc(), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn accepts_rc(&self) -> bool {
        self.accepts_rc.load(Relaxed)
    }

    /// Records `events` for the worker, and wakes it if necessary.
    #[cold]
    pub(super) fn notify_worker(&self, events: NeighEvents, shared: &Shared) {
        if self.events.set(events.0) {
            self.wake_worker(shared);
        }
    }

    /// Tells the worker that the peer has announced itself, at most once per [`ANNOUNCEMENT_GAP`].
    pub(super) fn note_announcement(&self, lid: u32, shared: &Shared) {
        let now = now_ms();
        if now
            >= self
                .announced_at
                .load(Relaxed)
                .saturating_add(ANNOUNCEMENT_GAP)
        {
            self.announced_at.store(now, Relaxed);
            self.announced_lid.store(lid, Relaxed);
            self.notify_worker(NeighEvents::ANNOUNCED, shared);
        }
    }

    pub(crate) fn take_events(&self) -> NeighEvents {
        NeighEvents(self.events.take())
    }

    /// Puts `events` back for the worker's next run, without waking the worker.
    pub(crate) fn restore_events(&self, events: NeighEvents) {
        self.events.set(events.0);
    }
}

impl Keyed for Neigh {
    type Key = LinkAddress;

    #[inline]
    fn key(&self) -> &LinkAddress {
        &self.address
    }

    #[inline(always)]
    fn has_key(&self, address: &LinkAddress) -> bool {
        self.address.is_like(address)
    }

    #[inline(always)]
    fn hash_input(address: &LinkAddress) -> [u32; 3] {
        address.distinguishing_words()
    }
}

/// A hash table of neighbours, keyed by link address.
///
/// The [`Datapath`](super::Datapath) owns one for peers and one for multicast groups. Lookups run
/// under RCU. The [`RcuTable`] locks itself for changes, and `arrivals` has its own spinlock. The
/// packet path may add entries, but only the worker removes them.
#[pin_data]
pub(crate) struct NeighTable {
    #[pin]
    table: RcuTable<Neigh>,
    /// The new entries that the worker has not taken yet.
    #[pin]
    arrivals: SpinLockBh<List<Neigh>>,
    /// How many entries were created for outgoing packets.
    on_demand: InlineAtomic<usize>,
    on_demand_limit: usize,
}

impl NeighTable {
    /// Creates a table for `capacity` neighbours, of which at most `on_demand_limit` may be created
    /// for outgoing packets.
    pub(super) fn new(capacity: usize, on_demand_limit: usize) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            table <- RcuTable::new(capacity),
            arrivals <- new_spinlock_bh!(List::new()),
            on_demand: InlineAtomic::new(0),
            on_demand_limit,
        })
    }

    #[inline(always)]
    pub(crate) fn get<'a>(
        &'a self,
        address: &LinkAddress,
        section: ReadSection<'a>,
    ) -> Option<&'a Neigh> {
        self.table.get(address, section)
    }

    /// Adds a neighbour and notifies the worker, unless the table has that address already.
    #[cold]
    pub(crate) fn add(
        &self,
        address: LinkAddress,
        is_on_demand: bool,
        shared: &Shared,
    ) -> Result<(), Counter> {
        let share = usize::from(is_on_demand);
        let result = match self.on_demand.fetch_add(share, Relaxed) {
            count if is_on_demand && count >= self.on_demand_limit => Err(ENOSPC),
            _ => self.insert(address, is_on_demand, shared),
        };
        if result.is_err() {
            self.on_demand.fetch_sub(share, Relaxed);
        }
        match result {
            Ok(()) | Err(EEXIST) => Ok(()),
            Err(ENOSPC) => Err(Counter::DropTableFull),
            Err(_) => Err(Counter::DropNoMemory),
        }
    }

    fn insert(&self, address: LinkAddress, is_on_demand: bool, shared: &Shared) -> Result {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let count = shared.device.queues();
        let mut lanes = KVec::with_capacity(count.into(), flags)?;
        for lane in 0..count {
            let tx = NeighTx::new(&shared.budget, Waiter::new(lane, address)?);
            let tx = TxCell::new(&shared.device, lane, tx);
            lanes.push(NeighLane(tx.ok_or(EINVAL)?), flags)?;
        }
        let neigh = try_pin_init!(Neigh {
                    address,
                    lanes,
                    events: Bits::empty(),
                    announced_at: InlineAtomic::new(0),
                    announced_lid: InlineAtomic::new(0),
                    number: InlineAtomic::new(usize::MAX),
                    is_on_demand,
                    accepts_rc: InlineAtomic::new(true),
        takes_gso: InlineAtomic::new(false),
                    links <- ListLinks::new(),
                });
        let neigh = ListArc::pin_init(neigh, flags)?;
        let added = neigh.clone_arc();
        self.table.insert(added.clone(), flags)?;
        self.arrivals.lock().push_back(neigh);
        added.wake_worker(shared);
        Ok(())
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.lock().is_empty()
    }

    /// Takes the oldest new entry, so that the worker can start its path query or join.
    pub(crate) fn take_arrival(&self) -> Option<Arc<Neigh>> {
        self.arrivals.lock().pop_front().map(ListArc::into_arc)
    }

    pub(super) fn remove(&self, neigh: &Neigh) {
        self.table.remove(&neigh.address);
        self.on_demand
            .fetch_sub(usize::from(neigh.is_on_demand), Relaxed);
    }

    /// Frees the removed entries. Returns whether some must still wait for an RCU grace period.
    pub(super) fn reclaim(&self) -> bool {
        self.table.reclaim()
    }
}
