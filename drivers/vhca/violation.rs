// SPDX-License-Identifier: GPL-2.0

//! Breaches of the verbs contract by a consumer.

use kernel::{fmt, prelude::*};
use rdma_provider::Fault;
use sync_ext::RateLimit;

macro_rules! violations {
    ($($variant:ident: $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Violation {
            $($variant,)*
        }

        const NAMES: &[&str] = &[$($name,)*];
    };
}

violations! {
    SendBeforeRts: "send_before_rts",
    RecvInReset: "recv_in_reset",
    RecvOnSrqQp: "recv_on_srq_qp",
    SendQueueFull: "send_queue_full",
    RecvQueueFull: "recv_queue_full",
    TooManySges: "too_many_sges",
    BadRequest: "bad_request",
    BadOffload: "bad_offload",
    BadLkey: "bad_lkey",
    BadAddress: "bad_address",
    BadRegistration: "bad_registration",
    OversizedSend: "oversized_send",
    OversizedInline: "oversized_inline",
    DeadAh: "dead_ah",
    BadModify: "bad_modify",
    CqOverrun: "cq_overrun",
    LeakedObject: "leaked_object",
}

impl Violation {
    /// The violation behind a memory fault. A receive buffer's owner cannot help a long message.
    pub(crate) fn of_fault(fault: Fault) -> Option<Self> {
        match fault {
            Fault::Lkey => Some(Self::BadLkey),
            Fault::Address => Some(Self::BadAddress),
            Fault::Length => None,
        }
    }

    /// What a verb that is refused for this reason returns.
    pub(crate) fn error(self) -> Error {
        match self {
            Self::SendQueueFull | Self::RecvQueueFull | Self::OversizedInline => ENOMEM,
            _ => EINVAL,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Violations([u64; NAMES.len()]);

impl Violations {
    pub(crate) fn add(&mut self, kind: Violation, count: u64) {
        self.0[kind as usize] += count;
    }

    #[cfg(CONFIG_KUNIT = "y")]
    pub(crate) fn get(&self, kind: Violation) -> u64 {
        self.0[kind as usize]
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "total {}", self.total())?;
        (NAMES.iter().zip(self.0)).try_for_each(|(name, count)| writeln!(f, "{name} {count}"))
    }
}

/// A whole fabric's violations.
pub(crate) struct Record {
    pub(crate) counts: Violations,
    log: RateLimit,
}

impl Record {
    pub(crate) fn new(log: RateLimit) -> Self {
        Self {
            counts: Violations::default(),
            log,
        }
    }

    pub(crate) fn add(
        &mut self,
        adapter: u16,
        kind: Violation,
        count: u64,
        of: fmt::Arguments<'_>,
    ) {
        self.counts.add(kind, count);
        if self.log.allow() {
            pr_err!(
                "violation on vhca{}: {}: {}\n",
                adapter,
                NAMES[kind as usize],
                of
            );
        }
    }
}
