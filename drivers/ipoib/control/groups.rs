// SPDX-License-Identifier: GPL-2.0

//! The multicast groups that the host listens to or sends to.

use super::{
    group::Group,
    pass::{Pass, RETRY_INTERVAL},
    reason::Reason,
    refusal::Refusal,
    subnet::Subnet,
};
use crate::{interface::Interface, statistics::Counter};
use core::{cell::Cell, iter, mem};
use ipoib_proto::wire::{Gid, LinkAddress, Qpn};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, rcu, Arc},
};
use rdma::Qp;
use sync_ext::{now_ms, ReadSection};

/// The most joins in flight, so that a new subnet manager is not swamped.
const MAX_JOINS: usize = 32;

/// Whether `umcast` leaves a group to a program that has joined it through the verbs.
fn is_foreign(gid: &Gid, pass: &Pass<'_>) -> bool {
    let address = LinkAddress::new(Qpn::MULTICAST, *gid, false);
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
    pub(super) fn advance(&mut self, wanted: &[Gid], pass: &mut Pass<'_>) {
        let broadcast = LinkAddress::broadcast(pass.link.pkey).gid;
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
        self.list.retain(|group| {
            let is_wanted = match has_new_list {
                true => listens(&group.destination.address.gid, pass),
                false => group.listens(),
            };
            if is_wanted && !group.listens() {
                group.start_listening();
            }
            joins = joins.saturating_sub(group.is_joining().into());
            if is_wanted || !group.listens() {
                group.advance(joins < MAX_JOINS, &mut self.subnet, pass);
            }
            let is_in_use = !pass.is_idle(group.used_at) || group.has_waiting_packets();
            if is_wanted || (!group.listens() && is_in_use) {
                joins = joins.saturating_add(group.is_joining().into());
                return true;
            }
            group.note(
                "left",
                if group.listens() { "unwanted" } else { "idle" },
                pass,
            );
            pass.link.retire(&group.destination);
            false
        });
        self.has_foreign |= has_foreign.get();
        self.subnet.refusal.take_answer(pass);
        self.subnet.announce(pass);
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
            let address = LinkAddress::new(Qpn::MULTICAST, *gid, false);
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
        for group in self.list.drain_all() {
            group.note("left", "link-down", pass);
            pass.link.purge(&group.destination);
        }
        while let Some(destination) = pass.link.groups.take_arrival() {
            pass.link.purge(&destination);
        }
    }
}
