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
        made_at: 0,
        heard_at,
        has_new_packets: false,
    }
}

#[test]
fn req_is_ours_only_if_every_field_fits() {
    let (hello, pkey) = (Hello::new(Qpn::new(2), 65524), Pkey::new(0x8001));
    let sound = Req {
        is_reliable: true,
        port: 1,
        bth_pkey: pkey,
        // A limited member is in the same partition.
        path_pkey: Pkey::new(0x0001),
        local_gid: Gid([2; 16]),
        remote_gid: Gid([1; 16]),
        private: hello.as_bytes(),
    };
    assert_eq!(sound.check(1, Gid([2; 16]), pkey), Some(peer(0)));
    let faults: [fn(&mut Req<'_>); 7] = [
        |req| req.is_reliable = false,
        |req| req.port = 2,
        |req| req.bth_pkey = Pkey::new(2),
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
            let mut new = established(rng.below(peers), now);
            (new.is_half_open, new.made_at) = (rng.percent(half_open), now);
            let verdict = loop {
                let Verdict::Evict(index) = admit(all.iter().copied(), &new.peer, limit, now)
                else {
                    break admit(all.iter().copied(), &new.peer, limit, now);
                };
                let old = all.remove(index);
                let is_late = old.is_half_open && now >= old.made_at + HALF_OPEN_GRACE;
                assert!(old.peer == new.peer || is_late || now >= old.heard_at + LIVELY_SILENCE);
            };
            all.extend((verdict == Verdict::Accept).then_some(new));
            assert!(all.len() <= limit);
            assert!(all.iter().filter(|one| one.is_half_open).count() <= MAX_HALF_OPEN);
            assert!(all.iter().filter(|one| one.peer == new.peer).count() <= MAX_PER_PEER);
        }
    });
}

#[test]
fn quietest_connection_makes_room_unless_it_has_new_packets() {
    let mut all = [3_000, 1_000, 2_000].map(|heard_at| established(heard_at as usize, heard_at));
    let verdict = |all: [Accepted; 3], now| admit(all.into_iter(), &peer(0), 3, now);
    assert_eq!(verdict(all, 5_999), Verdict::Reject);
    assert_eq!(verdict(all, 9_000), Verdict::Evict(1));
    all[1].has_new_packets = true;
    assert_eq!(verdict(all, 9_000), Verdict::Evict(2));
}

#[test]
fn second_half_is_kept_for_peers_with_no_lively_connection() {
    let all = [established(0, 0), established(1, 0)];
    let verdict = |number, now| admit(all.into_iter(), &peer(number), 4, now);
    assert_eq!(verdict(0, 0), Verdict::Reject);
    assert_eq!(verdict(2, 0), Verdict::Accept);
    assert_eq!(verdict(0, LIVELY_SILENCE), Verdict::Accept);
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
