// SPDX-License-Identifier: GPL-2.0

//! Objects that are found by a small number.

use kernel::prelude::*;
use rdma_provider::Id;

/// Tells the compiler that `value` is rarely absent, so that it optimises what follows a lookup.
#[inline(always)]
fn expected<T>(value: Option<T>) -> Option<T> {
    #[cold]
    #[inline(always)]
    fn rarely() {}

    if value.is_none() {
        rarely();
    }
    value
}

/// A fixed number of places, so that nothing is allocated under the fabric's lock.
pub(crate) struct Table<T, const N: usize> {
    places: KVBox<[Option<KBox<T>>; N]>,
    /// Where the search for a free place starts. It goes round, so numbers are reused late.
    next: usize,
}

impl<T, const N: usize> Table<T, N> {
    pub(crate) fn new() -> Result<Self> {
        let places = KVBox::init(pin_init::init_array_from_fn(|_| None), GFP_KERNEL)?;
        Ok(Self { places, next: 0 })
    }

    /// Takes `object` only if there is room, so that the caller can drop it outside the lock.
    pub(crate) fn insert(&mut self, object: &mut Option<KBox<T>>) -> Result<(Id, &mut T)> {
        let index = (0..N)
            .map(|step| (self.next + step) % N)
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
        expected(expected(self.places.get(usize::from(id)))?.as_deref())
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        expected(expected(self.places.get_mut(usize::from(id)))?.as_deref_mut())
    }

    /// Every number that an object can have, for a loop that borrows the table anew each time.
    pub(crate) fn ids(&self) -> core::ops::Range<Id> {
        0..N as Id
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.places.iter().filter_map(Option::as_deref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().filter_map(Option::as_deref_mut)
    }
}
