// SPDX-License-Identifier: GPL-2.0

//! Peers and groups as the packet path knows them, and the tables in which it finds them.

use super::tx::{NeighTx, Waiter};
use crate::{params::MAX_LANES, shared::Shared, stats::Counter};
use core::cell::RefMut;
use ipoib_proto::{wire::LinkAddress, Millis};
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use net::{TxCell, TxQueue};
use sync_ext::{
    new_spinlock_bh, now_ms, ones, Bits, InlineAtomic, Keyed, Notify, RcuTable, ReadSection,
    SpinLockBh,
};

/// The least time between two announcements that are both acted on.
const ANNOUNCEMENT_GAP: Millis = 300;

/// What the packet path has told the worker about a destination.
#[derive(Clone, Copy)]
pub(crate) struct NeighEvents(u64);

impl NeighEvents {
    /// The low bits name the lanes that need attention.
    const LANES: u64 = (1 << MAX_LANES) - 1;
    /// The peer says that it has restarted or moved.
    pub(crate) const ANNOUNCED: Self = Self(1 << MAX_LANES);
    /// Our ARP or neighbour discovery does not seem to reach it.
    pub(crate) const UNHEARD: Self = Self(2 << MAX_LANES);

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

#[pin_data]
pub(crate) struct Neigh {
    /// In its canonical form.
    pub(crate) address: LinkAddress,
    /// One for each lane.
    lanes: KVec<TxCell<NeighTx>>,
    events: Bits,
    announced_at: InlineAtomic<Millis>,
    /// It was made for a packet, and not because the host listens to it.
    is_on_demand: bool,
    /// The stack's latest packet for it had an address with the RC flag.
    accepts_rc: InlineAtomic<bool>,
    /// Its place among the table's arrivals.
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
        self.lanes.get(usize::from(queue.index()))?.get(queue)
    }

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

    #[cold]
    pub(super) fn notify_worker(&self, events: NeighEvents, shared: &Shared) {
        if self.events.set(events.0) {
            shared.notify();
        }
    }

    pub(super) fn note_announcement(&self, shared: &Shared) {
        let now = now_ms();
        if now
            >= self
                .announced_at
                .load(Relaxed)
                .saturating_add(ANNOUNCEMENT_GAP)
        {
            self.announced_at.store(now, Relaxed);
            self.notify_worker(NeighEvents::ANNOUNCED, shared);
        }
    }

    pub(crate) fn take_events(&self) -> NeighEvents {
        NeighEvents(self.events.take())
    }

    /// Leaves `events` for the worker's next pass, without waking it.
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

/// The packet path adds destinations, and only the worker removes them.
#[pin_data]
pub(crate) struct NeighTable {
    #[pin]
    table: RcuTable<Neigh>,
    /// Those that the worker has not heard of yet.
    #[pin]
    arrivals: SpinLockBh<List<Neigh>>,
    on_demand: InlineAtomic<usize>,
    on_demand_limit: usize,
}

impl NeighTable {
    /// A directory for `capacity` destinations, of which packets may cause `on_demand_limit`.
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

    /// Adds a destination, unless it is there, and tells the worker.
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
        let count = shared.lanes();
        let mut lanes = KVec::with_capacity(count.into(), flags)?;
        for lane in 0..count {
            let tx = NeighTx::new(&shared.budget, Waiter::new(lane, address)?);
            let tx = TxCell::new(&shared.device, lane, tx);
            lanes.push(tx.ok_or(EINVAL)?, flags)?;
        }
        let neigh = try_pin_init!(Neigh {
            address,
            lanes,
            events: Bits::empty(),
            announced_at: InlineAtomic::new(0),
            is_on_demand,
            accepts_rc: InlineAtomic::new(true),
            links <- ListLinks::new(),
        });
        let neigh = ListArc::pin_init(neigh, flags)?;
        self.table.insert(neigh.clone_arc(), flags)?;
        self.arrivals.lock().push_back(neigh);
        shared.notify();
        Ok(())
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.lock().is_empty()
    }

    pub(crate) fn take_arrival(&self) -> Option<Arc<Neigh>> {
        self.arrivals.lock().pop_front().map(ListArc::into_arc)
    }

    pub(super) fn remove(&self, neigh: &Neigh) {
        self.table.remove(&neigh.address);
        self.on_demand
            .fetch_sub(usize::from(neigh.is_on_demand), Relaxed);
    }

    /// Frees those that were removed. Returns whether some must wait.
    pub(super) fn reclaim(&self) -> bool {
        self.table.reclaim()
    }
}
