// SPDX-License-Identifier: GPL-2.0

//! Editing an skb, and the segments that a device maps for DMA.

use super::{bytes_of, clone_of, join, pattern, skb_of};
use crate::{bindings, Skb};
use core::slice;
use dma_ext::{Gather, Segment};
use kernel::{page::PAGE_SIZE, prelude::*};

/// Returns the bytes that a device would read, and the number of SGEs that they need.
fn gathered(skb: &Skb) -> Result<(KVVec<u8>, usize)> {
    let (mut bytes, mut segments) = (KVVec::new(), 0);
    skb.segments(|segment| {
        // SAFETY: By `Gather`'s contract, and these tests put no page in high memory.
        let segment = unsafe {
            match segment {
                Segment::Linear { start, len } => {
                    slice::from_raw_parts(start.as_ptr(), len as usize)
                }
                Segment::Paged { page, offset, len } => {
                    let start = bindings::lowmem_page_address(page.as_ptr()).cast::<u8>();
                    slice::from_raw_parts(start.add(offset as usize), len as usize)
                }
            }
        };
        segments += 1;
        Ok(bytes.extend_from_slice(segment, GFP_KERNEL)?)
    })?;
    Ok((bytes, segments))
}

fn is_gathered_as(skb: &Skb, bytes: &[u8], segments: usize) -> bool {
    gathered(skb).is_ok_and(|read| read.0 == bytes && read.1 == segments)
}

/// Two linear packets, the second on the first's `frag_list`.
fn chained(bytes: &[u8], split: usize) -> Result<Skb> {
    let (head, tail) = (
        skb_of(&bytes[..split], split)?,
        skb_of(&bytes[split..], bytes.len())?,
    );
    // SAFETY: Both are ours and have no clone, and the first takes over the second.
    unsafe {
        (*head.as_raw()).len += tail.len();
        (*head.as_raw()).data_len += tail.len();
        (*head.shared_info()).frag_list = tail.into_raw();
    }
    Ok(head)
}

#[kunit_tests(net_skb)]
mod suite {
    use super::*;

    #[test]
    fn pull_stays_within_the_linear_part() -> Result {
        let bytes = pattern(100)?;
        let mut skb = skb_of(&bytes, 30)?;
        assert_eq!(skb.pull(31), Err(EINVAL));
        skb.pull(24)?;
        assert_eq!((skb.len(), skb.linear()), (76, &bytes[24..30]));
        assert_eq!(bytes_of(&skb)?, bytes[24..]);
        Ok(())
    }

    #[test]
    fn may_pull_fails_only_for_a_short_packet() -> Result {
        let bytes = pattern(PAGE_SIZE + 100)?;
        let mut skb = skb_of(&bytes, 4)?;
        skb.may_pull(60)?;
        assert!(skb.linear().starts_with(&bytes[..60]));
        // The first fragment now starts in the middle of its page.
        assert!(is_gathered_as(&skb, &bytes, 3));
        assert_eq!(skb.may_pull(bytes.len() + 1), Err(EINVAL));
        skb.may_pull(bytes.len())?;
        assert_eq!(bytes, skb.linear());
        Ok(())
    }

    #[test]
    fn push_makes_room() -> Result {
        let bytes = pattern(100)?;
        let mut skb = skb_of(&bytes, 30)?;
        assert_eq!(skb.push(&[0; 256]), Err(EINVAL));
        skb.push(&[7; 255])?;
        assert_eq!(bytes_of(&skb)?, join(&[&[7; 255], &bytes])?);
        Ok(())
    }

    #[test]
    fn replacing_a_header_leaves_a_clone_as_it_was() -> Result {
        let bytes = pattern(100)?;
        let mut skb = skb_of(&bytes, 100)?;
        let clone = clone_of(&skb)?;
        skb.pull(24)?;
        skb.push(b"head")?;
        assert_eq!(bytes_of(&skb)?, join(&[b"head", &bytes[24..]])?);
        assert_eq!(bytes_of(&clone)?, bytes);
        Ok(())
    }

    #[test]
    fn segments_are_the_data_in_order_and_none_is_empty() -> Result {
        let bytes = pattern(2 * PAGE_SIZE)?;
        for (linear, segments) in [(bytes.len(), 1), (10, 3), (0, 2)] {
            assert!(is_gathered_as(&skb_of(&bytes, linear)?, &bytes, segments));
        }
        assert!(is_gathered_as(&skb_of(&[], 0)?, &[], 0));
        Ok(())
    }

    #[test]
    fn segments_stop_at_the_first_error() -> Result {
        let skb = skb_of(&pattern(2 * PAGE_SIZE)?, 10)?;
        for failing in 1..=3 {
            let mut visits = 0;
            let result = skb.segments(|_| {
                visits += 1;
                (visits != failing).then_some(()).ok_or(EIO)
            });
            assert_eq!((result, visits), (Err(EIO), failing));
        }
        Ok(())
    }

    #[test]
    fn packet_is_copied_only_if_it_has_too_many_segments() -> Result {
        let bytes = pattern(2 * PAGE_SIZE)?;
        let mut skb = skb_of(&bytes, 10)?;
        skb.limit_frags(3)?;
        assert!(is_gathered_as(&skb, &bytes, 3));
        skb.limit_frags(2)?;
        assert!(is_gathered_as(&skb, &bytes, 1));
        Ok(())
    }

    #[test]
    fn chained_packet_must_be_copied() -> Result {
        let bytes = pattern(100)?;
        let mut skb = chained(&bytes, 40)?;
        assert_eq!(gathered(&skb).err(), Some(EINVAL));
        skb.limit_frags(32)?;
        assert!(is_gathered_as(&skb, &bytes, 1));
        Ok(())
    }
}
