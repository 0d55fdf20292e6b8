// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::{
    budget::Progress,
    cm::health::{is_stalled, Health, Monitor, Sends, REAP_INTERVAL},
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
