// SPDX-License-Identifier: GPL-2.0

//! A consumer for KUnit tests of a provider. It goes through the real IB core.
//!
//! Unlike a real consumer's API it lets a test break the verbs contract. That is still safe,
//! because every request names memory of one buffer, which outlives every queue.

mod regions;
mod requests;
mod upcalls;

pub use requests::{Entry, Send, Task, Wc};
pub use upcalls::Upcall;

use crate::{
    bindings, device::Device, Address, CreateFlags, Gid, Provider, QpAttrs, QpCaps, QpKind,
    QpState, Registration,
};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};
use upcalls::{on_completion, on_event, Upcalls};

/// The size of a consumer's buffer.
pub const BUFFER_LEN: usize = 32 * 1024;

macro_rules! handles {
    ($($name:ident),*) => {$(
        /// One of a [`Consumer`]'s objects.
        #[derive(Clone, Copy)]
        pub struct $name(usize);
    )*};
}

handles!(Cq, Srq, Qp, Ah, Mr);

/// What a queue pair is made from.
#[derive(Clone, Copy)]
pub struct QpPlan {
    /// Its kind.
    pub kind: QpKind,
    /// The queue for all of its completions.
    pub cq: Cq,
    /// Its shared receive queue.
    pub srq: Option<Srq>,
    /// Its sizes.
    pub caps: QpCaps,
    /// What else is asked of it.
    pub flags: CreateFlags,
    /// The port of a QP0 or QP1.
    pub port: u8,
    /// It is in the second protection domain.
    pub foreign: bool,
}

/// Owns a buffer, two protection domains, and all that is made through it.
///
/// # Invariants
///
/// Each pointer is a live object of `device`, but for the address handles marked as destroyed, null
/// regions, and what `new` has not yet made. `buffer` is coherent memory at DMA address `dma`.
pub struct Consumer<T: Provider> {
    device: Arc<Device<T>>,
    buffer: *mut u8,
    dma: u64,
    pds: KVec<*mut bindings::ib_pd>,
    cqs: KVec<*mut bindings::ib_cq>,
    srqs: KVec<*mut bindings::ib_srq>,
    qps: KVec<*mut bindings::ib_qp>,
    ahs: KVec<(*mut bindings::ib_ah, bool)>,
    mrs: KVec<*mut bindings::ib_mr>,
    attachments: KVec<(Qp, bindings::ib_gid, u16)>,
    upcalls: Pin<KBox<Upcalls>>,
}

/// Creates an object and keeps it in `list`, so that it cannot be lost.
fn keep<O>(list: &mut KVec<O>, create: impl FnOnce() -> Result<O>) -> Result<usize> {
    list.reserve(1, GFP_KERNEL)?;
    list.push_within_capacity(create()?)?;
    Ok(list.len() - 1)
}

impl<T: Provider> Consumer<T> {
    /// Attaches to an adapter that has real DMA mappings. It may outlive the registration.
    pub fn new(registration: &Registration<T>) -> Result<Self> {
        let mut this = Self {
            device: registration.device.clone(),
            buffer: ptr::null_mut(),
            dma: 0,
            pds: KVec::new(),
            cqs: KVec::new(),
            srqs: KVec::new(),
            qps: KVec::new(),
            ahs: KVec::new(),
            mrs: KVec::new(),
            attachments: KVec::new(),
            upcalls: KBox::pin(Upcalls::new(registration.device.raw), GFP_KERNEL)?,
        };
        // SAFETY: The handler is pinned and names a live device, and `drop` unregisters it.
        unsafe { bindings::ib_register_event_handler(this.upcalls.device_handler.get()) };
        let dma_device = this.dma_device();
        if dma_device.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The DMA device is live.
        this.buffer = unsafe {
            bindings::dma_alloc_attrs(
                dma_device,
                BUFFER_LEN,
                &mut this.dma,
                bindings::GFP_KERNEL,
                0,
            )
        }
        .cast();
        if this.buffer.is_null() {
            return Err(ENOMEM);
        }
        this.alloc_pd()?;
        this.alloc_pd()?;
        Ok(this)
    }

