// SPDX-License-Identifier: GPL-2.0

//! Each kind of violation is refused, and counted as that kind alone.

use super::rig::*;
use crate::violation::Violation;
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send, Task, Upcall},
    QpAttrs, QpKind, QpState, Status,
};

/// A send from `entry` fails, and so does a receive into it.
fn memory_is_refused(entry: Entry, kind: Violation) -> Result {
    let (mut rig, entries) = (Rig::new()?, &[entry][..]);
    let (near, far) = rig.connection(None)?;
    rig.post_recv(far.qp, 9, ROOM)?;
    let unsignaled = true;
    rig.post_send(
        near.qp,
        Send {
            entries,
            unsignaled,
            ..send(1)
        },
    )?;
    rig.expect(&near, 1, Status::LocalProtection)?;
    check!(rig.state(near.qp)? == QpState::Error);
    check!(rig.poll(far.cq).is_none());
    check!(rig.counted(kind, 1));

    let (near, far) = rig.connection(None)?;
    rig.post_recv(far.qp, 9, entries)?;
    rig.post_send(near.qp, send(1))?;
    rig.expect(&far, 9, Status::LocalProtection)?;
    rig.expect(&near, 1, Status::RemoteOperation)?;
    check!(rig.read(IN).all(|byte| byte == 0));
    check!(rig.counted(kind, 2));
    Ok(())
}

#[kunit_tests(vhca_misuse)]
mod suite {
    use super::*;

