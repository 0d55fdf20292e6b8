// SPDX-License-Identifier: GPL-2.0

use super::any_history;
use crate::seeded::for_seeds;
use ipoib_proto::{
    machine::validity::{Event, Event::*, Machine, CONFIRMATION_LIMIT},
    route::UdStatus::{self, *},
};

const EVENTS: [Event; 6] = [Tick, Resolved, Refused, Unanswered, Suspected, Disputed];

fn status_after(events: &[Event]) -> UdStatus {
    let mut machine = Machine::default();
    events.iter().for_each(|&event| machine.handle(event, 0));
    machine.status()
}

#[test]
fn a_record_is_used_only_if_nothing_has_contradicted_it_and_silence_never_does() {
    for_seeds(500, |rng| {
        let (mut machine, mut stands) = (Machine::default(), false);
        for (event, now) in any_history(rng, &EVENTS) {
            machine.handle(event, now);
            stands = event == Resolved || stands && !matches!(event, Refused | Disputed);
            assert!(stands || machine.status() != Up);
            for (event, now) in [(Unanswered, now), (Tick, now + CONFIRMATION_LIMIT)] {
                let mut later = machine;
                later.handle(event, now);
                assert_eq!(later.status() == Up, stands);
            }
        }
    });
}

#[test]
fn packets_wait_while_a_record_is_in_doubt_and_fail_at_the_third_refusal() {
    assert_eq!(status_after(&[Resolved, Suspected, Tick]), Coming);
    assert_eq!(status_after(&[Resolved, Refused, Refused]), Coming);
    assert_eq!(status_after(&[Resolved, Refused, Refused, Refused]), Down);
    assert_eq!(status_after(&[Refused, Refused, Resolved, Refused]), Coming);
}
