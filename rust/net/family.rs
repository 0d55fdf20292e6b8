// SPDX-License-Identifier: GPL-2.0

//! A parent device and its children, which are devices of the same driver that exist only while the
//! parent does.
//!
//! Users can delete a child at any time, so the stack owns each child, and frees the driver's state
//! along with the device.

use crate::{
    bindings,
    device::allocate,
    napi::NapiSlot,
    registration::{Private, RegisteredDevice},
    sysfs::Command,
    Config, Device, Driver, Operations, Rtnl,
};
use core::{cell::Cell, mem, ptr};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Completion, Mutex},
};

/// A reference that delays the parent's removal. Each child holds one until the core has released
/// the child, and dropping the last one completes `Family::children_gone`.
pub(crate) struct Presence(Arc<Completion>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.complete_all();
    }
}

/// The state of a [`Family`] that its mutex guards.
struct Members<T> {
    /// The registered devices, the parent first. The list changes only under RTNL.
    list: KVVec<(Arc<Device>, Arc<T>)>,
    /// The reference that new children clone. `None` once the parent's removal has begun.
    presence: Option<Arc<Presence>>,
    has_parent: bool,
}

/// A parent device and its children. The children are opened and closed along with the parent.
///
/// Every registered member holds a reference to the family. A mutex guards the list of members, and
/// changing the list also needs RTNL.
#[pin_data]
pub struct Family<T> {
    #[pin]
    members: Mutex<Members<T>>,
    children_gone: Arc<Completion>,
}

impl<T: 'static> Family<T> {
    /// Creates an empty family, to be passed to
    /// [`Allocation::register_parent`](crate::Allocation::register_parent).
    pub fn new() -> Result<Arc<Self>> {
        let children_gone = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let members = Members {
            list: KVVec::new(),
            presence: Some(Arc::new(Presence(children_gone.clone()), GFP_KERNEL)?),
            has_parent: false,
        };
        Arc::pin_init(
            pin_init!(Self { members <- new_mutex!(members), children_gone }),
            GFP_KERNEL,
        )
    }

    /// Calls `visit` with the registered members, the parent first. Sleeps.
    ///
    /// `visit` runs under the family's mutex, so it must not use the family or wait for RTNL.
    pub fn with_members<R>(&self, visit: impl FnOnce(&mut dyn Iterator<Item = &T>) -> R) -> R {
        visit(&mut self.members.lock().list.iter().map(|(_, driver)| &**driver))
    }

    fn member(&self, index: usize) -> Option<(Arc<Device>, Arc<T>)> {
        self.members.lock().list.get(index).cloned()
    }

    /// Iterates over the registered members, the parent first. Only RTNL is held between items.
    pub fn members<'a>(&'a self, _: &'a Rtnl) -> impl Iterator<Item = Arc<T>> + 'a {
        (0..)
            .map_while(|index| self.member(index))
            .map(|(_, driver)| driver)
    }

    /// Iterates over the registered children, like [`Family::members`] without the parent.
    pub fn children<'a>(&'a self, rtnl: &'a Rtnl) -> impl Iterator<Item = Arc<T>> + 'a {
        self.members(rtnl).skip(1)
    }

    /// Unregisters a child with `unregister_netdevice_queue()`.
    pub fn remove_child(&self, _: &Command<'_>, child: &T) -> Result {
        let mut children = (1..).map_while(|index| self.member(index));
        let (device, _) = children
            .find(|(_, driver)| ptr::eq(&**driver, child))
            .ok_or(ENODEV)?;
        device.check_registered()?;
        // SAFETY: The device is a registered child, RTNL is held, and no removal is under way.
        unsafe { bindings::unregister_netdevice_queue(device.as_raw(), ptr::null_mut()) };
        Ok(())
    }

    /// Records that the family has a parent. Fails with `EBUSY` if it already has one.
    pub(crate) fn claim_parent(&self) -> Result {
        match mem::replace(&mut self.members.lock().has_parent, true) {
            true => Err(EBUSY),
            false => Ok(()),
        }
    }

    pub(crate) fn make_room(&self) -> Result {
        Ok(self.members.lock().list.reserve(1, GFP_KERNEL)?)
    }

    /// Returns a reference that makes [`Family::dissolve`] wait, as it does for a child. Returns
    /// `None` if `dissolve` has already begun.
    pub(crate) fn presence(&self) -> Option<Arc<Presence>> {
        self.members.lock().presence.clone()
    }
}

impl<T: Operations> Family<T> {
    fn warn_children(&self, rtnl: &Rtnl) {
        self.children(rtnl).for_each(|child| child.going_down(rtnl));
    }

    /// Unregisters the children, and waits until the core has released them.
    ///
    /// This must finish before the parent is unregistered. Unregistering the parent holds RTNL
    /// while it waits for writers to the parent's sysfs files, and a writer that is deleting a
    /// child may need RTNL until the child is released.
    pub(crate) fn dissolve(&self) {
        Rtnl::with(|rtnl| {
            self.warn_children(rtnl);
            self.members.lock().presence = None;
            let mut doomed: bindings::list_head = pin_init::zeroed();
            let doomed = &raw mut doomed;
            // SAFETY: RTNL is held, so the children are registered. The list is emptied here.
            unsafe {
                ((*doomed).next, (*doomed).prev) = (doomed, doomed);
                for (device, _) in self.members.lock().list.iter().skip(1) {
                    bindings::unregister_netdevice_queue(device.as_raw(), doomed);
                }
                bindings::unregister_netdevice_many(doomed);
            }
        });
        self.children_gone.wait_for_completion();
    }
}