    fn dma_device(&self) -> *mut bindings::device {
        // SAFETY: The device is live.
        unsafe { (*self.device.raw).dma_device }
    }

    fn context(&self) -> *mut c_void {
        ptr::from_ref::<Upcalls>(&self.upcalls).cast_mut().cast()
    }

    /// How often the handlers of all objects have been called for this reason.
    pub fn upcalls(&self, upcall: Upcall) -> u32 {
        self.upcalls.get(upcall)
    }

    /// Whether a streaming DMA mapping can be made.
    pub fn can_map(&self) -> Result<bool> {
        let mut buffer = KBox::new([0u8; 256], GFP_KERNEL)?;
        let (start, len) = (buffer.as_mut_ptr().cast(), buffer.len());
        // SAFETY: The device is live, and the buffer is from `kmalloc` and outlives the mapping.
        Ok(unsafe { bindings::provider_can_map(self.device.raw, start, len) })
    }

    /// Allocates one more protection domain.
    pub fn alloc_pd(&mut self) -> Result {
        let (raw, name) = (self.device.raw, c"kunit".as_char_ptr());
        // SAFETY: The device is live, and the name is static.
        let alloc = || from_err_ptr(unsafe { bindings::__ib_alloc_pd(raw, 0, name) });
        keep(&mut self.pds, alloc).map(drop)
    }

    /// Creates a completion queue on `vector`.
    pub fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq> {
        let attr = bindings::ib_cq_init_attr {
            cqe: entries.max(1),
            comp_vector: vector,
            flags: 0,
        };
        let (raw, context, name) = (self.device.raw, self.context(), c"kunit".as_char_ptr());
        // SAFETY: The device is live, and the handlers' context outlives the queue.
        let create = || unsafe {
            let (completion, event) = (on_completion, on_event);
            let cq =
                bindings::__ib_create_cq(raw, Some(completion), Some(event), context, &attr, name);
            from_err_ptr(cq)
        };
        keep(&mut self.cqs, create).map(Cq)
    }

    /// Lets a completion queue's interrupts wait.
    pub fn moderate(&self, cq: Cq, count: u16, period_us: u16) -> Result {
        // SAFETY: The CQ is live.
        to_result(unsafe { bindings::rdma_set_cq_moderation(self.cqs[cq.0], count, period_us) })
    }

    /// Creates a shared receive queue.
    pub fn create_srq(&mut self, max_wr: u32, max_sge: u32) -> Result<Srq> {
        let mut init: bindings::ib_srq_init_attr = pin_init::zeroed();
        init.event_handler = Some(on_event);
        init.srq_context = self.context();
        init.attr.max_wr = max_wr;
        init.attr.max_sge = max_sge;
        // SAFETY: The PD is live, and the handler's context outlives the queue.
        let create = || unsafe {
            let (user, udata) = (ptr::null_mut(), ptr::null_mut());
            from_err_ptr(bindings::ib_create_srq_user(
                self.pds[0],
                &mut init,
                user,
                udata,
            ))
        };
        keep(&mut self.srqs, create).map(Srq)
    }

    /// Asks for an event when fewer than `limit` receives are left.
    pub fn arm_srq(&self, srq: Srq, limit: u32) -> Result {
        let mut attr: bindings::ib_srq_attr = pin_init::zeroed();
        attr.srq_limit = limit;
        let mask = bindings::ib_srq_attr_mask::IB_SRQ_LIMIT;
        // SAFETY: The SRQ is live.
        to_result(unsafe { bindings::ib_modify_srq(self.srqs[srq.0], &mut attr, mask) })
    }