    #[test]
    fn send_before_rts() -> Result {
        let mut rig = Rig::new()?;
        let (near, _) = rig.pair(None)?;
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            check!(rig.post_send(near.qp, send(1)) == Err(EINVAL));
            rig.advance(near.qp, state, &near.attrs)?;
        }
        rig.settle()?;
        check!(rig.counters(1).rc_tx.packets == 0);
        check!(rig.counted(Violation::SendBeforeRts, 3));
        Ok(())
    }

    #[test]
    fn recv_in_reset() -> Result {
        let mut rig = Rig::new()?;
        let (near, _) = rig.pair(None)?;
        check!(rig.post_recv(near.qp, 1, ROOM) == Err(EINVAL));
        rig.start(&near, QpState::Init)?;
        rig.post_recv(near.qp, 1, ROOM)?;
        check!(rig.counted(Violation::RecvInReset, 1));
        Ok(())
    }

    #[test]
    fn recv_on_srq_qp() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(QUEUE_LEN, 1)?;
        let (_, far) = rig.connection(Some(srq))?;
        check!(rig.post_recv(far.qp, 1, ROOM) == Err(EINVAL));
        check!(rig.counted(Violation::RecvOnSrqQp, 1));
        Ok(())
    }

    #[test]
    fn send_queue_is_full_until_a_later_completion_is_polled() -> Result {
        let mut rig = Rig::new()?;
        let (near, _, _, signaled) = rig.datagrams()?;
        let quiet = Send {
            id: 0,
            unsignaled: true,
            ..signaled
        };
        let chain = [quiet, quiet, signaled, quiet, quiet];
        check!(rig.post_sends(near.qp, chain) == Err((ENOMEM, 4)));
        rig.settle()?;
        check!(rig.counters(1).ud_tx.packets == 4);
        check!(rig.post_send(near.qp, quiet) == Err(ENOMEM));

        rig.expect(&near, 1, Status::Success)?;
        check!(rig.poll(near.cq).is_none());
        check!(rig.post_sends(near.qp, [quiet; 4]) == Err((ENOMEM, 3)));
        check!(rig.counted(Violation::SendQueueFull, 3));
        Ok(())
    }

    #[test]
    fn recv_queue_is_full_until_its_completion_is_polled() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(1, 1)?;
        let (near, far) = rig.connection(Some(srq))?;
        for id in 0..QUEUE_LEN {
            rig.post_recv(near.qp, id.into(), ROOM)?;
        }
        check!(rig.post_recv(near.qp, 9, ROOM) == Err(ENOMEM));

        rig.post_srq_recv(srq, 9, ROOM)?;
        rig.post_send(near.qp, send(1))?;
        rig.expect(&near, 1, Status::Success)?;
        check!(rig.post_srq_recv(srq, 9, ROOM) == Err(ENOMEM));
        rig.expect(&far, 9, Status::Success)?;
        rig.post_srq_recv(srq, 9, ROOM)?;
        check!(rig.counted(Violation::RecvQueueFull, 2));
        Ok(())
    }

    #[test]
    fn too_many_sges() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(QUEUE_LEN, 2)?;
        let (near, _) = rig.connection(Some(srq))?;
        let entries = &[const { Entry::Good(OUT) }; 3];
        check!(rig.post_send(near.qp, Send { entries, ..send(1) }) == Err(EINVAL));
        check!(rig.post_recv(near.qp, 1, entries) == Err(EINVAL));
        check!(rig.post_srq_recv(srq, 1, entries) == Err(EINVAL));
        check!(rig.counted(Violation::TooManySges, 3));
        Ok(())
    }

    #[test]
    fn bad_request_is_allowed_only_as_a_drain_marker() -> Result {
        let mut rig = Rig::new()?;
        let (near, _) = rig.connection(None)?;
        let atomic = Send {
            task: Task::Atomic,
            ..send(1)
        };
        check!(rig.post_send(near.qp, atomic) == Err(EINVAL));
        rig.set_state(near.qp, QpState::Error)?;
        rig.post_send(near.qp, atomic)?;
        rig.expect(&near, 1, Status::Flushed)?;
        check!(rig.counted(Violation::BadRequest, 1));
        Ok(())
    }

    #[test]
    fn bad_lkey() -> Result {
        memory_is_refused(Entry::WrongKey(IN), Violation::BadLkey)
    }

    #[test]
    fn bad_address() -> Result {
        memory_is_refused(Entry::Nowhere, Violation::BadAddress)
    }

    #[test]
    fn oversized_datagram_stops_only_the_send_queue() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams()?;
        rig.post_recv(near.qp, 8, ROOM)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        let long = Send {
            id: 2,
            entries: &[Entry::Good(0..4097)],
            ..good
        };
        let quiet = Send {
            id: 3,
            unsignaled: true,
            ..good
        };
        check!(rig.post_sends(near.qp, [long, quiet]).is_ok());
        rig.expect(&near, 2, Status::LocalLength)?;
        rig.expect(&near, 3, Status::Flushed)?;
        check!(rig.state(near.qp)? == QpState::Sqe);

        let back = Some((
            rig.create_ah(&path_from(2), false)?,
            rig.number(near.qp),
            QKEY,
        ));
        rig.post_send(
            far.qp,
            Send {
                to: back,
                unsignaled: true,
                ..good
            },
        )?;
        rig.expect(&near, 8, Status::Success)?;
        rig.set_state(near.qp, QpState::Rts)?;
        rig.post_send(near.qp, good)?;
        rig.expect(&far, 9, Status::Success)?;
        check!(rig.counted(Violation::OversizedSend, 1));
        Ok(())
    }

    #[test]
    fn dead_ah_is_refused_when_posted() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, ah, good) = rig.datagrams()?;
        let foreign = Some((
            rig.create_ah(&path_from(1), true)?,
            rig.number(far.qp),
            QKEY,
        ));
        rig.post_send(near.qp, good)?;
        rig.expect(&near, 1, Status::Success)?;
        rig.destroy_ah(ah);
        check!(rig.is_clean());
        for to in [good.to, foreign, None] {
            check!(rig.post_send(near.qp, Send { to, ..good }) == Err(EINVAL));
        }
        check!(rig.counted(Violation::DeadAh, 3));
        Ok(())
    }

    #[test]
    fn dead_ah_is_counted_when_a_send_still_names_it() -> Result {
        let mut rig = Rig::new()?;
        let (near, _, ah, good) = rig.datagrams()?;
        rig.frozen(|rig| rig.post_send(near.qp, good).map(|()| rig.destroy_ah(ah)))?;
        rig.expect(&near, 1, Status::LocalQpOperation)?;
        check!(rig.counters(1).ud_tx.packets == 0);
        check!(rig.counted(Violation::DeadAh, 1));

        let (near, _, ah, good) = rig.datagrams()?;
        rig.post_send(
            near.qp,
            Send {
                unsignaled: true,
                ..good
            },
        )?;
        rig.settle()?;
        rig.destroy_ah(ah);
        check!(rig.counted(Violation::DeadAh, 2));
        Ok(())
    }

    #[test]
    fn bad_modify() -> Result {
        let mut rig = Rig::new()?;
        let (near, _) = rig.pair(None)?;
        let beyond = QpAttrs {
            pkey_index: 32,
            ..near.attrs
        };
        check!(rig.advance(near.qp, QpState::Rts, &near.attrs) == Err(EINVAL));
        check!(rig.set_state(near.qp, QpState::Init) == Err(EINVAL));
        check!(rig.advance(near.qp, QpState::Init, &beyond) == Err(EINVAL));
        check!(rig.set_state(near.qp, QpState::Error) == Err(EINVAL));
        check!(rig.state(near.qp)? == QpState::Reset);

        rig.start(&near, QpState::Rtr)?;
        rig.set_state(near.qp, QpState::Error)?;
        check!(rig.advance(near.qp, QpState::Rts, &near.attrs) == Err(EINVAL));
        check!(rig.counted(Violation::BadModify, 3));
        Ok(())
    }

    #[test]
    fn cq_overrun() -> Result {
        let mut rig = Rig::new()?;
        let (_, _, _, good) = rig.datagrams()?;
        let cq = rig.create_cq(2, 0)?;
        let end = rig.end_from(1, &Rig::plan(QpKind::Ud, cq, None))?;
        rig.start(&end, QpState::Rts)?;
        check!(rig.post_sends(end.qp, [good; 2]).is_ok());
        rig.settle()?;
        check!(rig.is_clean());
        check!(rig.post_sends(end.qp, [good; 2]).is_ok());
        rig.expect_upcalls(Upcall::CqError, 1)?;
        rig.expect_upcalls(Upcall::QpFatal, 1)?;
        check!(rig.state(end.qp)? == QpState::Error);
        check!(rig.counted(Violation::CqOverrun, 1));
        Ok(())
    }

    #[test]
    fn leaked_object() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(1, 1)?;
        rig.end(QpKind::Rc, 1, Some(srq))?;
        rig.create_ah(&path_from(1), false)?;
        rig.registration = None;
        // Those, the queue pair's CQ, and the consumer's two PDs.
        check!(rig.counted(Violation::LeakedObject, 6));
        Ok(())
    }

    #[test]
    fn sizes_beyond_the_options_are_refused_but_not_counted() -> Result {
        let mut rig = Rig::with_options("max_srq_wr=8 max_srq_sge=2 max_send_sge=1 vectors=2")?;
        let cq = rig.create_cq(1, 1)?;
        rig.create_srq(8, 2)?;
        check!(rig.create_srq(9, 2).err() == Some(EINVAL));
        check!(rig.create_srq(8, 3).err() == Some(EINVAL));
        check!(rig.create_cq(1, 2).err() == Some(EINVAL));
        check!(rig.create_qp(&Rig::plan(QpKind::Rc, cq, None)).err() == Some(EINVAL));
        check!(rig.is_clean());
        drop(rig);
        check!(Rig::with_options("srq=0")?.create_srq(1, 1).err() == Some(EOPNOTSUPP));
        Ok(())
    }
}
