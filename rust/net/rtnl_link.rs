// SPDX-License-Identifier: GPL-2.0

//! An rtnetlink link kind (`struct rtnl_link_ops`) whose attributes are all 16-bit values.
//!
//! C header: [`include/net/rtnetlink.h`](srctree/include/net/rtnetlink.h)

use crate::{
    bindings,
    device::allocate,
    operations::{driver, with_rtnl},
    registration::RegisteredDevice,
    Child, Driver, Rtnl,
};
use core::{marker::PhantomData, ptr, slice};
use kernel::{
    error::{from_result, to_result, VTABLE_DEFAULT_ERROR},
    prelude::*,
    sync::Arc,
    types::Opaque,
};

const MAX_ATTRIBUTE: usize = 15;

/// An error with a netlink extended ACK message, which `ip` prints.
pub struct ExtAckError(pub Error, pub &'static CStr);

impl From<Error> for ExtAckError {
    /// Creates an error without a message, for which `ip` prints the errno's usual text.
    fn from(error: Error) -> Self {
        Self(error, c"")
    }
}

impl ExtAckError {
    /// Converts `result` to a C return value, and stores any message in `ack`.
    ///
    /// # Safety
    ///
    /// `ack` is null, or is ours to fill in.
    pub(crate) unsafe fn report(
        result: Result<(), Self>,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        let Err(Self(error, message)) = result else {
            return 0;
        };
        // SAFETY: By the function's contract, and the text is static.
        if let Some(ack) = unsafe { ack.as_mut() }.filter(|_| !message.is_empty()) {
            ack._msg = message.as_char_ptr();
        }
        error.to_errno()
    }
}

/// The link kinds that a driver may register.
///
/// The set is closed because other code in the kernel tells a device's type from the name of its
/// kind, and then reads that type's private data.
#[derive(Clone, Copy)]
pub enum Kind {
    /// `ipoib`.
    Ipoib,
}

impl Kind {
    const fn name(self) -> &'static CStr {
        match self {
            Self::Ipoib => c"ipoib",
        }
    }
}

/// The operations of `struct rtnl_link_ops`, for a kind in which each new link is a child of an
/// existing link of that kind.
#[vtable]
pub trait Operations: Send + Sync + Sized + 'static {
    /// The kind, as `ip link add type` names it.
    const KIND: Kind;
    /// The attributes are numbered from 1 to this, which is at most 15.
    const MAXTYPE: u16;

    /// `ip link add`: registers `child`, whose parent is `self`.
    fn newlink(
        &self,
        rtnl: &Rtnl,
        child: Child<'_, Self>,
        request: &Request<'_>,
        params: NewlinkParams<'_>,
    ) -> Result<(), ExtAckError>;

    /// `ip link set`.
    fn changelink(&self, _rtnl: &Rtnl, _request: &Request<'_>) -> Result<(), ExtAckError> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// `ip -d link show`: the value of attribute `number`, if it has one. Must not sleep.
    fn fill_info(&self, _number: u16) -> Option<u16> {
        None
    }
}

/// The generic `IFLA_*` attributes that a user gave for a new link.
pub struct NewlinkParams<'a> {
    /// The requested MTU.
    pub mtu: Option<u32>,
    /// The requested link address.
    pub address: Option<&'a [u8]>,
    /// The requested broadcast address.
    pub broadcast: Option<&'a [u8]>,
}

/// The first `len` bytes of one of a link's generic attributes, if it was given.
///
/// # Safety
///
/// `table` has an entry `number`, which is null or has that much payload during `'a`.
unsafe fn payload<'a>(
    table: *mut *mut bindings::nlattr,
    number: u32,
    len: usize,
) -> Option<&'a [u8]> {
    // SAFETY: By the function's contract, and the payload follows the header.
    unsafe {
        let attribute = *table.add(number as usize);
        (!attribute.is_null()).then(|| slice::from_raw_parts(attribute.add(1).cast(), len))
    }
}

/// The kind-specific attributes (`IFLA_INFO_DATA`) that a user sent, as an array of `struct nlattr`
/// pointers.
///
/// # Invariants
///
/// Each entry is null or an attribute with at least two bytes of payload.
pub struct Request<'a>(&'a [*mut bindings::nlattr]);

