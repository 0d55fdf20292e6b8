// SPDX-License-Identifier: GPL-2.0

//! Refusing receive rings that the host's memory could not fill.
//!
//! A ring gets its buffers long after it gets its size, when nobody could be told of a failure.

use crate::params::DEFAULT_RECV_QUEUE_SIZE;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma::MAX_BUFFER_SIZE;
use sync_ext::{available_memory, total_memory};

/// The sum of all reservations.
static RESERVED: Atomic<usize> = Atomic::new(0);

/// The bytes that one interface's receive buffers may take beyond those of the default size, which
/// is never refused. It belongs to the interface's `Control`.
#[derive(Default)]
pub(crate) struct RingMemory(usize);

impl RingMemory {
    /// Reserves memory for `entries` buffers on the UD queue pair and, if `sizes_srq`, as many on
    /// the SRQ. The result is to replace `self`.
    pub(crate) fn resized(&self, entries: u32, sizes_srq: bool) -> Result<Self> {
        let srq_buffer = if sizes_srq { MAX_BUFFER_SIZE } else { 0 };
        // A UD buffer has a page for the payload, and at most another for the route header.
        let entry = (srq_buffer as usize).saturating_add(2 * PAGE_SIZE);
        let extra = entries.saturating_sub(DEFAULT_RECV_QUEUE_SIZE);
        let new = Self(entry.saturating_mul(extra as usize));
        let growth = new.0.saturating_sub(self.0);
        let all = RESERVED.fetch_add(new.0, Relaxed).saturating_add(growth);
        // Buffers that other interfaces have yet to allocate still look available, so the sum is
        // held to the total as well.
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
