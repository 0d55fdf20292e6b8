// SPDX-License-Identifier: GPL-2.0

//! What overtakes a delayed READ, between two adapters.

use super::{link::*, rig::*};
use crate::faults::{Action, Kind};
use core::iter::repeat_n;
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send, Task},
    QpState, Remote, Status,
};

const REUSED: u8 = 0xff;

fn link_that_delays_reads() -> Result<(Link, Remote)> {
    let mut link = Link::new()?;
    let (_, remote) = link.far.lend(&[LENT], ANY)?;
    link.near.rig.fault(1, Action::Hold, "read")?;
    Ok((link, remote))
}

/// The near side READs and then SENDs "done". The far side reuses its memory as soon as it hears
/// that. Returns whether it heard before the READ was let go, and whether the READ got good data.
fn read_then_send(link: &Link, remote: Remote, fence: bool) -> Result<(bool, bool)> {
    let Link { near, far } = link;
    let reuse = || far.rig.write(LENT.start, repeat_n(REUSED, LENT.len()));
    far.rig.write(LENT.start, original(LENT));
    far.rig.post_recv(far.end.qp, 9, ROOM)?;
    near.rig.fault(1, Action::Hold, "read")?;
    let chain = [read(1, remote), Send { fence, ..send(2) }];
    check!(near.rig.post_sends(near.end.qp, chain).is_ok());
    // Completions keep their order, whatever the requests do.
    check!(near.is_quiet());
    let overtook = far
        .rig
        .poll(far.end.cq)
        .is_some_and(|wc| wc.has(Status::Success));
    if overtook {
        reuse();
    }
    near.rig.fault(1, Action::Hold, "none")?;
    if !overtook {
        far.expect(9, Status::Success)?;
        reuse();
    }
    near.expect(1, Status::Success)?;
    near.expect(2, Status::Success)?;
    check!(far.is_quiet() && link.is_clean());
    let is_good = near.rig.read(FETCHED).eq(original(LENT));
    check!(is_good || near.rig.read(FETCHED).all(|byte| byte == REUSED));
    Ok((overtook, is_good))
}

#[kunit_tests(vhca_fence)]
mod suite {
    use super::*;

    #[test]
    fn send_overtakes_a_read_unless_it_is_fenced() -> Result {
        let (link, remote) = link_that_delays_reads()?;
        // Each slot of the queue gets both kinds, so a flag that stayed behind would show.
        for fence in [false, true, true, false].into_iter().cycle().take(16) {
            check!(read_then_send(&link, remote, fence)? == (!fence, fence));
        }
        check!(link.near.rig.struck(1, Action::Hold, Kind::Read) == Some(16));
        check!(link.far.rig.counters(1).drop_psn == 0);
        Ok(())
    }

    #[test]
    fn only_a_fenced_send_forwards_what_was_read() -> Result {
        let (Link { near, far }, remote) = link_that_delays_reads()?;
        for fence in [false, true] {
            near.rig.write(FETCHED.start, repeat_n(0, FETCHED.len()));
            near.rig.fault(1, Action::Hold, "read")?;
            far.rig.post_recv(far.end.qp, 9, ROOM)?;
            near.post(read(1, remote))?;
            let entries = &[Entry::Good(FETCHED)];
            near.post(Send {
                entries,
                fence,
                ..send(2)
            })?;
            check!(near.is_quiet());
            near.rig.fault(1, Action::Hold, "read 0")?;
            near.expect(1, Status::Success)?;
            near.expect(2, Status::Success)?;
            far.expect(9, Status::Success)?;
            check!(far.rig.read(IN).take(LENT.len()).eq(original(LENT)) == fence);
        }
        Ok(())
    }

    #[test]
    fn fence_holds_back_what_follows_it_and_not_what_comes_before() -> Result {
        let (link, remote) = link_that_delays_reads()?;
        let Link { near, far } = &link;
        far.rig.post_recv(far.end.qp, 9, ROOM)?;
        let fenced = Send {
            fence: true,
            ..write(3, remote)
        };
        let chain = [read(1, remote), write(2, remote), fenced, send(4)];
        check!(near.rig.post_sends(near.end.qp, chain).is_ok());
        check!(far.is_quiet() && far.rig.counters(1).rdma_write.packets == 1);
        near.rig.fault(1, Action::Hold, "none")?;
        (1..=4).try_for_each(|id| near.expect(id, Status::Success).map(drop))?;
        far.expect(9, Status::Success)?;
        check!(far.rig.counters(1).rdma_write.packets == 2);
        check!(near.rig.read(FETCHED).eq(original(OUT)) && link.is_clean());
        Ok(())
    }

    #[test]
    fn reads_wait_for_the_requesters_limit_and_must_keep_the_responders() -> Result {
        let (mut link, remote) = link_that_delays_reads()?;
        let Link { near, far } = &link;
        far.rig.post_recv(far.end.qp, 9, ROOM)?;
        let chain = [read(1, remote), read(2, remote), read(3, remote), send(4)];
        check!(near.rig.post_sends(near.end.qp, chain).is_ok());
        check!(far.is_quiet() && near.rig.struck(1, Action::Hold, Kind::Read) == Some(2));
        near.rig.fault(1, Action::Hold, "none")?;
        (1..=4).try_for_each(|id| near.expect(id, Status::Success).map(drop))?;

        link.connect(|_, far| far.max_dest_rd_atomic = 1)?;
        let Link { near, far } = &link;
        near.rig.fault(1, Action::Hold, "read")?;
        check!(near.rig.post_sends(near.end.qp, chain).is_ok());
        check!(near.is_quiet() && far.rig.state(far.end.qp)? == QpState::Error);
        Ok(())
    }

    #[test]
    fn read_fails_if_its_region_is_invalidated_before_it_is_answered() -> Result {
        let (link, remote) = link_that_delays_reads()?;
        let Link { near, far } = &link;
        far.rig.post_recv(far.end.qp, 9, ROOM)?;
        check!(near
            .rig
            .post_sends(near.end.qp, [read(1, remote), send(2)])
            .is_ok());
        far.expect(9, Status::Success)?;
        far.change(Task::Invalidate(remote.key), Status::Success)?;
        near.rig.fault(1, Action::Hold, "none")?;
        near.expect(1, Status::RemoteAccess)?;
        near.expect(2, Status::Flushed)?;
        check!(link.is_clean());
        Ok(())
    }

    #[test]
    fn failure_behind_a_read_completes_in_its_turn() -> Result {
        let (Link { near, far }, remote) = link_that_delays_reads()?;
        near.rig.fault(1, Action::Fail, "rc 1 after 1")?;
        far.rig.post_recv(far.end.qp, 9, ROOM)?;
        check!(near
            .rig
            .post_sends(near.end.qp, [read(1, remote), send(2), send(3)])
            .is_ok());
        check!(near.is_quiet() && far.is_quiet());
        near.rig.fault(1, Action::Hold, "none")?;
        near.expect(1, Status::Success)?;
        near.expect(2, Status::LocalQpOperation)?;
        near.expect(3, Status::Flushed).map(drop)
    }

    #[test]
    fn delayed_read_is_flushed_and_forgotten() -> Result {
        let (mut link, remote) = link_that_delays_reads()?;
        link.near.post(read(1, remote))?;
        check!(link.near.is_quiet());
        link.near.rig.set_state(link.near.end.qp, QpState::Error)?;
        link.near.expect(1, Status::Flushed)?;
        link.connect(|_, _| {})?;
        check!(read_then_send(&link, remote, true)? == (false, true));
        check!(link.far.rig.counters(1).rdma_read.packets == 1);
        Ok(())
    }
}
