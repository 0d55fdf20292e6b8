// SPDX-License-Identifier: GPL-2.0

use super::{any_history, assert_backs_off};
use crate::seeded::for_seeds;
use ipoib_proto::machine::sa::{Action::*, Event, Event::*, Machine, SUSPICION_GAP, TRUST_TIME};

const EVENTS: [Event; 8] = [
    Tick,
    Tick,
    Granted,
    Denied,
    Unsent,
    Heard,
    Suspected,
    PortChanged,
];

#[test]
fn a_refusal_is_believed_only_after_a_later_probe_was_granted() {
    for_seeds(500, |rng| {
        let (mut machine, mut history) = (Machine::new(rng.u32()), any_history(rng, &EVENTS));
        let later = history.split_off(rng.below(50));
        for (event, now) in history {
            machine.handle(event, now);
        }
        let (ticket, mut has_probed, mut was_granted) = (machine.inquire(), false, false);
        for &(event, now) in &later {
            has_probed |= machine.handle(event, now).is_some();
            was_granted |= has_probed && event == Granted;
            assert!(was_granted || machine.verdict(ticket) != Some(true));
        }
        let end = later.last().unwrap().1;
        for event in [Granted, Tick, Granted] {
            machine.handle(event, end);
        }
        assert!(machine.verdict(ticket).is_some());
    });
}

#[test]
fn a_silent_administrator_is_probed_ever_more_slowly_until_it_answers() {
    let (mut machine, mut now) = (Machine::new(1), 0);
    let ticket = machine.inquire();
    for index in 0..12 {
        assert_eq!(machine.handle(Tick, now), Some(Probe));
        assert_eq!(machine.handle(Tick, now), None);
        machine.handle(Denied, now);
        assert_eq!(
            (machine.is_silent(), machine.verdict(ticket)),
            (true, Some(false))
        );
        assert_backs_off(index, machine.deadline().unwrap() - now);
        now = machine.deadline().unwrap();
    }
    machine.handle(Tick, now);
    machine.handle(Granted, now);
    assert_eq!((machine.is_silent(), machine.deadline()), (false, None));
}

#[test]
fn suspicions_cause_few_probes() {
    let mut machine = Machine::new(1);
    let probes = (0..3 * SUSPICION_GAP).step_by(100).filter(|&now| {
        machine.handle(Granted, now);
        machine.handle(Suspected, now);
        machine.handle(Tick, now).is_some()
    });
    assert_eq!(probes.count(), 3);
}

#[test]
fn a_suspicion_is_ignored_just_after_the_administrator_was_heard_but_a_refusal_is_not() {
    let mut machine = Machine::new(1);
    machine.handle(Heard, 500);
    machine.handle(Suspected, 499 + TRUST_TIME);
    assert_eq!(machine.deadline(), None);
    let mut refused = machine;
    refused.inquire();
    assert_eq!(refused.handle(Tick, 499 + TRUST_TIME), Some(Probe));
    machine.handle(Suspected, 500 + TRUST_TIME);
    assert_eq!(machine.handle(Tick, 500 + TRUST_TIME), Some(Probe));
}

#[test]
fn checks_send_a_probe_only_when_the_last_answer_is_old() {
    let (mut machine, mut probes) = (Machine::new(1), vec![]);
    machine.handle(Heard, 0);
    for now in 0..3500 {
        machine.check(0, now);
        assert_eq!(
            machine.is_checking(),
            now >= 1000 && now % 1100 >= 1000 || now % 1100 == 0 && now != 0
        );
        probes.extend(machine.handle(Tick, now).map(|Probe| now));
        if probes.last().is_some_and(|sent| now == sent + 100) {
            machine.handle(Granted, now);
        }
    }
    assert_eq!(probes, [1000, 2100, 3200]);
    machine.check(60_000, 60_000);
    assert!(!machine.is_checking());
    machine.check(60_000, 64_000);
    assert!(machine.is_checking());
}
