// SPDX-License-Identifier: GPL-2.0

//! UD and RC, with what goes wrong on the way.

use crate::rig::{syndrome::*, *};
use connectx::{field, mlx5::ifc};
use subnet::{
    ip::Layout,
    smp::{get16, get32, put},
};

const COUNTERS: &str = "port1/counters";

#[test]
fn datagram_lands_after_the_room_for_a_grh_if_its_qkey_is_right() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(ifc::MLX5_QPC_ST_UD, &[]);
    let buffer = rig.buffer(&mut far, 100);
    for (qkey, text) in [(QKEY + 1, b"wrong"), (QKEY, b"right"), (QKEY, b"extra")] {
        let wqe = [address(&far, qkey), rig.entry(text)].concat();
        rig.post(&mut near, SEND, &wqe);
    }
    let [cqe] = &rig.poll(&mut far.cq)[..] else {
        panic!("not one receive")
    };
    assert_eq!(
        (summary(cqe), get16(cqe, 22), get32(cqe, 24)),
        ((45, 0), LID, near.number)
    );
    assert_eq!(rig.load(buffer + 40, 5), b"right");
    assert_eq!(rig.syndromes(&mut near), [OK; 3]);
    assert_eq!(
        ["drop_qkey", "drop_no_buffer"].map(|it| rig.counted(COUNTERS, it)),
        [1, 1]
    );
}

#[test]
fn lso_makes_sound_segments_of_ipv6() {
    let mut rig = Rig::new();
    let offloading = [(field!(create_qp_in.qpc.ulp_stateless_offload_mode), 1)];
    let (mut near, mut far) = rig.pair(ifc::MLX5_QPC_ST_UD, &offloading);
    let buffers = [(); 3].map(|()| rig.buffer(&mut far, 2048));
    let mut headers = [0; 4 + 40 + 20];
    put(&mut headers, 0, &[0x86, 0xdd, 0, 0, 0x60, 0, 0, 0, 0, 0, 6]);
    // The data offset, and PSH with FIN.
    put(&mut headers, 44 + 12, &[0x50, 0x09]);
    let wqe = [
        address(&far, QKEY),
        offloads(1000, &headers),
        rig.entry(&[7; 2001]),
    ]
    .concat();
    rig.post(&mut near, LSO, &wqe);

    let cqes = rig.poll(&mut far.cq);
    assert_eq!(cqes.len(), 3);
    for (number, (payload, flags)) in [(1000, 0), (1000, 0), (1, 0x09)].into_iter().enumerate() {
        let frame = rig.load(buffers[number] + 40, summary(&cqes[number]).0 as usize - 40);
        let seen = (frame.len(), get16(&frame, 8), get32(&frame, 48), frame[57]);
        assert_eq!(
            seen,
            (
                64 + payload,
                20 + payload as u16,
                1000 * number as u32,
                flags
            )
        );
        assert!(Layout::of(&frame).unwrap().has_good_checksums(&frame));
    }
}

#[test]
fn wqe_may_wrap_around_its_queue() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    // Three blocks each, in a queue of eight.
    for number in 0..4 {
        let (buffer, data) = (rig.buffer(&mut far, 200), [number; 150]);
        rig.post(
            &mut near,
            SEND,
            &[&((1u32 << 31) | 150).to_be_bytes()[..], &data].concat(),
        );
        assert_eq!(rig.load(buffer, 150), data);
        assert_eq!(summary(&rig.poll(&mut near.cq)[0]).1, 3 * u16::from(number));
    }
}

#[test]
fn message_waits_for_a_buffer_as_long_as_the_responder_asks() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    rig.send(&mut near, b"late");
    rig.buffer(&mut far, 4);
    rig.wait(239);
    assert!(rig.syndromes(&mut near).is_empty());
    rig.wait(1);
    assert_eq!(
        [rig.syndromes(&mut near), rig.syndromes(&mut far)],
        [[OK]; 2]
    );

    rig.send(&mut near, b"never");
    rig.send(&mut near, b"behind");
    rig.wait(240);
    assert!(rig.syndromes(&mut near).is_empty());
    rig.wait(240);
    assert_eq!(rig.syndromes(&mut near), [RNR_RETRIES, FLUSHED]);
}

