// SPDX-License-Identifier: GPL-2.0

//! The multicast groups that the host listens to or sends to.

use super::{
    group::Group,
    pass::{Pass, RETRY_INTERVAL},
    subnet::Subnet,
};
use crate::statistics::Counter;
use core::{iter, mem};
use ipoib_proto::wire::{Gid, LinkAddress, Qpn};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};
use rdma::Qp;
use sync_ext::{now_ms, ReadSection};

/// The most joins in flight, so that a new subnet manager is not swamped.
const MAX_JOINS: usize = 32;

pub(super) struct Groups {
    list: KVVec<Group>,
    subnet: Subnet,
    /// The host's list has changed.
    has_new_list: bool,
    /// Some of it found no room in the table.
    is_short: bool,
}

impl Groups {
    pub(super) fn new(ud_qp: Arc<Qp>, port_mtu: u32) -> Self {
        Self {
            list: KVVec::new(),
            subnet: Subnet::new(ud_qp, port_mtu),
            has_new_list: true,
            is_short: false,
        }
    }

    /// The traffic class for paths, once it is known.
    pub(super) fn traffic_class(&self) -> Option<u8> {
        self.subnet
            .model
            .as_ref()
            .map(|model| model.traffic_class())
    }

    pub(super) fn note_new_list(&mut self) {
        self.has_new_list = true;
    }

    pub(super) fn follow_port(&mut self, is_active: bool) {
        let now = now_ms();
        for group in self.list.iter_mut() {
            group.follow_port(is_active, &mut self.subnet, now);
        }
    }

    /// `wanted` is the host's list, in order.
    pub(super) fn advance(&mut self, wanted: &[Gid], pass: &mut Pass<'_>) {
        let broadcast = LinkAddress::broadcast(pass.link.pkey).gid;
        let listens = |gid: &Gid| *gid == broadcast || wanted.binary_search(gid).is_ok();
        let has_new_list = mem::take(&mut self.has_new_list);
        if has_new_list || (self.is_short && pass.is_thorough) {
            self.add_missing(Iterator::chain(iter::once(&broadcast), wanted), pass);
        }
        while pass.link.groups.has_arrivals() {
            if self.list.reserve(1, GFP_KERNEL).is_err() {
                pass.wake_after(RETRY_INTERVAL);
                break;
            }
            if let Some(destination) = pass.link.groups.take_arrival() {
                let gid = destination.address.gid;
                let group = Group::new(destination, gid == broadcast, listens(&gid), pass.now);
                let _ = self.list.push_within_capacity(group);
            }
        }

        let mut joins = self.list.iter().filter(|group| group.is_joining()).count();
        self.list.retain(|group| {
            let is_wanted = match has_new_list {
                true => listens(&group.destination.address.gid),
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
            pass.link.retire(&group.destination);
            false
        });
        self.subnet.announce(pass);
    }

    fn add_missing<'a>(&mut self, wanted: impl Iterator<Item = &'a Gid>, pass: &mut Pass<'_>) {
        let (groups, common) = (&pass.link.groups, &pass.link.common);
        let was_short = mem::take(&mut self.is_short);
        for gid in wanted {
            let address = LinkAddress::new(Qpn::MULTICAST, *gid, false);
            if groups
                .get(&address, ReadSection::new(&rcu::read_lock()))
                .is_some()
            {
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
            pass.link.purge(&group.destination);
        }
        while let Some(destination) = pass.link.groups.take_arrival() {
            pass.link.purge(&destination);
        }
    }
}
