// SPDX-License-Identifier: GPL-2.0

//! Waiting, before a port is given up, for the SA to answer the leaves of its groups.
//!
//! The IB core sends leaves in the background, and removing the adapter waits for all of them. If
//! the subnet manager goes away first, thousands of them take minutes to time out.

use ipoib_proto::{wire::Gid, Millis};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::{delay::fsleep, Delta},
};
use rdma::Port;
use sync_ext::now_ms;

/// This few leaves time out together, so they are not worth a wait. Some may also be of groups
/// that other consumers of the port stay in.
const FEW: usize = 32;

/// The wait ends when no leave was answered for this long, and in any case after the second time.
const SILENCE_LIMIT: Millis = 500;
const WAIT_LIMIT: Millis = 30_000;

/// The groups that a port's interfaces left at link-down, and that the IB core may still be
/// leaving. The interfaces share it, and its mutex nests inside their control mutexes.
#[pin_data]
pub(crate) struct Leaves {
    port: Port,
    #[pin]
    groups: Mutex<KVVec<Gid>>,
}

impl Leaves {
    pub(crate) fn new(port: Port) -> Result<Arc<Self>> {
        let leaves = pin_init!(Self { port, groups <- new_mutex!(KVVec::new()) });
        Arc::pin_init(leaves, GFP_KERNEL)
    }

    /// Notes groups that are about to be left.
    pub(crate) fn add(&self, left: impl Iterator<Item = Gid>) {
        self.pending();
        let mut groups = self.groups.lock();
        for gid in left {
            if let Err(place) = groups.binary_search(&gid) {
                // Without memory, the group is just not waited for.
                let _ = groups.reserve(1, GFP_KERNEL);
                let _ = groups.insert_within_capacity(place, gid);
            }
        }
    }

    /// Forgets the groups whose leaves have ended, and counts the others.
    fn pending(&self) -> usize {
        let mut groups = self.groups.lock();
        groups.retain(|gid| self.port.knows_group(&gid.0));
        groups.len()
    }

    /// Sleeps for as long as the SA keeps answering. The caller must not hold RTNL.
    pub(crate) fn wait(&self) {
        let (mut pending, start) = (self.pending(), now_ms());
        let mut answered_at = start;
        if pending <= FEW {
            return;
        }
        while pending != 0
            && now_ms() < answered_at.saturating_add(SILENCE_LIMIT)
            && now_ms() < start.saturating_add(WAIT_LIMIT)
        {
            fsleep(Delta::from_millis(20));
            let left = self.pending();
            if left < pending {
                (pending, answered_at) = (left, now_ms());
            }
        }
    }
}
