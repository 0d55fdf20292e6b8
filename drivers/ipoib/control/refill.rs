// SPDX-License-Identifier: GPL-2.0

//! Giving an interface's receive queues their buffers, where NAPI has not or could not.

use super::{
    listen::Listeners,
    pass::{Pass, RETRY_INTERVAL},
};
use crate::statistics::Counter;
use core::iter;
use ipoib_proto::Millis;

#[derive(Default)]
pub(super) struct Refill {
    /// The receive queues that are not shared may lack buffers.
    is_starved: bool,
    retry_at: Millis,
}

impl Refill {
    pub(super) fn advance(&mut self, listeners: &Listeners, pass: &mut Pass<'_>) {
        let is_starved = pass.link.take_starved();
        if let Some(lease) = pass
            .lease
            .filter(|_| is_starved || pass.drains.in_use() != 0)
        {
            lease.want_buffers(is_starved);
        }
        self.is_starved |= is_starved;
        if self.is_starved && pass.now >= self.retry_at {
            let datagrams = iter::once(&pass.link.datagrams.recv_cq);
            self.is_starved = Iterator::chain(datagrams, listeners.own_receivers())
                .any(|recv_cq| recv_cq.queue().fill(u32::MAX).is_err());
            if self.is_starved {
                pass.count(Counter::RefillFailure);
                self.retry_at = pass.after(RETRY_INTERVAL);
            }
        }
        if self.is_starved {
            pass.wake_at(Some(self.retry_at));
        }
    }
}
