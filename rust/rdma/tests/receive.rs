// SPDX-License-Identifier: GPL-2.0

//! Tests of who owns each receive buffer, and of when it is posted again.

use super::{completions, memory::*, provider::*, start, Bell};
use crate::{bindings, BufferConfig, Message, Polled, RecvCq, SendConfig, SendQueue, WcStatus};
use core::ops::Range;
use dma_ext::PageSource;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

const SUCCESS: bindings::ib_wc_status = bindings::ib_wc_status_IB_WC_SUCCESS;
const SIZE: u32 = 2 * PAGE_SIZE as u32 + 100;

/// The test fixture: a UD QP and its receive CQ on a mock adapter.
struct Rig {
    recv_cq: RecvCq<Pages>,
    sender: SendQueue<Letter, Arc<crate::UdDest>>,
    bell: Arc<Bell>,
    adapter: Adapter,
}

impl Rig {
    fn new(count: u32, size: u32) -> Result<Self> {
        PAGE_LIMIT.store(i32::MAX, Relaxed);
        IS_FRAGMENTED.store(false, Relaxed);
        LIVE_PAGES.store(0, Relaxed);
        let ((adapter, pd), bell) = (Adapter::new()?, Bell::new()?);
        let sends = SendConfig {
            depth: 1,
            max_sge: 1,
            completions: completions(&Bell::new()?),
            events: Bell::new()?,
        };
        let buffers = BufferConfig { count, size };
        let (sender, recv_cq) = SendQueue::datagram(&pd, sends, buffers, completions(&bell))?;
        start(sender.qp())?;
        Ok(Self {
            recv_cq,
            sender,
            bell,
            adapter,
        })
    }

    fn filled(count: u32, size: u32) -> Result<Self> {
        let this = Self::new(count, size)?;
        this.fill()?;
        Ok(this)
    }

    fn fill(&self) -> Result<bool> {
        self.recv_cq.queue().fill(u32::MAX)
    }

    fn in_use(&self) -> u32 {
        self.recv_cq.queue().in_use()
    }

    /// Completes the accepted WRs with these indices, in order, each with `len` bytes.
    fn arrive(&self, mut indices: Range<usize>, len: u32) -> Result {
        indices.try_for_each(|index| {
            self.adapter
                .complete(self.adapter.request(index)?.id, SUCCESS, len)
        })
    }

    /// Polls the CQ. Returns the number of messages passed to `handle`, and the poll's result.
    fn poll(&self, budget: u32, mut handle: impl FnMut(Message<'_, Pages>)) -> (u32, Polled) {
        let mut messages = 0;
        let polled = self.recv_cq.poll(budget, |message| {
            messages += u32::from(message.map(&mut handle).is_ok());
        });
        (messages, polled)
    }

    /// Whether the SGEs of WR `index` have these lengths, counted in pages.
    fn has_layout(&self, index: usize, pages: &[u32]) -> Result<bool> {
        let lengths = self.adapter.request(index)?.entries.map(|(_, len)| len);
        let expected = pages.iter().map(|count| count * PAGE_SIZE as u32);
        Ok(lengths.into_iter().filter(|&len| len != 0).eq(expected))
    }

    fn messages(&self) -> u32 {
        self.poll(u32::MAX, |_| {}).0
    }
}

#[kunit_tests(rdma_receive)]
mod suite {
    use super::*;

    #[test]
    fn queue_is_cut_to_the_limits_and_has_no_pages_until_it_is_filled() -> Result {
        let rig = Rig::new(5000, crate::MAX_BUFFER_SIZE)?;
        let queue = rig.recv_cq.queue();
        let size = (MAX_SGE * PAGE_SIZE as u32).min(crate::MAX_BUFFER_SIZE);
        assert_eq!((queue.count(), queue.size()), (MAX_DEPTH, size));
        assert_eq!((LIVE_PAGES.load(Relaxed), rig.in_use()), (0, 0));
        assert_eq!(Rig::new(0, 100).err(), Some(EOPNOTSUPP));
        Ok(())
    }

    #[test]
    fn fill_goes_in_steps_and_in_chains() -> Result {
        let rig = Rig::new(100, 100)?;
        assert!(!rig.recv_cq.queue().fill(10)?);
        assert_eq!((rig.adapter.posts(), rig.in_use()), ((10, 1), 10));
        assert!(rig.fill()?);
        assert_eq!((rig.adapter.posts(), rig.in_use()), ((100, 3), 100));
        drop(rig);
        assert_eq!(LIVE_PAGES.load(Relaxed), 0);
        Ok(())
    }