#[test]
fn message_whose_ack_is_lost_arrives_once() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    let buffers = [(); 3].map(|()| rig.buffer(&mut far, 1000));
    rig.set("port1/drop", "ack 1");
    // Its four packets take the sequence numbers past their end.
    rig.send(&mut near, &[1; 1000]);
    rig.send(&mut near, &[2; 1000]);
    rig.wait(1048);
    assert!(rig.syndromes(&mut near).is_empty());
    rig.wait(1);
    assert_eq!(
        [rig.syndromes(&mut near), rig.syndromes(&mut far)],
        [[OK; 2]; 2]
    );
    assert_eq!(buffers.map(|buffer| rig.load(buffer, 1)[0]), [1, 2, 0]);
}

#[test]
fn silent_peer_uses_up_the_retries_and_later_receives_are_flushed() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.connected();
    rig.set("port1/drop", "rc");
    rig.send(&mut near, b"lost");
    for _ in 0..3 {
        assert!(rig.syndromes(&mut near).is_empty());
        rig.wait(1049);
    }
    assert_eq!(
        (
            rig.syndromes(&mut near),
            rig.counted(COUNTERS, "dropped_rc")
        ),
        (vec![RETRIES], 3)
    );
    rig.buffer(&mut near, 1);
    rig.wait(2000);
    assert_eq!(rig.syndromes(&mut near), [FLUSHED]);
}

#[test]
fn message_that_is_too_long_fails_at_both_ends() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    let buffer = rig.buffer(&mut far, 3);
    rig.send(&mut near, b"four");
    assert_eq!(
        [rig.syndromes(&mut near), rig.syndromes(&mut far)],
        [[REMOTE_INVALID], [LENGTH]]
    );
    assert_eq!(rig.load(buffer + 3, 1), [0]);
    rig.expect_violations("total", 0);
}

#[test]
fn first_message_in_rtr_establishes_the_connection() {
    let mut rig = Rig::new();
    let [mut near, mut far] = [(); 2].map(|()| {
        let cq = rig.cq(4);
        rig.qp(ifc::MLX5_QPC_ST_RC, cq, &[])
    });
    rig.start(&near, &far, 3);
    rig.start(&far, &near, 2);
    for _ in 0..2 {
        rig.buffer(&mut far, 1);
        rig.send(&mut near, b"x");
    }
    assert_eq!(rig.events(), [(0x02, far.number)]);
}

#[test]
fn srq_follows_its_list_and_tells_of_its_limit_and_a_last_wqe() {
    let mut rig = Rig::new();
    let (list, record) = (rig.pages(2), rig.pages(1));
    let rmpn = rig.make(
        ifc::MLX5_CMD_OP_CREATE_RMP,
        &[
            (field!(create_rmp_in.ctx.wq.pd), rig.pd.into()),
            (field!(create_rmp_in.ctx.wq.log_wq_stride), 5),
            (field!(create_rmp_in.ctx.wq.log_wq_sz), 2),
            (field!(create_rmp_in.ctx.wq.lwm), 2),
            (field!(create_rmp_in.ctx.wq.dbr_addr), record),
            (field!(create_rmp_in.ctx.wq.pas), list),
        ],
    );
    for (index, next) in [(0, 3), (3, 1), (1, 2)] {
        let wqe = [entry(next, 0, 0), rig.entry(&[0; 8])].concat();
        rig.store(list + 32 * index, &wqe);
    }
    rig.store(record, &3u32.to_be_bytes());
    let (mut near, _) = rig.connected();
    let cq = rig.cq(4);
    let shared = [
        (field!(create_qp_in.qpc.rq_type), 1),
        (field!(create_qp_in.qpc.srqn_rmpn_xrqn), rmpn.into()),
    ];
    let mut far = rig.qp(ifc::MLX5_QPC_ST_RC, cq, &shared);
    rig.on(ifc::MLX5_CMD_OP_2RST_QP, near.number);
    rig.start(&near, &far, 3);
    rig.start(&far, &near, 3);

    for (index, events) in [(0, vec![]), (3, vec![(0x14, rmpn)]), (1, vec![])] {
        rig.send(&mut near, b"x");
        assert_eq!(
            (summary(&rig.poll(&mut far.cq)[0]).1, rig.events()),
            (index, events)
        );
    }
    rig.on(ifc::MLX5_CMD_OP_2ERR_QP, far.number);
    assert_eq!(rig.events(), [(0x13, far.number)]);
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_DESTROY_RMP, rmpn), 0);
    rig.expect_violations("object_in_use", 1);
}
