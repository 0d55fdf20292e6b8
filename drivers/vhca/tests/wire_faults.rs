// SPDX-License-Identifier: GPL-2.0

//! Faults on UD and RC messages, and peers that stall or reboot.

use super::rig::*;
use crate::faults::Action;
use kernel::prelude::*;
use rdma_provider::{testing::Send, QpKind, QpState, Status, GRH_LEN};

/// A connection that survives one loss and one RNR NAK for each message.
fn patient_connection(rig: &mut Rig) -> Result<(End, End)> {
    let (mut near, far) = rig.pair(None)?;
    (near.attrs.retry_cnt, near.attrs.rnr_retry) = (1, 1);
    rig.start(&near, QpState::Rts)?;
    rig.start(&far, QpState::Rts)?;
    Ok((near, far))
}

#[kunit_tests(vhca_wire_faults)]
mod suite {
    use super::*;

    #[test]
    fn lost_datagram_completes_as_sent() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams()?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.fault(1, Action::Drop, "ud 1")?;
        for arrives in [false, true] {
            rig.post_send(near.qp, good)?;
            rig.expect(&near, 1, Status::Success)?;
            check!(rig.poll(far.cq).is_some() == arrives);
        }
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn lost_rc_message_is_retried_until_retries_run_out() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = patient_connection(&mut rig)?;
        rig.fault(1, Action::Drop, "rc 1")?;
        rig.exchange(&near, &far)?;
        check!(rig.counters(1).ack_timeouts == 1 && rig.counters(2).drop_psn == 0);

        rig.fault(1, Action::Drop, "rc 2")?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.post_send(near.qp, send(2))?;
        rig.expect(&near, 2, Status::RetryExceeded)?;
        check!(rig.is_quiet(&far) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn lost_ack_delivers_the_message_once() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = patient_connection(&mut rig)?;
        rig.fault(2, Action::Drop, "ack 1")?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.exchange(&near, &far)?;
        check!(rig.counters(1).ack_timeouts == 1 && rig.counters(2).drop_psn == 1);
        check!(rig.is_quiet(&far) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn forced_rnr_nak_comes_although_there_is_a_buffer() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = patient_connection(&mut rig)?;
        rig.fault(2, Action::Fail, "rnr 1")?;
        rig.exchange(&near, &far)?;
        check!(rig.counters(1).rnr_naks_received == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn runt_has_three_bytes_and_the_next_message_is_whole() -> Result {
        let mut rig = Rig::new()?;
        let (ud_near, ud_far, _, good) = rig.datagrams()?;
        let (near, far) = rig.connection(None)?;
        for (near, far, send, prefix) in [(ud_near, ud_far, good, GRH_LEN), (near, far, send(1), 0)]
        {
            rig.fault(2, Action::Fail, "runt 1")?;
            for len in [3, OUT.len()] {
                rig.post_recv(far.qp, 9, ROOM)?;
                rig.post_send(near.qp, send)?;
                check!(rig.expect(&far, 9, Status::Success)?.byte_len() == prefix + len);
            }
        }
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn failed_ud_send_leaves_the_qp_in_sqe_and_receiving() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams()?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.fault(1, Action::Fail, "ud 1")?;
        check!(rig
            .post_sends(near.qp, [good, Send { id: 2, ..good }])
            .is_ok());
        rig.expect(&near, 1, Status::LocalQpOperation)?;
        rig.expect(&near, 2, Status::Flushed)?;
        check!(rig.state(near.qp)? == QpState::Sqe && rig.is_quiet(&far));

        let to = Some((
            rig.create_ah(&path_from(2), false)?,
            rig.number(near.qp),
            QKEY,
        ));
        rig.post_recv(near.qp, 8, ROOM)?;
        rig.post_send(
            far.qp,
            Send {
                to,
                unsignaled: true,
                ..good
            },
        )?;
        rig.expect(&near, 8, Status::Success)?;

        rig.set_state(near.qp, QpState::Rts)?;
        rig.post_send(near.qp, good)?;
        rig.expect(&far, 9, Status::Success)?;
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn failed_rc_send_stops_the_qp() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        rig.fault(1, Action::Fail, "rc 1 after 1")?;
        rig.exchange(&near, &far)?;
        rig.post_send(near.qp, send(2))?;
        rig.expect(&near, 2, Status::LocalQpOperation)?;
        check!(rig.state(near.qp)? == QpState::Error && rig.is_clean());
        Ok(())
    }

    #[test]
    fn stalled_port_stays_active_and_neither_answers_nor_sends() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        rig.post_recv(near.qp, 8, ROOM)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.set_cable(2, "stalled")?;
        rig.post_send(near.qp, send(1))?;
        rig.expect(&near, 1, Status::RetryExceeded)?;
        check!(rig.is_quiet(&far));

        let (near, far) = rig.connection(None)?;
        rig.post_recv(near.qp, 8, ROOM)?;
        rig.post_send(far.qp, send(1))?;
        rig.expect(&far, 1, Status::RetryExceeded)?;

        // A link that had gone down would need the subnet manager again.
        rig.set_cable(2, "up")?;
        let (near, far) = rig.connection(None)?;
        rig.exchange(&near, &far)?;
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn route_that_has_been_used_ends_with_its_cable() -> Result {
        for port in [1, 2] {
            let mut rig = Rig::new()?;
            let (near, far) = rig.connection(None)?;
            rig.exchange(&near, &far)?;
            rig.post_recv(far.qp, 9, ROOM)?;
            rig.set_cable(port, "down")?;
            rig.post_send(near.qp, send(1))?;
            rig.expect(&near, 1, Status::RetryExceeded)?;
            check!(rig.is_quiet(&far) && rig.counters(1).drop_no_route == 1);
        }
        Ok(())
    }

    #[test]
    fn rebooted_adapter_has_the_qp_numbers_of_its_seed() -> Result {
        let first_number = |options| -> Result<u32> {
            let mut rig = Rig::with_options(options)?;
            let end = rig.end(QpKind::Ud, 1, None)?;
            Ok(rig.number(end.qp))
        };
        let before = first_number("")?;
        check!(first_number("qpn_seed=0")? == before);
        check!(first_number("qpn_seed=1000")? != before);
        check!(first_number("qpn_seed=1001") == Err(EINVAL));
        Ok(())
    }
}
