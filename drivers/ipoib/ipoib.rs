// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand, with connected mode (RFC 4391 and RFC 4755).
//!
//! `Documentation/architecture.md` describes the parts and their locks.

#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

mod budget;
mod control;
mod datapath;
mod netdev;
mod params;
mod port;
mod settings;
mod shared;
mod stats;
mod uapi;

use control::RingMemory;
use dma_ext::HeldNetdev;
use kernel::{prelude::*, sync::Arc};
use net::{genl, rtnl_link::RtnlLink, Notifier};
use netdev::{Interface, Root};
use port::ServedPort;
use rdma::{sa, NetDevParams};

module! {
    type: Module,
    name: "ib_ipoib_rs",
    description: "IP over InfiniBand, with connected mode",
    license: "GPL v2",
    alias: ["rtnl-link-ipoib"],
}

/// The loaded module. Dropping it unregisters the IB client, which removes every interface.
struct Module {
    _family: genl::Registration,
    _client: rdma::Registration<Client>,
}

impl kernel::Module for Module {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        params::settle();
        if let Some(entries) = params::recv_queue_size() {
            RingMemory::default()
                .resized(entries, true)
                .inspect_err(|_| pr_err!("too little memory for recv_queue_size={}\n", entries))?;
        }
        let client = Client {
            kind: register_kind()?,
            sa: sa::Client::new()?,
            debugfs: Root::new(c"ib_ipoib_rs").ok(),
            _notifier: Notifier::new::<Interface>()?,
        };
        pr_info!("version {}\n", param_ext::version().unwrap_or_default());
        let _client = rdma::Registration::new(client)?;
        Ok(Self {
            _family: genl::Registration::new::<Interface, LocalModule>()?,
            _client,
        })
    }
}

/// Registers the rtnetlink link kind `ipoib`, which only one driver can have.
///
/// If `ib_ipoib` has the kind already, this driver loads only if `hcas=` names the adapters to
/// serve, and then runs without the kind (`None`).
fn register_kind() -> Result<Option<Arc<RtnlLink<Interface>>>> {
    match RtnlLink::register() {
        Err(EEXIST) if params::chooses_adapters() => {
            pr_info!("ib_ipoib has the link kind, so modes can be set only through sysfs\n");
            Ok(None)
        }
        Err(EEXIST) => {
            pr_err!("ib_ipoib is loaded: unload it, or name the adapters to serve with hcas=\n");
            Err(EBUSY)
        }
        result => result.map(Some),
    }
}

/// The driver's `ib_client`, to which the IB core reports each adapter. It holds what all ports
/// share, and does not change after the module has loaded.
struct Client {
    /// The rtnetlink link kind, or `None` if `ib_ipoib` has it.
    kind: Option<Arc<RtnlLink<Interface>>>,
    sa: Arc<sa::Client>,
    debugfs: Option<Root>,
    _notifier: Notifier,
}

#[vtable]
impl rdma::Client for Client {
    const NAME: &'static CStr = c"ipoib_rs";

    type Data = KVec<ServedPort>;

    fn add(&self, adapter: Arc<rdma::Device>) -> Result<Self::Data> {
        let name = adapter
            .name()
            .inspect_err(|error| pr_err!("cannot serve an adapter: {:?}\n", error))?;
        if !params::serves(name.to_bytes()) {
            return Err(ENODEV);
        }
        let mut served = KVec::new();
        for port in rdma::Port::all_of(&adapter) {
            let number = port.number();
            let result = ServedPort::new(port, &self.sa, self.kind.clone(), self.debugfs.clone())
                .and_then(|port| Ok(served.push(port, GFP_KERNEL)?));
            if let Err(error) = result {
                pr_err!("cannot serve {} port {}: {:?}\n", &*name, number, error);
            }
        }
        Ok(served)
    }

    fn rename(ports: &Self::Data) {
        ports.iter().for_each(ServedPort::follow_adapters_name);
    }

    fn get_net_dev_by_params(ports: &Self::Data, query: &NetDevParams) -> Option<HeldNetdev> {
        ports
            .iter()
            .find_map(|port| port.get_net_dev_by_params(query))
    }
}
