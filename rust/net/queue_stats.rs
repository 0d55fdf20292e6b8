// SPDX-License-Identifier: GPL-2.0

//! The statistics of each queue, for the `netdev` netlink family.
//!
//! C header: [`include/net/netdev_queues.h`](srctree/include/net/netdev_queues.h)

use crate::{bindings, operations::driver, registration::RegisteredDevice, Operations};
use core::marker::PhantomData;
use kernel::{prelude::*, types::Opaque};

/// The packets and bytes that one queue has carried since the device was created.
#[derive(Clone, Copy, Default)]
pub struct QueueStats {
    /// The number of packets.
    pub packets: u64,
    /// The number of bytes.
    pub bytes: u64,
}

/// Counts of packets and bytes, kept as `u64_stats_sync.h` prescribes.
///
/// The counters must have one writer at a time, such as the holder of a transmit lock or a NAPI
/// poll. Writers that race lose counts. Readers need no lock.
///
/// # Invariants
///
/// The counters are initialised. Nothing points to them, so they may move.
pub struct QueueCounters(Opaque<bindings::rs_queue_counters>);

// SAFETY: The counters are plain data.
unsafe impl Send for QueueCounters {}
// SAFETY: The C side reads and writes each count with a single access, or under a sequence count.
unsafe impl Sync for QueueCounters {}

impl Default for QueueCounters {
    fn default() -> Self {
        let raw = Opaque::zeroed();
        // SAFETY: The counters are ours.
        unsafe { bindings::queue_counters_init(raw.get()) };
        Self(raw)
    }
}

impl QueueCounters {
    /// Counts one packet of `bytes`.
    #[inline]
    pub fn add(&self, bytes: u32) {
        self.add_many(1, bytes);
    }

    /// Like [`QueueCounters::add`], for several packets that have this many bytes together.
    #[inline]
    pub fn add_many(&self, packets: u32, bytes: u32) {
        // SAFETY: By the type invariants.
        unsafe { bindings::queue_counters_add(self.0.get(), packets, bytes) }
    }

    /// Reads both counts.
    pub fn read(&self) -> QueueStats {
        let mut out = QueueStats::default();
        // SAFETY: By the type invariants, and the results are valid for writes.
        unsafe { bindings::queue_counters_read(self.0.get(), &mut out.packets, &mut out.bytes) };
        out
    }
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::netdev_stat_ops {
    &Vtable::<T>::OPS
}

/// The `struct netdev_stat_ops` of a driver `T`, and the C callbacks in it.
struct Vtable<T>(PhantomData<T>);

// The safety contract of these callbacks: only the core calls them, under RTNL, for a device that
// is registered with a `T`, and with output arguments that are valid for writes.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    const OPS: bindings::netdev_stat_ops = bindings::netdev_stat_ops {
        get_queue_stats_rx: optional!(T::HAS_GET_QUEUE_STATS_RX, Self::get_queue_stats_rx),
        get_queue_stats_tx: optional!(T::HAS_GET_QUEUE_STATS_TX, Self::get_queue_stats_tx),
        get_base_stats: optional!(
            T::HAS_GET_QUEUE_STATS_RX && T::HAS_GET_QUEUE_STATS_TX,
            Self::get_base_stats
        ),
    };

    unsafe extern "C" fn get_queue_stats_rx(
        device: *mut bindings::net_device,
        index: c_int,
        out: *mut bindings::netdev_queue_stats_rx,
    ) {
        // SAFETY: By the function's contract.
        let (driver, out) = unsafe { (driver::<T>(device), &mut *out) };
        QueueStats {
            packets: out.packets,
            bytes: out.bytes,
        } = driver.get_queue_stats_rx(index as u16);
    }

    unsafe extern "C" fn get_queue_stats_tx(
        device: *mut bindings::net_device,
        index: c_int,
        out: *mut bindings::netdev_queue_stats_tx,
    ) {
        // SAFETY: By the function's contract.
        let (driver, out) = unsafe { (driver::<T>(device), &mut *out) };
        QueueStats {
            packets: out.packets,
            bytes: out.bytes,
        } = driver.get_queue_stats_tx(index as u16);
    }

    /// Reports the traffic of the queues that are no longer in use, so that the device's totals
    /// include it.
    unsafe extern "C" fn get_base_stats(
        device: *mut bindings::net_device,
        received: *mut bindings::netdev_queue_stats_rx,
        sent: *mut bindings::netdev_queue_stats_tx,
    ) {
        // SAFETY: By the function's contract. The call only passes the queue indices to the two
        // callbacks above.
        unsafe {
            ((*received).packets, (*received).bytes) = (0, 0);
            ((*sent).packets, (*sent).bytes) = (0, 0);
            let first = (*device).real_num_tx_queues as c_int;
            let end = RegisteredDevice::<T>::of(device).device.queues().into();
            bindings::netdev_stat_queue_sum(device, first, end, received, first, end, sent);
        }
    }
}
