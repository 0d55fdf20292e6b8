// SPDX-License-Identifier: GPL-2.0

//! The multicast groups that the host listens to or sends to.

mod broadcast;
mod diagnosis;
mod group;

pub(crate) use group::GroupRow;

use super::{
    ctx::WorkCtx,
    status::{Cap, NoCarrier, Resource},
    time::RETRY_INTERVAL,
};
use crate::{datapath::MAX_GROUPS, stats::Counter};
use broadcast::Broadcast;
use core::{cell::Cell, iter, mem};
use diagnosis::Diagnosis;
use group::Group;
use ipoib_proto::{
    lru::Eviction,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};
use rdma::Qp;
use sync_ext::{now_ms, ReadSection};

/// The most joins in flight, so that a new subnet manager is not swamped.
const MAX_JOINS: usize = 32;

/// Beyond this many groups that are only sent to, the least recently used are left.
const MAX_SEND_ONLY_GROUPS: usize = 1024;

/// `group` may send its join only while fewer than this many joins are in flight. Send-only groups
/// get lower limits, so that a scan of many addresses or groups leaves room for the joins that
/// matter more.
fn join_limit(group: &Group) -> usize {
    match (group.listens(), group.solicits()) {
        (true, _) => MAX_JOINS,
        (false, false) => MAX_JOINS - MAX_JOINS / 4,
        (false, true) => MAX_JOINS / 2,
    }
}

/// Returns `group`'s rank for eviction, lowest first, or `None` if it must not be evicted.
///
/// Solicited-node groups go first, since solicitations can use the broadcast group instead. Other
/// groups with waiting packets go last. A group that the host listens to is never evicted, nor is
/// one whose join is in flight, because the join cannot be cancelled.
fn eviction_rank(group: &Group) -> Option<Millis> {
    const LATER: Millis = 1 << 48;
    let rank =
        group
            .used_at
            .saturating_add(match (group.solicits(), group.has_waiting_packets()) {
                (true, _) => 0,
                (false, false) => LATER,
                (false, true) => 2 * LATER,
            });
    (!group.listens() && !group.is_joining()).then_some(rank)
}

/// Whether `umcast` is set and a user-space verbs program has joined the group, so that the
/// interface must not join it to receive.
fn is_foreign(gid: &Gid, ctx: &WorkCtx<'_>) -> bool {
    ctx.datapath.shared.has_umcast()
        && ctx.ib.port().receives_from(&gid.0)
        && !ctx.ib.full_members.contains(gid)
}

/// All multicast groups of an interface, including the broadcast group. The session owns them,
/// under the control mutex.
pub(super) struct Groups {
    /// The groups, in the order of their serial numbers.
    pub(super) list: KVVec<Group>,
    last_serial: u64,
    broadcast: Broadcast,
    /// The host's multicast list has changed.
    has_new_list: bool,
    /// Some groups on the host's list did not fit in the table. Each full scan tries them again.
    is_short: bool,
    /// Some groups on the host's list are left to user-space programs (see [`is_foreign`]). Each
    /// full scan checks whether the programs are still members.
    has_foreign: bool,
}

impl Groups {
    pub(crate) fn new(ud_qp: Arc<Qp>, port_mtu: u32) -> Self {
        Self {
            list: KVVec::new(),
            last_serial: 0,
            broadcast: Broadcast::new(ud_qp, port_mtu),
            has_new_list: true,
            is_short: false,
            has_foreign: false,
        }
    }

    /// The traffic class for path queries, which is known once the broadcast group has been joined.
    pub(super) fn traffic_class(&self) -> Option<u8> {
        self.broadcast
            .model
            .as_ref()
            .map(|model| model.traffic_class())
    }

    pub(super) fn no_carrier(&self) -> NoCarrier {
        self.broadcast.diagnosis.reason
    }

    pub(super) fn caps(&self) -> [Cap; 3] {
        let count = |test: fn(&Group) -> bool| self.list.iter().filter(|group| test(group)).count();
        [
            Cap(Resource::Groups, self.list.len(), MAX_GROUPS),
            Cap(
                Resource::SendOnlyGroups,
                count(|group| !group.listens()),
                MAX_SEND_ONLY_GROUPS,
            ),
            Cap(Resource::JoinsInFlight, count(Group::is_joining), MAX_JOINS),
        ]
    }

    pub(super) fn note_new_list(&mut self) {
        self.has_new_list = true;
    }

    pub(super) fn follow_port(&mut self, is_active: bool) {
        let now = now_ms();
        if !is_active {
            self.broadcast.diagnosis = Diagnosis::NONE;
        }
        for group in self.list.iter_mut() {
            group.follow_port(is_active, &mut self.broadcast, now);
        }
    }

