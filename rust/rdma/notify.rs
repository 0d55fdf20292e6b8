// SPDX-License-Identifier: GPL-2.0

//! The reference through which a CQ, a QP or an SRQ notifies its consumer.

use kernel::{prelude::*, revocable::Revocable, sync::Arc};
use sync_ext::Notify;

/// A reference to a [`Notify`] that can be revoked, so that a CQ, QP or SRQ which cannot be
/// destroyed does not keep its consumer alive. RCU protects the reference.
pub(crate) struct RevocableNotify(Pin<KBox<Revocable<Arc<dyn Notify>>>>);

impl RevocableNotify {
    pub(crate) fn new(listener: Arc<dyn Notify>) -> Result<Self> {
        KBox::pin_init(Revocable::new(listener), GFP_KERNEL).map(Self)
    }

    #[inline]
    pub(crate) fn notify(&self) {
        self.0.try_access_with(|listener| listener.notify());
    }

    /// Drops the listener, after waiting for handlers that are running in an interrupt. Sleeps.
    pub(crate) fn revoke(&self) {
        self.0.revoke();
    }
}
