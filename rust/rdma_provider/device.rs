// SPDX-License-Identifier: GPL-2.0

//! Registering an adapter with the IB core.

use crate::{bindings, dma, dma::Dma, ops, parent::Parent, Features, Limits, Provider, RegionId};
use core::{mem::ManuallyDrop, ptr};
use kernel::{
    error::to_result,
    new_spinlock_irq,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Acquire, Atomic},
        Arc, SpinLockIrq,
    },
    types::Opaque,
};

/// What does not change in an adapter's life.
pub struct Config<'a> {
    /// The module that implements it.
    pub module: &'static ThisModule,
    /// Its name, which is also its node description.
    pub name: &'a CStr,
    /// The name and number of the platform device that is made to be its parent.
    pub parent: (&'static CStr, u16),
    /// The node GUID.
    pub guid: u64,
    /// The number of ports.
    pub ports: u8,
    /// The number of completion vectors.
    pub vectors: u8,
    /// Consumers use kernel addresses in place of DMA mappings.
    pub virtual_dma: bool,
    /// `rdma_alloc_netdev` fails, which keeps the IPoIB driver written in C away.
    pub refuses_netdevs: bool,
    /// The core offers it to kernel clients, its own MAD layer among them.
    pub kernel_clients: bool,
    /// What it can do.
    pub limits: Limits,
    /// What else it offers.
    pub features: Features,
}

/// A change in a port's state.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum PortEvent {
    /// It became active.
    Active = bindings::ib_event_type_IB_EVENT_PORT_ACTIVE,
    /// It stopped being active.
    Error = bindings::ib_event_type_IB_EVENT_PORT_ERR,
    /// Its LID changed.
    Lid = bindings::ib_event_type_IB_EVENT_LID_CHANGE,
    /// Its partition table changed.
    Pkey = bindings::ib_event_type_IB_EVENT_PKEY_CHANGE,
    /// Its GID changed.
    Gid = bindings::ib_event_type_IB_EVENT_GID_CHANGE,
    /// Its subnet manager changed.
    Sm = bindings::ib_event_type_IB_EVENT_SM_CHANGE,
    /// The subnet manager wants every subscription made again.
    Reregister = bindings::ib_event_type_IB_EVENT_CLIENT_REREGISTER,
}

/// A registered device, and its number of ports.
struct Target(*mut bindings::ib_device, u8);

// SAFETY: Events may be dispatched from any thread.
unsafe impl Send for Target {}

/// Reports an adapter's port events while it is registered, and does nothing at other times.
#[derive(Clone)]
pub struct PortEvents(Arc<SpinLockIrq<Option<Target>>>);

impl PortEvents {
    /// Creates one for [`Registration::new`].
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::pin_init(new_spinlock_irq!(None), GFP_KERNEL)?))
    }

    /// Queues `event` for the core's worker. Works in any context.
    pub fn dispatch(&self, port: u8, event: PortEvent) {
        self.queue(Some(port), event as u32);
    }

    /// The same for `IB_EVENT_DEVICE_FATAL`.
    pub fn dispatch_fatal(&self) {
        self.queue(None, bindings::ib_event_type_IB_EVENT_DEVICE_FATAL);
    }

    fn queue(&self, port: Option<u8>, event: bindings::ib_event_type) {
        let target = self.0.lock();
        let Some(Target(device, ports)) = *target else {
            return;
        };
        if port.is_none_or(|port| (1..=ports).contains(&port)) {
            let mut raw: bindings::ib_event = pin_init::zeroed();
            raw.device = device;
            raw.element.port_num = port.unwrap_or(0).into();
            raw.event = event;
            // SAFETY: The device stays registered while the lock is held, and unregistering it
            // waits for the work that this queues.
            unsafe { bindings::ib_dispatch_event(&raw) };
        }
    }
}

/// What the verbs need, besides their arguments.
pub(crate) struct Context<T> {
    pub(crate) provider: T,
    pub(crate) limits: Limits,
    pub(crate) features: Features,
    pub(crate) dma: Dma,
    /// The number of objects. Queue pairs are left out, as their completion queues outlive them.
    pub(crate) objects: Atomic<i32>,
    pub(crate) next_region: Atomic<u64>,
    _parent: ARef<kernel::device::Device>,
}

/// The allocation that the core makes for a device.
#[repr(C)]
struct Allocation<T> {
    core: Opaque<bindings::ib_device>,
    context: *const Context<T>,
}

impl<T> Context<T> {
    /// # Safety
    ///
    /// `device` must come from a `Device<T>`, and be in a verb for all of `'a`.
    #[inline]
    pub(crate) unsafe fn of<'a>(device: *mut bindings::ib_device) -> &'a Self {
        // SAFETY: The context is kept while the device is registered or has objects.
        unsafe { &*(*device.cast::<Allocation<T>>()).context }
    }
}

/// An `ib_device`, registered or not.
///
/// # Invariants
///
/// `raw` is an `Allocation<T>` that points to `context`.
pub(crate) struct Device<T> {
    pub(crate) raw: *mut bindings::ib_device,
    context: ManuallyDrop<Arc<Context<T>>>,
}

