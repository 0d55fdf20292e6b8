// SPDX-License-Identifier: GPL-2.0

//! The subnet administrator (SA): path record queries and multicast joins.
//!
//! C header: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h)

mod multicast;
mod path;

pub use multicast::{Group, JoinEvent, JoinRequest, Membership};
pub use path::{Path, PathQuery, PathRequest};

use crate::bindings;
use kernel::{prelude::*, sync::Arc, types::Opaque};

/// An SA client. Wraps and owns a `struct ib_sa_client`. Dropping it waits for its queries and
/// memberships to end.
///
/// # Invariants
///
/// `raw` is registered.
#[pin_data(PinnedDrop)]
pub struct Client {
    #[pin]
    raw: Opaque<bindings::ib_sa_client>,
}

// SAFETY: A client may be unregistered from any thread.
unsafe impl Send for Client {}
// SAFETY: A client is only an atomic count.
unsafe impl Sync for Client {}

impl Client {
    /// Registers a client with `ib_sa_register_client()`.
    pub fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                // SAFETY: `slot` is valid for writes and pinned.
                raw <- Opaque::ffi_init(|slot| unsafe { bindings::ib_sa_register_client(slot) }),
            }),
            GFP_KERNEL,
        )
    }
}

#[pinned_drop]
impl PinnedDrop for Client {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariants.
        unsafe { bindings::ib_sa_unregister_client(self.raw.get()) }
    }
}
