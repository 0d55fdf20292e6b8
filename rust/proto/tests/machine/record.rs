// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::{
    failure::Failure,
    machine::{
        record::{Machine, MAX_QUERIES},
        validity,
    },
    route::UdStatus,
};

/// Runs the next query to its end, and returns its timeout.
fn query(machine: &mut Machine, result: Result<(), Failure>) -> u32 {
    let now = machine.query_at().unwrap();
    let timeout = machine.start_query(now).unwrap();
    assert_eq!(machine.start_query(now), None, "two queries");
    machine.adapt_timeout(result == Err(Failure::SaSilent));
    machine.end_query(result, now);
    timeout
}

#[test]
fn timeout_doubles_with_silence_and_starts_over_with_an_answer_or_a_doubt() {
    for_seeds(200, |rng| {
        let (mut machine, mut expected) = (Machine::new(rng.u32()), 1_000);
        for _ in 0..50 {
            let silent = Err(Failure::SaSilent);
            let result = rng.pick(&[Ok(()), Err(Failure::SaRefused), silent, silent, silent]);
            assert_eq!(query(&mut machine, result), expected);
            expected = if result == silent {
                8_000.min(2 * expected)
            } else {
                1_000
            };
            if rng.percent(10) {
                machine.doubt(validity::Event::Suspected, 0, rng.u32());
                expected = 1_000;
            }
        }
    });
}

#[test]
fn record_outlives_every_failure_but_a_refusal() {
    for (failure, status) in [
        (Failure::SaSilent, UdStatus::Up),
        (Failure::LocalError, UdStatus::Up),
        (Failure::BadReply, UdStatus::Up),
        (Failure::SaRefused, UdStatus::Coming),
    ] {
        let mut machine = Machine::new(1);
        query(&mut machine, Ok(()));
        query(&mut machine, Err(failure));
        assert_eq!(machine.status(), status);
    }
}

#[test]
fn retries_and_idle_records_leave_room_for_new_peers() {
    let mut machine = Machine::new(1);
    assert_eq!(
        [true, false].map(|is_used| machine.query_limit(is_used)),
        [MAX_QUERIES, 1]
    );
    query(&mut machine, Err(Failure::SaRefused));
    assert_eq!(machine.query_limit(true), MAX_QUERIES / 2);
}
