// SPDX-License-Identifier: GPL-2.0

//! Posting receive buffers from the worker, where NAPI has not posted them or could not.

use super::{cm::Listeners, ctx::WorkCtx, time::RETRY_INTERVAL};
use crate::stats::Counter;
use core::iter;
use ipoib_proto::Millis;

/// The retry state for refilling an interface's receive queues. The session owns it, under the
/// control mutex.
#[derive(Default)]
pub(super) struct Refill {
    /// The UD receive queue, or a connection's own receive queue, may lack buffers.
    is_starved: bool,
    retry_at: Millis,
}

impl Refill {
    /// Asks the SRQ's worker for buffers if they are needed, and refills the other receive queues
    /// here.
    pub(super) fn advance(&mut self, listeners: &Listeners, ctx: &mut WorkCtx<'_>) {
        let is_starved = ctx.datapath.take_starved();
        if let Some(srq_ref) = ctx
            .srq_ref
            .filter(|_| is_starved || ctx.drains.in_use() != 0)
        {
            srq_ref.want_buffers(is_starved);
        }
        self.is_starved |= is_starved;
        if self.is_starved && ctx.now >= self.retry_at {
            let datagrams = iter::once(&ctx.datapath.datagrams.recv_cq);
            self.is_starved = Iterator::chain(datagrams, listeners.own_rqs())
                .any(|recv_cq| recv_cq.queue().fill(u32::MAX).is_err());
            if self.is_starved {
                ctx.count(Counter::RefillFailure);
                self.retry_at = ctx.after(RETRY_INTERVAL);
            }
        }
        if self.is_starved {
            ctx.wake_at(Some(self.retry_at));
        }
    }
}
