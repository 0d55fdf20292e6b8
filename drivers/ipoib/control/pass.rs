// SPDX-License-Identifier: GPL-2.0

//! One pass of the worker over a session's state machines.

use super::{drain::Drains, shared_queue::Lease, Hardware};
use crate::{
    datapath::{Destination, Directory, Link},
    settings::Settings,
    statistics::Counter,
};
use ipoib_proto::{
    wire::{Greeting, Hello},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::sa::{PathQuery, PathRequest};

/// A time that never comes.
pub(super) const NEVER: Millis = Millis::MAX;

/// How soon to try again after a shortage.
pub(super) const RETRY_INTERVAL: Millis = 50;

/// How soon to look again for something that raises no event.
pub(super) const POLL_INTERVAL: Millis = 5;

/// However the neighbour tables are tuned.
const LEAST_IDLE_LIMIT: Millis = 1000;

pub(super) struct Pass<'a> {
    pub(super) now: Millis,
    pub(super) hardware: &'a Hardware,
    pub(super) link: &'a Link,
    /// The port's SRQ, if it has one.
    pub(super) lease: Option<&'a Lease>,
    pub(super) settings: &'a Settings,
    pub(super) drains: &'a mut Drains,
    /// Whether the port is active, so that the fabric is worth asking.
    pub(super) is_online: bool,
    /// Whether to look at everything, and not only at what has news.
    pub(super) is_thorough: bool,
    /// The silence after which a destination and its connections are forgotten: `ib_ipoib`'s.
    pub(super) idle_limit: Millis,
    next: Millis,
    effort: u32,
}

impl<'a> Pass<'a> {
    /// The queue pairs that one pass may make or destroy, so that link-down never waits long for
    /// it.
    const EFFORT: u32 = 16;

    pub(super) fn new(
        now: Millis,
        hardware: &'a Hardware,
        link: &'a Link,
        lease: Option<&'a Lease>,
        settings: &'a Settings,
        drains: &'a mut Drains,
    ) -> Self {
        Self {
            now,
            hardware,
            link,
            lease,
            settings,
            drains,
            is_online: false,
            is_thorough: false,
            idle_limit: net::neighbour_gc_interval_ms()
                .saturating_mul(2)
                .max(LEAST_IDLE_LIMIT),
            next: NEVER,
            effort: Self::EFFORT,
        }
    }

    /// When the next pass is due.
    pub(super) fn next(&self) -> Millis {
        self.next
    }

    pub(super) fn wake_at(&mut self, time: Option<Millis>) {
        self.next = self.next.min(time.unwrap_or(NEVER));
    }

    pub(super) fn after(&self, delay: Millis) -> Millis {
        self.now.saturating_add(delay)
    }

    pub(super) fn wake_after(&mut self, delay: Millis) {
        self.wake_at(Some(self.after(delay)));
    }

    /// Whether something last used at `used_at` has been idle for too long.
    pub(super) fn is_idle(&self, used_at: Millis) -> bool {
        self.now.saturating_sub(used_at) >= self.idle_limit
    }

    /// Adds to `list` what `adopt` makes of each destination that is new in `directory`.
    pub(super) fn take_arrivals<T>(
        &mut self,
        directory: &Directory,
        list: &mut KVVec<T>,
        adopt: impl Fn(Arc<Destination>, &Self) -> T,
    ) {
        while directory.has_arrivals() {
            if list.reserve(1, GFP_KERNEL).is_err() {
                return self.wake_after(RETRY_INTERVAL);
            }
            if let Some(destination) = directory.take_arrival() {
                let _ = list.push_within_capacity(adopt(destination, self));
            }
        }
    }

    /// Whether there is time for a slow verb. If not, another pass follows at once.
    pub(super) fn spend_effort(&mut self) -> bool {
        let had_some = self.effort != 0;
        self.effort = self.effort.saturating_sub(1);
        if self.effort == 0 {
            self.wake_after(0);
        }
        had_some
    }

    pub(super) fn count(&self, counter: Counter) {
        self.link.common.statistics.count(counter);
    }

    /// Sends a path query, if it can.
    pub(super) fn ask(&self, request: PathRequest, timeout_ms: u32) -> Option<PathQuery> {
        let hardware = self.hardware;
        PathQuery::new(
            &hardware.sa,
            hardware.port(),
            request,
            timeout_ms,
            hardware.alarm(),
        )
        .ok()
    }

    /// Whether a connection may leave checksums unfinished, given the peer's private data.
    pub(super) fn agrees_on_checksums(&self, private: &[u8]) -> bool {
        self.link.common.negotiates_checksums() && Greeting::offers_checksums(private)
    }

    /// Our private data.
    pub(super) fn hello(&self) -> Hello {
        self.hardware.hello(self.link)
    }
}
