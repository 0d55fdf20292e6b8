// SPDX-License-Identifier: GPL-2.0

use super::{any_history, assert_backs_off};
use crate::seeded::for_seeds;
use ipoib_proto::{
    machine::path::{Action, Event, Event::*, Machine, MAX_AGE},
    Millis,
};

const EVENTS: [Event; 5] = [Needed, Needed, Resolved, Failed, Outdated];

/// Lets `count` queries fail and starts the next. Returns the machine and the time.
fn querying_after_failures(seed: u32, count: usize) -> (Machine, Millis) {
    let (mut machine, mut now) = (Machine::new(seed), 0);
    for index in 0..count {
        assert_eq!(machine.handle(Needed, now), Some(Action::Query));
        machine.handle(Failed, now);
        let due = machine.deadline().unwrap();
        assert_backs_off(index, due - now);
        now = due;
    }
    assert_eq!(machine.handle(Needed, now), Some(Action::Query));
    (machine, now)
}

#[test]
fn one_query_at_a_time_is_sent_on_need_once_it_is_due() {
    for_seeds(300, |rng| {
        let (mut machine, mut in_flight) = (Machine::new(rng.u32()), false);
        for (event, now) in any_history(rng, &EVENTS) {
            let is_due = machine.deadline().is_some_and(|due| due <= now);
            let queries = machine.handle(event, now).is_some();
            assert_eq!(queries, event == Needed && is_due);
            in_flight = queries || in_flight && !matches!(event, Resolved | Failed);
            assert_eq!(machine.deadline().is_none(), in_flight);
            assert!(machine.deadline() <= Some(now + MAX_AGE));
        }
    });
}

#[test]
fn an_answer_lasts_for_minutes_and_ends_the_backoff() {
    for_seeds(50, |rng| {
        let (mut machine, now) = querying_after_failures(rng.u32(), 12);
        machine.handle(Resolved, now);
        let due = machine.deadline().unwrap();
        assert!((150_000..=300_000).contains(&(due - now)));
        machine.handle(Needed, due);
        machine.handle(Failed, due);
        assert_backs_off(0, machine.deadline().unwrap() - due);
    });
}

#[test]
fn a_change_brings_a_new_query_however_the_one_in_flight_ends() {
    for events in [
        [Outdated, Resolved],
        [Outdated, Failed],
        [Resolved, Outdated],
        [Failed, Outdated],
    ] {
        let (mut machine, now) = querying_after_failures(0, 12);
        for event in events {
            machine.handle(event, now);
        }
        let action = machine.handle(Needed, now + 50);
        assert_eq!(action, Some(Action::Query), "{events:?}");
    }
}

#[test]
fn an_answer_to_no_query_is_ignored() {
    let (mut machine, now) = querying_after_failures(0, 12);
    machine.handle(Failed, now);
    machine.handle(Resolved, now);
    let due = machine.deadline().unwrap();
    machine.handle(Needed, due);
    machine.handle(Failed, due);
    assert_backs_off(13, machine.deadline().unwrap() - due);
}
