// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    interrupt::COMPLETION,
    object::{Header, Lease},
    ring::Slots,
    Received, Status,
};
use core::mem::MaybeUninit;
use kernel::prelude::*;

/// A completion was lost, because the queue is full or is not the request's.
pub struct Lost;

/// Which completion is to cause an interrupt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    /// The next that failed, or received a solicited message.
    Solicited,
    /// The next one.
    Any,
}

/// What a work request does, as its completion says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Opcode {
    #[default]
    Send = bindings::ib_wc_opcode_IB_WC_SEND as u8,
    LargeSend = bindings::ib_wc_opcode_IB_WC_LSO as u8,
    Write = bindings::ib_wc_opcode_IB_WC_RDMA_WRITE as u8,
    Read = bindings::ib_wc_opcode_IB_WC_RDMA_READ as u8,
    Register = bindings::ib_wc_opcode_IB_WC_REG_MR as u8,
    Invalidate = bindings::ib_wc_opcode_IB_WC_LOCAL_INV as u8,
    Receive = bindings::ib_wc_opcode_IB_WC_RECV as u8,
}

pub(crate) struct Completion<T> {
    pub(crate) wr_id: u64,
    pub(crate) qp: *mut bindings::ib_qp,
    pub(crate) status: Status,
    pub(crate) opcode: Opcode,
    pub(crate) byte_len: u32,
    pub(crate) received: Received,
    pub(crate) tag: T,
}

impl<T> Completion<T> {
    #[inline(always)]
    fn to_raw(&self) -> bindings::ib_wc {
        let mut wc: bindings::ib_wc = pin_init::zeroed();
        wc.__bindgen_anon_1.wr_id = self.wr_id;
        wc.qp = self.qp;
        wc.opcode = self.opcode as u32;
        wc.byte_len = self.byte_len;
        wc.src_qp = self.received.src_qp;
        wc.slid = self.received.slid.into();
        wc.pkey_index = self.received.pkey_index;
        wc.sl = self.received.sl;
        wc.dlid_path_bits = self.received.dlid_path_bits;
        wc.port_num = self.received.port_num.into();
        wc.wc_flags = self.received.wc_flags.0.into();
        wc
    }
}

/// A failure has only the fields that the verbs promise, so that relying on others shows.
#[cold]
fn mark_failed(wc: &mut bindings::ib_wc, status: Status) {
    *wc = bindings::ib_wc {
        __bindgen_anon_1: wc.__bindgen_anon_1,
        qp: wc.qp,
        status: status as u32,
        ..pin_init::zeroed()
    };
}

/// A completion in its queue, as the consumer will get it.
#[derive(Clone, Copy)]
struct Written<T> {
    raw: bindings::ib_wc,
    is_receive: bool,
    tag: T,
}

/// The array given to one `ib_poll_cq`.
///
/// # Invariants
///
/// The first `filled` elements of `array` are completions from `cq`.
pub struct Poll<'a> {
    pub(crate) cq: *mut bindings::ib_cq,
    pub(crate) array: &'a mut [MaybeUninit<bindings::ib_wc>],
    pub(crate) filled: usize,
}

/// A completion queue. The driver keeps a `T` with each completion.
///
/// # Invariants
///
/// The completions from `tail` to `head` are of distinct requests, on live QPs that use `raw`.
pub struct CompletionQueue<T> {
    slots: Slots<Written<T>>,
    capacity: u32,
    tail: u32,
    head: u32,
    raw: *mut bindings::ib_cq,
    lease: Lease,
}

// SAFETY: The pointers are only compared and handed back to the consumer.
unsafe impl<T: Send> Send for CompletionQueue<T> {}

impl<T: Copy + Default> CompletionQueue<T> {
    #[inline]
    fn slot(&mut self, position: u32) -> &mut Written<T> {
        self.slots.at_mut(position)
    }

