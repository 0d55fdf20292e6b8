// SPDX-License-Identifier: GPL-2.0

//! One connection's exchange of CM messages, and the QP states that go with it.

use crate::{bindings, mailbox::Mailbox, sa::Path, Pd, Qp};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};
use sync_ext::{random_u32, Notify};

/// The first bytes of the private data in a peer's CM message. Bytes that the peer did not fill in
/// are zero.
pub type PrivateData = [u8; 32];

/// The timeouts and retry counts of a connection, in their wire encodings.
///
/// Without these settings, the IB core would let the subnet manager and the peer choose most of the
/// values.
#[derive(Clone, Copy)]
pub struct ConnParam {
    /// The upper limit on the path record's packet lifetime. Most timeouts include twice the packet
    /// lifetime.
    pub packet_life_time: u8,
    /// How long the peer may take to answer our REQ.
    pub remote_cm_response_timeout: u8,
    /// How long the peer should wait for our RTU.
    pub local_cm_response_timeout: u8,
    /// How often a CM message is repeated.
    pub max_cm_retries: u8,
    /// The lower limit on the QP's ACK timeout, which takes precedence over the upper one.
    pub min_ack_timeout: u8,
    /// The upper limit on the QP's ACK timeout.
    pub ack_timeout: u8,
    /// How often a message is repeated after an ACK timeout.
    pub retry_count: u8,
    /// How often the peer should repeat a message after our RNR NAK. 7 means without limit. Our
    /// own QP does as the peer asks.
    pub rnr_retry_count: u8,
    /// How long the peer should wait after our RNR NAK.
    pub min_rnr_timer: u8,
}

/// The reason in a REJ. Wraps `enum ib_cm_rej_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reject(bindings::ib_cm_rej_reason);

impl Reject {
    /// There is no room for another connection.
    pub const NO_RESOURCES: Self = Self(bindings::ib_cm_rej_reason_IB_CM_REJ_NO_RESOURCES);
    /// Nothing listens on the service ID.
    pub const INVALID_SERVICE_ID: Self =
        Self(bindings::ib_cm_rej_reason_IB_CM_REJ_INVALID_SERVICE_ID);
    /// The QP is still known from an earlier connection.
    pub const STALE_CONN: Self = Self(bindings::ib_cm_rej_reason_IB_CM_REJ_STALE_CONN);
    /// The consumer's own reason.
    pub const CONSUMER_DEFINED: Self = Self(bindings::ib_cm_rej_reason_IB_CM_REJ_CONSUMER_DEFINED);
}

/// A CM event on a connection, decoded from `struct ib_cm_event`.
///
/// Every event other than `RepReceived` and `Established` is the connection's last.
#[derive(Clone, Copy)]
pub enum Event {
    /// The REP has come. Answer with [`Id::send_rtu`] or [`Id::send_rej`].
    RepReceived(PrivateData),
    /// The RTU has come, or [`Id::notify_comm_est`] has taken its place.
    Established,
    /// The peer sent a REJ.
    RejReceived(Reject),
    /// The peer sent a DREQ.
    DreqReceived,
    /// The peer did not answer our REQ or REP.
    TimedOut,
}

/// The events of one [`Id`] that the consumer has not taken yet. The [`Mailbox`]'s lock guards
/// them.
#[derive(Default)]
pub(super) struct Events {
    progress: Option<Event>,
    end: Option<Event>,
}

/// The CM ID of one connection. Wraps and owns a `struct ib_cm_id`, which the CM locks.
///
/// Dropping the ID has `ib_destroy_cm_id()` called soon, which sends the REJ, DREQ or DREP that the
/// connection's state calls for, without retries.
///
/// # Invariants
///
/// `raw` is a live ID on `pd`'s device whose handler is [`Id::on_event`] and whose context is
/// `events`.
pub struct Id {
    raw: *mut bindings::ib_cm_id,
    events: Arc<Mailbox<Events>>,
    pd: Arc<Pd>,
}

/// What is left of an [`Id`] that was dropped. Dropping this destroys the ID.
///
/// # Invariants
///
/// `raw` is a live ID whose context is `_events`. Only a `Reaper` on its device holds the value.
pub(super) struct RawId {
    raw: *mut bindings::ib_cm_id,
    _events: Arc<Mailbox<Events>>,
}

// SAFETY: The CM may be called from any thread.
unsafe impl Send for RawId {}
// SAFETY: The CM may be called from any thread.
unsafe impl Send for Id {}
// SAFETY: The CM locks each ID.
unsafe impl Sync for Id {}

fn private_parts(data: &[u8]) -> Result<(*const c_void, u8)> {
    Ok((data.as_ptr().cast(), data.len().try_into()?))
}

/// # Safety
///
/// `event` is that of a received REQ or REP, whose private data is longer than [`PrivateData`].
pub(super) unsafe fn private_data(event: &bindings::ib_cm_event) -> PrivateData {
    // SAFETY: By the function's contract.
    unsafe { event.private_data.cast::<PrivateData>().read() }
}

