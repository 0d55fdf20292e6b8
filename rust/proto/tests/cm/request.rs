// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::{
    cm::request::*,
    wire::{Gid, Hello, LinkAddress, Pkey, Qpn},
    Millis,
};
use zerocopy::IntoBytes;

fn peer(number: usize) -> LinkAddress {
    LinkAddress::new(Qpn::new(2 + number as u32), Gid([1; 16]), false)
}

fn established(number: usize, heard_at: Millis) -> Accepted {
    Accepted {
        peer: peer(number),
        is_half_open: false,
        heard_at,
        has_new_packets: false,
    }
}

/// The verdict on a REQ from peer `number`, given every connection.
fn judge(all: &[Accepted], number: usize, limit: usize, now: Millis) -> Verdict {
    admit(
        all.iter().copied().enumerate(),
        &peer(number),
        (all.len(), limit),
        now,
    )
}

#[test]
fn req_is_ours_only_if_every_field_fits() {
    let (hello, pkey) = (Hello::new(Qpn::new(2), 65524), Pkey::new(0x8001));
    let sound = Req {
        is_reliable: true,
        port: 1,
        // A limited member is in the same partition.
        path_pkey: Pkey::new(0x0001),
        local_gid: Gid([2; 16]),
        remote_gid: Gid([1; 16]),
        private: hello.as_bytes(),
    };
    assert_eq!(sound.check(1, Gid([2; 16]), pkey), Some(peer(0)));
    let faults: [fn(&mut Req<'_>); 6] = [
        |req| req.is_reliable = false,
        |req| req.port = 2,
        |req| req.path_pkey = Pkey::new(2),
        |req| req.local_gid = Gid([3; 16]),
        |req| req.remote_gid = Gid::BROADCAST,
        |req| req.private = &[0; 8],
    ];
    for fault in faults {
        let mut req = sound;
        fault(&mut req);
        assert_eq!(req.check(1, Gid([2; 16]), pkey), None, "{req:?}");
    }
}

#[test]
fn no_flood_exceeds_a_cap_or_evicts_another_peers_lively_connection() {
    for_seeds(30, |rng| {
        let (limit, peers) = (rng.pick(&[1, 8, 600]), rng.pick(&[1, 5, 2000]));
        let (longest_gap, half_open) = (rng.pick(&[1, 30, 3000]), rng.pick(&[0, 50, 100]));
        let (mut all, mut now) = (Vec::<Accepted>::new(), 0);
        for _ in 0..800 {
            now += rng.within(0..=longest_gap);
            let number = rng.below(peers);
            let mut new = established(number, now);
            new.is_half_open = rng.percent(half_open);
            let verdict = loop {
                let old = match judge(&all, number, limit, now) {
                    Verdict::Evict(index) => all.remove(index),
                    verdict => break verdict,
                };
                assert!(old.peer == new.peer || now >= old.heard_at + LIVELY_SILENCE);
            };
            all.extend((verdict == Verdict::Accept).then_some(new));
            assert!(all.len() <= limit);
            assert!(all.iter().filter(|one| one.peer == new.peer).count() <= MAX_PER_PEER);
        }
    });
}

#[test]
fn quietest_connection_makes_room_unless_it_has_new_packets() {
    let mut all = [3_000, 1_000, 2_000].map(|heard_at| established(heard_at as usize, heard_at));
    let verdict = |all: [Accepted; 3], now| judge(&all, 0, 3, now);
    assert_eq!(verdict(all, 5_999), Verdict::Reject);
    assert_eq!(verdict(all, 9_000), Verdict::Evict(1));
    all[1].has_new_packets = true;
    assert_eq!(verdict(all, 9_000), Verdict::Evict(2));
}

#[test]
fn second_half_of_a_small_limit_is_kept_for_peers_with_no_lively_connection() {
    let all = [established(0, 0), established(1, 0)];
    let verdict = |number, now| judge(&all, number, 4, now);
    assert_eq!(verdict(0, 0), Verdict::Reject);
    assert_eq!(verdict(2, 0), Verdict::Accept);
    assert_eq!(verdict(0, LIVELY_SILENCE), Verdict::Accept);
}

#[test]
fn of_a_large_limit_only_4096_are_kept_for_them() {
    for_seeds(100, |rng| {
        let limit = rng.within(8_192..=100_000) as usize;
        let own = [(7, established(0, 0))];
        let verdict = |total| admit(own.into_iter(), &peer(0), (total, limit), 0);
        assert_eq!(verdict(limit - 4_097), Verdict::Accept);
        assert_eq!(verdict(limit - 4_096), Verdict::Reject);
    });
}

#[test]
fn server_takes_2000_clients_of_8_lanes_and_then_a_lane_each_up_to_its_limit() {
    let (limit, mut total) = (16_000 + RESERVE, 0);
    for number in 0..8_000 {
        let mut own = Vec::new();
        for _ in 0..8 {
            if admit(own.iter().copied(), &peer(number), (total, limit), 0) == Verdict::Accept {
                own.push((total, established(number, 0)));
                total += 1;
            }
        }
        let expected = match number {
            0..2_000 => 8,
            2_000..6_096 => 1,
            _ => 0,
        };
        assert_eq!(own.len(), expected, "client {number}");
    }
}

#[test]
fn victim_is_named_by_the_callers_number_and_is_half_open_if_any_is() {
    let mut some = [(70, established(1, 0)), (30, established(2, 9))];
    let verdict = |some: [_; 2]| admit(some.into_iter(), &peer(0), (100, 100), 9_000);
    assert_eq!(verdict(some), Verdict::Evict(70));
    some[1].1.is_half_open = true;
    assert_eq!(verdict(some), Verdict::Evict(30));
}

#[test]
fn flood_is_answered_at_1600_a_second() {
    let (mut pacer, mut now, mut answers) = (Pacer::default(), 0, 0);
    while now < 1_000 {
        pacer.count(now);
        answers += 1;
        now = pacer.wait_until(now).unwrap_or(now);
    }
    assert_eq!(answers, 1_600);
}
