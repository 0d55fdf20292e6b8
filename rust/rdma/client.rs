// SPDX-License-Identifier: GPL-2.0

//! IB client registration, by which a module learns that an adapter was added or removed.
//!
//! The IB core removes a device from its clients one at a time, the newest first, so a client may
//! use the CM and the SA until its `remove` returns. But it passes over a client whose `remove` is
//! already running for `ib_unregister_client()`. The CM would then go while that client still has
//! connections, and `ib_destroy_cm_id()` would spin for ever with interrupts off.
//!
//! So a [`Registration`] has a second `struct ib_client`, the fence, which is registered first and
//! unregistered last. Its `remove` waits until nothing uses the [`Device`] any more.

use crate::{bindings, device::gid_from_raw, Device, Gid};
use core::{net::IpAddr, ptr};
use dma_ext::HeldNetdev;
use kernel::{
    error::{from_result, to_result, VTABLE_DEFAULT_ERROR},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc, Completion,
    },
    types::{ForeignOwnable, Opaque, ScopeGuard},
};

/// A consumer of RDMA devices: the operations of `struct ib_client`.
#[vtable]
pub trait Client: Send + Sync + Sized + 'static {
    /// The client's name, which also labels its objects in `rdma resource`.
    const NAME: &'static CStr;

    /// The client's state for one device. Dropping the state must release everything that uses the
    /// device.
    type Data: Send + Sync;

    /// Starts using a new device, or declines the device by returning an error.
    fn add(&self, device: Arc<Device>) -> Result<Self::Data>;

    /// Called after the device has been renamed.
    fn rename(_data: &Self::Data) {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Returns the network device that a peer's rdma_cm request is addressed to, if this client
    /// owns that device. May sleep, but must not wait for RTNL.
    fn get_net_dev_by_params(_data: &Self::Data, _params: &NetDevParams) -> Option<HeldNetdev> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// The local destination of a connection request: the arguments of
/// `ib_client::get_net_dev_by_params`.
pub struct NetDevParams {
    /// The port's number.
    pub port: u32,
    /// The P_Key.
    pub pkey: u16,
    /// The local GID, if the request names one.
    pub gid: Option<Gid>,
    /// The local address, if it is an IPv4 or IPv6 address.
    pub address: Option<IpAddr>,
}

/// # Safety
///
/// `raw` is null, or is a socket address of the size that its family has.
unsafe fn ip_address(raw: *const bindings::sockaddr) -> Option<IpAddr> {
    if raw.is_null() {
        return None;
    }
    // SAFETY: By the function's contract, and every member of an address's union is plain bytes.
    unsafe {
        match (*raw).sa_family.into() {
            bindings::AF_INET => {
                let address = (*raw.cast::<bindings::sockaddr_in>()).sin_addr;
                Some(address.s_addr.to_ne_bytes().into())
            }
            bindings::AF_INET6 => {
                let address = (*raw.cast::<bindings::sockaddr_in6>()).sin6_addr;
                Some(address.in6_u.u6_addr8.into())
            }
            _ => None,
        }
    }
}

/// The module's one registered client, since `ib_client::add` carries no context.
///
/// From before a `T` is registered until it is unregistered, this points to its `Registered<T>`.
/// At all other times it is null.
static REGISTERED: Atomic<*const c_void> = Atomic::new(ptr::null());

/// The two `struct ib_client`s, and the [`Client`] behind them. Owned by the [`Registration`].
struct Registered<T> {
    /// Its client data is a `KBox<PerDevice<T>>`.
    raw: Opaque<bindings::ib_client>,
    /// Its client data is the `Arc<Completion>` that dropping the [`Device`] completes, or null if
    /// `client` has not taken the device.
    fence: Opaque<bindings::ib_client>,
    client: T,
}

/// The client data of one device. The IB core holds it from `add` until `remove`.
struct PerDevice<T: Client> {
    data: T::Data,
    released: Arc<Completion>,
}

/// A registered `struct ib_client`. Dropping it calls `ib_unregister_client()`, which removes every
/// device from the client.
///
/// # Invariants
///
/// The client and its fence are registered, and [`REGISTERED`] points to them.
pub struct Registration<T: Client>(Pin<KBox<Registered<T>>>);

// SAFETY: A client may be unregistered from any thread, and `T` is `Send`.
unsafe impl<T: Client> Send for Registration<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Client> Sync for Registration<T> {}

impl<T: Client> Registration<T> {
    /// Registers `client` with `ib_register_client()`, which calls [`Client::add`] for each
    /// existing device. A module can have only one client at a time.
    pub fn new(client: T) -> Result<Self> {
        let raw = Opaque::new(bindings::ib_client {
            name: T::NAME.as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            rename: const {
                if T::HAS_RENAME {
                    Some(Self::rename)
                } else {
                    None
                }
            },
            get_net_dev_by_params: const {
                if T::HAS_GET_NET_DEV_BY_PARAMS {
                    Some(Self::get_net_dev_by_params)
                } else {
                    None
                }
            },
            ..pin_init::zeroed()
        });
        let fence = Opaque::new(bindings::ib_client {
            name: T::NAME.as_char_ptr(),
            remove: Some(wait_until_released),
            ..pin_init::zeroed()
        });
        let registered = KBox::pin(Registered { raw, fence, client }, GFP_KERNEL)?;
        REGISTERED
            .cmpxchg(ptr::null(), ptr::from_ref(&*registered).cast(), Full)
            .map_err(|_| EBUSY)?;
        let vacate = ScopeGuard::new(|| REGISTERED.store(ptr::null(), Release));
        let fence = registered.fence.get();
        // SAFETY: The fence is initialised and pinned. The guard or `drop` unregisters it.
        to_result(unsafe { bindings::ib_register_client(fence) })?;
        // SAFETY: The fence is registered, and the guard runs before `registered` is freed.
        let unregister = ScopeGuard::new(|| unsafe { bindings::ib_unregister_client(fence) });
        // SAFETY: The client is initialised and pinned, and `drop` unregisters it.
        to_result(unsafe { bindings::ib_register_client(registered.raw.get()) })?;
        unregister.dismiss();
        vacate.dismiss();
        Ok(Self(registered))
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn add(raw: *mut bindings::ib_device) -> c_int {
        from_result(|| {
            // SAFETY: This is called only while a `T` is registered, and unregistering waits for
            // it.
            let registered = unsafe { &*REGISTERED.load(Acquire).cast::<Registered<T>>() };
            // The IB core logs nothing when a client's `add` fails, so log the failure here.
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
            let for_fence = released.clone().into_foreign();
            let per_device = KBox::into_raw(place.write(PerDevice { data, released }));
            // SAFETY: The device and both clients are valid. Each `remove` gets its pointer back.
            unsafe {
                bindings::ib_set_client_data(raw, registered.fence.get(), for_fence);
                bindings::ib_set_client_data(raw, registered.raw.get(), per_device.cast());
            }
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

    /// # Safety
    ///
    /// Only the core calls this, between a successful `add` and its `remove`.
    unsafe extern "C" fn rename(_raw: *mut bindings::ib_device, per_device: *mut c_void) {
        // SAFETY: `add` made the pointer from this type.
        T::rename(unsafe { &(*per_device.cast::<PerDevice<T>>()).data });
    }

    /// # Safety
    ///
    /// Only the core calls this, between a successful `add` and its `remove`.
    unsafe extern "C" fn get_net_dev_by_params(
        _raw: *mut bindings::ib_device,
        port: u32,
        pkey: u16,
        gid: *const bindings::ib_gid,
        address: *const bindings::sockaddr,
        per_device: *mut c_void,
    ) -> *mut bindings::net_device {
        // SAFETY: `add` made `per_device` from this type. The other pointers are null or valid.
        let (data, gid, address) = unsafe {
            (
                &(*per_device.cast::<PerDevice<T>>()).data,
                gid.as_ref().map(gid_from_raw),
                ip_address(address),
            )
        };
        let query = NetDevParams {
            port,
            pkey,
            gid,
            address,
        };
        T::get_net_dev_by_params(data, &query).map_or(ptr::null_mut(), HeldNetdev::into_raw)
    }
}

/// The fence's `remove`.
///
/// # Safety
///
/// Only the core calls this, once for each device that the fence had.
unsafe extern "C" fn wait_until_released(_raw: *mut bindings::ib_device, released: *mut c_void) {
    // SAFETY: The pointer is null, or `Registration::add` made it from this type.
    if let Some(released) = unsafe { Arc::<Completion>::try_from_foreign(released) } {
        released.wait_for_completion();
    }
}

impl<T: Client> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe {
            bindings::ib_unregister_client(self.0.raw.get());
            bindings::ib_unregister_client(self.0.fence.get());
        }
        REGISTERED.store(ptr::null(), Release);
    }
}