// SAFETY: An `ib_device` may be used and freed from any thread.
unsafe impl<T: Provider> Send for Device<T> {}
// SAFETY: As above.
unsafe impl<T: Provider> Sync for Device<T> {}

impl<T: Provider> Device<T> {
    fn new(config: &Config<'_>, parent: &Parent, context: Arc<Context<T>>) -> Result<Self> {
        // SAFETY: The size is at least that of an `ib_device`.
        let raw = unsafe { bindings::provider_alloc_device(size_of::<Allocation<T>>()) };
        if raw.is_null() {
            return Err(ENOMEM);
        }
        // SAFETY: Nothing else has the new allocation yet, and the operations expect its layout.
        unsafe {
            (*raw.cast::<Allocation<T>>()).context = Arc::as_ptr(&context);
            (*raw).node_type = bindings::RDMA_NODE_IB_CA as u8;
            (*raw).node_guid = config.guid.to_be();
            (*raw).phys_port_cnt = config.ports.into();
            (*raw).num_comp_vectors = config.vectors.into();
            (*raw).local_dma_lkey = dma::LOCAL_DMA_LKEY;
            for (to, from) in (*raw).node_desc.iter_mut().zip(config.name.to_bytes()) {
                *to = *from;
            }
            bindings::provider_set_parent(raw, parent.device());
            bindings::ib_set_device_ops(raw, &ops::table::<T>(config));
        }
        Ok(Self {
            raw,
            context: ManuallyDrop::new(context),
        })
    }
}

impl<T> Drop for Device<T> {
    fn drop(&mut self) {
        // A consumer that has leaked an object may yet use it.
        if self.context.objects.load(Acquire) == 0 {
            // SAFETY: The device is not registered and has no objects, so no verb can be called.
            unsafe {
                bindings::ib_dealloc_device(self.raw);
                ManuallyDrop::drop(&mut self.context);
            }
        }
    }
}

/// An adapter that the IB core knows. Dropping it unplugs it, and waits for every client.
pub struct Registration<T: Provider> {
    pub(crate) device: Arc<Device<T>>,
    events: PortEvents,
    parent: Parent,
    /// The parent has a bounce pool of its own, with no buffers.
    has_empty_pool: bool,
}

// SAFETY: The devices may be unregistered from any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: Provider> Send for Registration<T> {}
// SAFETY: A shared reference gives only `&T`.
unsafe impl<T: Provider> Sync for Registration<T> {}

impl<T: Provider> Registration<T> {
    /// Registers `provider`. Clients attach, and call its verbs, before this returns.
    pub fn new(config: &Config<'_>, events: PortEvents, provider: T) -> Result<Self> {
        // The core would take a `%` as a format.
        if config.ports == 0 || config.vectors == 0 || config.name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let parent = Parent::new(config.parent, config.features.vfs)?;
        let (dma, dma_device) = if config.virtual_dma {
            (Dma::virtual_addresses(), ptr::null_mut())
        } else {
            // SAFETY: The parent is live. No firmware describes it, so it has no IOMMU or map.
            (unsafe { Dma::direct(parent.device()) }?, parent.device())
        };
        let has_empty_pool = !config.virtual_dma
            // SAFETY: The parent is live, and has no mappings and no platform data yet.
            && unsafe { bindings::provider_add_empty_pool(parent.device()) };
        let context = Context {
            provider,
            limits: config.limits,
            features: config.features,
            dma,
            objects: Atomic::new(0),
            next_region: Atomic::new(RegionId::FIRST.into()),
            // SAFETY: The parent is live.
            _parent: unsafe { kernel::device::Device::get_device(parent.device()) },
        };
        let context = Arc::new(context, GFP_KERNEL)?;
        let device = Arc::new(Device::new(config, &parent, context)?, GFP_KERNEL)?;

        // SAFETY: The device is set up, and `drop` unregisters it.
        to_result(unsafe {
            bindings::ib_register_device(device.raw, config.name.as_char_ptr(), dma_device)
        })?;
        *events.0.lock() = Some(Target(device.raw, config.ports));
        Ok(Self {
            device,
            events,
            parent,
            has_empty_pool,
        })
    }

    /// Makes each new streaming DMA mapping for the adapter fail, or stops that. Works in any
    /// context.
    ///
    /// Fails if the adapter has no DMA device, or if the kernel bounces all its mappings anyway.
    pub fn fail_dma_mappings(&self, fail: bool) -> Result {
        if !self.has_empty_pool {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The parent is live, and the pool is its own.
        unsafe { bindings::provider_force_bounce(self.parent.device(), fail) };
        Ok(())
    }

    /// The driver's adapter.
    pub fn provider(&self) -> &T {
        &self.device.context.provider
    }
}

impl<T: Provider> Drop for Registration<T> {
    fn drop(&mut self) {
        *self.events.0.lock() = None;
        // SAFETY: `new` registered it.
        unsafe { bindings::ib_unregister_device(self.device.raw) };
        self.provider().unregistered();
    }
}
