// SPDX-License-Identifier: GPL-2.0

//! A model of send queues that always have packets, and of the bottleneck that they share.
//!
//! Queue pairs take turns at the bottleneck, a packet at a time, as they do at an adapter's port.

use crate::seeded::Rng;
use ipoib_proto::{
    inflight::{Limit, Sample, LEAST},
    Micros,
};
use std::{collections::VecDeque, fmt};

/// A send queue, which times one send at a time as the driver's does.
struct Sender {
    limit: Limit,
    depth: u32,
    in_flight: u32,
    is_timing: bool,
    /// The sends that have yet to cross the bottleneck.
    waiting: VecDeque<Send>,
}

struct Send {
    sender: usize,
    posted_at: Micros,
    /// If it is timed, the sends that were in flight with it.
    timed: Option<u32>,
}

/// What the senders have had in some time.
#[derive(Debug)]
pub struct Outcome {
    /// The packets that each has delivered.
    pub delivered: Vec<u64>,
    /// Their mean wait for the bottleneck.
    pub queueing: Micros,
}

impl Outcome {
    pub fn total(&self) -> u64 {
        self.delivered.iter().sum()
    }
}

pub struct Link {
    /// The time that the bottleneck takes for one packet.
    pub packet_time: Micros,
    /// The rest of the round trip.
    pub distance: Micros,
    /// The most that a completion is seen late.
    pub jitter: Micros,
    /// How many queue pairs of other programs always have a packet.
    pub rivals: u64,
    senders: Vec<Sender>,
    /// The senders that have waiting sends, in turn.
    turns: VecDeque<usize>,
    /// The sends that have crossed, each with its wait and the time of its completion.
    crossed: VecDeque<(Send, Micros, Micros)>,
    now: Micros,
    free_at: Micros,
    rng: Rng,
}

impl Link {
    pub fn new(rng: &mut Rng, packet_time: Micros, distance: Micros) -> Self {
        Self {
            packet_time,
            distance,
            jitter: rng.pick(&[0, 50, 300]),
            rivals: 0,
            senders: Vec::new(),
            turns: VecDeque::new(),
            crossed: VecDeque::new(),
            now: 0,
            free_at: 0,
            rng: rng.fork(),
        }
    }

    /// Adds a sender. It may start with a burst or a single packet, and may know how long a
    /// handshake took.
    pub fn add_sender(&mut self, depth: u32) {
        let mut limit = Limit::new(depth);
        if self.rng.percent(70) {
            let peers_work = self.rng.pick(&[100, 2_000, 20_000]);
            limit.assume(self.distance + peers_work);
        }
        self.senders.push(Sender {
            limit,
            depth,
            in_flight: 0,
            is_timing: false,
            waiting: VecDeque::new(),
        });
        let first_burst = self.rng.pick(&[1, 10, depth]);
        self.fill(self.senders.len() - 1, first_burst);
    }

    /// Posts a chain that leaves at `most` so many in flight.
    fn fill(&mut self, index: usize, most: u32) {
        let sender = &mut self.senders[index];
        let goal = most.min(sender.limit.packets());
        while sender.in_flight < goal {
            sender.in_flight += 1;
            let timed = (sender.in_flight == goal && !sender.is_timing).then_some(goal);
            sender.is_timing |= timed.is_some();
            if sender.waiting.is_empty() {
                self.turns.push_back(index);
            }
            sender.waiting.push_back(Send {
                sender: index,
                posted_at: self.now,
                timed,
            });
        }
    }

    /// Lets the sender whose turn it is send one packet, after its share of the rivals' turns.
    fn cross(&mut self) {
        let rivals_time = self.rivals * self.packet_time / self.turns.len() as u64;
        let index = self.turns.pop_front().unwrap();
        let waiting = &mut self.senders[index].waiting;
        let send = waiting.pop_front().unwrap();
        if !waiting.is_empty() {
            self.turns.push_back(index);
        }
        let start = self.free_at.max(self.now) + rivals_time;
        self.free_at = start + self.packet_time;
        let done_at = self.free_at + self.distance + self.rng.within(0..=self.jitter);
        let wait = start - send.posted_at;
        self.crossed.push_back((send, wait, done_at));
    }

    pub fn run(&mut self, duration: Micros) -> Outcome {
        let (end, mut delivered) = (self.now + duration, vec![0; self.senders.len()]);
        let mut queueing = 0;
        while self.now < end {
            let done_at = self.crossed.front().map(|&(.., at)| at.max(self.now));
            if !self.turns.is_empty() && done_at.is_none_or(|at| at > self.free_at.max(self.now)) {
                self.cross();
                continue;
            }
            let (send, wait, _) = self.crossed.pop_front().unwrap();
            self.now = done_at.unwrap();
            let sender = &mut self.senders[send.sender];
            sender.in_flight -= 1;
            delivered[send.sender] += 1;
            queueing += wait;
            if let Some(in_flight) = send.timed {
                let delay = self.now - send.posted_at;
                sender.limit.record(Sample { in_flight, delay });
                sender.is_timing = false;
                assert!((LEAST..=sender.depth).contains(&sender.limit.packets()));
            }
            self.fill(send.sender, u32::MAX);
        }
        let queueing = queueing / delivered.iter().sum::<u64>().max(1);
        Outcome {
            delivered,
            queueing,
        }
    }

    /// The time between two of one sender's packets while all have some waiting.
    pub fn round(&self) -> Micros {
        (self.senders.len() as u64 + self.rivals) * self.packet_time
    }

    /// The packets that the senders would deliver in `duration` with their whole rings.
    pub fn best(&self, duration: Micros) -> u64 {
        let round_trip = (1 + self.rivals) * self.packet_time + self.distance + self.jitter;
        let rings: u64 = self
            .senders
            .iter()
            .map(|sender| u64::from(sender.depth))
            .sum();
        let share = self.senders.len() as u64 * duration / self.round();
        share.min(rings * duration / round_trip)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = Vec::from_iter(self.senders.iter().map(|sender| sender.limit));
        let (time, distance, rivals) = (self.packet_time, self.distance, self.rivals);
        write!(
            f,
            "{time} µs a packet, {distance} µs away, {rivals} rivals: {limits:?}"
        )
    }
}
