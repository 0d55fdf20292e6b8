// SPDX-License-Identifier: GPL-2.0

//! What NAPI tells the worker about the connections that peers have opened.

use super::Receiver;
use kernel::sync::atomic::{AtomicFlag, Full, Relaxed};
use rdma::QpKey;
use sync_ext::{Keyed, Notify};

/// Whether a queue pair is receiving.
pub(crate) struct Inlet {
    qp: QpKey,
    /// Both ends have agreed that checksums may stay unfinished.
    pub(crate) leaves_checksums: bool,
    has_received: AtomicFlag,
    /// No packet has come yet, and the first may have to establish the connection.
    is_new: AtomicFlag,
}

impl Inlet {
    pub(crate) fn new(qp: QpKey, leaves_checksums: bool) -> Self {
        Self {
            qp,
            leaves_checksums,
            has_received: AtomicFlag::new(false),
            is_new: AtomicFlag::new(true),
        }
    }

    pub(super) fn note_packet(&self, worker: &dyn Notify) {
        self.has_received.store(true, Relaxed);
        if self.is_new.load(Relaxed) && self.is_new.xchg(false, Full) {
            worker.notify();
        }
    }

    /// Whether a packet has come since the last call.
    pub(crate) fn take_activity(&self) -> bool {
        self.has_received.load(Relaxed) && self.has_received.xchg(false, Full)
    }
}

impl Keyed for Inlet {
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
pub(crate) struct OwnReceiver {
    pub(crate) receiver: Receiver,
    /// Not every error raises an event, so a flushed receive may be the only sign of one.
    pub(super) was_flushed: AtomicFlag,
}

impl OwnReceiver {
    pub(crate) fn new(receiver: Receiver) -> Self {
        Self {
            receiver,
            was_flushed: AtomicFlag::new(false),
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.was_flushed.load(Relaxed) || self.receiver.has_failed()
    }
}
