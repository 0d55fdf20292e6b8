// SPDX-License-Identifier: GPL-2.0

//! An IPoIB interface, parent or child: its creation, its registration and changes to its address.

mod child;
mod debugfs;
mod ethtool;
mod genl;
mod netlink;
mod ops;
mod sysfs;

pub(crate) use debugfs::Root;
pub(crate) use sysfs::PARENT_FILES;

use crate::{
    control::{Control, GroupRow, IbResources, Origin, PeerRow, Plan, Session},
    datapath::Datapath,
    settings::Settings,
    shared::Shared,
};
use debugfs_ext::Files;
use ipoib_proto::{
    mtu::MIN_MTU,
    wire::{Guid, LinkAddress},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use net::{sysfs::Attribute, Family, Rtnl};
use rdma::Port;
use sync_ext::{Job, NoIo, RcuCell};

/// The timeout of the stack's transmit watchdog. It is longer than the worker takes to detect a
/// stalled send queue by itself.
const WATCHDOG_MS: u32 = 5000;

/// One IPoIB netdev: a port's parent interface, or one of its children.
///
/// The netdev's registration, the worker and the debugfs files hold references to it. Locks nest in
/// this order: RTNL, `control`, `family`, then `settings` or a transmit queue's lock.
#[pin_data]
pub(crate) struct Interface {
    pub(crate) shared: Arc<Shared>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) port: Port,
    /// The port's family: the parent interface and all of its children.
    pub(crate) family: Arc<Family<Interface>>,
    pub(crate) origin: Origin,
    /// The packet path's state, while the interface is up and its adapter works.
    pub(crate) datapath: Arc<RcuCell<Datapath>>,
    /// The control path. This is the "control mutex" that other comments refer to.
    #[pin]
    pub(crate) control: Mutex<Control>,
    /// The driver's debugfs directory, unless the kernel has no debugfs.
    pub(crate) debugfs: Option<Root>,
    /// The interface's own debugfs directory and its files. Changes only under RTNL.
    #[pin]
    pub(crate) dir: Mutex<Option<Files<Arc<Interface>>>>,
}

impl Job for Interface {
    fn run(&self) -> Option<u32> {
        self.control.lock().run()
    }
}

impl Interface {
    pub(crate) fn new(
        ib: IbResources,
        plan: Plan,
        family: Arc<Family<Self>>,
        debugfs: Option<Root>,
    ) -> Result<Arc<Self>> {
        let (shared, port) = (ib.shared.clone(), ib.port().clone());
        let control = Control::new(ib, &plan)?;
        let (settings, datapath) = (control.settings().clone(), control.datapath().clone());
        Arc::pin_init(
            pin_init!(Self {
                shared,
                settings,
                port,
                family,
                origin: plan.origin,
                datapath,
                control <- new_mutex!(control),
                debugfs,
                dir <- new_mutex!(None),
            }),
            GFP_KERNEL,
        )
    }

    /// Builds the netdev's configuration, registers the netdev by calling `register`, and starts
    /// the worker. The worker runs until `ndo_uninit`.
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
            real_num_queues: self.shared.lanes(),
            scatter_gather: adapter.limits().max_send_sge > 1,
            offloads_sends: adapter.offloads_sends(),
            carries_gso: true,
            hashes_flows: true,
            verifies_checksums: adapter.verifies_checksums(),
            watchdog_ms: WATCHDOG_MS,
            attributes,
        })?;
        self.shared.worker.start(self.clone());
        Ok(registered)
    }

    /// Runs `change` under the control mutex, and then applies the resulting settings to the
    /// netdev.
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

    /// Calls `batch` under the control mutex until it returns false, or there is no session. The
    /// worker can have the mutex between two calls.
    fn in_batches(&self, mut batch: impl FnMut(&Session) -> Result<bool>) -> Result {
        while self
            .control
            .lock()
            .session()
            .map_or(Ok(false), &mut batch)?
        {}
        Ok(())
    }

    /// Calls `visit` with each peer's row from `position` on; see [`Session::visit_peers`].
    fn visit_peers(&self, position: &mut u64, visit: &mut dyn FnMut(&PeerRow) -> Result) -> Result {
        self.in_batches(|session| session.visit_peers(position, visit))
    }

    /// The same for the groups.
    fn visit_groups(
        &self,
        position: &mut u64,
        visit: &mut dyn FnMut(&GroupRow) -> Result,
    ) -> Result {
        self.in_batches(|session| session.visit_groups(position, visit))
    }

    /// Passes the netdev's broadcast address to the control path, since the operator may have set
    /// it.
    pub(crate) fn follow_broadcast(&self, rtnl: &Rtnl) {
        let (group, _noio) = (self.settings.broadcast(rtnl), NoIo::enter());
        self.control.lock().choose_broadcast(group);
    }

    /// Fails with `EADDRINUSE` if a running interface of this port has the same P_Key but another
    /// GUID. The IB core lets a port join a group under only one GID, so the second interface would
    /// never get a carrier.
    pub(crate) fn check_sole_guid(&self, rtnl: &Rtnl) -> Result {
        let (pkey, gid) = (self.settings.pkey(), self.settings.address().gid);
        let is_rival = |member: &Self| {
            member.shared.device.running(rtnl)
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

    /// Sets the hardware address of an interface that is down. Only the GUID may differ from the
    /// current address. If the interface is a parent, its children take the new GUID too.
    pub(crate) fn set_address(&self, rtnl: &Rtnl, requested: &LinkAddress) -> Result {
        if self.port.device().is_virtual_function() {
            return Err(EOPNOTSUPP);
        }
        if self.shared.device.running(rtnl) {
            return Err(EBUSY);
        }
        let (mut address, guid) = (self.settings.address(), requested.gid.guid());
        address.gid = address.gid.with_guid(guid);
        if address != *requested || guid == Guid::default() {
            return Err(EINVAL);
        }
        let children = self
            .family
            .children(rtnl)
            .filter(|_| self.origin == Origin::Port);
        let take = |interface: &Self| {
            interface.reconfigure(rtnl, |control| {
                control.choose_guid(guid);
                Ok(())
            })
        };
        children.fold(take(self), |result, child| result.and(take(&child)))
    }
}
