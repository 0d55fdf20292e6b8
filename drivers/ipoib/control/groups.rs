// SPDX-License-Identifier: GPL-2.0

//! The multicast groups that the host listens to or sends to.

use super::{
    group::Group,
    pass::{Pass, RETRY_INTERVAL},
    reason::Reason,
    refusal::Refusal,
    sa_probe::SaProbe,
    subnet::Subnet,
};
use crate::{datapath::MAX_GROUPS, interface::Interface, statistics::Counter};
use core::{cell::Cell, iter, mem};
use ipoib_proto::{
    lru::Eviction,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, rcu, Arc},
};
use rdma::Qp;
use sync_ext::{now_ms, ReadSection};

/// The most joins in flight, so that a new subnet manager is not swamped.
const MAX_JOINS: usize = 32;

/// Beyond this many groups that are only sent to, the least recently used are left.
const MAX_SEND_ONLY_GROUPS: usize = 1024;

/// How many joins may be in flight when `group`'s is sent. A sweep of addresses or groups must
/// leave room for the joins that matter more.
fn join_limit(group: &Group) -> usize {
    match (group.listens(), group.solicits()) {
        (true, _) => MAX_JOINS,
        (false, false) => MAX_JOINS - MAX_JOINS / 4,
        (false, true) => MAX_JOINS / 2,
    }
}

/// Where `group` stands in the order of eviction, if it may be evicted. Solicitations come first,
/// since they can do without their group, and other groups with waiting packets last. A join in
/// flight could not be called back.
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

/// Whether `umcast` leaves a group to a program that has joined it through the verbs.
fn is_foreign(gid: &Gid, pass: &Pass<'_>) -> bool {
    let address = LinkAddress::group(*gid);
    let listens = |member: &Interface| {
        let reader = rcu::read_lock();
        let section = ReadSection::new(&reader);
        let group = member
            .link
            .get(section)
            .and_then(|link| link.groups.get(&address, section));
        group.is_some_and(|group| group.is_listened_to.load(Relaxed))
    };
    pass.link.common.has_umcast()
        && pass.hardware.port().receives_from(&gid.0)
        && !pass
            .hardware
            .family
            .with_members(|mut members| Iterator::any(&mut members, listens))
}

pub(super) struct Groups {
    pub(super) list: KVVec<Group>,
    subnet: Subnet,
    /// The host's list has changed.
    has_new_list: bool,
    /// Some of it found no room in the table.
    is_short: bool,
    /// Some of it is left to programs, for as long as they are members.
    has_foreign: bool,
}

impl Groups {
    pub(super) fn new(ud_qp: Arc<Qp>, port_mtu: u32) -> Self {
        Self {
            list: KVVec::new(),
            subnet: Subnet::new(ud_qp, port_mtu),
            has_new_list: true,
            is_short: false,
            has_foreign: false,
        }
    }

    /// The traffic class for paths, once it is known.
    pub(super) fn traffic_class(&self) -> Option<u8> {
        self.subnet
            .model
            .as_ref()
            .map(|model| model.traffic_class())
    }

    pub(super) fn obstacle(&self) -> Reason {
        self.subnet.refusal.reason
    }

    pub(super) fn note_new_list(&mut self) {
        self.has_new_list = true;
    }

    pub(super) fn follow_port(&mut self, is_active: bool) {
        let now = now_ms();
        if !is_active {
            self.subnet.refusal = Refusal::NONE;
        }
        for group in self.list.iter_mut() {
            group.follow_port(is_active, &mut self.subnet, now);
        }
    }

