// SPDX-License-Identifier: GPL-2.0

//! A device's list of multicast addresses.

use crate::{bindings, Device};
use core::marker::PhantomData;
use kernel::container_of;

/// An iterator over the addresses of a `struct netdev_hw_addr_list`.
///
/// # Invariants
///
/// The list does not change during `'a`, and `next` is `head` or one of its entries.
pub struct Addresses<'a> {
    head: *mut bindings::list_head,
    next: *mut bindings::list_head,
    len: usize,
    _list: PhantomData<&'a ()>,
}

impl<'a> Iterator for Addresses<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        if self.next == self.head {
            return None;
        }
        // SAFETY: By the type invariants this is an entry, which lasts for `'a`.
        let entry = unsafe { &*container_of!(self.next, bindings::netdev_hw_addr, list) };
        self.next = entry.list.next;
        entry.addr.get(..self.len)
    }
}

impl Device {
    /// Calls `locked` with the multicast addresses, under `netif_addr_lock_bh()`, where it must not
    /// sleep.
    pub fn with_mc_list<R>(&self, locked: impl FnOnce(Addresses<'_>) -> R) -> R {
        let raw = self.as_raw();
        // SAFETY: The device is allocated, and the lock guards its list.
        unsafe {
            bindings::netif_addr_lock_bh(raw);
            let head = &raw mut (*raw).mc.list;
            let result = locked(Addresses {
                head,
                next: (*head).next,
                len: (*raw).addr_len.into(),
                _list: PhantomData,
            });
            bindings::netif_addr_unlock_bh(raw);
            result
        }
    }
}
