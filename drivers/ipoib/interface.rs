// SPDX-License-Identifier: GPL-2.0

//! Making and removing a port's interface.

use crate::{
    attributes,
    common::{Common, MAX_LANES},
    control::{Control, Endpoint, Hardware},
    datapath::Link,
    parameters,
    settings::Settings,
};
use ipoib_proto::{
    mtu::{Mode, MtuPolicy, MIN_MTU},
    wire::{LinkAddress, Pkey},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::AtomicFlag, Arc, Mutex},
};
use net::{link_kind::LinkKind, netdev_log};
use rdma::{sa, Port};
use sync_ext::{online_cpus, Job, RcuCell};

/// Longer than the worker takes to notice a stall by itself.
const WATCHDOG_MS: u32 = 5000;

/// One `ibN`. Locks nest in this order: RTNL, `control`, then `settings` or a transmit queue.
#[pin_data]
pub(crate) struct Interface {
    pub(crate) common: Arc<Common>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) port: Port,
    /// The packet path's state, while the interface is up and its adapter works.
    pub(crate) link: RcuCell<Link>,
    pub(crate) has_timed_out: AtomicFlag,
    #[pin]
    pub(crate) control: Mutex<Control>,
}

impl Job for Interface {
    fn run(&self) -> Option<u32> {
        self.control.lock().run(self)
    }
}

/// A port with its registered interface.
pub(crate) struct ServedPort {
    registration: Option<net::Registration<Interface>>,
    interface: Arc<Interface>,
}

impl ServedPort {
    pub(crate) fn new(
        port: Port,
        sa: &Arc<sa::Client>,
        kind: Option<Arc<LinkKind<Interface>>>,
    ) -> Result<Self> {
        let limits = port.device().limits();
        let lanes = online_cpus().min(limits.vectors).min(MAX_LANES as u32);
        let allocation = net::Allocation::new(c"ib%d", lanes as u16)?;
        let common = Common::new(allocation.device().clone())?;

        let mut hardware = Hardware::new(port.clone(), sa.clone(), common.clone())?;
        // Before the port is read, so that no change falls between the two.
        let events = hardware.watch()?;
        let state = port.state()?;
        let endpoint = Endpoint::new(&hardware, &state)?;
        hardware.probe_connected_mode()?;
        let connected_mode = hardware.connected_mode();

        let mut policy = MtuPolicy::new(endpoint.mtu(), connected_mode.mtu());
        if parameters::CONNECTED.get() {
            // The log is about to say why not.
            let _ = policy.set_mode(Mode::Connected);
        }
        let (address, pkey) = (endpoint.address(&hardware, &state), Pkey::new(state.pkey));
        let settings = Settings::new(common.clone(), policy, address, pkey)?;
        let control = Control::new(hardware, events, endpoint, state);
        let interface = Arc::pin_init(
            pin_init!(Interface {
                common,
                settings,
                port,
                link: RcuCell::empty(),
                has_timed_out: AtomicFlag::new(false),
                control <- new_mutex!(control),
            }),
            GFP_KERNEL,
        )?;

        let (port, broadcast) = (&interface.port, LinkAddress::broadcast(pkey));
        let config = net::Config {
            parent: Some(&**port.device()),
            port: port.number().saturating_sub(1) as u16,
            hardware_type: net::ARPHRD_INFINIBAND,
            address: address.as_bytes(),
            broadcast: broadcast.as_bytes(),
            mtu: policy.mtu(),
            min_mtu: MIN_MTU,
            max_mtu: policy.max_mtu(),
            scatter_gather: limits.send_segments > 1,
            watchdog_ms: WATCHDOG_MS,
            attributes: attributes::FILES,
            kind,
        };
        let registration = Some(allocation.register(config, interface.clone())?);
        netdev_log!(interface.common.device, Info, "{}\n", connected_mode);
        interface.common.worker.start(interface.clone());
        Ok(Self {
            registration,
            interface,
        })
    }
}

impl Drop for ServedPort {
    fn drop(&mut self) {
        drop(self.registration.take());
        self.interface.common.worker.stop();
    }
}
