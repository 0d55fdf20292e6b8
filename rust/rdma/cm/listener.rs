// SPDX-License-Identifier: GPL-2.0

//! Waiting for connection requests.

use super::id::{private_data, send_reject, Events, Id, PrivateData, Reject};
use crate::{bindings, device::gid_from_raw, mailbox::Mailbox, sa::Path, Gid, Pd};
use core::ptr;
use kernel::{
    error::{from_err_ptr, from_result, to_result},
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use sync_ext::{NoIo, Notify};

/// A received REQ.
///
/// The CM matches only the device and the service ID, so the consumer must check the other fields.
pub struct Request {
    /// The new connection's CM ID. Answer with [`Id::send_rep`] or [`Id::send_rej`].
    pub id: Id,
    /// Whether the REQ asks for an RC QP.
    pub is_reliable: bool,
    /// The port on which the REQ arrived.
    pub port: u32,
    /// The P_Key of the primary path in the REQ.
    pub path_pkey: u16,
    /// The local GID of the primary path.
    pub local_gid: Gid,
    /// The remote GID of the primary path, as the peer states it.
    pub remote_gid: Gid,
    /// The remote LID of the primary path, as the peer states it.
    pub remote_lid: u32,
    /// The peer's private data.
    pub private: PrivateData,
}

/// The REQs that the consumer has not taken yet, by their order of arrival.
#[derive(Default)]
struct Requests {
    tree: RBTree<u64, Request>,
    arrived: u64,
    taken: u64,
}

/// The state that a [`Listener`] owns and shares with its CM handler.
struct Context {
    pd: Arc<Pd>,
    notify: Arc<dyn Notify>,
    backlog: usize,
    requests: Arc<Mailbox<Requests>>,
    busy_data: KVec<u8>,
    overflows: Atomic<u64>,
}

/// A CM ID that listens on one service ID, on all of an adapter's ports.
///
/// Wraps and owns a `struct ib_cm_id`. Received REQs wait in a queue that has its own spinlock.
///
/// # Invariants
///
/// `raw` is a live ID whose handler is [`Listener::on_request`] and whose context is `context`.
pub struct Listener {
    raw: *mut bindings::ib_cm_id,
    context: KBox<Context>,
}

// SAFETY: The CM may be called from any thread.
unsafe impl Send for Listener {}
// SAFETY: A shared reference reaches only the context, which is `Sync`.
unsafe impl Sync for Listener {}

impl Listener {
    /// Starts listening with `ib_cm_listen()`. `notify` is called for each REQ, and for each later
    /// event on the resulting connections until [`Id::set_notify`].
    ///
    /// When `backlog` requests are waiting, more are rejected with `busy_data` as private data.
    pub fn new(
        pd: &Arc<Pd>,
        service_id: u64,
        backlog: usize,
        busy_data: &[u8],
        notify: Arc<dyn Notify>,
    ) -> Result<Self> {
        let mut context = Context {
            pd: pd.clone(),
            backlog,
            requests: Mailbox::new(Requests::default(), notify.clone())?,
            notify,
            busy_data: KVec::new(),
            overflows: Atomic::new(0),
        };
        context.busy_data.extend_from_slice(busy_data, GFP_KERNEL)?;
        let context = KBox::new(context, GFP_KERNEL)?;
        let raw_context = ptr::from_ref(&*context).cast_mut().cast();
        // SAFETY: The device is usable, and the context outlives the ID.
        let raw = unsafe {
            bindings::ib_create_cm_id(pd.device().as_raw(), Some(Self::on_request), raw_context)
        };
        let raw = from_err_ptr(raw)?;
        let listener = Self { raw, context };
        // SAFETY: The ID is live.
        to_result(unsafe { bindings::ib_cm_listen(raw, service_id.to_be()) })?;
        Ok(listener)
    }

    /// How many REQs wait.
    pub fn waiting(&self) -> usize {
        let count = |requests: &mut Requests| {
            (!requests.tree.is_empty()).then(|| requests.arrived - requests.taken)
        };
        self.context.requests.collect(count).unwrap_or(0) as usize
    }

    /// Removes and returns a waiting REQ: the oldest and the newest in turn, so that a new peer
    /// need not wait for a whole flood to be answered.
    pub fn take_request(&self) -> Option<Request> {
        let node = self.context.requests.collect(|requests| {
            let cursor = match requests.taken % 2 {
                0 => requests.tree.cursor_front_mut(),
                _ => requests.tree.cursor_back_mut(),
            }?;
            requests.taken += 1;
            Some(cursor.remove_current().1)
        });
        node.map(|node| node.to_key_value().1)
    }

    /// How many requests were rejected for a full backlog since the last call.
    pub fn take_overflows(&self) -> u64 {
        self.context.overflows.xchg(0, Relaxed)
    }

    /// # Safety
    ///
    /// Only the CM calls this. `raw` is a new ID with the listener's handler and context, which the
    /// CM destroys if we return an error.
    unsafe extern "C" fn on_request(
        raw: *mut bindings::ib_cm_id,
        event: *const bindings::ib_cm_event,
    ) -> c_int {
        // SAFETY: Destroying the listener waits for this call, and the event is valid during it.
        let (context, event) = unsafe { (&*(*raw).context.cast::<Context>(), &*event) };
        from_result(|| {
            // The only other event that a listener gets is a SIDR REQ, which asks for a UD service.
            if event.event != bindings::ib_cm_event_type_IB_CM_REQ_RECEIVED {
                return Err(EOPNOTSUPP);
            }
            let _noio = NoIo::enter();
            // On `ENOMEM` the CM sends no REJ, so the peer tries again.
            let events = Mailbox::new(Events::default(), context.notify.clone())?;
            let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
            let queued = context.requests.post(|requests| {
                if requests.arrived - requests.taken >= context.backlog as u64 {
                    return false;
                }
                // SAFETY: The event is a REQ's. The ID's handlers run one at a time, and we return
                // success, so we own the ID.
                let request = unsafe {
                    let details = &event.param.req_rcvd;
                    let path = &*details.primary_path;
                    Request {
                        id: Id::adopt(raw, events.clone(), context.pd.clone()),
                        is_reliable: details.qp_type == bindings::ib_qp_type_IB_QPT_RC,
                        port: details.port.into(),
                        path_pkey: u16::from_be(path.pkey),
                        local_gid: gid_from_raw(&path.sgid),
                        remote_gid: gid_from_raw(&path.dgid),
                        remote_lid: Path(*path).lid(),
                        private: private_data(event),
                    }
                };
                requests
                    .tree
                    .insert(node.into_node(requests.arrived, request));
                requests.arrived += 1;
                true
            });
            if queued {
                return Ok(0);
            }
            context.overflows.add(1, Relaxed);
            // SAFETY: The ID is live until we return.
            unsafe { send_reject(raw, Reject::NO_RESOURCES, &context.busy_data) }.and(Err(EBUSY))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: The ID is live, and no handler drops a `Listener`.
        unsafe { bindings::ib_destroy_cm_id(self.raw) }
    }
}
