// SPDX-License-Identifier: GPL-2.0

//! Asynchronous port events.

use crate::{bindings, Port};
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Full, Relaxed},
        Arc,
    },
    types::Opaque,
};
use sync_ext::Notify;

/// An event handler for one port. Wraps and owns a `struct ib_event_handler`.
///
/// The IB core may reorder or lose events, so the handler only sets an atomic flag that tells the
/// consumer to read [`Port::state`] again.
///
/// # Invariants
///
/// `handler` is registered with the port's device.
#[pin_data(PinnedDrop)]
pub struct PortEvents {
    port: Port,
    notify: Arc<dyn Notify>,
    changed: AtomicFlag,
    #[pin]
    handler: Opaque<bindings::ib_event_handler>,
}

// SAFETY: The handler may be unregistered from any thread.
unsafe impl Send for PortEvents {}
// SAFETY: A shared reference reaches only the atomics.
unsafe impl Sync for PortEvents {}

impl PortEvents {
    /// Registers the handler with `ib_register_event_handler()`. `notify` is called for each event.
    pub fn new(port: Port, notify: Arc<dyn Notify>) -> impl PinInit<Self> {
        let device = port.device().as_raw();
        pin_init!(Self {
            port,
            notify,
            changed: AtomicFlag::new(false),
            // SAFETY: `slot` is valid for writes and pinned. This field comes last, so all that the
            // callback uses is initialised, and nothing can fail before `drop` is due.
            handler <- Opaque::ffi_init(|slot: *mut bindings::ib_event_handler| unsafe {
                slot.write(bindings::ib_event_handler {
                    device,
                    handler: Some(Self::handle),
                    ..pin_init::zeroed()
                });
                bindings::ib_register_event_handler(slot);
            }),
        })
    }

    /// Whether there was an event since the last call.
    pub fn take_change(&self) -> bool {
        self.changed.xchg(false, Full)
    }

    /// Whether the adapter has reported a fatal error.
    pub fn is_fatal(&self) -> bool {
        self.port.device().is_fatal.load(Relaxed)
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn handle(
        handler: *mut bindings::ib_event_handler,
        event: *mut bindings::ib_event,
    ) {
        // SAFETY: Unregistering waits for this call, and the event is valid during it.
        let (this, event) = unsafe {
            (
                &*container_of!(Opaque::cast_from(handler), Self, handler),
                &*event,
            )
        };
        match event.event {
            bindings::ib_event_type_IB_EVENT_DEVICE_FATAL => this.port.device().is_fatal.store(true, Relaxed),
            bindings::ib_event_type_IB_EVENT_PORT_ACTIVE
            | bindings::ib_event_type_IB_EVENT_PORT_ERR
            | bindings::ib_event_type_IB_EVENT_LID_CHANGE
            | bindings::ib_event_type_IB_EVENT_PKEY_CHANGE
            | bindings::ib_event_type_IB_EVENT_SM_CHANGE
            | bindings::ib_event_type_IB_EVENT_CLIENT_REREGISTER
            | bindings::ib_event_type_IB_EVENT_GID_CHANGE
                // SAFETY: These events name a port.
                if unsafe { event.element.port_num } == this.port.number() => {}
            _ => return,
        }
        this.changed.xchg(true, Full);
        this.notify.notify();
    }
}

#[pinned_drop]
impl PinnedDrop for PortEvents {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariants.
        unsafe { bindings::ib_unregister_event_handler(self.handler.get()) };
    }
}
