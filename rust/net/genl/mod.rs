// SPDX-License-Identifier: GPL-2.0

//! A generic netlink family whose commands concern one driver's devices.
//!
//! Every request and message names its device in the attribute [`IFINDEX`], and sees only the
//! devices of its own network namespace. Commands run in parallel, and without RTNL.
//!
//! C header: [`include/net/genetlink.h`](srctree/include/net/genetlink.h)
//!
//! # Examples
//!
//! A family with one command, which gives the answer for each device:
//!
//! ```
//! use net::genl::{Command, Family, Handler, Message, Request};
//!
//! static FAMILY: Family = Family::new(c"example", 1, c"monitor");
//!
//! fn get_answer<T>(_driver: &T, _request: &Request<'_>, reply: &Message) {
//!     reply.put_u32(2, 42);
//! }
//!
//! const fn commands<T>() -> [Command<T>; 1] {
//!     [Command { number: 1, policy: &[], handler: Handler::Get(get_answer) }]
//! }
//! ```

mod dispatch;
mod message;

pub use message::{Message, Replies, Request};

use crate::{bindings, rtnl_link::ExtAckError, Device};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    module::this_module,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Full, Release},
        rcu,
    },
    types::Opaque,
    ModuleMetadata,
};
use message::Envelope;

/// The number of the attribute that holds a device's index, in every attribute set.
pub const IFINDEX: u16 = 1;

const MAX_COMMANDS: usize = 8;
/// The attributes of a request are numbered below this.
const ATTRIBUTES: usize = 8;
/// The room for the attributes of a notification.
const NOTIFICATION_SIZE: usize = 256;

/// The type of a request's attribute.
#[derive(Clone, Copy)]
pub enum Policy {
    /// `NLA_U32`.
    U32,
    /// `NLA_BINARY`, of at most this length.
    Binary(u16),
}