    /// Brings the groups in line with `wanted`, the host's sorted multicast list, and runs each
    /// group's state machine.
    pub(crate) fn advance(&mut self, wanted: &[Gid], ctx: &mut WorkCtx<'_>) {
        let broadcast_gid = ctx.datapath.broadcast;
        let has_new_list = mem::take(&mut self.has_new_list)
            | (ctx.is_full_scan && mem::take(&mut self.has_foreign));
        let has_foreign = Cell::new(false);
        let listens = |gid: &Gid, ctx: &WorkCtx<'_>| {
            let is_listed = wanted.binary_search(gid).is_ok();
            let is_left = *gid != broadcast_gid && is_listed && is_foreign(gid, ctx);
            has_foreign.set(has_foreign.get() || is_left);
            *gid == broadcast_gid || (is_listed && !is_left)
        };
        if has_new_list || (self.is_short && ctx.is_full_scan) {
            self.add_missing(
                Iterator::chain(iter::once(&broadcast_gid), wanted),
                listens,
                ctx,
            );
        }
        let datapath = ctx.datapath;
        ctx.take_arrivals(&datapath.groups, &mut self.list, |neigh, ctx| {
            let gid = neigh.address.gid;
            self.last_serial = self.last_serial.saturating_add(1);
            Group::new(
                neigh,
                self.last_serial,
                gid == broadcast_gid,
                listens(&gid, ctx),
                ctx.now,
            )
        });

        let mut joins = self.list.iter().filter(|group| group.is_joining()).count();
        // Collect the MLIDs of the joins that succeed in this run. Only joins that were in flight
        // can, which bounds their number.
        let mut new_lids = [0; MAX_JOINS + 1];
        let mut places = new_lids.iter_mut();
        self.list.retain(|group| {
            if has_new_list {
                group.set_wanted(listens(&group.neigh.address.gid, ctx));
            }
            joins = joins.saturating_sub(group.is_joining().into());
            let lid = group.advance(joins < join_limit(group), &mut self.broadcast, ctx);
            if let Some((lid, place)) = lid.and_then(|lid| Some((lid, places.next()?))) {
                *place = lid;
            }
            let Some(cause) = group.cause_to_end(ctx) else {
                joins = joins.saturating_add(group.is_joining().into());
                return true;
            };
            group.note("left", cause, ctx);
            ctx.datapath.retire(&group.neigh);
            false
        });
        for lid in new_lids.into_iter().take_while(|&lid| lid != 0) {
            self.list
                .iter_mut()
                .for_each(|group| group.yield_lid(lid, &mut self.broadcast));
            ctx.wake_after(0);
        }
        self.evict(wanted.len(), ctx);
        self.has_foreign |= has_foreign.get();
        self.broadcast.diagnosis.take_answer(ctx);
        self.broadcast.announce(ctx);
    }

    /// Leaves the least recently used of the groups that are only sent to. Part of the table stays
    /// free, since the packet path cannot wait for room.
    fn evict(&mut self, listened_to: usize, ctx: &mut WorkCtx<'_>) {
        let room = MAX_GROUPS.saturating_sub(listened_to);
        let limit = MAX_SEND_ONLY_GROUPS.min(room.saturating_sub(room / 4));
        let send_only = self.list.iter().filter(|group| !group.listens()).count();
        let Some(excess @ 1..) = send_only.checked_sub(limit) else {
            return;
        };
        let mut eviction = Eviction::new(self.list.iter().filter_map(eviction_rank), excess);
        self.list.retain(|group| {
            if !eviction_rank(group).is_some_and(|rank| eviction.takes(rank)) {
                return true;
            }
            // `used_at` can be a second out of date, so read the lanes again before evicting.
            let used_at = group.used_at;
            group.visit_lanes(true, &self.broadcast, ctx);
            if group.used_at != used_at {
                ctx.wake_after(RETRY_INTERVAL);
                return true;
            }
            group.note("left", "evicted", ctx);
            ctx.datapath.purge(&group.neigh, Counter::DropTableFull);
            ctx.datapath.retire(&group.neigh);
            false
        });
    }

    /// Adds to the neighbour table each group in `wanted` that the host listens to and the table
    /// lacks.
    fn add_missing<'a>(
        &mut self,
        wanted: impl Iterator<Item = &'a Gid>,
        listens: impl Fn(&Gid, &WorkCtx<'_>) -> bool,
        ctx: &mut WorkCtx<'_>,
    ) {
        let (groups, shared) = (&ctx.datapath.groups, &ctx.datapath.shared);
        let was_short = mem::take(&mut self.is_short);
        for gid in wanted {
            let address = LinkAddress::group(*gid);
            let is_known = groups
                .get(&address, ReadSection::new(&rcu::read_lock()))
                .is_some();
            if is_known || !listens(gid, ctx) {
                continue;
            }
            match groups.add(address, false, shared) {
                Ok(()) => {}
                Err(Counter::DropTableFull) => {
                    if !was_short {
                        ctx.count(Counter::JoinFailure);
                    }
                    self.is_short = true;
                    return;
                }
                Err(_) => {
                    self.has_new_list = true;
                    return ctx.wake_after(RETRY_INTERVAL);
                }
            }
        }
    }

    /// Leaves every group.
    pub(crate) fn stop(&mut self, ctx: &WorkCtx<'_>) {
        let gids = self.list.iter().map(|group| group.neigh.address.gid);
        ctx.ib.leaves.add(gids);
        for group in self.list.drain_all() {
            group.note("left", "link-down", ctx);
            ctx.datapath.purge(&group.neigh, Counter::DropLinkDown);
        }
        while let Some(neigh) = ctx.datapath.groups.take_arrival() {
            ctx.datapath.purge(&neigh, Counter::DropLinkDown);
        }
    }
}
