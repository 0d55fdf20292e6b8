// SPDX-License-Identifier: GPL-2.0

//! What is particular to ConnectX-3: its commands, its page table, and WQEs with owner bits.

use crate::rig::{syndrome, Rig, LID, PAGE, SEND};
use connectx::mlx4::Mlx4;
use subnet::smp::put;

const HCR: usize = 0x80680;
const ERROR_BUFFER: usize = 0x2000;
const RESET: usize = 0xf0010;
const LKEY: u32 = 0x8000;
const UAR: u32 = 9;
const EQN: u32 = 4;
const CQN: u32 = 0x80;
const QPN: u32 = 0x200;

const INIT_HCA: u32 = 0x07;
const CLOSE_HCA: u32 = 0x08;
const INIT_PORT: u32 = 0x09;
const SW2HW_EQ: u32 = 0x13;
const SW2HW_CQ: u32 = 0x16;
const HW2SW_CQ: u32 = 0x17;
const RST2INIT_QP: u32 = 0x19;
const INIT2RTR_QP: u32 = 0x1a;
const RTR2RTS_QP: u32 = 0x1b;
const WRITE_MCG: u32 = 0x26;
const NOP: u32 = 0x31;
const UNMAP_ICM: u32 = 0xff9;
const MAP_ICM: u32 = 0xffa;

/// The guest's pages. Entry N of the page table names page N.
mod page {
    pub const MAILBOX: u64 = 0;
    pub const TABLE: u64 = 1;
    pub const EQ: u64 = 2;
    pub const CQ: u64 = 3;
    pub const QP: u64 = 4;
    pub const RECORDS: u64 = 5;
    pub const DATA: u64 = 6;
}

/// A mailbox's words, by their offsets.
type Words<'a> = &'a [(usize, u32)];

fn read(rig: &mut Rig, offset: usize) -> u32 {
    let mut word = [0; 4];
    rig.fabric.adapters[0].card.read(0, offset, &mut word);
    u32::from_be_bytes(word)
}

/// Returns the control word, which has the status in its first byte.
fn command(rig: &mut Rig, opcode: u32, modifier: u32, words: Words<'_>) -> u32 {
    const GO: u32 = 1 << 23;

    let mut mailbox = [0; PAGE as usize];
    for (at, word) in words {
        put(&mut mailbox, *at, &word.to_be_bytes());
    }
    rig.store(page::MAILBOX * PAGE, &mailbox);
    for (index, word) in [0, 0, modifier, 0, 0, 0, GO | opcode].iter().enumerate() {
        rig.write(HCR + 4 * index, &word.to_be_bytes());
    }
    read(rig, HCR + 24) ^ opcode
}

#[track_caller]
fn make(rig: &mut Rig, opcode: u32, modifier: u32, words: Words<'_>) {
    assert_eq!(command(rig, opcode, modifier, words), 0);
}

fn ring(page: u64) -> [(usize, u32); 4] {
    let record = (page::RECORDS * PAGE) as u32;
    [
        (12, 4 << 24),
        (20, EQN),
        (28, 8 * page as u32),
        (60, record),
    ]
}

fn started() -> Rig {
    let mut rig = Rig::bare("mlx4_0", Box::<Mlx4>::default());
    make(&mut rig, MAP_ICM, 1, &[(12, (page::TABLE * PAGE) as u32)]);
    make(
        &mut rig,
        INIT_HCA,
        0,
        &[(0x58, 3 << 29), (0xd0, 6), (0xd4, 4)],
    );
    make(&mut rig, INIT_PORT, 1, &[]);
    rig.activate_port();
    for page in 0..page::RECORDS {
        rig.store(
            page::TABLE * PAGE + 8 * page,
            &(page * PAGE + 1).to_be_bytes(),
        );
    }
    for (opcode, number, page) in [(SW2HW_EQ, EQN, page::EQ), (SW2HW_CQ, CQN, page::CQ)] {
        rig.store(page * PAGE, &[0x80; PAGE as usize]);
        make(&mut rig, opcode, number, &ring(page));
    }
    rig
}

/// Makes an RC QP that is connected to itself, with a receive posted. Each queue has 8 slots of 64
/// bytes, and the send queue comes first.
fn with_qp(transitions: &[u32]) -> Rig {
    let mut rig = started();
    let record = page::RECORDS * PAGE + 64;
    let context = [
        (16, u32::from_be_bytes([(4 << 5) | 30, 0x1a, 0x1a, 0])),
        (20, UAR),
        (28, QPN),
        (36, LID.into()),
        (132, CQN),
        (164, CQN),
        (172, record as u32),
        (212, 8 * page::QP as u32),
    ];
    rig.store(page::QP * PAGE, &[0x80; 8 * 64]);
    for opcode in transitions {
        make(&mut rig, *opcode, QPN, &context);
    }
    let receive = [16, LKEY, 0, (page::DATA * PAGE + 16) as u32, 0, 0x100];
    rig.store(
        page::QP * PAGE + 8 * 64,
        receive.map(u32::to_be_bytes).as_flattened(),
    );
    rig.store(record, &1u32.to_be_bytes());
    rig
}

