// SPDX-License-Identifier: GPL-2.0

//! Receive queues, shared or not.

use crate::{
    bindings,
    cq::{Completion, CompletionQueue, Lost, Opcode},
    dma::{Dma, Fault, Payload, Scatter},
    object::{Header, Lease},
    ring::{PostError, Ring},
    QpHandle, Status, GRH_LEN,
};
use core::marker::PhantomData;
use kernel::prelude::*;

/// The requests given to one `ib_post_recv` or `ib_post_srq_recv` that have not been queued yet.
///
/// # Invariants
///
/// `next` is null or starts a chain that was posted to the QP or SRQ `owner` and is valid for `'a`.
pub struct RecvList<'a> {
    owner: *mut c_void,
    pub(crate) next: *const bindings::ib_recv_wr,
    _verb: PhantomData<&'a ()>,
}

impl RecvList<'_> {
    /// # Safety
    ///
    /// The arguments must be those of a posting verb that outlives the list.
    #[inline]
    pub(crate) unsafe fn new(owner: *mut c_void, first: *const bindings::ib_recv_wr) -> Self {
        Self {
            owner,
            next: first,
            _verb: PhantomData,
        }
    }

    /// Whether all have been queued.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next.is_null()
    }
}

/// What goes in a receive buffer ahead of the message.
#[derive(Clone, Copy)]
pub enum Prefix<'a> {
    /// Nothing, on a connection.
    None,
    /// Room for a global route header, left as it is.
    Gap,
    /// A global route header.
    Grh(&'a [u8; GRH_LEN]),
}

/// What a successful receive's completion says of the message. Each field is as in `ib_wc`.
#[derive(Clone, Copy, Default)]
#[expect(missing_docs)]
pub struct Received {
    pub src_qp: u32,
    pub slid: u16,
    pub pkey_index: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
    pub port_num: u8,
    pub wc_flags: ReceiveFlags,
}

/// The flags of a receive's completion.
#[derive(Clone, Copy, Default)]
pub struct ReceiveFlags(pub(crate) u8);

impl ReceiveFlags {
    /// Whether there is a global route header, and whether the IP checksums were found good.
    #[inline]
    pub fn new(has_grh: bool, checksums_ok: bool) -> Self {
        const GRH: u8 = bindings::ib_wc_flags_IB_WC_GRH as u8;
        const CHECKSUMS_OK: u8 = bindings::ib_wc_flags_IB_WC_IP_CSUM_OK as u8;

        Self((u8::from(has_grh) * GRH) | (u8::from(checksums_ok) * CHECKSUMS_OK))
    }
}

/// A queue pair's own receive queue, or a shared one.
///
/// # Invariants
///
/// The waiting requests of `ring` were posted to `owner`, which lends their memory. `filled` is no
/// more than the size of the one at the front. Unless `shared` is set, `lease` is marked as used
/// while there are any.
pub struct RecvQueue {
    ring: Ring<()>,
    dma: Dma,
    filled: u32,
    owner: *mut c_void,
    shared: bool,
    lease: Lease,
}

// SAFETY: The pointer is only compared.
unsafe impl Send for RecvQueue {}

impl RecvQueue {
    pub(crate) fn new(ring: Ring<()>, dma: Dma, owner: *mut c_void, lease: Lease) -> Self {
        Self {
            ring,
            dma,
            filled: 0,
            owner,
            shared: false,
            lease,
        }
    }

