// SPDX-License-Identifier: GPL-2.0

//! Waiting for the SA to answer a port's multicast leaves before the port is released.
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

/// Up to this many pending leaves are not waited for, because they would all time out together.
/// Some of them may also be for groups in which other consumers of the port remain members.
const FEW: usize = 32;

/// The wait ends when no leave has been answered for this long.
const SILENCE_LIMIT: Millis = 500;
/// The wait ends after this long in any case.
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

    /// Sleeps until the pending leaves have ended, or the SA stops answering them. The caller must
    /// not hold RTNL.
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
