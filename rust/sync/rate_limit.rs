// SPDX-License-Identifier: GPL-2.0

//! A limit on how often something may happen.
//!
//! C header: [`include/linux/ratelimit.h`](srctree/include/linux/ratelimit.h)

use crate::bindings;
use kernel::{prelude::*, time::msecs_to_jiffies, types::Opaque};

/// A `struct ratelimit_state`, which allows a burst of events in each interval. It has a lock of
/// its own, and works in any context.
///
/// # Invariants
///
/// The state is initialised.
pub struct RateLimit(Pin<KBox<Opaque<bindings::ratelimit_state>>>);

// SAFETY: The state may be used and freed on any thread.
unsafe impl Send for RateLimit {}
// SAFETY: The C side locks the state.
unsafe impl Sync for RateLimit {}

impl RateLimit {
    /// Allows `burst` events every `interval_ms` milliseconds. Sleeps.
    pub fn new(interval_ms: u16, burst: u16) -> Result<Self> {
        let interval = msecs_to_jiffies(interval_ms.into()) as c_int;
        let state = KBox::pin(Opaque::uninit(), GFP_KERNEL)?;
        // SAFETY: The state is ours and pinned.
        unsafe { bindings::ratelimit_state_init_quiet(state.get(), interval, burst.into()) };
        Ok(Self(state))
    }

    /// The kernel's usual limit for log messages: ten in five seconds. Sleeps.
    pub fn for_log() -> Result<Self> {
        Self::new(5000, 10)
    }

    /// Records an event, and says whether it is within the limit, with `__ratelimit()`.
    pub fn allow(&self) -> bool {
        // SAFETY: By the type invariants.
        unsafe { bindings::ratelimit(self.0.get()) }
    }
}
