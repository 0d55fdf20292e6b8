// SPDX-License-Identifier: GPL-2.0

//! The C callbacks, which find a request's devices and call the driver's handlers.

use super::{
    ifindex_of, message::Envelope, new_message, Command, Handler, Operations, Policy, Replies,
    Request, ATTRIBUTES, IFINDEX,
};
use crate::{
    bindings, operations::netdev_ops, registration::RegisteredDevice, rtnl_link::ExtAckError,
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{atomic::Acquire, rcu, Arc},
};

/// The room for the attributes of a reply that is not part of a dump.
const REPLY_SIZE: usize = 2048;

/// One of `T`'s devices, and its driver. Unregistering the device waits until this is dropped.
///
/// # Invariants
///
/// This value holds a reference to `device`.
struct Held<T> {
    device: *mut bindings::net_device,
    ifindex: u32,
    driver: ManuallyDrop<Arc<T>>,
}

impl<T: Operations> Held<T> {
    /// Finds the device with the lowest index that is at least `from`.
    ///
    /// # Safety
    ///
    /// `request` is the skb of a netlink request that is being handled.
    unsafe fn find_from(request: *const bindings::sk_buff, from: u32) -> Option<Self> {
        let _reader = rcu::read_lock();
        // SAFETY: The request's socket keeps its namespace. A device with these operations is
        // listed only while it is registered with a `T`, and a grace period follows its removal.
        unsafe {
            let net = bindings::netlink_request_net(request);
            let device = bindings::dev_find_from_rcu(net, netdev_ops::<T>(), from);
            let device = NonNull::new(device)?.as_ptr();
            bindings::dev_hold(device);
            Some(Self {
                device,
                ifindex: ifindex_of(device).max(from),
                driver: ManuallyDrop::new(RegisteredDevice::<T>::of(device).driver.clone()),
            })
        }
    }

    /// # Safety
    ///
    /// As for [`Held::find_from`].
    unsafe fn find(request: *const bindings::sk_buff, ifindex: u32) -> Result<Self, ExtAckError> {
        // SAFETY: By the function's contract.
        let found = unsafe { Self::find_from(request, ifindex) };
        let error = ExtAckError(ENODEV, c"No interface of this driver has that index");
        found.filter(|held| held.ifindex == ifindex).ok_or(error)
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        // SAFETY: The driver is not used again. It goes first, so that no part of it outlives the
        // device's removal. The reference is ours by the type invariants.
        unsafe {
            ManuallyDrop::drop(&mut self.driver);
            bindings::dev_put(self.device);
        }
    }
}

/// How far a dump has come. It is kept in `struct netlink_callback`, and is all zeros at first.
#[repr(C)]
#[derive(Clone, Copy)]
struct Progress {
    ifindex: u32,
    position: u64,
}

impl<T: Operations> Command<T> {
    /// Fills in the command's entry of the C tables.
    pub(super) fn describe(
        &self,
        op: &mut bindings::genl_ops,
        policies: &mut [bindings::nla_policy; ATTRIBUTES],
    ) -> Result {
        for &(number, policy) in Iterator::chain(self.policy.iter(), &[(IFINDEX, Policy::U32)]) {
            let place = policies.get_mut(usize::from(number)).ok_or(EINVAL)?;
            (place.type_, place.len) = match policy {
                Policy::U32 => (bindings::NLA_U32 as u8, 0),
                Policy::Binary(len) => (bindings::NLA_BINARY as u8, len),
            };
            op.maxattr = op.maxattr.max(number.into());
        }
        let (changes, lists) = (
            matches!(self.handler, Handler::Change(_)),
            matches!(self.handler, Handler::List(_)),
        );
        (op.cmd, op.policy) = (self.number, policies.as_ptr());
        op.flags = if changes {
            bindings::GENL_ADMIN_PERM as u8
        } else {
            0
        };
        op.doit = optional!(!lists, Self::doit);
        op.dumpit = optional!(!changes, Self::dumpit);
        Ok(())
    }

