// SPDX-License-Identifier: GPL-2.0

//! Moderated completion queues.

use super::rig::*;
use kernel::{
    prelude::*,
    time::{ClockSource, Monotonic, NSEC_PER_USEC},
};
use rdma_provider::testing::Upcall;

#[kunit_tests(vhca_moderation)]
mod suite {
    use super::*;

    #[test]
    fn only_some_adapters_are_moderated() -> Result {
        for (options, result) in [("", Err(EOPNOTSUPP)), ("cq_moderation=1", Ok(()))] {
            let mut rig = Rig::with_options(options)?;
            let cq = rig.create_cq(1, 0)?;
            check!(rig.moderate(cq, 1, 1) == result);
        }
        Ok(())
    }

    #[test]
    fn interrupt_waits_for_the_count_or_the_period() -> Result {
        let mut rig = Rig::with_options("cq_moderation=1")?;
        let (near, _, _, good) = rig.datagrams()?;
        rig.moderate(near.cq, 3, u16::MAX)?;

        // One turn sends them all, so the period cannot end in between.
        rig.arm(near.cq)?;
        check!(rig.post_sends(near.qp, [good; 3]).is_ok());
        rig.settle()?;
        check!(rig.counters(1).interrupts == 1);
        rig.expect_upcalls(Upcall::Completion, 1)?;
        while rig.poll(near.cq).is_some() {}

        rig.arm(near.cq)?;
        let start = Monotonic::ktime_get();
        check!(rig.post_sends(near.qp, [good; 2]).is_ok());
        rig.expect_upcalls(Upcall::Completion, 2)?;
        check!(Monotonic::ktime_get() - start >= i64::from(u16::MAX) * NSEC_PER_USEC);
        check!(rig.counters(1).interrupts == 2 && rig.is_clean());

        // The queue is destroyed with its period running.
        rig.arm(near.cq)?;
        rig.post_send(near.qp, good)?;
        rig.settle()?;
        let fabric = rig.fabric.clone();
        drop(rig);
        check!(fabric.with(|state| state.shared.schedule.first().is_none()));
        Ok(())
    }
}
