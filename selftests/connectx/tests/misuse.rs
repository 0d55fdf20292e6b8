// SPDX-License-Identifier: GPL-2.0

//! Each kind of violation is counted, and fails as on a card.

use crate::rig::{syndrome::*, *};
use connectx::{field, mlx5::ifc};
use vm_memory::MmapRegion;

#[test]
fn send_with_a_bad_key() {
    let mut rig = Rig::new();
    let other_pd = rig.make(ifc::MLX5_CMD_OP_ALLOC_PD, &[]);
    let destroyed = rig.mkey(rig.pd, true);
    rig.on(ifc::MLX5_CMD_OP_DESTROY_MKEY, destroyed >> 8);
    for lkey in [rig.lkey + 1, rig.mkey(other_pd, true), destroyed] {
        let (mut near, _) = rig.connected();
        rig.post(&mut near, SEND, &entry(1, lkey, 0));
        rig.send(&mut near, b"behind");
        assert_eq!(rig.syndromes(&mut near), [PROTECTION, FLUSHED]);
    }
    rig.expect_violations("bad_lkey", 3);
}

#[test]
fn receive_with_a_key_that_may_not_write() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    let entry = entry(1, rig.mkey(rig.pd, false), rig.pages(1));
    rig.post_receive(&mut far, &entry);
    rig.send(&mut near, b"x");
    assert_eq!(rig.syndromes(&mut far), [PROTECTION]);
    rig.expect_violations("bad_lkey", 1);
}

#[test]
fn memory_that_is_not_mapped_for_the_access() {
    let mut rig = Rig::new();
    let (mut near, _) = rig.connected();
    rig.post(&mut near, SEND, &entry(2, rig.lkey, MEMORY - 1));
    assert_eq!(rig.syndromes(&mut near), [PROTECTION]);

    let (mut near, mut far) = rig.connected();
    rig.hca().memory.map(
        MEMORY,
        MmapRegion::new(PAGE as usize).unwrap().into(),
        0..PAGE as usize,
        false,
    );
    rig.post_receive(&mut far, &entry(1, rig.lkey, MEMORY));
    rig.send(&mut near, b"x");
    assert_eq!(rig.syndromes(&mut far), [PROTECTION]);
    rig.expect_violations("bad_address", 2);
}

#[test]
fn buffer_that_is_unmapped_before_its_send_completes() {
    let mut rig = Rig::new();
    let (mut near, _) = rig.connected();
    rig.hca().memory.map(
        MEMORY,
        MmapRegion::new(PAGE as usize).unwrap().into(),
        0..PAGE as usize,
        false,
    );
    rig.post(&mut near, SEND, &entry(1, rig.lkey, MEMORY));
    rig.hca().memory.unmap(MEMORY..MEMORY + PAGE);
    rig.wait(240);
    assert_eq!(rig.syndromes(&mut near), [PROTECTION]);
    rig.expect_violations("bad_address", 1);
}

#[test]
fn malformed_wqes() {
    let mut rig = Rig::new();
    let too_much_inline = ((1u32 << 31) | 100).to_be_bytes();
    for (opcode, segments) in [(0x77, &[][..]), (SEND, &too_much_inline)] {
        let (mut near, _) = rig.connected();
        rig.post(&mut near, opcode, segments);
        assert_eq!(rig.syndromes(&mut near), [OPERATION]);
    }
    // The doorbell announces a block that the driver has not written.
    let (mut near, _) = rig.connected();
    near.blocks += 1;
    rig.announce(&near);
    assert_eq!(rig.events(), [(0x05, near.number)]);
    rig.expect_violations("bad_request", 3);
}

#[test]
fn offloads_where_there_are_none_or_on_what_is_not_tcp() {
    let mut rig = Rig::new();
    let offloading = [(field!(create_qp_in.qpc.ulp_stateless_offload_mode), 1)];
    for more in [&[][..], &offloading] {
        let (mut near, far) = rig.pair(ifc::MLX5_QPC_ST_UD, more);
        rig.post(
            &mut near,
            LSO,
            &[address(&far, QKEY), offloads(100, &[0; 44])].concat(),
        );
        assert_ne!(rig.syndromes(&mut near), [OK]);
    }
    assert_ne!(rig.command(ifc::MLX5_CMD_OP_CREATE_QP, &offloading).0, 0);
    rig.expect_violations("bad_offload", 3);
}

