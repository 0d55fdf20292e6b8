// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::lru::{next_sample, Eviction};

#[test]
fn exactly_the_oldest_entries_are_taken() {
    for_seeds(500, |rng| {
        let latest = rng.pick(&[0, 3, 1000, u64::MAX - 1]);
        let times: Vec<u64> = (0..rng.below(40)).map(|_| rng.within(0..=latest)).collect();
        let count = rng.below(45);
        let mut eviction = Eviction::new(times.iter().copied(), count);
        let mut taken: Vec<u64> = times
            .iter()
            .copied()
            .filter(|&at| eviction.takes(at))
            .collect();
        let mut oldest = times.clone();
        oldest.sort();
        oldest.truncate(count);
        taken.sort();
        assert_eq!(taken, oldest);
    });
}

#[test]
fn entry_in_use_is_sampled_at_the_next_whole_second() {
    for_seeds(500, |rng| {
        let now = rng.within(0..=1_000_000);
        let next = next_sample(now, rng.within(0..=600_000), now);
        assert!(next % 1000 == 0 && (now + 1..=now + 1000).contains(&next));
    });
}

#[test]
fn idle_entry_is_sampled_seldom_and_yet_expires_within_a_second_of_its_time() {
    for_seeds(500, |rng| {
        let (used_at, limit) = (rng.within(0..=1_000_000), rng.within(1..=600_000));
        let (mut now, mut samples) = (used_at, 0);
        while now < used_at + limit {
            let next = next_sample(used_at, limit, now);
            assert!(now < next && next <= now + limit / 4 + 1000);
            (now, samples) = (next, samples + 1);
        }
        assert!(now <= used_at + limit + 1000);
        assert!(samples <= 12, "{samples} samples");
        // An entry that is kept beyond its time is not looked at more often for that.
        assert!(next_sample(used_at, limit, now) > now + limit / 4);
    });
}
