// SPDX-License-Identifier: GPL-2.0

//! The multicast groups that a port's interfaces have joined in order to receive.
//!
//! With `umcast`, an interface does not join a group that a user-space program has joined. The IB
//! core says only that some consumer of the port is a member, so this list tells whether that
//! consumer is one of our own interfaces.

use ipoib_proto::wire::Gid;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The groups in which any of a port's interfaces is a full member. The interfaces share the list,
/// and its mutex nests inside their control mutexes.
#[pin_data]
pub(crate) struct FullMembers {
    /// The MGIDs, sorted, with one entry for each [`FullMember`].
    #[pin]
    groups: Mutex<KVVec<Gid>>,
}

impl FullMembers {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let members = pin_init!(Self { groups <- new_mutex!(KVVec::new()) });
        Arc::pin_init(members, GFP_KERNEL)
    }

    pub(crate) fn contains(&self, gid: &Gid) -> bool {
        self.groups.lock().binary_search(gid).is_ok()
    }
}

/// One interface's entry in [`FullMembers`]. The interface's `Group` owns it, and dropping it
/// removes the entry.
pub(crate) struct FullMember {
    members: Arc<FullMembers>,
    gid: Gid,
}

impl FullMember {
    pub(crate) fn new(members: &Arc<FullMembers>, gid: Gid) -> Result<Self> {
        let mut groups = members.groups.lock();
        let place = groups.partition_point(|other| *other < gid);
        groups.reserve(1, GFP_KERNEL)?;
        groups.insert_within_capacity(place, gid)?;
        let members = members.clone();
        Ok(Self { members, gid })
    }
}

impl Drop for FullMember {
    fn drop(&mut self) {
        let mut groups = self.members.groups.lock();
        if let Ok(place) = groups.binary_search(&self.gid) {
            let _ = groups.remove(place);
        }
    }
}
