// SPDX-License-Identifier: GPL-2.0

//! Reading and writing memory by DMA address.
//!
//! The address is all that the adapter knows. When a buffer is bounced, it is the bounce buffer
//! that is read and written, so a consumer that forgets a sync gets stale data.

use crate::bindings;
use core::{ptr, slice};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The `local_dma_lkey` of every protection domain.
pub(crate) const LOCAL_DMA_LKEY: u32 = 0x700;

/// Why a request's memory could not be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// An entry does not have the protection domain's key.
    Lkey,
    /// An entry names no memory.
    Address,
    /// The message does not fit.
    Length,
}

/// An adapter's view of memory.
#[derive(Clone, Copy)]
pub(crate) struct Dma {
    /// The kernel's address for DMA address zero.
    base: usize,
    /// Kernel addresses that are known to be memory. Only for others is the kernel asked.
    known_start: usize,
    known_len: usize,
}

impl Dma {
    /// For memory that no entry names.
    const UNUSED: Self = Self {
        base: 0,
        known_start: 0,
        known_len: 0,
    };

    /// The view in which a DMA address is a kernel address.
    pub(crate) fn virtual_addresses() -> Self {
        let mut known_start = 0;
        // SAFETY: The pointer is writable.
        let known_len = unsafe { bindings::provider_unbroken_memory(&mut known_start) };
        Self {
            base: 0,
            known_start,
            known_len,
        }
    }

    /// The view of a device that is coherent and directly mapped.
    ///
    /// # Safety
    ///
    /// `raw` must be a live device with no IOMMU and no range map.
    pub(crate) unsafe fn direct(raw: *mut bindings::device) -> Result<Self> {
        // SAFETY: `raw` is a live device.
        unsafe {
            if bindings::provider_has_dma_ops(raw) || !bindings::provider_dma_is_coherent(raw) {
                return Err(EOPNOTSUPP);
            }
            Ok(Self {
                base: bindings::provider_dma_offset(raw),
                ..Self::virtual_addresses()
            })
        }
    }

    #[inline]
    fn pointer(&self, entry: &bindings::ib_sge) -> *mut u8 {
        self.base.wrapping_add(entry.addr as usize) as *mut u8
    }

    /// An entry for `bytes`, which passes the check if they are in the linear map.
    #[inline]
    pub(crate) fn entry(&self, bytes: &[u8]) -> bindings::ib_sge {
        bindings::ib_sge {
            addr: (bytes.as_ptr() as usize).wrapping_sub(self.base) as u64,
            length: bytes.len() as u32,
            lkey: LOCAL_DMA_LKEY,
        }
    }

    /// Checks an entry that is not empty.
    #[inline(always)]
    fn check(&self, entry: &bindings::ib_sge) -> Result<*mut u8, Fault> {
        if entry.lkey != LOCAL_DMA_LKEY {
            return Err(Fault::Lkey);
        }
        let (first, length) = (self.pointer(entry), entry.length as usize);
        let offset = (first as usize).wrapping_sub(self.known_start);
        let is_known = (self.known_len.checked_sub(offset)).is_some_and(|left| length <= left);
        (is_known || is_memory(first, length))
            .then_some(first)
            .ok_or(Fault::Address)
    }
}

/// Whether both ends of `length` bytes, which are some, are in the linear map.
#[inline(never)]
fn is_memory(first: *mut u8, length: usize) -> bool {
    // SAFETY: The call takes any value.
    let is_valid = |at: *mut u8| unsafe { bindings::provider_virt_addr_valid(at.cast()) };
    let one_page = length <= PAGE_SIZE - first as usize % PAGE_SIZE;
    is_valid(first) && (one_page || is_valid(first.wrapping_add(length - 1)))
}

/// The bytes of a message: a posted send's memory, or the driver's own.
///
/// # Invariants
///
/// The entries of [`Source::Posted`] passed [`Dma::check`], and are lent by a consumer for `'a`.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    source: Source<'a>,
    len: usize,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Bytes(&'a [u8]),
    Posted(&'a Dma, &'a [bindings::ib_sge]),
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self {
            source: Source::Bytes(bytes),
            len: bytes.len(),
        }
    }
}

impl<'a> Payload<'a> {
    /// # Safety
    ///
    /// `entries` must be those of a send that stays posted, or of a region that stays granted, for
    /// `'a`.
    #[inline(always)]
    pub(crate) unsafe fn posted(
        dma: &'a Dma,
        entries: &'a [bindings::ib_sge],
    ) -> Result<Self, Fault> {
        let mut len = 0usize;
        for entry in entries.iter().filter(|entry| entry.length != 0) {
            dma.check(entry)?;
            len = len.saturating_add(entry.length as usize);
        }
        Ok(Self {
            source: Source::Posted(dma, entries),
            len,
        })
    }

