// SPDX-License-Identifier: GPL-2.0

//! Receiving messages.

mod buffer;
mod buffers;
mod loopback;
mod queue;

pub use buffer::MAX_BUFFER_SIZE;
pub use buffers::BufferConfig;
use buffers::Buffers;
pub use queue::RecvQueue;

use crate::{
    bindings,
    cq::Cq,
    qp::{least_attributes, Parts, ReceiveSide},
    CqConfig, Moderation, Pd, Qp, QpKey, WcStatus,
};
use buffer::Buffer;
use buffers::{Batch, GRH_SIZE};
use dma_ext::PageSource;
use kernel::{prelude::*, sync::Arc};
use queue::Owner;
use sync_ext::Notify;

/// A received message, borrowed from its buffer during a poll. Pages that the consumer does not
/// take are posted again unchanged.
///
/// # Invariants
///
/// `buffer` is open: the pages that it uses are synchronised for the CPU.
pub struct Message<'a, P: PageSource> {
    buffer: &'a mut Buffer<P::Page>,
    /// The GRH, if it is stored separately from the pages.
    separate_grh: &'a [u8],
    /// Lent only for as long as the message is, since [`Message::into_pages`] gives the page away.
    head: &'a [u8],
    /// The QP on which the message arrived.
    pub qp: QpKey,
    /// Whether this message's CQE was the only one that the poll found.
    pub is_alone: bool,
    /// On UD: whether the message has a GRH (`IB_WC_GRH`). The buffer has the GRH area either way.
    pub has_grh: bool,
    /// On UD: whether the adapter has verified the IP packet's checksums (`IB_WC_IP_CSUM_OK`).
    pub has_good_checksums: bool,
    /// On UD: the sender's QPN.
    pub src_qp: u32,
    /// On UD: the sender's LID.
    pub slid: u32,
}

impl<'a, P: PageSource> Message<'a, P> {
    /// On UD: returns the GRH area, and the offset in the pages at which the payload starts. The area
    /// means nothing unless the message [has a GRH](Message::has_grh).
    #[inline]
    pub fn grh(&self) -> Option<(&[u8; GRH_SIZE], usize)> {
        match self.separate_grh.first_chunk() {
            Some(grh) => Some((grh, 0)),
            None => Some((self.head().first_chunk()?, GRH_SIZE)),
        }
    }

    /// The number of message bytes in the pages. A separately stored GRH is not counted.
    #[inline]
    pub fn size(&self) -> usize {
        self.buffer.used()
    }

    /// The part of the message that is in the first page.
    #[inline]
    pub fn head(&self) -> &[u8] {
        self.head
    }

    /// Takes the page that has [`Message::head`]. Any others stay with the buffer.
    #[inline]
    pub fn into_first_page(self) -> Option<P::Filled> {
        self.buffer.take_first_page().map(P::into_filled)
    }

    /// Takes the message's pages, each with the number of bytes that are used in it.
    #[inline]
    pub fn into_pages(self) -> impl Iterator<Item = (P::Filled, usize)> + 'a {
        let pages = self.buffer.take_pages();
        pages.map(|(page, used)| (P::into_filled(page), used))
    }
}

/// The result of [`RecvCq::poll`].
#[derive(Clone, Copy, Default)]
pub struct Polled {
    /// The number of CQEs handled. A count below the budget means that the CQ is empty.
    pub count: u32,
    /// Whether the queue needs a [`RecvQueue::fill`], or [`RecvCq::has_failed`] is true.
    pub needs_repair: bool,
}

/// The receive buffers and the receive CQ for a QP without an SRQ, before that QP is created.
pub(crate) struct OwnQueue<P: PageSource> {
    buffers: Arc<Buffers<P>>,
    cq: Arc<Cq>,
}

impl<P: PageSource> OwnQueue<P> {
    pub(crate) fn new(
        pd: &Arc<Pd>,
        config: BufferConfig,
        is_ud: bool,
        completions: CqConfig,
    ) -> Result<Self> {
        let limits = pd.device().limits();
        let buffers = Buffers::new(pd, config, is_ud, limits.max_qp_wr, limits.max_recv_sge)?;
        let cq = Cq::new(pd, buffers.count(), completions)?;
        Ok(Self { buffers, cq })
    }