impl<T: Driver> Family<T> {
    /// Allocates a child called `name` in the parent's namespace, and calls `build` to register it.
    pub fn add_child(
        &self,
        rtnl: &Rtnl,
        name: &CStr,
        build: impl FnOnce(Child<'_, T>) -> Result,
    ) -> Result {
        let (parent, _) = self.member(0).ok_or(ENODEV)?;
        parent.check_registered()?;
        let raw = allocate::<T>(name, bindings::NET_NAME_UNKNOWN as u8, T::MAX_QUEUES)?;
        // SAFETY: The parent is registered with a `T` while RTNL is held, and so its namespace and
        // its `rtnl_link_ops` are alive. The device is new, and is ours to free unless it is
        // registered.
        unsafe {
            bindings::dev_net_set(raw, bindings::dev_net(parent.as_raw()));
            (*raw).rtnl_link_ops = (*parent.as_raw()).rtnl_link_ops;
            let parent = RegisteredDevice::of(parent.as_raw());
            Child::offer(rtnl, raw, parent, build).inspect_err(|_| bindings::free_netdev(raw))
        }
    }
}

impl<T: 'static> RegisteredDevice<T> {
    /// Adds the device to its family. The caller must have called [`Family::make_room`] and held
    /// RTNL since.
    pub(crate) fn join_family(&self) {
        let member = (self.device.clone(), self.driver.clone());
        if let Some(family) = &self.family {
            let _ = family.members.lock().list.push_within_capacity(member);
        }
    }

    pub(crate) fn leave_family(&self) {
        if let Some(family) = &self.family {
            let list = &mut family.members.lock().list;
            list.retain(|(device, _)| !Arc::ptr_eq(device, &self.device));
        }
    }
}

impl<T: Operations> RegisteredDevice<T> {
    /// Opens or closes the children, if this device is a parent. A child that fails to open stays
    /// down.
    pub(crate) fn set_children_up(&self, rtnl: &Rtnl, up: bool) {
        let (Some(family), None) = (&self.family, &self.parent) else {
            return;
        };
        if !up {
            family.warn_children(rtnl);
        }
        for (child, _) in (1..).map_while(|index| family.member(index)) {
            // SAFETY: RTNL is held, so the children are registered.
            unsafe {
                match up {
                    true => drop(bindings::dev_open(child.as_raw(), ptr::null_mut())),
                    false => bindings::dev_close(child.as_raw()),
                }
            }
        }
    }
}

/// A child device that is allocated but not yet registered. It has as many queues as its parent,
/// and exists only under RTNL.
///
/// If the child is not registered, the call that created it waits until all references to its
/// [`Device`] are dropped.
///
/// # Invariants
///
/// `device` was made for a `T`, has never been registered, and does not own its
/// `struct net_device`.
pub struct Child<'a, T: 'static> {
    device: Arc<Device>,
    parent: &'a RegisteredDevice<T>,
    rtnl: &'a Rtnl,
    is_registered: &'a Cell<bool>,
}

impl<T: Driver> Child<'_, T> {
    /// Calls `build` to register `raw`. On success the stack owns `raw`, and on failure the caller
    /// still does.
    ///
    /// # Safety
    ///
    /// `raw` was just returned by [`allocate`] with the same `T` and `T::MAX_QUEUES` queues. Its
    /// namespace is alive, and it has the same `rtnl_link_ops` as `parent`, which is not itself a
    /// child.
    pub(crate) unsafe fn offer<E: From<Error>>(
        rtnl: &Rtnl,
        raw: *mut bindings::net_device,
        parent: &RegisteredDevice<T>,
        build: impl FnOnce(Child<'_, T>) -> Result<(), E>,
    ) -> Result<(), E> {
        let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let napis = NapiSlot::many(parent.device.queues())?;
        // SAFETY: By the function's contract, and a failure waits for `released`.
        let device = unsafe { Device::from_parts::<T>(raw, napis, Some(released.clone())) };
        let is_registered = &Cell::new(false);
        let result = match Arc::new(device, GFP_KERNEL) {
            Ok(device) => build(Child {
                device,
                parent,
                rtnl,
                is_registered,
            }),
            Err(_) => Err(ENOMEM.into()),
        };
        if is_registered.get() {
            return Ok(());
        }
        released.wait_for_completion();
        result.and(Err(EINVAL.into()))
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Registers the child with `register_netdevice()`, with the carrier off.
    pub fn register(self, config: Config<'_, T>, driver: Arc<T>) -> Result {
        let family = self.parent.family.clone().ok_or(EINVAL)?;
        let presence = family.presence().ok_or(ENODEV)?;
        let (device, parent) = (
            self.device.clone(),
            Some((self.parent.device.clone(), presence)),
        );
        // SAFETY: By the type invariants and `offer`'s contract. The core frees only a device that
        // has failed, and calls the destructor once, after RTNL is released and it has no user
        // left.
        unsafe {
            RegisteredDevice::register(self.rtnl, device, config, driver, Some(family), parent)?;
            (*self.device.as_raw()).priv_destructor = Some(Self::destroy);
            self.device.own();
        }
        self.is_registered.set(true);
        Ok(())
    }

    /// # Safety
    ///
    /// Only the core calls this, for a child that it has released.
    unsafe extern "C" fn destroy(device: *mut bindings::net_device) {
        // SAFETY: The `RegisteredDevice` came from a box, and nothing uses it any more. Dropping it
        // may free the device, whose memory the core holds until it has finished.
        drop(unsafe { KBox::from_raw((*Private::<T>::of(device)).registered) });
    }
}
