// SPDX-License-Identifier: GPL-2.0

//! A port that the driver serves, with its parent interface.

use crate::{
    budget::Budget,
    control::{IbResources, Leaves, Origin, Overrides, Plan},
    netdev::{Interface, Root, PARENT_FILES},
    params,
    params::MAX_LANES,
    shared::Shared,
};
use dma_ext::{Adapter, HeldNetdev};
use ipoib_proto::wire::Pkey;
use kernel::{prelude::*, sync::Arc};
use net::{netdev_log, rtnl_link::RtnlLink, Family, Rtnl};
use rdma::{sa, NetDevParams, Port};

/// One port of an adapter, with its registered parent interface. The IB client's data for the
/// adapter owns it until the adapter is removed or the module is unloaded.
pub(crate) struct ServedPort {
    /// The parent's registration. Dropping it unregisters the children too.
    _registration: net::Registration<Interface>,
    _leaves: AwaitedLeaves,
    /// The port's family: the parent interface and all of its child interfaces.
    family: Arc<Family<Interface>>,
    number: u32,
}

/// A guard that, when dropped, waits for the SA to answer the port's multicast leaves. The order of
/// [`ServedPort`]'s fields makes that happen after the interfaces have gone down.
struct AwaitedLeaves(Arc<Leaves>);

impl Drop for AwaitedLeaves {
    fn drop(&mut self) {
        self.0.wait();
    }
}

impl ServedPort {
    /// Creates and registers the parent interface of `port`.
    pub(crate) fn new(
        port: Port,
        sa: &Arc<sa::Client>,
        kind: Option<Arc<RtnlLink<Interface>>>,
        debugfs: Option<Root>,
    ) -> Result<Self> {
        let max_lanes = port
            .device()
            .limits()
            .num_comp_vectors
            .min(MAX_LANES as u32);
        let allocation = net::Allocation::new(c"ib%d", max_lanes as u16)?;
        let budget = Budget::new(params::tx_memory())?;
        let shared = Shared::new(allocation.device().clone(), port.device(), budget)?;
        let family = Family::new()?;
        let ib = IbResources::for_parent(port.clone(), sa.clone(), shared)?;
        let (connected_mode, leaves) = (ib.connected_mode(), ib.leaves.clone());
        let interface = Interface::new(
            ib,
            Plan::new(Origin::Port, Overrides::default()),
            family.clone(),
            debugfs,
        )?;

        let place: (&dyn Adapter, u16) = (&**port.device(), port.number().saturating_sub(1) as u16);
        let registration = interface.register(PARENT_FILES, |config| {
            allocation.register_parent(place, kind, config, interface.clone(), family.clone())
        })?;
        netdev_log!(interface.shared.device, Info, "{}\n", connected_mode);
        Ok(Self {
            _registration: registration,
            _leaves: AwaitedLeaves(leaves),
            family,
            number: port.number(),
        })
    }

    /// Renames the debugfs directories of the port's interfaces after the adapter was renamed.
    pub(crate) fn follow_adapters_name(&self) {
        Rtnl::with(|rtnl| {
            self.family
                .members(rtnl)
                .for_each(|member| member.name_dir(rtnl))
        });
    }

    /// Finds the netdev for an incoming RDMA CM request: the interface that has the query's P_Key
    /// and GID, or the bond over that interface. If several match, the IP address decides.
    pub(crate) fn get_net_dev_by_params(&self, query: &NetDevParams) -> Option<HeldNetdev> {
        if query.port != self.number {
            return None;
        }
        self.family.with_members(|members| {
            let mut fitting = members.filter(|member| {
                member.settings.pkey() == Pkey::new(query.pkey)
                    && query
                        .gid
                        .is_none_or(|gid| member.settings.address().gid.0 == gid)
            });
            let first = fitting.next()?;
            let Some(second) = fitting.next() else {
                return first.shared.device.hold_representative();
            };
            let address = query.address?;
            Iterator::chain([first, second].into_iter(), fitting)
                .find_map(|member| member.shared.device.hold_owner_of(address))
        })
    }
}
