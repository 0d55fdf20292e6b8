// SPDX-License-Identifier: GPL-2.0

//! Refusing receive ring sizes that the host's memory could not fill.
//!
//! A ring's buffers are allocated long after its size is set, when a failure can no longer be
//! reported to the operator. So the memory is checked when the size is set.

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

/// A reservation of the bytes that one interface's receive buffers need beyond the default ring
/// size. The default size is never refused. The interface's `Control` owns the reservation, under
/// the control mutex, and dropping it releases the bytes.
#[derive(Default)]
pub(crate) struct RingMemory(usize);

impl RingMemory {
    /// Reserves memory for `entries` buffers on the UD QP and, if `sizes_srq`, as many on the SRQ.
    /// The caller replaces `self` with the result.
    pub(crate) fn resized(&self, entries: u32, sizes_srq: bool) -> Result<Self> {
        let srq_buffer = if sizes_srq { MAX_BUFFER_SIZE } else { 0 };
        // A UD buffer has a page for the payload, and at most another for the GRH.
        let entry = (srq_buffer as usize).saturating_add(2 * PAGE_SIZE);
        let extra = entries.saturating_sub(DEFAULT_RECV_QUEUE_SIZE);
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
