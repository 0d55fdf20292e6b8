// SPDX-License-Identifier: GPL-2.0

//! Memory regions: what a consumer lends to its peers, from `IB_WR_REG_MR` to `IB_WR_LOCAL_INV`.

use crate::{
    bindings,
    dma::{Dma, Fault, Payload, Scatter, LOCAL_DMA_LKEY},
    object::{Lease, Object},
    Access, PdId,
};
use core::{marker::PhantomData, num::NonZeroU64, ptr};
use kernel::{page::PAGE_SIZE, prelude::*};

/// Names a region. It is the part of its keys that a consumer cannot change, and is never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RegionId(pub(crate) u32);

impl RegionId {
    /// The first whose keys are not the protection domains'.
    pub(crate) const FIRST: u32 = (LOCAL_DMA_LKEY >> 8) + 1;

    /// The region that `key` would belong to.
    pub fn of_key(key: u32) -> Self {
        Self(key >> 8)
    }

    pub(crate) fn first_key(self) -> Option<u32> {
        self.0.checked_mul(1 << 8)
    }
}

/// The allocation behind an `ib_mr`.
#[repr(C)]
pub(crate) struct Mr {
    object: Object<bindings::ib_mr>,
    pub(crate) id: RegionId,
    /// Where [`add_page`] puts a page, while [`Region::map`] runs.
    filling: *mut Pages,
}

/// DMA addresses of pages. There is never more than the room that was allocated at first.
struct Pages {
    addresses: KVVec<u64>,
    limit: usize,
    size: NonZeroU64,
}

impl Pages {
    fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            addresses: KVVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
            size: NonZeroU64::new(PAGE_SIZE as u64).ok_or(EINVAL)?,
        })
    }

    fn push(&mut self, address: u64) -> Result {
        if self.addresses.len() == self.limit {
            return Err(ENOMEM);
        }
        Ok(self.addresses.push_within_capacity(address)?)
    }
}

/// # Safety
///
/// Only `ib_sg_to_pages` calls this, for [`Region::map`].
unsafe extern "C" fn add_page(mr: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: `map` has pointed `filling` at pages that it has borrowed exclusively.
    let pages = unsafe { &mut *(*mr.cast::<Mr>()).filling };
    pages.push(address).map_or_else(Error::to_errno, |()| 0)
}

/// The arguments of one `ib_map_mr_sg`.
///
/// # Invariants
///
/// They are valid for `'a`, and `mr` is an [`Mr`] that nothing else uses meanwhile.
pub struct PageList<'a> {
    pub(crate) mr: *mut bindings::ib_mr,
    pub(crate) entries: *mut bindings::scatterlist,
    pub(crate) count: c_int,
    pub(crate) offset: *mut c_uint,
    /// What the verb returns.
    pub(crate) mapped: c_int,
    pub(crate) _verb: PhantomData<&'a ()>,
}

/// What an `IB_WR_REG_MR` asks for.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) region: RegionId,
    pub(crate) key: u32,
    pub(crate) access: Access,
    /// The address by which peers know the first byte. It also gives that byte's place in its page.
    pub(crate) start: u64,
    pub(crate) len: u64,
}

/// The memory that an RDMA READ or WRITE names at the peer.
#[derive(Clone, Copy)]
pub struct Remote {
    /// The region's key.
    pub key: u32,
    /// The address of the first byte.
    pub address: u64,
}

/// A memory region.
///
/// # Invariants
///
/// While there is a `grant`, it lies within `lent`, and the consumer lends that memory for its
/// accesses.
pub struct Region {
    id: RegionId,
    pd: PdId,
    dma: Dma,
    /// The key that it was last registered with.
    key: u32,
    grant: Option<Grant>,
    lent: Pages,
    /// What the next registration will lend.
    mapped: Pages,
    raw: *mut bindings::ib_mr,
    _lease: Lease,
}

// SAFETY: The pointer is only compared.
unsafe impl Send for Region {}

impl Region {
    /// Whether peers can reach it.
    pub fn is_registered(&self) -> bool {
        self.grant.is_some()
    }

