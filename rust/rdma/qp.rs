// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: creation, state transitions and asynchronous events.

use crate::{abandon, bindings, cq::Cq, notify::RevocableNotify, sa::Group, KeepAlive, Pd};
use core::{mem::ManuallyDrop, ptr};
use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use sync_ext::{Bits, Notify};

/// An identifier that is unique among the QPs that exist at one time: the address of the
/// `struct ib_qp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpKey(usize);

impl QpKey {
    #[inline]
    pub(crate) fn new(raw: *const bindings::ib_qp) -> Self {
        Self(raw.addr())
    }

    /// The key as a number, which is not 0.
    #[inline]
    pub fn get(self) -> u64 {
        self.0 as u64
    }
}

const COMM_EST: u64 = 1 << 0;
const LAST_WQE_REACHED: u64 = 1 << 1;
const FAILED: u64 = 1 << 2;
/// A state flag, not an event: the QP has been moved out of RESET.
const STARTED: u64 = 1 << 3;
/// A state flag, not an event: the QP has been moved to RTR, after which the adapter may access the
/// posted memory.
const MAY_DMA: u64 = 1 << 4;

/// The state that a [`Qp`] owns and shares with its event handler. The event bits are atomic.
struct Context {
    events: Bits,
    notify: RevocableNotify,
}

/// The receive CQ and the receive memory of a QP.
#[derive(Clone)]
pub(crate) struct ReceiveSide {
    pub(crate) cq: Arc<Cq>,
    /// Owns the memory of the receives, and the SRQ if there is one.
    pub(crate) memory: Option<KeepAlive>,
}

/// The PD, the CQs and the posted memory that a QP keeps alive.
#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) pd: Arc<Pd>,
    pub(crate) send_cq: Arc<Cq>,
    /// Owns the memory of the sends, if there are any.
    pub(crate) sends: Option<KeepAlive>,
    pub(crate) receives: ReceiveSide,
}

/// Returns the attributes of a QP with the smallest queues that every provider accepts.
pub(crate) fn least_attributes(kind: bindings::ib_qp_type) -> bindings::ib_qp_init_attr {
    let mut attributes: bindings::ib_qp_init_attr = pin_init::zeroed();
    attributes.qp_type = kind;
    attributes.cap.max_send_wr = 1;
    attributes.cap.max_send_sge = 1;
    attributes.cap.max_recv_wr = 1;
    attributes.cap.max_recv_sge = 1;
    attributes
}

/// A QP. Wraps and owns a `struct ib_qp`, which the provider locks.
///
/// WRs are posted through the QP's [`SendQueue`](crate::SendQueue) and
/// [`RecvQueue`](crate::RecvQueue), which hold references to it. Their memory is freed only after
/// the QP is destroyed.
///
/// # Invariants
///
/// `raw` is a live QP made of `parts`, whose context is `context`.
pub struct Qp {
    raw: *mut bindings::ib_qp,
    context: ManuallyDrop<KBox<Context>>,
    /// Held across each state transition, so that the state flags change in the same order as the
    /// state.
    transition: Pin<KBox<Mutex<()>>>,
    pub(crate) parts: Parts,
    /// The maximum size of an inline send in bytes, as granted by the provider.
    pub(crate) max_inline: u32,
}

// SAFETY: The verbs may be called from any thread.
unsafe impl Send for Qp {}
// SAFETY: The verbs are reentrant, and the context is `Sync`.
unsafe impl Sync for Qp {}