    /// Creates a queue pair that signals only the sends that ask for it.
    pub fn create_qp(&mut self, plan: &QpPlan) -> Result<Qp> {
        self.check_port(plan.port.into())?;
        let mut init = bindings::ib_qp_init_attr {
            event_handler: Some(on_event),
            qp_context: self.context(),
            send_cq: self.cqs[plan.cq.0],
            recv_cq: self.cqs[plan.cq.0],
            srq: plan.srq.map_or(ptr::null_mut(), |srq| self.srqs[srq.0]),
            cap: plan.caps.to_raw(),
            sq_sig_type: bindings::ib_sig_type_IB_SIGNAL_REQ_WR,
            qp_type: plan.kind as u32,
            port_num: plan.port.into(),
            create_flags: plan.flags.to_raw(),
            ..pin_init::zeroed()
        };
        // SAFETY: The objects are live, and the handler's context outlives the queue pair.
        let create = || unsafe {
            let name = c"kunit".as_char_ptr();
            from_err_ptr(bindings::ib_create_qp_kernel(
                self.pds[usize::from(plan.foreign)],
                &mut init,
                name,
            ))
        };
        keep(&mut self.qps, create).map(Qp)
    }

    /// A queue pair's number on the wire.
    pub fn number(&self, qp: Qp) -> u32 {
        // SAFETY: The QP is live.
        unsafe { (*self.qps[qp.0]).qp_num }
    }

    /// A queue pair's state.
    pub fn state(&self, qp: Qp) -> Result<QpState> {
        QpState::from_raw(self.query(qp)?.qp_state).ok_or(EINVAL)
    }

    /// The sizes that a queue pair was given.
    pub fn caps(&self, qp: Qp) -> Result<QpCaps> {
        Ok(QpCaps::from_raw(&self.query(qp)?.cap))
    }

    fn query(&self, qp: Qp) -> Result<bindings::ib_qp_attr> {
        let (mut attr, mut init) = (
            pin_init::zeroed::<bindings::ib_qp_attr>(),
            pin_init::zeroed(),
        );
        // SAFETY: The QP is live.
        to_result(unsafe { bindings::ib_query_qp(self.qps[qp.0], &mut attr, 1, &mut init) })?;
        Ok(attr)
    }

    /// Changes a queue pair's state, and nothing else.
    pub fn set_state(&self, qp: Qp, state: QpState) -> Result {
        let attrs = QpAttrs {
            state,
            ..QpAttrs::default()
        };
        self.modify(qp, &attrs, 0)
    }

    /// Takes a queue pair one step on, to `state`, with those of `attrs` that the step needs.
    pub fn advance(&self, qp: Qp, state: QpState, attrs: &QpAttrs) -> Result {
        use bindings::*;

        // SAFETY: The QP is live.
        let kind = unsafe { (*self.qps[qp.0]).qp_type };
        let connected = kind == ib_qp_type_IB_QPT_RC;
        let mut placed = ib_qp_attr_mask_IB_QP_PKEY_INDEX;
        if connected || kind == ib_qp_type_IB_QPT_UD {
            placed |= ib_qp_attr_mask_IB_QP_PORT;
        }
        let mask = match (state, connected) {
            (QpState::Init, false) => placed | ib_qp_attr_mask_IB_QP_QKEY,
            (QpState::Init, true) => placed | ib_qp_attr_mask_IB_QP_ACCESS_FLAGS,
            (QpState::Rtr, true) => {
                ib_qp_attr_mask_IB_QP_AV
                    | ib_qp_attr_mask_IB_QP_PATH_MTU
                    | ib_qp_attr_mask_IB_QP_DEST_QPN
                    | ib_qp_attr_mask_IB_QP_RQ_PSN
                    | ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC
                    | ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER
            }
            (QpState::Rts, false) => ib_qp_attr_mask_IB_QP_SQ_PSN,
            (QpState::Rts, true) => {
                ib_qp_attr_mask_IB_QP_SQ_PSN
                    | ib_qp_attr_mask_IB_QP_TIMEOUT
                    | ib_qp_attr_mask_IB_QP_RETRY_CNT
                    | ib_qp_attr_mask_IB_QP_RNR_RETRY
                    | ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC
            }
            _ => 0,
        };
        self.modify(qp, &QpAttrs { state, ..*attrs }, mask)
    }

