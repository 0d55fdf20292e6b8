// SPDX-License-Identifier: GPL-2.0

//! What a send queue posts, and when it gives each message back.

use super::{completions, memory::*, provider::*, start, Bell};
use crate::{bindings, SendConfig, SendFlag, SendFlags, SendQueue, WcStatus};
use core::ops::Range;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

const SUCCESS: bindings::ib_wc_status = bindings::ib_wc_status_IB_WC_SUCCESS;

type Returned = KVec<(u32, WcStatus)>;

/// The test fixture: the send queue of an RC QP on a mock adapter.
struct Rig {
    queue: SendQueue<Letter, ()>,
    bell: Arc<Bell>,
    adapter: Adapter,
}

impl Rig {
    fn new(depth: u32) -> Result<Self> {
        Self::with_deepest(depth, None)
    }

    fn with_deepest(depth: u32, deepest: Option<u32>) -> Result<Self> {
        Self::with_script(depth, |script| script.deepest_send_queue = deepest)
    }

    fn with_script(depth: u32, change: impl FnOnce(&mut Script)) -> Result<Self> {
        let ((adapter, pd), bell) = (Adapter::new()?, Bell::new()?);
        change(&mut adapter.script());
        let config = SendConfig {
            depth,
            max_sge: u32::MAX,
            completions: completions(&bell),
            events: Bell::new()?,
        };
        let queue = SendQueue::send_only(&pd, config)?;
        start(queue.qp())?;
        Ok(Self {
            queue,
            bell,
            adapter,
        })
    }

    fn push(&mut self, serial: u32, segments: usize) -> Result {
        self.queue
            .push(Letter::new(&self.adapter.script, serial, segments)?, ())
    }

    /// Pushes these messages and posts them. Returns the result of the post, and the messages that
    /// were refused.
    fn send(&mut self, mut serials: Range<u32>) -> Result<(Result, Returned)> {
        serials.try_for_each(|serial| self.push(serial, 1))?;
        let mut refused = Returned::with_capacity(MAX_DEPTH as usize, GFP_KERNEL)?;
        let result = self.queue.post(|letter, (), status| {
            let _ = refused.push_within_capacity((letter.serial, status));
        });
        Ok((result, refused))
    }

    /// Which of the accepted requests have `flag`.
    fn flagged(&self, flag: SendFlag) -> impl Iterator<Item = usize> + '_ {
        let has_flag = move |request: Request| request.flags & flag as u32 != 0;
        (0..self.adapter.posts().0)
            .filter(move |&index| self.adapter.request(index).is_ok_and(has_flag))
    }

    /// Completes the accepted WR with this index, counted from 0.
    fn complete(&self, index: usize, status: bindings::ib_wc_status) -> Result {
        self.adapter
            .complete(self.adapter.request(index)?.id, status, 0)
    }

    fn reap(&mut self) -> Result<Returned> {
        let mut done = Returned::with_capacity(MAX_DEPTH as usize, GFP_KERNEL)?;
        self.queue.reap(|letter, (), status| {
            let _ = done.push_within_capacity((letter.serial, status));
        });
        Ok(done)
    }

    fn reaps_as_sent(&mut self, serials: Range<u32>) -> bool {
        let sent = serials.map(|serial| (serial, WcStatus::Success));
        self.reap().is_ok_and(|done| done.into_iter().eq(sent))
    }
}

#[kunit_tests(rdma_send)]
mod suite {
    use super::*;