    /// Finds the command that a request asks for, and the headers for its replies.
    ///
    /// # Safety
    ///
    /// `request` is the skb of a request that is being handled, and `header` is its message.
    unsafe fn find(
        request: *const bindings::sk_buff,
        header: *const bindings::nlmsghdr,
    ) -> Result<(&'static Self, Envelope)> {
        // SAFETY: By the function's contract. The core has checked that both headers are there.
        let (number, seq, portid) = unsafe {
            let number = (*header.add(1).cast::<bindings::genlmsghdr>()).cmd;
            (
                number,
                (*header).nlmsg_seq,
                bindings::netlink_request_portid(request),
            )
        };
        let command = T::COMMANDS.iter().find(|command| command.number == number);
        let family = Some(T::family()).filter(|family| family.is_registered.load(Acquire));
        let envelope = Envelope {
            family: family.ok_or(ENOENT)?.as_raw(),
            portid,
            seq,
            flags: 0,
            command: number,
            ifindex: 0,
        };
        Ok((command.ok_or(EOPNOTSUPP)?, envelope))
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn doit(
        skb: *mut bindings::sk_buff,
        info: *mut bindings::genl_info,
    ) -> c_int {
        // SAFETY: The arguments describe a request, which lasts for the call. Replying consumes the
        // new skb.
        let handle = || unsafe {
            let (command, envelope) = Self::find(skb, (*info).nlhdr)?;
            let request = Request::new((*info).nlhdr);
            let missing = ExtAckError(EINVAL, c"The request names no interface");
            let held = Held::<T>::find(skb, request.get(IFINDEX).ok_or(missing)?)?;
            match command.handler {
                Handler::Get(get) => {
                    let envelope = Envelope {
                        ifindex: held.ifindex,
                        ..envelope
                    };
                    let fill = |reply: &_| get(&held.driver, &request, reply);
                    let reply = new_message(REPLY_SIZE, envelope, fill)?;
                    Ok(to_result(bindings::genlmsg_reply(reply, info))?)
                }
                Handler::Change(change) => change(&held.driver, &request),
                Handler::List(_) => Err(EOPNOTSUPP.into()),
            }
        };
        // SAFETY: The ACK is ours to fill in during the call.
        unsafe { ExtAckError::report(handle(), (*info).extack) }
    }

    /// Adds messages to `skb` from `progress` on. Fails with `EMSGSIZE` when the skb is full.
    ///
    /// # Safety
    ///
    /// `skb` and `callback` are the arguments of a call of `dumpit` that is under way.
    unsafe fn dump(
        skb: *mut bindings::sk_buff,
        callback: *const bindings::netlink_callback,
        progress: &mut Progress,
    ) -> Result<(), ExtAckError> {
        // SAFETY: The dump keeps its request, and the skb is ours during the call.
        unsafe {
            let (sender, header) = ((*callback).skb, (*callback).nlh);
            let (command, envelope) = Self::find(sender, header)?;
            let request = Request::new(header);
            loop {
                let held = match request.get(IFINDEX) {
                    Some(only) if progress.ifindex > only => None,
                    Some(only) => Some(Held::<T>::find(sender, only)?),
                    None => Held::find_from(sender, progress.ifindex),
                };
                let Some(held) = held else {
                    return Ok(());
                };
                let ifindex = held.ifindex;
                if ifindex != progress.ifindex {
                    *progress = Progress {
                        ifindex,
                        position: 0,
                    };
                }
                let flags = bindings::NLM_F_MULTI;
                let mut replies = Replies::new(
                    skb,
                    Envelope {
                        ifindex,
                        flags,
                        ..envelope
                    },
                );
                match command.handler {
                    Handler::Get(get) => replies.add(|reply| get(&held.driver, &request, reply)),
                    Handler::List(list) => list(&held.driver, &mut progress.position, &mut replies),
                    Handler::Change(_) => Err(EOPNOTSUPP),
                }?;
                // An index is a positive `int`, so this does not overflow.
                *progress = Progress {
                    ifindex: ifindex + 1,
                    position: 0,
                };
            }
        }
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn dumpit(
        skb: *mut bindings::sk_buff,
        callback: *mut bindings::netlink_callback,
    ) -> c_int {
        build_assert!(size_of::<Progress>() <= size_of::<[c_long; 6]>());
        // SAFETY: The six arguments of the callback are ours, and any bits are a `Progress`.
        unsafe {
            let place = bindings::netlink_callback_args(callback).cast::<Progress>();
            let mut progress = place.read_unaligned();
            let result = Self::dump(skb, callback, &mut progress);
            place.write_unaligned(progress);
            match result {
                Err(ExtAckError(EMSGSIZE, _)) if (*skb).len != 0 => (*skb).len as c_int,
                result => ExtAckError::report(result, (*callback).extack),
            }
        }
    }
}
