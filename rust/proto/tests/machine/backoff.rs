// SPDX-License-Identifier: GPL-2.0

use super::assert_backs_off;
use crate::seeded::for_seeds;
use ipoib_proto::{machine::Backoff, Millis};
use std::collections::BTreeSet;

#[test]
fn delays_double_up_to_a_limit_until_a_reset() {
    for_seeds(50, |rng| {
        let mut backoff = Backoff::new(rng.u32());
        for _ in 0..2 {
            for index in 0..100 {
                let now = rng.u64() >> 1;
                assert_eq!(backoff.failures(), index as u32);
                assert_backs_off(index, backoff.retry_at(now) - now);
            }
            backoff.reset();
        }
    });
}

#[test]
fn jitter_spares_at_most_half_of_any_delay() {
    for_seeds(2000, |rng| {
        let delay = rng.u64() >> rng.below(64);
        let jittered = Backoff::new(rng.u32()).jitter(delay);
        assert!((delay / 2..=delay).contains(&jittered));
    });
}

#[test]
fn jitter_differs_between_hosts_and_between_retries() {
    for_seeds(20, |rng| {
        let mut one = Backoff::new(rng.u32());
        let retries = [(); 200].map(|()| one.jitter(1_000));
        let hosts = [(); 200].map(|()| Backoff::new(rng.u32()).jitter(1_000));
        for delays in [retries, hosts] {
            let tenths = BTreeSet::from(delays.map(|delay| (1_000 - delay) / 100));
            assert!(tenths.len() >= 5, "{delays:?}");
        }
    });
}

#[test]
fn the_end_of_time_does_not_wrap() {
    assert_eq!(Backoff::new(0).retry_at(Millis::MAX - 1), Millis::MAX);
}
