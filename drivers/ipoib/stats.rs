// SPDX-License-Identifier: GPL-2.0

//! An interface's counters.

use crate::params::MAX_LANES;
use kernel::{
    error::{code::ENOMEM, Error},
    sync::atomic::Relaxed,
};
use net::{DropReason, QueueCounters, Skb};
use sync_ext::InlineAtomic;

macro_rules! counters {
    ($($counter:ident = $name:literal,)*) => {
        /// An event that is rare or off the fast path, with a counter in `ethtool -S`.
        /// `Documentation/diagnostics.md` says what each counter means.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Counter {
            $($counter,)*
        }

        const COUNTERS: &[(&str, Counter)] = &[$(($name, Counter::$counter),)*];
    };
}

counters! {
    DropMalformed = "tx_drop_malformed",
    DropProtocol = "tx_drop_protocol",
    DropLinkDown = "tx_drop_link_down",
    DropNoMemory = "tx_drop_no_memory",
    DropQueueFull = "tx_drop_queue_full",
    DropExpired = "tx_drop_expired",
    DropUnreachable = "tx_drop_unreachable",
    DropTooBig = "tx_drop_too_big",
    DropTableFull = "tx_drop_table_full",
    PostError = "tx_error_post",
    SendError = "tx_error_completion",
    ReceiveNoMemory = "rx_drop_no_memory",
    ReceiveLengthError = "rx_error_length",
    ReceiveError = "rx_error_completion",
    Requeued = "tx_requeued",
    UdFallback = "tx_ud_fallback",
    Split = "tx_split",
    Opened = "cm_opened",
    Accepted = "cm_accepted",
    EstablishedByData = "cm_established_by_data",
    Refused = "cm_refused",
    Rejected = "cm_rejected",
    Evicted = "cm_evicted",
    ConnectionFailed = "cm_failed",
    RetryError = "rc_retry_errors",
    RnrError = "rc_rnr_errors",
    PathFailure = "sa_path_failures",
    JoinFailure = "sa_join_failures",
    Restart = "restarts",
    CqError = "cq_errors",
    UdRecovery = "ud_send_recoveries",
    TxTimeout = "tx_timeouts",
    SrqLow = "srq_low_events",
    RefillFailure = "refill_failures",
    DrainTimeout = "drain_timeouts",
    LaneShared = "cm_shared_lanes",
    Fragments = "tx_fragments",
    ReceiveLinkDown = "rx_drop_link_down",
    OwnMulticast = "rx_own_multicast",
    DropLate = "tx_drop_late",
    GsoSent = "tx_gso_messages",
    GsoSegmented = "tx_gso_segmented",
    GsoReceived = "rx_gso_messages",
    GsoSegmentedOnReceipt = "rx_gso_segmented",
    GsoMalformed = "rx_error_gso_header",
    GsoChecksum = "rx_error_gso_checksum",
}

impl Counter {
    /// Frees an skb that is dropped for this cause, giving the closest of the kernel's drop
    /// reasons. Returns the cause, which the caller or a function further up must count.
    #[cold]
    #[must_use]
    pub(crate) fn discard(self, skb: Skb) -> Self {
        skb.free_reason(match self {
            Self::DropMalformed => DropReason::DevHdr,
            Self::DropProtocol => DropReason::UnhandledProto,
            Self::DropNoMemory => DropReason::NoMem,
            Self::DropQueueFull | Self::DropLate => DropReason::FullRing,
            Self::DropExpired => DropReason::NeighFailed,
            Self::DropUnreachable => DropReason::NoTxTarget,
            Self::DropTooBig => DropReason::PktTooBig,
            Self::DropTableFull => DropReason::NeighCreateFail,
            _ => DropReason::DevReady,
        });
        self
    }
}

/// The cause of a drop, for a failure to change an outgoing skb.
impl From<Error> for Counter {
    fn from(error: Error) -> Self {
        match error {
            ENOMEM => Self::DropNoMemory,
            _ => Self::DropMalformed,
        }
    }
}

/// Like `?`, for a `$step` that only borrows `$skb`. If the step fails, the skb is freed with
/// [`Counter::discard`] before the error is returned.
macro_rules! or_discard {
    ($step:expr, $skb:expr) => {
        match $step {
            Ok(value) => value,
            Err(cause) => return Err($crate::stats::Counter::discard(cause, $skb)),
        }
    };
}
pub(crate) use or_discard;

/// One lane's packet and byte counts in one direction, on a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
struct LaneCounters {
    /// Each message counts as one packet here.
    all: QueueCounters,
    multicast: QueueCounters,
    /// The further segments of GSO packets, and the bytes of the headers that they repeat.
    segments: QueueCounters,
}

impl LaneCounters {
    fn add_segments(&self, segments: u32, headers_len: u32) {
        let further = segments.saturating_sub(1);
        self.segments
            .add_many(further, further.saturating_mul(headers_len));
    }

    /// The counts as they would be if each segment had crossed by itself.
    fn read(&self) -> net::QueueStats {
        let (all, segments) = (self.all.read(), self.segments.read());
        net::QueueStats {
            packets: all.packets.wrapping_add(segments.packets),
            bytes: all.bytes.wrapping_add(segments.bytes),
        }
    }
}

fn read_lane(lanes: &[LaneCounters], lane: u16) -> net::QueueStats {
    let counters = lanes.get(usize::from(lane));
    counters.map(LaneCounters::read).unwrap_or_default()
}

