// SPDX-License-Identifier: GPL-2.0

//! Destroying CM IDs in the background.
//!
//! `ib_destroy_cm_id()` waits until the ID's last message has been sent on QP1. If QP1 has stalled,
//! that would hold up whoever drops the ID, and so the interface's link-down and RTNL.

use super::id::RawId;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use sync_ext::{Job, Worker};

/// With this many IDs waiting, the next is destroyed by its owner, which slows that owner down.
const MAX_WAITING: usize = 65536;

/// The IDs that wait, oldest first. The mutex is not held while any is destroyed.
#[pin_data]
struct Waiting {
    #[pin]
    ids: Mutex<KVVec<RawId>>,
}

impl Job for Waiting {
    fn run(&self) -> Option<u32> {
        let ids = core::mem::take(&mut *self.ids.lock());
        drop(ids);
        None
    }
}

/// The worker that destroys the CM IDs of one port. The port's [`Pd`](crate::Pd) owns it.
pub(crate) struct Reaper {
    worker: Arc<Worker>,
    waiting: Arc<Waiting>,
}

impl Reaper {
    pub(crate) fn new() -> Result<Self> {
        let waiting = pin_init!(Waiting { ids <- new_mutex!(KVVec::new()) });
        let (waiting, worker) = (
            Arc::pin_init(waiting, GFP_KERNEL)?,
            Worker::new(c"ipoib_rs_cm")?,
        );
        worker.start(waiting.clone());
        Ok(Self { worker, waiting })
    }

    /// Has `id` destroyed soon, or destroys it now if there is no room to keep it.
    pub(super) fn add(&self, id: RawId) {
        let mut ids = self.waiting.ids.lock();
        if ids.len() < MAX_WAITING && ids.reserve(1, GFP_KERNEL).is_ok() {
            // This cannot fail, since the room is reserved.
            let _ = ids.push_within_capacity(id);
            self.worker.wake();
        } else {
            drop(ids);
            drop(id);
        }
    }

    /// Returns when all the IDs have been destroyed.
    pub(crate) fn finish(&mut self) {
        self.worker.stop();
        self.waiting.run();
    }
}
