// SPDX-License-Identifier: GPL-2.0

//! Objects that are found by a small number.

use kernel::prelude::*;
use rdma_provider::Id;

/// A fixed number of places, so that nothing is allocated under the fabric's lock.
pub(crate) struct Table<T> {
    places: KVVec<Option<KBox<T>>>,
    /// Where the search for a free place starts. It goes round, so numbers are reused late.
    next: usize,
}

impl<T> Table<T> {
    pub(crate) fn new(capacity: Id) -> Result<Self> {
        let mut places = KVVec::with_capacity(capacity.into(), GFP_KERNEL)?;
        for _ in 0..capacity {
            places.push_within_capacity(None)?;
        }
        Ok(Self { places, next: 0 })
    }

    /// Takes `object` only if there is room, so that the caller can drop it outside the lock.
    pub(crate) fn insert(&mut self, object: &mut Option<KBox<T>>) -> Result<(Id, &mut T)> {
        let index = (0..self.places.len())
            .map(|step| (self.next + step) % self.places.len())
            .find(|&index| self.places[index].is_none())
            .ok_or(ENOSPC)?;
        self.next = index + 1;
        let object = self.places[index].insert(object.take().ok_or(EINVAL)?);
        Ok((index as Id, object))
    }

    pub(crate) fn remove(&mut self, id: Id) -> Option<KBox<T>> {
        self.places.get_mut(usize::from(id))?.take()
    }

    #[inline]
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        self.places.get(usize::from(id))?.as_deref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.places.get_mut(usize::from(id))?.as_deref_mut()
    }

    /// Every number that an object can have, for a loop that borrows the table anew each time.
    pub(crate) fn ids(&self) -> core::ops::Range<Id> {
        0..self.places.len() as Id
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.places.iter().filter_map(Option::as_deref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().filter_map(Option::as_deref_mut)
    }
}
