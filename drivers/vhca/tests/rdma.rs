// SPDX-License-Identifier: GPL-2.0

//! Memory regions, READ and WRITE, between two adapters.

use super::{link::*, rig::*};
use crate::{faults::Action, violation::Violation};
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send, Task, Upcall},
    Access, QpState, Remote, Status,
};

/// Fails unless the far side refuses `send` with `status`, is told, and no memory changes.
fn is_refused(link: &mut Link, send: Send<'_>, status: Status) -> Result {
    let Link { near, far } = &*link;
    let upcall = match status {
        Status::RemoteAccess => Upcall::AccessError,
        _ => Upcall::RequestError,
    };
    let (upcalls, refused) = (far.rig.upcalls(upcall), far.rig.counters(1).rdma_refused);
    near.run(send, status)?;
    far.rig.expect_upcalls(upcall, upcalls + 1)?;
    check!(far.rig.counters(1).rdma_refused == refused + 1);
    for side in [near, far] {
        check!(side.rig.state(side.end.qp)? == QpState::Error);
    }
    let around = LENT.start - 4..LENT.end + 4;
    check!(far.rig.read(around.clone()).eq(original(around)));
    check!(near.rig.read(FETCHED).all(|byte| byte == 0) && link.is_clean());
    link.connect(|_, _| {})
}

fn is_out_of_reach(link: &mut Link, remote: Remote) -> Result {
    is_refused(link, read(1, remote), Status::RemoteAccess)?;
    is_refused(link, write(1, remote), Status::RemoteAccess)
}

#[kunit_tests(vhca_rdma)]
mod suite {
    use super::*;

    #[test]
    fn read_and_write_cross_scattered_pages() -> Result {
        let mut link = Link::new()?;
        let parts = [12000..12288, 4096..8192, 0..200];
        let (_, mut remote) = link.far.lend(&parts, ANY)?;
        let Link { near, far } = &link;
        let region = || parts.iter().flat_map(|part| far.rig.read(part.clone()));
        remote.address += 8;

        let entries = &[Entry::Good(28000..28300), Entry::Good(20000..24270)];
        let wc = near.run(
            Send {
                entries,
                ..read(1, remote)
            },
            Status::Success,
        )?;
        let fetched = [28000..28300, 20000..24270].into_iter();
        let fetched = fetched.flat_map(|part| near.rig.read(part));
        check!(wc.byte_len() == 4570 && fetched.eq(region().skip(8).take(4570)));

        let entries = &[Entry::Good(1..1001), Entry::Good(9000..12570)];
        near.run(
            Send {
                entries,
                ..write(2, remote)
            },
            Status::Success,
        )?;
        let expected = [12000..12008, 1..1001, 9000..12570, 194..200];
        check!(region().eq(expected.into_iter().flat_map(original)));

        let counters = far.rig.counters(1);
        check!((counters.rdma_read.bytes, counters.rdma_write.bytes) == (4570, 4570));
        check!(counters.rc_rx.packets == 0 && far.is_quiet() && link.is_clean());
        Ok(())
    }

    #[test]
    fn mapping_stops_at_a_gap_and_when_the_region_is_full() -> Result {
        let mut rig = Rig::new()?;
        check!(rig.alloc_mr(0, false).is_err() && rig.alloc_mr(513, false).is_err());
        let mr = rig.alloc_mr(2, false)?;
        check!(rig.map_mr(mr, &[0..100, 4096..8192]) == Ok(1));
        check!(rig.map_mr(mr, &[0..4096, 8192..12288, 16384..20480]) == Ok(2));
        rig.refuse("alloc_mr 1")?;
        check!(rig.alloc_mr(1, false).err() == Some(ENOMEM));
        Ok(())
    }

    #[test]
    fn bounds_are_kept_to_the_byte() -> Result {
        let mut link = Link::new()?;
        let (_, remote) = link.far.lend(&[LENT], ANY)?;
        for address in [remote.address - 1, remote.address + 1, 0, u64::MAX - 10] {
            is_out_of_reach(&mut link, Remote { address, ..remote })?;
        }
        link.near.run(read(1, remote), Status::Success).map(drop)
    }

    #[test]
    fn key_works_only_while_it_is_registered() -> Result {
        let mut link = Link::new()?;
        let (mr, old) = link.far.mapped(&[LENT], false)?;
        let new = Remote {
            key: old.key + 1,
            ..old
        };
        is_out_of_reach(&mut link, old)?;
        link.far
            .change(Task::Register(mr, old.key, ANY), Status::Success)?;
        // Another use of the region, another region, and the key that is for local use.
        for key in [new.key, old.key + 0x100, 0x700] {
            is_out_of_reach(&mut link, Remote { key, ..old })?;
        }
        link.far
            .change(Task::Invalidate(old.key), Status::Success)?;
        is_out_of_reach(&mut link, old)?;
        link.far
            .change(Task::Register(mr, new.key, ANY), Status::Success)?;
        is_out_of_reach(&mut link, old)?;

        // What is mapped counts only from the next registration.
        link.far.rig.map_mr(mr, &[OUT])?;
        link.near.run(read(1, new), Status::Success)?;
        check!(link.near.rig.read(FETCHED).eq(original(LENT)));
        link.near.rig.write(FETCHED.start, FETCHED.map(|_| 0));
        link.far.rig.dereg_mr(mr);
        is_out_of_reach(&mut link, new)
    }

