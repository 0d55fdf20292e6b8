// SPDX-License-Identifier: GPL-2.0

//! Making a device known to the stack.

use crate::{
    bindings,
    device::raw_device,
    ethtool,
    link_kind::{self, LinkKind},
    operations::header_ops,
    sysfs, Device, Operations,
};
use core::{marker::PhantomData, ptr::NonNull};
use dma_ext::Adapter;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{rcu, Arc},
    time::msecs_to_jiffies,
};

/// How a broadcast-capable device that is no Ethernet starts out.
pub struct Config<'a, T: 'static> {
    /// The hardware that it belongs to, in whose namespace it starts.
    pub parent: Option<&'a dyn Adapter>,
    /// Which of the parent's ports it is, from 0.
    pub port: u16,
    /// Its `ARPHRD_` type.
    pub hardware_type: u16,
    /// Its link address.
    pub address: &'a [u8],
    /// The link's broadcast address.
    pub broadcast: &'a [u8],
    /// Its MTU.
    pub mtu: u32,
    /// The least MTU that users may set.
    pub min_mtu: u32,
    /// The greatest.
    pub max_mtu: u32,
    /// Whether packets may come in several pieces.
    pub scatter_gather: bool,
    /// How long a queue may be stopped before [`Operations::transmit_timeout`].
    pub watchdog_ms: u32,
    /// Its files in `/sys/class/net`.
    pub attributes: &'static [sysfs::Attribute<T>],
    /// Its kind in rtnetlink.
    pub kind: Option<Arc<LinkKind<T>>>,
}

/// A registered device. Dropping it takes the interface down and unregisters it, under RTNL.
///
/// The driver's packets keep their routes, so that it can report a path MTU.
///
/// # Invariants
///
/// `device` is registered, and its private area points to `driver`. Nothing else unregisters it:
/// its kind cannot delete links, and it moves to the first namespace when its own ends.
pub struct Registration<T: Operations> {
    device: Arc<Device>,
    driver: Arc<T>,
    _attributes: KBox<sysfs::Group<T>>,
    _kind: Option<Arc<LinkKind<T>>>,
}

/// A device that the stack does not know yet, so that a driver can build its state around it.
///
/// # Invariants
///
/// `device` was made for a `T`, and has never been registered.
pub struct Allocation<T> {
    device: Arc<Device>,
    _driver: PhantomData<fn(&T)>,
}

impl<T: Operations + ethtool::Operations + link_kind::Operations> Allocation<T> {
    /// Allocates a device. Its name has `%d` for a number.
    pub fn new(name_template: &CStr, queues: u16) -> Result<Self> {
        build_assert!(u32::from(T::ADDRESS_LEN) <= bindings::MAX_ADDR_LEN);
        Ok(Self {
            device: Arc::new(Device::new::<T>(name_template, queues)?, GFP_KERNEL)?,
            _driver: PhantomData,
        })
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Registers it with no carrier.
    pub fn register(self, config: Config<'_, T>, driver: Arc<T>) -> Result<Registration<T>> {
        let device = self.device;
        let attributes = sysfs::Group::new(config.attributes)?;
        let raw = device.as_raw();
        let gather = match config.scatter_gather {
            true => bindings::NETIF_F_SG,
            false => 0,
        };
        // SAFETY: Nothing uses these fields before registration. The tables are static, or are kept until it is
        // unregistered. `Device` puts the parent's reference.
        unsafe {
            (*raw).header_ops = header_ops::<T>();
            (*raw).ethtool_ops = ethtool::ops::<T>();
            (*raw).sysfs_groups[0] = attributes.as_raw();
            if let Some(kind) = &config.kind {
                (*raw).rtnl_link_ops = kind.as_raw();
            }
            if let Some(parent) = config.parent.and_then(Adapter::bus_device) {
                (*raw).dev.parent = bindings::get_device(raw_device(parent));
            }
            (*raw).dev_port = config.port;
            (*raw).dev_id = config.port;
            (*raw).type_ = config.hardware_type;
            (*raw).addr_len = T::ADDRESS_LEN;
            (*raw).hard_header_len = T::HEADER_LEN.into();
            (*raw).mtu = config.mtu;
            (*raw).min_mtu = config.min_mtu;
            (*raw).max_mtu = config.max_mtu;
            (*raw).flags =
                bindings::net_device_flags_IFF_BROADCAST | bindings::net_device_flags_IFF_MULTICAST;
            (*raw).watchdog_timeo = msecs_to_jiffies(config.watchdog_ms) as c_int;
            (*raw).hw_features = gather;
            (*raw).features =
                gather | bindings::NETIF_F_HIGHDMA | bindings::NETIF_F_VLAN_CHALLENGED;
            bindings::netif_keep_dst(raw);
            // Netpoll transmits with interrupts off, where a `SpinLockBh` may not be taken.
            bindings::netif_disable_netpoll(raw);
            bindings::netif_carrier_off(raw);
            device.write_addresses(config.address, config.broadcast)?;
        }

        let namespace = config.parent.and_then(hold_namespace);
        // SAFETY: The namespace is held. The private area has room for a pointer, and `driver` is
        // kept until the device is unregistered.
        to_result(unsafe {
            let private = bindings::netdev_priv(raw).cast::<*const T>();
            private.write(Arc::as_ptr(&driver));
            namespace.inspect(|held| bindings::dev_net_set(raw, held.as_ptr()));
            let status = bindings::register_netdev(raw);
            namespace.inspect(|held| bindings::put_net(held.as_ptr()));
            status
        })?;
        Ok(Registration {
            device,
            driver,
            _attributes: attributes,
            _kind: config.kind,
        })
    }
}

/// Takes a reference to the adapter's namespace, unless that is ending.
fn hold_namespace(adapter: &dyn Adapter) -> Option<NonNull<bindings::net>> {
    let _reader = rcu::read_lock();
    // SAFETY: By `Adapter`'s contract.
    NonNull::new(unsafe { bindings::maybe_get_net(adapter.namespace().cast()) })
}

impl<T: Operations> Registration<T> {
    /// The driver's state.
    pub fn driver(&self) -> &Arc<T> {
        &self.driver
    }
}

impl<T: Operations> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariants. When this returns, the stack has stopped calling.
        unsafe { bindings::unregister_netdev(self.device.as_raw()) }
    }
}
