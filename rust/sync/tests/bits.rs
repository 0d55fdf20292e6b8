// SPDX-License-Identifier: GPL-2.0

//! Flags and sets of pending numbers.

use super::{eventually, start, Count};
use crate::{ones, Bits, PendingSet};
use kernel::{prelude::*, sync::Arc};

fn drained(set: &PendingSet) -> Result<KVec<usize>> {
    let mut members = KVec::with_capacity(PendingSet::CAPACITY, GFP_KERNEL)?;
    let mut result = Ok(());
    set.drain(|member| result = result.and(members.push(member, GFP_KERNEL)));
    Ok(result.map(|()| members)?)
}

#[kunit_tests(sync_ext_bits)]
mod suite {
    use super::*;

    #[test]
    fn set_says_whether_a_flag_was_new_and_only_take_clears() {
        let bits = Bits::empty();
        assert!(bits.set(0b01));
        assert!(!bits.set(0b01));
        assert!(bits.set(0b11));
        assert!(bits.set(1 << 63));
        assert_eq!(bits.peek(), (1 << 63) | 0b11);
        assert_eq!(bits.take(), (1 << 63) | 0b11);
        assert_eq!(bits.take(), 0);
    }

    #[test]
    fn ones_come_lowest_first() {
        assert_eq!(ones(0).next(), None);
        assert!(ones((1 << 63) | 0b1001).eq([0, 3, 63]));
        assert!(ones(u64::MAX).eq(0..64));
    }

    #[test]
    fn set_gives_each_member_once_and_ignores_what_is_out_of_range() -> Result {
        const LAST: usize = PendingSet::CAPACITY - 1;
        let set = PendingSet::empty();
        set.insert(LAST + 1);
        set.insert(usize::MAX);
        assert!(set.is_empty());
        for number in [LAST, 64, 0, 63, 64] {
            set.insert(number);
        }
        assert!(!set.is_empty());
        assert_eq!(drained(&set)?, [0, 63, 64, LAST]);
        assert!(set.is_empty());
        Ok(())
    }

    #[test]
    fn member_added_during_its_own_visit_stays() -> Result {
        let set = PendingSet::empty();
        set.insert(70);
        set.drain(|member| set.insert(member));
        assert_eq!(drained(&set)?, [70]);
        Ok(())
    }

    #[test]
    fn no_member_is_lost_or_repeated_while_another_thread_adds() -> Result {
        let set = Arc::new(PendingSet::empty(), GFP_KERNEL)?;
        let (shared, finished) = (set.clone(), Count::new()?);
        let done = finished.clone();
        let mut visits = KVec::from_elem(0u8, PendingSet::CAPACITY, GFP_KERNEL)?;
        let _worker = start(move || {
            (0..PendingSet::CAPACITY).for_each(|number| shared.insert(number));
            done.add();
            None
        })?;
        assert!(eventually(|| {
            let is_last = finished.get() == 1;
            (0..1000).for_each(|_| set.drain(|member| visits[member] += 1));
            is_last
        }));
        assert!(visits.iter().all(|&count| count == 1));
        Ok(())
    }
}
