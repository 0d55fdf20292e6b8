// SPDX-License-Identifier: GPL-2.0

//! What NAPI tells the worker about the connections that peers have opened.

use crate::datapath::RecvCq;
use kernel::sync::atomic::Relaxed;
use rdma::QpKey;
use sync_ext::{InlineAtomic, Keyed, Notify};

/// Whether a queue pair is receiving.
pub(crate) struct RcRx {
    qp: QpKey,
    /// Both ends have agreed that checksums may stay unfinished.
    pub(crate) leaves_checksums: bool,
    /// Written by its lane's NAPI.
    packets: InlineAtomic<u64>,
}

impl RcRx {
    pub(crate) fn new(qp: QpKey, leaves_checksums: bool) -> Self {
        Self {
            qp,
            leaves_checksums,
            packets: InlineAtomic::new(0),
        }
    }

    /// The worker is told of the first, which may have to establish the connection.
    #[inline]
    pub(super) fn note_packet(&self, worker: &impl Notify) {
        let before = self.packets();
        self.packets.store(before.wrapping_add(1), Relaxed);
        if before == 0 {
            worker.notify();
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

/// A receive queue that belongs to one queue pair: the UD one, or any on an adapter with no SRQ.
pub(crate) struct OwnRq {
    pub(crate) recv_cq: RecvCq,
    /// Not every error raises an event, so a flushed receive may be the only sign of one.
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