    pub(crate) fn side(
        &self,
        kind: bindings::ib_qp_type,
    ) -> (ReceiveSide, bindings::ib_qp_init_attr) {
        let mut attributes = least_attributes(kind);
        attributes.cap.max_recv_wr = self.buffers.count();
        attributes.cap.max_recv_sge = self.buffers.max_sge();
        let side = ReceiveSide {
            cq: self.cq.clone(),
            memory: Some(self.buffers.clone()),
        };
        (side, attributes)
    }

    /// Joins the buffers and the CQ to `qp`, which must have been created from [`OwnQueue::side`].
    pub(crate) fn into_recv_cq(self, qp: &Arc<Qp>, is_ud: bool) -> RecvCq<P> {
        let queue = RecvQueue {
            owner: Owner::Qp(qp.clone()),
            buffers: self.buffers,
        };
        RecvCq {
            queue,
            cq: self.cq,
            is_ud,
        }
    }
}

/// A receive CQ (`struct ib_cq`), with the [`RecvQueue`] whose completions it reports.
///
/// An SRQ may have one CQ for each CPU. Clones refer to the same CQ, and polling needs no lock of
/// the caller's.
///
/// # Invariants
///
/// All completions on `cq` are receives from `queue`, on a UD QP if `is_ud`.
pub struct RecvCq<P: PageSource> {
    queue: RecvQueue<P>,
    cq: Arc<Cq>,
    is_ud: bool,
}

impl<P: PageSource> Clone for RecvCq<P> {
    fn clone(&self) -> Self {
        Self {
            queue: self.queue.clone(),
            cq: self.cq.clone(),
            is_ud: self.is_ud,
        }
    }
}

impl<P: PageSource> RecvCq<P> {
    /// Creates a CQ for the SRQ `queue`, with `ib_create_cq()`.
    pub fn new(queue: &RecvQueue<P>, config: CqConfig) -> Result<Self> {
        let cq = Cq::new(&queue.buffers.pd, queue.count(), config)?;
        Ok(Self {
            queue: queue.clone(),
            cq,
            is_ud: false,
        })
    }

