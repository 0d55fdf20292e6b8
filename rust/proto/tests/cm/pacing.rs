// SPDX-License-Identifier: GPL-2.0

//! A model of one port that dials many peers, in the order in which the driver does.

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::{
    cm::{
        pacing::{History, Rank, MAX_REQS, TURN_POLL},
        request::MAX_HALF_OPEN,
    },
    Millis,
};
use std::collections::{BTreeMap, VecDeque};

/// When the port starts to dial.
const START: Millis = 10_000;

/// How long the CM repeats a REQ before it gives up.
const CM_TIMEOUT: Millis = 12_000;

struct Peer {
    /// How long it takes to answer. A dead peer never does.
    round_trip: Option<Millis>,
    rank: Rank,
    reqs: u32,
    connected_at: Option<Millis>,
}

struct Req {
    peer: usize,
    sent_at: Millis,
    look_at: Millis,
}

#[derive(Default)]
struct Port {
    now: Millis,
    peers: Vec<Peer>,
    waiting: BTreeMap<Rank, VecDeque<usize>>,
    serves_newest: bool,
    in_flight: Vec<Req>,
    history: History,
    poll_at: Millis,
}

impl Port {
    fn with_dead_peers(count: usize) -> Self {
        let mut port = Self {
            now: START,
            ..Self::default()
        };
        for _ in 0..count {
            port.dial(None);
        }
        port
    }

    fn dial(&mut self, round_trip: Option<Millis>) -> usize {
        self.peers.push(Peer {
            round_trip,
            rank: Rank::default(),
            reqs: 0,
            connected_at: None,
        });
        self.enqueue(self.peers.len() - 1);
        self.peers.len() - 1
    }

    fn enqueue(&mut self, peer: usize) {
        self.waiting
            .entry(self.peers[peer].rank)
            .or_default()
            .push_back(peer);
        self.poll_at = self.now;
    }

    /// Returns whether `req` stays in flight.
    fn follow(&mut self, req: &mut Req) -> bool {
        let (peer, now) = (&mut self.peers[req.peer], self.now);
        if peer.round_trip == Some(now - req.sent_at) {
            (peer.connected_at, self.history.answered_at, self.poll_at) = (Some(now), now, now);
            return false;
        }
        if now < req.look_at {
            return true;
        }
        match self.history.keep_until(peer.rank, req.sent_at, now) {
            Some(until) if now < req.sent_at + CM_TIMEOUT => {
                assert!(until > now, "the worker spins");
                req.look_at = until;
                true
            }
            _ => {
                peer.rank = peer.rank.lowered();
                self.enqueue(req.peer);
                false
            }
        }
    }

    /// Serves the lowest rank, and in it the newest and the oldest peer in turn.
    fn send_reqs(&mut self) {
        for (&rank, peers) in &mut self.waiting {
            while !peers.is_empty() {
                if self.in_flight.len() >= rank.limit() as usize {
                    self.history.denied_at = self.now;
                    if rank.is_first() {
                        self.history.first_denied_at = self.now;
                    }
                    return;
                }
                self.serves_newest ^= true;
                let peer = match self.serves_newest {
                    true => peers.pop_back().unwrap(),
                    false => peers.pop_front().unwrap(),
                };
                self.peers[peer].reqs += 1;
                self.in_flight.push(Req {
                    peer,
                    sent_at: self.now,
                    look_at: self.now,
                });
            }
        }
    }

    fn run(&mut self, duration: Millis) {
        for _ in 0..duration {
            let mut in_flight = std::mem::take(&mut self.in_flight);
            in_flight.retain_mut(|req| self.follow(req));
            self.in_flight = in_flight;
            if self.now >= self.poll_at {
                self.send_reqs();
                self.poll_at = self.now + TURN_POLL;
            }
            assert!(self.in_flight.len() <= MAX_REQS as usize);
            self.now += 1;
        }
    }
}

