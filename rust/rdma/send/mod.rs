// SPDX-License-Identifier: GPL-2.0

//! Send queues, with chained posts and selective signalling.

mod flags;
mod ring;

pub use flags::{SendFlag, SendFlags};

use crate::{
    bindings,
    cq::Cq,
    qp::{least_attributes, Parts, ReceiveSide},
    receive::OwnQueue,
    BufferConfig, CqConfig, Pd, PostedMemory, Qp, RecvCq, UdDest, WcStatus,
};
use core::{cell::UnsafeCell, ptr};
use dma_ext::{Gather, Offload, PageSource};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc,
    },
};
use ring::{refuse, Ring};
use sync_ext::Notify;

/// In a chain of WRs, at least one in this many is signalled.
const SIGNAL_INTERVAL: u32 = 16;

/// If creating a QP fails at this depth or less, the depth is not the cause, so a smaller one is
/// not tried.
const MODEST_DEPTH: u32 = 128;

/// Extra SGEs to request for an LSO QP. mlx5 copies the LSO header into the WQE, but does not count
/// the header when it sizes the send queue. These unused SGEs make room for it.
const LSO_HEADER_SGES: u32 = 8;

/// The maximum size of an inline send. Up to this size, a copy costs less than a DMA mapping and
/// the adapter's read across the bus.
pub(crate) const INLINE_LIMIT: u32 = 256;

/// Creates a QP with room for inline data, if the adapter supports that. No device attribute gives
/// the limit, so the first QP in a PD finds it by trying smaller sizes.
///
/// # Safety
///
/// As for [`Qp::new`].
unsafe fn create_with_inline(
    parts: Parts,
    mut attributes: bindings::ib_qp_init_attr,
    events: &Arc<dyn Notify>,
) -> Result<Arc<Qp>> {
    const LEAST: u32 = 64;
    let mut requested = parts.pd.max_inline_data.load(Relaxed);
    loop {
        attributes.cap.max_inline_data = requested;
        // SAFETY: By the function's contract.
        match unsafe { Qp::new(parts.clone(), attributes, events.clone()) } {
            Err(EINVAL) if requested != 0 => {
                requested = if requested > LEAST { requested / 2 } else { 0 }
            }
            result => {
                return result.inspect(|_| parts.pd.max_inline_data.store(requested, Relaxed))
            }
        }
    }
}

mod private {
    /// Keeps other crates from implementing [`Addressing`](super::Addressing).
    pub trait Sealed {}
}

/// The destination that each send must supply: `()` on RC, and an [`Arc<UdDest>`] on UD.
pub trait Addressing: private::Sealed + Send + 'static {
    #[doc(hidden)]
    fn target(&self) -> Option<&UdDest>;
}

impl private::Sealed for () {}
impl Addressing for () {
    #[inline]
    fn target(&self) -> Option<&UdDest> {
        None
    }
}

impl private::Sealed for Arc<UdDest> {}
impl Addressing for Arc<UdDest> {
    #[inline]
    fn target(&self) -> Option<&UdDest> {
        Some(self)
    }
}

/// The requested parameters of a QP that sends. The adapter's limits may lower the numbers.
pub struct SendConfig {
    /// How many messages may be outstanding.
    pub depth: u32,
    /// The maximum number of SGEs in a message.
    pub max_sge: u32,
    /// The configuration of the send CQ.
    pub completions: CqConfig,
    /// Notified of the QP's asynchronous events.
    pub events: Arc<dyn Notify>,
}

/// A [`Ring`] that the QP keeps alive, but that only the QP's [`SendQueue`] accesses.
struct SharedRing<B: Gather, A> {
    ring: UnsafeCell<Ring<B, A>>,
    is_abandoned: AtomicFlag,
}

