// SPDX-License-Identifier: GPL-2.0

//! What becomes of packets for a connection whose send queue is full.
//!
//! A qdisc works only while its transmit queue is stopped, but that stops every destination on the
//! queue. So the queue is stopped only while no other destination could use it ([`Sharing`]).
//! Otherwise the packets wait in the driver, where flows take turns ([`RoundRobin`]) and old
//! packets are dropped.

use crate::{
    wire::{IPV4, IPV6},
    Micros, Millis,
};

/// How long a packet may wait for a full send queue, unless its socket is held back by it.
pub const MAX_WAIT: Millis = 100;

/// How long a destination counts as a user of the transmit queue after its last packet. This covers
/// a ping's default interval.
pub const ACTIVE_TIME: Millis = 1500;

/// How soon a transmit queue is woken if [`FullRing::wakes_early`].
pub const EARLY_WAKE: Millis = 5;

/// The most packets that the stack makes of one GSO packet, at a usual MTU.
const BATCH: u32 = 64;

/// The number of queues over which one connection's waiting flows are spread.
pub const FLOW_QUEUES: usize = 32;

/// The queue that is served before all others.
pub const URGENT_QUEUE: usize = 0;

/// ICMP has a queue of its own, so that it never shares one with a bulk flow by chance.
const ICMP_QUEUE: usize = 1;

/// `TC_PRIO_CONTROL`.
pub const CONTROL_PRIORITY: u32 = 7;

/// `TC_PRIO_INTERACTIVE` and `TC_PRIO_CONTROL`, which the default qdiscs with bands put first.
const URGENT_PRIORITIES: [u32; 2] = [6, CONTROL_PRIORITY];

/// Chooses the flow queue for an IP packet with this `skb->priority` and flow hash.
pub fn flow_queue(priority: u32, flow: u32, ether_type: u16, packet: &[u8]) -> usize {
    const HASHED: u64 = FLOW_QUEUES as u64 - 2;
    match (ether_type, packet.get(9), packet.get(6)) {
        _ if URGENT_PRIORITIES.contains(&priority) => URGENT_QUEUE,
        (IPV4, Some(1), _) | (IPV6, _, Some(58)) => ICMP_QUEUE,
        _ => {
            let mixed = u64::from(crate::lane::mix([flow, flow >> 16]));
            ((mixed.wrapping_mul(HASHED) >> u32::BITS) as usize).saturating_add(2)
        }
    }
}

/// Whether a packet for this flow queue may take the entry that a send queue keeps beyond its
/// limit. On a long path it would otherwise wait for up to a round trip.
pub const fn may_use_spare_entry(queue: usize) -> bool {
    queue <= ICMP_QUEUE
}

/// Which of a connection's flow queues have packets, and whose turn is next.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundRobin {
    occupied: u32,
    /// The queue that was served last, not counting the urgent one.
    last: u32,
}

impl RoundRobin {
    /// Whether no queue has packets.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.occupied == 0
    }

    /// Records whether `queue` has packets.
    pub fn set_occupied(&mut self, queue: usize, is_occupied: bool) {
        let bit = 1u32.wrapping_shl(queue as u32);
        self.occupied = (self.occupied & !bit) | if is_occupied { bit } else { 0 };
    }

    /// The queue whose turn it is to send one packet.
    pub fn take_turn(&mut self) -> Option<usize> {
        if self.occupied & (1 << URGENT_QUEUE) != 0 {
            return Some(URGENT_QUEUE);
        }
        let first = self.last.wrapping_add(1) % u32::BITS;
        let distance = self.occupied.rotate_right(first).trailing_zeros();
        self.last = first.wrapping_add(distance) % u32::BITS;
        (!self.is_empty()).then_some(self.last as usize)
    }
}

/// A connection whose send queue is full, as far as that decides when its transmit queue runs.
///
/// On a long path completions come in bursts, up to a round trip apart. An urgent packet in the
/// qdisc must not wait for several of them, so the driver then holds more packets itself.
#[derive(Clone, Copy, Debug)]
pub struct FullRing {
    /// How long a send takes.
    pub round_trip: Micros,
    /// The most sends in flight, leaving aside a cut that is on trial.
    pub limit: u32,
    /// How many packets wait in the driver.
    pub waiting: u32,
}

impl FullRing {
    const fn is_long(self) -> bool {
        self.round_trip > 2_000 * EARLY_WAKE && self.limit >= BATCH / 2
    }

    /// Whether the rest of an `xmit_more` batch is taken before the queue stops. The stack would
    /// otherwise hand it over ahead of anything in the qdisc.
    pub const fn takes_batch(self) -> bool {
        self.is_long() && self.waiting.saturating_sub(self.limit) < BATCH
    }

    /// Whether the stopped queue is woken after [`EARLY_WAKE`], without waiting for a completion.
    pub const fn wakes_early(self) -> bool {
        self.is_long() && self.waiting < self.limit
    }

    /// Whether a reap tick wakes the queue. It does not if the next burst of completions will,
    /// because there is then no room for another whole batch.
    pub const fn wakes_at_tick(self) -> bool {
        self.wakes_early() || !self.takes_batch()
    }

    /// Whether the queue is woken now that `completed` more sends make a total of `delivered`.
    ///
    /// On a long path most of the room is left to [`FullRing::wakes_early`], which spreads the
    /// wake-ups over the round trip. On a short path each wake-up lets one more packet in. With one
    /// for every two that leave, the waiting packets drain, and yet other destinations are soon
    /// noticed.
    pub const fn wakes(self, completed: u64, delivered: u64) -> bool {
        match self.is_long() {
            true => self.waiting < self.limit / 4,
            false => self.waiting == 0 || completed > 1 || (completed == 1 && delivered % 2 == 0),
        }
    }
}

/// The destinations that have lately used one transmit queue and could take more packets. The
/// driver's lane owns it, under its transmit lock. A destination is any number that identifies it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// The latest few of them, each with the time until which it counts.
    ready: [(usize, Millis); 4],
    /// The destination that has stalled while the queue was stopped for it, and the time until
    /// which nobody may stop the queue because of that.
    ban: (usize, Millis),
}

impl Sharing {
    /// Notes that `destination` is in use and has room for a packet.
    pub fn note_ready(&mut self, destination: usize, now: Millis) {
        let entries = self.ready.iter_mut();
        if let Some(entry) =
            entries.min_by_key(|&&mut (other, until)| (other != destination, until))
        {
            *entry = (destination, now.saturating_add(ACTIVE_TIME));
        }
    }

    /// Notes that `destination` has no room. Returns whether the queue may be stopped for it.
    pub fn note_full(&mut self, destination: usize, now: Millis) -> bool {
        for entry in self.ready.iter_mut().filter(|entry| entry.0 == destination) {
            entry.1 = 0;
        }
        now >= self.ban.1 && self.ready.iter().all(|&(_, until)| now >= until)
    }

    /// Notes that `destination` has stopped the queue and then completed nothing. Nobody may stop
    /// the queue for a while, so that peers which die one after another delay the rest only once.
    pub fn note_stall(&mut self, destination: usize, now: Millis) {
        self.ban = (destination, now.saturating_add(ACTIVE_TIME));
    }

    /// Notes that `destination` has completed a send, which lifts any ban that it has caused.
    pub fn note_progress(&mut self, destination: usize) {
        if self.ban.0 == destination {
            self.ban.1 = 0;
        }
    }
}
