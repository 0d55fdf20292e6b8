// SPDX-License-Identifier: GPL-2.0

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::{
    backpressure::{
        flow_queue, may_use_spare_entry, FullRing, RoundRobin, Sharing, ACTIVE_TIME, FLOW_QUEUES,
        URGENT_QUEUE,
    },
    wire::{IPV4, IPV6},
};
use std::collections::{BTreeMap, BTreeSet};

const ICMP: u8 = 1;
const TCP: u8 = 6;
const ICMPV6: u8 = 58;

/// An IP header, which is random but for its protocol.
fn header(rng: &mut Rng, ether_type: u16, protocol: u8) -> [u8; 40] {
    let mut header = rng.array();
    header[if ether_type == IPV4 { 9 } else { 6 }] = protocol;
    header
}

#[test]
fn only_interactive_and_control_packets_are_urgent() {
    for_seeds(2000, |rng| {
        let (priority, ether_type) = (rng.below(16) as u32, rng.pick(&[IPV4, IPV6]));
        let protocol = rng.pick(&[ICMP, TCP, ICMPV6]);
        let (packet, len) = (header(rng, ether_type, protocol), rng.below(41));
        let queue = flow_queue(priority, rng.u32(), ether_type, &packet[..len]);
        assert!(queue < FLOW_QUEUES);
        assert_eq!(queue == URGENT_QUEUE, matches!(priority, 6 | 7));
    });
}

#[test]
fn ping_never_shares_a_queue_with_another_flow() {
    let pings = flow_queue(0, 0, IPV4, &[ICMP; 20]);
    for_seeds(2000, |rng| {
        let (ether_type, protocol) = (rng.pick(&[IPV4, IPV6]), rng.pick(&[ICMP, TCP, ICMPV6]));
        let queue = flow_queue(0, rng.u32(), ether_type, &header(rng, ether_type, protocol));
        let is_ping = matches!((ether_type, protocol), (IPV4, ICMP) | (IPV6, ICMPV6));
        assert_eq!(queue == pings, is_ping);
    });
}

#[test]
fn flow_keeps_its_queue_and_flows_are_spread_even_if_their_hashes_are_alike() {
    for_seeds(30, |rng| {
        // The flows of one transmit queue have the same high bits.
        let (common, shift) = (rng.u32(), rng.pick(&[0, 8, 16]));
        let mut counts = BTreeMap::<_, u32>::new();
        for index in 0..3000 {
            let flow = common ^ (index << shift);
            let mut queue = || flow_queue(0, flow, IPV4, &header(rng, IPV4, TCP));
            assert_eq!(queue(), queue());
            *counts.entry(queue()).or_default() += 1;
        }
        assert_eq!(counts.len(), FLOW_QUEUES - 2);
        assert!(
            counts.values().all(|count| (25..=200).contains(count)),
            "{counts:?}"
        );
    });
}

#[test]
fn urgent_queue_goes_first_and_no_other_is_served_twice_while_one_waits() {
    for_seeds(200, |rng| {
        let (mut robin, mut lens) = (RoundRobin::default(), [0; FLOW_QUEUES]);
        // For each queue, the others that were served while it waited.
        let mut ahead = [(); FLOW_QUEUES].map(|()| BTreeSet::new());
        let (queues, load) = (rng.pick(&[2, 5, FLOW_QUEUES]), rng.pick(&[30, 50, 70]));
        for _ in 0..1000 {
            assert_eq!(robin.is_empty(), lens == [0; FLOW_QUEUES]);
            if rng.percent(load) {
                let queue = rng.below(queues);
                lens[queue] += 1;
                robin.set_occupied(queue, true);
                continue;
            }
            let turn = robin.take_turn();
            assert_eq!(turn.is_none(), lens == [0; FLOW_QUEUES]);
            assert_eq!(turn == Some(URGENT_QUEUE), lens[URGENT_QUEUE] != 0);
            let Some(queue) = turn else { continue };
            assert_ne!(lens[queue], 0);
            lens[queue] -= 1;
            robin.set_occupied(queue, lens[queue] != 0);
            for other in (0..FLOW_QUEUES).filter(|&other| lens[other] != 0) {
                assert!(queue == URGENT_QUEUE || ahead[other].insert(queue));
            }
            ahead[queue].clear();
        }
    });
}