impl<B: Gather, A: Send> PostedMemory for SharedRing<B, A> {
    fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

impl<B: Gather, A> Drop for SharedRing<B, A> {
    fn drop(&mut self) {
        if self.is_abandoned.load(Relaxed) {
            self.ring.get_mut().abandon();
        }
    }
}

// SAFETY: The ring's pointers lead into itself or to what it holds, and the messages are `Send`.
unsafe impl<B: Gather, A: Send> Send for SharedRing<B, A> {}
// SAFETY: Only the one `SendQueue` reaches inside, and it changes the ring only through `&mut`.
unsafe impl<B: Gather, A: Send> Sync for SharedRing<B, A> {}

/// The send queue of a QP, for messages of type `B`. No method sleeps unless its documentation says
/// so.
///
/// The queue owns each message from the push until the message is reaped. It has no lock: its owner
/// serialises access through `&mut self`. Each send queue has its own CQ, so a failure of one peer
/// does not affect the sends to another.
///
/// # Invariants
///
/// Only this value accesses `ring`, posts sends on `qp` and polls `cq`, the QP's send CQ. `qp`
/// keeps `ring` alive, and is UD if and only if `A` has a target.
pub struct SendQueue<B: Gather, A: Addressing> {
    qp: Arc<Qp>,
    cq: Arc<Cq>,
    ring: Arc<SharedRing<B, A>>,
    max_sge: u32,
    /// The maximum size of a message that is sent inline.
    inline_limit: usize,
    qkey: u32,
}

impl<B: Gather> SendQueue<B, ()> {
    /// Creates an RC QP that receives through `recv_cq`'s SRQ. Sleeps.
    pub fn connected<P: PageSource>(recv_cq: &RecvCq<P>, config: SendConfig) -> Result<Self> {
        let (receives, attributes) = recv_cq.shared_side()?;
        // SAFETY: `receives` keeps the SRQ alive.
        unsafe { Self::new(recv_cq.pd(), Some(receives), attributes, config) }
    }

    /// Creates an RC QP that never has a receive buffer. Sleeps.
    pub fn send_only(pd: &Arc<Pd>, config: SendConfig) -> Result<Self> {
        let attributes = least_attributes(bindings::ib_qp_type_IB_QPT_RC);
        // SAFETY: There is no SRQ.
        unsafe { Self::new(pd, None, attributes, config) }
    }
}

impl<B: Gather> SendQueue<B, Arc<UdDest>> {
    /// Creates a UD QP with a receive queue of its own, which is empty. Sleeps.
    pub fn datagram<P: PageSource>(
        pd: &Arc<Pd>,
        config: SendConfig,
        buffers: BufferConfig,
        receive_completions: CqConfig,
    ) -> Result<(Self, RecvCq<P>)> {
        let own = OwnQueue::new(pd, buffers, true, receive_completions)?;
        let (receives, mut attributes) = own.side(bindings::ib_qp_type_IB_QPT_UD);
        let device = pd.device();
        if device.has_kernel_capability(bindings::ib_kernel_cap_flags_IBK_BLOCK_MULTICAST_LOOPBACK)
        {
            attributes.create_flags |=
                bindings::ib_qp_create_flags_IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK as u32;
        }
        if device.offloads_sends() {
            attributes.create_flags |=
                bindings::ib_qp_create_flags_IB_QP_CREATE_IPOIB_UD_LSO as u32;
        }
        // SAFETY: There is no SRQ.
        let this = unsafe { Self::new(pd, Some(receives), attributes, config) }?;
        let recv_cq = own.into_recv_cq(&this.qp, true);
        Ok((this, recv_cq))
    }

    /// Sets the Q_Key of the messages that are pushed from now on.
    pub fn set_qkey(&mut self, qkey: u32) {
        self.qkey = qkey;
    }

