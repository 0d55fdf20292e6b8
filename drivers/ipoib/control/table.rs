// SPDX-License-Identifier: GPL-2.0

//! Containers that let a worker visit only the entries that have something to do.

use ipoib_proto::Millis;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};

/// An entry's place in one [`Index`]. It brings the memory for its node, so that moving the entry
/// in or out never fails. It must be taken out of the index before it is dropped.
pub(crate) struct Link<K> {
    entry: usize,
    key: Option<K>,
    node: Option<RBTreeNodeReservation<(K, usize), ()>>,
}

impl<K: Copy> Link<K> {
    /// A link for the entry with this number, which is in no index yet.
    pub(crate) fn new(entry: usize) -> Result<Self> {
        let (key, node) = (None, Some(RBTreeNodeReservation::new(GFP_KERNEL)?));
        Ok(Self { entry, key, node })
    }

    pub(crate) fn key(&self) -> Option<K> {
        self.key
    }
}

/// The numbers of some of a table's entries, sorted by a key that need not be unique. Whatever owns
/// the table owns and guards its indexes too.
pub(crate) struct Index<K> {
    tree: RBTree<(K, usize), ()>,
    len: usize,
}

impl<K: Copy + Ord> Index<K> {
    pub(crate) fn new() -> Self {
        let tree = RBTree::new();
        Self { tree, len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives an entry a new key, or takes it out of the index if `key` is `None`.
    pub(crate) fn set(&mut self, link: &mut Link<K>, key: Option<K>) {
        if link.key == key {
            return;
        }
        let old = link.key.take().map(|old| (old, link.entry));
        if let Some(node) = old.and_then(|old| self.tree.remove_node(&old)) {
            (link.node, self.len) = (Some(node.into_reservation()), self.len.saturating_sub(1));
        }
        if let Some((key, node)) = key.and_then(|key| Some((key, link.node.take()?))) {
            self.tree.insert(node.into_node((key, link.entry), ()));
            (link.key, self.len) = (Some(key), self.len.saturating_add(1));
        }
    }

    /// The entry with the lowest key.
    pub(crate) fn first(&self) -> Option<(K, usize)> {
        Some(*self.tree.cursor_front()?.current().0)
    }

    /// The lowest-numbered entry with this `key` whose number is at least `from`.
    pub(crate) fn find(&self, key: K, from: usize) -> Option<usize> {
        let (found, entry) = *self.tree.cursor_lower_bound(&(key, from))?.current().0;
        (found == key).then_some(entry)
    }

    /// All entries with this `key`.
    pub(crate) fn all(&self, key: K) -> impl Iterator<Item = usize> + Clone + '_ {
        let next = move |entry: &usize| self.find(key, entry.checked_add(1)?);
        core::iter::successors(self.find(key, 0), next)
    }
}

/// Entries that wait for a turn, those with the lowest rank first.
///
/// Within a rank, the oldest and the newest are served alternately. So a new peer does not wait
/// behind a thousand dead ones, and no entry waits for ever.
pub(crate) struct Turns<R> {
    index: Index<(R, u64)>,
    arrivals: u64,
    serves_newest: bool,
}

impl<R: Copy + Ord> Turns<R> {
    pub(crate) fn new() -> Self {
        Self {
            index: Index::new(),
            arrivals: 0,
            serves_newest: false,
        }
    }

    /// Lets an entry wait with this `rank`, or ends its wait. It keeps its place unless its rank
    /// changes.
    pub(crate) fn set(&mut self, link: &mut Link<(R, u64)>, rank: Option<R>) {
        if link.key.map(|(rank, _)| rank) != rank {
            self.arrivals = self.arrivals.saturating_add(1);
            self.index.set(link, rank.map(|rank| (rank, self.arrivals)));
        }
    }

    /// The rank that is served next.
    pub(crate) fn rank(&self) -> Option<R> {
        self.index.first().map(|((rank, _), _)| rank)
    }

