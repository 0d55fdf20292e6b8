// SPDX-License-Identifier: GPL-2.0

//! Being told of adapters as they come and go.

use crate::{bindings, Device};
use core::ptr;
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc, Completion,
    },
    types::{Opaque, ScopeGuard},
};

/// A consumer of RDMA devices.
pub trait Client: Send + Sync + Sized + 'static {
    /// Its name, which also labels its objects in `rdma resource`.
    const NAME: &'static CStr;

    /// What it keeps for a device. Dropping this must let go of all that uses the device.
    type Data: Send;

    /// A static slot, through which the core's callbacks, which carry no context, find the client.
    fn slot() -> &'static ClientSlot<Self>;

    /// Takes up a device, or declines it with an error.
    fn add(&self, device: Arc<Device>) -> Result<Self::Data>;
}

/// See [`Client::slot`].
///
/// # Invariants
///
/// The pointer is null, or leads to a client from before it is registered until it is unregistered.
pub struct ClientSlot<T>(Atomic<*const Registered<T>>);

// SAFETY: The slot gives other threads only shared access to a `T`, which is `Sync`.
unsafe impl<T: Client> Sync for ClientSlot<T> {}

impl<T> ClientSlot<T> {
    /// A slot with no client.
    pub const fn empty() -> Self {
        Self(Atomic::new(ptr::null()))
    }
}

struct Registered<T> {
    raw: Opaque<bindings::ib_client>,
    client: T,
}

struct PerDevice<T: Client> {
    data: T::Data,
    released: Arc<Completion>,
}

/// A registered client. Dropping it removes every device from the client.
///
/// # Invariants
///
/// The client is registered and is in its slot.
pub struct Registration<T: Client>(Pin<KBox<Registered<T>>>);

// SAFETY: A client may be unregistered from any thread, and `T` is `Send`.
unsafe impl<T: Client> Send for Registration<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Client> Sync for Registration<T> {}

impl<T: Client> Registration<T> {
    /// Registers `client`, and offers it the devices that exist. There can be one of each type.
    pub fn new(client: T) -> Result<Self> {
        let raw = Opaque::new(bindings::ib_client {
            name: T::NAME.as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            ..pin_init::zeroed()
        });
        let registered = KBox::pin(Registered { raw, client }, GFP_KERNEL)?;
        let slot = &T::slot().0;
        slot.cmpxchg(ptr::null(), &*registered, Full)
            .map_err(|_| EBUSY)?;
        let vacate = ScopeGuard::new(|| slot.store(ptr::null(), Release));
        // SAFETY: The client is initialised and pinned, and `drop` unregisters it.
        to_result(unsafe { bindings::ib_register_client(registered.raw.get()) })?;
        vacate.dismiss();
        Ok(Self(registered))
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn add(raw: *mut bindings::ib_device) -> c_int {
        from_result(|| {
            // SAFETY: Unregistering waits for this call, so the slot's client outlives it.
            let registered = unsafe { T::slot().0.load(Acquire).as_ref() }.ok_or(ENODEV)?;
            // The core says nothing of a client that fails.
            let complain = || pr_err!("{} cannot serve an adapter: out of memory\n", T::NAME);
            let place = KBox::<PerDevice<T>>::new_uninit(GFP_KERNEL).inspect_err(|_| complain())?;
            let released =
                Arc::pin_init(Completion::new(), GFP_KERNEL).inspect_err(|_| complain())?;
            // SAFETY: The device works until we fail or `remove` returns. Both wait for `released`.
            let device = unsafe { Device::new(raw, T::NAME, released.clone()) };
            let data = Arc::new(device, GFP_KERNEL)
                .inspect_err(|_| complain())
                .map_err(Error::from)
                .and_then(|device| registered.client.add(device))
                .inspect_err(|_| released.wait_for_completion())?;
            let per_device = KBox::into_raw(place.write(PerDevice { data, released }));
            // SAFETY: The device and the client are valid. `remove` gets the pointer back.
            unsafe { bindings::ib_set_client_data(raw, registered.raw.get(), per_device.cast()) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the core calls this, once for each successful `add`.
    unsafe extern "C" fn remove(_raw: *mut bindings::ib_device, per_device: *mut c_void) {
        // SAFETY: `add` made the pointer from this type of box.
        let per_device = unsafe { KBox::<PerDevice<T>>::from_raw(per_device.cast()) };
        let PerDevice { data, released } = KBox::into_inner(per_device);
        drop(data);
        released.wait_for_completion();
    }
}

impl<T: Client> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::ib_unregister_client(self.0.raw.get()) };
        T::slot().0.store(ptr::null(), Release);
    }
}
