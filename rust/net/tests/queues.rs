// SPDX-License-Identifier: GPL-2.0

//! A device's transmit queues, and the pages for its receive queues.

use super::idle::device;
use crate::{PagePool, TxCell};
use dma_ext::PageSource;
use kernel::prelude::*;

#[kunit_tests(net_queues)]
mod suite {
    use super::*;

    #[test]
    fn device_has_the_queues_that_were_asked_for() -> Result {
        assert_eq!(device(c"test%d", 0).err(), Some(EINVAL));
        assert_eq!(device(c"sixteen_letters_", 1).err(), Some(EINVAL));
        let device = device(c"test%d", 2)?;
        assert_eq!(device.with_tx_lock(1, |queue| queue.index()), Some(1));
        assert_eq!(device.with_tx_lock(2, |queue| queue.index()), None);
        assert!(TxCell::new(&device, 2, ()).is_none());
        Ok(())
    }

    #[test]
    fn cell_opens_once_and_only_for_its_own_queue() -> Result {
        let (own, other) = (device(c"test%d", 2)?, device(c"test%d", 2)?);
        let cell = TxCell::new(&own, 1, 0).ok_or(ENOENT)?;
        let tries = [(&own, 1), (&own, 0), (&other, 1), (&own, 1)];
        let counts = tries.map(|(device, index)| {
            device.with_tx_lock(index, |queue| {
                let mut count = cell.get(queue)?;
                *count += 1;
                cell.get(queue).is_none().then_some(*count)
            })?
        });
        assert_eq!(counts, [Some(1), None, None, Some(2)]);
        Ok(())
    }

    #[test]
    fn pool_without_a_device_recycles_pages_at_their_kernel_address() -> Result {
        // SAFETY: There is no device.
        let mut pool = unsafe { PagePool::new(None, 256, 0) }?;
        let first = pool.alloc(true).ok_or(ENOMEM)?;
        let address = PagePool::address(&first);
        assert_eq!(pool.dma_address(&first), address as u64);
        drop(first);

        // Allocate many pages, because the pool hands out the rest of its first bulk allocation
        // before the recycled page.
        let mut pages = KVec::new();
        for _ in 0..256 {
            pages.push(pool.alloc(true).ok_or(ENOMEM)?, GFP_KERNEL)?;
        }
        let same = pages
            .iter()
            .filter(|page| PagePool::address(page) == address);
        assert_eq!(same.count(), 1);
        Ok(())
    }
}
