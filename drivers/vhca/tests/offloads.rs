// SPDX-License-Identifier: GPL-2.0

//! Checksums and segmentation. The frames were computed by other code than the adapter's.

use super::rig::*;
use crate::violation::Violation;
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send},
    CreateFlags, LargeSend, QpKind, Status, GRH_LEN,
};

pub(super) const FOR_LSO: CreateFlags = CreateFlags {
    block_loopback: false,
    lso: true,
};

/// With three bytes of data, so that the sum has half a word.
const UDP: &[u8] =
    b"\x08\x00\x00\x00\x45\x00\x00\x1f\xff\xff\x40\x00\x40\x11\xb6\xca\xc0\x00\x02\x01\
      \xc0\x00\x02\x02\x00\x01\x00\x02\x00\x0b\xb7\x6e\x61\x62\x63";
const UDP_ENTRIES: &[Entry] = &[Entry::Good(0..7), Entry::Good(7..UDP.len())];
const IP_CHECKSUM_AT: usize = 14;
const UDP_CHECKSUM_AT: usize = 30;

/// With CWR, PSH and FIN. The identifier and the sequence number are about to wrap.
const TCP_HEADERS: &[u8] =
    b"\x08\x00\x00\x00\x45\x00\x00\x2f\xff\xff\x40\x00\x40\x06\x00\x00\xc0\x00\x02\x01\
      \xc0\x00\x02\x02\x00\x01\x00\x02\xff\xff\xff\xfe\x00\x00\x00\x07\x50\x99\x02\x00\
      \x00\x00\x00\x00";

/// Those headers with the bytes 1 to 7, three at a time.
const SEGMENTS: [&[u8]; 3] = [
    b"\x08\x00\x00\x00\x45\x00\x00\x2b\xff\xff\x40\x00\x40\x06\xb6\xc9\xc0\x00\x02\x01\
      \xc0\x00\x02\x02\x00\x01\x00\x02\xff\xff\xff\xfe\x00\x00\x00\x07\x50\x90\x02\x00\
      \x25\x43\x00\x00\x01\x02\x03",
    b"\x08\x00\x00\x00\x45\x00\x00\x2b\x00\x00\x40\x00\x40\x06\xb6\xc9\xc0\x00\x02\x01\
      \xc0\x00\x02\x02\x00\x01\x00\x02\x00\x00\x00\x01\x00\x00\x00\x07\x50\x10\x02\x00\
      \x1f\xbe\x00\x00\x04\x05\x06",
    b"\x08\x00\x00\x00\x45\x00\x00\x29\x00\x01\x40\x00\x40\x06\xb6\xca\xc0\x00\x02\x01\
      \xc0\x00\x02\x02\x00\x01\x00\x02\x00\x00\x00\x04\x00\x00\x00\x07\x50\x19\x02\x00\
      \x22\xb9\x00\x00\x07",
];

fn large(mss: u16) -> Option<LargeSend<'static>> {
    let header = TCP_HEADERS;
    Some(LargeSend { header, mss })
}

/// Sends [`UDP`] with `changes`, and says whether it arrives as [`UDP`] and is vouched for.
fn cross(
    rig: &mut Rig,
    flags: CreateFlags,
    checksum: bool,
    changes: &[(usize, u8)],
) -> Result<(bool, bool)> {
    let (near, far, _, send) = rig.datagrams_with(QpKind::Ud, flags)?;
    rig.write(0, UDP.iter().copied());
    for &(at, byte) in changes {
        rig.write(at, [byte].into_iter());
    }
    rig.post_recv(far.qp, 9, ROOM)?;
    let entries = UDP_ENTRIES;
    rig.post_send(
        near.qp,
        Send {
            entries,
            checksum,
            ..send
        },
    )?;
    let wc = rig.expect(&far, 9, Status::Success)?;
    check!(changes
        .iter()
        .all(|&(at, byte)| rig.read(at..at + 1).eq([byte])));
    let frame = rig.read(IN).take(wc.byte_len()).skip(GRH_LEN);
    Ok((frame.eq(UDP.iter().copied()), wc.checksums_ok()))
}

#[kunit_tests(vhca_offloads)]
mod suite {
    use super::*;

