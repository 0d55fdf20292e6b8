// SPDX-License-Identifier: GPL-2.0

//! Completion queues (CQs).
//!
//! Each CQ serves one send queue or one receive queue and is as deep as that queue, so the CQ
//! cannot overrun even when every WR is flushed.

use crate::{abandon, bindings, notify::RevocableNotify, Pd, QpKey};
use core::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr,
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        Arc,
    },
};
use sync_ext::{InlineAtomic, Notify};

/// The completion vector and the event callback of a new CQ.
#[derive(Clone)]
pub struct CqConfig {
    /// The completion vector, modulo the number that the adapter has.
    pub vector: u32,
    /// Called for the first CQE after the CQ was armed, and when the CQ fails.
    pub notify: Arc<dyn Notify>,
}

/// The interrupt moderation of a CQ, as `rdma_set_cq_moderation()` takes it. The default is no
/// moderation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Moderation {
    /// The number of CQEs after which the adapter interrupts.
    pub count: u16,
    /// The longest that the adapter delays an interrupt, in microseconds.
    pub period_us: u16,
}

/// The status of a completed WR. Corresponds to `enum ib_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcStatus {
    /// The WR succeeded.
    Success,
    /// The WR was flushed, because its QP had already failed or been stopped.
    WrFlushErr,
    /// The peer did not answer.
    RetryExcErr,
    /// The peer had no receive buffer.
    RnrRetryExcErr,
    /// Any other error.
    OtherErr,
}

/// A CQE. Wraps a `struct ib_wc`, of which the provider initialises only some fields.
///
/// # Invariants
///
/// `ib_poll_cq()` returned the CQE.
#[repr(transparent)]
pub(crate) struct Wc(MaybeUninit<bindings::ib_wc>);

/// The fields of a successful receive CQE.
pub(crate) struct RecvWc {
    pub(crate) len: u32,
    pub(crate) has_grh: bool,
    pub(crate) has_good_checksums: bool,
    pub(crate) src_qp: u32,
    pub(crate) slid: u32,
}

impl Wc {
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        // SAFETY: Every completion has this field.
        unsafe { (*self.0.as_ptr()).__bindgen_anon_1.wr_id }
    }

    #[inline]
    pub(crate) fn qp(&self) -> QpKey {
        // SAFETY: Every completion has this field. The QP may be gone, and is not touched.
        QpKey::new(unsafe { (*self.0.as_ptr()).qp })
    }

    #[inline]
    pub(crate) fn status(&self) -> WcStatus {
        // SAFETY: Every completion has this field.
        match unsafe { (*self.0.as_ptr()).status } {
            bindings::ib_wc_status_IB_WC_SUCCESS => WcStatus::Success,
            failure => Self::failure(failure),
        }
    }

    #[cold]
    fn failure(status: bindings::ib_wc_status) -> WcStatus {
        match status {
            bindings::ib_wc_status_IB_WC_WR_FLUSH_ERR => WcStatus::WrFlushErr,
            bindings::ib_wc_status_IB_WC_RETRY_EXC_ERR => WcStatus::RetryExcErr,
            bindings::ib_wc_status_IB_WC_RNR_RETRY_EXC_ERR => WcStatus::RnrRetryExcErr,
            _ => WcStatus::OtherErr,
        }
    }

    /// Decodes the CQE of an `IB_WC_RECV`, or returns the error status. `is_ud` says whether the QP
    /// is a UD QP.
    #[inline(always)]
    pub(crate) fn recv(&self, is_ud: bool) -> Result<RecvWc, WcStatus> {
        let raw = self.0.as_ptr();
        // SAFETY: A successful completion has an opcode, a receive has a length and flags, and one
        // on UD has a source.
        unsafe {
            if (*raw).status != bindings::ib_wc_status_IB_WC_SUCCESS {
                return Err(Self::failure((*raw).status));
            }
            if (*raw).opcode != bindings::ib_wc_opcode_IB_WC_RECV {
                return Err(WcStatus::OtherErr);
            }
            let flags = if is_ud { (*raw).wc_flags as u32 } else { 0 };
            Ok(RecvWc {
                len: (*raw).byte_len,
                has_grh: flags & bindings::ib_wc_flags_IB_WC_GRH != 0,
                has_good_checksums: flags & bindings::ib_wc_flags_IB_WC_IP_CSUM_OK != 0,
                src_qp: if is_ud { (*raw).src_qp } else { 0 },
                slid: if is_ud { (*raw).slid } else { 0 },
            })
        }
    }
}

/// The state that a [`Cq`] owns and shares with its completion and event handlers. The flags are
/// atomic because the handlers may run in a hard interrupt.
struct Context {
    armed: InlineAtomic<bool>,
    failed: InlineAtomic<bool>,
    notify: RevocableNotify,
}

/// A CQ. Wraps and owns a `struct ib_cq`, which the provider locks. Each QP that uses the CQ holds
/// a reference to it.
///
/// # Invariants
///
/// `raw` is a live queue whose context is `context`.
pub(crate) struct Cq {
    raw: *mut bindings::ib_cq,
    context: ManuallyDrop<KBox<Context>>,
    /// The completion handler that replaces ours if the CQ cannot be destroyed.
    inert_handler: bindings::ib_comp_handler,
    pd: Arc<Pd>,
}

