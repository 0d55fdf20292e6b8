// SPDX-License-Identifier: GPL-2.0

//! The context that a session's state machines share during one run of the worker.

use super::{
    change,
    hw::{Drains, IbResources, SrqRef},
    sa::SaRef,
    time::{NEVER, RETRY_INTERVAL},
};
use crate::{
    datapath::{Datapath, Neigh, NeighTable},
    params,
    settings::Settings,
    stats::Counter,
};
use core::net::Ipv6Addr;
use ipoib_proto::{
    wire::{Features, Hello, LinkAddress},
    Millis,
};
use ipoib_trace::{Change, Subject};
use kernel::{prelude::*, sync::Arc};
use net::netdev_log;
use rdma::sa::{PathQuery, PathRequest};

/// The lower bound of [`WorkCtx::idle_limit`], however the kernel's neighbour tables are tuned.
const LEAST_IDLE_LIMIT: Millis = 1000;

/// Decrements `budget`. Returns false if it was already zero.
fn take_one(budget: &mut u32) -> bool {
    budget.checked_sub(1).map(|left| *budget = left).is_some()
}

/// The context of one run of the worker. It lends the state machines the session's resources, and
/// collects the earliest time at which any of them must run again.
///
/// It lives on the stack, and exists only while the control mutex is held.
pub(super) struct WorkCtx<'a> {
    pub(super) now: Millis,
    pub(super) ib: &'a IbResources,
    pub(super) datapath: &'a Datapath,
    /// The port's SRQ, if it has one.
    pub(super) srq_ref: Option<&'a SrqRef>,
    pub(super) sa: &'a SaRef,
    pub(super) settings: &'a Settings,
    pub(super) drains: &'a mut Drains,
    /// Whether the port is active, so that SA queries and CM requests are worth sending.
    pub(super) is_online: bool,
    /// Whether this run visits every group, and not only those with events.
    pub(super) is_full_scan: bool,
    /// The broadcast group's traffic class. No path is queried until that group has been joined.
    pub(super) traffic_class: Option<u8>,
    /// How long a neighbour may go unused before it and its connections are removed. As in
    /// `ib_ipoib`, this is twice the neighbour table's garbage collection interval.
    pub(super) idle_limit: Millis,
    next: Millis,
    qp_budget: u32,
    visit_budget: u32,
}

impl<'a> WorkCtx<'a> {
    /// The most QPs that one run may create or destroy, so that `ndo_stop` never waits long for the
    /// control mutex.
    const QP_BUDGET: u32 = 16;

    /// The same for visits to peers, and for those to passive connections.
    const VISIT_BUDGET: u32 = 256;

    pub(super) fn new(
        now: Millis,
        ib: &'a IbResources,
        datapath: &'a Datapath,
        srq_ref: Option<&'a SrqRef>,
        sa: &'a SaRef,
        settings: &'a Settings,
        drains: &'a mut Drains,
    ) -> Self {
        Self {
            now,
            ib,
            datapath,
            srq_ref,
            sa,
            settings,
            drains,
            is_online: false,
            is_full_scan: false,
            traffic_class: None,
            idle_limit: net::neighbour_gc_interval_ms()
                .saturating_mul(2)
                .max(LEAST_IDLE_LIMIT),
            next: NEVER,
            qp_budget: Self::QP_BUDGET,
            visit_budget: Self::VISIT_BUDGET,
        }
    }

    /// When the worker must next run. That is at once if this run has used up its QP budget.
    pub(super) fn next(&self) -> Millis {
        match self.qp_budget {
            0 => self.now,
            _ => self.next,
        }
    }

    /// Has the worker run again no later than `time`. `None` asks for nothing.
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

    /// Takes each neighbour that is new in `table`, wraps it with `adopt`, and appends it to
    /// `list`. If memory is short, the rest are left for a later run.
    pub(super) fn take_arrivals<T>(
        &mut self,
        table: &NeighTable,
        list: &mut KVVec<T>,
        mut adopt: impl FnMut(Arc<Neigh>, &Self) -> T,
    ) {
        while table.has_arrivals() {
            if list.reserve(1, GFP_KERNEL).is_err() {
                return self.wake_after(RETRY_INTERVAL);
            }
            if let Some(neigh) = table.take_arrival() {
                let _ = list.push_within_capacity(adopt(neigh, self));
            }
        }
    }

    /// Whether another QP may be made. If not, the worker runs again at once.
    pub(super) fn take_qp_budget(&mut self) -> bool {
        take_one(&mut self.qp_budget)
    }

    /// Whether another entry of a table may be visited.
    pub(super) fn take_visit(&mut self) -> bool {
        take_one(&mut self.visit_budget)
    }

    /// Gives the next table its own number of visits, so that a busy one starves no other.
    pub(super) fn renew_visits(&mut self) {
        self.visit_budget = Self::VISIT_BUDGET;
    }

    pub(super) fn advance_drains(&mut self) {
        // Destroying has a budget of its own, so that a rush of REQs does not hold it up.
        let mut budget = Self::QP_BUDGET;
        let may_destroy = || take_one(&mut budget);
        let next = (self.drains).advance(self.datapath, self.srq_ref, self.now, may_destroy);
        self.wake_at(Some(if budget == 0 { self.now } else { next }));
    }

    pub(super) fn count(&self, counter: Counter) {
        self.datapath.shared.stats.count(counter);
    }

    /// Sends a path record query to the SA. Returns `None` if the query could not be sent.
    pub(super) fn ask(&self, request: PathRequest, timeout_ms: u32) -> Option<PathQuery> {
        let ib = self.ib;
        PathQuery::new(&ib.sa, ib.port(), request, timeout_ms, ib.notify()).ok()
    }

    /// The extensions that this interface offers and accepts.
    pub(super) fn features(&self) -> Features {
        self.datapath.shared.offers()
    }

    /// The private data that this interface puts in its CM messages.
    pub(super) fn hello(&self) -> Hello {
        self.ib.hello(self.datapath)
    }
}

impl WorkCtx<'_> {
    pub(super) fn note_connection(
        &self,
        peer: &LinkAddress,
        lane: Option<u16>,
        event: &str,
        cause: &str,
    ) {
        self.note(Subject::Connection(lane), peer, 0, event, cause);
    }

    pub(super) fn note_path(&self, peer: &LinkAddress, lid: u32, event: &str, cause: &str) {
        self.note(Subject::Path, peer, lid, event, cause);
    }

    pub(super) fn note_group(&self, group: &LinkAddress, lid: u16, event: &str, cause: &str) {
        self.note(Subject::Group, group, lid.into(), event, cause);
    }

    /// Reports an event, and logs it if debug logging is on.
    fn note(&self, subject: Subject, address: &LinkAddress, lid: u32, event: &str, cause: &str) {
        let (device, gid, qpn) = (
            &self.datapath.shared.device,
            &address.gid.0,
            address.qpn.get(),
        );
        let change = Change {
            subject,
            gid,
            qpn,
            lid,
            event,
            cause,
        };
        change::report(&change, self.ib.port(), &self.datapath.shared);
        if params::wants_log(address.is_multicast()) {
            let what = match subject {
                Subject::Connection(_) => "connection",
                Subject::Path => "path",
                Subject::Group | Subject::Port => "group",
            };
            let gid = Ipv6Addr::from(*gid);
            netdev_log!(
                device,
                Debug,
                "{:?} QP {:#08x}: {} {}, cause {}\n",
                gid,
                qpn,
                what,
                event,
                cause
            );
        }
    }
}
