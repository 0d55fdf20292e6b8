// SPDX-License-Identifier: GPL-2.0

//! Queues that the adapter fails to destroy. These tests leak a few pages on purpose, as the code
//! under test must.

use super::{completions, memory::*, provider::Adapter, start, Bell};
use crate::{BufferConfig, Pd, RecvCq, RecvQueue, SendConfig, SendQueue};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

const BUFFERS: BufferConfig = BufferConfig {
    count: 2,
    size: 100,
};

/// Whether the destroy fails, and whether the reset does. In the second row the destroy claims
/// success, as mlx4's and mlx5's do after a firmware failure.
const FAILURES: [(bool, bool); 3] = [(true, true), (false, true), (true, false)];

fn keeping_adapter(keeps_queues: bool) -> Result<(Adapter, Arc<Pd>)> {
    let (adapter, pd) = Adapter::new()?;
    adapter.script().keeps_queues = keeps_queues;
    PAGE_LIMIT.store(i32::MAX, Relaxed);
    LIVE_PAGES.store(0, Relaxed);
    EARLY_DROPS.store(0, Relaxed);
    Ok((adapter, pd))
}

fn send_queue(pd: &Arc<Pd>) -> Result<SendQueue<Letter, ()>> {
    let config = SendConfig {
        depth: 2,
        max_sge: 1,
        completions: completions(&Bell::new()?),
        events: Bell::new()?,
    };
    SendQueue::send_only(pd, config)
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
        for (keeps_queues, keeps_state) in FAILURES {
            let (adapter, pd) = keeping_adapter(keeps_queues)?;
            let mut queue = send_queue(&pd)?;
            start(queue.qp())?;
            queue.push(Letter::new(&adapter.script, 0, 1)?, ())?;
            queue.post(|_, (), _| {})?;
            adapter.script().keeps_state = keeps_state;
            // Count an extra QP, because `EARLY_DROPS` counts a dropped message only while the mock
            // has a QP.
            adapter.script().qps += 1;
            drop(queue);
            assert!(lets_go_of_the_device(pd));
            assert_eq!(EARLY_DROPS.load(Relaxed), u32::from(!keeps_state));
        }
        Ok(())
    }

    #[test]
    fn posted_pages_are_freed_only_if_their_queue_pair_can_be_reset() -> Result {
        for (keeps_queues, keeps_state) in FAILURES {
            let (adapter, pd) = keeping_adapter(keeps_queues)?;
            let bell = Bell::new()?;
            let (qp, recv_cq) =
                RecvCq::<Pages>::with_own_qp(&pd, BUFFERS, completions(&bell), bell)?;
            start(&qp)?;
            recv_cq.queue().fill(u32::MAX)?;
            adapter.script().keeps_state = keeps_state;
            drop((qp, recv_cq));
            assert!(lets_go_of_the_device(pd));
            assert_eq!(LIVE_PAGES.load(Relaxed), if keeps_state { 2 } else { 0 });
        }
        Ok(())
    }

    #[test]
    fn nothing_is_posted_in_reset() -> Result {
        let (adapter, pd) = keeping_adapter(false)?;
        let bell = Bell::new()?;
        let (_qp, recv_cq) = RecvCq::<Pages>::with_own_qp(&pd, BUFFERS, completions(&bell), bell)?;
        let (mut queue, mut refusals) = (send_queue(&pd)?, 0);
        queue.push(Letter::new(&adapter.script, 0, 1)?, ())?;
        let results = (
            recv_cq.queue().fill(u32::MAX).is_err(),
            queue.post(|_, (), _| refusals += 1),
        );
        assert_eq!(results, (true, Err(EINVAL)));
        assert_eq!((adapter.posts(), refusals), ((0, 0), 1));
        assert_eq!(recv_cq.queue().in_use(), 0);
        Ok(())
    }

    #[test]
    fn kept_queues_leave_the_core_no_pointer_into_the_module() -> Result {
        let (adapter, pd) = keeping_adapter(true)?;
        let srq = RecvQueue::<Pages>::shared(&pd, BUFFERS, Bell::new()?)?;
        let queue = send_queue(&pd)?;
        let ours = adapter.comp_handler();
        assert_eq!(adapter.resources(), 4);
        drop((srq, queue, pd));
        assert_eq!(adapter.resources(), 0);
        assert!(adapter.comp_handler().is_some() && adapter.comp_handler() != ours);
        Ok(())
    }

    #[test]
    fn shared_pages_are_freed_only_with_their_queue() -> Result {
        for (keeps_queues, pages) in [(true, 2), (false, 0)] {
            let (_adapter, pd) = keeping_adapter(keeps_queues)?;
            RecvQueue::<Pages>::shared(&pd, BUFFERS, Bell::new()?)?.fill(u32::MAX)?;
            assert!(lets_go_of_the_device(pd));
            assert_eq!(LIVE_PAGES.load(Relaxed), pages);
        }
        Ok(())
    }
}