fn random_psn() -> u32 {
    random_u32() & 0xff_ffff
}

impl Id {
    /// # Safety
    ///
    /// `raw` is a live ID on `pd`'s device that the caller gives up, and no other handler of it is
    /// running or can start during this call.
    pub(super) unsafe fn adopt(
        raw: *mut bindings::ib_cm_id,
        events: Arc<Mailbox<Events>>,
        pd: Arc<Pd>,
    ) -> Self {
        // SAFETY: By the function's contract.
        unsafe {
            (*raw).cm_handler = Some(Self::on_event);
            (*raw).context = Arc::as_ptr(&events).cast_mut().cast();
        }
        Self { raw, events, pd }
    }

    /// Creates a CM ID and sends a REQ along `path` with `ib_send_cm_req()`. `qp` must be in RESET.
    pub fn send_req(
        qp: &Qp,
        path: &Path,
        service_id: u64,
        param: &ConnParam,
        private: &[u8],
        notify: Arc<dyn Notify>,
    ) -> Result<Self> {
        let pd = qp.parts.pd.clone();
        let events = Mailbox::new(Events::default(), notify)?;
        // SAFETY: The device is usable. The new ID is idle, so it has no events yet.
        let id = unsafe {
            let raw = bindings::ib_create_cm_id(pd.device().as_raw(), None, ptr::null_mut());
            Self::adopt(from_err_ptr(raw)?, events, pd)
        };
        let mut path = path.0;
        path.packet_life_time = path.packet_life_time.min(param.packet_life_time);
        let (private_data, private_data_len) = private_parts(private)?;
        let mut request = bindings::ib_cm_req_param {
            primary_path: &mut path,
            service_id: service_id.to_be(),
            qp_num: qp.qp_num(),
            qp_type: bindings::ib_qp_type_IB_QPT_RC,
            starting_psn: random_psn(),
            private_data,
            private_data_len,
            remote_cm_response_timeout: param.remote_cm_response_timeout,
            local_cm_response_timeout: param.local_cm_response_timeout,
            max_cm_retries: param.max_cm_retries,
            retry_count: param.retry_count,
            rnr_retry_count: param.rnr_retry_count,
            srq: qp.uses_srq().into(),
            ..pin_init::zeroed()
        };
        // SAFETY: The ID is live, and the call copies what the request points to.
        to_result(unsafe { bindings::ib_send_cm_req(id.raw, &mut request) })?;
        Ok(id)
    }

    /// Answers [`Event::RepReceived`]: takes `qp` from RESET to RTS and sends the RTU with
    /// `ib_send_cm_rtu()`.
    pub fn send_rtu(&self, qp: &Qp, param: &ConnParam, private: &[u8]) -> Result {
        let (data, len) = private_parts(private)?;
        self.modify_to_rtr(qp, param, None)?;
        self.modify_to_rts(qp, param)?;
        // SAFETY: The ID is live, and the call copies the data.
        to_result(unsafe { bindings::ib_send_cm_rtu(self.raw, data, len) })
    }

    /// Answers a [`Request`](super::Request): takes `qp` from RESET to RTR, lets `post_receives`
    /// post its receive buffers, and sends the REP with `ib_send_cm_rep()`.
    pub fn send_rep(
        &self,
        qp: &Qp,
        param: &ConnParam,
        private: &[u8],
        post_receives: impl FnOnce() -> Result,
    ) -> Result {
        let (private_data, private_data_len) = private_parts(private)?;
        let mut reply = bindings::ib_cm_rep_param {
            qp_num: qp.qp_num(),
            starting_psn: random_psn(),
            private_data,
            private_data_len,
            rnr_retry_count: param.rnr_retry_count,
            srq: qp.uses_srq().into(),
            ..pin_init::zeroed()
        };
        // Set the receive PSN explicitly. The IB core learns the PSN only when the REP is sent, and
        // the peer's data may follow the REP at once.
        self.modify_to_rtr(qp, param, Some(reply.starting_psn))?;
        post_receives()?;
        // SAFETY: The ID is live, and the call copies what the reply points to.
        to_result(unsafe { bindings::ib_send_cm_rep(self.raw, &mut reply) })
    }

    /// Rejects a REQ or a REP with `ib_send_cm_rej()`.
    pub fn send_rej(&self, reason: Reject, private: &[u8]) -> Result {
        // SAFETY: The ID is live.
        unsafe { send_reject(self.raw, reason, private) }
    }

