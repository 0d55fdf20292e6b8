// SPDX-License-Identifier: GPL-2.0

use super::any_history;
use crate::seeded::for_seeds;
use ipoib_proto::machine::srq::{limit, Action, Event::*, Machine, RETRY_INTERVAL};

fn after(events: &[ipoib_proto::machine::srq::Event]) -> Machine {
    let mut machine = Machine::default();
    events.iter().for_each(|&event| machine.handle(event, 0));
    machine
}

#[test]
fn it_is_filled_on_demand_and_then_armed_once() {
    assert_eq!(after(&[Starved]).deadline(), None);
    assert_eq!(after(&[Needed]).due(0), Some(Action::Fill));
    assert_eq!(
        after(&[Needed, FillFailed]).deadline(),
        Some(RETRY_INTERVAL)
    );
    assert_eq!(after(&[Needed, Filled]).due(0), Some(Action::ArmLimit));
    assert_eq!(after(&[Needed, Filled, ArmFailed, Needed]).deadline(), None);
    assert_eq!(
        after(&[Needed, Filled, Armed, Starved, Filled]).deadline(),
        None
    );
    let low = after(&[Needed, Filled, Armed, LimitReached, Filled]);
    assert_eq!(
        (low.due(0), low.due(RETRY_INTERVAL)),
        (None, Some(Action::ArmLimit))
    );
    assert_eq!([limit(2), limit(256)], [1, 32]);
}

#[test]
fn after_a_leak_it_is_trusted_only_while_the_limit_event_could_come_and_has_not() {
    assert!(after(&[BuffersDoubted, Needed]).is_trusted());
    assert!(after(&[Needed, Filled, Armed, BuffersDoubted]).is_trusted());
    assert!(after(&[Needed, Filled, Armed, LimitReached]).is_trusted());
    assert!(!after(&[Needed, Filled, ArmFailed, BuffersDoubted]).is_trusted());
    assert!(!after(&[Needed, Filled, Armed, BuffersDoubted, LimitReached]).is_trusted());
    assert!(!after(&[
        Needed,
        Filled,
        Armed,
        LimitReached,
        Filled,
        Armed,
        BuffersDoubted
    ])
    .is_trusted());
}

#[test]
fn after_any_events_a_working_adapter_brings_it_to_rest() {
    for_seeds(500, |rng| {
        let (mut machine, mut end) = (after(&[Needed]), 0);
        let events = [
            Needed,
            Starved,
            LimitReached,
            FillFailed,
            BuffersDoubted,
            Filled,
        ];
        for (event, now) in any_history(rng, &events) {
            machine.handle(event, now);
            end = now + RETRY_INTERVAL;
        }
        for (action, event) in [(Action::Fill, Filled), (Action::ArmLimit, Armed)] {
            if machine.due(end) == Some(action) {
                machine.handle(event, end);
            }
        }
        assert_eq!((machine.deadline(), machine.is_empty()), (None, false));
    });
}
