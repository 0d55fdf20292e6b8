// SPDX-License-Identifier: GPL-2.0

//! The limit on a send queue: short queues on a slow path, and the full rate on a long one.

mod link;

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::{
    inflight::{Limit, Sample, LEAST},
    Micros,
};
use link::{Link, Outcome};

const MS: Micros = 1000;
const SECOND: Micros = 1000 * MS;
const SEEDS: u64 = 200;

fn any_depth(rng: &mut Rng) -> u32 {
    rng.pick(&[64, 128, 256])
}

/// From 10 Gb/s to 100 Mb/s for the largest packets, within a room.
fn slow_short_link(rng: &mut Rng) -> Link {
    let (packet_time, distance) = (rng.pick(&[50, 160, 500, 5_000]), rng.within(5..=500));
    Link::new(rng, packet_time, distance)
}

fn long_link(rng: &mut Rng) -> Link {
    let packet_time = rng.pick(&[5, 50, 500, 5_000]);
    let distance = rng.pick(&[10, 30, 100, 300]) * MS;
    Link::new(rng, packet_time, distance)
}

/// Checks that the senders get 90% of what whole rings would give them.
#[track_caller]
fn assert_keeps_rate(link: &mut Link) -> Outcome {
    let duration = 100 * link.distance + 3_000 * link.round();
    let (outcome, best) = (link.run(duration), link.best(duration));
    assert!(
        outcome.total() * 10 >= best * 9,
        "{outcome:?} of {best} on {link}"
    );
    outcome
}

/// Checks that the link is soon kept busy with a queue of a few ms, or of a few packets each.
#[track_caller]
fn assert_settles(link: &mut Link) -> Outcome {
    // Four of the deepest rings could drain in this time.
    link.run(SECOND + 4 * 256 * link.round());
    let outcome = assert_keeps_rate(link);
    assert!(
        outcome.queueing <= 5 * MS + 4 * link.round(),
        "{outcome:?} on {link}"
    );
    outcome
}

#[test]
fn slow_short_path_stays_busy_with_a_few_ms_of_queue() {
    for_seeds(SEEDS, |rng| {
        let mut link = slow_short_link(rng);
        link.add_sender(any_depth(rng));
        assert_settles(&mut link);
    });
}

#[test]
fn senders_share_a_slow_path_fairly_and_keep_its_queue_short() {
    for_seeds(SEEDS, |rng| {
        let (mut link, senders) = (slow_short_link(rng), rng.within(2..=8));
        for _ in 0..senders {
            link.add_sender(any_depth(rng));
            link.run(rng.pick(&[0, 10 * MS, SECOND]));
        }
        // A trial fails if other senders start during it, and the next comes 32 samples later.
        link.run(32 * 256 * link.round());
        let outcome = assert_settles(&mut link);
        let least = outcome.delivered.iter().min().unwrap();
        assert!(least * senders * 10 >= outcome.total() * 8, "{outcome:?}");
    });
}

#[test]
fn queue_is_short_and_the_share_fair_as_other_traffic_comes_and_goes() {
    for_seeds(SEEDS, |rng| {
        let mut link = slow_short_link(rng);
        link.add_sender(any_depth(rng));
        for _ in 0..4 {
            link.rivals = rng.pick(&[0, 0, 1, 16]);
            assert_settles(&mut link);
        }
    });
}

#[test]
fn long_path_keeps_its_rate_from_the_start() {
    for_seeds(SEEDS, |rng| {
        let mut link = long_link(rng);
        link.add_sender(any_depth(rng));
        assert_keeps_rate(&mut link);
    });
}

#[test]
fn long_path_keeps_its_rate_beside_other_traffic() {
    for_seeds(SEEDS, |rng| {
        let (mut link, depth) = (long_link(rng), any_depth(rng));
        for _ in 0..rng.within(1..=4) {
            link.add_sender(depth);
            link.run(rng.within(0..=10) * link.distance);
        }
        link.rivals = rng.pick(&[0, 1, 4]);
        assert_keeps_rate(&mut link);
    });
}

#[test]
fn path_that_becomes_long_gets_its_rate_back_in_50_round_trips() {
    for_seeds(SEEDS, |rng| {
        let mut link = slow_short_link(rng);
        link.add_sender(any_depth(rng));
        link.run(SECOND + 3_000 * link.packet_time);
        link.distance = rng.pick(&[10, 30, 100, 300]) * MS;
        link.run(50 * link.distance);
        assert_keeps_rate(&mut link);
    });
}

#[test]
fn after_any_samples_the_limit_is_in_range_and_idleness_restores_the_whole_ring() {
    for_seeds(500, |rng| {
        let depth = rng.pick(&[LEAST, 3, 128, 8192, u32::MAX]);
        let mut limit = Limit::new(depth);
        for _ in 0..200 {
            let longest = rng.pick(&[0, 100, 10 * MS, SECOND, u64::MAX - 1]);
            let (in_flight, delay) = (rng.within(1..=depth.into()) as u32, rng.within(0..=longest));
            limit.record(Sample { in_flight, delay });
            assert!((LEAST..=depth).contains(&limit.packets()));
            assert!(limit.round_trip() >= delay);
        }
        assert_eq!(limit.is_cut(), limit.packets() != depth);
        limit.reset();
        assert_eq!((limit.packets(), limit.is_cut()), (depth, false));
    });
}

#[test]
fn round_trip_of_an_idle_queue_is_the_paths_own() {
    let mut limit = Limit::new(128);
    limit.assume(310 * MS);
    assert_eq!(limit.round_trip(), 310 * MS);
    for (in_flight, delay) in [(1, 300 * MS), (128, 400 * MS)] {
        limit.record(Sample { in_flight, delay });
        assert_eq!(limit.round_trip(), delay);
    }
    limit.reset();
    assert_eq!(limit.round_trip(), 300 * MS);
}
