// SPDX-License-Identifier: GPL-2.0

//! Completion queues. Each serves one send queue or one receive queue, and is as deep as that, so
//! it cannot overrun even when every request is flushed.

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

/// How a queue reports its completions.
#[derive(Clone)]
pub struct CqConfig {
    /// The completion vector, modulo the number that the adapter has.
    pub vector: u32,
    /// Told of the first completion after the queue was armed, and of its failure.
    pub notify: Arc<dyn Notify>,
}

/// How long an interrupt may be put off. The default is not at all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Moderation {
    /// Until this many completions have come...
    pub count: u16,
    /// ...or this many microseconds have passed.
    pub period_us: u16,
}

/// How a work request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcStatus {
    /// It was carried out.
    Success,
    /// Its queue had already failed or been stopped.
    WrFlushErr,
    /// The peer did not answer.
    RetryExcErr,
    /// The peer had no receive buffer.
    RnrRetryExcErr,
    /// Anything else.
    OtherErr,
}

/// A `struct ib_wc` as a provider leaves it: only some of its fields are written.
///
/// # Invariants
///
/// `ib_poll_cq` returned it.
#[repr(transparent)]
pub(crate) struct Wc(MaybeUninit<bindings::ib_wc>);

/// What a successful receive tells.
pub(crate) struct RecvWc {
    pub(crate) len: u32,
    pub(crate) has_grh: bool,
    pub(crate) has_good_checksums: bool,
    pub(crate) source_qpn: u32,
}

impl Wc {
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        // SAFETY: Every completion has this field.
        unsafe { (*self.0.as_ptr()).__bindgen_anon_1.wr_id }
    }

    #[inline]
    pub(crate) fn qp(&self) -> QpKey {
        // SAFETY: Every completion has this field. The queue pair may be gone, and is not touched.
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

    /// The details of a plain receive, on a UD queue pair if `is_ud`.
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
                source_qpn: if is_ud { (*raw).src_qp } else { 0 },
            })
        }
    }
}

struct Context {
    armed: InlineAtomic<bool>,
    failed: InlineAtomic<bool>,
    notify: RevocableNotify,
}

/// # Invariants
///
/// `raw` is a live queue whose context is `context`.
pub(crate) struct Cq {
    raw: *mut bindings::ib_cq,
    context: ManuallyDrop<KBox<Context>>,
    /// What replaces our handler if the queue cannot be destroyed.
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

    /// Whether the adapter has given the queue up. Its entries are then no longer read.
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.context.failed.load(Relaxed)
    }

    /// Whether the next completion will be notified.
    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.context.armed.load(Relaxed)
    }

    /// Forgets that the queue is armed. One notification may still come.
    pub(crate) fn disarm(&self) {
        self.context.armed.xchg(false, Full);
    }

    /// Asks for a notification. Returns false if a completion may have come too early to give one.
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

    /// Passes at most `limit`, and at most `N`, completions to `visit`, each with the size of the
    /// batch. Returns that size.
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

    /// Throws away the completions that are left of requests which no longer exist.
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
        // SAFETY: The queue is live, and each queue pair on it held a reference to `self`. The
        // context is freed only if no handler can run again.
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
