// SPDX-License-Identifier: GPL-2.0

//! Creating and changing queue pairs.

use crate::{
    bindings,
    dma::Dma,
    object::{Header, Lease, Object},
    ring::Ring,
    Access, Address, CompletionQueue, Id, PdId, QpAttrs, QpCaps, QpKind, QpState, RecvQueue,
    SendQueue,
};
use kernel::prelude::*;

/// An asynchronous event on a queue pair.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum QpEvent {
    /// It went to the error state, and no completion can say why.
    Fatal = bindings::ib_event_type_IB_EVENT_QP_FATAL,
    /// It went to the error state, as the peer asked for memory that it may not have.
    AccessError = bindings::ib_event_type_IB_EVENT_QP_ACCESS_ERR,
    /// It went to the error state, as it does not take such a request as the peer's.
    RequestError = bindings::ib_event_type_IB_EVENT_QP_REQ_ERR,
    /// The first packet arrived while it was in RTR.
    Established = bindings::ib_event_type_IB_EVENT_COMM_EST,
    /// It is in error, and takes nothing more from its shared receive queue.
    LastWqeReached = bindings::ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED,
}

/// A queue pair, as the subject of events and of receive completions.
///
/// # Invariants
///
/// `lease` is marked as used while `recv_cq` has receive completions for `raw`.
pub struct QpHandle {
    pub(crate) raw: *mut bindings::ib_qp,
    pub(crate) recv_cq: *mut bindings::ib_cq,
    /// The SRQ, or else the QP itself.
    pub(crate) receives_from: *mut c_void,
    pub(crate) lease: Lease,
}

// SAFETY: The pointers are only compared and handed back to the consumer.
unsafe impl Send for QpHandle {}

impl QpHandle {
    /// Has the consumer's event handler called.
    pub fn raise(&self, event: QpEvent) {
        self.lease.raise(event as u32);
    }

    /// Takes the queue pair's receive completions out of its `cq`.
    pub fn reset<T: Copy + Default>(
        &mut self,
        cq: &mut CompletionQueue<T>,
        removed: impl FnMut(T),
    ) {
        if cq.purge(self.recv_cq, self.raw, true, removed) {
            self.lease.mark_clean();
        }
    }
}

/// What a driver holds of a queue pair.
pub struct QpParts<M> {
    /// The queue pair itself.
    pub handle: QpHandle,
    /// Its send queue.
    pub send: SendQueue<M>,
    /// Its receive queue, unless it uses a shared one.
    pub recv: Option<RecvQueue>,
}

/// The creation flags that a provider can be asked for.
#[derive(Clone, Copy, Default)]
pub struct CreateFlags {
    /// `IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK`: it is to miss its own multicast.
    pub block_loopback: bool,
    /// `IB_QP_CREATE_IPOIB_UD_LSO`: it is to take LSO sends.
    pub lso: bool,
}

impl CreateFlags {
    const BLOCK_LOOPBACK: u32 =
        bindings::ib_qp_create_flags_IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK as u32;
    const LSO: u32 = bindings::ib_qp_create_flags_IB_QP_CREATE_IPOIB_UD_LSO as u32;

    /// Fails if there is any other.
    pub(crate) fn from_raw(raw: u32) -> Option<Self> {
        let this = Self {
            block_loopback: raw & Self::BLOCK_LOOPBACK != 0,
            lso: raw & Self::LSO != 0,
        };
        (this.to_raw() == raw).then_some(this)
    }

    pub(crate) fn to_raw(self) -> u32 {
        (u32::from(self.block_loopback) * Self::BLOCK_LOOPBACK) | (u32::from(self.lso) * Self::LSO)
    }
}

/// A queue pair that a consumer asks for.
///
/// # Invariants
///
/// `attr`'s CQs, and its SRQ if not null, are live objects of the same adapter as `raw`.
pub struct NewQp<'a> {
    pub(crate) raw: *mut bindings::ib_qp,
    pub(crate) header: &'a Header,
    pub(crate) dma: Dma,
    pub(crate) kind: QpKind,
    pub(crate) pd: PdId,
    pub(crate) flags: CreateFlags,
    pub(crate) attr: &'a mut bindings::ib_qp_init_attr,
}

