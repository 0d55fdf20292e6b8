// SPDX-License-Identifier: GPL-2.0

//! Reading a request's attributes, and writing messages.

use super::IFINDEX;
use crate::bindings;
use core::{cell::Cell, marker::PhantomData, ptr::NonNull, slice};
use kernel::prelude::*;

/// The attributes of a request.
///
/// # Invariants
///
/// The pointer is that of a complete generic netlink message, which is unchanged for `'a`.
pub struct Request<'a>(*const bindings::nlmsghdr, PhantomData<&'a ()>);

impl Request<'_> {
    /// # Safety
    ///
    /// `header` meets the type invariants.
    pub(super) unsafe fn new(header: *const bindings::nlmsghdr) -> Self {
        Self(header, PhantomData)
    }

    /// The value of attribute `number`, if the request has it in the size of a `V`.
    pub fn get<V: FromBytes>(&self, number: u16) -> Option<V> {
        // SAFETY: By the type invariants. An attribute that is found lies within the message, and
        // its length includes its header.
        let value = unsafe {
            let found = bindings::genlmsg_find_attr(self.0, number.into());
            let len = usize::from(found.as_ref()?.nla_len) - size_of::<bindings::nlattr>();
            slice::from_raw_parts(found.add(1).cast(), len)
        };
        V::read_from_bytes(value).ok()
    }
}

/// A message that is being written. If an attribute does not fit, the whole message is withdrawn.
///
/// # Invariants
///
/// `skb` is linear, and nothing else uses it while this value lives.
pub struct Message {
    skb: *mut bindings::sk_buff,
    is_cut: Cell<bool>,
}

impl Message {
    /// Appends an attribute of `len` bytes, which starts with `value` and ends in zeros.
    fn append(&self, number: u16, value: &[u8], len: usize) -> Option<NonNull<bindings::nlattr>> {
        let fits = (value.len()..=MAX_ATTRIBUTE_LEN).contains(&len);
        // SAFETY: By the type invariants. The call checks the skb's room.
        let reserve = || unsafe { bindings::nla_reserve(self.skb, number.into(), len as c_int) };
        let attribute = fits.then(reserve).and_then(NonNull::new);
        self.is_cut.set(self.is_cut.get() || attribute.is_none());
        // SAFETY: `len` bytes follow the attribute's header, and `value` is no longer.
        unsafe {
            let data = attribute?.add(1).cast::<u8>().as_ptr();
            data.write_bytes(0, len);
            data.copy_from(value.as_ptr(), value.len());
        }
        attribute
    }

    /// Appends an attribute of the type `binary`.
    pub fn put_bytes(&self, number: u16, value: &[u8]) {
        self.append(number, value, value.len());
    }

    /// Appends a `u32`.
    pub fn put_u32(&self, number: u16, value: u32) {
        self.put_bytes(number, value.as_bytes());
    }

    /// Appends a `uint`, which takes 32 bits if they are enough.
    pub fn put_uint(&self, number: u16, value: u64) {
        match u32::try_from(value) {
            Ok(short) => self.put_u32(number, short),
            Err(_) => self.put_bytes(number, value.as_bytes()),
        }
    }

    /// Appends a `flag`, if it `is_set`.
    pub fn put_flag(&self, number: u16, is_set: bool) {
        if is_set {
            self.put_bytes(number, &[]);
        }
    }

    /// Appends a `string`, and its NUL.
    pub fn put_string(&self, number: u16, text: &[u8]) {
        self.append(number, text, text.len() + 1);
    }

    /// Appends a `nest` of the attributes that `fill` appends.
    pub fn put_nest(&self, number: u16, fill: impl FnOnce()) {
        if let Some(start) = self.append(number | NLA_F_NESTED, &[], 0) {
            fill();
            // SAFETY: `start` is an attribute of this skb.
            unsafe { bindings::nla_nest_end(self.skb, start.as_ptr()) };
        }
    }
}

const NLA_F_NESTED: u16 = 1 << 15;
const MAX_ATTRIBUTE_LEN: usize = u16::MAX as usize - size_of::<bindings::nlattr>();

/// What the headers of a message say.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) family: *const bindings::genl_family,
    pub(super) portid: u32,
    pub(super) seq: u32,
    pub(super) flags: u32,
    pub(super) command: u8,
    pub(super) ifindex: u32,
}

/// The messages about one device in a reply.
///
/// # Invariants
///
/// `skb` is linear, and nothing else uses it while this value lives. The envelope's family is
/// valid, and has been registered.
pub struct Replies {
    skb: *mut bindings::sk_buff,
    envelope: Envelope,
}

impl Replies {
    /// # Safety
    ///
    /// The arguments meet the type invariants.
    pub(super) unsafe fn new(skb: *mut bindings::sk_buff, envelope: Envelope) -> Self {
        Self { skb, envelope }
    }

    /// Adds a message with the device's index and the attributes that `fill` appends. Does not
    /// sleep. Fails with `EMSGSIZE`, and adds nothing, if there is no room.
    pub fn add(&mut self, fill: impl FnOnce(&Message)) -> Result {
        let (skb, to) = (self.skb, self.envelope);
        // SAFETY: By the type invariants.
        let header = unsafe {
            bindings::genlmsg_put(
                skb,
                to.portid,
                to.seq,
                to.family,
                to.flags as c_int,
                to.command,
            )
        };
        if header.is_null() {
            return Err(EMSGSIZE);
        }
        let message = Message {
            skb,
            is_cut: Cell::new(false),
        };
        message.put_u32(IFINDEX, to.ifindex);
        fill(&message);
        let is_cut = message.is_cut.get();
        // SAFETY: `header` is that of the skb's last message.
        unsafe {
            match is_cut {
                true => bindings::genlmsg_cancel(skb, header),
                false => bindings::genlmsg_end(skb, header),
            }
        }
        (!is_cut).then_some(()).ok_or(EMSGSIZE)
    }
}