    /// `wanted` is the host's list, in order.
    pub(super) fn advance(&mut self, wanted: &[Gid], sa: &mut SaProbe, pass: &mut Pass<'_>) {
        let broadcast = pass.link.broadcast;
        let has_new_list = mem::take(&mut self.has_new_list)
            | (pass.is_thorough && mem::take(&mut self.has_foreign));
        let has_foreign = Cell::new(false);
        let listens = |gid: &Gid, pass: &Pass<'_>| {
            let is_listed = wanted.binary_search(gid).is_ok();
            let is_left = *gid != broadcast && is_listed && is_foreign(gid, pass);
            has_foreign.set(has_foreign.get() || is_left);
            *gid == broadcast || (is_listed && !is_left)
        };
        if has_new_list || (self.is_short && pass.is_thorough) {
            self.add_missing(
                Iterator::chain(iter::once(&broadcast), wanted),
                listens,
                pass,
            );
        }
        let link = pass.link;
        pass.take_arrivals(&link.groups, &mut self.list, |destination, pass| {
            let gid = destination.address.gid;
            Group::new(destination, gid == broadcast, listens(&gid, pass), pass.now)
        });

        let mut joins = self.list.iter().filter(|group| group.is_joining()).count();
        // Only joins in flight can end in one pass.
        let mut new_lids = [0; MAX_JOINS + 1];
        let mut places = new_lids.iter_mut();
        self.list.retain(|group| {
            if has_new_list {
                group.set_wanted(listens(&group.destination.address.gid, pass));
            }
            joins = joins.saturating_sub(group.is_joining().into());
            let lid = group.advance(joins < join_limit(group), &mut self.subnet, sa, pass);
            if let Some((lid, place)) = lid.and_then(|lid| Some((lid, places.next()?))) {
                *place = lid;
            }
            let Some(cause) = group.cause_to_end(pass) else {
                joins = joins.saturating_add(group.is_joining().into());
                return true;
            };
            group.note("left", cause, pass);
            pass.link.retire(&group.destination);
            false
        });
        for lid in new_lids.into_iter().take_while(|&lid| lid != 0) {
            self.list
                .iter_mut()
                .for_each(|group| group.yield_lid(lid, &mut self.subnet));
            pass.wake_after(0);
        }
        self.evict(wanted.len(), pass);
        self.has_foreign |= has_foreign.get();
        self.subnet.refusal.take_answer(pass);
        self.subnet.announce(pass);
    }

    /// Leaves the least recently used of the groups that are only sent to. Part of the table stays
    /// free, since the packet path cannot wait for room.
    fn evict(&mut self, listened_to: usize, pass: &mut Pass<'_>) {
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
            // The time of its last use can be a second behind.
            let used_at = group.used_at;
            group.visit_lanes(true, &self.subnet, pass);
            if group.used_at != used_at {
                pass.wake_after(RETRY_INTERVAL);
                return true;
            }
            group.note("left", "evicted", pass);
            pass.link.purge(&group.destination, Counter::DropTableFull);
            pass.link.retire(&group.destination);
            false
        });
    }

    fn add_missing<'a>(
        &mut self,
        wanted: impl Iterator<Item = &'a Gid>,
        listens: impl Fn(&Gid, &Pass<'_>) -> bool,
        pass: &mut Pass<'_>,
    ) {
        let (groups, common) = (&pass.link.groups, &pass.link.common);
        let was_short = mem::take(&mut self.is_short);
        for gid in wanted {
            let address = LinkAddress::group(*gid);
            let is_known = groups
                .get(&address, ReadSection::new(&rcu::read_lock()))
                .is_some();
            if is_known || !listens(gid, pass) {
                continue;
            }
            match groups.add(address, false, common) {
                Ok(()) => {}
                Err(Counter::DropTableFull) => {
                    if !was_short {
                        pass.count(Counter::JoinFailure);
                    }
                    self.is_short = true;
                    return;
                }
                Err(_) => {
                    self.has_new_list = true;
                    return pass.wake_after(RETRY_INTERVAL);
                }
            }
        }
    }

    /// Leaves every group.
    pub(super) fn stop(&mut self, pass: &Pass<'_>) {
        let gids = self.list.iter().map(|group| group.destination.address.gid);
        pass.hardware.leaves.add(gids);
        for group in self.list.drain_all() {
            group.note("left", "link-down", pass);
            pass.link.purge(&group.destination, Counter::DropLinkDown);
        }
        while let Some(destination) = pass.link.groups.take_arrival() {
            pass.link.purge(&destination, Counter::DropLinkDown);
        }
    }
}