/// An interface's counters. Its `Shared` owns them, and readers take no lock.
pub(crate) struct Stats {
    /// Written under each lane's transmit lock.
    sent: [LaneCounters; MAX_LANES],
    /// Written by each lane's NAPI.
    received: [LaneCounters; MAX_LANES],
    /// One atomic count for each [`Counter`], written from any context.
    counters: [InlineAtomic<u64>; COUNTERS.len()],
}

impl Stats {
    /// The number of entries that [`Stats::named`] gives.
    pub(crate) const NAMED: usize = 8 + COUNTERS.len();

    pub(crate) fn zero() -> Self {
        Self {
            sent: Default::default(),
            received: Default::default(),
            counters: [const { InlineAtomic::new(0) }; COUNTERS.len()],
        }
    }

    #[inline]
    pub(crate) fn count_sent(&self, lane: u16, bytes: u32) {
        if let Some(counters) = self.sent.get(usize::from(lane)) {
            counters.all.add(bytes);
        }
    }

    #[inline]
    pub(crate) fn count_received(&self, lane: u16, packets: u32, bytes: usize) {
        if let Some(counters) = self.received.get(usize::from(lane)) {
            counters.all.add_many(packets, bytes as u32);
        }
    }

    /// Completes [`Stats::count_received`] for a multicast packet.
    pub(crate) fn count_multicast(&self, lane: u16, bytes: usize) {
        if let Some(counters) = self.received.get(usize::from(lane)) {
            counters.multicast.add(bytes as u32);
        }
    }

    /// Completes [`Stats::count_sent`] for a GSO packet.
    pub(crate) fn count_sent_segments(&self, lane: u16, segments: u32, headers_len: u32) {
        if let Some(counters) = self.sent.get(usize::from(lane)) {
            counters.add_segments(segments, headers_len);
        }
    }

    /// Completes [`Stats::count_received`] for a GSO packet.
    pub(crate) fn count_received_segments(&self, lane: u16, segments: u32, headers_len: u32) {
        if let Some(counters) = self.received.get(usize::from(lane)) {
            counters.add_segments(segments, headers_len);
        }
    }

    /// What a lane has received, in messages. Those cause its interrupts.
    pub(crate) fn messages_received_by(&self, lane: u16) -> net::QueueStats {
        let counters = self.received.get(usize::from(lane));
        counters.map(|lane| lane.all.read()).unwrap_or_default()
    }

    pub(crate) fn received_by(&self, lane: u16) -> net::QueueStats {
        read_lane(&self.received, lane)
    }

    pub(crate) fn sent_by(&self, lane: u16) -> net::QueueStats {
        read_lane(&self.sent, lane)
    }

    #[cold]
    pub(crate) fn count_drop(&self, cause: Counter, skb: Skb) {
        self.count(cause.discard(skb));
    }

    #[cold]
    pub(crate) fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        if let Some(count) = self.counters.get(counter as usize) {
            count.add(amount, Relaxed);
        }
    }

    fn get(&self, counter: Counter) -> u64 {
        self.sum(counter, counter)
    }

    /// The sum of the counters from `first` to `last`.
    fn sum(&self, first: Counter, last: Counter) -> u64 {
        let counts = self.counters.get(first as usize..=last as usize);
        total(counts.unwrap_or_default(), |count| count.load(Relaxed))
    }

    /// The totals for `ndo_get_stats64`.
    pub(crate) fn summary(&self) -> net::LinkStats64 {
        net::LinkStats64 {
            rx_packets: total(&self.received, |lane| lane.read().packets),
            tx_packets: total(&self.sent, |lane| lane.read().packets),
            rx_bytes: total(&self.received, |lane| lane.read().bytes),
            tx_bytes: total(&self.sent, |lane| lane.read().bytes),
            rx_errors: self
                .sum(Counter::ReceiveLengthError, Counter::ReceiveError)
                .wrapping_add(self.sum(Counter::GsoMalformed, Counter::GsoChecksum)),
            tx_errors: self.sum(Counter::PostError, Counter::SendError),
            rx_dropped: self
                .get(Counter::ReceiveNoMemory)
                .wrapping_add(self.get(Counter::ReceiveLinkDown)),
            tx_dropped: self
                .sum(Counter::DropMalformed, Counter::DropTableFull)
                .wrapping_add(self.get(Counter::DropLate)),
            multicast: total(&self.received, |lane| lane.multicast.read().packets),
        }
    }

    /// The names and values for `ethtool -S`. The counters that `ib_ipoib` also has come first, in
    /// the order that it uses.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        let summary = self.summary();
        let standard = [
            ("rx_packets", summary.rx_packets),
            ("tx_packets", summary.tx_packets),
            ("rx_bytes", summary.rx_bytes),
            ("tx_bytes", summary.tx_bytes),
            ("tx_errors", summary.tx_errors),
            ("rx_dropped", summary.rx_dropped),
            ("tx_dropped", summary.tx_dropped),
            ("multicast", summary.multicast),
        ];
        let own = COUNTERS.iter();
        standard
            .into_iter()
            .chain(own.map(|&(name, counter)| (name, self.get(counter))))
    }
}

fn total<T>(parts: &[T], read: impl Fn(&T) -> u64) -> u64 {
    parts.iter().map(read).fold(0, u64::wrapping_add)
}
