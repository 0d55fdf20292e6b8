// SPDX-License-Identifier: GPL-2.0

//! Storage in which a callback in process context leaves events for the consumer.

use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Release},
        Arc, SpinLock,
    },
};
use sync_ext::Notify;

/// The part of a [`Mailbox`] that its spinlock guards.
struct Contents<T> {
    events: T,
    notify: Option<Arc<dyn Notify>>,
}

/// Preallocated storage for the events of one object, shared by the object and its callback.
///
/// A spinlock guards the events, but checking an empty mailbox does not take the lock.
#[pin_data]
pub(crate) struct Mailbox<T> {
    has_events: AtomicFlag,
    #[pin]
    contents: SpinLock<Contents<T>>,
}

impl<T: Unpin> Mailbox<T> {
    pub(crate) fn new(events: T, notify: Arc<dyn Notify>) -> Result<Arc<Self>> {
        let notify = Some(notify);
        Arc::pin_init(
            pin_init!(Self {
                has_events: AtomicFlag::new(false),
                contents <- new_spinlock!(Contents { events, notify }),
            }),
            GFP_KERNEL,
        )
    }

    /// Calls `write` under the lock to store an event, and notifies the consumer.
    pub(crate) fn post<R>(&self, write: impl FnOnce(&mut T) -> R) -> R {
        let mut contents = self.contents.lock();
        let result = write(&mut contents.events);
        self.has_events.store(true, Release);
        if let Some(notify) = &contents.notify {
            notify.notify();
        }
        result
    }

    /// Calls `take` under the lock to remove one event, unless the mailbox is known to be empty.
    #[inline]
    pub(crate) fn collect<E>(&self, take: impl FnOnce(&mut T) -> Option<E>) -> Option<E> {
        if !self.has_events.load(Acquire) {
            return None;
        }
        let mut contents = self.contents.lock();
        let event = take(&mut contents.events);
        self.has_events.store(event.is_some(), Release);
        event
    }

    /// Replaces the consumer.
    pub(crate) fn set_notify(&self, notify: Option<Arc<dyn Notify>>) {
        let old = core::mem::replace(&mut self.contents.lock().notify, notify);
        drop(old);
    }

    /// Drops the reference to the consumer, so that a callback that is still pending keeps only the
    /// mailbox alive.
    pub(crate) fn abandon(&self) {
        self.set_notify(None);
    }
}