impl Request<'_> {
    /// # Safety
    ///
    /// `table` is null, or is what rtnetlink has parsed by the policy of `T`'s kind.
    unsafe fn new<T: Operations>(table: *mut *mut bindings::nlattr) -> Self {
        if table.is_null() {
            return Self(&[]);
        }
        // SAFETY: The table has an entry for each number up to `maxtype`.
        Self(unsafe { slice::from_raw_parts(table, usize::from(T::MAXTYPE) + 1) })
    }

    /// The value of an attribute, if it was given.
    pub fn get(&self, number: u16) -> Option<u16> {
        let attribute = *self.0.get(usize::from(number)).filter(|_| number != 0)?;
        // SAFETY: By the type invariants, and the payload follows the header.
        (!attribute.is_null()).then(|| unsafe { attribute.add(1).cast::<u16>().read() })
    }
}

/// A registered link kind. Wraps and owns a `struct rtnl_link_ops`. Users can add and delete
/// children of the links of this kind.
///
/// # Invariants
///
/// `ops` is registered. Only devices that are registered with a `T` point to it, and their
/// parents' registrations keep this alive.
#[pin_data(PinnedDrop)]
pub struct RtnlLink<T> {
    policy: KBox<[bindings::nla_policy; MAX_ATTRIBUTE + 1]>,
    #[pin]
    ops: Opaque<bindings::rtnl_link_ops>,
    _driver: PhantomData<fn(&T)>,
}

// SAFETY: A kind may be unregistered from any thread.
unsafe impl<T> Send for RtnlLink<T> {}
// SAFETY: A shared reference gives only the address.
unsafe impl<T> Sync for RtnlLink<T> {}

impl<T> RtnlLink<T> {
    pub(crate) fn as_raw(&self) -> *const bindings::rtnl_link_ops {
        self.ops.get()
    }
}

impl<T: Driver + Operations> RtnlLink<T> {
    /// Registers the kind with `rtnl_link_register()`. Fails with `EEXIST` if another module has
    /// it.
    pub fn register() -> Result<Arc<Self>> {
        build_assert!(T::MAXTYPE as usize <= MAX_ATTRIBUTE);
        let mut rule: bindings::nla_policy = pin_init::zeroed();
        rule.type_ = bindings::NLA_U16 as u8;
        let mut policy = KBox::new([rule; MAX_ATTRIBUTE + 1], GFP_KERNEL)?;
        policy[0] = pin_init::zeroed();
        let mut ops = bindings::rtnl_link_ops {
            kind: T::KIND.name().as_char_ptr(),
            netns_refund: true,
            maxtype: T::MAXTYPE.into(),
            policy: policy.as_ptr(),
            alloc: Some(Self::allocate),
            dellink: Some(Self::dellink),
            get_link_net: Some(Self::get_link_net),
            changelink: const { optional!(T::HAS_CHANGELINK, Self::changelink) },
            get_size: Some(Self::get_size),
            fill_info: Some(Self::fill_info),
            ..pin_init::zeroed()
        };
        compat::set_newlink::<Self>(&mut ops);
        Arc::try_pin_init(
            try_pin_init!(Self {
                policy,
                _driver: PhantomData,
                ops <- Opaque::try_ffi_init(|slot: *mut bindings::rtnl_link_ops| {
                    // SAFETY: `slot` is valid for writes, and stays in place until `drop`.
                    to_result(unsafe {
                        slot.write(ops);
                        bindings::rtnl_link_register(slot)
                    })
                }),
            }),
            GFP_KERNEL,
        )
    }

    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn changelink(
        device: *mut bindings::net_device,
        _generic: *mut *mut bindings::nlattr,
        attributes: *mut *mut bindings::nlattr,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The device is of this kind, RTNL is held, and the rest is valid during the call.
        unsafe {
            let request = Request::new::<T>(attributes);
            ExtAckError::report(
                with_rtnl(device, |driver: &T, rtnl| driver.changelink(rtnl, &request)),
                ack,
            )
        }
    }

    /// The numbers of queues that users ask for are ignored: a child has its parent's.
    ///
    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn allocate(
        _generic: *mut *mut bindings::nlattr,
        name: *const c_char,
        naming: u8,
        _transmit_queues: c_uint,
        _receive_queues: c_uint,
    ) -> *mut bindings::net_device {
        // SAFETY: The name is a C string.
        let name = unsafe { CStr::from_char_ptr(name) };
        allocate::<T>(name, naming, T::MAX_QUEUES).unwrap_or_else(Error::to_ptr)
    }