    /// The core indexes its tables by the port before the provider sees it.
    fn check_port(&self, port: u32) -> Result {
        // SAFETY: The device is live.
        if port > unsafe { (*self.device.raw).phys_port_cnt } {
            return Err(ERANGE);
        }
        Ok(())
    }

    fn modify(&self, qp: Qp, attrs: &QpAttrs, mask: u32) -> Result {
        self.check_port(attrs.port)?;
        let mask = (mask | bindings::ib_qp_attr_mask_IB_QP_STATE) as c_int;
        // SAFETY: The QP is live.
        to_result(unsafe { bindings::ib_modify_qp(self.qps[qp.0], &mut attrs.to_raw(), mask) })
    }

    /// Creates an address handle, in the first protection domain unless it is `foreign`.
    pub fn create_ah(&mut self, address: &Address, foreign: bool) -> Result<Ah> {
        let pd = self.pds[usize::from(foreign)];
        let create = || {
            // SAFETY: The PD is live.
            let ah = unsafe { bindings::rdma_create_ah(pd, &mut address.to_raw(), 0) };
            Ok((from_err_ptr(ah)?, true))
        };
        keep(&mut self.ahs, create).map(Ah)
    }

    /// Destroys an address handle, in any context. Sends may still name it.
    pub fn destroy_ah(&mut self, ah: Ah) {
        let (raw, live) = &mut self.ahs[ah.0];
        if core::mem::take(live) {
            // SAFETY: It was live. A `Provider` only ever compares its address.
            unsafe { bindings::rdma_destroy_ah_user(*raw, 0, ptr::null_mut()) };
        }
    }

    /// Attaches a queue pair to a group.
    pub fn attach(&mut self, qp: Qp, group: Gid, mlid: u16) -> Result {
        let mut gid = bindings::ib_gid { raw: group };
        let attach = || {
            // SAFETY: The QP is live.
            to_result(unsafe { bindings::ib_attach_mcast(self.qps[qp.0], &mut gid, mlid) })?;
            Ok((qp, gid, mlid))
        };
        keep(&mut self.attachments, attach).map(drop)
    }
}

impl<T: Provider> Drop for Consumer<T> {
    fn drop(&mut self) {
        let udata = ptr::null_mut();
        // SAFETY: Each object is live, and goes after all that use it. The buffer goes last.
        unsafe {
            bindings::ib_unregister_event_handler(self.upcalls.device_handler.get());
            for (qp, gid, mlid) in &mut self.attachments {
                bindings::ib_detach_mcast(self.qps[qp.0], gid, *mlid);
            }
            for &qp in &self.qps {
                // With a provider that refused to detach it, the QP could still write to the
                // buffer.
                assert!(bindings::ib_destroy_qp_user(qp, udata) == 0);
            }
            for index in 0..self.ahs.len() {
                self.destroy_ah(Ah(index));
            }
            for index in 0..self.mrs.len() {
                self.dereg_mr(Mr(index));
            }
            for &srq in &self.srqs {
                bindings::ib_destroy_srq_user(srq, udata);
            }
            for &cq in &self.cqs {
                bindings::ib_destroy_cq_user(cq, udata);
            }
            for &pd in &self.pds {
                bindings::ib_dealloc_pd_user(pd, udata);
            }
            if !self.buffer.is_null() {
                let buffer = self.buffer.cast();
                bindings::dma_free_attrs(self.dma_device(), BUFFER_LEN, buffer, self.dma, 0);
            }
        }
    }
}
