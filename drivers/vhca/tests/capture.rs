// SPDX-License-Identifier: GPL-2.0

//! The packets of a capture. The selftests have Wireshark judge those that IPoIB causes.

use super::{link::*, rig::*};
use crate::{
    capture::packet::seal,
    fabric::Fabric,
    faults::Action,
    smp::{get16, get32},
};
use core::ops::Range;
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send},
    Status,
};

/// Two packets at the rig's MTU of 256, and one that needs padding.
const THREE_PACKETS: Range<usize> = 0..513;
const PAGE: Range<usize> = 4096..8192;
const FIRST_PSN: u32 = 0xff_ffff;

/// Where the extended transport header is, in a packet with no GRH.
const EXTENSION: usize = 20;

/// Stops the capture, and returns its packets.
fn packets(fabric: &Fabric) -> Result<KVec<KVec<u8>>> {
    const ENHANCED_PACKET: usize = 6;
    const ERF_LEN: usize = 16;

    fabric.set_capture("off")?;
    let mut file = KVec::from_elem(0, 8192, GFP_KERNEL)?;
    let len = fabric.take_captured(&mut file).ok_or(EIO)?;
    let (mut rest, mut packets) = (&file[..len], KVec::new());
    while !rest.is_empty() {
        let word = |at| get32(rest, at).swap_bytes() as usize;
        if word(0) == ENHANCED_PACKET {
            let mut packet = KVec::new();
            packet.extend_from_slice(&rest[28..][ERF_LEN..word(20)], GFP_KERNEL)?;
            packets.push(packet, GFP_KERNEL)?;
        }
        rest = &rest[word(4)..];
    }
    Ok(packets)
}

/// Whether `packets` have these source LIDs, opcodes, sequence numbers and lengths.
fn are(packets: &[KVec<u8>], expected: &[(u16, u8, u32, usize)]) -> bool {
    let outline = |it: &KVec<u8>| (get16(it, 6), it[8], get32(it, 16) & 0xff_ffff, it.len());
    packets.iter().map(outline).eq(expected.iter().copied())
}

#[kunit_tests(vhca_capture)]
mod suite {
    use super::*;

    /// The example in section 7.8 of the specification.
    #[test]
    fn crcs_of_a_known_packet() {
        let mut frame = *b"\x70\x12\x37\x5c\x00\x0e\x17\xd2\x0a\x20\x24\x87\x00\x87\xb1\xb3\
            \x00\x0d\xec\x2a\x01\x71\x0a\x1c\x01\x5d\x40\x02\x38\xf2\x7a\x05\x00\x00\x00\x0e\
            \xbb\x88\x4d\x85\xfd\x5c\xfb\xa4\x72\x8b\xc0\x69\x0e\xd4\x00\x00......";
        seal(&mut frame);
        assert!(frame.ends_with(b"\x96\x25\xb7\x5a\x45\xfa"));
    }

    #[test]
    fn write_and_read_are_cut_at_the_path_mtu() -> Result {
        let mut link = Link::new()?;
        let (_, remote) = link.far.lend(&[PAGE], ANY)?;
        let fabric = &link.near.rig.fabric;
        fabric.set_capture("on 8")?;
        let (out, back) = ([Entry::Good(THREE_PACKETS)], [Entry::Good(24576..25089)]);
        for (request, entries) in [(write(1, remote), &out), (read(2, remote), &back)] {
            let request = Send { entries, ..request };
            link.near.run(request, Status::Success)?;
        }

        let packets = packets(fabric)?;
        let expected = [
            (1, 0x06, FIRST_PSN, 26 + 16 + 256),
            (1, 0x07, 0, 26 + 256),
            (1, 0x08, 1, 26 + 4),
            (2, 0x11, 1, 26 + 4),
            (1, 0x0c, 2, 26 + 16),
            (2, 0x0d, 2, 26 + 4 + 256),
            (2, 0x0e, 3, 26 + 256),
            (2, 0x0f, 4, 26 + 4 + 4),
        ];
        check!(are(&packets, &expected));
        for reth in [&packets[0][EXTENSION..], &packets[4][EXTENSION..]] {
            check!(reth[..8] == remote.address.to_be_bytes());
            check!((get32(reth, 8), get32(reth, 12)) == (remote.key, 513));
        }
        check!(get32(&packets[3], EXTENSION) == 0x1f00_0001);
        check!(get32(&packets[7], EXTENSION) == 0x1f00_0002);
        for middle in [&packets[1], &packets[6]] {
            check!(original(256..512).eq(middle[EXTENSION..][..256].iter().copied()));
        }
        Ok(())
    }

    #[test]
    fn refusals_are_naks() -> Result {
        let mut link = Link::new()?;
        let (_, unregistered) = link.far.mapped(&[LENT], false)?;
        let fabric = link.near.rig.fabric.clone();
        for (request, status, syndrome) in [
            (send(1), Status::RnrRetryExceeded, 0x21),
            (read(2, unregistered), Status::RemoteAccess, 0x62),
        ] {
            link.connect(|_, _| {})?;
            fabric.set_capture("on 8")?;
            link.near.run(request, status)?;
            let packets = packets(&fabric)?;
            check!(are(&packets[1..], &[(2, 0x11, FIRST_PSN, 26 + 4)]));
            check!(packets[1][EXTENSION] == syndrome);
        }
        Ok(())
    }

    #[test]
    fn what_is_lost_is_left_out() -> Result {
        let mut link = Link::new()?;
        link.connect(|near, _| near.retry_cnt = 2)?;
        let (near, far) = (&link.near, &link.far);
        near.rig.fault(1, Action::Drop, "rc 1")?;
        far.rig.fault(1, Action::Drop, "ack 1")?;
        far.rig.post_recv(far.end.qp, 9, ROOM)?;
        near.rig.fabric.set_capture("on 8")?;
        near.run(send(1), Status::Success)?;

        let (request, ack) = ((1, 0x04, FIRST_PSN, 26 + 100), (2, 0x11, FIRST_PSN, 26 + 4));
        check!(are(&packets(&near.rig.fabric)?, &[request, request, ack]));
        Ok(())
    }
}