    /// Deletes a child, and silently ignores a parent. A parent must last as long as its hardware,
    /// and `dellink` cannot return an error.
    ///
    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn dellink(
        device: *mut bindings::net_device,
        doomed: *mut bindings::list_head,
    ) {
        // SAFETY: The device is registered and of this kind, and RTNL is held.
        unsafe {
            if RegisteredDevice::<T>::of(device).parent.is_some() {
                bindings::unregister_netdevice_queue(device, doomed);
            }
        }
    }

    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn get_link_net(device: *const bindings::net_device) -> *mut bindings::net {
        // SAFETY: The caller holds the device, and its parent is unregistered only after that.
        unsafe { bindings::dev_net(RegisteredDevice::<T>::of(device).lower()) }
    }

    extern "C" fn get_size(_device: *const bindings::net_device) -> usize {
        const HEADER_AND_PADDED_VALUE: usize = 8;
        usize::from(T::MAXTYPE) * HEADER_AND_PADDED_VALUE
    }

    /// # Safety
    ///
    /// Only rtnetlink calls this.
    unsafe extern "C" fn fill_info(
        message: *mut bindings::sk_buff,
        device: *const bindings::net_device,
    ) -> c_int {
        // SAFETY: The device is of this kind, and the caller holds it registered.
        let driver = unsafe { driver::<T>(device) };
        from_result(|| {
            for number in 1..=T::MAXTYPE {
                if let Some(value) = driver.fill_info(number) {
                    let value = ptr::from_ref(&value).cast();
                    // SAFETY: The message is ours to append to, and the value has two bytes.
                    to_result(unsafe { bindings::nla_put(message, number.into(), 2, value) })?;
                }
            }
            Ok(0)
        })
    }
}

#[pinned_drop]
impl<T> PinnedDrop for RtnlLink<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariants `ops` is registered, and no device points to it any more.
        unsafe { bindings::rtnl_link_unregister(self.ops.get()) }
    }
}

impl<T: Driver + Operations> compat::Newlink for RtnlLink<T> {
    /// # Safety
    ///
    /// Only rtnetlink calls this, under RTNL, with a device from `allocate` that it frees if we
    /// fail.
    unsafe extern "C" fn newlink(
        device: *mut bindings::net_device,
        raw_params: *mut bindings::rtnl_newlink_params,
        ack: *mut bindings::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: By the function's contract. The core has checked the attributes' lengths, and
        // holds the namespaces. A registered device of this kind has a `RegisteredDevice` for a
        // `T`.
        let newlink = || unsafe {
            let table = (*raw_params).tb;
            let number = |which| {
                Some(u32::from_ne_bytes(
                    *payload(table, which, 4)?.first_chunk()?,
                ))
            };
            let index = number(bindings::IFLA_LINK)
                .ok_or(ExtAckError(EINVAL, c"A parent link must be given"))?;
            let parent = bindings::__dev_get_by_index(
                bindings::rtnl_newlink_link_net(raw_params),
                index as c_int,
            );
            if parent.is_null() || (*parent).rtnl_link_ops != (*device).rtnl_link_ops {
                return Err(ExtAckError(ENODEV, c"The parent is no link of this kind"));
            }
            let parent = RegisteredDevice::<T>::of(parent);
            if parent.parent.is_some() {
                return Err(ExtAckError(EINVAL, c"The parent is itself a child"));
            }
            let params = NewlinkParams {
                mtu: number(bindings::IFLA_MTU),
                address: payload(table, bindings::IFLA_ADDRESS, T::ADDR_LEN.into()),
                broadcast: payload(table, bindings::IFLA_BROADCAST, T::ADDR_LEN.into()),
            };
            let (rtnl, request) = (Rtnl::assume_held(), Request::new::<T>((*raw_params).data));
            Child::offer(&rtnl, device, parent, |child| {
                parent.driver.newlink(&rtnl, child, &request, params)
            })
        };
        // SAFETY: `ack` is valid during the call.
        unsafe { ExtAckError::report(newlink(), ack) }
    }
}
