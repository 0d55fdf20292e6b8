// SPDX-License-Identifier: GPL-2.0

//! What the RC requester does while requests are outstanding.

use super::{link::*, rig::*};
use crate::faults::Action;
use kernel::{
    prelude::*,
    time::{Instant, Monotonic},
};
use rdma_provider::{Remote, Status};

/// A link with receives posted and memory lent. It has one retry and no ACK timeout, so that only
/// an answer can make the requester go back.
fn link_without_timeout() -> Result<(Link, Remote)> {
    let mut link = Link::new()?;
    let (_, remote) = link.far.lend(&[LENT], ANY)?;
    link.connect(|near, _| (near.timeout, near.retry_cnt) = (0, 1))?;
    for _ in 0..QUEUE_LEN {
        link.far.rig.post_recv(link.far.end.qp, 9, ROOM)?;
    }
    Ok((link, remote))
}

#[kunit_tests(vhca_window)]
mod suite {
    use super::*;

    #[test]
    fn post_does_not_wait_for_the_timeout_and_each_gap_draws_a_nak() -> Result {
        let mut link = Link::new()?;
        // This timeout is more than an hour.
        link.connect(|near, _| (near.timeout, near.retry_cnt) = (30, 1))?;
        let Link { near, far } = &link;
        for gaps in 1..=2 {
            (0..2).try_for_each(|_| far.rig.post_recv(far.end.qp, 9, ROOM))?;
            near.rig.fault(1, Action::Drop, "rc 1")?;
            near.post(send(1))?;
            check!(near.is_quiet() && far.is_quiet());
            near.post(send(2))?;
            for id in 1..=2 {
                near.expect(id, Status::Success)?;
                far.expect(9, Status::Success)?;
            }
            check!(far.rig.counters(1).sequence_naks_sent == gaps);
        }
        check!(near.rig.counters(1).rc_tx.packets == 4 && link.is_clean());
        Ok(())
    }

    #[test]
    fn nak_acknowledges_what_comes_before_the_gap() -> Result {
        let (Link { near, far }, _) = link_without_timeout()?;
        far.rig.fault(1, Action::Drop, "ack 1")?;
        near.rig.fault(1, Action::Drop, "rc 1 after 1")?;
        check!(near
            .rig
            .post_sends(near.end.qp, [1, 2, 3].map(send))
            .is_ok());
        (1..=3).try_for_each(|id| near.expect(id, Status::Success).map(drop))?;
        // Only the third was discarded, so the first was not resent.
        check!(far.rig.counters(1).drop_psn == 1);
        Ok(())
    }

    #[test]
    fn later_ack_does_not_cover_a_read() -> Result {
        let (Link { near, far }, remote) = link_without_timeout()?;
        far.rig.fault(1, Action::Drop, "ack 1")?;
        let chain = [read(1, remote), send(2)];
        check!(near.rig.post_sends(near.end.qp, chain).is_ok());
        (1..=2).try_for_each(|id| near.expect(id, Status::Success).map(drop))?;
        let counters = far.rig.counters(1);
        check!((counters.rdma_read.packets, counters.rc_rx.packets) == (2, 1));
        Ok(())
    }

    #[test]
    fn read_behind_a_send_gets_its_data_after_a_round_trip() -> Result {
        const LATENCY_NS: i64 = 20_000_000;

        let (Link { near, far: _far }, remote) = link_without_timeout()?;
        let fabric = &near.rig.fabric;
        fabric.with(|state| state.shared.latency_ns = LATENCY_NS);
        let (start, chain) = (Instant::<Monotonic>::now(), [send(1), read(2, remote)]);
        check!(near.rig.post_sends(near.end.qp, chain).is_ok());
        near.expect(1, Status::Success)?;
        check!(start.elapsed().as_nanos() >= 2 * LATENCY_NS);
        near.expect(2, Status::Success)?;
        check!(near.rig.read(FETCHED).eq(original(LENT)));
        Ok(())
    }
}
