// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::{
    budget::Progress,
    cm::health::{
        expected_ticks, is_stalled, least_ack_timeout, Health, Monitor, Sends, REAP_INTERVAL,
    },
    failure::Failure,
    Millis,
};

fn silent_for(silence: Millis, delivered: u64) -> Sends {
    Sends {
        delivered,
        outstanding: 1,
        silent_ticks: (silence / REAP_INTERVAL) as u32,
        failure: None,
    }
}

#[test]
fn silence_ends_a_connection_after_5_s_or_after_200_ms_on_probation() {
    for_seeds(2000, |rng| {
        let (mut monitor, delivered) = (Monitor::default(), rng.within(0..=3));
        let doubted_at = rng.percent(70).then(|| rng.within(0..=delivered));
        doubted_at.inspect(|&count| monitor.put_on_probation(count));
        let longest = rng.pick(&[400, 6_000]);
        let silence = rng.within(0..=longest);
        let expected = match silence {
            5_050.. => Health::Failed(Failure::QueueFailed),
            200.. if doubted_at == Some(delivered) => Health::Failed(Failure::Forgotten),
            _ => Health::Busy,
        };
        let sends = silent_for(silence, delivered);
        assert_eq!(monitor.health(&sends), expected);
        assert_eq!(is_stalled(sends.silent_ticks), silence >= 100);
    });
}

#[test]
fn idle_connection_is_not_failed_by_probation_but_is_by_its_qp() {
    let (mut monitor, mut sends) = (Monitor::default(), silent_for(0, 7));
    sends.outstanding = 0;
    monitor.put_on_probation(7);
    assert_eq!(monitor.health(&sends), Health::Idle);
    sends.failure = Some(Failure::RetriesExceeded);
    assert_eq!(
        monitor.health(&sends),
        Health::Failed(Failure::RetriesExceeded)
    );
}

#[test]
fn only_a_delivery_since_it_was_idle_is_progress() {
    let mut monitor = Monitor::default();
    monitor.note_idle(5);
    assert_eq!(monitor.progress(5), Progress::Connected);
    assert_eq!(monitor.progress(6), Progress::Delivering);
}

#[test]
fn far_peer_is_not_stalled_by_its_round_trip_but_a_dead_one_is_still_given_up() {
    for_seeds(2000, |rng| {
        let round_trip = rng.within(0..=2_000_000);
        // The first tick may come just after the send.
        let ticks = (round_trip / 1000 / REAP_INTERVAL) as u32 + 1;
        assert!(!is_stalled(
            ticks.saturating_sub(expected_ticks(round_trip))
        ));
    });
    assert_eq!(
        [0, 30_000, 300_000, u64::MAX].map(expected_ticks),
        [0, 0, 7, 50]
    );
}

#[test]
fn ack_timeout_is_two_to_five_round_trips_and_at_most_537_ms() {
    for_seeds(2000, |rng| {
        let longest = rng.pick(&[100, 10_000, 260_000]);
        let round_trip = rng.within(1..=longest);
        let nanos = 4096 << least_ack_timeout(round_trip);
        assert!((2_000 * round_trip..=5_000 * round_trip).contains(&nanos));
    });
    assert_eq!([0, 800_000].map(least_ack_timeout), [0, 17]);
}