    /// How many requests the queue holds when full.
    pub fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// How many requests wait for a message.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.ring.waiting()
    }

    /// Moves the next request of `list` to the back of the queue.
    #[inline(always)]
    pub fn push(&mut self, list: &mut RecvList<'_>) -> Result<(), PostError> {
        if list.owner != self.owner || list.is_empty() {
            return Err(PostError::Foreign);
        }
        if !self.shared {
            self.lease.mark_used();
        }
        // SAFETY: By the list's invariant the request is valid, and with it its entries.
        unsafe {
            let raw = &*list.next;
            self.ring.push(
                raw.__bindgen_anon_1.wr_id,
                raw.sg_list,
                raw.num_sge,
                Opcode::Receive,
            )?;
            list.next = raw.next;
        }
        Ok(())
    }

    /// Writes a message to the request at the front.
    #[inline(always)]
    pub fn fill(&mut self, prefix: Prefix<'_>, payload: &Payload<'_>) -> Result<(), Fault> {
        let entries = self.ring.front_entries().ok_or(Fault::Length)?;
        // SAFETY: The request stays posted while `self` is borrowed.
        let mut scatter = unsafe { Scatter::posted(&self.dma, entries) };
        let offset = match prefix {
            Prefix::None => 0,
            Prefix::Gap => scatter.skip(GRH_LEN).map(|()| GRH_LEN)?,
            Prefix::Grh(grh) => scatter.write(&grh[..].into()).map(|()| GRH_LEN)?,
        };
        scatter.write(payload)?;
        self.filled = u32::try_from(offset + payload.len()).map_err(|_| Fault::Length)?;
        Ok(())
    }

    /// Makes the next completion report `bytes` fewer than were filled.
    pub fn shorten(&mut self, bytes: usize) {
        self.filled = (self.filled as usize).saturating_sub(bytes) as u32;
    }

    /// Finishes the request at the front with a completion for `qp`. It keeps its slot.
    #[inline(always)]
    pub fn complete<T: Copy + Default>(
        &mut self,
        qp: &mut QpHandle,
        cq: &mut CompletionQueue<T>,
        status: Status,
        received: Received,
        tag: T,
    ) -> Result<(), Lost> {
        let byte_len = core::mem::take(&mut self.filled);
        let (wr_id, _) = self.ring.finish().ok_or(Lost)?;
        if qp.receives_from != self.owner {
            return Err(Lost);
        }
        qp.lease.mark_used();
        let completion = Completion {
            wr_id,
            qp: qp.raw,
            status,
            opcode: Opcode::Receive,
            byte_len,
            received,
            tag,
        };
        cq.push(qp.recv_cq, completion)
    }

    /// Frees the slot of one finished request.
    #[inline]
    pub fn release(&mut self) {
        self.ring.release();
    }

    /// Forgets every request.
    pub fn reset(&mut self) {
        self.ring.clear(|()| {});
        self.filled = 0;
        self.lease.mark_clean();
    }

    /// Raises `IB_EVENT_SRQ_LIMIT_REACHED`, if this is a shared queue.
    pub fn raise_limit(&self) {
        self.raise(bindings::ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED);
    }

    /// Raises `IB_EVENT_SRQ_ERR`, if this is a shared queue.
    pub fn raise_error(&self) {
        self.raise(bindings::ib_event_type_IB_EVENT_SRQ_ERR);
    }

    fn raise(&self, event: bindings::ib_event_type) {
        if self.shared {
            self.lease.raise(event);
        }
    }
}

/// A shared receive queue that a consumer asks for.
pub struct NewSrq<'a> {
    pub(crate) raw: *mut bindings::ib_srq,
    pub(crate) header: &'a Header,
    pub(crate) dma: Dma,
    pub(crate) attr: bindings::ib_srq_attr,
}

impl NewSrq<'_> {
    /// The number of requests that it is to hold.
    pub fn max_wr(&self) -> u32 {
        self.attr.max_wr
    }

    /// The number of scatter entries in each.
    pub fn max_sge(&self) -> u32 {
        self.attr.max_sge
    }

    /// Allocates it, exactly that large.
    pub fn build(self) -> Result<RecvQueue> {
        let ring = Ring::new(self.max_wr(), self.max_sge())?;
        let mut queue = RecvQueue::new(ring, self.dma, self.raw.cast(), self.header.lease());
        queue.shared = true;
        Ok(queue)
    }
}
