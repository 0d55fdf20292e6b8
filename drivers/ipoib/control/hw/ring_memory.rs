// SPDX-License-Identifier: GPL-2.0

//! Fitting receive ring sizes to the host's memory.
//!
//! A ring's buffers are allocated long after its size is set, when a failure can no longer be
//! reported to the operator. So the memory is checked when the size is set.

use crate::params::LEAST_RECV_QUEUE_SIZE;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma::MAX_BUFFER_SIZE;
use sync_ext::{available_memory, total_memory};

/// The UD ring that suits 200 Gb/s. It lasts for 330 µs of 2 KiB datagrams, which covers the delay
/// of an interrupt and a softirq.
const AMPLE_UD_RING: u32 = 4096;

/// The sum of all reservations.
static RESERVED: Atomic<usize> = Atomic::new(0);

/// A reservation of the bytes that one interface's receive buffers need beyond the least default
/// size, which is never refused. The interface's `Control` owns the reservation, under
/// the control mutex, and dropping it releases the bytes.
#[derive(Default)]
pub(crate) struct RingMemory(usize);

impl RingMemory {
    /// Chooses the size of a parent's UD ring for which the operator has set none, up to `most`,
    /// and reserves its memory.
    ///
    /// Such rings share a sixteenth of the host's memory. Each takes at most a quarter of what is
    /// left, so that later ports get their part.
    pub(crate) fn by_default(most: u32) -> (Self, u32) {
        let left = (total_memory() / 16).saturating_sub(RESERVED.load(Relaxed));
        let affordable = (left / 4 / PAGE_SIZE).min(AMPLE_UD_RING as usize);
        let entries = 1u32.wrapping_shl(affordable.checked_ilog2().unwrap_or(0));
        let entries = entries.max(LEAST_RECV_QUEUE_SIZE).min(most);
        let extra = entries.saturating_sub(LEAST_RECV_QUEUE_SIZE) as usize;
        let new = Self(extra.saturating_mul(PAGE_SIZE));
        RESERVED.fetch_add(new.0, Relaxed);
        (new, entries)
    }

    /// Reserves memory for `entries` buffers on the UD QP and, if `sizes_srq`, as many on the SRQ.
    /// The caller replaces `self` with the result.
    pub(crate) fn resized(&self, entries: u32, sizes_srq: bool) -> Result<Self> {
        let srq_buffer = if sizes_srq { MAX_BUFFER_SIZE } else { 0 };
        // A UD buffer has a page for the payload, and at most another for the GRH.
        let entry = (srq_buffer as usize).saturating_add(2 * PAGE_SIZE);
        let extra = entries.saturating_sub(LEAST_RECV_QUEUE_SIZE);
        let new = Self(entry.saturating_mul(extra as usize));
        let growth = new.0.saturating_sub(self.0);
        let all = RESERVED.fetch_add(new.0, Relaxed).saturating_add(growth);
        // Buffers that other interfaces have yet to allocate still count as available memory, so
        // also check the sum of all reservations against the total memory.
        let fits = |bytes: usize, memory: usize| bytes <= memory.saturating_sub(memory / 4);
        match growth == 0 || (fits(growth, available_memory()) && fits(all, total_memory())) {
            true => Ok(new),
            false => Err(ENOMEM),
        }
    }
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}
