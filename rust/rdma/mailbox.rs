// SPDX-License-Identifier: GPL-2.0

//! Where a callback in process context leaves its news.

use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Release},
        Arc, SpinLock,
    },
};
use sync_ext::Notify;

struct Contents<T> {
    events: T,
    notify: Option<Arc<dyn Notify>>,
}

/// Room for the events of one object, allocated beforehand. Finding it empty takes no lock.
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

    /// Lets `write` add to the news, and wakes the consumer.
    pub(crate) fn post<R>(&self, write: impl FnOnce(&mut T) -> R) -> R {
        let mut contents = self.contents.lock();
        let result = write(&mut contents.events);
        self.has_events.store(true, Release);
        if let Some(notify) = &contents.notify {
            notify.notify();
        }
        result
    }

    /// Lets `take` remove one event, if there may be any.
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

    /// Lets go of the consumer, so that a callback that comes later keeps nothing else alive.
    pub(crate) fn abandon(&self) {
        let notify = self.contents.lock().notify.take();
        drop(notify);
    }
}
