// SPDX-License-Identifier: GPL-2.0

//! Judging a connection by how long its sends have gone without a completion.
//!
//! The packet path does not read the clock. It counts reap ticks, in which the driver's worker
//! polls the send CQs every [`REAP_INTERVAL`] while any send is outstanding. A tick is silent if it
//! finds sends outstanding, and the count restarts at each completion. A far peer is silent for a
//! round trip even when all is well, so the first ticks of its silence do not count.

use crate::{budget::Progress, failure::Failure, machine::outgoing::PATIENCE, Micros, Millis};

/// The time between reap ticks, and so the longest that a send completion goes unseen.
pub const REAP_INTERVAL: Millis = 50;

/// From this many silent ticks on, the peer counts as stuck.
const STALL_TICKS: u32 = 2;

/// The silent ticks that end a connection on probation. The adapter's own retries would take 2 s.
const PROBATION_TICKS: u32 = 4;

/// The silent ticks that end any connection, in case the adapter never gives up.
const DEAD_TICKS: u32 = (PATIENCE / REAP_INTERVAL) as u32;

/// The verdict on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// No send is outstanding.
    Idle,
    /// Sends are outstanding, and may yet complete.
    Busy,
    /// The connection must be closed.
    Failed(Failure),
}

/// A snapshot of the counters of a connection's send queue.
#[derive(Clone, Copy, Debug)]
pub struct Sends {
    /// The sends that have succeeded.
    pub delivered: u64,
    /// The sends that have not completed.
    pub outstanding: u32,
    /// The reap ticks that have found sends outstanding since the last completion, less the
    /// [`expected_ticks`].
    pub silent_ticks: u32,
    /// Why the QP is in error, if it is.
    pub failure: Option<Failure>,
}

/// The silent ticks that a path with this round trip explains.
pub fn expected_ticks(round_trip: Micros) -> u32 {
    let ticks = round_trip.saturating_add(round_trip / 4) / (REAP_INTERVAL * 1000);
    ticks.min((DEAD_TICKS / 2).into()) as u32
}

/// Whether a connection has been silent for too long to keep a transmit queue stopped, however far
/// its peer is. `ticks` includes the [`expected_ticks`]. Others then wait for at most 250 ms.
pub const fn has_held_queue_too_long(ticks: u32) -> bool {
    ticks >= 4
}

/// The QP's least ACK timeout for a path with this round trip, as the exponent in 4.096 µs × 2^n.
/// It is at least twice the round trip, but at most 537 ms: a slow REP may only mean a busy peer,
/// and the timeout lasts as long as the connection.
pub fn least_ack_timeout(round_trip: Micros) -> u8 {
    (Micros::BITS.saturating_sub((round_trip / 2).leading_zeros())).min(17) as u8
}

/// Whether a connection with this many silent ticks is stalled, so that its packets should no
/// longer hold up their sockets.
#[inline]
pub fn is_stalled(silent_ticks: u32) -> bool {
    silent_ticks >= STALL_TICKS
}

/// The history that judging one connection needs, as counts of delivered sends. The driver's `RcTx`
/// owns it, under the lane's transmit lock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Monitor {
    when_put_on_probation: Option<u64>,
    when_last_idle: u64,
}

impl Monitor {
    /// Gives the connection less time to deliver its next packet, because its peer may have
    /// restarted or moved.
    pub fn put_on_probation(&mut self, delivered: u64) {
        self.when_put_on_probation = Some(delivered);
    }

    /// Notes that a reap tick has found nothing outstanding.
    #[inline]
    pub fn note_idle(&mut self, delivered: u64) {
        self.when_last_idle = delivered;
    }

    /// Classifies the connection by whether it has delivered a packet since it was last idle, which
    /// shows that its peer is alive.
    pub fn progress(&self, delivered: u64) -> Progress {
        match delivered == self.when_last_idle {
            true => Progress::Connected,
            false => Progress::Delivering,
        }
    }

    /// Judges the connection by its send queue's counters.
    #[inline]
    pub fn health(&self, sends: &Sends) -> Health {
        let is_on_probation = self.when_put_on_probation == Some(sends.delivered);
        match (sends.failure, sends.silent_ticks) {
            (Some(failure), _) => Health::Failed(failure),
            (_, silence) if silence > DEAD_TICKS => Health::Failed(Failure::QueueFailed),
            (_, PROBATION_TICKS..) if is_on_probation => Health::Failed(Failure::Forgotten),
            _ if sends.outstanding == 0 => Health::Idle,
            _ => Health::Busy,
        }
    }
}