    #[test]
    fn fill_ends_although_each_step_is_used_up_before_the_next() -> Result {
        let rig = Rig::new(6, 100)?;
        for is_last in [false, false, true] {
            let before = rig.adapter.posts().0;
            assert_eq!(rig.recv_cq.queue().fill(2)?, is_last);
            rig.arrive(before..rig.adapter.posts().0, 10)?;
            rig.messages();
        }
        assert_eq!(rig.in_use(), 6);
        Ok(())
    }

    #[test]
    fn buffers_are_posted_again_in_batches_and_within_the_budget() -> Result {
        let rig = Rig::filled(32, 100)?;
        rig.arrive(0..5, 10)?;
        assert_eq!(rig.poll(3, |_| {}).1.count, 3);
        assert_eq!((rig.adapter.posts(), rig.in_use()), ((32, 1), 29));
        assert_eq!(rig.messages(), 2);
        assert_eq!((rig.adapter.posts(), rig.in_use()), ((37, 2), 32));
        Ok(())
    }

    #[test]
    fn route_header_that_would_cost_a_page_is_kept_apart() -> Result {
        const PAGE: u32 = PAGE_SIZE as u32;
        let rig = Rig::filled(2, 40 + PAGE)?;
        assert_eq!(LIVE_PAGES.load(Relaxed), 3);
        assert_eq!(rig.recv_cq.queue().size(), 40 + PAGE);
        let [first, second] = [rig.adapter.request(0)?, rig.adapter.request(1)?].map(|r| r.entries);
        assert_eq!((first[0].1, first[1].1), (40, PAGE));
        assert!(first[0].0.abs_diff(second[0].0) >= 40);

        let mut seen = None;
        rig.arrive(0..1, 40 + PAGE)?;
        rig.poll(1, |message| {
            let grh = message
                .grh()
                .map(|(grh, start)| (grh.as_ptr() as u64, start));
            seen = Some((grh, message.size()));
        });
        assert_eq!(seen, Some((Some((first[0].0, 0)), PAGE_SIZE)));
        drop(rig);
        assert_eq!(LIVE_PAGES.load(Relaxed), 0);
        Ok(())
    }

    #[test]
    fn only_the_pages_that_are_taken_are_replaced() -> Result {
        const PAGE: u32 = PAGE_SIZE as u32;
        let rig = Rig::filled(1, SIZE)?;
        let before = rig.adapter.request(0)?.entries;
        assert_eq!(before.map(|(_, len)| len)[..4], [PAGE, PAGE, 100, 0]);

        let mut head = (0, 0);
        rig.arrive(0..1, 60)?;
        rig.poll(1, |message| {
            head = (message.head().as_ptr() as u64, message.head().len())
        });
        assert_eq!(
            (head, rig.adapter.request(1)?.entries),
            ((before[0].0, 60), before)
        );

        let mut taken = KVec::with_capacity(3, GFP_KERNEL)?;
        rig.arrive(1..2, PAGE + 1)?;
        rig.poll(1, |message| {
            message
                .into_pages()
                .for_each(|page| drop(taken.push_within_capacity(page)))
        });
        let spans = taken
            .iter()
            .map(|(page, used)| (Pages::address(page) as u64, *used as u32));
        assert!(spans.eq([before[0], (before[1].0, 1)]));
        let after = rig.adapter.request(2)?.entries;
        assert_eq!(
            [0, 1, 2].map(|page| after[page] == before[page]),
            [false, false, true]
        );
        Ok(())
    }

    #[test]
    fn large_page_gives_way_to_single_ones_while_there_is_none() -> Result {
        const WHOLE: u32 = 8 * PAGE_SIZE as u32;
        let rig = Rig::filled(1, WHOLE)?;
        assert!(rig.has_layout(0, &[1, 1, 2, 4])?);
        let steps: [(bool, u32, &[u32]); 4] = [
            (true, WHOLE / 4, &[1, 1, 2, 4]),
            (true, WHOLE, &[1; 8]),
            (false, WHOLE / 2, &[1; 8]),
            (false, WHOLE - 1, &[1, 1, 2, 4]),
        ];
        for (index, (is_fragmented, len, next)) in steps.into_iter().enumerate() {
            IS_FRAGMENTED.store(is_fragmented, Relaxed);
            let mut taken = 0;
            rig.arrive(index..index + 1, len)?;
            rig.poll(1, |message| {
                taken = message.into_pages().map(|(_, used)| used as u32).sum()
            });
            assert_eq!(taken, len);
            assert!(rig.has_layout(index + 1, next)?);
            assert_eq!(LIVE_PAGES.load(Relaxed) as usize, next.len());
        }
        Ok(())
    }

