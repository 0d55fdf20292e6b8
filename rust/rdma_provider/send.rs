// SPDX-License-Identifier: GPL-2.0

//! Send queues.

mod inline;
mod rdma;

use crate::{
    bindings,
    cq::{Completion, CompletionQueue, Lost, Opcode},
    dma::Dma,
    object::Lease,
    ring::{PostError, Ring},
    AhId, Status,
};
use core::marker::PhantomData;
use inline::Copies;
use kernel::prelude::*;
use rdma::Operands;

const INLINE: c_int = bindings::ib_send_flags_IB_SEND_INLINE;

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
    /// It is a SEND with no immediate data, and no flags but the two below.
    pub plain_send: bool,
    /// It asks for a completion even if it succeeds.
    pub signaled: bool,
    /// It asks for a solicited event at the receiver.
    pub solicited: bool,
    /// Its memory is copied when it is queued. It is not a plain send.
    pub inline: bool,
    /// The number of gather entries.
    pub entries: u32,
}

/// What `IB_WR_LSO` adds to a datagram.
#[derive(Clone, Copy)]
pub struct LargeSend<'a> {
    /// What each segment starts with. The consumer lends it only while it posts.
    pub header: &'a [u8],
    /// How much of the request's memory follows it in each.
    pub mss: u16,
}

/// What a send work request does.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// `IB_WR_SEND`.
    Send,
    /// `IB_WR_LSO`. It is empty on an RC queue pair, or if it has no header or impossible sizes.
    LargeSend(Option<LargeSend<'a>>),
    /// `IB_WR_RDMA_WRITE`.
    Write,
    /// `IB_WR_RDMA_READ`.
    Read,
    /// `IB_WR_REG_MR`.
    Register,
    /// `IB_WR_LOCAL_INV`.
    Invalidate,
    /// One that no provider can carry out, such as the last four on any queue pair but an RC one.
    Other,
}

/// What a send work request asks for beyond its [`SendRequest`].
#[derive(Clone, Copy)]
pub struct Details<'a> {
    /// What it does.
    pub operation: Operation<'a>,
    /// `IB_SEND_IP_CSUM`.
    pub checksum: bool,
    /// `IB_SEND_FENCE`.
    pub fence: bool,
}

/// The requests given to one `ib_post_send` that have not been queued yet.
///
/// # Invariants
///
/// `next` is null or starts a chain that was posted to `qp` and is valid for `'a`. If `datagrams`
/// is set, each SEND or LSO in it is part of an `ib_ud_wr`. If not, each READ or WRITE is part of
/// an `ib_rdma_wr`, and each REG_MR of an `ib_reg_wr`.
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
        const SIGNALED: c_int = bindings::ib_send_flags_IB_SEND_SIGNALED;
        const SOLICITED: c_int = bindings::ib_send_flags_IB_SEND_SOLICITED;

        // SAFETY: By the invariant.
        let raw = unsafe { self.next.as_ref() }?;
        let plain_send = raw.opcode == bindings::ib_wr_opcode_IB_WR_SEND
            && raw.send_flags & !(SIGNALED | SOLICITED) == 0;
        Some(SendRequest {
            plain_send,
            signaled: raw.send_flags & SIGNALED != 0,
            solicited: raw.send_flags & SOLICITED != 0,
            inline: raw.send_flags & INLINE != 0,
            entries: raw.num_sge as u32,
        })
    }

    /// Where the next request goes, if it is a send or LSO send on any queue pair but an RC one.
    #[inline]
    pub fn datagram(&self) -> Option<Datagram> {
        self.raw_datagram().map(|raw| Datagram {
            ah: AhId(raw.ah as usize),
            qpn: raw.remote_qpn,
            qkey: raw.remote_qkey,
            pkey_index: raw.pkey_index,
        })
    }

    #[inline]
    fn raw_datagram(&self) -> Option<&bindings::ib_ud_wr> {
        // SAFETY: By the invariant.
        let opcode = unsafe { self.next.as_ref() }?.opcode;
        let is_send = matches!(
            opcode,
            bindings::ib_wr_opcode_IB_WR_SEND | bindings::ib_wr_opcode_IB_WR_LSO
        );
        // SAFETY: By the invariant; the request is the first member.
        (self.datagrams && is_send).then(|| unsafe { &*self.next.cast() })
    }

    /// The rest of the next request, which matters unless it is a plain send.
    #[cold]
    pub fn details(&self) -> Option<Details<'_>> {
        // SAFETY: By the invariant.
        let raw = unsafe { self.next.as_ref() }?;
        let has = |flag| raw.send_flags & flag != 0;
        let operation = match raw.opcode {
            bindings::ib_wr_opcode_IB_WR_SEND => Operation::Send,
            bindings::ib_wr_opcode_IB_WR_LSO => Operation::LargeSend(self.large_send()),
            _ => match self.operands() {
                Some((Opcode::Write, _)) => Operation::Write,
                Some((Opcode::Read, _)) => Operation::Read,
                Some((Opcode::Register, _)) => Operation::Register,
                Some((Opcode::Invalidate, _)) => Operation::Invalidate,
                _ => Operation::Other,
            },
        };
        Some(Details {
            operation,
            checksum: has(bindings::ib_send_flags_IB_SEND_IP_CSUM),
            fence: has(bindings::ib_send_flags_IB_SEND_FENCE),
        })
    }

    fn large_send(&self) -> Option<LargeSend<'_>> {
        let raw = self.raw_datagram().filter(|raw| !raw.header.is_null())?;
        let len = usize::try_from(raw.hlen).ok()?;
        Some(LargeSend {
            // SAFETY: The header is part of the request, which is valid by the invariant.
            header: unsafe { core::slice::from_raw_parts(raw.header.cast(), len) },
            mss: raw.mss.try_into().ok()?,
        })
    }
}

