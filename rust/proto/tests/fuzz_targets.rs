// SPDX-License-Identifier: GPL-2.0

//! The fuzz targets' checks, on good input with a little damage.

#[path = "../fuzz/checks.rs"]
mod checks;

use crate::{
    seeded::{for_seeds, Rng},
    wire::{gso::Message, packets::Packet},
};

fn fuzz(check: fn(&[u8]), good_input: impl Fn(&mut Rng) -> Vec<u8>) {
    for_seeds(3000, |rng| {
        let mut input = good_input(rng);
        for _ in 0..rng.below(4) {
            let at = rng.below(input.len() + 1);
            let any = rng.u32() as u8;
            let byte = rng.pick(&[0, 1, 0xff, b' ', any]);
            match rng.below(8) {
                0 => input.truncate(at),
                _ if at == input.len() => input.push(byte),
                1 => input.insert(at, byte),
                2 => input[at] ^= 1 << rng.below(8),
                _ => input[at] = byte,
            }
        }
        check(&input);
    });
}

#[test]
fn address() {
    fuzz(checks::address, |rng| {
        let mut input: [u8; 68] = rng.array();
        input[4] = rng.pick(&[0xfe, 0xff]);
        input[52] = rng.pick(&[0xfe, 0xff]);
        // The GRH's source is often the address's own port.
        if rng.percent(50) {
            input.copy_within(4..20, 36);
        }
        input.to_vec()
    });
}

#[test]
fn gso() {
    fuzz(checks::gso, |rng| {
        let message = Message::any(rng);
        [&(message.len as u16).to_be_bytes()[..], &message.bytes].concat()
    });
}

#[test]
fn hello() {
    fuzz(checks::hello, |rng| {
        let qpn: u32 = rng.pick(&[2, 0x48, 0xff_fffe]);
        let size = rng.pick(&[72, 2048, 65524]);
        [qpn, size].map(u32::to_be_bytes).concat()
    });
}

#[test]
fn mode() {
    fuzz(checks::mode, |rng| {
        rng.pick(&["datagram", "connected\n"]).into()
    });
}

#[test]
fn packet() {
    fuzz(checks::packet, |rng| {
        let packet = Packet::any(rng);
        [&packet.ether_type.to_be_bytes()[..], &[0, 0], &packet.bytes].concat()
    });
}