    #[test]
    fn checksums_are_inserted_in_a_copy_and_only_good_ones_are_vouched_for() -> Result {
        let (rig, plain) = (&mut Rig::with_options("csum=1")?, CreateFlags::default());
        let spoilt = [(IP_CHECKSUM_AT, 1), (UDP_CHECKSUM_AT, 1)];
        let absent = [(UDP_CHECKSUM_AT, 0), (UDP_CHECKSUM_AT + 1, 0)];
        check!(cross(rig, plain, true, &spoilt)? == (true, true));
        check!(cross(rig, plain, false, &[])? == (true, true));
        for changes in [&spoilt[..1], &spoilt[1..], &absent, &[(UDP.len() - 1, 0)]] {
            check!(cross(rig, plain, false, changes)? == (false, false));
        }
        // Another EtherType, and an IP header or a length that goes beyond the frame.
        for change in [(0, 0x86), (4, 0x4f), (6, 0xff)] {
            check!(cross(rig, plain, true, &[change])? == (false, false));
        }
        check!(rig.counters(2).csum_verified == 2 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn large_send_is_cut_into_segments() -> Result {
        let mut rig = Rig::with_options("csum=1 lso=1")?;
        let (near, far, _, good) = rig.datagrams_with(QpKind::Ud, FOR_LSO)?;
        let room = |number: usize| IN.start + 128 * number..IN.start + 128 * (number + 1);
        (0..3).try_for_each(|number| rig.post_recv(far.qp, 9, &[Entry::Good(room(number))]))?;
        let send = Send {
            entries: &[Entry::Good(0..4), Entry::Good(4..7)],
            checksum: true,
            large: large(3),
            ..good
        };
        rig.post_send(near.qp, send)?;
        for (number, segment) in SEGMENTS.iter().enumerate() {
            let wc = rig.expect(&far, 9, Status::Success)?;
            let frame = rig.read(room(number)).take(wc.byte_len()).skip(GRH_LEN);
            check!(frame.eq(segment.iter().copied()) && wc.checksums_ok());
        }
        rig.expect(&near, 1, Status::Success)?;
        let counters = rig.counters(1);
        check!(
            (
                counters.lso_sends,
                counters.lso_segments,
                counters.ud_tx.packets
            ) == (1, 3, 3)
        );
        check!(rig.is_quiet(&near) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn bad_offload() -> Result {
        let mut rig = Rig::with_options("csum=1 lso=1")?;
        let (connected, _) = rig.connection(None)?;
        let (plain, ..) = rig.datagrams()?;
        let (able, _, _, good) = rig.datagrams_with(QpKind::Ud, FOR_LSO)?;
        let cut_short = Some(LargeSend {
            header: &TCP_HEADERS[..40],
            mss: 3,
        });
        for (end, checksum, large) in [
            (connected, true, None),
            (connected, false, large(3)),
            (plain, true, large(3)),
            (able, true, large(0)),
            (able, true, cut_short),
        ] {
            check!(
                rig.post_send(
                    end.qp,
                    Send {
                        checksum,
                        large,
                        ..good
                    }
                ) == Err(EINVAL)
            );
        }
        check!(rig.counted(Violation::BadOffload, 5));
        drop(rig);

        let mut rig = Rig::new()?;
        let (near, _, _, good) = rig.datagrams()?;
        check!(
            rig.post_send(
                near.qp,
                Send {
                    checksum: true,
                    ..good
                }
            ) == Err(EINVAL)
        );
        check!(rig.counted(Violation::BadOffload, 1));
        Ok(())
    }

    #[test]
    fn segment_above_the_mtu() -> Result {
        let mut rig = Rig::with_options("csum=1 lso=1")?;
        let (near, _, _, good) = rig.datagrams_with(QpKind::Ud, FOR_LSO)?;
        let entries = &[Entry::Good(0..8000)];
        for (mss, status) in [(4052, Status::Success), (4053, Status::LocalLength)] {
            rig.post_send(
                near.qp,
                Send {
                    entries,
                    large: large(mss),
                    ..good
                },
            )?;
            rig.expect(&near, 1, status)?;
        }
        check!(rig.counters(1).ud_tx.packets == 2 && rig.counted(Violation::OversizedSend, 1));
        Ok(())
    }
}
