// SPDX-License-Identifier: GPL-2.0

use crate::seeded::for_seeds;
use ipoib_proto::wire::{Hello, HelloError, Qpn, ServiceForm, MAX_RECEIVE_SIZE};
use zerocopy::IntoBytes;

fn parse(private_data: u64) -> Result<(u32, u32), HelloError> {
    Hello::parse(&private_data.to_be_bytes()).map(|hello| (hello.qpn().get(), hello.mtu()))
}

#[test]
fn service_ids_are_those_of_linux_and_of_the_rfc() {
    let bytes = |form: ServiceForm| form.service_id(Qpn::new(0xab_cdef)).to_be_bytes();
    assert_eq!(
        bytes(ServiceForm::Linux),
        [0x10, 0, 0, 0, 0, 0xab, 0xcd, 0xef]
    );
    assert_eq!(
        bytes(ServiceForm::Rfc),
        [0x01, 0, 0, 0, 0, 0xab, 0xcd, 0xef]
    );
}

#[test]
fn our_private_data_is_what_linux_sends() {
    let hello = Hello::new(Qpn::new(0x12_3456), MAX_RECEIVE_SIZE);
    assert_eq!(hello.as_bytes(), [0, 0x12, 0x34, 0x56, 0, 0, 0xff, 0xf4]);
}

#[test]
fn the_mtu_is_the_receive_size_less_the_header_and_at_most_ours() {
    assert_eq!(parse(0x0000_0048_0000_0048), Ok((0x48, 68)));
    assert_eq!(parse(0x0000_0048_0000_0800), Ok((0x48, 2044)));
    assert_eq!(parse(0x0000_0048_0000_fff4), Ok((0x48, 65520)));
    assert_eq!(parse(0x0000_0048_0000_fff5), Ok((0x48, 65520)));
    assert_eq!(parse(0x0000_0048_ffff_ffff), Ok((0x48, 65520)));
}

#[test]
fn useless_private_data_is_refused() {
    assert_eq!(Hello::parse(&[0; 92]), Err(HelloError::BadQpn));
    assert_eq!(parse(0x0000_0001_0000_fff4), Err(HelloError::BadQpn));
    assert_eq!(parse(0x00ff_ffff_0000_fff4), Err(HelloError::BadQpn));
    assert_eq!(parse(0x0000_0048_0000_0000), Err(HelloError::TooSmall));
    assert_eq!(parse(0x0000_0048_0000_0047), Err(HelloError::TooSmall));
    for len in 0..8 {
        assert_eq!(Hello::parse(&[1; 8][..len]), Err(HelloError::Truncated));
    }
}

#[test]
fn a_hello_survives_the_reserved_byte_and_the_padding() {
    for_seeds(500, |rng| {
        let qpn = Qpn::new(rng.within(2..=0xff_fffe) as u32);
        let hello = Hello::new(qpn, rng.within(72..=65524) as u32);
        let mut private_data = [hello.as_bytes(), &rng.bytes(217)].concat();
        private_data[0] = rng.u32() as u8;
        assert_eq!(Hello::parse(&private_data), Ok(hello));
    });
}