    #[test]
    fn length_is_cut_to_the_buffer_and_an_error_recycles_it() -> Result {
        let rig = Rig::filled(1, SIZE)?;
        let mut seen = Ok(0);
        rig.arrive(0..1, u32::MAX)?;
        rig.recv_cq
            .poll(1, |message| seen = message.map(|message| message.size()));
        assert_eq!(seen, Ok(SIZE as usize));

        let status = bindings::ib_wc_status_IB_WC_LOC_LEN_ERR;
        rig.adapter
            .complete(rig.adapter.request(1)?.id, status, 10)?;
        rig.recv_cq
            .poll(1, |message| seen = message.map(|message| message.size()));
        assert_eq!((seen, rig.adapter.posts().0), (Err(WcStatus::OtherErr), 3));
        Ok(())
    }

    #[test]
    fn repeated_or_unknown_completion_gives_no_message() -> Result {
        let rig = Rig::filled(1, 100)?;
        rig.arrive(0..1, 10)?;
        rig.arrive(0..1, 10)?;
        assert_eq!(rig.messages(), 1);
        rig.arrive(0..1, 10)?;
        rig.adapter.complete(u64::MAX, SUCCESS, 10)?;
        assert_eq!(rig.messages(), 0);

        let idle = Rig::new(1, 100)?;
        idle.adapter.complete(0, SUCCESS, 10)?;
        assert_eq!(idle.messages(), 0);
        Ok(())
    }

    #[test]
    fn refused_buffers_wait_for_the_next_fill() -> Result {
        let rig = Rig::new(4, 100)?;
        rig.adapter.script().room = Some(3);
        assert!(rig.fill().is_err());
        assert_eq!(rig.in_use(), 3);
        rig.adapter.script().room = Some(4);
        assert!(rig.fill()?);

        rig.arrive(0..2, 10)?;
        assert!(rig.poll(8, |_| {}).1.needs_repair);
        assert_eq!(rig.in_use(), 2);
        rig.adapter.script().room = None;
        assert!(rig.fill()?);
        assert_eq!((rig.in_use(), LIVE_PAGES.load(Relaxed)), (4, 4));
        Ok(())
    }

    #[test]
    fn buffer_that_lacks_a_page_is_not_posted() -> Result {
        let rig = Rig::new(2, SIZE)?;
        PAGE_LIMIT.store(5, Relaxed);
        assert_eq!((rig.fill(), rig.in_use()), (Err(ENOMEM), 1));
        PAGE_LIMIT.store(6, Relaxed);
        assert!(rig.fill()?);

        PAGE_LIMIT.store(0, Relaxed);
        rig.arrive(0..1, 10)?;
        let (_, polled) = rig.poll(8, |message| message.into_pages().for_each(drop));
        assert!(polled.needs_repair && rig.adapter.posts().0 == 2);
        Ok(())
    }

    #[test]
    fn paused_queue_posts_nothing() -> Result {
        let rig = Rig::filled(2, 100)?;
        rig.recv_cq.queue().pause();
        rig.arrive(0..2, 10)?;
        assert_eq!((rig.messages(), rig.in_use()), (2, 0));
        assert_eq!((rig.fill()?, rig.in_use()), (true, 2));
        Ok(())
    }

    #[test]
    fn reset_frees_the_pages_and_forgets_old_requests() -> Result {
        let mut rig = Rig::filled(2, 100)?;
        rig.sender.reset(&rig.recv_cq, |_, _, _| {})?;
        start(rig.sender.qp())?;
        assert_eq!((rig.in_use(), LIVE_PAGES.load(Relaxed)), (0, 0));
        assert!(rig.fill()?);
        rig.arrive(0..3, 10)?;
        assert_eq!(rig.messages(), 1);
        Ok(())
    }

    #[test]
    fn armed_queue_is_polled_only_after_its_notification() -> Result {
        let rig = Rig::filled(2, 100)?;
        assert!(rig.recv_cq.arm());
        rig.arrive(0..1, 10)?;
        assert_eq!(rig.messages(), 0);
        rig.adapter.interrupt(false)?;
        assert_eq!((rig.bell.rings(), rig.messages()), (1, 1));

        rig.arrive(1..2, 10)?;
        rig.adapter.script().missed = 1;
        assert!(!rig.recv_cq.arm());
        assert_eq!(rig.messages(), 1);
        Ok(())
    }

    #[test]
    fn queue_that_cannot_be_armed_has_failed() -> Result {
        let rig = Rig::filled(1, 100)?;
        rig.adapter.script().missed = EIO.to_errno();
        assert!(!rig.recv_cq.arm() && rig.recv_cq.has_failed());
        assert!(rig.poll(8, |_| {}).1.needs_repair);
        Ok(())
    }
}