impl NewQp<'_> {
    /// Its kind.
    pub fn kind(&self) -> QpKind {
        self.kind
    }

    /// Its protection domain.
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// The port of a QP0 or QP1.
    pub fn port(&self) -> u32 {
        self.attr.port_num
    }

    /// Its sizes.
    pub fn caps(&self) -> QpCaps {
        QpCaps::from_raw(&self.attr.cap)
    }

    /// Whether every send is to have a completion.
    pub fn signals_all(&self) -> bool {
        self.attr.sq_sig_type == bindings::ib_sig_type_IB_SIGNAL_ALL_WR
    }

    /// What else is asked of it.
    pub fn flags(&self) -> CreateFlags {
        self.flags
    }

    /// The queue for its send completions.
    pub fn send_cq(&self) -> Id {
        // SAFETY: By the invariant.
        unsafe { Object::header(self.attr.send_cq) }.id()
    }

    /// The queue for its receive completions.
    pub fn recv_cq(&self) -> Id {
        // SAFETY: By the invariant.
        unsafe { Object::header(self.attr.recv_cq) }.id()
    }

    /// Its shared receive queue.
    pub fn srq(&self) -> Option<Id> {
        // SAFETY: By the invariant.
        (!self.attr.srq.is_null()).then(|| unsafe { Object::header(self.attr.srq) }.id())
    }

    /// Allocates its queues, exactly as large as `caps`, and tells the consumer those sizes.
    pub fn build<M: Copy + Default>(self, caps: QpCaps) -> Result<QpParts<M>> {
        let (attr, header) = (self.attr, self.header);
        attr.cap = bindings::ib_qp_cap {
            max_rdma_ctxs: attr.cap.max_rdma_ctxs,
            ..caps.to_raw()
        };
        let sends = Ring::new(attr.cap.max_send_wr, attr.cap.max_send_sge)?;
        let (cq, lease) = (attr.send_cq, header.lease());
        let (connected, inline) = (self.kind == QpKind::Rc, caps.max_inline_data);
        let send = SendQueue::new(sends, self.dma, self.raw, cq, lease, connected, inline)?;
        let (recv, receives_from) = if attr.srq.is_null() {
            let ring = Ring::new(attr.cap.max_recv_wr, attr.cap.max_recv_sge)?;
            let owner = self.raw.cast();
            let queue = RecvQueue::new(ring, self.dma, owner, header.lease());
            (Some(queue), owner)
        } else {
            (None, attr.srq.cast())
        };
        Ok(QpParts {
            handle: QpHandle {
                raw: self.raw,
                recv_cq: attr.recv_cq,
                receives_from,
                lease: header.lease(),
            },
            send,
            recv,
        })
    }
}

/// The arguments of one `ib_modify_qp`.
pub struct QpChange<'a> {
    pub(crate) attr: &'a bindings::ib_qp_attr,
    pub(crate) mask: u32,
}

impl QpChange<'_> {
    fn has(&self, bit: u32) -> bool {
        self.mask & bit != 0
    }

    /// The state that is asked for, if any.
    pub fn state(&self) -> Option<QpState> {
        QpState::from_raw(self.attr.qp_state)
            .filter(|_| self.has(bindings::ib_qp_attr_mask_IB_QP_STATE))
    }

    /// The attributes after this change, or `None` if the QP state machine does not allow it.
    pub fn apply(&self, kind: QpKind, old: &QpAttrs) -> Option<QpAttrs> {
        use bindings::*;

        let (attr, mut new) = (self.attr, *old);
        if self.has(ib_qp_attr_mask_IB_QP_STATE) {
            new.state = self.state()?;
        }
        if self.has(ib_qp_attr_mask_IB_QP_CUR_STATE) && attr.cur_qp_state != old.state as u32 {
            return None;
        }
        // SAFETY: The states and the kind, which index its table, are in range.
        if !unsafe {
            ib_modify_qp_is_ok(old.state as u32, new.state as u32, kind as u32, self.mask)
        } {
            return None;
        }

        macro_rules! take {
            ($($bit:ident: $field:ident = $value:expr;)*) => {
                $(if self.has($bit) {
                    new.$field = $value;
                })*
            };
        }
        take! {
            ib_qp_attr_mask_IB_QP_PORT: port = attr.port_num;
            ib_qp_attr_mask_IB_QP_PKEY_INDEX: pkey_index = attr.pkey_index;
            ib_qp_attr_mask_IB_QP_QKEY: qkey = attr.qkey;
            ib_qp_attr_mask_IB_QP_ACCESS_FLAGS: access_flags = Access(attr.qp_access_flags);
            ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = attr.max_rd_atomic;
            ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attr.max_dest_rd_atomic;
            ib_qp_attr_mask_IB_QP_AV: path = Address::from_raw(&attr.ah_attr);
            ib_qp_attr_mask_IB_QP_PATH_MTU: path_mtu = attr.path_mtu;
            ib_qp_attr_mask_IB_QP_DEST_QPN: dest_qpn = attr.dest_qp_num;
            ib_qp_attr_mask_IB_QP_RQ_PSN: rq_psn = attr.rq_psn;
            ib_qp_attr_mask_IB_QP_SQ_PSN: sq_psn = attr.sq_psn;
            ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER: min_rnr_timer = attr.min_rnr_timer;
            ib_qp_attr_mask_IB_QP_TIMEOUT: timeout = attr.timeout;
            ib_qp_attr_mask_IB_QP_RETRY_CNT: retry_cnt = attr.retry_cnt;
            ib_qp_attr_mask_IB_QP_RNR_RETRY: rnr_retry = attr.rnr_retry;
        }
        Some(new)
    }
}
