// SPDX-License-Identifier: GPL-2.0

//! Sends, completions and events that are late or never come.

use super::rig::*;
use crate::{
    faults::{Action, Kind},
    smp::{attribute, DATA_LEN},
    violation::Violation,
};
use kernel::prelude::*;
use rdma_provider::{
    testing::{Send, Upcall},
    QpKind, QpState, Status,
};

/// Sends a message to a queue pair in RTR.
fn send_early(rig: &mut Rig) -> Result {
    let (near, far) = rig.pair(None)?;
    rig.start(&near, QpState::Rts)?;
    rig.start(&far, QpState::Rtr)?;
    rig.exchange(&near, &far)?;
    rig.exchange(&near, &far)
}

#[kunit_tests(vhca_holds)]
mod suite {
    use super::*;

    #[test]
    fn each_kind_of_completion_is_held_alone_and_then_interrupts() -> Result {
        let mut rig = Rig::new()?;
        let (ud_near, ud_far, _, good) = rig.datagrams()?;
        let (rc_near, rc_far) = rig.connection(None)?;
        let kinds = [
            ("ud_send_wc", ud_near),
            ("ud_recv_wc", ud_far),
            ("rc_send_wc", rc_near),
            ("rc_recv_wc", rc_far),
        ];
        for (round, (held, end)) in (1..).zip(kinds) {
            (1..=2).try_for_each(|port| rig.fault(port, Action::Hold, held))?;
            rig.arm(end.cq)?;
            rig.post_recv(ud_far.qp, 1, ROOM)?;
            rig.post_recv(rc_far.qp, 1, ROOM)?;
            rig.post_send(ud_near.qp, good)?;
            rig.post_send(rc_near.qp, send(1))?;
            check!(kinds
                .iter()
                .all(|(name, end)| rig.is_quiet(end) == (*name == held)));
            check!(!rig.arm(end.cq)? && rig.upcalls(Upcall::Completion) == round - 1);

            (1..=2).try_for_each(|port| rig.fault(port, Action::Hold, "none"))?;
            rig.expect_upcalls(Upcall::Completion, round)?;
            rig.expect(&end, 1, Status::Success)?;
        }
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn rc_completions_overtake_held_ud_ones_in_one_cq() -> Result {
        let mut rig = Rig::new()?;
        let (ud, _, _, good) = rig.datagrams()?;
        let mut near = rig.end_from(1, &Rig::plan(QpKind::Rc, ud.cq, None))?;
        let mut far = rig.end(QpKind::Rc, 2, None)?;
        (near.attrs.dest_qpn, far.attrs.dest_qpn) = (rig.number(far.qp), rig.number(near.qp));
        rig.start(&near, QpState::Rts)?;
        rig.start(&far, QpState::Rts)?;
        rig.fault(1, Action::Hold, "ud_send_wc")?;
        check!(rig
            .post_sends(ud.qp, [5, 6, 7].map(|id| Send { id, ..good }))
            .is_ok());
        rig.settle()?;
        rig.exchange(&near, &far)?;
        rig.exchange(&near, &far)?;
        rig.fault(1, Action::Hold, "ud_send_wc 0")?;
        (5..=7).try_for_each(|id| rig.expect(&ud, id, Status::Success).map(drop))?;
        check!(rig.is_quiet(&ud) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn held_completion_keeps_its_address_handle_in_use() -> Result {
        let mut rig = Rig::new()?;
        let (near, _, ah, good) = rig.datagrams()?;
        rig.fault(1, Action::Hold, "ud_send_wc")?;
        rig.post_send(near.qp, good)?;
        check!(rig.is_quiet(&near));
        rig.destroy_ah(ah);
        check!(rig.counted(Violation::DeadAh, 1));
        Ok(())
    }

    #[test]
    fn held_sends_are_not_flushed_and_a_reset_discards_them() -> Result {
        let mut rig = Rig::new()?;
        for kind in ["rc", "rc_send_wc"] {
            let (near, _) = rig.connection(None)?;
            rig.fault(1, Action::Hold, kind)?;
            rig.post_recv(near.qp, 9, ROOM)?;
            rig.post_send(near.qp, send(1))?;
            rig.set_state(near.qp, QpState::Error)?;
            rig.expect(&near, 9, Status::Flushed)?;
            check!(rig.is_quiet(&near));
            rig.set_state(near.qp, QpState::Reset)?;
            rig.fault(1, Action::Hold, "none")?;
            check!(rig.is_quiet(&near));
        }
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn stopped_queue_reads_its_buffers_when_it_is_let_go() -> Result {
        let mut rig = Rig::new()?;
        let (ud_near, ud_far, _, good) = rig.datagrams()?;
        let (near, far) = rig.connection(None)?;
        rig.fault(1, Action::Hold, "ud")?;
        rig.post_recv(ud_far.qp, 9, ROOM)?;
        rig.post_send(ud_near.qp, good)?;
        rig.exchange(&near, &far)?;
        check!(rig.is_quiet(&ud_near) && rig.is_quiet(&ud_far));
        rig.write(0, b"late".iter().copied());
        rig.fault(1, Action::Hold, "ud 0")?;
        rig.expect(&ud_far, 9, Status::Success)?;
        check!(
            rig.read(IN)
                .skip(rdma_provider::GRH_LEN)
                .take(4)
                .eq(*b"late")
                && rig.is_clean()
        );
        Ok(())
    }

    #[test]
    fn unarmed_completion_is_missed_until_the_cq_is_armed() -> Result {
        let mut rig = Rig::new()?;
        let (near, _, _, good) = rig.datagrams()?;
        rig.fault(1, Action::Hold, "unarmed_wc")?;
        rig.arm(near.cq)?;
        check!(rig
            .post_sends(near.qp, [good, Send { id: 2, ..good }])
            .is_ok());
        rig.expect_upcalls(Upcall::Completion, 1)?;
        rig.expect(&near, 1, Status::Success)?;
        check!(rig.is_quiet(&near));
        check!(rig.arm(near.cq)?);
        rig.expect(&near, 2, Status::Success)?;
        check!(rig.counters(1).interrupts == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn comm_est_is_lost_or_late() -> Result {
        let mut rig = Rig::new()?;
        rig.fault(2, Action::Drop, "comm_est 1")?;
        rig.fault(2, Action::Hold, "comm_est 1")?;
        send_early(&mut rig)?;
        send_early(&mut rig)?;
        check!(rig.counters(2).comm_est_events == 0);
        rig.fault(2, Action::Hold, "none")?;
        rig.expect_upcalls(Upcall::Established, 1)?;
        check!(rig.counters(2).comm_est_events == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn last_wqe_reached_is_lost_or_late_and_waits_for_receives() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(QUEUE_LEN, 1)?;
        let faults = [
            (Action::Drop, "last_wqe"),
            (Action::Hold, "last_wqe"),
            (Action::Hold, "rc_recv_wc"),
        ];
        for (events, (action, line)) in (0..).zip(faults) {
            let (_, far) = rig.connection(Some(srq))?;
            let before = rig.counters(2).last_wqe_events;
            rig.fault(2, action, line)?;
            rig.set_state(far.qp, QpState::Error)?;
            rig.settle()?;
            check!(rig.counters(2).last_wqe_events == before);
            rig.fault(2, action, "none")?;
            rig.settle()?;
            rig.expect_upcalls(Upcall::LastWqeReached, events)?;
        }
        check!(rig.counters(2).last_wqe_events == 2 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn port_event_is_lost() -> Result {
        let rig = Rig::new()?;
        rig.fault(1, Action::Drop, "port_event 2")?;
        for key in 1..=3 {
            rig.set_on_port(1, attribute::PKEY_TABLE, &[key; DATA_LEN])?;
        }
        // This event is queued last, which gives the others time to show.
        rig.break_objects(1, "device")?;
        rig.expect_upcalls(Upcall::DeviceFatal, 1)?;
        rig.expect_upcalls(Upcall::PkeyChange, 1)?;
        check!(rig.struck(1, Action::Drop, Kind::PortEvent) == Some(2));
        Ok(())
    }
}
