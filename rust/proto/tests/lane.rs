// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::{
    lane::{flow_of_addresses, lane},
    wire::{Gid, LinkAddress, Qpn, IPV4, IPV6},
};

#[test]
fn a_cluster_spreads_over_the_lanes() {
    const SHARE: u64 = 64;
    for_seeds(100, |rng| {
        let lanes = rng.within(1..=16);
        let (qpn, first_guid) = (Qpn::new(rng.u32()), rng.u64() >> 1);
        let stride = rng.pick(&[1, 2, 4]);
        let mut peers = vec![0; lanes as usize];
        for host in 0..lanes * SHARE {
            let port = (0xfe80 << 112) | u128::from(first_guid + host * stride);
            let peer = LinkAddress::new(qpn, Gid(port.to_be_bytes()), true);
            peers[usize::from(lane(&peer, 0, lanes as u16))] += 1;
        }
        let is_fair = |count| (SHARE / 2..=SHARE * 3 / 2).contains(count);
        assert!(peers.iter().all(is_fair), "{peers:?}");
    });
}

#[test]
fn the_flows_to_one_peer_spread_over_the_lanes() {
    const SHARE: u64 = 64;
    for_seeds(100, |rng| {
        let lanes = rng.within(1..=8);
        let peer = LinkAddress::new(Qpn::new(rng.u32()), Gid([rng.u32() as u8; 16]), true);
        // Either end's ports, as Linux hands them out.
        let (first, stride) = (rng.u32() >> 1, rng.pick(&[1, 2, 1 << 16, 2 << 16]));
        let mut flows = vec![0; lanes as usize];
        for flow in 0..(lanes * SHARE) as u32 {
            flows[usize::from(lane(&peer, first + flow * stride, lanes as u16))] += 1;
        }
        let is_fair = |count| (SHARE / 2..=SHARE * 3 / 2).contains(count);
        assert!(flows.iter().all(is_fair), "{flows:?}");
    });
}

#[test]
fn only_the_addresses_make_the_flow() {
    for (ether_type, addresses) in [(IPV4, 12..20), (IPV6, 8..40)] {
        let flow = flow_of_addresses(ether_type, &[0; 60]);
        for at in 0..60 {
            let mut packet = [0; 60];
            packet[at] = 1;
            let differs = flow_of_addresses(ether_type, &packet) != flow;
            assert_eq!(differs, addresses.contains(&at), "byte {at}");
        }
        assert_eq!(flow_of_addresses(ether_type, &[1; 19]), 0);
    }
}
