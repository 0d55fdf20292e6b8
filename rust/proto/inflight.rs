// SPDX-License-Identifier: GPL-2.0

//! How many packets a send queue may have in flight.
//!
//! Packets in a send queue are out of the qdisc's reach, so the queue should hold only enough of
//! them to keep the path busy. Byte queue limits would do that for a whole transmit queue, but then
//! one dead peer's bytes would stop it for all. So each send queue has a limit of its own, which
//! follows the time that its sends take to complete.
//!
//! A long completion time may be queueing, which fewer packets cure, or distance, which they do
//! not. To tell the two apart, the limit is cut, and is put back if the time does not fall.

use crate::Micros;

/// The lowest limit: one packet on the wire, and the next one ready.
pub const LEAST: u32 = 2;

/// The queueing delay that is aimed at, beside an eighth of the path's own delay.
const TARGET: Micros = 1000;

/// The samples after which a path with a long delay is tested again. Other traffic may have made it
/// look longer than it is.
const TRIAL_INTERVAL: u32 = 32;

/// The time that one send took to complete, and how many were in flight when it was posted.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The sends in flight, including this one.
    pub in_flight: u32,
    /// The time from its post to its completion.
    pub delay: Micros,
}

/// The limit of one send queue. The driver's `TxRing` owns it, under that ring's lock.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    packets: u32,
    depth: u32,
    /// The path's delay without queueing, as far as it is known.
    base: Option<Micros>,
    /// The delay of the latest sample since the queue was idle.
    latest: Micros,
    /// While a cut is on trial: the sample that led to it, and the limit before it.
    trial: Option<(Sample, u32)>,
    samples_since_trial: u32,
    has_had_trial: bool,
}

impl Limit {
    /// The limit of a queue with `depth` entries, which may all be used at first.
    pub const fn new(depth: u32) -> Self {
        Self {
            packets: depth,
            depth,
            base: None,
            latest: 0,
            trial: None,
            samples_since_trial: 0,
            has_had_trial: false,
        }
    }

    /// The most packets that may be in flight.
    #[inline]
    pub const fn packets(&self) -> u32 {
        self.packets
    }

    /// Whether fewer packets may be in flight than the queue has entries.
    pub const fn is_cut(&self) -> bool {
        self.packets < self.depth
    }

    /// The limit, or what it was before a cut that is on trial.
    pub fn settled_packets(&self) -> u32 {
        self.trial.map_or(self.packets, |(_, before)| before)
    }

    /// How long a send may be expected to take.
    pub fn round_trip(&self) -> Micros {
        self.base.unwrap_or(0).max(self.latest)
    }

    /// Gives a first estimate of the path's delay. The first sample lowers it if it is too high.
    pub fn assume(&mut self, round_trip: Micros) {
        self.base = Some(round_trip);
    }

    /// Forgets the load, since the queue has gone idle.
    pub fn reset(&mut self) {
        (self.packets, self.latest, self.trial) = (self.depth, 0, None);
    }

    /// Adjusts the limit. The send must have been posted after the previous sample was recorded.
    pub fn record(&mut self, sample: Sample) {
        let old_base = self.base.unwrap_or(sample.delay);
        let base = old_base.min(sample.delay);
        (self.base, self.latest) = (Some(base), sample.delay);
        self.samples_since_trial = self.samples_since_trial.saturating_add(1);

        if let Some((before, packets)) = self.trial.take() {
            let had_fewer =
                sample.in_flight <= before.in_flight.saturating_sub(before.in_flight / 4);
            if had_fewer && sample.delay >= before.delay.saturating_sub(before.delay / 8) {
                (self.base, self.packets) = (Some(sample.delay), packets);
                return;
            }
            if base < old_base.saturating_sub(old_base / 8) {
                self.samples_since_trial = TRIAL_INTERVAL;
            }
        }

        let aim = base.saturating_add(base / 8).saturating_add(TARGET);
        let tolerated = base.saturating_add(base / 2).saturating_add(3 * TARGET);
        let fitting = aim.saturating_mul(sample.in_flight.into());
        let fitting = fitting.checked_div(sample.delay).unwrap_or(fitting);
        let fitting = u32::try_from(fitting).unwrap_or(u32::MAX);
        let can_cut = sample.in_flight > LEAST;
        // The first estimate may include a whole ring of queueing, so it is tested early.
        let is_trial_due = self.samples_since_trial >= TRIAL_INTERVAL
            || (!self.has_had_trial && sample.in_flight >= self.packets);
        if sample.delay > tolerated && can_cut {
            self.cut(fitting, sample);
        } else if sample.delay > aim && !can_cut {
            self.base = Some(sample.delay);
        } else if base > 3 * TARGET && can_cut && is_trial_due {
            self.has_had_trial = true;
            let delay = base;
            self.cut(sample.in_flight / 2, Sample { delay, ..sample });
        } else {
            // A small limit would never grow if `fitting` were always rounded down.
            let is_unqueued = sample.delay <= aim.saturating_sub(TARGET);
            let fitting = fitting.max(sample.in_flight.saturating_add(is_unqueued.into()));
            let most = self.packets.saturating_mul(2).min(self.depth);
            self.packets = self.packets.max(fitting.min(most));
        }
    }

    fn cut(&mut self, packets: u32, cause: Sample) {
        (self.trial, self.samples_since_trial) = (Some((cause, self.packets)), 0);
        self.packets = packets.max(LEAST).min(self.depth);
    }
}
