// SPDX-License-Identifier: GPL-2.0

//! Queues that the adapter will not destroy. These cases leak a few pages, as they must.

use super::{completions, memory::*, provider::Adapter, Bell};
use crate::{BufferConfig, Pd, ReceiveQueue, Receiver, SendConfig, SendQueue};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

const BUFFERS: BufferConfig = BufferConfig {
    count: 2,
    size: 100,
};

fn keeping_adapter(keeps_state: bool) -> Result<(Adapter, Arc<Pd>)> {
    let (adapter, pd) = Adapter::new()?;
    adapter.script().keeps_queues = true;
    adapter.script().keeps_state = keeps_state;
    PAGE_LIMIT.store(i32::MAX, Relaxed);
    LIVE_PAGES.store(0, Relaxed);
    EARLY_DROPS.store(0, Relaxed);
    Ok((adapter, pd))
}

/// Whether nothing but `pd` would hold up the adapter's removal.
fn lets_go_of_the_device(pd: Arc<Pd>) -> bool {
    let device = pd.port().device().clone();
    drop(pd);
    Arc::into_unique_or_drop(device).is_some()
}

#[kunit_tests(rdma_kept_queues)]
mod suite {
    use super::*;

    #[test]
    fn posted_message_is_freed_only_if_its_queue_pair_can_be_reset() -> Result {
        for (keeps_state, drops) in [(true, 0), (false, 1)] {
            let (adapter, pd) = keeping_adapter(keeps_state)?;
            let config = SendConfig {
                depth: 2,
                segments: 1,
                completions: completions(&Bell::new()?),
                events: Bell::new()?,
            };
            let mut queue = SendQueue::send_only(&pd, config)?;
            queue.push(Letter::new(&adapter.script, 0, 1)?, ())?;
            queue.post(|_, (), _| {})?;
            drop(queue);
            assert!(lets_go_of_the_device(pd));
            assert_eq!(EARLY_DROPS.load(Relaxed), drops);
        }
        Ok(())
    }

    #[test]
    fn posted_pages_are_freed_only_if_their_queue_pair_can_be_reset() -> Result {
        for (keeps_state, pages) in [(true, 2), (false, 0)] {
            let (_adapter, pd) = keeping_adapter(keeps_state)?;
            let bell = Bell::new()?;
            let (qp, receiver) =
                Receiver::<Pages>::with_own_qp(&pd, BUFFERS, completions(&bell), bell)?;
            receiver.queue().fill(u32::MAX)?;
            drop((qp, receiver));
            assert!(lets_go_of_the_device(pd));
            assert_eq!(LIVE_PAGES.load(Relaxed), pages);
        }
        Ok(())
    }

    #[test]
    fn shared_pages_are_freed_only_with_their_queue() -> Result {
        for (keeps_queues, pages) in [(true, 2), (false, 0)] {
            let (adapter, pd) = keeping_adapter(false)?;
            adapter.script().keeps_queues = keeps_queues;
            ReceiveQueue::<Pages>::shared(&pd, BUFFERS, Bell::new()?)?.fill(u32::MAX)?;
            assert!(lets_go_of_the_device(pd));
            assert_eq!(LIVE_PAGES.load(Relaxed), pages);
        }
        Ok(())
    }
}