/// A queue pair's send queue. The driver keeps an `M` with each request.
///
/// # Invariants
///
/// The waiting requests of `ring` were posted to `qp`, which lends their memory unless it is in
/// `copies`. `lease` is marked as used while there are any, or while `cq` has completions from this
/// queue.
pub struct SendQueue<M> {
    ring: Ring<M>,
    /// By slot, on an RC queue pair. They are apart so that a send does not touch them.
    operands: KVVec<Operands>,
    copies: Copies,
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
        connected: bool,
        max_inline: u32,
    ) -> Result<Self> {
        let slots = if connected { ring.slots() } else { 0 };
        Ok(Self {
            operands: KVVec::from_elem(Operands::None, slots, GFP_KERNEL)?,
            copies: Copies::new(ring.slots(), max_inline)?,
            ring,
            dma,
            qp,
            cq,
            lease,
        })
    }

    /// Moves the next request of `list` to the back of the queue.
    #[inline(always)]
    pub fn push(&mut self, list: &mut SendList<'_>, notes: M) -> Result<(), PostError> {
        if list.qp != self.qp || list.next.is_null() {
            return Err(PostError::Foreign);
        }
        self.lease.mark_used();
        // SAFETY: By the list's invariant the request is valid, and with it its entries.
        unsafe {
            let raw = &*list.next;
            if raw.opcode == bindings::ib_wr_opcode_IB_WR_SEND && raw.send_flags & INLINE == 0 {
                let wr_id = raw.__bindgen_anon_1.wr_id;
                (self.ring).push(wr_id, raw.sg_list, raw.num_sge, Opcode::Send)?;
            } else {
                self.push_unusual(raw, list.operands())?;
            }
            list.next = raw.next;
        }
        *self.ring.last_notes() = notes;
        Ok(())
    }

    /// # Safety
    ///
    /// `raw` must be being posted to this queue, and `operands` be its own.
    #[inline(never)]
    unsafe fn push_unusual(
        &mut self,
        raw: &bindings::ib_send_wr,
        operands: Option<(Opcode, Operands)>,
    ) -> Result<(), PostError> {
        let opcode = operands.map_or(Opcode::Send, |(opcode, _)| opcode);
        let (mut list, mut count) = (raw.sg_list.cast_const(), raw.num_sge);
        let copy;
        if raw.send_flags & INLINE != 0 {
            if !matches!(opcode, Opcode::Send | Opcode::LargeSend | Opcode::Write) {
                return Err(PostError::NoInline);
            }
            let slot = self.ring.free_slot(count as u32)?;
            // SAFETY: The request is valid. With this flag, its entries give kernel addresses.
            copy = unsafe {
                let entries = match count {
                    0 => &[],
                    _ => core::slice::from_raw_parts(list, count as usize),
                };
                self.copies.gather(slot, entries, &self.dma)?
            };
            (list, count) = (&raw const copy, count.min(1));
        }
        // SAFETY: `list` has `count` entries, and both members of the union are plain values.
        unsafe { (self.ring).push(raw.__bindgen_anon_1.wr_id, list, count, opcode) }?;
        if let Some((_, operands)) = operands {
            self.keep(operands);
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

    /// The position that the next request will get, unless the queue is full.
    pub fn free_position(&self) -> Option<u32> {
        (self.ring.free_slot(0).is_ok()).then(|| self.last_position().wrapping_add(1))
    }

    /// The position of the request that was queued last.
    fn last_position(&self) -> u32 {
        (self.position().wrapping_add(self.ring.waiting())).wrapping_sub(1)
    }

    /// Takes the request at the front off, and returns its `wr_id`, opcode and `byte_len`.
    #[inline(always)]
    fn finish(&mut self, status: Status) -> Option<(u64, Opcode, u32)> {
        let is_plain = self.ring.front()?.opcode == Opcode::Send;
        let byte_len = match is_plain || status != Status::Success {
            true => 0,
            false => self.vouch(),
        };
        let (wr_id, opcode) = self.ring.finish()?;
        Some((wr_id, opcode, byte_len))
    }

    /// Finishes the request at the front without a completion. It keeps its slot.
    #[inline]
    pub fn finish_silently(&mut self) {
        self.finish(Status::Success);
    }

    /// Finishes the request at the front with a completion. It keeps its slot.
    #[inline(always)]
    pub fn complete<T: Copy + Default>(
        &mut self,
        cq: &mut CompletionQueue<T>,
        status: Status,
        tag: T,
    ) -> Result<(), Lost> {
        let (wr_id, opcode, byte_len) = self.finish(status).ok_or(Lost)?;
        let completion = Completion {
            wr_id,
            qp: self.qp,
            status,
            opcode,
            byte_len,
            received: Default::default(),
            tag,
        };
        cq.push(self.cq, completion)
    }

    /// Frees the slots of finished requests, up to and including the one at `position`.
    #[inline(always)]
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
