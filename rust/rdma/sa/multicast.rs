// SPDX-License-Identifier: GPL-2.0

//! Membership of multicast groups.

use super::Client;
use crate::{bindings, mailbox::Mailbox, mtu_bytes, Gid, Port};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};
use sync_ext::Notify;

/// The SA's record of a multicast group. Wraps a copy of `struct ib_sa_mcmember_rec`.
#[derive(Clone, Copy)]
pub struct Group(pub(crate) bindings::ib_sa_mcmember_rec);

impl Group {
    /// The group's multicast LID.
    pub fn lid(&self) -> u16 {
        u16::from_be(self.0.mlid)
    }

    /// The group's Q_Key.
    pub fn qkey(&self) -> u32 {
        u32::from_be(self.0.qkey)
    }

    /// The group's MTU, in bytes.
    pub fn mtu(&self) -> u32 {
        mtu_bytes(self.0.mtu.into())
    }

    /// Whether the two groups agree in every parameter that a join copies from
    /// [`JoinRequest::model`].
    pub fn is_same_model(&self, other: &Self) -> bool {
        let model = |Self(r): &Self| {
            (
                r.qkey,
                r.mtu,
                r.rate,
                r.sl,
                r.traffic_class,
                r.flow_label,
                r.hop_limit,
            )
        };
        model(self) == model(other)
    }

    /// The group's traffic class.
    pub fn traffic_class(&self) -> u8 {
        self.0.traffic_class
    }
}

/// The parameters of a multicast join.
pub struct JoinRequest<'a> {
    /// The group's MGID.
    pub group: Gid,
    /// The GID of the local port.
    pub member: Gid,
    /// The P_Key.
    pub pkey: u16,
    /// The JoinState bits.
    pub join_state: u8,
    /// Another group whose parameters the joined group must match. If the joined group does not
    /// exist, the SA creates it with those parameters.
    pub model: Option<&'a Group>,
}

/// An event on a [`Membership`]. Every event other than `Joined` is the membership's last.
#[derive(Clone, Copy)]
pub enum JoinEvent {
    /// The join has succeeded.
    Joined(Group),
    /// The SA rejected the join.
    Refused,
    /// The join timed out.
    Unanswered,
    /// The request could not be sent, for example because no subnet manager is known.
    Failed,
    /// The port or the subnet manager has changed, and the membership is void.
    Lost,
}

type Events = Mailbox<Option<JoinEvent>>;

/// A multicast join, whether pending, successful or failed. Wraps and owns a
/// `struct ib_sa_multicast`.
///
/// The latest event is stored under a spinlock. Dropping the value calls `ib_sa_free_multicast()`,
/// which leaves the group without waiting for the SA's answer.
///
/// # Invariants
///
/// `raw` is a live handle whose context is `events`.
pub struct Membership {
    raw: *mut bindings::ib_sa_multicast,
    events: Arc<Events>,
    _port: Port,
}

// SAFETY: The handle may be freed from any thread.
unsafe impl Send for Membership {}
// SAFETY: A shared reference reaches only the mailbox.
unsafe impl Sync for Membership {}

impl Membership {
    /// Starts a join with `ib_sa_join_multicast()`.
    pub fn new(
        client: &Client,
        port: &Port,
        request: &JoinRequest<'_>,
        notify: Arc<dyn Notify>,
    ) -> Result<Self> {
        let mut record: bindings::ib_sa_mcmember_rec = pin_init::zeroed();
        let mut mask = bindings::IB_SA_MCMEMBER_REC_MGID
            | bindings::IB_SA_MCMEMBER_REC_PORT_GID
            | bindings::IB_SA_MCMEMBER_REC_PKEY as u64
            | bindings::IB_SA_MCMEMBER_REC_JOIN_STATE;
        if let Some(Group(model)) = request.model {
            let exactly = bindings::ib_sa_selector_IB_SA_EQ as u8;
            record = bindings::ib_sa_mcmember_rec {
                mlid: 0,
                mtu_selector: exactly,
                rate_selector: exactly,
                ..*model
            };
            mask |= bindings::IB_SA_MCMEMBER_REC_QKEY
                | bindings::IB_SA_MCMEMBER_REC_MTU_SELECTOR
                | bindings::IB_SA_MCMEMBER_REC_MTU
                | bindings::IB_SA_MCMEMBER_REC_RATE_SELECTOR
                | bindings::IB_SA_MCMEMBER_REC_RATE
                | bindings::IB_SA_MCMEMBER_REC_TRAFFIC_CLASS
                | bindings::IB_SA_MCMEMBER_REC_SL
                | bindings::IB_SA_MCMEMBER_REC_FLOW_LABEL
                | bindings::IB_SA_MCMEMBER_REC_HOP_LIMIT;
        }
        record.mgid.raw = request.group;
        record.port_gid.raw = request.member;
        record.pkey = request.pkey.to_be();
        record.join_state = request.join_state;

        let events = Mailbox::new(None, notify)?;
        // SAFETY: The client is registered and the device has the port. The record is copied, and
        // the context outlives the handle.
        let raw = from_err_ptr(unsafe {
            bindings::ib_sa_join_multicast(
                client.raw.get(),
                port.device().as_raw(),
                port.number(),
                &mut record,
                mask,
                bindings::GFP_KERNEL,
                Some(Self::on_event),
                Arc::as_ptr(&events).cast_mut().cast(),
            )
        })?;
        let _port = port.clone();
        Ok(Self { raw, events, _port })
    }

    /// Removes and returns the latest event.
    pub fn take_event(&self) -> Option<JoinEvent> {
        self.events.collect(Option::take)
    }

    /// # Safety
    ///
    /// Only the core calls this.
    unsafe extern "C" fn on_event(status: c_int, handle: *mut bindings::ib_sa_multicast) -> c_int {
        // SAFETY: Freeing the handle waits for this call.
        let (events, record) = unsafe { (&*(*handle).context.cast::<Events>(), (*handle).rec) };
        let event = match to_result(status) {
            Ok(()) => JoinEvent::Joined(Group(record)),
            Err(EINVAL) => JoinEvent::Refused,
            Err(ETIMEDOUT) => JoinEvent::Unanswered,
            Err(ENETRESET) => JoinEvent::Lost,
            Err(_) => JoinEvent::Failed,
        };
        events.post(|slot| *slot = Some(event));
        // A non-zero return value would make the IB core free the handle.
        0
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // SAFETY: The handle is live, and this is not its callback.
        unsafe { bindings::ib_sa_free_multicast(self.raw) }
    }
}
