// SPDX-License-Identifier: GPL-2.0

//! The receive state that NAPI shares with the worker: [`RcRx`] for each connection that a peer has
//! opened, and [`OwnRq`] for each receive queue other than the SRQ.

use crate::datapath::RecvCq;
use ipoib_proto::wire::Features;
use kernel::sync::{atomic::Relaxed, Arc};
use rdma::QpKey;
use sync_ext::{InlineAtomic, Keyed, Notify};

/// NAPI's state for one connection that a peer has opened. The worker reads its packet count to
/// tell whether the QP is receiving.
///
/// The control path's `RxQp` creates it and adds it to `Datapath::rc_rxs`, where NAPI finds it
/// under RCU. It needs no lock, because only the NAPI poll of the connection's lane writes to it.
pub(crate) struct RcRx {
    qp: QpKey,
    /// The extensions that both ends have agreed on.
    pub(crate) features: Features,
    /// Has the worker visit the connection.
    waker: Arc<dyn Notify>,
    /// How many packets the QP has received.
    packets: InlineAtomic<u64>,
}

impl RcRx {
    pub(crate) fn new(qp: QpKey, features: Features, waker: Arc<dyn Notify>) -> Self {
        Self {
            qp,
            features,
            waker,
            packets: InlineAtomic::new(0),
        }
    }

    /// Counts a received packet. The first packet also wakes the worker, which may have to
    /// establish the connection because the RTU has not arrived.
    #[inline]
    pub(super) fn note_packet(&self) {
        let before = self.packets();
        self.packets.store(before.wrapping_add(1), Relaxed);
        if before == 0 {
            self.waker.notify();
        }
    }

    #[inline]
    pub(crate) fn packets(&self) -> u64 {
        self.packets.load(Relaxed)
    }
}

impl Keyed for RcRx {
    type Key = QpKey;

    #[inline]
    fn key(&self) -> &QpKey {
        &self.qp
    }

    #[inline]
    fn hash_input(qp: &QpKey) -> [u32; 3] {
        [qp.get() as u32, (qp.get() >> u32::BITS) as u32, 0]
    }
}

/// A receive queue that belongs to one QP: the UD QP, or an RC QP on an adapter with no SRQ.
///
/// The `Datapath` owns the UD QP's. An RC QP's is owned by the control path's `RxQp`, which
/// publishes it under RCU in its lane's `own_rqs`. NAPI sets `was_flushed` and the worker reads it,
/// with no lock.
pub(crate) struct OwnRq {
    pub(crate) recv_cq: RecvCq,
    /// A receive has completed with a flush error. Not every QP error raises an asynchronous event,
    /// so this may be the only sign of one.
    pub(super) was_flushed: InlineAtomic<bool>,
}

impl OwnRq {
    pub(crate) fn new(recv_cq: RecvCq) -> Self {
        Self {
            recv_cq,
            was_flushed: InlineAtomic::new(false),
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.was_flushed.load(Relaxed) || self.recv_cq.has_failed()
    }
}