// SAFETY: The verbs may be called from any thread.
unsafe impl Send for Cq {}
// SAFETY: The verbs are reentrant, and the context is `Sync`.
unsafe impl Sync for Cq {}

impl Cq {
    pub(crate) fn new(pd: &Arc<Pd>, depth: u32, config: CqConfig) -> Result<Arc<Self>> {
        let device = pd.device();
        let inert_handler = abandon::inert_comp_handler(device)?;
        let context = Context {
            armed: InlineAtomic::new(false),
            failed: InlineAtomic::new(false),
            notify: RevocableNotify::new(config.notify)?,
        };
        let context = KBox::new(context, GFP_KERNEL)?;
        let attributes = bindings::ib_cq_init_attr {
            cqe: depth.max(1),
            comp_vector: config.vector % device.limits().num_comp_vectors.max(1),
            flags: 0,
        };
        // SAFETY: The device is usable and has the vector. The context outlives the queue.
        let raw = from_err_ptr(unsafe {
            bindings::__ib_create_cq(
                device.as_raw(),
                Some(Self::on_completion),
                Some(Self::on_error),
                ptr::from_ref(&*context).cast_mut().cast(),
                &attributes,
                device.owner.as_char_ptr(),
            )
        })?;
        let cq = Self {
            raw,
            context: ManuallyDrop::new(context),
            inert_handler,
            pd: pd.clone(),
        };
        Ok(Arc::new(cq, GFP_KERNEL)?)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_cq {
        self.raw
    }

    pub(crate) fn moderate(&self, moderation: Moderation) -> Result {
        // SAFETY: The queue is live, and the provider checks the values.
        to_result(unsafe {
            bindings::rdma_set_cq_moderation(self.raw, moderation.count, moderation.period_us)
        })
    }

    /// Whether the adapter has reported an error on the CQ. A failed CQ is no longer polled.
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.context.failed.load(Relaxed)
    }

    /// Whether the CQ is armed, so that the next CQE raises a completion event.
    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.context.armed.load(Relaxed)
    }

    /// Marks the CQ as not armed. The adapter may still raise one completion event.
    pub(crate) fn disarm(&self) {
        self.context.armed.xchg(false, Full);
    }

    /// Arms the CQ with `ib_req_notify_cq()`. Returns false if a CQE may have arrived too early to
    /// raise an event.
    #[inline]
    pub(crate) fn arm(&self) -> bool {
        if self.is_armed() || self.has_failed() {
            return true;
        }
        self.context.armed.xchg(true, Full);
        // SAFETY: The queue is live.
        let missed = unsafe { bindings::ib_req_notify_next(self.raw) };
        if missed < 0 {
            self.context.failed.store(true, Relaxed);
        }
        if missed != 0 {
            self.disarm();
        }
        missed == 0
    }

    /// Polls one batch of at most `limit`, and at most `N`, CQEs with `ib_poll_cq()`. Passes each
    /// CQE to `visit` along with the size of the batch, and returns that size.
    #[inline(always)]
    pub(crate) fn poll<const N: usize>(
        &self,
        limit: usize,
        mut visit: impl FnMut(&Wc, usize),
    ) -> usize {
        if self.has_failed() {
            return 0;
        }
        let mut entries = [const { Wc(MaybeUninit::uninit()) }; N];
        let limit = limit.min(N);
        // SAFETY: The queue is live, and there is room for `limit` entries.
        let count =
            unsafe { bindings::ib_poll_cq(self.raw, limit as c_int, entries.as_mut_ptr().cast()) };
        let count = usize::try_from(count).unwrap_or(0).min(limit);
        for entry in &entries[..count] {
            visit(entry, count);
        }
        count
    }

    /// Drains the CQ, discarding the CQEs of WRs that no longer exist.
    pub(crate) fn discard(&self) {
        while self.poll::<8>(usize::MAX, |_, _| {}) > 0 {}
    }

    /// # Safety
    ///
    /// Only the provider calls this.
    unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, context: *mut c_void) {
        // SAFETY: Destroying the queue waits for this call.
        let context = unsafe { &*context.cast::<Context>() };
        context.armed.store(false, Relaxed);
        context.notify.notify();
    }

    /// # Safety
    ///
    /// Only the provider calls this.
    unsafe extern "C" fn on_error(_event: *mut bindings::ib_event, context: *mut c_void) {
        // SAFETY: Destroying the queue waits for this call.
        let context = unsafe { &*context.cast::<Context>() };
        context.failed.store(true, Relaxed);
        context.armed.store(false, Relaxed);
        context.notify.notify();
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: The queue is live, and each QP on it held a reference to `self`. The context is
        // freed only if no handler can run again.
        unsafe {
            if bindings::ib_destroy_cq_user(self.raw, ptr::null_mut()) == 0 {
                ManuallyDrop::drop(&mut self.context);
            } else {
                (&raw mut (*self.raw).event_handler).write_volatile(None);
                (&raw mut (*self.raw).comp_handler).write_volatile(self.inert_handler);
                self.context.notify.revoke();
                abandon::disown(self.pd.device(), &raw mut (*self.raw).res);
            }
        }
    }
}
