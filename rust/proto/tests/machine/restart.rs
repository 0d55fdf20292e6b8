// SPDX-License-Identifier: GPL-2.0

use super::assert_backs_off;
use crate::seeded::for_seeds;
use ipoib_proto::machine::restart::{Schedule, LONGEST_DELAY, STABLE_AGE};

#[test]
fn early_failures_back_off_up_to_a_limit_and_a_stable_run_ends_that() {
    for_seeds(200, |rng| {
        let mut schedule = Schedule::new(rng.u32());
        for _ in 0..2 {
            for index in 0..10 {
                let now = schedule.start_at() + rng.within(0..=STABLE_AGE - 1);
                match rng.percent(50) {
                    true => schedule.start_failed(now),
                    false => schedule.queues_failed(now),
                }
                match index {
                    ..=4 => assert_backs_off(index, schedule.start_at() - now),
                    _ => assert_eq!(schedule.start_at() - now, LONGEST_DELAY),
                }
            }
            let now = schedule.start_at() + STABLE_AGE;
            schedule.queues_failed(now);
            assert!(schedule.start_at() <= now);
            schedule.set_start(now);
        }
    });
}
