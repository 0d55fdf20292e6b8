// SPDX-License-Identifier: GPL-2.0

//! Operations on memory regions. Only `alloc_mr` makes one, so each is an [`Mr`].

use crate::{
    bindings, device::Context, object::Object, region::Mr, NewRegion, PageList, PdId, Provider,
    RegionId,
};
use core::{marker::PhantomData, mem::MaybeUninit};
use kernel::{
    alloc::flags::__GFP_ZERO,
    prelude::*,
    sync::atomic::{Relaxed, Release},
};

fn new_mr<T: Provider>(context: &Context<T>, pd: PdId, max_pages: u32) -> Result<*mut Mr> {
    let id = u32::try_from(context.next_region.fetch_add(1, Relaxed));
    let id = RegionId(id.map_err(|_| ENOSPC)?);
    let key = id.first_key().ok_or(ENOSPC)?;
    let mr = KBox::into_raw(KBox::<Mr>::new_uninit(GFP_KERNEL | __GFP_ZERO)?).cast::<Mr>();
    let raw = mr.cast::<bindings::ib_mr>();
    // SAFETY: The allocation is new and zeroed, and only `free` frees it.
    let header = unsafe {
        (*mr).id = id;
        ((*raw).lkey, (*raw).rkey) = (key, key);
        Object::init(raw, 0)
    };
    let new = NewRegion {
        raw,
        header,
        id,
        key,
        pd,
        dma: context.dma,
        max_pages,
    };
    // SAFETY: No consumer has seen it.
    (context.provider.alloc_region(new)).inspect_err(|_| unsafe { free(raw) })?;
    context.objects.add(1, Relaxed);
    Ok(mr)
}

/// `raw` must come from [`new_mr`], and its consumer must be done with it.
unsafe fn free(raw: *mut bindings::ib_mr) {
    // SAFETY: By the precondition. After `retire` the driver does not refer to it either.
    unsafe {
        Object::header(raw).retire();
        drop(KBox::<MaybeUninit<Mr>>::from_raw(raw.cast()));
    }
}

pub(super) unsafe extern "C" fn alloc_mr<T: Provider>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    max_pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::ib_mr_type::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The core passes a PD of our device.
    let context = unsafe { Context::<T>::of((*pd).device) };
    new_mr(context, PdId(pd as usize), max_pages).map_or_else(Error::to_ptr, |mr| mr.cast())
}

pub(super) unsafe extern "C" fn map_mr_sg<T: Provider>(
    mr: *mut bindings::ib_mr,
    entries: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The core passes a region that we made.
    let (context, id) = unsafe { (Context::<T>::of((*mr).device), (*mr.cast::<Mr>()).id) };
    // INVARIANT: These are the verb's arguments, and a consumer maps a region from one thread.
    let mut list = PageList {
        mr,
        entries,
        count,
        offset,
        mapped: 0,
        _verb: PhantomData,
    };
    let result = context.provider.map_region(id, &mut list);
    result.map_or_else(Error::to_errno, |()| list.mapped)
}

pub(super) unsafe extern "C" fn dereg_mr<T: Provider>(
    mr: *mut bindings::ib_mr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a region that we made.
    let (context, id) = unsafe { (Context::<T>::of((*mr).device), (*mr.cast::<Mr>()).id) };
    context.provider.destroy_region(id);
    // SAFETY: As above, and this is the consumer's last use of it.
    unsafe { free(mr) };
    context.objects.fetch_sub(1, Release);
    0
}

/// The core's own PDs have `local_dma_lkey`, and nobody gets a key to all of memory.
pub(super) unsafe extern "C" fn get_dma_mr(
    _pd: *mut bindings::ib_pd,
    _access: c_int,
) -> *mut bindings::ib_mr {
    EOPNOTSUPP.to_ptr()
}
