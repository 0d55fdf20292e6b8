// SPDX-License-Identifier: GPL-2.0

//! The test consumer's handlers, which count their calls.

use crate::bindings;
use kernel::{
    container_of,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
    types::Opaque,
};

/// A call of a handler.
#[derive(Clone, Copy)]
pub enum Upcall {
    /// A completion interrupt.
    Completion,
    /// `IB_EVENT_CQ_ERR`.
    CqError,
    /// `IB_EVENT_QP_FATAL`.
    QpFatal,
    /// `IB_EVENT_QP_ACCESS_ERR`.
    AccessError,
    /// `IB_EVENT_QP_REQ_ERR`.
    RequestError,
    /// `IB_EVENT_COMM_EST`.
    Established,
    /// `IB_EVENT_QP_LAST_WQE_REACHED`.
    LastWqeReached,
    /// `IB_EVENT_SRQ_LIMIT_REACHED`.
    SrqLimit,
    /// `IB_EVENT_SRQ_ERR`.
    SrqError,
    /// `IB_EVENT_DEVICE_FATAL`, from the core's worker.
    DeviceFatal,
    /// `IB_EVENT_PKEY_CHANGE`, from the core's worker.
    PkeyChange,
    /// Another event of a queue, or one that did not come from a hard interrupt.
    Unexpected,
}

/// How often each handler was called. A pointer to it is the context of every queue's handlers.
pub(super) struct Upcalls {
    counts: [Atomic<u32>; Upcall::Unexpected as usize + 1],
    /// Registered by the consumer, for as long as it lives.
    pub(super) device_handler: Opaque<bindings::ib_event_handler>,
}

impl Upcalls {
    pub(super) fn new(device: *mut bindings::ib_device) -> Self {
        Self {
            counts: core::array::from_fn(|_| Atomic::new(0)),
            device_handler: Opaque::new(bindings::ib_event_handler {
                device,
                handler: Some(on_device_event),
                ..pin_init::zeroed()
            }),
        }
    }

    pub(super) fn get(&self, upcall: Upcall) -> u32 {
        self.counts[upcall as usize].load(Acquire)
    }

    fn add(&self, upcall: Upcall) {
        self.counts[upcall as usize].fetch_add(1, Release);
    }
}

/// # Safety
///
/// `handler` must be that of live [`Upcalls`], and `event` must be valid.
unsafe extern "C" fn on_device_event(
    handler: *mut bindings::ib_event_handler,
    event: *mut bindings::ib_event,
) {
    // SAFETY: By the precondition.
    let (upcalls, event) = unsafe {
        (
            &*container_of!(Opaque::cast_from(handler), Upcalls, device_handler),
            (*event).event,
        )
    };
    match event {
        bindings::ib_event_type_IB_EVENT_DEVICE_FATAL => upcalls.add(Upcall::DeviceFatal),
        bindings::ib_event_type_IB_EVENT_PKEY_CHANGE => upcalls.add(Upcall::PkeyChange),
        _ => {}
    }
}

/// # Safety
///
/// `context` must point to live [`Upcalls`].
unsafe fn note(context: *mut c_void, upcall: Upcall) {
    // SAFETY: By the precondition; the call has none.
    let (counts, in_hardirq) =
        unsafe { (&*context.cast::<Upcalls>(), bindings::provider_in_hardirq()) };
    let upcall = if in_hardirq {
        upcall
    } else {
        Upcall::Unexpected
    };
    counts.add(upcall);
}

/// # Safety
///
/// As for [`note`].
pub(super) unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: By the precondition.
    unsafe { note(context, Upcall::Completion) }
}

/// # Safety
///
/// As for [`note`], and `event` must be valid.
pub(super) unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the precondition.
    unsafe {
        let upcall = match (*event).event {
            bindings::ib_event_type_IB_EVENT_CQ_ERR => Upcall::CqError,
            bindings::ib_event_type_IB_EVENT_QP_FATAL => Upcall::QpFatal,
            bindings::ib_event_type_IB_EVENT_QP_ACCESS_ERR => Upcall::AccessError,
            bindings::ib_event_type_IB_EVENT_QP_REQ_ERR => Upcall::RequestError,
            bindings::ib_event_type_IB_EVENT_COMM_EST => Upcall::Established,
            bindings::ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED => Upcall::LastWqeReached,
            bindings::ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED => Upcall::SrqLimit,
            bindings::ib_event_type_IB_EVENT_SRQ_ERR => Upcall::SrqError,
            _ => Upcall::Unexpected,
        };
        note(context, upcall);
    }
}