    #[test]
    fn region_and_queue_pair_must_both_allow_it() -> Result {
        let mut link = Link::new()?;
        let for_writing = Access::LOCAL_WRITE.and(Access::REMOTE_WRITE);
        let (_, remote) = link.far.lend(&[LENT], for_writing)?;
        is_refused(&mut link, read(1, remote), Status::RemoteAccess)?;
        let (_, remote) = link
            .far
            .lend(&[LENT], Access::LOCAL_WRITE.and(Access::REMOTE_READ))?;
        is_refused(&mut link, write(1, remote), Status::RemoteAccess)?;

        let (_, remote) = link.far.lend(&[LENT], ANY)?;
        for (send, access, reads) in [
            (read(1, remote), Access::REMOTE_WRITE, 1),
            (read(1, remote), ANY, 0),
            (write(1, remote), Access::REMOTE_READ, 1),
        ] {
            link.connect(|_, far| (far.access_flags, far.max_dest_rd_atomic) = (access, reads))?;
            is_refused(&mut link, send, Status::RemoteInvalidRequest)?;
        }
        Ok(())
    }

    #[test]
    fn region_is_not_reached_through_another_protection_domain() -> Result {
        let mut link = Link::new()?;
        let (_, remote) = link.far.lend(&[LENT], ANY)?;
        let mut plan = Rig::plan(rdma_provider::QpKind::Rc, link.far.end.cq, None);
        plan.foreign = true;
        link.far.end = link.far.rig.end_from(1, &plan)?;
        link.connect(|_, _| {})?;
        is_out_of_reach(&mut link, remote)
    }

    #[test]
    fn empty_transfer_needs_no_key() -> Result {
        let Link { near, far: _far } = Link::new()?;
        let remote = Remote { key: 0, address: 0 };
        near.change(Task::Read(remote), Status::Success)?;
        near.change(Task::Write(remote), Status::Success)
    }

    #[test]
    fn after_a_lost_answer_a_read_is_done_again_and_a_write_is_not() -> Result {
        let mut link = Link::new()?;
        let (_, remote) = link.far.lend(&[LENT], ANY)?;
        link.connect(|near, _| near.retry_cnt = 1)?;
        for send in [write(1, remote), read(2, remote)] {
            link.far.rig.fault(1, Action::Drop, "ack 1")?;
            link.near.run(send, Status::Success)?;
        }
        let counters = link.far.rig.counters(1);
        check!((counters.rdma_write.packets, counters.rdma_read.packets) == (1, 2));
        check!(link.near.rig.read(FETCHED).eq(original(OUT)) && link.is_clean());
        Ok(())
    }

    #[test]
    fn bad_registration() -> Result {
        let mut link = Link::new()?;
        let (live, Remote { key: live_key, .. }) = link.far.lend(&[LENT], ANY)?;
        let (free, Remote { key, .. }) = link.far.mapped(&[LENT], false)?;
        let (foreign, foreign_start) = link.far.mapped(&[LENT], true)?;
        let foreign_key = foreign_start.key;
        let tasks = [
            Task::Register(live, live_key + 1, ANY),
            Task::Register(free, live_key, ANY),
            Task::Register(free, key, Access::REMOTE_WRITE),
            Task::Register(foreign, foreign_key, ANY),
            Task::Invalidate(live_key + 1),
            Task::Invalidate(foreign_key),
            Task::Invalidate(0),
        ];
        for task in tasks {
            link.far.change(task, Status::MemoryBind)?;
            link.connect(|_, _| {})?;
        }

        let far = &mut link.far;
        far.rig.fault(1, Action::Hold, "rc")?;
        far.post(Send {
            task: Task::Register(free, key, ANY),
            ..Send::default()
        })?;
        far.rig.dereg_mr(free);
        far.rig.fault(1, Action::Hold, "none")?;
        far.expect(0, Status::MemoryBind)?;
        check!(far
            .rig
            .counted(Violation::BadRegistration, tasks.len() as u64 + 1));
        Ok(())
    }

    #[test]
    fn requester_is_checked_too() -> Result {
        let mut link = Link::new()?;
        let (_, remote) = link.far.lend(&[LENT], ANY)?;
        let entries = &[Entry::WrongKey(FETCHED)];
        link.near.run(
            Send {
                entries,
                ..read(1, remote)
            },
            Status::LocalProtection,
        )?;
        check!(link.near.rig.counted(Violation::BadLkey, 1));
        drop(link);

        // These queue pairs may have no READ under way, or are not connected.
        let mut rig = Rig::new()?;
        let ((connected, _), (datagram, ..)) = (rig.connection(None)?, rig.datagrams()?);
        check!(rig.post_send(connected.qp, read(1, remote)) == Err(EINVAL));
        check!(rig.post_send(datagram.qp, write(1, remote)) == Err(EINVAL));
        check!(rig.counted(Violation::BadRequest, 2));
        Ok(())
    }
}
