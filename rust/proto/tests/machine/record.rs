// SPDX-License-Identifier: GPL-2.0

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::{
    failure::Failure,
    machine::{
        record::{spread, Machine, Urgency::*, MAX_QUERIES},
        validity::{self, CONFIRMATION_LIMIT},
    },
    route::UdStatus,
    Millis,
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

const EVENT_AT: Millis = 10_000;

/// A confirmed record that a port event has put in doubt at [`EVENT_AT`].
fn doubted(rng: &mut Rng, spread: Millis) -> Machine {
    let mut machine = Machine::new(rng.u32());
    query(&mut machine, Ok(()));
    machine.doubt(validity::Event::Suspected, EVENT_AT, spread, rng.u32());
    machine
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
                machine.doubt(validity::Event::Suspected, 0, 0, rng.u32());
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
        [true, false].map(|is_used| machine.urgency(is_used).limit()),
        [MAX_QUERIES, 1]
    );
    query(&mut machine, Err(Failure::SaRefused));
    assert_eq!(machine.urgency(true).limit(), MAX_QUERIES / 2);
}

#[test]
fn queries_that_packets_depend_on_come_first() {
    assert!([Awaited, Routine, Retry, Idle].is_sorted());
    assert!(Routine.limit() < Awaited.limit());
    for_seeds(20, |rng| {
        assert_eq!(doubted(rng, 0).urgency(true), Awaited);
        let mut machine = doubted(rng, 2_000);
        assert_eq!(machine.urgency(true), Routine);
        machine.refresh(EVENT_AT);
        assert_eq!(machine.urgency(true), Awaited);
        query(&mut machine, Err(Failure::SaSilent));
        assert_eq!(machine.urgency(true), Retry);
        query(&mut machine, Ok(()));
        assert_eq!(machine.urgency(true), Routine);

        // An answer that was outdated on its way leaves the next query awaited.
        let now = machine.query_at().unwrap();
        machine.start_query(now);
        machine.refresh(now);
        machine.end_query(Ok(()), now);
        assert_eq!(machine.urgency(true), Awaited);
    });
}

#[test]
fn after_a_port_event_each_record_is_queried_once_at_about_100_a_second() {
    for_seeds(20, |rng| {
        let records = rng.pick(&[2, 100, 2_000]);
        let mut per_second = vec![0; spread(records) as usize / 1000 + 1];
        for _ in 0..records {
            let mut machine = doubted(rng, spread(records));
            let at = machine.query_at().unwrap();
            per_second[(at - EVENT_AT) as usize / 1000] += 1;
            assert_eq!(machine.start_query(at - 1), None);
            query(&mut machine, Ok(()));
            assert!(machine.is_confirmed() && machine.query_at() > Some(at + 100_000));
        }
        assert_eq!(per_second[0], 0);
        assert!(
            per_second.iter().all(|&count| count <= 150),
            "{per_second:?}"
        );
    });
}

#[test]
fn doubted_record_is_not_used_before_the_administrator_has_had_time_to_answer() {
    for_seeds(100, |rng| {
        let mut machine = doubted(rng, 40_000);
        let end = machine.query_at().unwrap() + CONFIRMATION_LIMIT;
        assert_eq!(machine.tick(false, end - 1), Some(end));
        assert_eq!(machine.status(), UdStatus::Coming);
        assert_eq!(machine.tick(false, end), None);
        assert_eq!(machine.status(), UdStatus::Up);
    });
}

#[test]
fn waiting_packets_bring_the_query_and_the_end_of_their_wait_forward_once() {
    for_seeds(100, |rng| {
        let (mut machine, now) = (doubted(rng, 40_000), EVENT_AT + rng.within(0..=19_000));
        assert!(machine.hurry(now));
        assert!(!machine.hurry(now + 1));
        assert_eq!(
            (machine.query_at(), machine.urgency(true)),
            (Some(now), Awaited)
        );
        assert_eq!(machine.tick(false, now), Some(now + CONFIRMATION_LIMIT));
    });
}

#[test]
fn a_refresh_brings_the_end_of_the_wait_forward_too() {
    for_seeds(100, |rng| {
        let (mut machine, now) = (doubted(rng, 40_000), EVENT_AT + rng.within(0..=19_000));
        machine.refresh(now);
        assert_eq!(machine.tick(false, now), Some(now + CONFIRMATION_LIMIT));
    });
}

#[test]
fn waiting_packets_cause_no_second_query_and_cut_no_backoff_short() {
    for_seeds(100, |rng| {
        let mut machine = doubted(rng, 2_000);
        let now = machine.query_at().unwrap();
        machine.start_query(now).unwrap();
        machine.hurry(now);
        for result in [Ok(()), Err(Failure::SaRefused)] {
            let mut machine = machine;
            machine.end_query(result, now);
            assert!(!machine.hurry(now));
            assert!(machine.query_at() > Some(now));
        }
    });
}
