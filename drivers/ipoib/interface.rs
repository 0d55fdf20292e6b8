// SPDX-License-Identifier: GPL-2.0

//! An interface, parent or child: making it, and changing its address.

use crate::{
    common::Common,
    control::{Control, Hardware, Wishes},
    datapath::Link,
    debugfs::Root,
    parameters,
    settings::Settings,
};
use debugfs_ext::Files;
use ipoib_proto::{
    mtu::{Mode, MtuPolicy, MIN_MTU},
    wire::{Guid, LinkAddress},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::AtomicFlag, Arc, Mutex},
};
use net::{sysfs::Attribute, Family, Rtnl};
use rdma::Port;
use sync_ext::{Job, NoIo, RcuCell};

/// Longer than the worker takes to notice a stall by itself.
const WATCHDOG_MS: u32 = 5000;

/// What an interface was made by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// It is the port's parent.
    Port,
    Sysfs,
    Netlink,
}

/// How a new interface starts out.
pub(crate) struct Plan {
    origin: Origin,
    pub(crate) wishes: Wishes,
    /// Connected mode is left out where the adapter has none.
    pub(crate) mode: Mode,
    pub(crate) mtu: Option<u32>,
}

impl Plan {
    pub(crate) fn new(origin: Origin, wishes: Wishes) -> Self {
        let mode = match parameters::CONNECTED.get() {
            true => Mode::Connected,
            false => Mode::Datagram,
        };
        Self {
            origin,
            wishes,
            mode,
            mtu: None,
        }
    }
}

/// Locks nest in this order: RTNL, `control`, `family`, then `settings` or a transmit queue.
#[pin_data]
pub(crate) struct Interface {
    pub(crate) common: Arc<Common>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) port: Port,
    pub(crate) family: Arc<Family<Interface>>,
    pub(crate) origin: Origin,
    /// The packet path's state, while the interface is up and its adapter works.
    pub(crate) link: RcuCell<Link>,
    pub(crate) has_timed_out: AtomicFlag,
    #[pin]
    pub(crate) control: Mutex<Control>,
    /// The driver's folder, unless the kernel has no debugfs.
    pub(crate) debugfs: Option<Root>,
    #[pin]
    pub(crate) dir: Mutex<Option<Files<Arc<Interface>>>>,
}

impl Job for Interface {
    fn run(&self) -> Option<u32> {
        self.control.lock().run(self)
    }
}

impl Interface {
    pub(crate) fn new(hardware: Hardware, plan: Plan, debugfs: Option<Root>) -> Result<Arc<Self>> {
        let (common, port, family) = (
            hardware.common.clone(),
            hardware.port().clone(),
            hardware.family.clone(),
        );
        let rc_mtu = hardware.connected_mode().mtu();
        let control = Control::new(hardware, plan.wishes, plan.origin)?;
        let (address, ud_mtu) = control.endpoint().ok_or(ENODEV)?;

        let mut policy = MtuPolicy::new(ud_mtu, rc_mtu);
        // The parent's line in the log says why not.
        let _ = policy.set_mode(plan.mode);
        if let Some(mtu) = plan.mtu {
            policy.choose(mtu.min(policy.max_mtu()));
        }
        let settings = Settings::new(common.clone(), policy, address, control.pkey())?;
        Arc::pin_init(
            pin_init!(Self {
                common,
                settings,
                port,
                family,
                origin: plan.origin,
                link: RcuCell::empty(),
                has_timed_out: AtomicFlag::new(false),
                control <- new_mutex!(control),
                debugfs,
                dir <- new_mutex!(None),
            }),
            GFP_KERNEL,
        )
    }

    /// Has `register` make it known to the stack. Its worker runs until the stack lets go.
    pub(crate) fn register<R>(
        self: &Arc<Self>,
        attributes: &'static [Attribute<Self>],
        register: impl FnOnce(net::Config<'_, Self>) -> Result<R>,
    ) -> Result<R> {
        let (adapter, policy) = (self.port.device(), self.settings.policy());
        let address = self.settings.address();
        let broadcast = LinkAddress::group(self.control.lock().broadcast());
        let registered = register(net::Config {
            hardware_type: net::HardwareType::Infiniband,
            address: address.as_bytes(),
            broadcast: broadcast.as_bytes(),
            mtu: policy.mtu(),
            min_mtu: MIN_MTU,
            max_mtu: policy.max_mtu(),
            real_num_queues: self.common.lanes(),
            scatter_gather: adapter.limits().max_send_sge > 1,
            offloads_sends: adapter.offloads_sends(),
            verifies_checksums: adapter.verifies_checksums(),
            watchdog_ms: WATCHDOG_MS,
            attributes,
        })?;
        self.common.worker.start(self.clone());
        Ok(registered)
    }

    /// Changes the control path's state for somebody who holds RTNL, and makes the device follow.
    pub(crate) fn reconfigure(
        &self,
        rtnl: &Rtnl,
        change: impl FnOnce(&mut Control) -> Result,
    ) -> Result {
        let noio = NoIo::enter();
        let result = change(&mut self.control.lock());
        drop(noio);
        result.and(self.settings.apply(rtnl))
    }

    /// Has the control path use the device's broadcast address, which the operator may have set.
    pub(crate) fn follow_broadcast(&self, rtnl: &Rtnl) {
        let (group, _noio) = (self.settings.broadcast(rtnl), NoIo::enter());
        self.control.lock().choose_broadcast(self, group);
    }

    /// The IB core lets a port join a group under one GID only, so a second would have no carrier.
    pub(crate) fn check_sole_guid(&self, rtnl: &Rtnl) -> Result {
        let (pkey, gid) = (self.settings.pkey(), self.settings.address().gid);
        let is_rival = |member: &Self| {
            member.common.device.running(rtnl)
                && member.settings.pkey() == pkey
                && member.settings.address().gid.guid() != gid.guid()
        };
        match self
            .family
            .with_members(|mut members| Iterator::any(&mut members, is_rival))
        {
            true => Err(EADDRINUSE),
            false => Ok(()),
        }
    }

    /// Only the GUID may change. A parent's children take it too.
    pub(crate) fn set_address(&self, rtnl: &Rtnl, wish: &LinkAddress) -> Result {
        if self.port.device().is_virtual_function() {
            return Err(EOPNOTSUPP);
        }
        if self.common.device.running(rtnl) {
            return Err(EBUSY);
        }
        let (mut address, guid) = (self.settings.address(), wish.gid.guid());
        address.gid = address.gid.with_guid(guid);
        if address != *wish || guid == Guid::default() {
            return Err(EINVAL);
        }
        let children = self
            .family
            .children(rtnl)
            .filter(|_| self.origin == Origin::Port);
        let take = |interface: &Self| {
            interface.reconfigure(rtnl, |control| {
                control.choose_guid(interface, guid);
                Ok(())
            })
        };
        children.fold(take(self), |result, child| result.and(take(&child)))
    }
}