    #[test]
    fn chain_has_one_doorbell_and_few_completions() -> Result {
        let mut rig = Rig::new(64)?;
        rig.send(0..0)?.0?;
        rig.send(0..40)?.0?;
        assert_eq!(rig.adapter.posts(), (40, 1));
        assert!(rig.flagged(SendFlag::Signalled).eq([15, 31, 39]));

        assert!(rig.reaps_as_sent(0..0));
        rig.complete(15, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..16));
        assert_eq!((rig.queue.outstanding(), rig.queue.unposted()), (24, 0));
        Ok(())
    }

    #[test]
    fn signalling_keeps_other_flags_and_a_reused_slot_has_none() -> Result {
        let mut rig = Rig::new(32)?;
        for serial in 0..20 {
            let flags = match serial {
                3 | 15 | 19 => SendFlag::Fence.into(),
                _ => SendFlags::empty(),
            };
            rig.queue
                .push_with(Letter::new(&rig.adapter.script, serial, 1)?, (), flags)?;
        }
        rig.send(20..20)?.0?;
        rig.complete(19, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..20));
        rig.send(20..52)?.0?;
        assert!(rig.flagged(SendFlag::Fence).eq([3, 15, 19]));
        assert!(rig.flagged(SendFlag::Signalled).eq([15, 19, 35, 51]));
        Ok(())
    }

    #[test]
    fn connection_is_never_asked_for_a_checksum() -> Result {
        let mut rig = Rig::new(4)?;
        let letter = Letter::new(&rig.adapter.script, 0, 1)?;
        let flags = SendFlag::IpChecksum.into();
        assert_eq!(rig.queue.push_with(letter, (), flags), Err(EOPNOTSUPP));
        assert_eq!(rig.queue.outstanding(), 0);
        Ok(())
    }

    #[test]
    fn queue_holds_exactly_its_depth_on_every_lap() -> Result {
        let mut rig = Rig::new(16)?;
        rig.send(0..3)?.0?;
        for first in [0, 13, 26, 39] {
            for serial in first + 3..first + 16 {
                assert!(!rig.queue.is_full());
                rig.send(serial..serial + 1)?.0?;
            }
            assert!(rig.queue.is_full());
            assert_eq!(rig.push(99, 1), Err(ENOSPC));
            (first..first + 13).try_for_each(|index| rig.complete(index as usize, SUCCESS))?;
            assert!(rig.reaps_as_sent(first..first + 13));
        }
        Ok(())
    }

    #[test]
    fn request_lists_the_segments_and_one_too_many_takes_no_slot() -> Result {
        let mut rig = Rig::new(4)?;
        assert_eq!(rig.queue.max_sge(), MAX_SGE);
        assert_eq!(rig.push(0, MAX_SGE as usize + 1), Err(EMSGSIZE));
        assert_eq!(rig.queue.outstanding(), 0);

        let letter = Letter::new(&rig.adapter.script, 1, 2)?;
        let (start, len) = (letter.bytes.as_ptr() as u64, SEGMENT_LEN as u32);
        rig.queue.push(letter, ())?;
        rig.send(2..3)?.0?;
        let segments = [(start, len), (start + u64::from(len), len), (0, 0)];
        assert_eq!(rig.adapter.request(0)?.entries[..3], segments);
        Ok(())
    }

    #[test]
    fn message_is_inline_up_to_what_the_adapter_has_granted() -> Result {
        const INLINE: u32 = bindings::ib_send_flags_IB_SEND_INLINE as u32;
        let mut rig = Rig::with_script(4, |script| script.max_inline = 2 * SEGMENT_LEN as u32)?;
        for (serial, segments) in [(0, 2), (1, 3)] {
            let mut letter = Letter::new(&rig.adapter.script, serial, segments)?;
            letter.is_whole = true;
            rig.queue.push(letter, ())?;
        }
        rig.send(0..0)?.0?;
        let shape = |request: Request| (request.flags & INLINE, request.entries[0].1 as usize);
        assert_eq!(shape(rig.adapter.request(0)?), (INLINE, 2 * SEGMENT_LEN));
        assert_eq!(shape(rig.adapter.request(1)?), (0, 3 * SEGMENT_LEN));
        rig.complete(1, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..2));
        Ok(())
    }

    #[test]
    fn error_is_that_of_the_request_which_it_names() -> Result {
        let mut rig = Rig::new(8)?;
        rig.send(0..5)?.0?;
        rig.complete(1, bindings::ib_wc_status_IB_WC_RETRY_EXC_ERR)?;
        rig.complete(2, bindings::ib_wc_status_IB_WC_RNR_RETRY_EXC_ERR)?;
        rig.complete(3, bindings::ib_wc_status_IB_WC_LOC_PROT_ERR)?;
        rig.complete(4, bindings::ib_wc_status_IB_WC_WR_FLUSH_ERR)?;
        let ends = [
            WcStatus::Success,
            WcStatus::RetryExcErr,
            WcStatus::RnrRetryExcErr,
            WcStatus::OtherErr,
            WcStatus::WrFlushErr,
        ];
        assert!(rig.reap()?.into_iter().eq((0..).zip(ends)));
        Ok(())
    }

    #[test]
    fn completion_for_what_is_not_in_flight_frees_nothing() -> Result {
        let mut rig = Rig::new(4)?;
        rig.send(0..3)?.0?;
        rig.complete(2, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..3));
        rig.send(3..5)?.0?;
        rig.push(5, 1)?;
        for id in [
            rig.adapter.request(0)?.id,
            rig.adapter.request(4)?.id + 1,
            u64::MAX,
        ] {
            rig.adapter.complete(id, SUCCESS, 0)?;
        }
        assert!(rig.reaps_as_sent(0..0));
        Ok(())
    }

    #[test]
    fn only_the_refused_end_of_a_chain_comes_back() -> Result {
        let mut rig = Rig::new(8)?;
        rig.adapter.script().room = Some(2);
        let (result, mut refused) = rig.send(0..4)?;
        refused.sort_unstable_by_key(|&(serial, _)| serial);
        assert_eq!(result, Err(ENOMEM));
        assert_eq!(refused, [(2, WcStatus::OtherErr), (3, WcStatus::OtherErr)]);

        rig.adapter.script().room = None;
        rig.send(2..3)?.0?;
        assert_eq!(rig.adapter.posts(), (3, 2));
        rig.complete(2, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..3));
        Ok(())
    }

    #[test]
    fn completion_is_expected_only_up_to_the_last_signalled_request() -> Result {
        let mut rig = Rig::new(32)?;
        rig.adapter.script().room = Some(2);
        assert!(rig.send(0..4)?.0.is_err() && !rig.queue.expects_completion());

        // The 16th WR of a chain is signalled, and here the adapter accepts two more WRs after it.
        rig.adapter.script().room = Some(20);
        assert!(rig.send(2..24)?.0.is_err() && rig.queue.expects_completion());
        rig.complete(17, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..18) && !rig.queue.expects_completion());

        rig.adapter.script().room = None;
        assert!(rig.send(20..21)?.0.is_ok() && rig.queue.expects_completion());
        rig.complete(20, SUCCESS)?;
        assert!(rig.reaps_as_sent(18..21) && !rig.queue.expects_completion());
        Ok(())
    }

    #[test]
    fn failure_that_names_no_request_gives_nothing_back() -> Result {
        let mut rig = Rig::new(8)?;
        rig.adapter.script().fails_vaguely = true;
        let (result, refused) = rig.send(0..3)?;
        assert_eq!((result, refused.len()), (Err(EIO), 0));
        rig.complete(2, SUCCESS)?;
        assert!(rig.reaps_as_sent(0..3));
        Ok(())
    }

    #[test]
    fn messages_outlast_their_queue_pair() -> Result {
        let mut rig = Rig::new(4)?;
        rig.send(0..3)?.0?;
        let early = EARLY_DROPS.load(Relaxed);
        let qp = rig.queue.qp().clone();
        drop(rig.queue);
        drop(qp);
        assert_eq!(EARLY_DROPS.load(Relaxed), early);
        Ok(())
    }

    #[test]
    fn senders_are_released_while_their_messages_stay() -> Result {
        let mut rig = Rig::new(4)?;
        rig.send(0..2)?.0?;
        rig.queue.orphan_all();
        rig.send(2..3)?.0?;
        rig.complete(2, SUCCESS)?;
        let mut free = [None; 3];
        rig.queue
            .reap(|letter, (), _| free[letter.serial as usize] = Some(letter.sender_is_free));
        assert_eq!(free, [true, true, false].map(Some));
        Ok(())
    }

    #[test]
    fn depth_shrinks_to_what_the_adapter_gives() -> Result {
        for (wish, deepest, depth) in [
            (100, None, 64),
            (5000, None, MAX_DEPTH),
            (1024, Some(300), 256),
        ] {
            let mut rig = Rig::with_deepest(wish, deepest)?;
            while rig.push(0, 1).is_ok() {}
            assert_eq!(rig.queue.outstanding(), depth);
        }
        assert_eq!(Rig::new(0).err(), Some(EINVAL));
        assert_eq!(Rig::with_deepest(1024, Some(0)).err(), Some(ENOMEM));
        Ok(())
    }

    #[test]
    fn failed_completion_queue_is_not_believed() -> Result {
        let mut rig = Rig::new(4)?;
        rig.send(0..1)?.0?;
        rig.complete(0, SUCCESS)?;
        assert!(rig.queue.arm() && !rig.queue.qp().has_failed());
        rig.adapter.interrupt(true)?;
        assert!(rig.bell.rings() == 1 && rig.queue.qp().has_failed());
        assert!(rig.reaps_as_sent(0..0));
        Ok(())
    }
}
