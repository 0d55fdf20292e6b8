// SPDX-License-Identifier: GPL-2.0

//! Receive queues: an SRQ, or a QP's own receive queue.

use super::{BufferConfig, Buffers};
use crate::{abandon, bindings, notify::RevocableNotify, KeepAlive, Pd, PostedMemory, Qp};
use core::{mem::ManuallyDrop, ptr};
use dma_ext::PageSource;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Full, Relaxed},
        Arc,
    },
};
use sync_ext::Notify;

/// The state that an [`Srq`] owns and shares with its event handler. The flags are atomic.
struct SrqContext {
    failed: AtomicFlag,
    limit_reached: AtomicFlag,
    notify: RevocableNotify,
}

/// An SRQ. Wraps and owns a `struct ib_srq`, which the provider locks. Each QP that uses the SRQ
/// holds a reference to it.
///
/// # Invariants
///
/// `raw` is a live SRQ whose context is `context`.
pub(super) struct Srq {
    pub(super) raw: *mut bindings::ib_srq,
    context: ManuallyDrop<KBox<SrqContext>>,
    buffers: KeepAlive,
    pd: Arc<Pd>,
}

// SAFETY: The verbs may be called from any thread.
unsafe impl Send for Srq {}
// SAFETY: The verbs are reentrant, and the context is `Sync`.
unsafe impl Sync for Srq {}

impl Srq {
    /// # Safety
    ///
    /// Only the provider calls this.
    unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
        // SAFETY: Destroying the queue waits for this call, and the event is valid during it.
        let (event, context) = unsafe { ((*event).event, &*context.cast::<SrqContext>()) };
        match event {
            bindings::ib_event_type_IB_EVENT_SRQ_ERR => context.failed.store(true, Relaxed),
            bindings::ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED => {
                context.limit_reached.store(true, Relaxed)
            }
            _ => return,
        }
        context.notify.notify();
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: The queue is live, and each QP on it held a reference to `self`. The context is
        // freed only if the queue is gone.
        unsafe {
            if bindings::ib_destroy_srq_user(self.raw, ptr::null_mut()) == 0 {
                return ManuallyDrop::drop(&mut self.context);
            }
            (&raw mut (*self.raw).event_handler).write_volatile(None);
            abandon::disown(self.pd.device(), &raw mut (*self.raw).res);
        }
        self.context.notify.revoke();
        pr_err!("cannot destroy an SRQ\n");
        self.pd.abandon();
        self.abandon();
    }
}

impl PostedMemory for Srq {
    fn abandon(&self) {
        self.buffers.abandon();
    }
}

/// The verbs object that a [`RecvQueue`] posts its WRs to.
#[derive(Clone)]
pub(super) enum Owner {
    Shared(Arc<Srq>),
    Qp(Arc<Qp>),
}

/// An SRQ (`struct ib_srq`) or a QP's own receive queue, with buffers made of whole pages from a
/// `P`.
///
/// Clones refer to the same queue. The queue does its own locking.
///
/// # Invariants
///
/// `owner` keeps `buffers` alive, and nothing else is posted to it.
pub struct RecvQueue<P: PageSource> {
    pub(super) owner: Owner,
    pub(super) buffers: Arc<Buffers<P>>,
}

impl<P: PageSource> Clone for RecvQueue<P> {
    fn clone(&self) -> Self {
        Self {
            owner: self.owner.clone(),
            buffers: self.buffers.clone(),
        }
    }
}

impl<P: PageSource> RecvQueue<P> {
    /// Creates an empty SRQ with `ib_create_srq_user()`. `notify` is called for the SRQ's
    /// asynchronous events.
    ///
    /// Fails with `EOPNOTSUPP` if the adapter does not support SRQs.
    pub fn shared(pd: &Arc<Pd>, config: BufferConfig, notify: Arc<dyn Notify>) -> Result<Self> {
        let limits = pd.device().limits();
        let buffers = Buffers::new(pd, config, false, limits.max_srq_wr, limits.max_srq_sge)?;
        let context = SrqContext {
            failed: AtomicFlag::new(false),
            limit_reached: AtomicFlag::new(false),
            notify: RevocableNotify::new(notify)?,
        };
        let context = KBox::new(context, GFP_KERNEL)?;
        let mut attributes: bindings::ib_srq_init_attr = pin_init::zeroed();
        attributes.event_handler = Some(Srq::on_event);
        attributes.srq_context = ptr::from_ref(&*context).cast_mut().cast();
        attributes.srq_type = bindings::ib_srq_type_IB_SRQT_BASIC;
        attributes.attr.max_wr = buffers.count();
        attributes.attr.max_sge = buffers.max_sge();
        // SAFETY: The domain is live. It and the context outlive the queue.
        let raw = from_err_ptr(unsafe {
            bindings::ib_create_srq_user(
                pd.as_raw(),
                &mut attributes,
                ptr::null_mut(),
                ptr::null_mut(),
            )
        })?;
        let context = ManuallyDrop::new(context);
        let owner = Owner::Shared(Arc::new(
            Srq {
                raw,
                context,
                buffers: buffers.clone(),
                pd: pd.clone(),
            },
            GFP_KERNEL,
        )?);
        Ok(Self { owner, buffers })
    }

