// SPDX-License-Identifier: GPL-2.0

//! Allocating and registering a network device.

use crate::{
    bindings,
    device::raw_device,
    ethtool,
    family::Presence,
    features,
    operations::{header_ops, work},
    queue_stats,
    rtnl_link::RtnlLink,
    sysfs, Device, Family, Operations, Rtnl,
};
use core::{
    marker::PhantomData,
    ptr::{self, NonNull},
};
use dma_ext::Adapter;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{rcu, Arc},
    time::msecs_to_jiffies,
};

/// A complete network driver: a type that implements both the netdev and the ethtool operations.
pub trait Driver: Operations + ethtool::Operations {}

impl<T: Operations + ethtool::Operations> Driver for T {}

/// The `ARPHRD_` types that a device may have.
///
/// The set is restricted because for some other types, such as 6LoWPAN, the stack treats the
/// device's private area as a structure of its own.
#[derive(Clone, Copy)]
#[repr(u16)]
pub enum HardwareType {
    /// `ARPHRD_INFINIBAND`.
    Infiniband = bindings::ARPHRD_INFINIBAND as u16,
}

/// The initial settings of a broadcast-capable device that is not Ethernet.
pub struct Config<'a, T: 'static> {
    /// The device's `ARPHRD_` type.
    pub hardware_type: HardwareType,
    /// The device's link address.
    pub address: &'a [u8],
    /// The link's broadcast address.
    pub broadcast: &'a [u8],
    /// The initial MTU.
    pub mtu: u32,
    /// The smallest MTU that users may set.
    pub min_mtu: u32,
    /// The largest MTU that users may set.
    pub max_mtu: u32,
    /// The number of queues that are in use.
    pub real_num_queues: u16,
    /// Whether the driver accepts skbs with fragments (`NETIF_F_SG`).
    pub scatter_gather: bool,
    /// Whether the hardware offloads IPv4 checksums and TSO (`NETIF_F_IP_CSUM` and `NETIF_F_TSO`).
    pub offloads_sends: bool,
    /// Whether the driver itself takes any checksum (`NETIF_F_HW_CSUM`), and GSO packets of TCP and
    /// UDP, also in tunnels. It must then have [`Operations::fix_features`].
    pub carries_gso: bool,
    /// Whether the driver gives received packets a flow hash (`NETIF_F_RXHASH`).
    pub hashes_flows: bool,
    /// Whether the hardware verifies receive checksums (`NETIF_F_RXCSUM`).
    pub verifies_checksums: bool,
    /// How long a queue may be stopped before [`Operations::tx_timeout`].
    pub watchdog_ms: u32,
    /// The device's files in `/sys/class/net`.
    pub attributes: &'static [sysfs::Attribute<T>],
}

/// A device's private area, as `netdev_priv()` returns it. It is written once, just before
/// registration.
#[repr(C)]
pub(crate) struct Private<T: 'static> {
    /// `ib_ipoib` reads the first word of the private area of any InfiniBand device that it is
    /// asked to create a child of. This value makes `ib_ipoib` refuse the request.
    decoy: *const c_void,
    /// The same driver state as in `registered`, stored here to save the packet path an
    /// indirection.
    pub(crate) driver: *const T,
    pub(crate) registered: *mut RegisteredDevice<T>,
    /// Runs [`Operations::work`]. C initialises and locks it.
    pub(crate) work: bindings::rs_netdev_work,
}

impl<T> Private<T> {
    /// # Safety
    ///
    /// `device` is allocated, and was made for a `T`.
    #[inline(always)]
    pub(crate) unsafe fn of(device: *const bindings::net_device) -> *mut Self {
        // SAFETY: By the function's contract.
        unsafe { compat::netdev_priv(device) }.cast()
    }
}

/// The state that a device needs from just before it is registered until the core has released it.
///
/// A [`Registration`] owns this value, except for a child, where the device's `priv_destructor`
/// frees it. The fields never change, so they need no lock.
pub(crate) struct RegisteredDevice<T: 'static> {
    pub(crate) driver: Arc<T>,
    pub(crate) device: Arc<Device>,
    attributes: KBox<sysfs::Group<T>>,
    /// `None` if the device is neither a parent nor a child.
    pub(crate) family: Option<Arc<Family<T>>>,
    /// A child's references to its parent. This field is dropped last, because the parent's removal
    /// waits for the [`Presence`].
    pub(crate) parent: Option<(Arc<Device>, Arc<Presence>)>,
}

