// SPDX-License-Identifier: GPL-2.0

//! The state that the stack and the worker agree on: mode, MTU, addresses, carrier and groups.
//!
//! The worker may not take RTNL, since link-down waits for it under RTNL. So it writes here, and
//! the stack's own work item makes the device follow.

use crate::shared::Shared;
use core::mem;
use ipoib_proto::{
    mtu::{Mode, MtuPolicy},
    wire::{Gid, LinkAddress, Pkey},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use net::Rtnl;

struct State {
    policy: MtuPolicy,
    /// The MTU that is being set is the policy's, and no choice of the operator's.
    is_following_policy: bool,
    address: LinkAddress,
    carrier_ok: bool,
    should_announce: bool,
    /// The stack's groups, in order, until the worker takes them.
    groups: Option<KVVec<Gid>>,
}

#[pin_data]
pub(crate) struct Settings {
    shared: Arc<Shared>,
    /// Outside the lock, since netlink reads it without sleeping.
    pkey: Atomic<u32>,
    #[pin]
    state: Mutex<State>,
}

impl Settings {
    pub(crate) fn new(
        shared: Arc<Shared>,
        policy: MtuPolicy,
        address: LinkAddress,
        pkey: Pkey,
    ) -> Result<Arc<Self>> {
        shared.set_mode(policy.mode());
        let state = State {
            policy,
            is_following_policy: false,
            address,
            carrier_ok: false,
            should_announce: false,
            groups: None,
        };
        Arc::pin_init(
            pin_init!(Self {
                shared,
                pkey: Atomic::new(pkey.get().into()),
                state <- new_mutex!(state),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn pkey(&self) -> Pkey {
        Pkey::new(self.pkey.load(Relaxed) as u16)
    }

    pub(crate) fn address(&self) -> LinkAddress {
        self.state.lock().address
    }

    /// The broadcast group that the device's address names, in the interface's partition. An
    /// address that is no group's stands for the usual one.
    pub(crate) fn broadcast(&self, rtnl: &Rtnl) -> Gid {
        let address = LinkAddress::read_from_prefix(&self.shared.device.broadcast(rtnl))
            .map_or(Gid::BROADCAST, |(address, _)| address.gid);
        let group = Some(address).filter(Gid::is_multicast);
        group.unwrap_or(Gid::BROADCAST).with_pkey(self.pkey())
    }

    pub(crate) fn policy(&self) -> MtuPolicy {
        self.state.lock().policy
    }

    /// Fails with `EINVAL` if the adapter cannot do connected mode.
    pub(crate) fn set_mode(&self, rtnl: &Rtnl, mode: Mode) -> Result {
        let mut state = self.state.lock();
        let previous = state.policy;
        state.policy.set_mode(mode).map_err(|_| EINVAL)?;
        drop(state);
        // A packet above the UD MTU must never meet datagram mode for want of this order.
        if mode == Mode::Connected {
            self.shared.set_mode(mode);
        }
        let result = self.apply_mtu(rtnl);
        let mut state = self.state.lock();
        if result.is_err() {
            // The mode was in force a moment ago, so it is possible.
            let _ = state.policy.set_mode(previous.mode());
            state.policy.choose(previous.mtu());
            self.shared.device.work_sched();
        }
        self.shared.set_mode(state.policy.mode());
        drop(state);
        self.shared.device.update_features(rtnl);
        result
    }

    /// Takes an MTU that is about to be set.
    pub(crate) fn change_mtu(&self, mtu: u32) -> Result {
        let mut state = self.state.lock();
        if !state.is_following_policy {
            if mtu > state.policy.max_mtu() {
                return Err(EINVAL);
            }
            state.policy.choose(mtu);
        }
        Ok(())
    }

    fn apply_mtu(&self, rtnl: &Rtnl) -> Result {
        let mut state = self.state.lock();
        state.is_following_policy = true;
        let (mtu, max_mtu) = (state.policy.mtu(), state.policy.max_mtu());
        drop(state);
        let result = self.shared.device.set_mtu(rtnl, mtu, max_mtu);
        self.state.lock().is_following_policy = false;
        result
    }

    /// Makes the device follow what the worker has written.
    pub(crate) fn apply(&self, rtnl: &Rtnl) -> Result {
        let device = &self.shared.device;
        let address = self.address();
        let broadcast = LinkAddress::group(self.broadcast(rtnl));
        device.set_addresses(rtnl, address.as_bytes(), broadcast.as_bytes())?;
        let result = self.apply_mtu(rtnl);

        let mut state = self.state.lock();
        if state.carrier_ok != device.carrier_ok() {
            device.set_carrier(state.carrier_ok);
            // It logs the change.
            self.shared.worker.wake();
        }
        let should_announce = mem::take(&mut state.should_announce) && state.carrier_ok;
        drop(state);
        if should_announce {
            device.notify_peers(rtnl)?;
            device.repeat_solicitations();
        }
        result
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.shared.device.work_sched();
    }

    pub(crate) fn set_identity(&self, address: LinkAddress, pkey: Pkey) {
        self.pkey.store(pkey.get().into(), Relaxed);
        self.update(|state| state.address = address);
    }

    /// Raises the carrier, on a link that carries packets of up to `ud_mtu` bytes by UD.
    pub(crate) fn raise_carrier(&self, ud_mtu: u32) {
        self.update(|state| {
            state.policy.set_group_mtu(Some(ud_mtu));
            state.carrier_ok = true;
        });
    }

    /// Takes effect at once.
    pub(crate) fn lower_carrier(&self) {
        self.update(|state| {
            state.policy.set_group_mtu(None);
            state.carrier_ok = false;
            self.shared.device.set_carrier(false);
        });
    }

    /// Has the stack send a gratuitous ARP and a neighbour advertisement, and repeat the questions
    /// that were lost while the link was down.
    pub(crate) fn announce(&self) {
        self.update(|state| state.should_announce = true);
    }

    pub(crate) fn set_groups(&self, groups: KVVec<Gid>) {
        self.state.lock().groups = Some(groups);
    }

    /// The stack's groups, if they have changed since the last call.
    pub(crate) fn take_groups(&self) -> Option<KVVec<Gid>> {
        self.state.lock().groups.take()
    }
}
