// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::lru::Eviction;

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
