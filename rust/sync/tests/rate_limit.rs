// SPDX-License-Identifier: GPL-2.0

//! The rate limit, on a clock of the test's own.

use crate::RateLimit;
use kernel::prelude::*;

fn allowed_at(limit: &RateLimit, now_ms: u64) -> usize {
    (0..10).filter(|_| limit.allow_at(now_ms)).count()
}

#[kunit_tests(sync_ext_rate_limit)]
mod suite {
    use super::*;

    #[test]
    fn each_interval_has_one_burst() {
        let limit = RateLimit::new(100, 3);
        assert_eq!(allowed_at(&limit, 1000), 3);
        assert_eq!(allowed_at(&limit, 1099), 0);
        assert_eq!(allowed_at(&limit, 1100), 3);
    }

    #[test]
    fn quiet_intervals_save_nothing_up() {
        let limit = RateLimit::new(100, 3);
        assert!(limit.allow_at(0));
        assert_eq!(allowed_at(&limit, 5050), 3);
        assert_eq!(allowed_at(&limit, 5149), 0);
    }

    #[test]
    fn burst_may_be_empty_and_interval_endless() {
        assert_eq!(allowed_at(&RateLimit::new(1, 0), 7), 0);
        let once = RateLimit::new(u64::MAX, 1);
        assert!(once.allow());
        assert_eq!(allowed_at(&once, u64::MAX - 1), 0);
    }
}
