// SPDX-License-Identifier: GPL-2.0

//! Reliable connections. Nothing that happens here is a violation.

use super::rig::*;
use crate::window::rnr_delay_ns;
use kernel::{
    prelude::*,
    time::{Instant, Monotonic},
};
use rdma_provider::{
    testing::{Entry, Send, Upcall},
    Access, QpState, Status,
};

#[kunit_tests(vhca_reliable)]
mod suite {
    use super::*;

    #[test]
    fn qps_that_allow_remote_access_are_counted() -> Result {
        let mut rig = Rig::new()?;
        for (flags, reads, count) in [
            (Access::LOCAL_WRITE, 0, 0),
            (Access::REMOTE_WRITE, 0, 1),
            (Access::default(), 1, 2),
        ] {
            let (mut near, _) = rig.pair(None)?;
            (near.attrs.access_flags, near.attrs.max_dest_rd_atomic) = (flags, reads);
            rig.start(&near, QpState::Rtr)?;
            let hca = rig.registration.as_ref().ok_or(ENODEV)?.provider();
            check!(hca.with(|adapter, _| Ok(adapter.objects().qp_remote_access))? == count);
        }
        Ok(())
    }

    #[test]
    fn gathers_and_scatters_without_an_srq() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        let entries = &[Entry::Good(0..10), Entry::Good(251 + 10..9000 + 251)];
        let room = &[Entry::Good(28000..28300), Entry::Good(16384..28000)];
        // The second shows that both ends counted the first one's packets alike.
        for id in 1..=2 {
            rig.post_recv(far.qp, id + 10, room)?;
            rig.post_send(
                near.qp,
                Send {
                    entries,
                    ..send(id)
                },
            )?;
            rig.expect(&near, id, Status::Success)?;
            check!(rig.expect(&far, id + 10, Status::Success)?.byte_len() == 9000);
        }
        check!(rig.read(28000..28300).eq(pattern().take(300)));
        check!(rig.read(16384..25084).eq(pattern().skip(300).take(8700)));
        check!(rig.read(25084..28000).all(|byte| byte == 0));
        check!(rig.counters(1).rc_tx.bytes == 18000 && rig.counters(2).rc_rx.packets == 2);
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn memory_is_read_after_the_post_has_returned() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.frozen(|rig| {
            rig.post_send(near.qp, send(1))?;
            rig.write(0, b"late".iter().copied());
            Ok(())
        })?;
        rig.expect(&far, 9, Status::Success)?;
        check!(rig.read(IN).take(4).eq(*b"late"));
        Ok(())
    }

    #[test]
    fn arming_gives_one_interrupt_for_the_next_completion() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        let deliver = || {
            rig.post_recv(far.qp, 9, ROOM)?;
            rig.post_send(near.qp, send(1))?;
            rig.expect(&near, 1, Status::Success).map(drop)
        };
        check!(!rig.arm(far.cq)?);
        deliver()?;
        deliver()?;
        rig.expect_upcalls(Upcall::Completion, 1)?;
        check!(rig.arm(far.cq)?);
        check!(rig.counters(2).interrupts == 1);
        deliver()?;
        rig.expect_upcalls(Upcall::Completion, 2)?;
        check!(rig.counters(1).interrupts == 0 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn first_message_in_rtr_raises_comm_est() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.pair(None)?;
        rig.start(&near, QpState::Rts)?;
        rig.start(&far, QpState::Rtr)?;
        for _ in 0..2 {
            rig.post_recv(far.qp, 9, ROOM)?;
            rig.post_send(near.qp, send(1))?;
            rig.expect(&far, 9, Status::Success)?;
            rig.expect_upcalls(Upcall::Established, 1)?;
        }
        let (near, far) = rig.connection(None)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.post_send(near.qp, send(1))?;
        rig.expect(&far, 9, Status::Success)?;
        check!(rig.counters(2).comm_est_events == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn error_flushes_both_queues_and_later_posts() -> Result {
        let mut rig = Rig::new()?;
        let (mut near, _) = rig.pair(None)?;
        near.attrs.timeout = 0;
        rig.start(&near, QpState::Rts)?;
        rig.post_recv(near.qp, 9, ROOM)?;
        rig.post_send(
            near.qp,
            Send {
                unsignaled: true,
                ..send(1)
            },
        )?;
        rig.settle()?;
        check!(rig.poll(near.cq).is_none());
        rig.set_state(near.qp, QpState::Error)?;
        rig.expect(&near, 1, Status::Flushed)?;
        rig.expect(&near, 9, Status::Flushed)?;
        rig.post_recv(near.qp, 10, ROOM)?;
        rig.expect(&near, 10, Status::Flushed)?;
        rig.post_send(near.qp, send(2))?;
        rig.settle()?;
        rig.set_state(near.qp, QpState::Reset)?;
        check!(rig.poll(near.cq).is_none());
        check!(rig.counters(1).last_wqe_events == 0 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn srq_raises_its_limit_and_last_wqe_reached_once() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(QUEUE_LEN, 1)?;
        let (near, far) = rig.connection(Some(srq))?;
        (0..3).try_for_each(|id| rig.post_srq_recv(srq, id, ROOM))?;
        rig.arm_srq(srq, 3)?;
        for id in 0..2 {
            rig.post_send(near.qp, send(1))?;
            rig.expect(&far, id, Status::Success)?;
            rig.expect_upcalls(Upcall::SrqLimit, 1)?;
        }
        for _ in 0..2 {
            rig.set_state(far.qp, QpState::Error)?;
            rig.settle()?;
            rig.expect_upcalls(Upcall::LastWqeReached, 1)?;
        }
        check!(rig.poll(far.cq).is_none());

        let (near, other) = rig.connection(Some(srq))?;
        rig.post_send(near.qp, send(1))?;
        rig.expect(&other, 2, Status::Success)?;
        check!(rig.counters(2).last_wqe_events == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn rnr_is_retried_until_there_is_a_buffer() -> Result {
        let mut rig = Rig::new()?;
        let (mut near, mut far) = rig.pair(None)?;
        near.attrs.rnr_retry = 7;
        far.attrs.min_rnr_timer = 16;
        rig.start(&near, QpState::Rts)?;
        rig.start(&far, QpState::Rts)?;
        rig.post_send(near.qp, send(1))?;
        wait_for(|| (rig.counters(1).rnr_naks_received > 8).then_some(()))?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.expect(&far, 9, Status::Success)?;
        rig.expect(&near, 1, Status::Success)?;
        check!(rig.counters(1).rc_tx.packets == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn rnr_retries_run_out_at_the_receivers_pace() -> Result {
        check!(
            [1, 2, 3, 12, 22, 31, 0].map(|code| rnr_delay_ns(code) / 1000)
                == [10, 20, 30, 640, 20_480, 491_520, 655_360]
        );
        let mut rig = Rig::new()?;
        let (mut near, mut far) = rig.pair(None)?;
        near.attrs.rnr_retry = 2;
        far.attrs.min_rnr_timer = 22;
        rig.start(&near, QpState::Rts)?;
        rig.start(&far, QpState::Rts)?;
        let start = Instant::<Monotonic>::now();
        check!(rig.post_sends(near.qp, [send(1), send(2)]).is_ok());
        rig.expect(&near, 1, Status::RnrRetryExceeded)?;
        check!(start.elapsed().as_millis() >= 40);
        rig.expect(&near, 2, Status::Flushed)?;
        check!(rig.counters(2).rnr_naks_sent == 3 && rig.counters(1).rnr_retry_exceeded == 1);
        check!(rig.state(far.qp)? == QpState::Rts && rig.is_clean());
        Ok(())
    }

    #[test]
    fn retries_run_out_when_the_cable_is_cut() -> Result {
        let mut rig = Rig::new()?;
        let (mut near, far) = rig.pair(None)?;
        near.attrs.retry_cnt = 2;
        near.attrs.timeout = 12;
        rig.start(&near, QpState::Rts)?;
        rig.start(&far, QpState::Rts)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.fabric.with(|state| state.set_link(rig.port(2), false));
        let start = Instant::<Monotonic>::now();
        rig.post_send(near.qp, send(1))?;
        rig.expect(&near, 1, Status::RetryExceeded)?;
        check!(start.elapsed().as_nanos() >= 3 * (4096 << 12));
        check!(rig.counters(1).ack_timeouts == 3 && rig.counters(1).retry_exceeded == 1);
        check!(rig.state(near.qp)? == QpState::Error && rig.is_clean());
        Ok(())
    }

    #[test]
    fn wrong_psn_pkey_or_peer_delivers_nothing() -> Result {
        type Flaw = fn(&mut End);

        let mut rig = Rig::new()?;
        let flaws: [(Flaw, Status); 4] = [
            (|far| far.attrs.rq_psn -= 1, Status::RetryExceeded),
            // It looks like a repeat, which is acknowledged.
            (|far| far.attrs.rq_psn = 0, Status::Success),
            (|far| far.attrs.pkey_index = 1, Status::RetryExceeded),
            (|far| far.attrs.dest_qpn += 1, Status::RetryExceeded),
        ];
        for (flaw, status) in flaws {
            let (near, mut far) = rig.pair(None)?;
            flaw(&mut far);
            rig.start(&near, QpState::Rts)?;
            rig.start(&far, QpState::Rts)?;
            rig.post_recv(far.qp, 9, ROOM)?;
            rig.post_send(near.qp, send(1))?;
            rig.expect(&near, 1, status)?;
            check!(rig.poll(far.cq).is_none());
        }
        let counters = rig.counters(2);
        check!((counters.drop_psn, counters.drop_pkey, counters.drop_no_qp) == (2, 1, 1));
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn message_too_long_for_its_buffer_stops_both_ends() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(1, 1)?;
        let (near, far) = rig.connection(Some(srq))?;
        let end = IN.start + OUT.len() - 1;
        rig.post_srq_recv(srq, 9, &[Entry::Good(IN.start..end)])?;
        rig.post_send(near.qp, send(1))?;
        rig.expect(&far, 9, Status::LocalLength)?;
        rig.expect(&near, 1, Status::RemoteInvalidRequest)?;
        rig.expect_upcalls(Upcall::LastWqeReached, 1)?;
        check!(rig.read(end..IN.end).all(|byte| byte == 0));
        check!(rig.is_clean());
        Ok(())
    }
}
