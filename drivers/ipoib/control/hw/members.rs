// SPDX-License-Identifier: GPL-2.0

//! The groups that a port's interfaces have joined in order to receive.
//!
//! With `umcast`, an interface leaves a group to a program that has joined it. The IB core says
//! only that somebody on the port is a member, so this tells whether that is one of us.

use ipoib_proto::wire::Gid;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The port's interfaces share it, and its mutex nests inside their control mutexes.
#[pin_data]
pub(crate) struct FullMembers {
    /// In order, with an entry for each [`FullMember`].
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

/// One interface's entry in [`FullMembers`], until it is dropped.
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
