// SPDX-License-Identifier: GPL-2.0

//! Protection domains (PDs) and address handles (AHs).

use crate::{
    abandon, bindings,
    cm::Reaper,
    sa::{Group, Path},
    send::INLINE_LIMIT,
    Device, Port,
};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
        Arc,
    },
};

/// A PD for use on one port. Wraps and owns a `struct ib_pd`.
///
/// Each object created in the PD holds a reference to it. The PD gives peers no access to memory.
///
/// # Invariants
///
/// `raw` is a live PD on the port's device, with the local key `lkey`.
pub struct Pd {
    raw: *mut bindings::ib_pd,
    pub(crate) lkey: u32,
    port: Port,
    /// The `max_inline_data` to request for a new QP. It is lowered to what the adapter accepts.
    pub(crate) max_inline_data: Atomic<u32>,
    is_abandoned: AtomicFlag,
    /// Each port has its own, so that a stalled QP1 holds up no other port.
    pub(crate) cm_reaper: Reaper,
}

// SAFETY: The verbs may be called from any thread.
unsafe impl Send for Pd {}
// SAFETY: The verbs are reentrant.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates a PD with `ib_alloc_pd()`.
    pub fn new(port: Port) -> Result<Arc<Self>> {
        let (device, cm_reaper) = (port.device(), Reaper::new()?);
        // SAFETY: The device is usable, and the name is static.
        let raw = unsafe { bindings::ib_alloc_pd(device.as_raw(), device.owner.as_char_ptr()) };
        let raw = from_err_ptr(raw)?;
        // SAFETY: The domain is live.
        let lkey = unsafe { (*raw).local_dma_lkey };
        let is_abandoned = AtomicFlag::new(false);
        Ok(Arc::new(
            Self {
                raw,
                lkey,
                port,
                max_inline_data: Atomic::new(INLINE_LIMIT),
                is_abandoned,
                cm_reaper,
            },
            GFP_KERNEL,
        )?)
    }

    /// Marks the PD as never to be freed, because an object in it could not be destroyed.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// The port.
    #[inline]
    pub fn port(&self) -> &Port {
        &self.port
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        self.port.device()
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.raw
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        self.cm_reaper.finish();
        // SAFETY: The PD is live, and each object created in it held a reference to `self`.
        unsafe {
            if self.is_abandoned.load(Relaxed)
                || bindings::ib_dealloc_pd_user(self.raw, ptr::null_mut()) != 0
            {
                abandon::disown(self.port.device(), &raw mut (*self.raw).res);
            }
        }
    }
}

/// The destination of a UD send: an AH and a remote QPN. Wraps and owns a `struct ib_ah`.
///
/// A destination is immutable, and each send to it holds a reference. Dropping it does not sleep,
/// provided that it does not hold the last reference to its PD.
///
/// # Invariants
///
/// `ah` is a live address handle in `pd`.
pub struct UdDest {
    pub(crate) ah: *mut bindings::ib_ah,
    pub(crate) qpn: u32,
    pub(crate) pd: Arc<Pd>,
}

// SAFETY: An address handle may be used and destroyed on any thread.
unsafe impl Send for UdDest {}
// SAFETY: The value is immutable.
unsafe impl Sync for UdDest {}

impl UdDest {
    /// Creates an AH from a path record with `rdma_create_ah()`, to send to the remote QP `qpn`.
    pub fn unicast(pd: &Arc<Pd>, path: &Path, qpn: u32) -> Result<Arc<Self>> {
        let mut record = path.0;
        // SAFETY: The device has the port, and the record and the attributes are valid.
        Self::new(pd, qpn, |device, port, attributes| unsafe {
            bindings::ib_init_ah_attr_from_path(device, port, &mut record, attributes, ptr::null())
        })
    }

    /// Creates an AH with `rdma_create_ah()`, to send to the multicast group `group`.
    pub fn multicast(pd: &Arc<Pd>, group: &Group) -> Result<Arc<Self>> {
        let mut record = group.0;
        let (qpn, netdev) = (bindings::IB_MULTICAST_QPN, ptr::null_mut());
        let kind = bindings::ib_gid_type_IB_GID_TYPE_IB;
        // SAFETY: The device has the port, and the record and the attributes are valid.
        Self::new(pd, qpn, |device, port, attributes| unsafe {
            bindings::ib_init_ah_from_mcmember(device, port, &mut record, netdev, kind, attributes)
        })
    }

    fn new(
        pd: &Arc<Pd>,
        qpn: u32,
        describe: impl FnOnce(*mut bindings::ib_device, u32, &mut bindings::rdma_ah_attr) -> c_int,
    ) -> Result<Arc<Self>> {
        let mut attributes: bindings::rdma_ah_attr = pin_init::zeroed();
        to_result(describe(
            pd.device().as_raw(),
            pd.port.number(),
            &mut attributes,
        ))?;
        // SAFETY: The domain is live. The attributes are filled in, and are released once.
        let ah = from_err_ptr(unsafe {
            let flags = bindings::rdma_create_ah_flags_RDMA_CREATE_AH_SLEEPABLE;
            let ah = bindings::rdma_create_ah(pd.raw, &mut attributes, flags);
            bindings::rdma_destroy_ah_attr(&mut attributes);
            ah
        })?;
        let pd = pd.clone();
        Ok(Arc::new(Self { ah, qpn, pd }, GFP_KERNEL)?)
    }
}

impl Drop for UdDest {
    fn drop(&mut self) {
        // SAFETY: The handle is live, and each send that named it held a reference to `self`.
        unsafe { bindings::rdma_destroy_ah_user(self.ah, 0, ptr::null_mut()) };
    }
}