    /// Moves the QP to RESET, and reclaims all posted sends and receives. The sends are passed to
    /// `done`. Sleeps.
    ///
    /// `recv_cq` must be the one that was made with this queue. Its buffers are freed.
    pub fn reset<P: PageSource>(
        &mut self,
        recv_cq: &RecvCq<P>,
        done: impl FnMut(B, Arc<UdDest>, WcStatus),
    ) -> Result {
        recv_cq.reset_with(&self.qp)?;
        self.cq.discard();
        // SAFETY: The QP was just reset, and `&mut self` has kept posts out.
        unsafe { self.ring().clear(done) };
        Ok(())
    }
}

impl<B: Gather, A: Addressing> SendQueue<B, A> {
    /// # Safety
    ///
    /// `attributes.srq` is null or is kept alive by `receives`, and the type suits `A`.
    unsafe fn new(
        pd: &Arc<Pd>,
        receives: Option<ReceiveSide>,
        mut attributes: bindings::ib_qp_init_attr,
        config: SendConfig,
    ) -> Result<Self> {
        let limits = pd.device().limits();
        let lso = bindings::ib_qp_create_flags_IB_QP_CREATE_IPOIB_UD_LSO as u32;
        let spare = match attributes.create_flags & lso {
            0 => 0,
            _ => LSO_HEADER_SGES.min(limits.max_send_sge.saturating_sub(1)),
        };
        let max_sge = config.max_sge.min(limits.max_send_sge - spare).max(1);
        let depth = config.depth.min(limits.max_qp_wr).min(limits.max_cqe);
        let mut depth = 1 << depth.checked_ilog2().ok_or(EINVAL)?;
        let cq = Cq::new(pd, depth, config.completions)?;
        let receives = receives.unwrap_or_else(|| ReceiveSide {
            cq: cq.clone(),
            memory: None,
        });
        attributes.cap.max_send_sge = max_sge + spare;
        loop {
            let ring = UnsafeCell::new(Ring::new(pd, depth, max_sge)?);
            let ring = Arc::new(
                SharedRing {
                    ring,
                    is_abandoned: AtomicFlag::new(false),
                },
                GFP_KERNEL,
            )?;
            let parts = Parts {
                pd: pd.clone(),
                send_cq: cq.clone(),
                sends: Some(ring.clone()),
                receives: receives.clone(),
            };
            attributes.cap.max_send_wr = depth;
            // SAFETY: By the function's contract.
            match unsafe { create_with_inline(parts, attributes, &config.events) } {
                Ok(qp) => {
                    return Ok(Self {
                        inline_limit: qp.max_inline.min(INLINE_LIMIT) as usize,
                        qp,
                        cq,
                        ring,
                        max_sge,
                        qkey: 0,
                    });
                }
                // Retry with half the depth. mlx5 counts its limit in WQE basic blocks, and a WR
                // with many SGEs takes several blocks.
                Err(_) if depth > MODEST_DEPTH => depth /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    #[inline]
    fn ring(&mut self) -> &mut Ring<B, A> {
        // SAFETY: By the type invariants.
        unsafe { &mut *self.ring.ring.get() }
    }

    #[inline]
    fn counts(&self) -> &Ring<B, A> {
        // SAFETY: By the type invariants, and changes need `&mut self`.
        unsafe { &*self.ring.ring.get() }
    }

    /// The QP.
    #[inline]
    pub fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    /// How many messages may be outstanding.
    pub fn depth(&self) -> u32 {
        self.counts().depth()
    }

    /// The maximum number of SGEs in a message.
    #[inline]
    pub fn max_sge(&self) -> u32 {
        self.max_sge
    }

    /// The number of messages that were pushed and have not been returned yet.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.counts().outstanding()
    }

    /// Whether a signalled WR is outstanding, so that a CQE will arrive.
    ///
    /// After a failed post, only unsignalled WRs may be outstanding. Their messages are returned
    /// when the next posted WR completes.
    #[inline]
    pub fn expects_completion(&self) -> bool {
        self.counts().finished < self.counts().signalled
    }

    /// The number of outstanding messages that wait for [`SendQueue::post`].
    #[inline]
    pub fn unposted(&self) -> u32 {
        self.counts().staged.wrapping_sub(self.counts().posted) as u32
    }

    /// Whether [`SendQueue::push`] would fail for lack of room.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.counts().is_full()
    }

    /// Maps `message` for DMA and adds its WR to the chain for the next [`SendQueue::post`]. On
    /// failure, calls [`Gather::refuse`] on the message.
    ///
    /// On UD, the adapter performs the message's [`Gather::offload`], and the push fails if the
    /// adapter cannot. On RC, the message is sent unchanged.
    #[inline(always)]
    pub fn push(&mut self, message: B, destination: A) -> Result {
        self.push_with(message, destination, SendFlags::empty())
    }

    /// As [`SendQueue::push`], with flags for this WR alone.
    #[inline(always)]
    pub fn push_with(&mut self, message: B, destination: A, mut flags: SendFlags) -> Result {
        let pd = &self.qp.parts.pd;
        let (target, offload) = match destination.target() {
            Some(target) if !Arc::ptr_eq(&target.pd, pd) => return Err(refuse(message, EINVAL)),
            Some(target) => (Some((target.ah, target.qpn, self.qkey)), message.offload()),
            None => (None, Offload::None),
        };
        if offload != Offload::None {
            flags |= SendFlag::IpChecksum;
        }
        if flags.contains(SendFlag::IpChecksum)
            && !(target.is_some() && pd.device().offloads_sends())
        {
            return Err(refuse(message, EOPNOTSUPP));
        }
        if self.unposted() % SIGNAL_INTERVAL == SIGNAL_INTERVAL - 1 {
            flags |= SendFlag::Signalled;
        }
        let limit = self.inline_limit;
        let request = self
            .ring()
            .stage(message, destination, flags, offload, limit)?;
        if let Some(target) = target {
            (request.ah, request.remote_qpn, request.remote_qkey) = target;
        }
        Ok(())
    }

    /// Posts the pushed messages with one `ib_post_send()`, and so with one doorbell. Messages that
    /// the provider rejects are passed to `refused`, as all are while the QP is in RESET.
    ///
    /// The last WR is signalled, so that every message can be reaped without a further send.
    #[inline(always)]
    pub fn post(&mut self, refused: impl FnMut(B, A, WcStatus)) -> Result {
        let (qp, has_started) = (self.qp.as_raw(), self.qp.has_started());
        let ring = self.ring();
        if ring.staged == ring.posted {
            return Ok(());
        }
        if !has_started {
            ring.unstage(refused);
            return Err(EINVAL);
        }
        ring.add_flag(ring.staged.wrapping_sub(1), SendFlag::Signalled);
        let first = ptr::from_mut(ring.request(ring.posted)).cast::<bindings::ib_send_wr>();
        let mut bad: *const bindings::ib_send_wr = ptr::null();
        // SAFETY: The WRs suit the QP's type, and their slots hold the memory and AHs that they
        // refer to until the WRs complete or the QP is reset or destroyed.
        match unsafe { bindings::ib_post_send(qp, first, &mut bad) } {
            0 => {
                (ring.posted, ring.signalled) = (ring.staged, ring.staged);
                Ok(())
            }
            status => {
                ring.take_refusal(bad, refused);
                to_result(status)
            }
        }
    }

    /// Polls the send CQ with `ib_poll_cq()`, and passes the completed messages to `done`, oldest
    /// first.
    #[inline]
    pub fn reap(&mut self, mut done: impl FnMut(B, A, WcStatus)) {
        const BATCH: usize = 8;
        // SAFETY: By the type invariants.
        let ring = unsafe { &mut *self.ring.ring.get() };
        while ring.finished != ring.posted {
            let count = self.cq.poll::<BATCH>(BATCH, |completion, _| {
                // SAFETY: The CQ serves this ring alone.
                unsafe { ring.finish(completion.id(), completion.status(), &mut done) }
            });
            if count < BATCH {
                break;
            }
        }
    }

    /// Calls [`Gather::orphan`] on each outstanding message.
    pub fn orphan_all(&mut self) {
        self.ring().orphan_all();
    }

    /// Arms the send CQ with `ib_req_notify_cq()`. Returns false if a CQE may have arrived already.
    #[inline]
    pub fn arm(&self) -> bool {
        self.cq.arm()
    }
}