impl<T: 'static> RegisteredDevice<T> {
    /// # Safety
    ///
    /// As for [`driver`](crate::operations::driver).
    pub(crate) unsafe fn of<'a>(device: *const bindings::net_device) -> &'a Self {
        // SAFETY: By the function's contract.
        unsafe { &*(*Private::<T>::of(device)).registered }
    }

    /// The parent, or else the device itself.
    pub(crate) fn lower(&self) -> *mut bindings::net_device {
        self.parent
            .as_ref()
            .map_or(&self.device, |(parent, _)| parent)
            .as_raw()
    }
}

impl<T: Driver> RegisteredDevice<T> {
    /// Registers `device` with no carrier, and adds it to `family`. The caller frees the result
    /// once the core has released the device.
    ///
    /// # Safety
    ///
    /// `device` was made for a `T`, and this is the first attempt to register it. Its namespace and
    /// its `rtnl_link_ops`, if it has any, are alive.
    pub(crate) unsafe fn register(
        _: &Rtnl,
        device: Arc<Device>,
        config: Config<'_, T>,
        driver: Arc<T>,
        family: Option<Arc<Family<T>>>,
        parent: Option<(Arc<Device>, Arc<Presence>)>,
    ) -> Result<NonNull<Self>> {
        if config.real_num_queues > device.queues() {
            return Err(EINVAL);
        }
        family.as_deref().map_or(Ok(()), Family::make_room)?;
        let attributes = sysfs::Group::new(config.attributes)?;
        let registered = KBox::new(
            Self {
                driver,
                device,
                attributes,
                family,
                parent,
            },
            GFP_KERNEL,
        )?;
        // SAFETY: By the function's contract.
        unsafe { registered.configure(&config) }?;
        let (raw, driver) = (registered.device.as_raw(), Arc::as_ptr(&registered.driver));
        let registered = KBox::into_raw(registered);
        // SAFETY: The private area has this type, and RTNL is held. After a failure the core has
        // removed the files and makes no more calls, so the `RegisteredDevice` is ours again.
        unsafe {
            Private::of(raw).write(Private {
                decoy: bindings::ipoib_decoy(),
                driver,
                registered,
                work: pin_init::zeroed(),
            });
            bindings::netdev_work_init(&raw mut (*Private::<T>::of(raw)).work, raw, work::<T>());
            to_result(bindings::register_netdevice(raw))
                .inspect_err(|_| drop(KBox::from_raw(registered)))?;
            (*registered).join_family();
            Ok(NonNull::new_unchecked(registered))
        }
    }

    /// # Safety
    ///
    /// RTNL is held, and the device has never been registered.
    unsafe fn configure(&self, config: &Config<'_, T>) -> Result {
        let (raw, queues) = (self.device.as_raw(), config.real_num_queues.into());
        let in_software = bindings::NETIF_F_HW_CSUM | features::GSO;
        let optional = [
            (config.scatter_gather, bindings::NETIF_F_SG),
            (config.offloads_sends, features::HARDWARE),
            (config.carries_gso, in_software),
            (config.hashes_flows, bindings::NETIF_F_RXHASH),
            (config.verifies_checksums, bindings::NETIF_F_RXCSUM),
        ];
        let optional = optional
            .iter()
            .filter(|(has, _)| *has)
            .fold(0, |all, (_, feature)| all | feature);
        // SAFETY: Nothing uses these fields before registration. The tables are static, or are
        // ours.
        unsafe {
            (*raw).header_ops = header_ops::<T>();
            (*raw).ethtool_ops = ethtool::ops::<T>();
            bindings::netdev_set_stat_ops(raw, queue_stats::ops::<T>());
            (*raw).sysfs_groups[0] = self.attributes.as_raw();
            (*raw).type_ = config.hardware_type as u16;
            (*raw).addr_assign_type = bindings::NET_ADDR_PERM as u8;
            (*raw).hard_header_len = T::HARD_HEADER_LEN.into();
            (*raw).mtu = config.mtu;
            (*raw).min_mtu = config.min_mtu;
            (*raw).max_mtu = config.max_mtu;
            (*raw).flags =
                bindings::net_device_flags_IFF_BROADCAST | bindings::net_device_flags_IFF_MULTICAST;
            (*raw).watchdog_timeo = msecs_to_jiffies(config.watchdog_ms) as c_int;
            (*raw).hw_features = optional;
            (*raw).hw_enc_features = optional & in_software;
            (*raw).features =
                optional | bindings::NETIF_F_HIGHDMA | bindings::NETIF_F_VLAN_CHALLENGED;
            bindings::netif_keep_dst(raw);
            // Disable netpoll, because it transmits with interrupts off, where a `SpinLockBh` may
            // not be taken.
            bindings::netif_disable_netpoll(raw);
            bindings::netif_carrier_off(raw);
            to_result(bindings::netif_set_real_num_queues(raw, queues, queues))?;
            self.device.map_queues(queues);
            self.device
                .write_addresses(config.address, config.broadcast)
        }
    }
}

