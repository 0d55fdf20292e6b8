// SPDX-License-Identifier: GPL-2.0

//! Path records.

use super::Client;
use crate::{bindings, device::gid_from_raw, mailbox::Mailbox, mtu_bytes, Gid, Port};
use core::ptr;
use kernel::{error::to_result, prelude::*, sync::Arc};
use sync_ext::Notify;

/// A path record, which describes a route between two ports. Wraps a copy of `struct sa_path_rec`.
#[derive(Clone, Copy)]
pub struct Path(pub(crate) bindings::sa_path_rec);

impl Path {
    /// The destination GID.
    pub fn destination(&self) -> Gid {
        gid_from_raw(&self.0.dgid)
    }

    /// The destination LID, from `sa_path_get_dlid()`.
    pub fn lid(&self) -> u32 {
        let mut record = self.0;
        // SAFETY: The record is valid.
        u32::from_be(unsafe { bindings::sa_path_get_dlid(&mut record) })
    }

    /// The path MTU, in bytes.
    pub fn mtu(&self) -> u32 {
        mtu_bytes(self.0.mtu.into())
    }

    /// The path's rate in Mb/s, if `ib_rate_to_mbps()` knows the rate code.
    pub fn speed(&self) -> Option<u32> {
        // SAFETY: The call takes any value.
        unsafe { bindings::ib_rate_to_mbps(self.0.rate.into()) }
            .try_into()
            .ok()
    }

    /// Whether a QP or an AH created for `other` is also valid for this path: the LIDs, SL, MTU,
    /// rate and P_Key are equal.
    pub fn is_same_route(&self, other: &Self) -> bool {
        let route = |Self(mut record): &Self| {
            // SAFETY: The record is valid.
            let lids = unsafe {
                [bindings::sa_path_get_slid, bindings::sa_path_get_dlid].map(|get| get(&mut record))
            };
            (lids, record.sl, record.mtu, record.rate, record.pkey)
        };
        route(self) == route(other)
    }
}

/// What a path record query asks for.
#[derive(Clone, Copy)]
pub enum PathRequest {
    /// The path from the local port to another port.
    Unicast {
        /// The local port's GID.
        source: Gid,
        /// The remote port's GID.
        destination: Gid,
        /// The P_Key.
        pkey: u16,
        /// The traffic class.
        traffic_class: u8,
    },
    /// A path record that describes the multicast group with this MGID, whether or not the local
    /// port could join the group.
    Group(Gid),
    /// Any path from the local port, given by its GID, to a LID.
    ToLid(Gid, u32),
}

impl PathRequest {
    /// Fills in `record`, whose `rec_type` is already set. Returns the component mask.
    ///
    /// Every query includes a GID, because the IB core warns about a query that it cannot pass to
    /// ibacm.
    fn write(self, record: &mut bindings::sa_path_rec) -> u64 {
        record.numb_path = 1;
        let mask = match self {
            Self::Unicast {
                source,
                destination,
                pkey,
                traffic_class,
            } => {
                (record.sgid.raw, record.dgid.raw) = (source, destination);
                (record.pkey, record.traffic_class) = (pkey.to_be(), traffic_class);
                bindings::IB_SA_PATH_REC_SGID
                    | bindings::IB_SA_PATH_REC_DGID
                    | bindings::IB_SA_PATH_REC_PKEY
                    | bindings::IB_SA_PATH_REC_TRAFFIC_CLASS
            }
            Self::Group(group) => {
                record.dgid.raw = group;
                bindings::IB_SA_PATH_REC_DGID
            }
            Self::ToLid(source, destination) => {
                record.sgid.raw = source;
                // SAFETY: The record is valid for writes.
                unsafe { bindings::sa_path_set_dlid(record, destination) };
                bindings::IB_SA_PATH_REC_SGID | bindings::IB_SA_PATH_REC_DLID
            }
        };
        mask | bindings::IB_SA_PATH_REC_NUMB_PATH
    }
}

type Answer = Mailbox<Option<Result<Path>>>;

/// A path record query to the SA. This value and the query's callback share the storage for the
/// answer, which a spinlock guards.
///
/// Dropping the value neither sleeps nor waits: the query completes or times out by itself, and
/// holds only that storage. `ib_sa_cancel_query()` cannot be used safely, because it races with the
/// query's completion.
pub struct PathQuery(Arc<Answer>);

impl PathQuery {
    /// Sends the query with `ib_sa_path_rec_get()`. The timeout includes retries. `EAGAIN` means
    /// that the port knows of no subnet manager yet.
    pub fn new(
        client: &Client,
        port: &Port,
        request: PathRequest,
        timeout_ms: u32,
        notify: Arc<dyn Notify>,
    ) -> Result<Self> {
        let device = port.device().as_raw();
        let mut record: bindings::sa_path_rec = pin_init::zeroed();
        // SAFETY: The device has the port.
        record.rec_type = match unsafe { bindings::rdma_cap_opa_ah(device, port.number()) } {
            true => bindings::sa_path_rec_type_SA_PATH_REC_TYPE_OPA,
            false => bindings::sa_path_rec_type_SA_PATH_REC_TYPE_IB,
        };
        let mask = request.write(&mut record);

        let answer = Mailbox::new(None, notify)?;
        let context = answer.clone().into_raw();
        let mut handle = ptr::null_mut();
        // SAFETY: The client is registered and the device has the port. The record is copied. On
        // success the callback runs once and takes over `context`, and otherwise we take it back.
        unsafe {
            to_result(bindings::ib_sa_path_rec_get(
                client.raw.get(),
                device,
                port.number(),
                &mut record,
                mask,
                timeout_ms.max(1) as c_ulong,
                bindings::GFP_KERNEL,
                Some(Self::on_answer::<_>),
                context.cast_mut().cast(),
                &mut handle,
            ))
            .inspect_err(|_| drop(Arc::from_raw(context)))?;
        }
        Ok(Self(answer))
    }

    /// Removes and returns the answer, if it has arrived. `EINVAL` means that there is no such
    /// path.
    pub fn take_answer(&self) -> Option<Result<Path>> {
        self.0.collect(Option::take)
    }

    /// The type of `count` varies with the kernel.
    ///
    /// # Safety
    ///
    /// Only the core calls this, once.
    unsafe extern "C" fn on_answer<Count: Into<i64>>(
        status: c_int,
        records: *mut bindings::sa_path_rec,
        count: Count,
        context: *mut c_void,
    ) {
        // SAFETY: `new` left us this reference.
        let answer = unsafe { Arc::<Answer>::from_raw(context.cast()) };
        let result = to_result(status).and_then(|()| {
            // SAFETY: The records, if there are any, are valid during the call.
            let first = unsafe { records.as_ref() }.filter(|_| count.into() > 0);
            first.copied().map(Path).ok_or(EIO)
        });
        answer.post(|slot| *slot = Some(result));
    }
}

impl Drop for PathQuery {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
