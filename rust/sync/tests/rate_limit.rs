// SPDX-License-Identifier: GPL-2.0

//! The rate limit's burst and interval.

use super::eventually;
use crate::RateLimit;
use kernel::prelude::*;

#[kunit_tests(sync_ext_rate_limit)]
mod suite {
    use super::*;

    #[test]
    fn only_the_burst_is_allowed() -> Result {
        for burst in [0, 3] {
            let limit = RateLimit::new(u16::MAX, burst)?;
            assert_eq!((0..10).filter(|_| limit.allow()).count(), burst.into());
        }
        Ok(())
    }

    #[test]
    fn next_interval_has_another_burst() -> Result {
        let limit = RateLimit::new(20, 1)?;
        assert!(limit.allow());
        assert!(eventually(|| limit.allow()));
        Ok(())
    }
}
