// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::budget::{Admission::*, Progress, Progress::*, Usage};

const MIB: usize = 1 << 20;
const CAP: usize = 64 * MIB;
const LARGE: usize = 66 << 10;
const SMALL: usize = 2304;

fn usage(used: usize, stuck: usize) -> Usage {
    Usage {
        cap: CAP,
        used,
        stuck,
    }
}

/// Offers packets to `peers` destinations, none of which sends any, until all are refused.
fn flood(usage: &mut Usage, progress: Progress, peers: usize, size: usize, in_turns: bool) {
    let mut held = vec![0; peers];
    let mut is_full = false;
    while !is_full {
        is_full = true;
        for held in &mut held {
            while usage.admit(progress, *held, size) != Drop {
                (*held, usage.used, is_full) = (*held + size, usage.used + size, false);
                usage.stuck += if progress == Stuck { size } else { 0 };
                if in_turns {
                    break;
                }
            }
        }
    }
}

#[test]
fn nothing_is_accepted_beyond_the_cap() {
    for_seeds(5000, |rng| {
        let used = CAP - rng.below(MIB);
        let usage = usage(used, rng.below(used + 1));
        let (held, size) = (rng.below(2) * rng.below(MIB), 1 + rng.below(2 * LARGE));
        let progress = rng.pick(&[Delivering, Connected, Waiting, Stuck]);
        assert!(usage.admit(progress, held, size) == Drop || used + size <= CAP);
    });
}

#[test]
fn dead_peers_leave_room_for_live_ones() {
    for_seeds(40, |rng| {
        let mut usage = usage(0, 0);
        let (peers, size) = (rng.pick(&[1, 60, 1000]), rng.pick(&[SMALL, LARGE]));
        let in_turns = rng.percent(50);
        flood(&mut usage, Stuck, peers, size, in_turns);
        for progress in [Delivering, Connected, Waiting] {
            assert_eq!(usage.admit(progress, 0, LARGE), Accept);
        }
        flood(&mut usage, Waiting, peers, size, in_turns);
        assert_eq!(usage.admit(Connected, 0, LARGE), Accept);
        flood(&mut usage, Connected, peers, size, in_turns);
        assert_ne!(usage.admit(Delivering, MIB, LARGE), Drop);
        assert_eq!(usage.admit(Stuck, 0, 1024), Accept);
    });
}

#[test]
fn senders_are_held_back_before_their_packets_are_dropped() {
    let first = |is_past: &dyn Fn(usize) -> bool| (0..=CAP).step_by(LARGE).find(|&at| is_past(at));
    let held_back = first(&|at| !usage(at, at).may_orphan(MIB));
    let dropped = first(&|at| usage(at, at).admit(Stuck, MIB, LARGE) == Drop);
    assert!(held_back.unwrap() + CAP / 4 < dropped.unwrap());
    for progress in [Delivering, Connected] {
        let stopped = first(&|at| usage(at, 0).admit(progress, MIB, LARGE) == AcceptAndStop);
        let dropped = first(&|at| usage(at, 0).admit(progress, MIB, LARGE) == Drop);
        assert!(stopped.unwrap() + CAP / 4 < dropped.unwrap());
    }
}

#[test]
fn once_dead_peers_hold_their_part_only_a_delivering_one_stops_the_queue() {
    for used in (24 * MIB..CAP).step_by(MIB) {
        for progress in [Connected, Waiting, Stuck] {
            assert_ne!(
                usage(used, 24 * MIB).admit(progress, 0, LARGE),
                AcceptAndStop
            );
        }
    }
    assert_eq!(
        usage(50 * MIB, 24 * MIB).admit(Delivering, 0, LARGE),
        AcceptAndStop
    );
}

#[test]
fn only_destinations_that_matter_give_back_an_excess() {
    assert!(usage(40 * MIB, 40 * MIB).may_keep(9 * MIB));
    assert!(!usage(50 * MIB, 50 * MIB).may_keep(LARGE));
    assert!(usage(50 * MIB, 50 * MIB).may_keep(SMALL));
}
