// SPDX-License-Identifier: GPL-2.0

//! The choice between RC and UD. There are few inputs, so all are tried.

use crate::wire::gid;
use ipoib_proto::{
    mtu::Mode,
    route::{heralds_rc, prefers_rc, route, RcStatus, Route, UdStatus},
    wire::{LinkAddress, Qpn, Traffic},
};

#[test]
fn only_unicast_to_a_willing_peer_in_connected_mode_involves_rc() {
    let address = |text, rc| LinkAddress::new(Qpn::new(0x48), gid(text), rc);
    let willing = address("fe80::1", true);
    let (mut preferring, mut heralding) = (vec![], vec![]);
    for mode in [Mode::Datagram, Mode::Connected] {
        for to in [willing, address("fe80::1", false), address("ff12::1", true)] {
            for traffic in [Traffic::Data, Traffic::Discovery, Traffic::Answer] {
                preferring.extend(prefers_rc(mode, &to, traffic).then_some((mode, to, traffic)));
                heralding.extend(heralds_rc(mode, &to, traffic).then_some((mode, to, traffic)));
            }
        }
    }
    assert_eq!(preferring, [(Mode::Connected, willing, Traffic::Data)]);
    assert_eq!(heralding, [(Mode::Connected, willing, Traffic::Answer)]);
}

/// The routes of a packet that UD can carry, and of one that it cannot.
fn routes(rc: Option<RcStatus>, ud: UdStatus) -> [Route; 2] {
    [true, false].map(|fits_ud| route(rc, ud, fits_ud))
}

#[test]
fn a_connection_needs_no_subnet_administrator() {
    for ud in [UdStatus::Up, UdStatus::Coming, UdStatus::Down] {
        assert_eq!(routes(Some(RcStatus::Up), ud), [Route::Rc; 2]);
    }
}

#[test]
fn without_a_connection_nothing_moves_until_there_is_a_path() {
    use RcStatus::{Coming, Doubtful, Down};
    for rc in [None, Some(Coming), Some(Doubtful), Some(Down)] {
        assert_eq!(routes(rc, UdStatus::Coming), [Route::Wait; 2]);
        assert_eq!(routes(rc, UdStatus::Down), [Route::Unreachable; 2]);
    }
}

#[test]
fn small_packets_give_up_on_a_connection_before_large_ones() {
    let with = |rc| routes(rc, UdStatus::Up);
    assert_eq!(with(Some(RcStatus::default())), [Route::Wait; 2]);
    assert_eq!(with(Some(RcStatus::Coming)), [Route::Wait; 2]);
    assert_eq!(with(Some(RcStatus::Doubtful)), [Route::Ud, Route::Wait]);
    assert_eq!(with(Some(RcStatus::Down)), [Route::Ud, Route::TooBig]);
    assert_eq!(with(None), [Route::Ud, Route::TooBig]);
}
