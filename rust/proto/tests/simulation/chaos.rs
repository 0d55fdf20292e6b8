// SPDX-License-Identifier: GPL-2.0

//! Every fault at once, and then a sound fabric, on which all must heal by itself.

use super::{
    fabric::{Fate, Faults},
    host::Config,
    world::{Keeps, World, LARGE, SMALL},
};
use crate::seeded::{for_seeds, Rng};
use ipoib_proto::{machine::path::MAX_AGE, mtu::Mode, wire::ServiceForm, Millis};
use std::collections::BTreeSet;

const SEEDS: u64 = 300;

/// What the seeds must bring about between them, or the faults have become too mild.
const EXPECTED: [&str; 19] = [
    "CM timeout",
    "established by data",
    "evicted",
    "forgotten",
    "half-open limit",
    "idle limit",
    "join refused",
    "local-error",
    "neighbour forgotten",
    "no listener",
    "no-answer",
    "no-listener",
    "path changed",
    "rejected",
    "retries-exceeded",
    "sa-refused",
    "sa-silent",
    "shared",
    "stale",
];

fn any_config(rng: &mut Rng) -> Config {
    let usual = Config {
        listens_to_group: rng.percent(50),
        // The last outlasts the machines' own limits, as a CM with a long timeout does.
        cm_tries: rng.pick(&[2, 16, 128]),
        lanes: rng.pick(&[1, 2, 4]),
        // The smaller one leaves each peer room for one connection, and little more.
        limit: rng.pick(&[10, 4096]),
        ..Config::USUAL
    };
    match rng.below(12) {
        0 => Config {
            mode: Mode::Datagram,
            ..usual
        },
        1 => Config {
            advertises_rc: false,
            ..usual
        },
        2 => Config { limit: 0, ..usual },
        3 => Config {
            listens_on: &[],
            ..usual
        },
        4 => Config {
            listens_on: &[ServiceForm::Rfc],
            ..usual
        },
        5 => Config {
            listens_on: &[ServiceForm::Linux],
            ..usual
        },
        _ => usual,
    }
}

fn any_keeps(rng: &mut Rng) -> Keeps {
    Keeps {
        qpns: rng.percent(60),
        lid: rng.percent(60),
    }
}

fn pairs(world: &World) -> Vec<(usize, usize)> {
    let hosts = world.slots.len();
    let all = (0..hosts).flat_map(|from| (0..hosts).map(move |to| (from, to)));
    all.filter(|(from, to)| from != to).collect()
}

fn disturb(rng: &mut Rng, world: &mut World) {
    let index = rng.below(world.slots.len());
    match rng.below(12) {
        0..=3 => world.boot(index, any_keeps(rng)),
        4 => world.power_off(index),
        5 => world.sa.is_away = true,
        6 | 7 => world.restart_sm(),
        8 => {
            let mode = rng.pick(&[Mode::Datagram, Mode::Connected]);
            world.slots[index].config.mode = mode;
            world.on_host(index, |host, _| host.set_mode(mode));
        }
        _ => {
            world.fabric.faults = Faults {
                loss: rng.pick(&[0, 5, 30, 60, 100]),
                delay: rng.pick(&[0, 10, 50]),
                duplication: rng.pick(&[0, 10, 50]),
                failure: rng.pick(&[0, 0, 30]),
            };
        }
    }
}

fn storm(rng: &mut Rng, world: &mut World) {
    let pairs = pairs(world);
    for _ in 0..rng.within(1..=40) {
        disturb(rng, world);
        let longest_gap = rng.pick(&[2, 50, 1_000]);
        for _ in 0..rng.below(20) {
            let (from, to) = rng.pick(&pairs);
            for _ in 0..rng.pick(&[1, 1, 1, 16]) {
                world.send(from, to, rng.pick(&[SMALL, LARGE]));
            }
            world.run(rng.within(0..=longest_gap));
        }
    }
}

fn mend(rng: &mut Rng, world: &mut World) {
    world.fabric.faults = Faults::default();
    if world.sa.is_away {
        world.restart_sm();
    }
    for index in 0..world.slots.len() {
        if world.slots[index].host.is_none() {
            world.boot(index, any_keeps(rng));
        }
    }
}

fn keep_talking(world: &mut World, duration: Millis, interval: Millis) {
    for _ in 0..duration.div_ceil(interval) {
        for (from, to) in pairs(world) {
            world.send(from, to, SMALL);
        }
        world.run(interval);
    }
}

/// Checks that a small and a large packet each meet the best fate that the two hosts allow.
fn assert_works(world: &mut World, only_if_dialled: bool) {
    for (from, to) in pairs(world) {
        let (sender, receiver) = (world.slots[from].config, world.slots[to].config);
        let dials = sender.mode == Mode::Connected && receiver.advertises_rc;
        let expected = match dials && receiver.limit != 0 && !receiver.listens_on.is_empty() {
            true => [[Fate::ByRc], [Fate::ByRc]],
            false => [[Fate::ByUd], [Fate::TooBig]],
        };
        let packets = [SMALL, LARGE].map(|len| world.send(from, to, len));
        world.run(300);
        if dials || !only_if_dialled {
            let fates = packets.map(|packet| world.fates(packet));
            assert_eq!(
                fates, expected,
                "{from} to {to}: {:#?}",
                world.slots[from].host
            );
        }
    }
}

fn assert_multicast_works(world: &mut World) {
    for from in 0..world.slots.len() {
        let packet = world.multicast(from);
        world.run(10);
        let others = world
            .slots
            .iter()
            .enumerate()
            .filter(|&(index, _)| index != from);
        let listeners = others.filter(|(_, slot)| slot.config.listens_to_group);
        assert_eq!(
            world.fates(packet),
            vec![Fate::ByUd; listeners.count()],
            "from {from}"
        );
    }
}

#[test]
fn after_any_faults_every_machine_ends_live_or_closed_and_nothing_leaks() {
    let (mut seen, mut runs) = (BTreeSet::new(), 0);
    for_seeds(SEEDS, |rng| {
        let mut configs = vec![Config::USUAL];
        configs.extend((0..rng.within(1..=4)).map(|_| any_config(rng)));
        let mut world = World::new(rng, &configs);
        world.sa.is_old = rng.percent(30);
        storm(rng, &mut world);
        mend(rng, &mut world);
        if rng.percent(30) {
            world.assert_comes_to_rest();
        }
        keep_talking(&mut world, 60_000, 2_000);
        assert_works(&mut world, true);
        assert_multicast_works(&mut world);
        // UD gives no sign that a peer has moved, so there only the path's age helps.
        keep_talking(&mut world, MAX_AGE, 15_000);
        assert_works(&mut world, false);
        world.assert_comes_to_rest();
        seen.extend(world.fabric.census.into_keys());
        runs += 1;
    });
    if runs >= SEEDS {
        assert_eq!(Vec::from_iter(seen), EXPECTED);
    }
}
