// SPDX-License-Identifier: GPL-2.0

//! What can go wrong with a path, a connection or a join, in the words of debugfs and the traces.

use rdma::{cm::Reject, WcStatus};

/// `Documentation/diagnostics.md` says what each means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    SaRefused,
    SaSilent,
    BadReply,
    NoListener,
    Stale,
    PeerFull,
    Rejected,
    NoAnswer,
    RetriesExceeded,
    RnrRetriesExceeded,
    QueueFailed,
    Forgotten,
    OwnLimit,
    LocalError,
}

impl Failure {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::SaRefused => "sa-refused",
            Self::SaSilent => "sa-silent",
            Self::BadReply => "bad-reply",
            Self::NoListener => "no-listener",
            Self::Stale => "stale",
            Self::PeerFull => "peer-full",
            Self::Rejected => "rejected",
            Self::NoAnswer => "no-answer",
            Self::RetriesExceeded => "retries-exceeded",
            Self::RnrRetriesExceeded => "rnr-retries-exceeded",
            Self::QueueFailed => "queue-failed",
            Self::Forgotten => "forgotten",
            Self::OwnLimit => "own-limit",
            Self::LocalError => "local-error",
        }
    }

    /// Whether one of the two ends has said no to a connection.
    pub(super) fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::BadReply
                | Self::NoListener
                | Self::Stale
                | Self::PeerFull
                | Self::Rejected
                | Self::OwnLimit
        )
    }

    pub(super) fn of_reject(reason: Reject) -> Self {
        match reason {
            Reject::INVALID_SERVICE_ID => Self::NoListener,
            Reject::STALE => Self::Stale,
            Reject::NO_RESOURCES => Self::PeerFull,
            _ => Self::Rejected,
        }
    }

    pub(super) fn of_send(status: Option<WcStatus>) -> Self {
        match status {
            Some(WcStatus::RetryExcErr) => Self::RetriesExceeded,
            Some(WcStatus::RnrRetryExcErr) => Self::RnrRetriesExceeded,
            _ => Self::QueueFailed,
        }
    }
}

/// Why an interface has no carrier. `Documentation/troubleshooting.md` says what to do about each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoCarrier {
    AdapterFailed,
    InterfaceDown,
    PortDown,
    NoSubnetManager,
    NoPkey,
    NoGid,
    NoBroadcastGroup,
    Mismatch,
    JoinRefused,
    Joining,
}

impl NoCarrier {
    /// The text of `link_state_reason`. With a carrier there is no reason.
    pub(crate) fn name(reason: Option<Self>) -> &'static str {
        let Some(reason) = reason else {
            return "none";
        };
        match reason {
            Self::AdapterFailed => "adapter failed",
            Self::InterfaceDown => "interface down",
            Self::PortDown => "port down",
            Self::NoSubnetManager => "no SM",
            Self::NoPkey => "P_Key not on the port",
            Self::NoGid => "GID not on the port",
            Self::NoBroadcastGroup => "no broadcast group",
            Self::Mismatch => "rate or MTU mismatch",
            Self::JoinRefused => "join refused",
            Self::Joining => "joining",
        }
    }
}
