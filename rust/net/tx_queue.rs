// SPDX-License-Identifier: GPL-2.0

//! Transmit queues, and data that their locks protect.

use crate::{bindings, Device};
use core::{
    cell::{RefCell, RefMut},
    marker::PhantomData,
};
use kernel::sync::Arc;
use sync_ext::ReadSection;

/// A token that proves that the lock of one transmit queue (`struct netdev_queue`) is held, with
/// softirqs off, during `'a`.
///
/// # Invariants
///
/// `raw` is queue number `index` of its device.
pub struct TxQueue<'a> {
    raw: *mut bindings::netdev_queue,
    index: u16,
    _locked: PhantomData<&'a ()>,
}

impl<'a> TxQueue<'a> {
    /// # Safety
    ///
    /// `device` is valid and has queue `index`, whose lock the caller holds with softirqs off
    /// during `'a`.
    #[inline]
    pub(crate) unsafe fn assume_locked(device: *mut bindings::net_device, index: u16) -> Self {
        Self {
            // SAFETY: By the function's contract.
            raw: unsafe { (*device)._tx.add(index.into()) },
            index,
            _locked: PhantomData,
        }
    }

    /// Which of the device's queues this is.
    #[inline]
    pub fn index(&self) -> u16 {
        self.index
    }

    /// The RCU read-side section that the lock implies.
    #[inline]
    pub fn section(&self) -> ReadSection<'a> {
        // SAFETY: Softirqs are off during `'a`.
        unsafe { ReadSection::in_bh() }
    }

    /// Stops the queue with `netif_tx_stop_queue()`, until [`Device::tx_wake_queue`] is called.
    #[inline]
    pub fn stop(&self) {
        // SAFETY: The queue is valid.
        unsafe { bindings::netif_tx_stop_queue(self.raw) }
    }
}

impl Device {
    #[inline]
    fn raw_queue(&self, index: u16) -> Option<*mut bindings::netdev_queue> {
        // SAFETY: The device has that many queues, which stay in place until it is freed.
        (index < self.queues()).then(|| unsafe { (*self.as_raw())._tx.add(index.into()) })
    }

    /// Calls `locked` with the lock of queue `index` held by `__netif_tx_lock_bh()`, if there is
    /// such a queue.
    #[inline]
    pub fn with_tx_lock<R>(&self, index: u16, locked: impl FnOnce(&TxQueue<'_>) -> R) -> Option<R> {
        let raw = self.raw_queue(index)?;
        // SAFETY: The queue is valid, and the token does not outlive the lock.
        unsafe {
            bindings::__netif_tx_lock_bh(raw);
            let result = locked(&TxQueue::assume_locked(self.as_raw(), index));
            bindings::__netif_tx_unlock_bh(raw);
            Some(result)
        }
    }

    /// Wakes queue `index` with `netif_tx_wake_queue()`, if the interface is up. Bringing the
    /// interface up wakes all queues.
    pub fn tx_wake_queue(&self, index: u16) {
        let Some(raw) = self.raw_queue(index) else {
            return;
        };
        // SAFETY: The device and the queue are valid. Waking needs a qdisc, which a queue gets some
        // time after its device counts as registered. A device that has been up has its qdiscs.
        unsafe {
            if bindings::netif_running(self.as_raw()) {
                bindings::netif_tx_wake_queue(raw);
            }
        }
    }
}

/// Data that is guarded by the lock of one transmit queue.
///
/// The stack takes that lock for every packet, so the packet path needs none of its own.
pub struct TxCell<T> {
    queue: *mut bindings::netdev_queue,
    value: RefCell<T>,
    /// Keeps the device allocated, so that no other queue can get the address in `queue`.
    _device: Arc<Device>,
}

// SAFETY: The pointer is only compared, so moving the cell moves just a `T`.
unsafe impl<T: Send> Send for TxCell<T> {}
// SAFETY: The `RefCell` is reached only while the queue's token is borrowed, so under its lock.
unsafe impl<T: Send> Sync for TxCell<T> {}

impl<T> TxCell<T> {
    /// Ties `value` to queue `index` of `device`, if there is such a queue.
    pub fn new(device: &Arc<Device>, index: u16, value: T) -> Option<Self> {
        Some(Self {
            queue: device.raw_queue(index)?,
            value: RefCell::new(value),
            _device: device.clone(),
        })
    }

    /// Borrows the data mutably. Returns `None` if `queue` is not the cell's queue, or if the data
    /// is already borrowed.
    #[inline]
    pub fn get<'a>(&'a self, queue: &'a TxQueue<'_>) -> Option<RefMut<'a, T>> {
        if queue.raw != self.queue {
            return None;
        }
        self.value.try_borrow_mut().ok()
    }
}
