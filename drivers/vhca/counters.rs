// SPDX-License-Identifier: GPL-2.0

//! The counts that debugfs shows.

use kernel::fmt;

/// Something that shows as `name value` lines.
pub(crate) trait Count {
    fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

impl Count for u64 {
    fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{name} {self}")
    }
}

/// Adds to a count that every message touches, without the check for overflow.
#[inline(always)]
pub(crate) fn count(total: &mut u64, more: u64) {
    *total = total.wrapping_add(more);
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) {
        count(&mut self.packets, 1);
        count(&mut self.bytes, bytes as u64);
    }
}

impl Count for Traffic {
    fn show(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{name}_packets {}", self.packets)?;
        writeln!(f, "{name}_bytes {}", self.bytes)
    }
}

/// Defines a structure that shows each field under its own name.
macro_rules! counts {
    ($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Default)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type,)*
        }

        impl $name {
            pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(self.$field.show(stringify!($field), f)?;)*
                Ok(())
            }
        }
    };
}

counts! {
    /// What has happened on a port.
    struct PortCounters {
        ud_tx: Traffic,
        ud_rx: Traffic,
        mcast_tx: Traffic,
        mcast_rx: Traffic,
        rc_tx: Traffic,
        rc_rx: Traffic,
        rdma_read: Traffic,
        rdma_write: Traffic,
        rdma_refused: u64,
        registrations: u64,
        invalidations: u64,
        mad_tx: Traffic,
        mad_rx: Traffic,
        csum_inserted: u64,
        csum_ignored: u64,
        csum_verified: u64,
        lso_sends: u64,
        lso_segments: u64,
        send_doorbells: u64,
        send_wrs: u64,
        send_wrs_signaled: u64,
        send_wrs_inline: u64,
        send_sges: u64,
        recv_doorbells: u64,
        recv_wrs: u64,
        send_completions: u64,
        recv_completions: u64,
        interrupts: u64,
        tx: crate::faults::SentMads,
        comm_est_events: u64,
        last_wqe_events: u64,
        rnr_naks_sent: u64,
        rnr_naks_received: u64,
        sequence_naks_sent: u64,
        ack_timeouts: u64,
        retry_exceeded: u64,
        rnr_retry_exceeded: u64,
        drop_no_buffer: u64,
        drop_no_qp: u64,
        drop_pkey: u64,
        drop_qkey: u64,
        drop_psn: u64,
        drop_no_route: u64,
    }
}

counts! {
    /// What an adapter's consumers hold.
    struct Objects {
        qp_ud: u64,
        qp_rc: u64,
        qp_mad: u64,
        qp_remote_access: u64,
        pd: u64,
        cq: u64,
        srq: u64,
        ah: u64,
        mr: u64,
        mr_registered: u64,
        srq_capacity: u64,
        srq_receives: u64,
        mcast_attachments: u64,
    }
}
