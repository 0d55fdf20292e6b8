// SPDX-License-Identifier: GPL-2.0

//! One fault at a time, which must cost no packets or little time.

use super::{
    cm::{self, Kind},
    fabric::{Fate, Message, Packet},
    host::Config,
    world::{Keeps, World, LARGE, SMALL},
};
use crate::seeded::{for_seeds, Rng};
use ipoib_proto::Millis;

const SEEDS: u64 = 20;

fn two_hosts(rng: &mut Rng) -> World {
    World::new(rng, &[Config::USUAL; 2])
}

/// Sends `count` packets each way, small and large in turn, and lets them arrive.
fn exchange(world: &mut World, count: usize, interval: Millis) -> Vec<Packet> {
    let mut packets = Vec::new();
    for &len in [SMALL, LARGE].iter().cycle().take(count) {
        packets.extend([world.send(0, 1, len), world.send(1, 0, len)]);
        world.run(interval);
    }
    world.run(1_000);
    packets
}

/// Checks that each packet met one of the `allowed` fates, once and within a second.
#[track_caller]
fn assert_fates(world: &World, packets: &[Packet], allowed: &[Fate]) {
    assert!(!packets.is_empty());
    for &packet in packets {
        let fates = world.fates(packet);
        let is_allowed = matches!(fates[..], [fate] if allowed.contains(&fate));
        assert!(is_allowed, "{packet:?}: {fates:?}");
    }
}

#[test]
fn crossing_bursts_to_new_peers_all_go_by_rc() {
    for_seeds(SEEDS, |rng| {
        let mut world = two_hosts(rng);
        let packets = exchange(&mut world, 64, 0);
        assert_fates(&world, &packets, &[Fate::ByRc]);
        world.assert_comes_to_rest();
    });
}

#[test]
fn lanes_that_are_refused_share_the_connection_of_another() {
    for_seeds(SEEDS, |rng| {
        let config = Config {
            lanes: 4,
            limit: 2,
            ..Config::USUAL
        };
        let mut world = World::new(rng, &[config; 2]);
        let packets = exchange(&mut world, 64, 10);
        assert_fates(&world, &packets, &[Fate::ByRc]);
        assert_eq!(world.fabric.census["shared"], 2 * 3);
        world.assert_comes_to_rest();
    });
}

#[test]
fn any_one_lost_message_loses_no_packet() {
    // The first sixteen are the path queries, both handshakes, and the first data with its ACKs.
    for lost in 0..16 {
        for_seeds(SEEDS, |rng| {
            let mut world = two_hosts(rng);
            let mut numbers = 0..;
            world.fabric.loses = Box::new(move |_| numbers.next() == Some(lost));
            let packets = exchange(&mut world, 20, 100);
            assert_fates(&world, &packets, &[Fate::ByRc, Fate::ByUd]);
            world.assert_comes_to_rest();
        });
    }
}

#[test]
fn with_every_rtu_lost_data_establishes_and_no_rep_is_repeated() {
    for_seeds(SEEDS, |rng| {
        let mut world = two_hosts(rng);
        let mut reps = 0;
        world.fabric.loses = Box::new(move |message| {
            let Message::Cm(cm::Message { kind, .. }) = message else {
                return false;
            };
            reps += u32::from(matches!(kind, Kind::Rep(_)));
            assert!(reps <= 2);
            matches!(kind, Kind::Rtu)
        });
        let packets = exchange(&mut world, 60, 1_000);
        assert_fates(&world, &packets, &[Fate::ByRc]);
        assert_eq!(world.fabric.census["established by data"], 2);
        world.assert_comes_to_rest();
    });
}

#[test]
fn without_a_cm_small_packets_go_by_ud_and_large_ones_wait_before_they_are_refused() {
    for_seeds(SEEDS, |rng| {
        let mut world = two_hosts(rng);
        world.fabric.loses = Box::new(|message| matches!(message, Message::Cm(_)));
        let packets = exchange(&mut world, 100, 500);
        let (small, large): (Vec<_>, Vec<_>) = packets.iter().partition(|sent| sent.len == SMALL);
        assert_fates(&world, &small, &[Fate::ByUd]);
        world.assert_comes_to_rest();
        for packet in large {
            let [(Fate::TooBig, at)] = world.fabric.fates[packet.number][..] else {
                panic!("{packet:?} was not refused");
            };
            assert!(at >= packets[0].sent_at + 5_000 && at <= packet.sent_at + 5_050);
        }
    });
}

#[test]
fn traffic_is_back_within_a_second_of_a_reboot() {
    for (qpns, lid) in [(true, true), (true, false), (false, true), (false, false)] {
        for_seeds(SEEDS, |rng| {
            let mut world = two_hosts(rng);
            exchange(&mut world, 10, 50);
            world.boot(1, Keeps { qpns, lid });
            for _ in 0..20 {
                world.send(0, 1, SMALL);
                world.send(1, 0, SMALL);
                world.run(50);
            }
            let packets = exchange(&mut world, 10, 50);
            assert_fates(&world, &packets, &[Fate::ByRc]);
            world.assert_comes_to_rest();
        });
    }
}

#[test]
fn traffic_outlives_the_subnet_manager_and_its_paths() {
    for_seeds(SEEDS, |rng| {
        let mut world = two_hosts(rng);
        exchange(&mut world, 1, 0);
        world.sa.is_away = true;
        // The pauses are long enough that each packet needs a new connection.
        let packets = exchange(&mut world, 20, 40_000);
        assert_fates(&world, &packets, &[Fate::ByRc]);
        assert!(world.fabric.census["sa-silent"] > 0);
        world.assert_comes_to_rest();
    });
}

#[test]
fn packets_do_not_wait_for_the_spread_queries_to_a_new_subnet_manager() {
    for_seeds(SEEDS, |rng| {
        let mut world = two_hosts(rng);
        exchange(&mut world, 1, 0);
        // The connections close, so the next packets need the path.
        world.run(30_000);
        world.restart_sm();
        let packets = exchange(&mut world, 2, 0);
        assert_fates(&world, &packets, &[Fate::ByRc]);
        world.assert_comes_to_rest();
    });
}

#[test]
fn multicast_is_back_within_a_second_of_a_new_subnet_manager() {
    for_seeds(SEEDS, |rng| {
        let sender = Config {
            listens_to_group: false,
            ..Config::USUAL
        };
        let mut world = World::new(rng, &[sender, Config::USUAL]);
        world.sa.is_away = true;
        world.boot(
            0,
            Keeps {
                qpns: true,
                lid: true,
            },
        );
        world.run(rng.within(60_000..=90_000));
        world.sa.is_old = rng.percent(50);
        world.restart_sm();
        world.run(1_000);
        let packet = world.multicast(0);
        world.assert_comes_to_rest();
        assert_fates(&world, &[packet], &[Fate::ByUd]);
    });
}
