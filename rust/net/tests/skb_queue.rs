// SPDX-License-Identifier: GPL-2.0

//! The order of a queue's packets, and the life of the values that are kept with them.

use super::skb_of;
use crate::SkbQueue;
use kernel::{prelude::*, sync::Arc};

/// A queue of packets whose lengths are also their values.
fn queue_of(lengths: &[u32]) -> Result<SkbQueue<u32>> {
    let mut queue = SkbQueue::default();
    for &len in lengths {
        queue.queue_tail(skb_of(&[0; 8][..len as usize], 8)?, len);
    }
    Ok(queue)
}

#[kunit_tests(net_skb_queue)]
mod suite {
    use super::*;

    #[test]
    fn order_survives_moves_and_splices() -> Result {
        let mut queue = KBox::new(queue_of(&[1, 2])?, GFP_KERNEL)?;
        queue.splice_tail(queue_of(&[])?);
        queue.splice_tail(queue_of(&[3, 4])?);
        let mut queue = KBox::into_inner(queue);
        assert_eq!((queue.len(), queue.front()), (4, Some(&1)));
        let pairs = queue.drain().map(|(skb, value)| (skb.len(), value));
        assert!(pairs.eq((1..=4).map(|len| (len, len))));
        assert!(queue.is_empty() && queue.dequeue().is_none());
        Ok(())
    }

    #[test]
    fn dropping_it_drops_the_values_and_queueing_keeps_the_tag() -> Result {
        let (value, mut queue) = (Arc::new(0, GFP_KERNEL)?, SkbQueue::default());
        for _ in 0..2 {
            let mut skb = skb_of(&[0], 1)?;
            skb.set_tag(true);
            queue.queue_tail(skb, (value.clone(), [0u8; 32]));
        }
        assert!(queue.dequeue().is_some_and(|(skb, _)| skb.tag()));
        drop(queue);
        assert!(Arc::into_unique_or_drop(value).is_some());
        Ok(())
    }
}
