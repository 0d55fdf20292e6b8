// SPDX-License-Identifier: GPL-2.0

//! What can go wrong with a path, a connection or a join, in the words of debugfs and the traces.

use rdma::{cm::Reject, WcStatus};

/// `Documentation/diagnostics.md` says what each means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trouble {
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

impl Trouble {
    pub(super) fn name(self) -> &'static str {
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
