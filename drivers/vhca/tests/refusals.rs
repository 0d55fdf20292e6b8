// SPDX-License-Identifier: GPL-2.0

//! Verbs and DMA mappings that are refused.

use super::rig::*;
use kernel::{prelude::*, str::CString};
use rdma_provider::{QpKind, QpState, Status};

/// The verbs that [`set_up`] calls, in order.
const STEPS: [&str; 9] = [
    "alloc_pd",
    "create_cq",
    "create_srq",
    "modify_srq",
    "create_qp",
    "modify_qp",
    "query_qp",
    "create_ah",
    "attach_mcast",
];

/// Calls each of [`STEPS`] once, and says which one failed with ENOMEM.
fn set_up(rig: &mut Rig) -> Option<&'static str> {
    let mut done = 0;
    let mut calls = || -> Result {
        rig.alloc_pd().inspect(|()| done += 1)?;
        let cq = rig.create_cq(1, 0).inspect(|_| done += 1)?;
        let srq = rig.create_srq(1, 1).inspect(|_| done += 1)?;
        rig.arm_srq(srq, 1).inspect(|()| done += 1)?;
        let plan = Rig::plan(QpKind::Ud, cq, None);
        let end = rig.end_from(1, &plan).inspect(|_| done += 1)?;
        rig.start(&end, QpState::Init).inspect(|()| done += 1)?;
        rig.state(end.qp).inspect(|_| done += 1)?;
        rig.create_ah(&path_from(1), false).inspect(|_| done += 1)?;
        rig.attach(end.qp, GROUP, MLID)
    };
    match calls() {
        Ok(()) => None,
        Err(error) if error == ENOMEM => Some(STEPS[done]),
        Err(_) => Some("another error"),
    }
}

#[kunit_tests(vhca_refusals)]
mod suite {
    use super::*;

    #[test]
    fn each_verb_fails_by_name_and_in_its_turn() -> Result {
        let mut rig = Rig::new()?;
        for (turn, name) in STEPS.into_iter().enumerate() {
            // The core's attach first queries the QP, and does without an answer.
            let turn = turn + usize::from(name == "attach_mcast");
            for line in [
                CString::try_from_fmt(fmt!("{} 1", name))?,
                CString::try_from_fmt(fmt!("any 1 after {}", turn))?,
            ] {
                rig.refuse(line.to_str()?)?;
                check!(set_up(&mut rig) == Some(name));
            }
        }
        check!(set_up(&mut rig).is_none() && rig.is_clean());
        Ok(())
    }

    #[test]
    fn chain_of_sends_fails_in_its_middle() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        (0..3).try_for_each(|_| rig.post_recv(far.qp, 9, ROOM))?;
        rig.refuse("post_send 1 after 1")?;
        check!(rig.post_sends(near.qp, [1, 2, 3].map(send)) == Err((ENOMEM, 1)));
        rig.expect(&near, 1, Status::Success)?;
        rig.post_send(near.qp, send(4))?;
        rig.expect(&near, 4, Status::Success)?;
        check!(rig.is_clean());
        Ok(())
    }

    #[test]
    fn refused_receives_and_arming_have_no_effect() -> Result {
        let mut rig = Rig::new()?;
        let srq = rig.create_srq(1, 1)?;
        let (near, far) = rig.connection(Some(srq))?;
        for line in ["post_recv 1", "post_srq_recv 1", "req_notify_cq 1"] {
            rig.refuse(line)?;
        }
        check!(rig.post_recv(near.qp, 7, ROOM) == Err(ENOMEM));
        check!(rig.post_srq_recv(srq, 8, ROOM) == Err(ENOMEM));
        check!(rig.arm(near.cq) == Err(ENOMEM));
        rig.post_recv(near.qp, 9, ROOM)?;
        rig.post_srq_recv(srq, 10, ROOM)?;
        rig.post_send(far.qp, send(1))?;
        rig.expect(&near, 9, Status::Success)?;
        check!(rig.counters(1).interrupts == 0 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn mad_layer_is_never_refused() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams_of(QpKind::Gsi)?;
        for line in ["any", "post_send", "post_recv", "req_notify_cq"] {
            rig.refuse(line)?;
        }
        rig.create_ah(&path_from(1), false)?;
        check!(rig.create_ah(&path_from(1), true).err() == Some(ENOMEM));
        check!(rig.state(near.qp)? == QpState::Rts);
        rig.arm(far.cq)?;
        rig.post_recv(far.qp, 9, ROOM)?;
        rig.post_send(near.qp, good)?;
        rig.expect(&far, 9, Status::Success).map(drop)
    }

    #[test]
    fn dma_mappings_fail_until_told_otherwise() -> Result {
        let mut rig = Rig::new()?;
        let (near, far) = rig.connection(None)?;
        check!(rig.refuse("dma_map 1") == Err(EINVAL) && rig.can_map()?);
        rig.refuse("dma_map")?;
        check!(!rig.can_map()?);
        rig.exchange(&near, &far)?;
        rig.refuse("none")?;
        check!(rig.can_map()? && rig.is_clean());
        Ok(())
    }

    #[test]
    fn srq_limit_and_rc_can_be_absent() -> Result {
        let mut rig = Rig::with_options("srq_limit=0 rc=0")?;
        check!(rig.end(QpKind::Rc, 1, None).err() == Some(EOPNOTSUPP));
        rig.end(QpKind::Ud, 1, None)?;
        let srq = rig.create_srq(1, 1)?;
        check!(rig.arm_srq(srq, 1) == Err(EOPNOTSUPP) && rig.is_clean());
        Ok(())
    }
}
