// SPDX-License-Identifier: GPL-2.0

//! The mode and the MTU, as an operator sees them.

use crate::seeded::{for_seeds, Rng};
use ipoib_proto::mtu::{Mode, MtuPolicy, NoConnectedMode, MIN_MTU};

const MODES: [Mode; 2] = [Mode::Datagram, Mode::Connected];
const UD_MTUS: [u32; 5] = [252, 508, 1020, 2044, 4092];

fn joined_at_2044() -> MtuPolicy {
    let mut policy = MtuPolicy::new(4092, Some(65520));
    policy.set_group_mtu(Some(2044));
    policy
}

#[test]
fn modes_are_read_as_people_type_them() {
    assert_eq!(MODES.map(Mode::name), ["datagram", "connected"]);
    for text in ["connected", "connected\n", " Connected\r\n", "\tCONNECTED"] {
        assert_eq!(Mode::parse(text.as_bytes()), Some(Mode::Connected));
    }
    assert_eq!(Mode::parse(b"datagram\n"), Some(Mode::Datagram));
    for text in ["", "\n", "connect", "connectedx", "data gram", "1"] {
        assert_eq!(Mode::parse(text.as_bytes()), None, "{text:?}");
    }
}

#[test]
fn connected_mode_raises_the_mtu_and_datagram_mode_clamps_it() {
    let mut policy = joined_at_2044();
    assert_eq!((policy.mode(), policy.mtu()), (Mode::Datagram, 2044));
    policy.choose(1500);
    policy.set_mode(Mode::Connected).unwrap();
    assert_eq!((policy.mode(), policy.mtu()), (Mode::Connected, 65520));
    for (chosen, clamped) in [(9000, 2044), (1500, 1500)] {
        policy.set_mode(Mode::Connected).unwrap();
        policy.choose(chosen);
        policy.set_mode(Mode::Datagram).unwrap();
        assert_eq!(policy.mtu(), clamped);
    }
}

#[test]
fn the_mtu_follows_the_group_up_to_the_operators_choice() {
    let mut policy = joined_at_2044();
    policy.set_group_mtu(Some(4092));
    assert_eq!(policy.mtu(), 4092);
    policy.choose(3000);
    for (group, expected) in [(2044, 2044), (4092, 3000), (1020, 1020)] {
        policy.set_group_mtu(Some(group));
        assert_eq!(policy.mtu(), expected);
    }
}

#[test]
fn a_choice_made_while_down_leaves_the_groups_mtu_in_mind() {
    let mut policy = joined_at_2044();
    policy.set_group_mtu(None);
    policy.choose(2044);
    policy.set_mode(Mode::Connected).unwrap();
    policy.set_mode(Mode::Datagram).unwrap();
    assert_eq!(policy.mtu(), 2044);
}

/// Makes one change, and checks what it promises. `group` is the joined group's MTU.
fn change(rng: &mut Rng, policy: &mut MtuPolicy, group: &mut Option<u32>, has_rc: bool) {
    let before = *policy;
    match rng.below(4) {
        0 => {
            let any = rng.within(MIN_MTU.into()..=policy.max_mtu().into()) as u32;
            let mtu = rng.pick(&[MIN_MTU, any, policy.max_mtu()]);
            policy.choose(mtu);
            assert_eq!((policy.mtu(), policy.max_mtu()), (mtu, before.max_mtu()));
        }
        1 => {
            let mode = rng.pick(&MODES);
            let result = policy.set_mode(mode);
            if mode == before.mode() {
                assert_eq!((result, *policy), (Ok(()), before));
            } else if has_rc {
                assert_eq!((result, policy.mode()), (Ok(()), mode));
            } else {
                assert_eq!((result, *policy), (Err(NoConnectedMode), before));
            }
        }
        2 => {
            *group = Some(rng.pick(&UD_MTUS));
            policy.set_group_mtu(*group);
            assert!(policy.mode() == Mode::Datagram || policy.mtu() == before.mtu());
        }
        _ => {
            *group = None;
            policy.set_group_mtu(None);
            assert_eq!(policy.mtu(), before.mtu());
        }
    }
}

#[test]
fn the_mtu_is_always_one_that_the_link_can_carry() {
    for_seeds(500, |rng| {
        let port = rng.pick(&UD_MTUS);
        let rc = rng.pick(&[None, Some(4076), Some(65520)]);
        let (mut policy, mut group) = (MtuPolicy::new(port, rc), None);
        for _ in 0..50 {
            change(rng, &mut policy, &mut group, rc.is_some());
            let carried = match policy.mode() {
                Mode::Connected => rc.unwrap(),
                Mode::Datagram => port.min(group.unwrap_or(u32::MAX)),
            };
            assert_eq!(policy.max_mtu(), carried, "{policy:?}");
            assert!((68..=carried).contains(&policy.mtu()), "{policy:?}");
        }
    });
}
