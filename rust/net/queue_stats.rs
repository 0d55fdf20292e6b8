// SPDX-License-Identifier: GPL-2.0

//! The statistics of each queue, for the `netdev` netlink family.
//!
//! C header: [`include/net/netdev_queues.h`](srctree/include/net/netdev_queues.h)

use crate::{bindings, operations::driver, Operations};
use core::marker::PhantomData;
use kernel::{prelude::*, types::Opaque};

/// What one queue has carried since the device was made.
#[derive(Clone, Copy, Default)]
pub struct Volume {
    /// The packets.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// Counts of packets and bytes, kept as `u64_stats_sync.h` prescribes.
///
/// They have one writer at a time, such as the holder of a transmit lock or a NAPI poll. Writers
/// that race lose counts. Anybody may read.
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
        // SAFETY: By the type invariants.
        unsafe { bindings::queue_counters_add(self.0.get(), bytes) }
    }

    /// Reads both counts.
    pub fn read(&self) -> Volume {
        let mut out = Volume::default();
        // SAFETY: By the type invariants, and the results are valid for writes.
        unsafe { bindings::queue_counters_read(self.0.get(), &mut out.packets, &mut out.bytes) };
        out
    }
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::netdev_stat_ops {
    &Vtable::<T>::OPS
}

struct Vtable<T>(PhantomData<T>);

// Only the core calls these, under RTNL, for a device that is registered with a `T`, and with
// results that are valid for writes. That is their contract.
#[allow(clippy::missing_safety_doc)]
impl<T: Operations> Vtable<T> {
    const OPS: bindings::netdev_stat_ops = bindings::netdev_stat_ops {
        get_queue_stats_rx: Some(Self::received),
        get_queue_stats_tx: Some(Self::sent),
        get_base_stats: Some(Self::out_of_use),
    };

    unsafe extern "C" fn received(
        device: *mut bindings::net_device,
        index: c_int,
        out: *mut bindings::netdev_queue_stats_rx,
    ) {
        // SAFETY: By the function's contract.
        let (driver, out) = unsafe { (driver::<T>(device), &mut *out) };
        Volume {
            packets: out.packets,
            bytes: out.bytes,
        } = driver.received_by(index as u16);
    }

    unsafe extern "C" fn sent(
        device: *mut bindings::net_device,
        index: c_int,
        out: *mut bindings::netdev_queue_stats_tx,
    ) {
        // SAFETY: By the function's contract.
        let (driver, out) = unsafe { (driver::<T>(device), &mut *out) };
        Volume {
            packets: out.packets,
            bytes: out.bytes,
        } = driver.sent_by(index as u16);
    }

    /// The device's totals include what the queues carried that are no longer in use.
    unsafe extern "C" fn out_of_use(
        device: *mut bindings::net_device,
        received: *mut bindings::netdev_queue_stats_rx,
        sent: *mut bindings::netdev_queue_stats_tx,
    ) {
        // SAFETY: By the function's contract. The call only passes the numbers to the two above.
        unsafe {
            ((*received).packets, (*received).bytes) = (0, 0);
            ((*sent).packets, (*sent).bytes) = (0, 0);
            let first = (*device).real_num_tx_queues as c_int;
            let end = driver::<T>(device).device().queues().into();
            bindings::netdev_stat_queue_sum(device, first, end, received, first, end, sent);
        }
    }
}