/// What a command does with a device's driver `T`.
pub enum Handler<T> {
    /// Writes the one message about the device. As a dump, the command covers all devices.
    Get(fn(&T, &Request<'_>, &Message)),
    /// Dumps any number of messages. The position is 0 at first. If the handler passes on the error
    /// of [`Replies::add`], it is called again with the position that it has left.
    List(fn(&T, &mut u64, &mut Replies) -> Result),
    /// Changes the device. The sender needs `CAP_NET_ADMIN` in the initial user namespace.
    Change(fn(&T, &Request<'_>) -> Result<(), ExtAckError>),
}

/// One entry of the family's `struct genl_ops`.
pub struct Command<T> {
    /// The command's number, which its replies have too.
    pub number: u8,
    /// The attributes that a request may have besides [`IFINDEX`].
    pub policy: &'static [(u16, Policy)],
    /// What the command does.
    pub handler: Handler<T>,
}

/// A network driver that has a family.
pub trait Operations: crate::Operations {
    /// The family, which no other driver has.
    fn family() -> &'static Family;

    /// The family's commands, at most eight.
    const COMMANDS: &'static [Command<Self>];
}

/// The C structures of a [`Family`], which point to each other.
struct Tables {
    family: bindings::genl_family,
    group: bindings::genl_multicast_group,
    ops: [bindings::genl_ops; MAX_COMMANDS],
    policies: [[bindings::nla_policy; ATTRIBUTES]; MAX_COMMANDS],
}

/// A family with one multicast group. It is a static, because a dump that has begun uses it even
/// after it is unregistered, and keeps the module loaded for that.
///
/// # Invariants
///
/// Only the call that sets `is_claimed` writes `tables`, and it has registered the family before it
/// sets `is_registered`.
pub struct Family {
    name: &'static CStr,
    version: u32,
    group: &'static CStr,
    is_claimed: AtomicFlag,
    is_registered: AtomicFlag,
    tables: Opaque<Tables>,
}

// SAFETY: By the type invariants, `tables` is never read while we write it.
unsafe impl Sync for Family {}

/// A registered [`Family`]. Dropping the value unregisters it for good.
pub struct Registration(&'static Family);

fn copy_name(name: &CStr, field: &mut [c_char]) -> Result {
    let name = name.to_bytes_with_nul();
    let field = field.get_mut(..name.len()).ok_or(EINVAL)?;
    field.copy_from_slice(name);
    Ok(())
}

impl Family {
    /// A family with this `name` and `version`, and a multicast group called `group`.
    pub const fn new(name: &'static CStr, version: u32, group: &'static CStr) -> Self {
        Self {
            name,
            version,
            group,
            is_claimed: AtomicFlag::new(false),
            is_registered: AtomicFlag::new(false),
            tables: Opaque::zeroed(),
        }
    }

    fn as_raw(&self) -> *mut bindings::genl_family {
        // SAFETY: This only computes an address within `self`.
        unsafe { &raw mut (*self.tables.get()).family }
    }

    fn register<T: Operations, M: ModuleMetadata>(&'static self) -> Result<Registration> {
        if T::COMMANDS.len() > MAX_COMMANDS || self.is_claimed.xchg(true, Full) {
            return Err(EINVAL);
        }
        // SAFETY: We have set `is_claimed`, and all zeros are valid tables.
        let tables = unsafe { &mut *self.tables.get() };
        let places = Iterator::zip(tables.ops.iter_mut(), &mut tables.policies);
        for (command, (op, policies)) in Iterator::zip(T::COMMANDS.iter(), places) {
            command.describe(op, policies)?;
        }
        copy_name(self.group, &mut tables.group.name)?;
        let family = &mut tables.family;
        copy_name(self.name, &mut family.name)?;
        family.version = self.version;
        family.set_netnsok(1);
        family.set_parallel_ops(1);
        (family.ops, family.n_ops) = (tables.ops.as_ptr(), T::COMMANDS.len() as u8);
        (family.mcgrps, family.n_mcgrps) = (&raw const tables.group, 1);
        family.module = this_module::<M>().as_ptr();
        // SAFETY: The tables are complete and static, and we write them no more.
        to_result(unsafe { bindings::genl_register_family(self.as_raw()) })?;
        self.is_registered.store(true, Release);
        Ok(Registration(self))
    }

    /// Sends a notification about `device` to the group in the device's namespace. `fill` is called
    /// only if anyone listens. Sleeps.
    ///
    /// If the notification cannot be made, listeners get `ENOBUFS`, as when they are too slow.
    pub fn notify(&self, device: &Device, command: u8, fill: impl FnOnce(&Message)) {
        let namespace = self
            .is_registered
            .load(Acquire)
            .then(|| device.hold_namespace());
        let Some(net) = namespace.flatten().map(NonNull::as_ptr) else {
            return;
        };
        let envelope = Envelope {
            family: self.as_raw(),
            portid: 0,
            seq: 0,
            flags: 0,
            command,
            // SAFETY: The device is allocated.
            ifindex: unsafe { ifindex_of(device.as_raw()) },
        };
        // SAFETY: The family has been registered, and we hold a reference to the namespace until
        // the end. Sending consumes the skb.
        unsafe {
            if bindings::genl_has_listeners(envelope.family, net) {
                match new_message(NOTIFICATION_SIZE, envelope, fill) {
                    Ok(skb) => bindings::genlmsg_multicast_netns(envelope.family, net, skb),
                    Err(_) => {
                        bindings::genl_set_err(envelope.family, net, -(bindings::ENOBUFS as c_int))
                    }
                }
            }
            bindings::put_net(net);
        }
    }
}

impl Registration {
    /// Registers `T`'s family with `genl_register_family()`, for the module `M`.
    ///
    /// Make this the last step of the module's initialisation that can fail. An open dump does not
    /// keep a module loaded whose initialisation has failed.
    pub fn new<T: Operations, M: ModuleMetadata>() -> Result<Self> {
        T::family().register::<T, M>()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.is_registered.store(false, Release);
        // SAFETY: This value exists once, and only if the family is registered.
        unsafe { bindings::genl_unregister_family(self.0.as_raw()) };
    }
}

impl Device {
    /// Takes a reference to the namespace, unless that is exiting or the device is not registered.
    fn hold_namespace(&self) -> Option<NonNull<bindings::net>> {
        let _reader = rcu::read_lock();
        self.check_registered().ok()?;
        // SAFETY: A registered device's namespace is freed only after a grace period.
        NonNull::new(unsafe { bindings::maybe_get_net(bindings::dev_net_rcu(self.as_raw())) })
    }
}

/// # Safety
///
/// `device` is allocated.
unsafe fn ifindex_of(device: *const bindings::net_device) -> u32 {
    // SAFETY: By the function's contract. A move to another namespace may change the index.
    unsafe { (&raw const (*device).ifindex).read_volatile() }.unsigned_abs()
}

/// Allocates an skb with one message, which the caller must consume.
///
/// # Safety
///
/// The envelope's family is valid, and has been registered.
unsafe fn new_message(
    size: usize,
    envelope: Envelope,
    fill: impl FnOnce(&Message),
) -> Result<*mut bindings::sk_buff> {
    // SAFETY: By the function's contract, and the skb is new and ours.
    unsafe {
        let skb = NonNull::new(bindings::genlmsg_new(size))
            .ok_or(ENOMEM)?
            .as_ptr();
        let result = Replies::new(skb, envelope).add(fill);
        result
            .map(|()| skb)
            .inspect_err(|_| bindings::nlmsg_free(skb))
    }
}
