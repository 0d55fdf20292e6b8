// SPDX-License-Identifier: GPL-2.0

//! Address handles, and the sends that name them.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};
use rdma_provider::{Address, AhId, PdId};

pub(crate) struct Ah {
    pd: PdId,
    address: Address,
    /// Tells it from a later handle that is allocated in the same place.
    serial: u32,
    /// How many sends name it and still have their slots.
    sends: u32,
}

/// A send's claim on an address handle. The default names none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Claim {
    ah: AhId,
    serial: u32,
}

pub(crate) struct AddressHandles {
    live: RBTree<AhId, Ah>,
    count: u32,
    serial: u32,
}

impl AddressHandles {
    pub(crate) fn new() -> Self {
        Self {
            live: RBTree::new(),
            count: 0,
            serial: 0,
        }
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    pub(crate) fn insert(
        &mut self,
        node: RBTreeNodeReservation<AhId, Ah>,
        id: AhId,
        pd: PdId,
        address: Address,
    ) {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        self.count += 1;
        let ah = Ah {
            pd,
            address,
            serial: self.serial,
            sends: 0,
        };
        self.live.insert(node.into_node(id, ah));
    }

    /// Returns how many sends still named it.
    pub(crate) fn remove(&mut self, id: AhId) -> u32 {
        self.live.remove(&id).map_or(0, |ah| {
            self.count -= 1;
            ah.sends
        })
    }

    pub(crate) fn query(&self, id: AhId) -> Result<Address> {
        self.live.get(&id).map(|ah| ah.address).ok_or(EINVAL)
    }

    /// Fails unless `id` is live and belongs to `pd`.
    pub(crate) fn claim(&mut self, id: AhId, pd: PdId) -> Option<Claim> {
        let ah = self.live.get_mut(&id).filter(|ah| ah.pd == pd)?;
        ah.sends += 1;
        Some(Claim {
            ah: id,
            serial: ah.serial,
        })
    }

    /// Fails if the handle has been destroyed since it was claimed.
    pub(crate) fn address(&self, claim: Claim) -> Option<&Address> {
        let ah = self.live.get(&claim.ah)?;
        (ah.serial == claim.serial).then_some(&ah.address)
    }

    #[inline]
    pub(crate) fn release(&mut self, claim: Claim) {
        if claim.serial != 0 {
            let ah = self.live.get_mut(&claim.ah);
            if let Some(ah) = ah.filter(|ah| ah.serial == claim.serial) {
                ah.sends -= 1;
            }
        }
    }
}
