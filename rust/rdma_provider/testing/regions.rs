// SPDX-License-Identifier: GPL-2.0

//! The test consumer's memory regions. Their pages are those of its buffer.

use super::{keep, requests::checked, Consumer, Mr};
use crate::{bindings, Provider, Remote};
use core::{ops::Range, ptr};
use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*};

const MAX_PARTS: usize = 4;

impl<T: Provider> Consumer<T> {
    /// Allocates a region, in the first protection domain unless it is `foreign`.
    pub fn alloc_mr(&mut self, max_pages: u32, foreign: bool) -> Result<Mr> {
        let (pd, kind) = (
            self.pds[usize::from(foreign)],
            bindings::ib_mr_type::IB_MR_TYPE_MEM_REG,
        );
        // SAFETY: The PD is live.
        let alloc = || from_err_ptr(unsafe { bindings::ib_alloc_mr(pd, kind, max_pages) });
        keep(&mut self.mrs, alloc).map(Mr)
    }

    /// Destroys a region. Requests that name it may still be queued.
    pub fn dereg_mr(&mut self, mr: Mr) {
        let raw = core::mem::replace(&mut self.mrs[mr.0], ptr::null_mut());
        if !raw.is_null() {
            // SAFETY: It was live.
            unsafe { bindings::ib_dereg_mr_user(raw, ptr::null_mut()) };
        }
    }

    pub(super) fn live_mr(&self, mr: Mr) -> Result<*mut bindings::ib_mr> {
        Some(self.mrs[mr.0])
            .filter(|raw| !raw.is_null())
            .ok_or(ENOENT)
    }

    /// Maps `parts` of the buffer, and returns how many of them the region took.
    pub fn map_mr(&self, mr: Mr, parts: &[Range<usize>]) -> Result<usize> {
        // The walk looks at the entry after the last.
        let mut list: [bindings::scatterlist; MAX_PARTS + 1] = pin_init::zeroed();
        for (index, part) in parts.iter().enumerate() {
            let entry = list[..MAX_PARTS].get_mut(index).ok_or(ERANGE)?;
            let (address, len) = (self.dma + checked(part)?.start as u64, part.len() as u32);
            // SAFETY: The entry is valid.
            unsafe { bindings::provider_set_sg_dma(entry, address, len) };
        }
        let (raw, count) = (self.live_mr(mr)?, parts.len() as c_int);
        // SAFETY: The region is live, and the list names only the buffer, which is whole pages.
        let mapped = unsafe {
            let (list, offset) = (list.as_mut_ptr(), ptr::null_mut());
            bindings::ib_map_mr_sg(raw, list, count, offset, PAGE_SIZE as u32)
        };
        usize::try_from(mapped).map_err(|_| Error::from_errno(mapped))
    }

    /// A region's first key, and the address of what was last mapped.
    pub fn start_of(&self, mr: Mr) -> Result<Remote> {
        let raw = self.live_mr(mr)?;
        // SAFETY: The region is live.
        let (key, address) = unsafe { ((*raw).rkey, (*raw).iova) };
        Ok(Remote { key, address })
    }
}