    /// The number of buffers that the queue has room for.
    pub fn count(&self) -> u32 {
        self.buffers.count()
    }

    /// The number of buffers that are kept posted, which is [`RecvQueue::count`] at first.
    pub fn level(&self) -> u32 {
        self.buffers.level()
    }

    /// Changes the level. [`RecvQueue::fill`] posts the buffers that a higher level needs. With a
    /// lower one, buffers are not posted again after use, and [`RecvQueue::trim`] frees them.
    /// Sleeps.
    pub fn set_level(&self, level: u32) {
        self.buffers.set_level(level);
    }

    /// Frees the pages of the buffers that have come back and are beyond the level. Sleeps.
    pub fn trim(&self) {
        self.buffers.trim();
    }

    /// The size of each buffer, in bytes.
    pub fn size(&self) -> u32 {
        self.buffers.size()
    }

    /// The number of buffers that are posted, or whose CQE has not been handled yet.
    pub fn in_use(&self) -> u32 {
        self.count() - self.buffers.idle()
    }

    /// Whether the adapter has reported an error on the SRQ or the QP.
    pub fn has_failed(&self) -> bool {
        match &self.owner {
            Owner::Shared(srq) => srq.context.failed.load(Relaxed),
            Owner::Qp(qp) => qp.has_failed(),
        }
    }

    /// Posts the buffers that have been used, and at most `limit` new ones. From then on polling
    /// posts used buffers again, in batches. Sleeps.
    ///
    /// Returns true once the queue is at its level. After an error, some buffers may have been
    /// posted. Posting fails on a QP that is in RESET.
    pub fn fill(&self, limit: u32) -> Result<bool> {
        self.buffers
            .fill(limit as usize, &|chain, refused| self.post(chain, refused))
    }

    /// Arms the SRQ limit with `ib_modify_srq()`, for one event when fewer than `limit` WRs remain
    /// posted. Sleeps.
    ///
    /// Not every adapter can do this.
    pub fn arm_limit(&self, limit: u32) -> Result {
        let Owner::Shared(srq) = &self.owner else {
            return Err(EOPNOTSUPP);
        };
        let mut attributes = bindings::ib_srq_attr {
            srq_limit: limit,
            ..pin_init::zeroed()
        };
        let mask = bindings::ib_srq_attr_mask::IB_SRQ_LIMIT;
        // SAFETY: The queue is live, and the provider checks the limit.
        to_result(unsafe { bindings::ib_modify_srq(srq.raw, &mut attributes, mask) })
    }

    /// Whether `IB_EVENT_SRQ_LIMIT_REACHED` has been reported since the last call.
    pub fn take_limit_reached(&self) -> bool {
        matches!(&self.owner, Owner::Shared(srq) if srq.context.limit_reached.xchg(false, Full))
    }

    /// Posts nothing more until the next [`RecvQueue::fill`]. Sleeps.
    pub fn pause(&self) {
        self.buffers.pause();
    }

    /// Posts `chain`, which must come from `self.buffers`, with `ib_post_srq_recv()` or
    /// `ib_post_recv()`.
    pub(super) fn post(
        &self,
        chain: *const bindings::ib_recv_wr,
        refused: &mut *const bindings::ib_recv_wr,
    ) -> c_int {
        // SAFETY: The queue is live, and keeps the chain's buffers until it is destroyed.
        unsafe {
            match &self.owner {
                Owner::Shared(srq) => bindings::ib_post_srq_recv(srq.raw, chain, refused),
                Owner::Qp(qp) if !qp.has_started() => {
                    *refused = chain;
                    EINVAL.to_errno()
                }
                Owner::Qp(qp) => bindings::ib_post_recv(qp.as_raw(), chain, refused),
            }
        }
    }
}
