// SPDX-License-Identifier: GPL-2.0

//! Send queues.

use crate::{
    bindings,
    cq::{Completion, CompletionQueue, Lost},
    dma::{Dma, Fault, Payload},
    object::Lease,
    ring::{PostError, Ring},
    AhId, Status,
};
use core::marker::PhantomData;
use kernel::prelude::*;

/// Where a datagram goes.
#[derive(Clone, Copy, Default)]
pub struct Datagram {
    /// The address handle that the consumer named, which may be dead.
    pub ah: AhId,
    /// The destination queue pair.
    pub qpn: u32,
    /// The Q_Key. If its top bit is set, the sender's own is meant.
    pub qkey: u32,
    /// The P_Key's index. Only QP1 heeds it.
    pub pkey_index: u16,
}

/// What a send work request asks for, apart from its memory.
#[derive(Clone, Copy)]
pub struct SendRequest {
    /// It is a SEND with no immediate or inline data.
    pub plain_send: bool,
    /// It asks for a completion even if it succeeds.
    pub signaled: bool,
    /// It asks for a solicited event at the receiver.
    pub solicited: bool,
    /// The number of gather entries.
    pub entries: u32,
    /// The destination of a plain send on any queue pair but an RC one.
    pub datagram: Option<Datagram>,
}

/// The requests given to one `ib_post_send` that have not been queued yet.
///
/// # Invariants
///
/// `next` is null or starts a chain that was posted to `qp` and is valid for `'a`. If `datagrams`
/// is set, each SEND in it is part of an `ib_ud_wr`.
pub struct SendList<'a> {
    qp: *mut bindings::ib_qp,
    datagrams: bool,
    pub(crate) next: *const bindings::ib_send_wr,
    _verb: PhantomData<&'a ()>,
}

impl SendList<'_> {
    /// # Safety
    ///
    /// The arguments must be those of an `ib_post_send` that outlives the list.
    #[inline]
    pub(crate) unsafe fn new(qp: *mut bindings::ib_qp, first: *const bindings::ib_send_wr) -> Self {
        Self {
            qp,
            // SAFETY: The QP is live.
            datagrams: unsafe { (*qp).qp_type } != bindings::ib_qp_type_IB_QPT_RC,
            next: first,
            _verb: PhantomData,
        }
    }

    /// The next request.
    #[inline]
    pub fn peek(&self) -> Option<SendRequest> {
        // SAFETY: By the invariant.
        let raw = unsafe { self.next.as_ref() }?;
        let has = |flag| raw.send_flags & flag != 0;
        let plain_send = raw.opcode == bindings::ib_wr_opcode_IB_WR_SEND
            && !has(bindings::ib_send_flags_IB_SEND_INLINE);
        Some(SendRequest {
            plain_send,
            signaled: has(bindings::ib_send_flags_IB_SEND_SIGNALED),
            solicited: has(bindings::ib_send_flags_IB_SEND_SOLICITED),
            entries: raw.num_sge as u32,
            datagram: (self.datagrams && plain_send).then(|| {
                // SAFETY: By the invariant; the request is the first member.
                let raw = unsafe { &*self.next.cast::<bindings::ib_ud_wr>() };
                Datagram {
                    ah: AhId(raw.ah as usize),
                    qpn: raw.remote_qpn,
                    qkey: raw.remote_qkey,
                    pkey_index: raw.pkey_index,
                }
            }),
        })
    }
}

/// A queue pair's send queue. The driver keeps an `M` with each request.
///
/// # Invariants
///
/// The waiting requests of `ring` were posted to `qp`, which lends their memory. `lease` is marked
/// as used while there are any, or while `cq` has completions from this queue.
pub struct SendQueue<M> {
    ring: Ring<M>,
    dma: Dma,
    qp: *mut bindings::ib_qp,
    cq: *mut bindings::ib_cq,
    lease: Lease,
}

// SAFETY: The pointers are only compared and handed back to the consumer.
unsafe impl<M: Send> Send for SendQueue<M> {}

impl<M: Copy + Default> SendQueue<M> {
    pub(crate) fn new(
        ring: Ring<M>,
        dma: Dma,
        qp: *mut bindings::ib_qp,
        cq: *mut bindings::ib_cq,
        lease: Lease,
    ) -> Self {
        Self {
            ring,
            dma,
            qp,
            cq,
            lease,
        }
    }

    /// Moves the next request of `list` to the back of the queue.
    #[inline]
    pub fn push(&mut self, list: &mut SendList<'_>, notes: M) -> Result<(), PostError> {
        if list.qp != self.qp || list.next.is_null() {
            return Err(PostError::Foreign);
        }
        self.lease.mark_used();
        // SAFETY: By the list's invariant the request is valid, and with it its entries.
        unsafe {
            let raw = &*list.next;
            self.ring
                .push(raw.__bindgen_anon_1.wr_id, raw.sg_list, raw.num_sge, notes)?;
            list.next = raw.next;
        }
        Ok(())
    }

    /// The notes of the request at the front.
    #[inline]
    pub fn front(&self) -> Option<&M> {
        self.ring.front().map(|slot| &slot.notes)
    }

    /// Identifies the request at the front, for [`SendQueue::release_through`].
    #[inline]
    pub fn position(&self) -> u32 {
        self.ring.position()
    }

    /// The message of the request at the front.
    #[inline]
    pub fn payload(&self) -> Result<Payload<'_>, Fault> {
        let entries = self.ring.front_entries().ok_or(Fault::Length)?;
        // SAFETY: The request stays posted while `self` is borrowed.
        unsafe { Payload::posted(self.dma, entries) }
    }

    /// Finishes the request at the front without a completion. It keeps its slot.
    #[inline]
    pub fn finish_silently(&mut self) {
        self.ring.finish();
    }

    /// Finishes the request at the front with a completion. It keeps its slot.
    #[inline]
    pub fn complete<T: Copy + Default>(
        &mut self,
        cq: &mut CompletionQueue<T>,
        status: Status,
        tag: T,
    ) -> Result<(), Lost> {
        let completion = Completion {
            wr_id: self.ring.finish().ok_or(Lost)?,
            qp: self.qp,
            status,
            is_receive: false,
            byte_len: 0,
            received: Default::default(),
            tag,
        };
        cq.push(self.cq, completion)
    }

    /// Frees the slots of finished requests, up to and including the one at `position`.
    #[inline]
    pub fn release_through(&mut self, position: u32, mut released: impl FnMut(&M)) {
        while let Some((at, notes)) = self.ring.release() {
            released(notes);
            if at == position {
                break;
            }
        }
    }

    /// Forgets every request, and takes the queue's completions out of its `cq`.
    pub fn reset<T: Copy + Default>(
        &mut self,
        cq: &mut CompletionQueue<T>,
        released: impl FnMut(&M),
    ) {
        self.ring.clear(released);
        if cq.purge(self.cq, self.qp, false, |_| {}) {
            self.lease.mark_clean();
        }
    }
}