    /// The message's length.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the message has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies the message to the start of `buffer`.
    pub fn read(&self, buffer: &mut [u8]) -> Result<(), Fault> {
        let mut scatter = Scatter {
            at: buffer.as_mut_ptr(),
            left: buffer.len(),
            entries: [].iter(),
            dma: &Dma::UNUSED,
        };
        scatter.write(self)
    }

    /// Fills `buffer` with the part of the message that starts at `offset`.
    pub fn read_at(&self, mut offset: usize, mut buffer: &mut [u8]) -> Result<(), Fault> {
        for (start, len) in self.segments() {
            let skipped = offset.min(len);
            let part;
            (part, buffer) = buffer.split_at_mut((len - skipped).min(buffer.len()));
            if !part.is_empty() {
                // SAFETY: A segment is readable, and this is within it.
                unsafe { ptr::copy(start.add(skipped), part.as_mut_ptr(), part.len()) };
            }
            offset -= skipped;
        }
        buffer.is_empty().then_some(()).ok_or(Fault::Length)
    }

    /// The start and length of each contiguous part.
    fn segments(&self) -> impl Iterator<Item = (*const u8, usize)> + 'a {
        let (bytes, dma, entries) = match self.source {
            Source::Bytes(bytes) => (bytes, &Dma::UNUSED, &[][..]),
            Source::Posted(dma, entries) => (&[][..], dma, entries),
        };
        let posted = (entries.iter())
            .map(move |entry| (dma.pointer(entry).cast_const(), entry.length as usize));
        Iterator::chain(posted, [(bytes.as_ptr(), bytes.len())])
    }
}

/// A position in memory that is being filled.
///
/// # Invariants
///
/// `left` bytes at `at`, and the memory of each of `entries` that passes [`Dma::check`], may be
/// written during `'a`.
pub(crate) struct Scatter<'a> {
    at: *mut u8,
    left: usize,
    entries: slice::Iter<'a, bindings::ib_sge>,
    dma: &'a Dma,
}

impl<'a> Scatter<'a> {
    /// # Safety
    ///
    /// `entries` must be those of a receive or a READ that stays posted, or of a region that stays
    /// granted, for `'a`.
    #[inline]
    pub(crate) unsafe fn posted(dma: &'a Dma, entries: &'a [bindings::ib_sge]) -> Self {
        Self {
            at: ptr::null_mut(),
            left: 0,
            entries: entries.iter(),
            dma,
        }
    }

    /// Steps over the next bytes that are contiguous, at most `wanted`, and returns them.
    ///
    /// Like hardware, it looks at an entry only when the message reaches it.
    #[inline(always)]
    fn advance(&mut self, wanted: usize) -> Result<(*mut u8, usize), Fault> {
        while self.left == 0 {
            let entry = self.entries.next().ok_or(Fault::Length)?;
            if entry.length != 0 {
                self.at = self.dma.check(entry)?;
                self.left = entry.length as usize;
            }
        }
        let (start, len) = (self.at, wanted.min(self.left));
        self.at = start.wrapping_add(len);
        self.left -= len;
        Ok((start, len))
    }

    #[inline]
    pub(crate) fn skip(&mut self, mut len: usize) -> Result<(), Fault> {
        while len != 0 {
            len -= self.advance(len)?.1;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, payload: &Payload<'_>) -> Result<(), Fault> {
        match payload.source {
            // SAFETY: A slice is readable.
            Source::Bytes(bytes) => unsafe { self.copy(bytes.as_ptr(), bytes.len()) },
            Source::Posted(dma, entries) => {
                for entry in entries {
                    // SAFETY: The entry is readable, by the invariant of `Payload`.
                    unsafe { self.copy(dma.pointer(entry), entry.length as usize) }?;
                }
                Ok(())
            }
        }
    }

    /// Writes the `len` bytes of `payload` that start at `offset`.
    pub(crate) fn write_part(
        &mut self,
        payload: &Payload<'_>,
        mut offset: usize,
        mut len: usize,
    ) -> Result<(), Fault> {
        for (start, size) in payload.segments() {
            let skipped = offset.min(size);
            let step = len.min(size - skipped);
            // SAFETY: A segment is readable, and this is within it.
            unsafe { self.copy(start.wrapping_add(skipped), step) }?;
            (offset, len) = (offset - skipped, len - step);
        }
        (len == 0).then_some(()).ok_or(Fault::Length)
    }

    /// # Safety
    ///
    /// `len` bytes at `from` must be readable.
    #[inline(always)]
    unsafe fn copy(&mut self, mut from: *const u8, mut len: usize) -> Result<(), Fault> {
        while len != 0 {
            let (to, step) = self.advance(len)?;
            if (to as usize).abs_diff(from as usize) < step {
                return Err(Fault::Address);
            }
            // SAFETY: `from` is readable, `to` is writable by the invariant, and they are apart.
            unsafe { ptr::copy_nonoverlapping(from, to, step) };
            from = from.wrapping_add(step);
            len = len.wrapping_sub(step);
        }
        Ok(())
    }
}
