// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::machine::drain::{Machine, QpState, FLUSH_LIMIT};

#[test]
fn qp_in_reset_is_done_at_once() {
    let mut machine = Machine::new(false, 0);
    machine.stop(|| panic!("RESET cannot be left for the error state"));
    assert!(machine.is_done() && !machine.has_lost_buffers());
}

/// The adapter does each of its parts at a random time, or never.
#[test]
fn qp_is_destroyed_in_time_and_only_after_napi_has_followed_its_flush() {
    for_seeds(3000, |rng| {
        let mut any_time = || rng.pick(&[0, 0, 20, 300, u64::MAX]);
        let [stops_at, sends_back_at, last_wqe_at] = [(); 3].map(|()| any_time());
        let has_lost_cq = rng.percent(10);
        let (mut machine, mut now) = (Machine::new(true, 0), 0);
        let (mut timeouts, mut is_stopped) = (0, false);
        let last = loop {
            machine.stop(|| {
                assert!(!is_stopped, "stopped twice");
                is_stopped = now >= stops_at;
                is_stopped
            });
            let qp = QpState {
                may_hold_srq_buffers: now < last_wqe_at,
                has_sends: now < sends_back_at,
                has_lost_cq,
            };
            assert!(!machine.napi_is_idle() && !machine.is_done());
            timeouts += u32::from(machine.check_flush(&qp, now));
            match machine.deadline(now) {
                Some(later) => now = later,
                None => break qp,
            }
        };
        let is_clean = is_stopped && !last.may_hold_srq_buffers && (!last.has_sends || has_lost_cq);
        assert!(now < FLUSH_LIMIT + 50 && (is_clean || now >= FLUSH_LIMIT));
        assert!(machine.has_all_sends(&last, now) && !machine.check_flush(&last, now));
        assert_eq!(timeouts, u32::from(!is_clean && !has_lost_cq));
        assert_eq!(machine.has_lost_buffers(), last.may_hold_srq_buffers);
        assert!(machine.napi_is_idle() && !machine.is_done());
        assert!(!machine.napi_is_idle() && machine.is_done());
    });
}
