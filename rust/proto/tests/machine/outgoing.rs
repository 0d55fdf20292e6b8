// SPDX-License-Identifier: GPL-2.0

use super::{any_history, assert_backs_off};
use crate::seeded::for_seeds;
use ipoib_proto::{
    machine::outgoing::{Action, Action::*, Event, Event::*, Machine, Refusal::*},
    route::RcStatus::{Coming, Doubtful, Down, Up},
    wire::ServiceForm::{Linux, Rfc},
    Millis,
};
use std::collections::BTreeSet;

const FAILURES: [Event; 5] = [
    Refused(NoListener),
    Refused(Stale),
    Refused(Other),
    Failed,
    Disconnected,
];

fn any_event() -> Vec<Event> {
    let usual = [
        Tick, Tick, Tick, Wanted, Wanted, Wanted, Connected, Connected,
    ];
    let not_ready = [NotReady(0), NotReady(7), NotReady(10)];
    [&usual[..], &[Unwanted, Flushed], &not_ready, &FAILURES].concat()
}

/// A machine that has had these events, all at time 0.
fn after(events: &[Event]) -> Machine {
    let mut machine = Machine::new(0);
    for &event in events {
        machine.handle(event, 0);
    }
    machine
}

/// Dials at the first moment from `now` at which the machine will, and returns that.
fn redial(machine: &mut Machine, now: Millis) -> Millis {
    let due = machine.deadline(now).unwrap_or(now).max(now);
    assert_eq!(machine.handle(Tick, due), None);
    assert_eq!(machine.handle(Wanted, due), Some(SendReq(Linux)));
    due
}

#[test]
fn a_silent_peer_is_given_up_in_steps() {
    let mut machine = after(&[Wanted]);
    for (from, until, status) in [
        (0, 250, Coming),
        (250, 5_000, Doubtful),
        (5_000, 15_000, Down),
    ] {
        for now in [from, until - 1] {
            assert_eq!(machine.handle(Tick, now), None);
            assert_eq!(
                (machine.status(now), machine.deadline(now)),
                (status, Some(until))
            );
        }
    }
    assert_eq!(machine.handle(Tick, 15_000), Some(Close));
    assert_eq!(machine.status(15_000), Down);
    let now = redial(&mut machine, 15_000);
    assert_eq!(machine.status(now), Doubtful);
}

#[test]
fn the_rfcs_service_id_is_tried_once_after_that_of_linux() {
    let mut machine = after(&[Wanted]);
    assert_eq!(machine.handle(Refused(NoListener), 1), Some(SendReq(Rfc)));
    assert_eq!(machine.handle(Refused(Stale), 2), Some(SendReq(Rfc)));
    assert_eq!(machine.handle(Refused(NoListener), 3), Some(Close));
}

#[test]
fn a_stale_rej_is_retried_at_once_three_times_on_the_first_attempts_clock() {
    let mut machine = after(&[Wanted]);
    for now in [100, 200, 240] {
        assert_eq!(machine.handle(Refused(Stale), now), Some(SendReq(Linux)));
        assert_eq!(machine.deadline(now), Some(250));
    }
    assert_eq!(machine.handle(Refused(Stale), 245), Some(Close));
}

#[test]
fn small_packets_wait_for_a_new_attempt_only_if_the_peer_answers() {
    for (events, resting, dialing) in [
        (&[Wanted, Refused(Other)][..], Down, Coming),
        (&[Wanted, Failed], Doubtful, Doubtful),
        (&[Wanted, Connected, Failed], Doubtful, Doubtful),
        (&[Wanted, Connected, Disconnected], Coming, Coming),
    ] {
        let mut machine = after(events);
        assert_eq!(machine.status(0), resting, "{events:?}");
        let now = redial(&mut machine, 0);
        assert_eq!(machine.status(now), dialing, "{events:?}");
        machine.handle(Connected, now);
        machine.handle(Unwanted, now);
        assert_eq!(machine.status(now), Coming, "{events:?}");
    }
}

#[test]
fn attempts_that_fail_early_use_up_the_patience_between_them() {
    for_seeds(100, |rng| {
        let mut machine = Machine::new(rng.u32());
        let mut now = redial(&mut machine, 0);
        for _ in 0..2 {
            let start = now;
            while now < start + 60_000 {
                now += rng.pick(&[0, 1, 4_000]);
                assert_eq!(machine.handle(Failed, now), Some(Close));
                let expected = if now < start + 5_000 { Doubtful } else { Down };
                assert_eq!(machine.status(now), expected);
                now = redial(&mut machine, now);
            }
            machine.handle(Connected, now);
            machine.handle(Failed, now);
            now = redial(&mut machine, now);
        }
    });
}

#[test]
fn an_unwanted_connection_gets_a_second_to_send_what_it_holds() {
    for (end, at) in [
        (Flushed, 1),
        (Failed, 1),
        (NotReady(10), 1),
        (Disconnected, 1),
        (Tick, 1_000),
    ] {
        let mut machine = after(&[Wanted, Connected]);
        assert_eq!(machine.handle(Unwanted, 0), Some(Finish));
        assert_eq!(machine.handle(Tick, at - 1), None);
        assert_eq!(machine.handle(end, at), Some(Close));
        assert_eq!(redial(&mut machine, at), at);
    }
}