    /// Takes as much of `list` as has no gaps and fits, for the next registration.
    pub fn map(&mut self, list: &mut PageList<'_>) -> Result {
        if list.mr != self.raw {
            return Err(EINVAL);
        }
        // SAFETY: By the list's invariant. `filling` is valid for the call.
        unsafe {
            let size = (*list.mr).page_size;
            if !size.is_power_of_two() || (size as usize) < PAGE_SIZE {
                return Err(EINVAL);
            }
            self.mapped.size = NonZeroU64::new(size.into()).ok_or(EINVAL)?;
            self.mapped.addresses.clear();
            let filling = &raw mut (*list.mr.cast::<Mr>()).filling;
            filling.write(&raw mut self.mapped);
            let (entries, count) = (list.entries, list.count);
            list.mapped =
                bindings::ib_sg_to_pages(list.mr, entries, count, list.offset, Some(add_page));
            filling.write(ptr::null_mut());
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `grant` must be that of a request that is still posted to a queue pair in `pd`.
    pub(crate) unsafe fn register(&mut self, pd: PdId, grant: Grant) -> Option<()> {
        let is_ours =
            pd == self.pd && grant.region == self.id && RegionId::of_key(grant.key) == self.id;
        let writable =
            grant.access.has(Access::LOCAL_WRITE) || !grant.access.has(Access::REMOTE_WRITE);
        let end = grant.len.checked_add(grant.start % self.mapped.size)?;
        let fits = end <= self.mapped.size.get() * self.mapped.addresses.len() as u64;
        if !is_ours || !writable || !fits || self.is_registered() {
            return None;
        }
        self.lent.size = self.mapped.size;
        self.lent.addresses.clear();
        for &address in &self.mapped.addresses {
            self.lent.push(address).ok()?;
        }
        (self.key, self.grant) = (grant.key, Some(grant));
        Some(())
    }

    pub(crate) fn invalidate(&mut self, pd: PdId, key: u32) -> Option<()> {
        (pd == self.pd && key == self.key).then(|| self.grant = None)
    }

    /// The `len` bytes at `remote`, if the peer of a queue pair in `pd` may have that `access`.
    pub fn window(
        &self,
        pd: PdId,
        remote: Remote,
        len: usize,
        access: Access,
    ) -> Option<Window<'_>> {
        let grant = self.grant.as_ref()?;
        let offset = remote.address.checked_sub(grant.start)?;
        let fits = offset.checked_add(len as u64)? <= grant.len;
        let is_allowed = pd == self.pd && remote.key == grant.key && grant.access.has(access);
        (fits && is_allowed).then(|| Window {
            region: self,
            offset: offset + grant.start % self.lent.size,
            len: len as u64,
            access,
        })
    }
}

/// A part of a region that a peer may use.
///
/// # Invariants
///
/// The `len` bytes from `offset` in the region's pages are granted for `access`.
pub struct Window<'a> {
    region: &'a Region,
    offset: u64,
    len: u64,
    access: Access,
}

impl Window<'_> {
    /// Its part of each page.
    fn segments(&self) -> impl Iterator<Item = bindings::ib_sge> + '_ {
        let (pages, mut at) = (&self.region.lent, self.offset);
        core::iter::from_fn(move || {
            let within = at % pages.size;
            let length = (pages.size.get() - within).min(self.offset + self.len - at);
            let page = pages.addresses.get((at / pages.size) as usize)?;
            at += length;
            (length != 0).then_some(bindings::ib_sge {
                addr: page.wrapping_add(within),
                length: length as u32,
                lkey: LOCAL_DMA_LKEY,
            })
        })
    }

    /// Stores a WRITE's message, which must be exactly as long.
    pub fn write(&self, payload: &Payload<'_>) -> Result<(), Fault> {
        if !self.access.has(Access::REMOTE_WRITE) {
            return Err(Fault::Lkey);
        }
        if payload.len() as u64 != self.len {
            return Err(Fault::Length);
        }
        let mut done = 0;
        self.segments().try_for_each(|segment| {
            let (entries, len) = ([segment], segment.length as usize);
            // SAFETY: The segment is lent for writing while the region is borrowed.
            unsafe { Scatter::posted(&self.region.dma, &entries) }
                .write_part(payload, done, len)?;
            done += len;
            Ok(())
        })
    }

    pub(crate) fn read(&self, to: &mut Scatter<'_>) -> Result<(), Fault> {
        if !self.access.has(Access::REMOTE_READ) {
            return Err(Fault::Lkey);
        }
        self.segments().try_for_each(|segment| {
            let entries = [segment];
            // SAFETY: The segment is lent for reading while the region is borrowed.
            to.write(&unsafe { Payload::posted(&self.region.dma, &entries) }?)
        })
    }
}

/// A memory region that a consumer asks for.
pub struct NewRegion<'a> {
    pub(crate) raw: *mut bindings::ib_mr,
    pub(crate) header: &'a crate::object::Header,
    pub(crate) id: RegionId,
    pub(crate) key: u32,
    pub(crate) pd: PdId,
    pub(crate) dma: Dma,
    pub(crate) max_pages: u32,
}

impl NewRegion<'_> {
    /// Its name.
    pub fn id(&self) -> RegionId {
        self.id
    }

    /// The number of pages that it is to hold.
    pub fn max_pages(&self) -> u32 {
        self.max_pages
    }

    /// Allocates it, exactly that large, and not registered.
    pub fn build(self) -> Result<Region> {
        Ok(Region {
            id: self.id,
            pd: self.pd,
            dma: self.dma,
            key: self.key,
            grant: None,
            lent: Pages::new(self.max_pages as usize)?,
            mapped: Pages::new(self.max_pages as usize)?,
            raw: self.raw,
            _lease: self.header.lease(),
        })
    }
}