fn connected() -> Rig {
    with_qp(&[RST2INIT_QP, INIT2RTR_QP, RTR2RTS_QP])
}

fn ring_doorbell(rig: &mut Rig, uar: u32) {
    let offset = uar as usize * PAGE as usize + 0x14;
    rig.fabric.adapters[0].write(2, offset, &(QPN << 8).to_be_bytes());
    rig.wait(0);
}

/// Posts a signaled send of 5 bytes, after `change` has had its words.
fn send(rig: &mut Rig, change: impl FnOnce(&mut [u32])) {
    let mut wqe = [
        SEND.into(),
        2,
        0x0c,
        0,
        5,
        LKEY,
        0,
        (page::DATA * PAGE) as u32,
    ];
    change(&mut wqe);
    rig.store(page::DATA * PAGE, b"hello");
    rig.store(page::QP * PAGE, wqe.map(u32::to_be_bytes).as_flattened());
    ring_doorbell(rig, UAR);
}

fn syndromes(rig: &mut Rig) -> Vec<u8> {
    const ERROR: u8 = 0x1e;

    let entries = rig.load(page::CQ * PAGE, 16 * 64);
    let written = entries.chunks(64).take_while(|entry| entry[63] & 0x80 == 0);
    written
        .map(|entry| entry[59] * u8::from(entry[63] & 0x1f == ERROR))
        .collect()
}

#[test]
fn send_is_fetched_once_its_owner_bit_says_so() {
    let mut rig = connected();
    send(&mut rig, |wqe| wqe[0] |= 1 << 31);
    assert!(syndromes(&mut rig).is_empty());
    send(&mut rig, |_| {});
    ring_doorbell(&mut rig, UAR);
    assert_eq!(syndromes(&mut rig), [syndrome::OK; 2]);
    assert_eq!(rig.load(page::DATA * PAGE + 16, 6), b"hello\0");
    rig.expect_violations("total", 0);
}

#[test]
fn bad_wqes() {
    for (index, word, violation, failure) in [
        (5, LKEY + 1, "bad_lkey", syndrome::PROTECTION),
        (2, 0x3c, "bad_offload", syndrome::OPERATION),
        (0, 0x0e, "bad_request", syndrome::OPERATION),
    ] {
        let mut rig = connected();
        send(&mut rig, |wqe| wqe[index] = word);
        assert_eq!(syndromes(&mut rig)[0], failure);
        rig.expect_violations(violation, 1);
    }
}

#[test]
fn wqe_that_is_larger_than_its_slot() {
    let mut rig = connected();
    send(&mut rig, |wqe| wqe[1] = 5);
    rig.expect_violations("bad_request", 1);
}

#[test]
fn send_before_rts() {
    let mut rig = with_qp(&[RST2INIT_QP, INIT2RTR_QP]);
    send(&mut rig, |_| {});
    rig.expect_violations("send_before_rts", 1);
}

#[test]
fn doorbell_in_another_uar() {
    let mut rig = connected();
    ring_doorbell(&mut rig, UAR + 1);
    rig.expect_violations("bad_doorbell", 1);
}

#[test]
fn bad_commands() {
    let group = [(4, 1), (28, 1), (32, QPN)];
    for (opcode, modifier, words, violation) in [
        (RTR2RTS_QP, QPN, &[][..], "bad_modify"),
        (HW2SW_CQ, CQN, &[], "object_in_use"),
        (INIT_PORT, 2, &[], "bad_command"),
        (WRITE_MCG, 2, &group, "bad_command"),
        (0x77, 0, &[], "unknown_command"),
    ] {
        let mut rig = with_qp(&[RST2INIT_QP]);
        assert_ne!(command(&mut rig, opcode, modifier, words) >> 24, 0);
        rig.expect_violations(violation, 1);
    }
}

#[test]
fn queue_whose_pages_the_table_lacks() {
    let mut rig = started();
    command(&mut rig, SW2HW_CQ, CQN + 1, &ring(page::DATA));
    make(&mut rig, UNMAP_ICM, 1, &[]);
    command(&mut rig, SW2HW_CQ, CQN + 1, &ring(page::CQ));
    rig.expect_violations("bad_address", 2);
}

#[test]
fn objects_that_are_left_at_the_end() {
    let mut rig = connected();
    make(&mut rig, CLOSE_HCA, 0, &[]);
    rig.expect_violations("leaked_object", 2);
}

#[test]
fn crashed_firmware_answers_nothing_until_a_reset() {
    let mut rig = connected();
    rig.set("port1/break", "device");
    assert_ne!(read(&mut rig, ERROR_BUFFER), 0);
    send(&mut rig, |_| {});
    assert!(syndromes(&mut rig).is_empty());
    assert_ne!(command(&mut rig, NOP, 0, &[]), 0);
    rig.write(RESET, &[1, 0, 0, 0]);
    assert_eq!(
        [read(&mut rig, ERROR_BUFFER), command(&mut rig, NOP, 0, &[])],
        [0; 2]
    );
    rig.expect_violations("total", 0);
}