impl Qp {
    /// # Safety
    ///
    /// `attributes.srq` is null, or is kept alive by `parts`.
    pub(crate) unsafe fn new(
        parts: Parts,
        mut attributes: bindings::ib_qp_init_attr,
        notify: Arc<dyn Notify>,
    ) -> Result<Arc<Self>> {
        let (events, notify) = (Bits::empty(), RevocableNotify::new(notify)?);
        let context = KBox::new(Context { events, notify }, GFP_KERNEL)?;
        let transition = KBox::pin_init(new_mutex!(()), GFP_KERNEL)?;
        attributes.event_handler = Some(Self::on_event);
        attributes.qp_context = ptr::from_ref(&*context).cast_mut().cast();
        attributes.send_cq = parts.send_cq.as_raw();
        attributes.recv_cq = parts.receives.cq.as_raw();
        attributes.sq_sig_type = bindings::ib_sig_type_IB_SIGNAL_REQ_WR;
        let owner = parts.pd.device().owner.as_char_ptr();
        // SAFETY: All that the attributes point to outlives the QP, and the name is static.
        let raw =
            unsafe { bindings::ib_create_qp_kernel(parts.pd.as_raw(), &mut attributes, owner) };
        let qp = Self {
            raw: from_err_ptr(raw)?,
            context: ManuallyDrop::new(context),
            transition,
            parts,
            max_inline: attributes.cap.max_inline_data,
        };
        Ok(Arc::new(qp, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_qp {
        self.raw
    }

    /// The QP number.
    pub fn qp_num(&self) -> u32 {
        // SAFETY: The QP is live.
        unsafe { (*self.raw).qp_num }
    }

    /// The key that [`Message::qp`](crate::Message::qp) holds for messages received on this QP.
    pub fn key(&self) -> QpKey {
        QpKey::new(self.raw)
    }

    /// Whether the QP receives through an SRQ.
    pub fn uses_srq(&self) -> bool {
        // SAFETY: The QP is live.
        !unsafe { (*self.raw).srq }.is_null()
    }

    /// Whether `IB_EVENT_COMM_EST` was reported: a packet arrived while the QP was in RTR.
    pub fn comm_est(&self) -> bool {
        self.context.events.peek() & COMM_EST != 0
    }

    /// Whether `IB_EVENT_QP_LAST_WQE_REACHED` was reported: the QP is in the error state and will
    /// take no more WRs from its SRQ.
    pub fn last_wqe_reached(&self) -> bool {
        self.context.events.peek() & LAST_WQE_REACHED != 0
    }

    /// Whether the adapter has reported an error on the QP or on its send CQ.
    pub fn has_failed(&self) -> bool {
        self.context.events.peek() & (FAILED | LAST_WQE_REACHED) != 0
            || self.parts.send_cq.has_failed()
    }

    /// Whether the adapter has reported an error on either of the QP's CQs.
    pub fn has_lost_cq(&self) -> bool {
        self.parts.send_cq.has_failed() || self.parts.receives.cq.has_failed()
    }

    /// Whether the adapter has reported an error on the send CQ. A QP that never sends has only
    /// that one CQ.
    pub fn has_lost_send_cq(&self) -> bool {
        self.parts.send_cq.has_failed()
    }

    /// Whether the QP has left RESET.
    ///
    /// No WR may be posted before then. mlx4 and mlx5 would accept the WR, but they treat a
    /// transition from RESET to RESET as a no-op, so a reset would not take the WR back.
    #[inline]
    pub fn has_started(&self) -> bool {
        self.context.events.peek() & STARTED != 0
    }

    pub(crate) fn modify(&self, attributes: &mut bindings::ib_qp_attr, mask: u32) -> Result {
        let _transition = self.transition.lock();
        if attributes.qp_state == bindings::ib_qp_state_IB_QPS_RTR {
            // Set the flag first, because even a call that fails may have changed the state in the
            // adapter.
            self.context.events.set(MAY_DMA);
        }
        // SAFETY: The QP is live, and the core and the provider check the attributes.
        to_result(unsafe { bindings::ib_modify_qp(self.raw, attributes, mask as c_int) })?;
        if attributes.qp_state == bindings::ib_qp_state_IB_QPS_RESET {
            self.context.events.take();
        } else {
            self.context.events.set(STARTED);
        }
        Ok(())
    }

    fn enter(
        &self,
        state: bindings::ib_qp_state,
        mask: u32,
        fill: impl FnOnce(&mut bindings::ib_qp_attr),
    ) -> Result {
        let mut attributes: bindings::ib_qp_attr = pin_init::zeroed();
        attributes.qp_state = state;
        fill(&mut attributes);
        self.modify(
            &mut attributes,
            mask | bindings::ib_qp_attr_mask_IB_QP_STATE,
        )
    }

    /// Moves the QP to the error state with `ib_modify_qp()`, which flushes its WRs. Fails if the
    /// QP is in RESET, where it has no WRs.
    pub fn modify_to_err(&self) -> Result {
        if !self.has_started() {
            return Err(EINVAL);
        }
        self.enter(bindings::ib_qp_state_IB_QPS_ERR, 0, |_| {})
    }

    /// Moves the QP to RESET, which makes the adapter discard all posted WRs.
    pub(crate) fn reset(&self) -> Result {
        self.enter(bindings::ib_qp_state_IB_QPS_RESET, 0, |_| {})
    }

    /// Takes a UD QP from RESET to RTS with `ib_modify_qp()`, using the P_Key at `pkey_index`.
    pub fn modify_ud_to_rts(&self, pkey_index: u16) -> Result {
        let init = bindings::ib_qp_attr_mask_IB_QP_PKEY_INDEX
            | bindings::ib_qp_attr_mask_IB_QP_PORT
            | bindings::ib_qp_attr_mask_IB_QP_QKEY;
        self.enter(bindings::ib_qp_state_IB_QPS_INIT, init, |attributes| {
            attributes.pkey_index = pkey_index;
            attributes.port_num = self.parts.pd.port().number();
        })?;
        self.enter(bindings::ib_qp_state_IB_QPS_RTR, 0, |_| {})?;
        let psn = bindings::ib_qp_attr_mask_IB_QP_SQ_PSN;
        self.enter(bindings::ib_qp_state_IB_QPS_RTS, psn, |_| {})
    }

    /// Takes an RC QP from RESET to RTS with `ib_modify_qp()`, with itself as its peer.
    pub(crate) fn connect_to_itself(&self, pkey_index: u16) -> Result {
        use bindings::*;

        let port = self.parts.pd.port();
        let state = port.state()?;
        let init = ib_qp_attr_mask_IB_QP_PKEY_INDEX
            | ib_qp_attr_mask_IB_QP_PORT
            | ib_qp_attr_mask_IB_QP_ACCESS_FLAGS;
        self.enter(ib_qp_state_IB_QPS_INIT, init, |attributes| {
            (attributes.pkey_index, attributes.port_num) = (pkey_index, port.number());
        })?;
        let receiving = ib_qp_attr_mask_IB_QP_AV
            | ib_qp_attr_mask_IB_QP_PATH_MTU
            | ib_qp_attr_mask_IB_QP_DEST_QPN
            | ib_qp_attr_mask_IB_QP_RQ_PSN
            | ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC
            | ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER;
        self.enter(ib_qp_state_IB_QPS_RTR, receiving, |attributes| {
            (attributes.path_mtu, attributes.dest_qp_num) = (ib_mtu_IB_MTU_1024, self.qp_num());
            let (address, device) = (&mut attributes.ah_attr, port.device().as_raw());
            let (lid, gid) = (state.lid, state.gid.as_ptr());
            // SAFETY: The device has the port, the address is valid for writes, and the GID has 16
            // bytes.
            unsafe { rdma_ah_attr_for_loopback(address, device, port.number(), lid, gid) };
        })?;
        let sending = ib_qp_attr_mask_IB_QP_TIMEOUT
            | ib_qp_attr_mask_IB_QP_RETRY_CNT
            | ib_qp_attr_mask_IB_QP_RNR_RETRY
            | ib_qp_attr_mask_IB_QP_SQ_PSN
            | ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC;
        // 67 ms, and no retries.
        self.enter(ib_qp_state_IB_QPS_RTS, sending, |attributes| {
            attributes.timeout = 14
        })
    }

    /// Sets the Q_Key that a UD QP accepts, with `ib_modify_qp()`.
    pub fn set_qkey(&self, qkey: u32) -> Result {
        let mask = bindings::ib_qp_attr_mask_IB_QP_QKEY;
        self.enter(bindings::ib_qp_state_IB_QPS_RTS, mask, |attributes| {
            attributes.qkey = qkey;
        })
    }

    /// Moves a UD QP from the send queue error (SQE) state back to RTS after a failed send. Fails
    /// with `EIO` if the QP is in neither of those states.
    pub fn recover_from_sqe(&self) -> Result {
        let mut attributes: bindings::ib_qp_attr = pin_init::zeroed();
        let mut creation: bindings::ib_qp_init_attr = pin_init::zeroed();
        let mask = bindings::ib_qp_attr_mask_IB_QP_STATE as c_int;
        // SAFETY: The QP is live, and the results are valid for writes.
        to_result(unsafe {
            bindings::ib_query_qp(self.raw, &mut attributes, mask, &mut creation)
        })?;
        match attributes.qp_state {
            bindings::ib_qp_state_IB_QPS_RTS => Ok(()),
            bindings::ib_qp_state_IB_QPS_SQE => {
                // Pass the current state, because the provider's cached state may still be RTS.
                let mask = bindings::ib_qp_attr_mask_IB_QP_CUR_STATE;
                self.enter(bindings::ib_qp_state_IB_QPS_RTS, mask, |attributes| {
                    attributes.cur_qp_state = bindings::ib_qp_state_IB_QPS_SQE;
                })
            }
            _ => Err(EIO),
        }
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
        // SAFETY: Destroying the QP waits for this call, and the event is valid during it.
        let (event, context) = unsafe { ((*event).event, &*context.cast::<Context>()) };
        context.events.set(match event {
            bindings::ib_event_type_IB_EVENT_COMM_EST => COMM_EST,
            bindings::ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED => LAST_WQE_REACHED,
            bindings::ib_event_type_IB_EVENT_QP_FATAL
            | bindings::ib_event_type_IB_EVENT_QP_REQ_ERR
            | bindings::ib_event_type_IB_EVENT_QP_ACCESS_ERR => FAILED,
            _ => return,
        });
        context.notify.notify();
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // Reset the QP first, because only a successful reset proves that DMA has ended: mlx4 and
        // mlx5 only log a firmware failure during a destroy, and return success. Both drivers skip
        // their own reset when the QP is already in RESET.
        //
        // An adapter that has failed as a whole executes nothing more. mlx4 and mlx5 then pretend
        // that the reset has worked, and other providers refuse it.
        if self.context.events.peek() & MAY_DMA != 0
            && self.reset().is_err()
            && !self.parts.pd.device().turns_out_fatal()
        {
            let receives = (self.parts.receives.memory.iter()).filter(|_| !self.last_wqe_reached());
            Iterator::chain(receives, &self.parts.sends).for_each(|memory| memory.abandon());
        }
        // SAFETY: The QP is live, and each attachment held a reference to `self`.
        match to_result(unsafe { bindings::ib_destroy_qp_user(self.raw, ptr::null_mut()) }) {
            // SAFETY: No handler can run again, and the field is not used after this.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.context) },
            // The destroy can fail if a failed adapter did not detach the QP from a multicast
            // group.
            Err(error) => {
                pr_err!("cannot destroy QP {:#x}: {:?}\n", self.qp_num(), error);
                // SAFETY: The QP is still live.
                unsafe {
                    bindings::ib_qp_clear_event_handler(self.raw);
                    abandon::disown(self.parts.pd.device(), &raw mut (*self.raw).res);
                }
                self.context.notify.revoke();
                self.parts.pd.abandon();
            }
        }
    }
}

/// The attachment of a UD QP to a multicast group. It holds a reference to the QP, and dropping it
/// calls `ib_detach_mcast()`.
pub struct McastAttachment {
    qp: Arc<Qp>,
    group: Group,
}

impl McastAttachment {
    /// Attaches `qp` to `group` with `ib_attach_mcast()`.
    pub fn new(qp: &Arc<Qp>, group: &Group) -> Result<Self> {
        let mut gid = group.0.mgid;
        // SAFETY: The QP is live, and the core checks its type and the group.
        to_result(unsafe { bindings::ib_attach_mcast(qp.raw, &mut gid, group.lid()) })?;
        Ok(Self {
            qp: qp.clone(),
            group: *group,
        })
    }

    /// The group's LID.
    pub fn lid(&self) -> u16 {
        self.group.lid()
    }
}

impl Drop for McastAttachment {
    fn drop(&mut self) {
        let lid = self.lid();
        // SAFETY: The QP is live and is attached to this group.
        unsafe { bindings::ib_detach_mcast(self.qp.raw, &mut self.group.0.mgid, lid) };
    }
}
