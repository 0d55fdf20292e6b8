// SPDX-License-Identifier: GPL-2.0

use super::any_history;
use crate::seeded::for_seeds;
use ipoib_proto::machine::incoming::{
    Action::*, Event, Event::*, Machine, HALF_OPEN_LIMIT, NOTIFY_INTERVAL,
};

const IDLE_LIMIT: u64 = 45_000;
const TICK: Event = Tick {
    idle_limit: IDLE_LIMIT,
};

#[test]
fn data_stands_in_for_a_lost_rtu_and_a_late_one_changes_nothing() {
    let mut machine = Machine::new(0);
    assert_eq!(machine.handle(Data, 1), Some(Notify));
    assert_eq!(machine.handle(Data, 2), None);
    assert_eq!(machine.handle(Established, 3), Some(Activate));
    assert_eq!(machine.handle(Established, 4), None);
    assert_eq!(machine.handle(TICK, 1_000), None);
}

#[test]
fn a_notification_without_effect_is_repeated() {
    let mut machine = Machine::new(0);
    machine.handle(Data, 10);
    for due in [110, 210] {
        assert_eq!(machine.deadline(), Some(due));
        assert_eq!(machine.handle(TICK, due - 1), None);
        assert_eq!(machine.handle(TICK, due), Some(Notify));
    }
}

#[test]
fn a_peer_that_ignores_our_rep_is_dropped() {
    let mut machine = Machine::new(500);
    assert_eq!(machine.deadline(), Some(30_500));
    assert_eq!(machine.handle(TICK, 30_499), None);
    assert_eq!(machine.handle(TICK, 30_500), Some(Close));
}

#[test]
fn idleness_counts_from_the_last_packet() {
    let mut machine = Machine::new(0);
    machine.handle(Established, 1);
    machine.handle(Data, 40_000);
    assert_eq!(machine.handle(TICK, 39_999 + IDLE_LIMIT), None);
    assert_eq!(machine.handle(TICK, 40_000 + IDLE_LIMIT), Some(Close));
}

#[test]
fn a_connection_is_activated_at_most_once_and_closed_only_for_cause() {
    for_seeds(1000, |rng| {
        let mut events = vec![TICK, TICK, TICK];
        events.extend(
            [Data, Established, Ended]
                .iter()
                .filter(|_| rng.percent(60)),
        );
        let mut machine = Machine::new(0);
        let (mut data_at, mut notified_at) = (None, None);
        let (mut is_active, mut is_closed) = (false, false);
        for (event, now) in any_history(rng, &events) {
            let action = machine.handle(event, now);
            if is_closed {
                assert_eq!((action, machine.deadline()), (None, None));
                continue;
            }
            data_at = (event == Data).then_some(now).or(data_at);
            let limit = if is_active {
                IDLE_LIMIT
            } else {
                HALF_OPEN_LIMIT
            };
            is_closed = event == Ended || event == TICK && now >= data_at.unwrap_or(0) + limit;
            assert_eq!(action == Some(Close), is_closed);
            assert_eq!(action == Some(Activate), event == Established && !is_active);
            is_active |= event == Established;
            if action == Some(Notify) {
                assert!(data_at.is_some() && !is_active);
                assert!(notified_at.is_none_or(|at| now >= at + NOTIFY_INTERVAL));
                notified_at = Some(now);
            }
            assert_eq!(machine.is_half_open(), !is_active && !is_closed);
            assert_eq!(machine.deadline().is_some(), machine.is_half_open());
            assert!(event != TICK || machine.deadline().is_none_or(|due| due > now));
        }
    });
}
