// SPDX-License-Identifier: GPL-2.0

//! What can go wrong with a path, a connection or a join.

/// Why a path query, a connection or a join has failed. `Documentation/diagnostics.md` tells
/// operators what each means. Netlink numbers the variants in this order, so new ones go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A working SA has refused the path query or the join.
    SaRefused,
    /// The SA has not answered.
    SaSilent,
    /// The SA's record or the peer's REP made no sense.
    BadReply,
    /// The peer listens on no such service ID.
    NoListener,
    /// The peer remembers an earlier connection from the same QP number.
    Stale,
    /// The peer has no room for another connection.
    PeerFull,
    /// The peer has sent a REJ for another reason.
    Rejected,
    /// The peer has not answered the REQ.
    NoAnswer,
    /// The peer has not acknowledged a send.
    RetriesExceeded,
    /// The peer has had no receive buffer for too long.
    RnrRetriesExceeded,
    /// The QP has failed for another reason, or its sends do not complete.
    QueueFailed,
    /// The connection completed no send while on probation, so the peer has probably forgotten it.
    Forgotten,
    /// We have no room for another connection.
    OwnLimit,
    /// A call on this host has failed.
    LocalError,
}

impl Failure {
    /// The failure's name in debugfs and in the tracepoints.
    pub fn name(self) -> &'static str {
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

    /// Whether one of the two ends has refused the connection.
    pub fn is_refusal(self) -> bool {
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
}