    /// The entry whose turn it is. The caller must end its wait.
    pub(crate) fn next(&mut self) -> Option<usize> {
        let ((rank, _), oldest) = self.index.first()?;
        self.serves_newest ^= true;
        if !self.serves_newest {
            return Some(oldest);
        }
        match self.index.tree.cursor_lower_bound(&((rank, u64::MAX), 0)) {
            Some(later_rank) => Some(later_rank.peek_prev()?.0 .1),
            None => Some(self.index.tree.cursor_back()?.current().0 .1),
        }
    }
}

struct Slot<T> {
    value: T,
    timer: Link<Millis>,
}

/// Entries that are found by a small number, each with a time at which it must be visited. Numbers
/// are reused. The table has no lock of its own.
pub(crate) struct Table<T> {
    slots: KVVec<Option<KBox<Slot<T>>>>,
    /// The numbers of the empty slots. It has the capacity for all slots.
    free: KVVec<usize>,
    timers: Index<Millis>,
}

impl<T> Table<T> {
    pub(crate) fn new() -> Self {
        Self {
            slots: KVVec::new(),
            free: KVVec::new(),
            timers: Index::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len().saturating_sub(self.free.len())
    }

    /// The numbers that entries may have.
    pub(crate) fn numbers(&self) -> core::ops::Range<usize> {
        0..self.slots.len()
    }

    /// Adds what `make` returns for the new entry's number. Nothing fails after `make` has
    /// succeeded.
    pub(crate) fn insert(&mut self, make: impl FnOnce(usize) -> Result<T>) -> Result<usize> {
        if self.free.is_empty() {
            let number = self.slots.len();
            self.free.reserve(number.saturating_add(1), GFP_KERNEL)?;
            self.slots.push(None, GFP_KERNEL)?;
            self.free.push(number, GFP_KERNEL)?;
        }
        let number = *self.free.last().ok_or(ENOSPC)?;
        let place = self.slots.get_mut(number).ok_or(ENOSPC)?;
        let (slot, timer) = (KBox::new_uninit(GFP_KERNEL)?, Link::new(number)?);
        let value = make(number)?;
        *place = Some(KBox::write(slot, Slot { value, timer }));
        self.free.pop();
        Ok(number)
    }

    pub(crate) fn remove(&mut self, number: usize) -> Option<T> {
        self.set_timer(number, None);
        let slot = self.slots.get_mut(number)?.take()?;
        let _ = self.free.push_within_capacity(number);
        Some(KBox::into_inner(slot).value)
    }

    pub(crate) fn get(&self, number: usize) -> Option<&T> {
        Some(&self.slots.get(number)?.as_ref()?.value)
    }

    pub(crate) fn get_mut(&mut self, number: usize) -> Option<&mut T> {
        Some(&mut self.slots.get_mut(number)?.as_mut()?.value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        self.slots.iter().flatten().map(|slot| &slot.value)
    }

    /// Sets the time of an entry's next visit.
    pub(crate) fn set_timer(&mut self, number: usize, time: Option<Millis>) {
        if let Some(Some(slot)) = self.slots.get_mut(number) {
            self.timers.set(&mut slot.timer, time);
        }
    }

    /// Has an entry visited no later than `time`.
    pub(crate) fn visit_by(&mut self, number: usize, time: Millis) {
        if let Some(Some(slot)) = self.slots.get_mut(number) {
            let time = slot.timer.key.map_or(time, |old| old.min(time));
            self.timers.set(&mut slot.timer, Some(time));
        }
    }

    /// Has every entry visited no later than `time`.
    pub(crate) fn visit_all_by(&mut self, time: Millis) {
        self.numbers()
            .for_each(|number| self.visit_by(number, time));
    }

    /// When the next visit is due.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.timers.first().map(|(time, _)| time)
    }

    /// The entry that has been due the longest, if any is due by `now`. Its timer is cleared.
    pub(crate) fn take_due(&mut self, now: Millis) -> Option<usize> {
        let (_, number) = self.timers.first().filter(|&(time, _)| time <= now)?;
        self.set_timer(number, None);
        Some(number)
    }
}
