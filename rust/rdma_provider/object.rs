// SPDX-License-Identifier: GPL-2.0

//! What this crate keeps behind each queue that the IB core allocates.

use crate::{
    bindings,
    interrupt::{Interrupt, COMPLETION},
    Id,
};
use core::{cell::Cell, ptr::NonNull};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Relaxed, Release},
    types::Opaque,
};

/// A core structure whose consumer has handlers.
pub(crate) trait Core: Sized {
    /// Calls the consumer's handler for `cause`.
    ///
    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe fn deliver(this: *mut c_void, cause: u32);
}

/// Calls the event handler of `$object`, naming the object in `element.$element`.
macro_rules! deliver_event {
    ($object:ident, $cause:ident, $element:ident, $context:ident) => {
        if let Some(handler) = (*$object).event_handler {
            let mut event = bindings::ib_event {
                device: (*$object).device,
                element: bindings::ib_event__bindgen_ty_1 { $element: $object },
                event: $cause,
            };
            handler(&mut event, (*$object).$context);
        }
    };
}

impl Core for bindings::ib_cq {
    unsafe fn deliver(this: *mut c_void, cause: u32) {
        let cq = this.cast::<Self>();
        // SAFETY: The CQ is live, and its handlers may be called in any context.
        unsafe {
            if cause != COMPLETION {
                deliver_event!(cq, cause, cq, cq_context);
            } else if let Some(handler) = (*cq).comp_handler {
                handler(cq, (*cq).cq_context);
            }
        }
    }
}

impl Core for bindings::ib_qp {
    unsafe fn deliver(this: *mut c_void, cause: u32) {
        let qp = this.cast::<Self>();
        // SAFETY: The QP is live, and its handler may be called in any context.
        unsafe { deliver_event!(qp, cause, qp, qp_context) }
    }
}

impl Core for bindings::ib_srq {
    unsafe fn deliver(this: *mut c_void, cause: u32) {
        let srq = this.cast::<Self>();
        // SAFETY: The SRQ is live, and its handler may be called in any context.
        unsafe { deliver_event!(srq, cause, srq, srq_context) }
    }
}

impl Core for bindings::ib_mr {
    /// A region has no handlers, and nothing is raised on it.
    unsafe fn deliver(_this: *mut c_void, _cause: u32) {}
}

/// The allocation that the core makes for a `C`.
#[repr(C)]
pub(crate) struct Object<C> {
    core: Opaque<C>,
    header: Header,
}

pub(crate) struct Header {
    /// Written once, before the consumer has the object.
    id: Cell<Id>,
    /// How many [`Lease`]s exist.
    leases: Atomic<i32>,
    /// How many leases, dropped or not, have been used since they were last cleaned.
    used: Atomic<i32>,
    interrupt: Interrupt,
}

impl<C: Core> Object<C> {
    /// # Safety
    ///
    /// `core` must be a new, zeroed `Object<C>`. It must not be freed before [`Header::retire`].
    pub(crate) unsafe fn init<'a>(core: *mut C, vector: u32) -> &'a Header {
        let this = core.cast::<Self>();
        // SAFETY: Zero is valid for the other fields, and `retire` mutes the interrupt.
        unsafe {
            let interrupt = &raw mut (*this).header.interrupt;
            Interrupt::init(interrupt, vector, C::deliver, core.cast());
            Self::header(core)
        }
    }

    /// # Safety
    ///
    /// `core` must have been given to [`Object::init`], and not be freed during `'a`.
    #[inline]
    pub(crate) unsafe fn header<'a>(core: *mut C) -> &'a Header {
        // SAFETY: By the precondition.
        unsafe { &(*core.cast::<Self>()).header }
    }
}

impl Header {
    #[inline]
    pub(crate) fn id(&self) -> Id {
        self.id.get()
    }

    pub(crate) fn set_id(&self, id: Id) {
        self.id.set(id);
    }

    pub(crate) fn lease(&self) -> Lease {
        self.leases.add(1, Relaxed);
        Lease {
            header: self.into(),
            used: false,
        }
    }

    pub(crate) fn mute(&self) {
        self.interrupt.mute();
    }

    /// Returns only if the driver holds no request and no completion of this object.
    pub(crate) fn assert_clean(&self) {
        assert!(self.used.load(Acquire) == 0, "provider kept work requests");
    }

    /// Returns only when nothing refers to the object any more. May sleep.
    pub(crate) fn retire(&self) {
        assert!(self.leases.load(Acquire) == 0, "provider kept a queue");
        self.assert_clean();
        self.mute();
    }
}

/// Proof that an object has not been freed.
///
/// # Invariants
///
/// It is counted in `header.leases`, and in `header.used` if `used` is set.
pub(crate) struct Lease {
    header: NonNull<Header>,
    used: bool,
}

// SAFETY: A lease changes its header only through atomics and thread-safe C functions.
unsafe impl Send for Lease {}

impl Lease {
    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: `retire` does not return while this lease is counted.
        unsafe { self.header.as_ref() }
    }

    #[inline]
    pub(crate) fn raise(&self, cause: u32) {
        self.header().interrupt.raise(cause);
    }

    /// Notes that the holder has requests or completions of the object.
    #[inline]
    pub(crate) fn mark_used(&mut self) {
        if !self.used {
            self.used = true;
            self.header().used.add(1, Relaxed);
        }
    }

    /// Notes that the holder has none any more.
    pub(crate) fn mark_clean(&mut self) {
        if core::mem::take(&mut self.used) {
            self.header().used.fetch_sub(1, Release);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.header().leases.fetch_sub(1, Release);
    }
}