    /// Tells the CM, with `ib_cm_notify()`, that data has arrived, which proves that the peer has
    /// our REP.
    ///
    /// Returns true if [`Event::Established`] will follow from this call, and false if the RTU
    /// arrived first.
    pub fn notify_comm_est(&self) -> Result<bool> {
        let event = bindings::ib_event_type_IB_EVENT_COMM_EST;
        // SAFETY: The ID is live.
        match to_result(unsafe { bindings::ib_cm_notify(self.raw, event) }) {
            Err(EISCONN) => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn modify_to_rtr(&self, qp: &Qp, param: &ConnParam, psn: Option<u32>) -> Result {
        self.advance(qp, bindings::ib_qp_state_IB_QPS_INIT, |attributes| {
            attributes.qp_access_flags = 0;
        })?;
        self.advance(qp, bindings::ib_qp_state_IB_QPS_RTR, |attributes| {
            attributes.rq_psn = psn.unwrap_or(attributes.rq_psn);
            attributes.min_rnr_timer = param.min_rnr_timer;
            attributes.max_dest_rd_atomic = 0;
        })
    }

    /// Takes `qp` from RTR to RTS.
    pub fn modify_to_rts(&self, qp: &Qp, param: &ConnParam) -> Result {
        self.advance(qp, bindings::ib_qp_state_IB_QPS_RTS, |attributes| {
            // A timeout of 0 means infinite, so replace that value too.
            if !(1..=param.ack_timeout).contains(&attributes.timeout) {
                attributes.timeout = param.ack_timeout;
            }
            attributes.timeout = attributes.timeout.max(param.min_ack_timeout);
            attributes.retry_cnt = param.retry_count;
            attributes.max_rd_atomic = 0;
        })
    }

    fn advance(
        &self,
        qp: &Qp,
        state: bindings::ib_qp_state,
        adjust: impl FnOnce(&mut bindings::ib_qp_attr),
    ) -> Result {
        if !Arc::ptr_eq(self.pd.port().device(), qp.parts.pd.port().device()) {
            return Err(EINVAL);
        }
        let mut attributes: bindings::ib_qp_attr = pin_init::zeroed();
        attributes.qp_state = state;
        let mut mask = 0;
        // SAFETY: The ID is live, and holds the GID entries that the attributes point to.
        to_result(unsafe { bindings::ib_cm_init_qp_attr(self.raw, &mut attributes, &mut mask) })?;
        adjust(&mut attributes);
        qp.modify(&mut attributes, mask as u32)
    }

    /// Has `notify` called for the events that come from now on.
    pub fn set_notify(&self, notify: Arc<dyn Notify>) {
        self.events.set_notify(Some(notify));
    }

    /// Removes and returns the next pending event.
    #[inline]
    pub fn take_event(&self) -> Option<Event> {
        self.events
            .collect(|events| events.progress.take().or_else(|| events.end.take()))
    }

    /// # Safety
    ///
    /// Only the CM calls this.
    unsafe extern "C" fn on_event(
        raw: *mut bindings::ib_cm_id,
        event: *const bindings::ib_cm_event,
    ) -> c_int {
        // SAFETY: Destroying the ID waits for this call, and the event is valid during it.
        let (events, event) = unsafe { (&*(*raw).context.cast::<Mailbox<Events>>(), &*event) };
        let event = match event.event {
            bindings::ib_cm_event_type_IB_CM_REP_RECEIVED => {
                // SAFETY: The event is a REP's.
                Event::RepReceived(unsafe { private_data(event) })
            }
            bindings::ib_cm_event_type_IB_CM_RTU_RECEIVED
            | bindings::ib_cm_event_type_IB_CM_USER_ESTABLISHED => Event::Established,
            bindings::ib_cm_event_type_IB_CM_REJ_RECEIVED => {
                // SAFETY: The event is a REJ's.
                Event::RejReceived(Reject(unsafe { event.param.rej_rcvd.reason }))
            }
            bindings::ib_cm_event_type_IB_CM_DREQ_RECEIVED => Event::DreqReceived,
            bindings::ib_cm_event_type_IB_CM_REQ_ERROR
            | bindings::ib_cm_event_type_IB_CM_REP_ERROR => Event::TimedOut,
            _ => return 0,
        };
        events.post(|events| match event {
            Event::RepReceived(_) | Event::Established => events.progress = Some(event),
            _ => events.end = Some(event),
        });
        // A non-zero return value would make the CM destroy the ID.
        0
    }
}

/// # Safety
///
/// `raw` is a live ID.
pub(super) unsafe fn send_reject(
    raw: *mut bindings::ib_cm_id,
    reason: Reject,
    private: &[u8],
) -> Result {
    let (data, len) = private_parts(private)?;
    // SAFETY: By the function's contract, and the call copies the data.
    to_result(unsafe { bindings::ib_send_cm_rej(raw, reason.0, ptr::null_mut(), 0, data, len) })
}

impl Drop for Id {
    fn drop(&mut self) {
        self.events.abandon();
        let (raw, _events) = (self.raw, self.events.clone());
        self.pd.cm_reaper.add(RawId { raw, _events });
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // SAFETY: The ID is live, and so is its device until the `Reaper` has finished. No handler
        // drops an `Id`.
        unsafe { bindings::ib_destroy_cm_id(self.raw) }
    }
}
