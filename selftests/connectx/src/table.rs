// SPDX-License-Identifier: GPL-2.0

//! The numbered objects of one kind that a card has.

use crate::{require, violation, violation::Checked};
use std::{collections::BTreeMap, ops::Range};

pub struct Table<T> {
    name: &'static str,
    numbers: Range<u32>,
    next: u32,
    pub objects: BTreeMap<u32, T>,
}

impl<T> Table<T> {
    pub fn new(name: &'static str, numbers: Range<u32>) -> Self {
        Self {
            name,
            next: numbers.start,
            numbers,
            objects: BTreeMap::new(),
        }
    }

    /// Uses a number again as late as it can, so that a stale one is noticed.
    pub fn insert(&mut self, object: T) -> Checked<u32> {
        let number = (self.next..self.numbers.end)
            .chain(self.numbers.start..self.next)
            .find(|number| !self.objects.contains_key(number))
            .ok_or_else(|| violation!(BadCommand, "more of {} than the card has", self.name))?;
        self.objects.insert(number, object);
        self.next = number + 1;
        Ok(number)
    }

    /// Adds an object whose number the driver has chosen.
    pub fn put(&mut self, number: u32, object: T) -> Checked {
        let is_free = self.numbers.contains(&number) && !self.objects.contains_key(&number);
        require!(is_free, BadCommand, "{} {number:#x} is not free", self.name);
        self.objects.insert(number, object);
        Ok(())
    }

    pub fn get(&mut self, number: u32) -> Checked<&mut T> {
        (self.objects.get_mut(&number))
            .ok_or_else(|| violation!(BadCommand, "there is no {} {number:#x}", self.name))
    }

    pub fn remove(&mut self, number: u32) -> Checked<T> {
        (self.objects.remove(&number)).ok_or_else(|| {
            violation!(
                BadCommand,
                "there is no {} {number:#x} to destroy",
                self.name
            )
        })
    }

    /// A violation for each object that is still there.
    pub fn leaks(&self) -> impl Iterator<Item = violation::Violation> + '_ {
        (self.objects.keys()).map(|number| violation!(LeakedObject, "{} {number:#x}", self.name))
    }
}
