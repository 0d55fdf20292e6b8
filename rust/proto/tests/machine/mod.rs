// SPDX-License-Identifier: GPL-2.0

//! Each machine alone: known exchanges, and what must hold after any events in any order.

mod backoff;
mod drain;
mod group;
mod incoming;
mod outgoing;
mod path;
mod record;
mod restart;
mod sa;
mod srq;
mod validity;

use crate::seeded::Rng;
use ipoib_proto::Millis;

/// Events at random times, with gaps both below and above every limit of the machines.
fn any_history<E: Copy>(rng: &mut Rng, events: &[E]) -> Vec<(E, Millis)> {
    let mut now = 0;
    let next = |_| {
        let longest = rng.pick(&[0, 0, 10, 100, 100, 1_000, 10_000, 40_000]);
        now += rng.within(0..=longest);
        (rng.pick(events), now)
    };
    (0..100).map(next).collect()
}

/// Checks that retry number `index`, from 0, was delayed as the doubling from 50 ms requires.
#[track_caller]
fn assert_backs_off(index: usize, delay: Millis) {
    const LONGEST: [Millis; 9] = [50, 100, 200, 400, 800, 1_600, 3_200, 6_400, 12_800];
    let longest = LONGEST[index.min(LONGEST.len() - 1)];
    let allowed = longest / 2..=longest;
    assert!(allowed.contains(&delay), "retry {index} after {delay} ms");
}
