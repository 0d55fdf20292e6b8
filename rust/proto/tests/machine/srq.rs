// SPDX-License-Identifier: GPL-2.0

use super::any_history;
use crate::seeded::for_seeds;
use ipoib_proto::{
    machine::srq::{max_level, Action, Event, Event::*, Machine, RETRY_INTERVAL, SHRINK_INTERVAL},
    Millis,
};

const LOW: Event = LimitReached {
    affordable: u32::MAX,
};

/// A machine of a fixed size that has had these events, all at time 0.
fn after(events: &[Event]) -> Machine {
    let mut machine = Machine::new(256, 256);
    events.iter().for_each(|&event| machine.handle(event, 0));
    machine
}

/// Carries out all that is due at `now`, as a working adapter would, and returns what that was.
fn serve(machine: &mut Machine, now: Millis) -> Vec<Action> {
    let mut actions = Vec::new();
    while let Some(action) = machine.due(now) {
        let event = match action {
            Action::Fill => Filled,
            Action::ArmLimit(_) => Armed,
            Action::Shrink => Quiet,
            Action::Trim => Trimmed,
        };
        machine.handle(event, now);
        actions.push(action);
        assert!(actions.len() < 10, "the worker spins: {actions:?}");
    }
    actions
}

/// A full SRQ that may have `least..=most` buffers, and has run low `times` times at time 0.
fn grown(least: u32, most: u32, times: usize) -> Machine {
    let mut machine = Machine::new(least, most);
    for event in [vec![Needed], vec![LOW; times]].concat() {
        machine.handle(event, 0);
        serve(&mut machine, 0);
    }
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
    assert_eq!(after(&[Needed, Filled]).due(0), Some(Action::ArmLimit(64)));
    assert_eq!(after(&[Needed, Filled, ArmFailed, Needed]).deadline(), None);
    assert_eq!(
        after(&[Needed, Filled, Armed, Starved, Filled]).deadline(),
        None
    );
    let low = after(&[Needed, Filled, Armed, LOW, Filled]);
    assert_eq!(
        (low.due(0), low.due(RETRY_INTERVAL)),
        (None, Some(Action::ArmLimit(64)))
    );
    let mut tiny = Machine::new(2, 2);
    tiny.handle(Needed, 0);
    assert_eq!(serve(&mut tiny, 0), [Action::Fill, Action::ArmLimit(1)]);
}

#[test]
fn after_a_leak_it_is_trusted_only_while_the_limit_event_could_come_and_has_not() {
    assert!(after(&[BuffersDoubted, Needed]).is_trusted());
    assert!(after(&[Needed, Filled, Armed, BuffersDoubted]).is_trusted());
    assert!(after(&[Needed, Filled, Armed, LOW]).is_trusted());
    assert!(!after(&[Needed, Filled, ArmFailed, BuffersDoubted]).is_trusted());
    assert!(!after(&[Needed, Filled, Armed, BuffersDoubted, LOW]).is_trusted());
    assert!(!after(&[Needed, Filled, Armed, LOW, Filled, Armed, BuffersDoubted]).is_trusted());
}

#[test]
fn running_low_long_before_a_leak_is_not_held_against_it() {
    let mut machine = grown(64, 4096, 1);
    machine.handle(BuffersDoubted, 2_000);
    assert!(machine.is_trusted());
}

#[test]
fn it_doubles_without_a_pause_each_time_that_it_runs_low_up_to_the_most() {
    let mut machine = grown(256, 3000, 0);
    for level in [512, 1024, 2048, 3000] {
        machine.handle(LOW, 7);
        assert_eq!(machine.level(), level);
        assert_eq!(
            serve(&mut machine, 7),
            [Action::Fill, Action::ArmLimit(level / 4)]
        );
    }
    machine.handle(LOW, 7);
    assert_eq!(serve(&mut machine, 7), [Action::Fill]);
    assert_eq!(
        (machine.level(), machine.deadline()),
        (3000, Some(7 + RETRY_INTERVAL))
    );
}

#[test]
fn it_grows_only_by_what_the_host_can_spare() {
    for (affordable, level) in [(0, 256), (10, 266), (300, 512)] {
        let mut machine = grown(256, 4096, 0);
        machine.handle(LimitReached { affordable }, 0);
        assert_eq!(machine.level(), level);
    }
}

#[test]
fn it_gives_back_half_after_each_quiet_interval() {
    let mut machine = grown(300, 2048, 3);
    for (intervals, level) in (1..).zip([1024, 512, 300]) {
        let now = intervals * SHRINK_INTERVAL;
        assert_eq!(machine.deadline(), Some(now));
        // The limit comes down first, or trimming could raise the event.
        let expected = [Action::Shrink, Action::ArmLimit(level / 4), Action::Trim];
        assert_eq!(serve(&mut machine, now), expected);
        assert_eq!(machine.level(), level);
    }
    assert_eq!(machine.deadline(), None);
}

#[test]
fn a_failed_trim_is_repeated_unless_the_load_comes_back() {
    let (mut machine, now) = (grown(256, 4096, 1), SHRINK_INTERVAL);
    for event in [Quiet, Armed, TrimFailed] {
        machine.handle(event, now);
    }
    assert_eq!(machine.deadline(), Some(now + SHRINK_INTERVAL));
    assert_eq!(machine.due(now + SHRINK_INTERVAL), Some(Action::Trim));
    machine.handle(LOW, now + 9);
    serve(&mut machine, now + 9);
    assert_eq!(machine.deadline(), Some(now + 9 + SHRINK_INTERVAL));
}

#[test]
fn a_level_that_cannot_be_filled_comes_down_again() {
    let mut machine = grown(256, 4096, 0);
    machine.handle(LOW, 0);
    for now in (0..SHRINK_INTERVAL).step_by(RETRY_INTERVAL as usize) {
        assert_eq!(machine.due(now), Some(Action::Fill));
        machine.handle(FillFailed, now);
    }
    assert_eq!(machine.due(SHRINK_INTERVAL), Some(Action::Shrink));
}

#[test]
fn it_takes_at_most_a_sixteenth_of_the_memory_and_4095_buffers() {
    let levels = [0, 1 << 30, 4 << 30, usize::MAX].map(|memory| max_level(memory, 65_536));
    assert_eq!(levels, [0, 1024, 4095, 4095]);
}

#[test]
fn after_any_events_a_working_adapter_brings_it_to_rest_at_its_least_size() {
    for_seeds(500, |rng| {
        let (least, most) = rng.pick(&[(2, 2), (256, 256), (1, 4096), (100, 3000)]);
        let (mut machine, mut end) = (grown(least, most, 0), 0);
        let scarce = LimitReached {
            affordable: rng.pick(&[0, 7]),
        };
        let events = [
            Needed,
            Starved,
            LOW,
            LOW,
            scarce,
            FillFailed,
            BuffersDoubted,
            Filled,
            ArmFailed,
            Quiet,
            TrimFailed,
        ];
        for (event, now) in any_history(rng, &events) {
            machine.handle(event, now);
            assert!((least..=most).contains(&machine.level()));
            end = now;
        }
        let start = end;
        while let Some(due) = machine.deadline() {
            end = end.max(due);
            assert!(end <= start + 13 * SHRINK_INTERVAL, "{machine:?}");
            assert_ne!(serve(&mut machine, end), []);
        }
        assert_eq!((machine.level(), machine.is_empty()), (least, false));
    });
}