#[test]
fn failures_back_off_until_a_connection_lasts() {
    for_seeds(100, |rng| {
        let mut machine = Machine::new(rng.u32());
        let mut now = redial(&mut machine, 0);
        for index in (0..12).chain(0..12) {
            if index == 0 || rng.percent(50) {
                machine.handle(Connected, now);
                now += if index == 0 { 2_000 } else { 1_999 };
            }
            assert_eq!(
                machine.handle(rng.pick(&[Failed, Refused(Other)]), now),
                Some(Close)
            );
            let due = redial(&mut machine, now);
            assert_backs_off(index, due - now);
            now = due;
        }
    });
}

#[test]
fn hosts_that_fail_together_dial_again_apart() {
    for_seeds(20, |rng| {
        let failure = rng.pick(&[Failed, Refused(Other)]);
        let mut hosts = [(); 100].map(|()| (Machine::new(rng.u32()), 0));
        for _ in 0..8 {
            for (machine, now) in &mut hosts {
                *now = redial(machine, *now);
                machine.handle(failure, *now);
            }
            let moments = hosts.map(|(machine, now)| machine.deadline(now));
            assert!(BTreeSet::from(moments).len() >= 15, "{moments:?}");
        }
    });
}

#[test]
fn a_peer_may_close_two_young_connections_for_free() {
    let (mut machine, mut now) = (after(&[Wanted]), 0);
    for index in 0..12 {
        machine.handle(Connected, now);
        assert_eq!(machine.handle(Disconnected, now), Some(Close));
        let due = redial(&mut machine, now);
        match index {
            0 | 1 => assert_eq!(due, now),
            _ => assert_backs_off(index, due - now),
        }
        now = due;
    }
}

#[test]
fn packets_wait_for_a_peer_without_buffers_through_short_pauses_and_then_go_by_ud() {
    for_seeds(100, |rng| {
        let mut machine = Machine::new(rng.u32());
        let mut now = redial(&mut machine, 0);
        for (count, pause) in (0..).zip([0, 0, 0, 0, 0, 2, 4, 8, 16, 32]) {
            machine.handle(Connected, now);
            assert_eq!(machine.handle(NotReady(count), now), Some(Close));
            assert_eq!(machine.status(now), Coming);
            assert_eq!(redial(&mut machine, now), now + pause);
            now += pause;
            assert_eq!(machine.status(now), Coming);
        }
        for index in 0..12 {
            machine.handle(Connected, now);
            assert_eq!(machine.handle(NotReady(10 + index), now), Some(Close));
            assert_eq!(machine.status(now), Doubtful);
            let due = redial(&mut machine, now);
            assert_backs_off(index.into(), due - now);
            now = due;
        }
    });
}

#[test]
fn no_answers_provoke_a_storm_of_requests() {
    for_seeds(200, |rng| {
        let answers = [rng.pick(&FAILURES), rng.pick(&FAILURES), Connected];
        let (mut machine, mut now, mut requests) = (Machine::new(rng.u32()), 0, 0);
        while now < 60_000 {
            now = redial(&mut machine, now);
            requests += 1;
            // Eight attempts on the way to the limit, one in each 6.4 s, and five REQs to each.
            loop {
                assert!(requests <= 5 * (8 + 11), "{answers:?}");
                match machine.handle(rng.pick(&answers), now) {
                    Some(Close) => break,
                    action => requests += u32::from(action.is_some()),
                }
            }
        }
    });
}

/// What a caller that carries out the actions has.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Held {
    Nothing,
    Attempt,
    Connection,
    Remains,
}

impl Held {
    fn after(self, event: Event, action: Option<Action>) -> Self {
        use Held::*;
        match (self, event, action) {
            (Nothing, Wanted, Some(SendReq(_))) | (Attempt, Refused(_), Some(SendReq(_))) => {
                Attempt
            }
            (Attempt, Connected, None) => Connection,
            (Connection, Unwanted, Some(Finish)) => Remains,
            (Attempt, Tick | Unwanted, Some(Close)) | (Remains, Tick | Flushed, Some(Close)) => {
                Nothing
            }
            (
                Attempt | Connection | Remains,
                Refused(_) | Failed | NotReady(_) | Disconnected,
                Some(Close),
            ) => Nothing,
            (Nothing, _, None)
            | (Attempt | Connection, Tick | Wanted | Connected | Flushed, None)
            | (Remains, Tick | Wanted | Unwanted | Connected | Refused(_), None) => self,
            _ => panic!("{action:?} for {event:?}, holding {self:?}"),
        }
    }
}

#[test]
fn actions_and_status_agree_with_what_the_caller_holds() {
    for_seeds(500, |rng| {
        let (mut machine, mut held) = (Machine::new(rng.u32()), Held::Nothing);
        for (event, now) in any_history(rng, &any_event()) {
            held = held.after(event, machine.handle(event, now));
            assert_eq!(machine.status(now) == Up, held == Held::Connection);
        }
    });
}

#[test]
fn a_caller_that_sleeps_until_each_deadline_misses_nothing_and_ends_up_idle() {
    for_seeds(300, |rng| {
        let mut original = Machine::new(rng.u32());
        for (event, start) in any_history(rng, &any_event()) {
            original.handle(event, start);
            let (mut machine, mut now) = (original, start);
            machine.handle(Tick, now);
            while let Some(due) = machine.deadline(now) {
                assert!(now < due && due <= start + 15_000 + 12_800, "{machine:?}");
                let status = machine.status(now);
                assert_eq!(machine.handle(Tick, due - 1), None);
                assert_eq!(machine.status(due - 1), status);
                now = due;
                machine.handle(Tick, now);
            }
            assert!(
                machine.status(now) == Up || machine.handle(Wanted, now) == Some(SendReq(Linux))
            );
        }
    });
}
