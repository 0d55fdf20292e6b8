// SPDX-License-Identifier: GPL-2.0

use super::{any_history, assert_backs_off};
use crate::seeded::for_seeds;
use ipoib_proto::{
    machine::group::{Action::*, Event, Event::*, JoinState, JoinState::*, Machine, SETTLE_TIME},
    wire::Gid,
    Millis,
};

const EVENTS: [Event; 9] = [
    Tick,
    Tick,
    Tick,
    Joined,
    Joined,
    Refused,
    Failed,
    Lost,
    PortChanged,
];

/// Lets `count` of a listener's joins fail and starts the next. Returns the machine and the time.
fn joining_after_failures(seed: u32, count: usize) -> (Machine, Millis) {
    let (mut machine, mut now) = (Machine::new(Full, seed), 0);
    for index in 0..count {
        assert_eq!(machine.handle(Tick, now), Some(Join(Full)));
        assert_eq!(machine.handle(Failed, now), None);
        let due = machine.deadline().unwrap();
        assert_backs_off(index, due - now);
        now = due;
    }
    assert_eq!(machine.handle(Tick, now), Some(Join(Full)));
    (machine, now)
}

#[test]
fn join_states_have_the_bits_of_a_member_record() {
    assert_eq!(
        [Full, SendOnly, SendOnlyFull].map(|kind| kind as u8),
        [1, 4, 8]
    );
}

#[test]
fn a_group_opens_once_the_switches_have_had_time() {
    let (mut machine, now) = joining_after_failures(0, 0);
    assert_eq!(machine.handle(Joined, now), None);
    assert_eq!(machine.handle(Tick, now + 99), None);
    assert_eq!(machine.handle(Tick, now + 100), Some(Open));
    assert_eq!(machine.handle(PortChanged, now + 200), None);
    assert_eq!(machine.deadline(), None);
}

#[test]
fn a_sender_falls_back_to_the_join_that_every_manager_knows() {
    let mut machine = Machine::new(SendOnlyFull, 0);
    assert_eq!(machine.handle(Tick, 0), Some(Join(SendOnlyFull)));
    assert_eq!(machine.handle(Refused, 1), Some(Join(SendOnly)));
    assert_eq!(machine.handle(Refused, 2), Some(Shut));
    assert_eq!(machine.handle(Tick, 3), None);
    assert_eq!(machine.handle(Tick, 52), Some(Join(SendOnlyFull)));
}

#[test]
fn good_news_ends_the_backoff() {
    for events in [
        &[Joined, Lost][..],
        &[Failed, PortChanged],
        &[Failed, Lost],
        &[Lost],
    ] {
        let (mut machine, now) = joining_after_failures(0, 12);
        for &event in events {
            machine.handle(event, now);
        }
        assert_eq!(machine.handle(Tick, now), Some(Join(Full)), "{events:?}");
        machine.handle(Failed, now);
        assert_backs_off(0, machine.deadline().unwrap() - now);
    }
}

#[test]
fn only_a_membership_is_opened_and_all_else_is_on_its_way_to_one() {
    for_seeds(500, |rng| {
        let listens = rng.percent(50);
        let mut machine = Machine::new(if listens { Full } else { SendOnlyFull }, rng.u32());
        let (mut in_flight, mut joined_at, mut is_open) = (false, None, false);
        let (mut is_in_use, mut failures) = (false, 0);
        for (event, now) in any_history(rng, &EVENTS) {
            let is_due = machine.deadline().is_some_and(|due| due <= now);
            let action = machine.handle(event, now);
            let was_refused = in_flight && event == Refused;
            let is_rejoining = matches!(action, Some(Join(_)));
            failures = match event {
                Refused | Failed if in_flight && !is_rejoining => failures + 1,
                Joined if in_flight => 0,
                Lost | PortChanged => 0,
                _ => failures,
            };
            let is_tolerated = is_in_use && failures <= 2 && !is_rejoining;
            let acts = was_refused && !is_tolerated || event == Tick && is_due;
            assert_eq!(action.is_some(), acts);
            is_in_use = action == Some(Open) || is_in_use && action != Some(Shut);
            match event {
                Joined if in_flight => joined_at = Some(now),
                Lost => (joined_at, is_open) = (None, false),
                _ => {}
            }
            in_flight &= matches!(event, Tick | PortChanged);
            match action {
                Some(Join(kind)) => {
                    assert!(!in_flight && joined_at.is_none());
                    assert_eq!(kind == Full, listens);
                    in_flight = true;
                }
                Some(Open) => {
                    assert!(!is_open && now >= joined_at.unwrap() + SETTLE_TIME);
                    is_open = true;
                }
                Some(Shut) => assert!(was_refused),
                None => {}
            }
            assert_eq!(
                (machine.is_joining(), machine.listens()),
                (in_flight, listens)
            );
            assert_eq!(machine.deadline().is_none(), in_flight || is_open);
        }
    });
}

#[test]
fn a_port_change_during_a_join_ends_the_backoff_too() {
    let (mut machine, now) = joining_after_failures(0, 12);
    assert_eq!(machine.handle(PortChanged, now), None);
    machine.handle(Failed, now);
    assert_backs_off(0, machine.deadline().unwrap() - now);
}

#[test]
fn a_group_in_use_outlives_two_refusals() {
    let mut machine = Machine::new(Full, 1);
    let mut step = |event| {
        let now = machine.deadline().unwrap_or(0);
        machine.handle(event, now)
    };
    let joined = [Tick, Joined, Tick].map(&mut step);
    assert_eq!(joined[2], Some(Open));
    step(Lost);
    let answers = [(); 3].map(|()| {
        assert!(matches!(step(Tick), Some(Join(_))));
        step(Refused)
    });
    assert_eq!(answers, [None, None, Some(Shut)]);
}

#[test]
fn a_sender_creates_any_group_but_a_solicited_node_one() {
    for (group, kind) in [
        ("ff12:601b:ffff::1:ff12:3456", SendOnly),
        ("ff15:601b:8001::1:ff00:0", SendOnly),
        ("ff12:601b:ffff::1", SendOnlyFull),
        ("ff12:601b:ffff::2:ff12:3456", SendOnlyFull),
        ("ff12:401b:ffff::1:ff12:3456", SendOnlyFull),
    ] {
        let group = Gid(group.parse::<std::net::Ipv6Addr>().unwrap().octets());
        assert_eq!(JoinState::of(&group, false), kind);
        assert_eq!(JoinState::of(&group, true), Full);
    }
}
