// SPDX-License-Identifier: GPL-2.0

//! Giving receive queues their buffers, where NAPI has not or could not.

use super::{
    listen::Listeners,
    pass::{Pass, NEVER, RETRY_INTERVAL},
};
use crate::{
    datapath::{Link, ReceiveQueue},
    statistics::Counter,
};
use ipoib_proto::Millis;
use kernel::prelude::*;

/// The SRQ's buffers that one pass posts. All of them take 16 MiB by default, and a REP waits.
const INSTALMENT: u32 = 32;

/// The SRQ raises an event when it is down to one in this many of its buffers.
const LOW_LEVEL: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    /// No connection has needed it.
    Empty,
    Filling,
    Full,
}

pub(super) struct Refill {
    srq: Option<ReceiveQueue>,
    level: Level,
    /// The receive queues that are not shared may lack buffers.
    is_starved: bool,
    retry_at: Millis,
    /// When to ask for the SRQ's limit event.
    watch_at: Millis,
}

impl Refill {
    pub(super) fn new(link: &Link) -> Self {
        Self {
            srq: link
                .shared_receiver(0)
                .map(|receiver| receiver.queue().clone()),
            level: Level::Empty,
            is_starved: false,
            retry_at: 0,
            watch_at: 0,
        }
    }

    /// Makes sure that the SRQ has buffers for a new connection. The rest follow.
    pub(super) fn prime(&mut self) -> Result {
        let Some(srq) = self.srq.as_ref().filter(|_| self.level == Level::Empty) else {
            return Ok(());
        };
        let result = srq.fill(INSTALMENT);
        if srq.in_use() == 0 {
            return result.map(drop);
        }
        self.level = Level::Filling;
        Ok(())
    }

    pub(super) fn advance(&mut self, listeners: &Listeners, pass: &mut Pass<'_>) {
        let ran_low = self.srq.as_ref().is_some_and(ReceiveQueue::take_ran_low);
        if ran_low {
            pass.count(Counter::SrqLow);
            self.watch_at = pass.after(RETRY_INTERVAL);
        }
        let is_starved = pass.link.take_starved();
        self.is_starved |= is_starved;
        self.level = match self.level {
            Level::Empty if pass.drains.has_queue_pairs() => Level::Filling,
            Level::Full if is_starved || ran_low => Level::Filling,
            level => level,
        };
        if pass.now >= self.retry_at && self.fill(listeners, pass.link).is_err() {
            pass.count(Counter::RefillFailure);
            self.retry_at = pass.after(RETRY_INTERVAL);
        }
        if self.is_starved || self.level == Level::Filling {
            pass.wake_at(Some(self.retry_at));
        }
        self.watch(pass);
    }

    fn fill(&mut self, listeners: &Listeners, link: &Link) -> Result {
        if self.is_starved {
            link.datagrams.receiver.queue().fill(u32::MAX)?;
            listeners.fill_own_receivers()?;
            self.is_starved = false;
        }
        if self.level == Level::Filling {
            let is_full = self
                .srq
                .as_ref()
                .map_or(Ok(true), |srq| srq.fill(INSTALMENT))?;
            if is_full {
                self.level = Level::Full;
            }
        }
        Ok(())
    }

    fn watch(&mut self, pass: &mut Pass<'_>) {
        let Some(srq) = self.srq.as_ref().filter(|_| self.level == Level::Full) else {
            return;
        };
        if pass.now >= self.watch_at {
            // The event is only a hint, and not every adapter has it.
            let _ = srq.watch_level(srq.count() / LOW_LEVEL);
            self.watch_at = NEVER;
        }
        pass.wake_at(Some(self.watch_at));
    }
}