    /// Creates an RC QP that never sends, with an empty receive queue of its own. `events` is
    /// notified of the QP's asynchronous events.
    pub fn with_own_qp(
        pd: &Arc<Pd>,
        buffers: BufferConfig,
        completions: CqConfig,
        events: Arc<dyn Notify>,
    ) -> Result<(Arc<Qp>, Self)> {
        let own = OwnQueue::new(pd, buffers, false, completions)?;
        let (receives, attributes) = own.side(bindings::ib_qp_type_IB_QPT_RC);
        // SAFETY: There is no SRQ.
        let qp = unsafe { Qp::new(receive_only(pd, receives), attributes, events) }?;
        let this = own.into_recv_cq(&qp, false);
        Ok((qp, this))
    }

    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.queue.buffers.pd
    }

    /// The receive queue.
    pub fn queue(&self) -> &RecvQueue<P> {
        &self.queue
    }

    /// Whether the adapter has reported an error on the CQ or the receive queue.
    pub fn has_failed(&self) -> bool {
        self.cq.has_failed() || self.queue.has_failed()
    }

    /// Whether the adapter has reported an error on the CQ.
    pub fn has_lost_cq(&self) -> bool {
        self.cq.has_failed()
    }

    /// Returns what an RC QP needs in order to use this CQ and its SRQ. The [`ReceiveSide`] keeps
    /// the SRQ alive.
    pub(crate) fn shared_side(&self) -> Result<(ReceiveSide, bindings::ib_qp_init_attr)> {
        let Owner::Shared(srq) = &self.queue.owner else {
            return Err(EINVAL);
        };
        let mut attributes = least_attributes(bindings::ib_qp_type_IB_QPT_RC);
        attributes.srq = srq.raw;
        attributes.cap.max_recv_wr = 0;
        attributes.cap.max_recv_sge = 0;
        let side = ReceiveSide {
            cq: self.cq.clone(),
            memory: Some(srq.clone()),
        };
        Ok((side, attributes))
    }

    /// Creates an RC QP that never sends and receives through the SRQ. `events` is notified of the
    /// QP's asynchronous events.
    pub fn new_qp(&self, events: Arc<dyn Notify>) -> Result<Arc<Qp>> {
        let (receives, attributes) = self.shared_side()?;
        // SAFETY: `receives` keeps the SRQ alive.
        unsafe { Qp::new(receive_only(self.pd(), receives), attributes, events) }
    }

    /// Resets `qp` and frees the receive buffers. Fails unless this is the CQ of `qp`'s own receive
    /// queue.
    pub(crate) fn reset_with(&self, qp: &Arc<Qp>) -> Result {
        if !matches!(&self.queue.owner, Owner::Qp(owner) if Arc::ptr_eq(owner, qp)) {
            return Err(EINVAL);
        }
        let reset = || qp.reset().inspect(|()| self.cq.discard());
        // SAFETY: A QP in RESET has forgotten its receives.
        unsafe { self.queue.buffers.release(reset) }
    }

    /// Polls at most `budget` CQEs with `ib_poll_cq()`, passes each result to `handle`, and posts
    /// the buffers again. Must not be called from a hard interrupt.
    ///
    /// A CQ that is armed and has not raised its event is assumed to be empty, and is not polled.
    #[inline(always)]
    pub fn poll(
        &self,
        budget: u32,
        mut handle: impl FnMut(Result<Message<'_, P>, WcStatus>),
    ) -> Polled {
        const BATCH: usize = 16;
        let mut polled = Polled::default();
        if self.cq.is_armed() {
            return polled;
        }
        let buffers = &*self.queue.buffers;
        while polled.count < budget {
            let mut used = Batch::default();
            let limit = (budget - polled.count) as usize;
            let count = self.cq.poll::<BATCH>(
                limit,
                #[inline(always)]
                |completion, batch| {
                    let wr_id = completion.id();
                    // SAFETY: By the type invariants, and `handle` cannot keep the message.
                    let Some(buffer) = (unsafe { buffers.claim(wr_id) }) else {
                        return;
                    };
                    match completion.recv(self.is_ud) {
                        Ok(recv) => handle(Ok(Message {
                            // SAFETY: The buffer stays claimed until after `handle`.
                            separate_grh: unsafe { buffers.open(buffer, recv.len, recv.has_grh) },
                            // SAFETY: As above, and the adapter has finished writing.
                            head: unsafe { buffer.head::<P>() },
                            buffer,
                            qp: completion.qp(),
                            is_alone: batch == 1 && polled.count == 0,
                            has_grh: recv.has_grh,
                            has_good_checksums: recv.has_good_checksums,
                            src_qp: recv.src_qp,
                            slid: recv.slid,
                        })),
                        Err(status) => handle(Err(status)),
                    }
                    // SAFETY: We claimed the buffer, and have finished with it.
                    unsafe { buffers.add_to_batch(&mut used, wr_id) };
                },
            );
            if count == 0 {
                polled.needs_repair |= self.cq.has_failed();
                break;
            }
            // SAFETY: The batch has only buffers of this queue.
            if unsafe { buffers.recycle(used) } {
                let post = |chain, refused: &mut _| self.queue.post(chain, refused);
                polled.needs_repair |= buffers.refill(&post).is_err();
            }
            polled.count = polled.count.wrapping_add(count as u32);
            if count < BATCH {
                break;
            }
        }
        polled
    }

    /// Whether the CQ is armed and waiting for its event, so that a poll would find nothing.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.cq.is_armed()
    }

    /// Arms the CQ with `ib_req_notify_cq()`. Returns false if the CQ must be polled again first.
    #[inline]
    pub fn arm(&self) -> bool {
        self.cq.arm()
    }

    /// Sets the interrupt moderation with `rdma_set_cq_moderation()`. Fails with `EOPNOTSUPP` if
    /// the adapter does not support it. Sleeps.
    pub fn moderate(&self, moderation: Moderation) -> Result {
        self.cq.moderate(moderation)
    }

    /// Makes the next [`RecvCq::poll`] read the CQ, even if no completion event has arrived.
    pub fn disarm(&self) {
        self.cq.disarm();
    }
}

/// Returns the parts of a QP that never sends. Its unused send queue can share the receive CQ.
fn receive_only(pd: &Arc<Pd>, receives: ReceiveSide) -> Parts {
    Parts {
        pd: pd.clone(),
        send_cq: receives.cq.clone(),
        sends: None,
        receives,
    }
}