/// The owner of a registered device that is not a child. Dropping the value takes RTNL, and
/// unregisters the device's children and then the device.
///
/// The device is set up with `netif_keep_dst()`, so that packets keep their routes and the driver
/// can report a path MTU.
///
/// # Invariants
///
/// This value owns `registered`, whose device is registered. Nothing else unregisters the device:
/// its `dellink` deletes only children, and the device moves to the initial namespace when its own
/// namespace exits.
pub struct Registration<T: Operations> {
    registered: NonNull<RegisteredDevice<T>>,
    /// Keeps the `rtnl_link_ops` registered, for this device and its children.
    _kind: Option<Arc<RtnlLink<T>>>,
}

// SAFETY: All that the `RegisteredDevice` holds is `Send`, and a device may be unregistered from
// any thread.
unsafe impl<T: Operations> Send for Registration<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Operations> Sync for Registration<T> {}

/// A device that is allocated but not yet registered, so that a driver can build its state around
/// it.
///
/// # Invariants
///
/// `device` was made for a `T`, and has never been registered.
pub struct Allocation<T> {
    device: Arc<Device>,
    _driver: PhantomData<fn(&T)>,
}

impl<T: Driver> Allocation<T> {
    /// Allocates a device with `alloc_netdev_mqs()`. Registration replaces `%d` in `name_template`
    /// with a number.
    pub fn new(name_template: &CStr, queues: u16) -> Result<Self> {
        Ok(Self {
            device: Arc::new(Device::new::<T>(name_template, queues)?, GFP_KERNEL)?,
            _driver: PhantomData,
        })
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Registers the device with `register_netdevice()`, with the carrier off.
    ///
    /// `place` is the adapter and the port number, counted from 0. The device is created in the
    /// adapter's network namespace.
    pub fn register(
        self,
        place: (&dyn Adapter, u16),
        config: Config<'_, T>,
        driver: Arc<T>,
    ) -> Result<Registration<T>> {
        self.register_as(place, None, config, driver, None)
    }

    /// As [`Allocation::register`], and makes the device the parent of `family`, which must be new.
    /// With a `kind`, users can add and delete its children through rtnetlink.
    pub fn register_parent(
        self,
        place: (&dyn Adapter, u16),
        kind: Option<Arc<RtnlLink<T>>>,
        config: Config<'_, T>,
        driver: Arc<T>,
        family: Arc<Family<T>>,
    ) -> Result<Registration<T>> {
        family.claim_parent()?;
        self.register_as(place, kind, config, driver, Some(family))
    }

    fn register_as(
        self,
        (adapter, port): (&dyn Adapter, u16),
        kind: Option<Arc<RtnlLink<T>>>,
        config: Config<'_, T>,
        driver: Arc<T>,
        family: Option<Arc<Family<T>>>,
    ) -> Result<Registration<T>> {
        let raw = self.device.as_raw();
        let namespace = hold_namespace(adapter);
        // SAFETY: By the type invariants nothing uses these fields yet. `Device` puts the parent's
        // reference. The `Registration` keeps `kind`, and the namespace is held until the device is
        // in it.
        let registered = unsafe {
            (*raw).rtnl_link_ops = kind.as_ref().map_or(ptr::null(), |kind| kind.as_raw());
            if let Some(parent) = adapter.bus_device() {
                (*raw).dev.parent = bindings::get_device(raw_device(parent));
            }
            ((*raw).dev_port, (*raw).dev_id) = (port, port);
            namespace.inspect(|held| bindings::dev_net_set(raw, held.as_ptr()));
            // Keep a reference to the device until RTNL is released, because `rtnl_unlock()`
            // finishes the cleanup of a failed registration.
            let device = self.device.clone();
            let result = Rtnl::with(|rtnl| {
                RegisteredDevice::register(rtnl, device, config, driver, family, None)
            });
            namespace.inspect(|held| bindings::put_net(held.as_ptr()));
            result
        }?;
        Ok(Registration {
            registered,
            _kind: kind,
        })
    }
}

/// Takes a reference to the adapter's namespace, unless the namespace is exiting.
fn hold_namespace(adapter: &dyn Adapter) -> Option<NonNull<bindings::net>> {
    let _reader = rcu::read_lock();
    // SAFETY: By `Adapter`'s contract.
    NonNull::new(unsafe { bindings::maybe_get_net(adapter.namespace().cast()) })
}

impl<T: Operations> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariants. When the device is unregistered, the core has released
        // it.
        unsafe {
            let registered = self.registered.as_ref();
            registered
                .family
                .iter()
                .for_each(|family| family.dissolve());
            bindings::unregister_netdev(registered.device.as_raw());
            drop(KBox::from_raw(self.registered.as_ptr()));
        }
    }
}