/// A port that has a thousand dead peers and one live one, which is at any place among them or is
/// dialled later. Returns the live one's number too.
fn crowd(rng: &mut Rng, round_trip: Millis) -> (Port, usize) {
    let (before, longest_pause) = match rng.percent(50) {
        true => (rng.below(1001), 0),
        false => (1000, rng.pick(&[100, 1_000, 20_000])),
    };
    let mut port = Port::with_dead_peers(before);
    port.run(rng.within(0..=longest_pause));
    let live = port.dial(Some(round_trip));
    for _ in before..1000 {
        port.dial(None);
    }
    (port, live)
}

#[test]
fn live_peer_among_a_thousand_dead_ones_connects_within_a_second() {
    for_seeds(200, |rng| {
        let round_trip = rng.within(1..=40);
        let (mut port, live) = crowd(rng, round_trip);
        port.run(1_000);
        assert!(port.peers[live].connected_at.is_some());
    });
}

#[test]
fn live_peer_that_is_dialled_after_the_dead_ones_waits_at_most_250_ms() {
    for_seeds(200, |rng| {
        let (mut port, longest) = (Port::with_dead_peers(1000), rng.pick(&[1_000, 20_000]));
        port.run(rng.within(0..=longest));
        let live = port.dial(Some(1));
        port.run(250);
        assert!(port.peers[live].connected_at.is_some());
    });
}

#[test]
fn far_peer_needs_one_req_once_the_dead_ones_have_all_been_tried() {
    for_seeds(100, |rng| {
        let (mut port, round_trip) = (Port::with_dead_peers(1000), rng.within(60..=800));
        port.run(rng.within(1_000..=20_000));
        let live = port.dial(Some(round_trip));
        port.run(round_trip + 1);
        assert!(port.peers[live].connected_at.is_some());
    });
}

#[test]
fn req_for_a_peer_that_was_heard_comes_first_and_gives_way_only_after_a_second() {
    let keeps = |age| {
        let crowded = History {
            answered_at: 0,
            first_denied_at: START + age,
            denied_at: START + age,
        };
        crowded
            .keep_until(Rank::HEARD, START, START + age)
            .is_some()
    };
    assert!(Rank::HEARD < Rank::default());
    assert_eq!([keeps(999), keeps(1_000)], [true, false]);
    assert_eq!(Rank::HEARD.lowered(), Rank::default().lowered());
}

#[test]
fn far_peer_that_is_taken_for_dead_gets_more_time_until_it_connects() {
    for_seeds(20, |rng| {
        let round_trip = rng.within(60..=300);
        let (mut port, live) = crowd(rng, round_trip);
        port.run(80_000);
        assert!(port.peers[live].connected_at.is_some() && port.peers[live].reqs <= 3);
    });
}

#[test]
fn req_is_not_withdrawn_while_no_other_waits() {
    let mut port = Port::with_dead_peers(MAX_REQS as usize);
    port.run(CM_TIMEOUT);
    assert_eq!(port.in_flight.len(), MAX_REQS as usize);
    assert!(port.peers.iter().all(|peer| peer.reqs == 1));
}

#[test]
fn req_is_not_withdrawn_while_others_are_answered() {
    for_seeds(20, |rng| {
        let mut port = Port::with_dead_peers(0);
        for _ in 0..1000 {
            port.dial(Some(rng.within(1..=150)));
        }
        port.run(2_000);
        assert!(port
            .peers
            .iter()
            .all(|peer| peer.connected_at.is_some() && peer.reqs == 1));
    });
}

#[test]
fn dead_peers_come_to_hold_16_slots_and_to_cost_16_reqs_a_second() {
    let mut port = Port::with_dead_peers(1000);
    let reqs = |port: &Port| port.peers.iter().map(|peer| peer.reqs).sum::<u32>();
    port.run(80_000);
    let before = reqs(&port);
    port.run(10_000);
    assert_eq!((port.in_flight.len(), reqs(&port) - before), (16, 160));
}

#[test]
fn other_users_of_the_cm_keep_16_of_its_128_messages() {
    assert_eq!(Rank::default().limit() as usize + MAX_HALF_OPEN, 128 - 16);
}