#[test]
fn queue_is_stopped_exactly_when_no_destination_in_use_has_room() {
    for_seeds(500, |rng| {
        let (mut sharing, mut ready_at, mut now) = (Sharing::default(), BTreeMap::new(), 0);
        let destinations = rng.within(1..=4);
        for _ in 0..200 {
            now += rng.pick(&[0, 0, 1, 500, ACTIVE_TIME - 1]);
            let destination = rng.within(1..=destinations) as usize;
            if rng.percent(40) {
                sharing.note_ready(destination, now);
                ready_at.insert(destination, now);
            } else {
                ready_at.remove(&destination);
                let is_alone = ready_at.values().all(|at| now >= at + ACTIVE_TIME);
                assert_eq!(sharing.note_full(destination, now), is_alone);
            }
        }
    });
}

#[test]
fn among_many_destinations_one_that_is_full_does_not_stop_the_queue() {
    for_seeds(200, |rng| {
        let (mut sharing, mut now) = (Sharing::default(), 0);
        for other in 2..100 {
            now += rng.within(0..=1_000);
            sharing.note_ready(other, now);
            // The busy one's notes must not crowd the other out.
            (0..rng.below(10)).for_each(|_| sharing.note_ready(1, now + 1));
            now += 1;
            assert!(!sharing.note_full(1, now));
        }
        assert!(sharing.note_full(1, now + ACTIVE_TIME));
    });
}

#[test]
fn after_a_stall_nobody_stops_the_queue_for_a_while_or_until_that_peer_is_back() {
    let mut sharing = Sharing::default();
    sharing.note_stall(1, 100);
    sharing.note_progress(2);
    for destination in [1, 2] {
        assert!(!sharing.note_full(destination, 99 + ACTIVE_TIME));
    }
    assert!({ sharing }.note_full(2, 100 + ACTIVE_TIME));
    sharing.note_progress(1);
    assert!(sharing.note_full(2, 99 + ACTIVE_TIME));
}

#[test]
fn a_long_path_keeps_up_to_a_window_and_one_batch_in_the_driver() {
    let decisions = |waiting| {
        let ring = FullRing {
            round_trip: 40_000,
            limit: 128,
            waiting,
        };
        [
            ring.wakes_early(),
            ring.wakes(1, 1),
            ring.takes_batch(),
            ring.wakes_at_tick(),
        ]
    };
    assert_eq!(decisions(31), [true; 4]);
    assert_eq!([32, 127].map(decisions), [[true, false, true, true]; 2]);
    assert_eq!([128, 191].map(decisions), [[false, false, true, false]; 2]);
    assert_eq!(decisions(192), [false, false, false, true]);
}

#[test]
fn a_short_or_slow_path_lets_one_packet_in_for_two_that_leave() {
    for (round_trip, limit) in [(10_000, 128), (40_000, 3)] {
        let ring = FullRing {
            round_trip,
            limit,
            waiting: 1,
        };
        assert!(!ring.wakes_early() && !ring.takes_batch() && ring.wakes_at_tick());
        assert_eq!((1..=100).filter(|&total| ring.wakes(1, total)).count(), 50);
        assert!(!ring.wakes(0, 2) && ring.wakes(2, 1));
    }
}

#[test]
fn only_urgent_packets_and_icmp_may_use_the_spare_entry() {
    let spare = |priority, protocol, flow| {
        let mut packet = [0; 20];
        packet[9] = protocol;
        may_use_spare_entry(flow_queue(priority, flow, 0x0800, &packet))
    };
    assert!((0..1000).all(|flow| spare(6, 17, flow) && spare(0, 1, flow) && !spare(0, 17, flow)));
}
