// SPDX-License-Identifier: GPL-2.0

//! The UD queue pair's sending side, which all lanes share.

use super::{
    fifo::Fifo,
    pipe::{Pipe, SWEEP_INTERVAL},
};
use crate::{
    common::Common,
    statistics::{or_discard, Counter},
};
use core::mem;
use kernel::sync::Arc;
use net::{Skb, TxQueue};
use rdma::UdTarget;
use sync_ext::{ones, Notify};

/// The memory that packets may take while they wait for room in the ring.
const OVERFLOW_LIMIT: usize = 16 << 20;

/// UD waits for no peer, so this long a silence means that the adapter is stuck.
const STALL_SWEEPS: u32 = (2000 / SWEEP_INTERVAL) as u32;

pub(crate) type UdPipe = Pipe<Arc<UdTarget>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OutboxHealth {
    Working,
    /// A send has failed, and those behind it are being flushed.
    Flushing,
    /// They have been, and the queue pair can be made to send again.
    Halted,
    Stalled,
}

pub(crate) struct Outbox {
    /// The interface lends it, from just before the link is published until just after.
    pipe: Option<UdPipe>,
    /// What did not fit the ring: the rest of a fragmented packet, for one.
    overflow: Fifo<(Skb, Arc<UdTarget>)>,
    overflow_bytes: usize,
    /// The transmit queues that wait for `overflow` to be empty.
    stopped_lanes: u64,
}

impl Outbox {
    pub(super) const fn new() -> Self {
        Self {
            pipe: None,
            overflow: Fifo::new(),
            overflow_bytes: 0,
            stopped_lanes: 0,
        }
    }

    pub(crate) fn install(&mut self, pipe: UdPipe) {
        self.pipe = Some(pipe);
    }

    /// Gives the pipe back, drops what waits, and lets the transmit queues go.
    pub(crate) fn remove(&mut self, common: &Common) -> Option<UdPipe> {
        for (skb, _) in self.overflow.take().drain() {
            common.statistics.count_drop(Counter::DropLinkDown, skb);
        }
        self.wake_lanes(common);
        self.pipe.take()
    }

    pub(crate) fn set_qkey(&mut self, qkey: u32) {
        if let Some(pipe) = &mut self.pipe {
            pipe.queue_mut().set_qkey(qkey);
        }
    }

    /// Takes a packet that fits the UD MTU. [`Outbox::post`] must follow.
    #[inline]
    pub(super) fn push(
        &mut self,
        skb: Skb,
        target: Arc<UdTarget>,
        common: &Common,
    ) -> Result<(), Counter> {
        let pipe = or_discard!(self.pipe.as_mut().ok_or(Counter::DropLinkDown), skb);
        if self.overflow.is_empty() && pipe.make_room(&common.statistics) {
            return pipe.push(skb, target);
        }
        pipe.await_all();
        let bytes = self.overflow_bytes.saturating_add(skb.footprint() as usize);
        if bytes > OVERFLOW_LIMIT {
            return Err(Counter::DropQueueFull.discard(skb));
        }
        self.overflow
            .push((skb, target))
            .map_err(|(skb, _)| Counter::DropNoMemory.discard(skb))?;
        self.overflow_bytes = bytes;
        Ok(())
    }

    /// Stops `queue` if packets are waiting for room. Returns whether it did.
    #[inline]
    pub(super) fn push_back_on(&mut self, queue: &TxQueue<'_>) -> bool {
        if self.overflow.is_empty() {
            return false;
        }
        self.stopped_lanes |= 1u64.wrapping_shl(queue.index().into());
        queue.stop();
        true
    }

    #[inline]
    pub(super) fn post(&mut self, common: &Common) {
        if let Some(pipe) = &mut self.pipe {
            pipe.post(&common.statistics);
        }
    }

    /// Follows an interrupt.
    pub(super) fn complete(&mut self, common: &Common) {
        if let Some(pipe) = &mut self.pipe {
            pipe.reap(&common.statistics);
        }
        self.pump(common);
    }

    /// Returns whether another sweep is needed.
    pub(super) fn sweep(&mut self, common: &Common) -> bool {
        if let Some(pipe) = &mut self.pipe {
            pipe.sweep(&common.statistics);
        }
        self.pump(common);
        self.pipe.as_ref().is_some_and(|pipe| !pipe.is_settled())
    }

    fn pump(&mut self, common: &Common) {
        let Some(pipe) = &mut self.pipe else { return };
        while !self.overflow.is_empty() && pipe.make_room(&common.statistics) {
            let Some((skb, target)) = self.overflow.pop() else {
                break;
            };
            self.overflow_bytes = self.overflow_bytes.saturating_sub(skb.footprint() as usize);
            if let Err(reason) = pipe.push(skb, target) {
                common.statistics.count(reason);
            }
        }
        if !self.overflow.is_empty() {
            pipe.await_all();
        }
        pipe.post(&common.statistics);
        if pipe.has_failed() || pipe.qp().has_failed() {
            common.notify();
        }
        if self.overflow.is_empty() {
            self.wake_lanes(common);
        }
    }

    fn wake_lanes(&mut self, common: &Common) {
        self.overflow_bytes = 0;
        for lane in ones(mem::take(&mut self.stopped_lanes)) {
            common.device.wake_queue(lane as u16);
        }
    }

    pub(crate) fn health(&mut self, common: &Common) -> OutboxHealth {
        let Some(pipe) = &mut self.pipe else {
            return OutboxHealth::Working;
        };
        if pipe.silent_sweeps() > STALL_SWEEPS {
            return OutboxHealth::Stalled;
        }
        if !pipe.has_failed() {
            return OutboxHealth::Working;
        }
        pipe.post(&common.statistics);
        pipe.reap(&common.statistics);
        match pipe.is_settled() {
            true => OutboxHealth::Halted,
            false => OutboxHealth::Flushing,
        }
    }

    /// Sends again what was flushed, now that the queue pair can.
    pub(super) fn resume(&mut self, common: &Common) {
        let Some(pipe) = &mut self.pipe else { return };
        let mut unsent = pipe.recover();
        common
            .statistics
            .add(Counter::Requeued, unsent.len() as u64);
        unsent.for_each(|(skb, _)| {
            self.overflow_bytes = self.overflow_bytes.saturating_add(skb.footprint() as usize);
        });
        unsent.append(self.overflow.take());
        self.overflow = unsent;
        self.pump(common);
    }
}
