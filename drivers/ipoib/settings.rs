// SPDX-License-Identifier: GPL-2.0

//! The state that the stack and the worker exchange: mode, MTU, addresses, carrier and groups.
//!
//! The worker must not take RTNL, because `ndo_stop` waits for the worker while holding RTNL. So
//! the worker records its changes here, and a separate work item applies them to the netdev under
//! RTNL.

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
        atomic::{Atomic, AtomicFlag, Full, Relaxed},
        Arc, Mutex,
    },
};
use net::Rtnl;
use sync_ext::Notify;

/// The part of [`Settings`] that the settings mutex guards.
struct State {
    policy: MtuPolicy,
    /// Set while the driver itself changes the MTU, so that [`Settings::change_mtu`] does not
    /// record the value as the operator's choice.
    is_following_policy: bool,
    address: LinkAddress,
    /// The carrier state that the netdev should have.
    carrier_ok: bool,
    /// [`Settings::announce`] has been called, and its request not yet applied.
    should_announce: bool,
}

/// The values that an interface's netdev should have. The interface and its control path share it.
///
/// The settings mutex, `state`, nests inside RTNL and the control mutex.
#[pin_data]
pub(crate) struct Settings {
    shared: Arc<Shared>,
    /// The P_Key. It is outside the mutex because netlink reads it where it cannot sleep.
    pkey: Atomic<u32>,
    /// The stack's multicast list has changed since the worker read it.
    has_new_groups: AtomicFlag,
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
        };
        Arc::pin_init(
            pin_init!(Self {
                shared,
                pkey: Atomic::new(pkey.get().into()),
                has_new_groups: AtomicFlag::new(false),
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

    /// Returns the MGID in the netdev's broadcast address, with the interface's P_Key in it. If
    /// that address is not multicast, the default broadcast group is used instead.
    pub(crate) fn broadcast(&self, rtnl: &Rtnl) -> Gid {
        let address = LinkAddress::read_from_prefix(&self.shared.device.broadcast(rtnl))
            .map_or(Gid::BROADCAST, |(address, _)| address.gid);
        let group = Some(address).filter(Gid::is_multicast);
        group.unwrap_or(Gid::BROADCAST).with_pkey(self.pkey())
    }

    pub(crate) fn policy(&self) -> MtuPolicy {
        self.state.lock().policy
    }

    /// Switches between datagram and connected mode, and updates the MTU and the features to match.
    ///
    /// Fails with `EINVAL` if the adapter cannot do connected mode. If the new MTU is refused, the
    /// previous mode is restored.
    pub(crate) fn set_mode(&self, rtnl: &Rtnl, mode: Mode) -> Result {
        let mut state = self.state.lock();
        let previous = state.policy;
        state.policy.set_mode(mode).map_err(|_| EINVAL)?;
        drop(state);
        // Enter connected mode before the MTU rises, and leave it only after the MTU has fallen, so
        // that datagram mode is never handed a packet above the UD MTU.
        if mode == Mode::Connected {
            self.shared.set_mode(mode);
        }
        let result = self.apply_mtu(rtnl);
        let mut state = self.state.lock();
        if result.is_err() {
            // This cannot fail, since the previous mode was in use a moment ago.
            let _ = state.policy.set_mode(previous.mode());
            state.policy.choose(previous.mtu());
            self.shared.device.work_sched();
        }
        self.shared.set_mode(state.policy.mode());
        drop(state);
        self.shared.device.update_features(rtnl);
        result
    }

    /// Checks and records the MTU that `ndo_change_mtu` is about to set.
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

    /// Sets the netdev's MTU and maximum MTU to what the policy gives.
    fn apply_mtu(&self, rtnl: &Rtnl) -> Result {
        let mut state = self.state.lock();
        state.is_following_policy = true;
        let (mtu, max_mtu) = (state.policy.mtu(), state.policy.max_mtu());
        drop(state);
        let result = self.shared.device.set_mtu(rtnl, mtu, max_mtu);
        self.state.lock().is_following_policy = false;
        result
    }

    /// Applies to the netdev what the worker has recorded: addresses, MTU, carrier and
    /// announcement.
    pub(crate) fn apply(&self, rtnl: &Rtnl) -> Result {
        let device = &self.shared.device;
        let address = self.address();
        let broadcast = LinkAddress::group(self.broadcast(rtnl));
        device.set_addresses(rtnl, address.as_bytes(), broadcast.as_bytes())?;
        let result = self.apply_mtu(rtnl);

        let mut state = self.state.lock();
        if state.carrier_ok != device.carrier_ok() {
            device.set_carrier(state.carrier_ok);
            // Wake the worker so that it logs the change of carrier.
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

    /// Changes the state, and schedules the work item that calls [`Settings::apply`].
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.shared.device.work_sched();
    }

    pub(crate) fn set_identity(&self, address: LinkAddress, pkey: Pkey) {
        self.pkey.store(pkey.get().into(), Relaxed);
        self.update(|state| state.address = address);
    }

    /// Has the carrier turned on, and records that UD carries packets of up to `ud_mtu` bytes.
    pub(crate) fn raise_carrier(&self, ud_mtu: u32) {
        self.update(|state| {
            state.policy.set_group_mtu(Some(ud_mtu));
            state.carrier_ok = true;
        });
    }

    /// Turns the carrier off immediately, without waiting for the work item.
    pub(crate) fn lower_carrier(&self) {
        self.update(|state| {
            state.policy.set_group_mtu(None);
            state.carrier_ok = false;
            self.shared.device.set_carrier(false);
        });
    }

    /// Has the stack send a gratuitous ARP and an unsolicited neighbour advertisement, and repeat
    /// the ARP requests and neighbour solicitations that were lost while the link was down.
    pub(crate) fn announce(&self) {
        self.update(|state| state.should_announce = true);
    }

    /// Has the worker read the stack's multicast list again. Does not sleep.
    pub(crate) fn note_new_groups(&self) {
        self.has_new_groups.store(true, Relaxed);
        self.shared.notify();
    }

    /// The MGIDs of the stack's multicast list, if that has changed since the last call that
    /// succeeded.
    pub(crate) fn take_groups(&self) -> Result<Option<KVVec<Gid>>> {
        if !self.has_new_groups.xchg(false, Full) {
            return Ok(None);
        }
        let device = &self.shared.device;
        let mut groups = KVVec::with_capacity(device.with_mc_list(|list| list.count()), GFP_KERNEL)
            .inspect_err(|_| self.has_new_groups.store(true, Relaxed))?;
        device.with_mc_list(|list| {
            for address in list.filter_map(|bytes| LinkAddress::ref_from_bytes(bytes).ok()) {
                // If the list has grown meanwhile, the stack has asked for another reading.
                let _ = groups.push_within_capacity(address.gid);
            }
        });
        Ok(Some(groups))
    }
}
