// SPDX-License-Identifier: GPL-2.0

//! Queue pairs, queues and adapters that are put in error.

use super::rig::*;
use kernel::prelude::*;
use rdma_provider::{testing::Upcall, QpKind, QpState, Status};

fn has_failed(rig: &Rig, end: &End) -> bool {
    rig.state(end.qp) == Ok(QpState::Error)
}

#[kunit_tests(vhca_breakage)]
mod suite {
    use super::*;

    #[test]
    fn qps_break_by_kind_port_and_count_and_are_flushed() -> Result {
        let mut rig = Rig::new()?;
        let (ud, ud_far, _, _) = rig.datagrams()?;
        let (first, far) = rig.connection(None)?;
        let (second, _) = rig.connection(None)?;
        let failed = || [ud, first, second, ud_far, far].map(|end| has_failed(&rig, &end));
        rig.post_recv(ud.qp, 9, ROOM)?;
        for line in ["", "qp", "rc_qp 0", "rc_qp many", "rc_qp 1 after 1"] {
            check!(rig.break_objects(1, line) == Err(EINVAL));
        }
        rig.break_objects(1, "ud_qp")?;
        rig.expect(&ud, 9, Status::Flushed)?;
        check!(failed() == [true, false, false, false, false]);
        rig.break_objects(1, "rc_qp 1")?;
        check!(failed() == [true, true, false, false, false]);
        rig.break_objects(1, "rc_qp")?;
        check!(failed() == [true, true, true, false, false]);
        rig.expect_upcalls(Upcall::QpFatal, 3)?;
        check!(rig.break_objects(1, "rc_qp") == Err(ENOENT) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn broken_cq_gives_nothing_more_and_stops_each_of_its_qps() -> Result {
        let mut rig = Rig::new()?;
        for (round, line) in (1..).zip(["ud_send_cq", "ud_recv_cq"]) {
            let (near, far, _, good) = rig.datagrams()?;
            let sharer = rig.end_from(1, &Rig::plan(QpKind::Rc, near.cq, None))?;
            rig.start(&sharer, QpState::Init)?;
            rig.post_recv(near.qp, 9, ROOM)?;
            rig.post_send(near.qp, good)?;
            rig.settle()?;
            rig.break_objects(1, line)?;
            check!(!rig.arm(near.cq)?);
            rig.post_send(near.qp, good)?;
            rig.expect_upcalls(Upcall::CqError, round)?;
            rig.expect_upcalls(Upcall::QpFatal, 2 * round)?;
            check!(rig.is_quiet(&near) && has_failed(&rig, &sharer) && !has_failed(&rig, &far));
        }
        check!(rig.upcalls(Upcall::Completion) == 0 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn rc_cq_breaks_only_for_the_way_that_messages_have_gone() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        rig.exchange(&near, &far)?;
        check!(rig.break_objects(1, "rc_recv_cq") == Err(ENOENT));
        check!(rig.break_objects(2, "rc_send_cq") == Err(ENOENT));
        rig.break_objects(1, "rc_send_cq")?;
        check!(has_failed(&rig, &near) && !has_failed(&rig, &far));
        rig.break_objects(2, "rc_recv_cq")?;
        rig.expect_upcalls(Upcall::CqError, 2)?;
        check!(has_failed(&rig, &far) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn broken_srq_stops_its_qps_without_last_wqe_reached() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(QUEUE_LEN, 1)?;
        let (near, far) = rig.connection(Some(srq))?;
        check!(rig.break_objects(1, "srq") == Err(ENOENT));
        rig.break_objects(2, "srq")?;
        rig.expect_upcalls(Upcall::SrqError, 1)?;
        rig.expect_upcalls(Upcall::QpFatal, 1)?;
        check!(rig.is_quiet(&far) && has_failed(&rig, &far) && !has_failed(&rig, &near));
        let late = rig.end(QpKind::Rc, 2, Some(srq))?;
        check!(rig.start(&late, QpState::Init) == Err(EIO));
        check!(rig.counters(2).last_wqe_events == 0 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn dead_adapter_completes_nothing_and_refuses_new_work() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.break_objects(2, "device")?;
        rig.expect_upcalls(Upcall::DeviceFatal, 1)?;
        rig.post_send(near.qp, send(1))?;
        check!(rig.is_quiet(&near) && rig.is_quiet(&far));
        check!(rig.set_state(near.qp, QpState::Reset) == Err(EIO));
        check!(rig.create_cq(1, 0).err() == Some(EIO));
        check!(rig.set_cable(1, "up") == Err(EIO));
        check!(rig.fabric.with(|state| state
            .port(rig.port(1))
            .is_some_and(|port| !port.agent.info.is_up())));
        check!(rig.break_objects(1, "device") == Err(ENOENT) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn mad_layer_is_never_broken() -> Result {
        let mut rig = Rig::new()?;
        let (near, _, _, good) = rig.datagrams_of(QpKind::Gsi)?;
        for line in ["ud_qp", "ud_send_cq", "ud_recv_cq"] {
            check!(rig.break_objects(1, line) == Err(ENOENT));
        }
        rig.break_objects(1, "device")?;
        rig.post_send(near.qp, good)?;
        rig.expect(&near, 1, Status::Success).map(drop)
    }
}
