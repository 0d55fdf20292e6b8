// SPDX-License-Identifier: GPL-2.0

//! Transmit queues, and data that their locks protect.

use crate::{bindings, Device};
use core::{cell::UnsafeCell, marker::PhantomData};
use kernel::sync::Arc;
use sync_ext::ReadSection;

/// Proves that the lock of one transmit queue is held, with softirqs off, during `'a`.
///
/// # Invariants
///
/// `raw` is queue number `index` of its device. No other token exists for it.
pub struct TxQueue<'a> {
    raw: *mut bindings::netdev_queue,
    index: u16,
    _locked: PhantomData<&'a ()>,
}

impl<'a> TxQueue<'a> {
    /// # Safety
    ///
    /// `device` is valid and has queue `index`, whose lock the caller holds with softirqs off
    /// during `'a`, and makes no second token for.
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

    /// Has the stack hold packets back until [`Device::wake_queue`].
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

    /// Calls `locked` with the lock of queue `index` held, if there is such a queue.
    #[inline]
    pub fn with_queue<R>(
        &self,
        index: u16,
        locked: impl FnOnce(&mut TxQueue<'_>) -> R,
    ) -> Option<R> {
        let raw = self.raw_queue(index)?;
        // SAFETY: The queue is valid, and the token does not outlive the lock.
        unsafe {
            bindings::__netif_tx_lock_bh(raw);
            let result = locked(&mut TxQueue::assume_locked(self.as_raw(), index));
            bindings::__netif_tx_unlock_bh(raw);
            Some(result)
        }
    }

    /// Undoes [`TxQueue::stop`].
    pub fn wake_queue(&self, index: u16) {
        if let (Some(raw), Ok(())) = (self.raw_queue(index), self.check_registered()) {
            // SAFETY: The queue is valid, and has had a qdisc since the device was registered.
            unsafe { bindings::netif_tx_wake_queue(raw) }
        }
    }
}

/// Data that belongs to whoever holds the lock of one transmit queue.
///
/// The stack takes that lock for every packet, so the packet path needs none of its own.
pub struct TxCell<T> {
    queue: *mut bindings::netdev_queue,
    value: UnsafeCell<T>,
    /// Keeps another queue from getting the same address.
    _device: Arc<Device>,
}

// SAFETY: The pointer is only compared, so moving the cell moves just a `T`.
unsafe impl<T: Send> Send for TxCell<T> {}
// SAFETY: The queue's lock gives the value to one thread at a time.
unsafe impl<T: Send> Sync for TxCell<T> {}

impl<T> TxCell<T> {
    /// Ties `value` to queue `index` of `device`, if there is such a queue.
    pub fn new(device: &Arc<Device>, index: u16, value: T) -> Option<Self> {
        Some(Self {
            queue: device.raw_queue(index)?,
            value: UnsafeCell::new(value),
            _device: device.clone(),
        })
    }

    /// Opens the cell, if `queue` is its queue. The token is lent back, for reading only.
    #[inline]
    pub fn get<'b, 'a>(
        &'b self,
        queue: &'b mut TxQueue<'a>,
    ) -> Option<(&'b mut T, &'b TxQueue<'a>)> {
        // SAFETY: The queue has one token, which stays mutably borrowed as long as the value.
        (queue.raw == self.queue).then(|| (unsafe { &mut *self.value.get() }, &*queue))
    }
}