    /// Whether there is nothing to poll.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Adds a completion that belongs in `cq`.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        cq: *mut bindings::ib_cq,
        completion: Completion<T>,
    ) -> Result<(), Lost> {
        if cq != self.raw || self.head.wrapping_sub(self.tail) >= self.capacity {
            return Err(Lost);
        }
        let slot = self.slot(self.head);
        *slot = Written {
            raw: completion.to_raw(),
            is_receive: completion.opcode == Opcode::Receive,
            tag: completion.tag,
        };
        if completion.status != Status::Success {
            mark_failed(&mut slot.raw, completion.status);
        }
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    /// Moves the oldest completion to `poll` if it has room, and returns the completion's tag.
    #[inline(always)]
    pub fn pop(&mut self, poll: &mut Poll<'_>) -> Option<T> {
        if self.is_empty() || poll.cq != self.raw {
            return None;
        }
        let place = poll.array.get_mut(poll.filled)?;
        let position = self.tail;
        self.tail = position.wrapping_add(1);
        let completion = self.slot(position);
        // SAFETY: Both are references, and one is exclusive. An assignment would call `memmove`.
        unsafe {
            place
                .as_mut_ptr()
                .copy_from_nonoverlapping(&completion.raw, 1)
        };
        poll.filled += 1;
        Some(completion.tag)
    }

    /// The tags of the completions, oldest first.
    pub fn tags(&self) -> impl ExactSizeIterator<Item = T> + '_ {
        (0..self.head.wrapping_sub(self.tail))
            .map(move |step| self.slots.at(self.tail.wrapping_add(step)).tag)
    }

    /// Like [`CompletionQueue::pop`], for the completion at `place` in [`CompletionQueue::tags`].
    pub fn pop_at(&mut self, place: usize, poll: &mut Poll<'_>) -> Option<T> {
        if place >= self.tags().len() || poll.cq != self.raw || poll.filled == poll.array.len() {
            return None;
        }
        // INVARIANT: The completions are only reordered.
        let mut carried = *self.slot(self.tail.wrapping_add(place as u32));
        for step in 0..=place as u32 {
            core::mem::swap(self.slot(self.tail.wrapping_add(step)), &mut carried);
        }
        self.pop(poll)
    }

    /// Removes the completions of one of `qp`'s queues. Returns whether this is `cq`.
    pub(crate) fn purge(
        &mut self,
        cq: *mut bindings::ib_cq,
        qp: *mut bindings::ib_qp,
        is_receive: bool,
        mut removed: impl FnMut(T),
    ) -> bool {
        let (mut position, end) = (self.tail, self.head);
        self.head = position;
        while position != end {
            let completion = *self.slot(position);
            if completion.raw.qp == qp && completion.is_receive == is_receive {
                removed(completion.tag);
            } else {
                *self.slot(self.head) = completion;
                self.head = self.head.wrapping_add(1);
            }
            position = position.wrapping_add(1);
        }
        cq == self.raw
    }

    /// Has the consumer's completion handler called, on the CPU of the queue's vector.
    #[inline]
    pub fn interrupt(&self) {
        self.lease.raise(COMPLETION);
    }

    /// Raises `IB_EVENT_CQ_ERR`.
    pub fn raise_error(&self) {
        self.lease.raise(bindings::ib_event_type_IB_EVENT_CQ_ERR);
    }
}

/// A completion queue that a consumer asks for.
pub struct NewCq<'a> {
    pub(crate) raw: *mut bindings::ib_cq,
    pub(crate) header: &'a Header,
    pub(crate) attr: &'a bindings::ib_cq_init_attr,
}

impl NewCq<'_> {
    /// The number of completions that it is to hold.
    pub fn entries(&self) -> u32 {
        self.attr.cqe
    }

    /// Its completion vector.
    pub fn vector(&self) -> u32 {
        self.attr.comp_vector
    }

    /// Allocates it, exactly that large.
    pub fn build<T: Copy + Default>(self) -> Result<CompletionQueue<T>> {
        let blank = Written {
            raw: pin_init::zeroed(),
            is_receive: false,
            tag: T::default(),
        };
        Ok(CompletionQueue {
            slots: Slots::new(self.entries(), blank)?,
            capacity: self.entries(),
            tail: 0,
            head: 0,
            raw: self.raw,
            lease: self.header.lease(),
        })
    }
}
