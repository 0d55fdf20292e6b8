// SPDX-License-Identifier: GPL-2.0

//! Datagrams and multicast. Nothing that happens here is a violation.

use super::rig::*;
use crate::{
    qp::MASK_24,
    smp::{self, attribute, DATA_LEN},
};
use kernel::prelude::*;
use rdma_provider::{
    testing::{QpPlan, Send},
    Address, CreateFlags, GlobalRoute, QpKind, QpState, Status, GRH_LEN,
};

#[kunit_tests(vhca_datagram)]
mod suite {
    use super::*;

    #[test]
    fn unicast_lands_after_an_untouched_gap() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams()?;
        rig.post_send(near.qp, good)?;
        rig.expect(&near, 1, Status::Success)?;
        check!(rig.counters(2).drop_no_buffer == 1);

        rig.post_recv(far.qp, 9, ROOM)?;
        rig.post_send(near.qp, good)?;
        let wc = rig.expect(&far, 9, Status::Success)?;
        check!(wc.byte_len() == GRH_LEN + OUT.len());
        check!(wc.source() == (1, rig.number(near.qp), false));
        check!(rig.read(IN).take(GRH_LEN).all(|byte| byte == 0));
        check!(rig.read(IN).skip(GRH_LEN).take(OUT.len()).eq(rig.read(OUT)));
        check!(rig.counters(2).ud_rx.bytes == OUT.len() as u64 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn qkey_must_match_and_its_top_bit_means_the_senders_own() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, ah, good) = rig.datagrams()?;
        rig.post_recv(far.qp, 9, ROOM)?;
        for (qkey, arrives) in [(QKEY + 1, false), (1 << 31, true)] {
            let to = Some((ah, rig.number(far.qp), qkey));
            rig.post_send(near.qp, Send { to, ..good })?;
            rig.expect(&near, 1, Status::Success)?;
            check!(rig.poll(far.cq).is_some() == arrives);
        }
        check!(rig.counters(2).drop_qkey == 1 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn pkeys_need_one_partition_and_one_full_member() -> Result {
        let mut rig = Rig::new()?;
        let (near, far, _, good) = rig.datagrams()?;
        rig.post_recv(far.qp, 9, ROOM)?;
        let cases: [([u16; 2], bool); 4] = [
            ([0x8001, 0x8002], false),
            ([0x0001, 0x0001], false),
            ([0x8000, 0x8000], false),
            ([0x0001, 0x8001], true),
        ];
        for (pkeys, arrives) in cases {
            for (port, pkey) in (1..).zip(pkeys) {
                let mut table = [0; DATA_LEN];
                smp::put(&mut table, 0, &pkey.to_be_bytes());
                rig.set_on_port(port, attribute::PKEY_TABLE, &table)?;
            }
            rig.post_send(near.qp, good)?;
            rig.expect(&near, 1, Status::Success)?;
            check!(rig.poll(far.cq).is_some() == arrives);
        }
        check!(rig.counters(2).drop_pkey == 3 && rig.is_clean());
        Ok(())
    }

    #[test]
    fn multicast_reaches_members_and_loops_back_unless_blocked() -> Result {
        let mut rig = Rig::new()?;
        let (looping, member, _, _) = rig.datagrams()?;
        let bystander = rig.end(QpKind::Ud, 2, None)?;
        let plan = QpPlan {
            flags: CreateFlags {
                block_loopback: true,
                ..CreateFlags::default()
            },
            ..Rig::plan(QpKind::Ud, rig.create_cq(8, 0)?, None)
        };
        let blocking = rig.end_from(1, &plan)?;
        rig.start(&bystander, QpState::Rts)?;
        rig.start(&blocking, QpState::Rts)?;
        for end in [&looping, &member, &blocking] {
            rig.attach(end.qp, GROUP, MLID)?;
        }
        let address = Address {
            dlid: MLID,
            global: Some(GlobalRoute {
                dgid: GROUP,
                ..GlobalRoute::default()
            }),
            ..path_from(1)
        };
        let to = Some((rig.create_ah(&address, false)?, MASK_24, QKEY));

        let ends = [&looping, &member, &blocking, &bystander];
        ends.iter()
            .try_for_each(|end| rig.post_recv(end.qp, 9, ROOM))?;
        ends.iter()
            .try_for_each(|end| rig.post_recv(end.qp, 9, ROOM))?;
        for (sender, blocking_hears) in [(&looping, true), (&blocking, false)] {
            rig.post_send(
                sender.qp,
                Send {
                    to,
                    unsignaled: true,
                    ..send(1)
                },
            )?;
            let wc = rig.expect(&member, 9, Status::Success)?;
            check!(wc.source() == (1, rig.number(sender.qp), true));
            let heard = ends.map(|end| rig.poll(end.cq).is_some());
            check!(heard == [true, false, blocking_hears, false]);
        }
        check!(rig.read(IN).skip(8).take(2).eq([0xfe, 0x80]));
        check!(rig.read(IN).skip(24).take(16).eq(GROUP));
        check!(rig.counters(1).mcast_rx.packets == 3 && rig.is_clean());
        Ok(())
    }
}
