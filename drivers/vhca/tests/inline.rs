// SPDX-License-Identifier: GPL-2.0

//! Sends whose bytes are copied when they are posted.

use super::rig::*;
use crate::{faults::Action, violation::Violation};
use core::{iter::repeat_n, ops::Range};
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send, Task},
    QpCaps,
    QpKind::{self, Rc, Ud},
    Remote, Status, GRH_LEN,
};

fn inline(entries: &[Entry]) -> Send<'_> {
    Send {
        entries,
        inline: true,
        ..send(1)
    }
}

/// Asks for 128 sends of 2 entries and `bytes` of inline data, and returns what was given.
fn create(rig: &mut Rig, kind: QpKind, bytes: u32) -> Result<(u32, u32)> {
    let mut plan = Rig::plan(kind, rig.create_cq(1, 0)?, None);
    (plan.caps.max_send_wr, plan.caps.max_inline_data) = (128, bytes);
    let qp = rig.create_qp(&plan)?;
    let given = |caps: QpCaps| (caps.max_send_wr, caps.max_inline_data);
    rig.caps(qp).map(given)
}

fn holds(rig: &Rig, at: usize, sent: Range<usize>) -> bool {
    (rig.read(at..at + sent.len())).eq(pattern().take(sent.end).skip(sent.start))
}

#[kunit_tests(vhca_inline)]
mod suite {
    use super::*;

    #[test]
    fn each_slot_keeps_what_was_there_at_the_post() -> Result {
        let mut rig = Rig::with_options("max_inline=100")?;
        let (near, far) = rig.connection(None)?;
        rig.fault(1, Action::Hold, "rc")?;
        for at in [0, 200, 400, 600] {
            let room = IN.start + at..IN.start + at + 200;
            rig.post_recv(far.qp, 9, &[Entry::Good(room)])?;
        }
        let two = [Entry::Virtual(0..30), Entry::Virtual(30..100)];
        let one = [Entry::Virtual(100..107)];
        let chain = [inline(&two), inline(&one), inline(&[]), send(1)];
        check!(rig.post_sends(near.qp, chain).is_ok());
        // A full queue must not overwrite the oldest copy.
        check!(rig.post_send(near.qp, inline(&one)) == Err(ENOMEM));
        rig.write(0, repeat_n(0xff, 200));
        rig.fault(1, Action::Hold, "none")?;

        for len in [100, 7, 0, 100] {
            check!(rig.expect(&far, 9, Status::Success)?.byte_len() == len);
        }
        check!(holds(&rig, IN.start, 0..100) && holds(&rig, IN.start + 200, 100..107));
        check!(rig.read(IN).skip(600).take(100).all(|byte| byte == 0xff));
        check!(rig.counters(1).send_wrs_inline == 3 && rig.counters(1).send_wrs == 4);
        check!(rig.counted(Violation::SendQueueFull, 1));
        Ok(())
    }

    #[test]
    fn datagram() -> Result {
        let mut rig = Rig::with_options("max_inline=64")?;
        let (near, far, _, Send { to, .. }) = rig.datagrams()?;
        rig.post_recv(far.qp, 9, ROOM)?;
        let entries = [Entry::Virtual(5..69)];
        rig.post_send(
            near.qp,
            Send {
                to,
                ..inline(&entries)
            },
        )?;
        check!(rig.expect(&far, 9, Status::Success)?.byte_len() == GRH_LEN + 64);
        rig.expect(&near, 1, Status::Success)?;
        check!(holds(&rig, IN.start + GRH_LEN, 5..69) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn one_byte_too_many() -> Result {
        let mut rig = Rig::with_options("max_inline=100")?;
        let (near, far) = rig.connection(None)?;
        let entries = [Entry::Virtual(0..50), Entry::Virtual(0..51)];
        check!(rig.post_send(near.qp, inline(&entries)) == Err(ENOMEM));
        check!(rig.counted(Violation::OversizedInline, 1));
        check!(rig.counters(1).send_wrs_inline == 0);
        rig.exchange(&near, &far)
    }

    #[test]
    fn flag_on_a_read_or_without_room() -> Result {
        let read = Task::Read(Remote { key: 0, address: 0 });
        for (options, task) in [("", Task::Send), ("max_inline=100", read)] {
            let mut rig = Rig::with_options(options)?;
            let (mut near, _) = rig.pair(None)?;
            near.attrs.max_rd_atomic = 1;
            rig.start(&near, rdma_provider::QpState::Rts)?;
            let entries = [Entry::Virtual(0..1)];
            check!(
                rig.post_send(
                    near.qp,
                    Send {
                        task,
                        ..inline(&entries)
                    }
                ) == Err(EINVAL)
            );
            check!(rig.counted(Violation::BadRequest, 1));
        }
        Ok(())
    }

    #[test]
    fn what_a_queue_pair_gets() -> Result {
        for (options, kind, asked, given) in [
            ("", Rc, 0, Ok((128, 0))),
            ("", Rc, 1, Err(EINVAL)),
            ("max_inline=200", Ud, 0, Ok((128, 200))),
            ("max_inline=200", Rc, 200, Ok((128, 200))),
            ("max_inline=200", Rc, 201, Err(EINVAL)),
        ] {
            check!(create(&mut Rig::with_options(options)?, kind, asked) == given);
        }
        Ok(())
    }
}
