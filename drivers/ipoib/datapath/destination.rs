// SPDX-License-Identifier: GPL-2.0

//! Peers and groups as the packet path knows them, and the tables in which it finds them.

use super::{outbox::Waiter, way::Way};
use crate::{
    common::{Common, MAX_LANES},
    statistics::Counter,
};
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
pub(crate) struct News(u64);

impl News {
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
pub(crate) struct Destination {
    /// In its canonical form.
    pub(crate) address: LinkAddress,
    /// One for each lane.
    ways: KVec<TxCell<Way>>,
    news: Bits,
    announced_at: InlineAtomic<Millis>,
    /// It was made for a packet, and not because the host listens to it.
    is_on_demand: bool,
    /// The interface has joined this group in order to receive, or is about to.
    pub(crate) is_listened_to: InlineAtomic<bool>,
    /// The stack's latest packet for it had an address with the RC flag.
    accepts_rc: InlineAtomic<bool>,
    /// Its place among the table's arrivals.
    #[pin]
    links: ListLinks,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Destination { untracked; }
}
impl_list_item! {
    impl ListItem<0> for Destination { using ListLinks { self.links }; }
}

impl Destination {
    /// The state for `queue`'s lane.
    #[inline]
    pub(super) fn way<'a>(&'a self, queue: &'a TxQueue<'_>) -> Option<RefMut<'a, Way>> {
        self.ways.get(usize::from(queue.index()))?.get(queue)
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
    pub(super) fn tell_worker(&self, news: News, common: &Common) {
        if self.news.set(news.0) {
            common.notify();
        }
    }

    pub(super) fn note_announcement(&self, common: &Common) {
        let now = now_ms();
        if now
            >= self
                .announced_at
                .load(Relaxed)
                .saturating_add(ANNOUNCEMENT_GAP)
        {
            self.announced_at.store(now, Relaxed);
            self.tell_worker(News::ANNOUNCED, common);
        }
    }

    pub(crate) fn take_news(&self) -> News {
        News(self.news.take())
    }

    /// Leaves `news` for the worker's next pass, without waking it.
    pub(crate) fn put_back(&self, news: News) {
        self.news.set(news.0);
    }
}

impl Keyed for Destination {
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
pub(crate) struct Directory {
    #[pin]
    table: RcuTable<Destination>,
    /// Those that the worker has not heard of yet.
    #[pin]
    arrivals: SpinLockBh<List<Destination>>,
    on_demand: InlineAtomic<usize>,
    on_demand_limit: usize,
}

impl Directory {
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
    ) -> Option<&'a Destination> {
        self.table.get(address, section)
    }

    /// Adds a destination, unless it is there, and tells the worker.
    #[cold]
    pub(crate) fn add(
        &self,
        address: LinkAddress,
        is_on_demand: bool,
        common: &Common,
    ) -> Result<(), Counter> {
        let share = usize::from(is_on_demand);
        let result = match self.on_demand.fetch_add(share, Relaxed) {
            count if is_on_demand && count >= self.on_demand_limit => Err(ENOSPC),
            _ => self.insert(address, is_on_demand, common),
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

    fn insert(&self, address: LinkAddress, is_on_demand: bool, common: &Common) -> Result {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let lanes = common.lanes();
        let mut ways = KVec::with_capacity(lanes.into(), flags)?;
        for lane in 0..lanes {
            let way = Way::new(&common.budget, Waiter::new(lane, address)?);
            let way = TxCell::new(&common.device, lane, way);
            ways.push(way.ok_or(EINVAL)?, flags)?;
        }
        let is_listened_to = InlineAtomic::new(!is_on_demand);
        let destination = try_pin_init!(Destination {
            address,
            ways,
            news: Bits::empty(),
            announced_at: InlineAtomic::new(0),
            is_on_demand,
            is_listened_to,
            accepts_rc: InlineAtomic::new(true),
            links <- ListLinks::new(),
        });
        let destination = ListArc::pin_init(destination, flags)?;
        self.table.insert(destination.clone_arc(), flags)?;
        self.arrivals.lock().push_back(destination);
        common.notify();
        Ok(())
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.lock().is_empty()
    }

    pub(crate) fn take_arrival(&self) -> Option<Arc<Destination>> {
        self.arrivals.lock().pop_front().map(ListArc::into_arc)
    }

    pub(super) fn remove(&self, destination: &Destination) {
        self.table.remove(&destination.address);
        self.on_demand
            .fetch_sub(usize::from(destination.is_on_demand), Relaxed);
    }

    /// Frees those that were removed. Returns whether some must wait.
    pub(super) fn reclaim(&self) -> bool {
        self.table.reclaim()
    }
}
