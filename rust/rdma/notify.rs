// SPDX-License-Identifier: GPL-2.0

//! Whom an adapter's object tells of its events.

use kernel::{prelude::*, revocable::Revocable, sync::Arc};
use sync_ext::Notify;

/// It can let go of its listener, so that an object which cannot be destroyed keeps nothing else.
pub(crate) struct RevocableNotify(Pin<KBox<Revocable<Arc<dyn Notify>>>>);

impl RevocableNotify {
    pub(crate) fn new(listener: Arc<dyn Notify>) -> Result<Self> {
        KBox::pin_init(Revocable::new(listener), GFP_KERNEL).map(Self)
    }

    #[inline]
    pub(crate) fn notify(&self) {
        self.0.try_access_with(|listener| listener.notify());
    }

    /// Lets go of the listener, and waits for handlers that run in an interrupt. Sleeps.
    pub(crate) fn revoke(&self) {
        self.0.revoke();
    }
}