#[test]
fn datagram_above_the_mtu_stops_only_the_sending() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(ifc::MLX5_QPC_ST_UD, &[]);
    for len in [4096, 4097, 1] {
        let wqe = [address(&far, QKEY), rig.entry(&vec![0; len])].concat();
        rig.post(&mut near, SEND, &wqe);
    }
    rig.buffer(&mut near, 100);
    rig.post(&mut far, SEND, &address(&near, QKEY));
    assert_eq!(rig.syndromes(&mut near), [OK, LENGTH, FLUSHED, OK]);
    rig.expect_violations("oversized_send", 1);
}

#[test]
fn send_before_rts() {
    let mut rig = Rig::new();
    for steps in 0..3 {
        let cq = rig.cq(1);
        let mut qp = rig.qp(ifc::MLX5_QPC_ST_RC, cq, &[]);
        rig.start(&qp, &qp, steps);
        rig.send(&mut qp, b"early");
    }
    rig.expect_violations("send_before_rts", 3);
}

#[test]
fn send_that_overwrites_an_unfinished_one() {
    let mut rig = Rig::new();
    let (mut near, _) = rig.connected();
    for _ in 0..=1 << LOG_QUEUE {
        rig.expect_violations("total", 0);
        rig.send(&mut near, b"x");
    }
    rig.expect_violations("send_queue_full", 1);
}

#[test]
fn more_receives_than_the_queue_holds() {
    let mut rig = Rig::new();
    let (mut near, far) = rig.connected();
    rig.store(far.record, &257u32.to_be_bytes());
    rig.send(&mut near, b"x");
    rig.expect_violations("recv_queue_full", 1);
}

#[test]
fn completion_for_a_full_cq() {
    let mut rig = Rig::new();
    let cq = rig.cq(1);
    let mut qp = rig.qp(ifc::MLX5_QPC_ST_UD, cq, &[]);
    rig.start(&qp, &qp, 3);
    for _ in 0..4 {
        rig.post(&mut qp, 0, &[]);
    }
    assert_eq!(
        (rig.syndromes(&mut qp), rig.events()),
        (vec![OK; 2], vec![(0x04, 0)])
    );
    rig.expect_violations("cq_overrun", 1);
}

#[test]
fn event_for_a_full_eq() {
    let mut rig = Rig::new();
    for _ in 0..17 {
        rig.connected();
        rig.set("port1/break", "rc_qp 1");
    }
    rig.expect_violations("eq_overrun", 1);
}

#[test]
fn doorbells_for_what_is_not_there() {
    let mut rig = Rig::new();
    let (near, _) = rig.connected();
    rig.ring_doorbell(0x800, &[0, 0x7777 << 8]);
    rig.ring_doorbell(0x20, &[0, 0x7777]);
    rig.ring_doorbell(0x40, &[0x77 << 24]);
    rig.ring_doorbell(0x100, &[0]);
    rig.uar += 1;
    rig.announce(&near);
    rig.uar = rig.make(ifc::MLX5_CMD_OP_ALLOC_UAR, &[]);
    rig.announce(&near);
    // The last command's slot is the driver's again.
    rig.write(0x18, &1u32.to_be_bytes());
    rig.expect_violations("bad_doorbell", 7);
}

#[test]
fn transitions_that_are_not_allowed() {
    let mut rig = Rig::new();
    let cq = rig.cq(1);
    let qp = rig.qp(ifc::MLX5_QPC_ST_RC, cq, &[]);
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_RTR2RTS_QP, qp.number), 0);
    // These name no port, and no LID.
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_RST2INIT_QP, qp.number), 0);
    rig.start(&qp, &qp, 1);
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_INIT2RTR_QP, qp.number), 0);
    rig.expect_violations("bad_modify", 3);

    // The driver cannot know that a QP has just failed.
    let (near, _) = rig.connected();
    rig.set("port1/break", "rc_qp");
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_RTS2RTS_QP, near.number), 0);
    rig.expect_violations("bad_modify", 3);
}

#[test]
fn commands_on_objects_that_are_absent_or_in_use() {
    let mut rig = Rig::new();
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_DESTROY_QP, 0x7777), 0);
    rig.expect_violations("bad_command", 1);

    let mut rig = Rig::new();
    let (near, _) = rig.connected();
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_DESTROY_CQ, near.cq.number), 0);
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_DEALLOC_PD, rig.pd), 0);
    rig.expect_violations("object_in_use", 2);

    let mut rig = Rig::new();
    assert_ne!(rig.on(ifc::MLX5_CMD_OP_CREATE_DCT, 0), 0);
    rig.expect_violations("unknown_command", 1);
}

#[test]
fn objects_that_are_left_at_teardown() {
    let mut rig = Rig::new();
    rig.connected();
    rig.make(ifc::MLX5_CMD_OP_TEARDOWN_HCA, &[]);
    // Two QPs and their CQs, the PD and its key.
    rig.expect_violations("leaked_object", 6);
}
