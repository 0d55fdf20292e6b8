// SPDX-License-Identifier: GPL-2.0

//! The commands and doorbells of event and completion queues, and the form of an EQE.
//!
//! An entry has 64 bytes, of which the card fills the second half.

use super::{capabilities::VECTORS, icm::Icm, receive::cqe};
use crate::{
    fabric::{Hca, Status},
    firmware::get64,
    queues::events::{kind, Arm, Cq, Eq, Events, Format, Ring, ENTRY_LEN, LOG_MAX_CQ},
    require,
    violation::Checked,
};
use subnet::{
    agent::Change,
    smp::{get16, get32, put},
};

const PORT_MANAGEMENT_CHANGE: u8 = 0x1d;

/// Offsets in an EQE.
mod at {
    pub const SUBTYPE: usize = 35;
    pub const DATA: usize = 36;
    pub const STATUS: usize = 47;
    pub const RESULT: usize = 48;
    pub const LINK: usize = 44;
    pub const SM_LID: usize = 40;
    pub const CHANGES: usize = 47;
    pub const SM_SL: usize = 51;
}

/// Offsets in the context of an EQ or a CQ.
mod context {
    pub const LOG_SIZE: usize = 12;
    pub const PERIOD: usize = 16;
    pub const COUNT: usize = 18;
    /// An EQ's vector, or a CQ's EQ.
    pub const TARGET: usize = 23;
    pub const PAGES: usize = 24;
    pub const RECORD: usize = 56;
}

pub static FORMAT: Format = Format {
    owner: 0x80,
    kind: 33,
    object: at::DATA,
    failed_cq: at::DATA,
    cq_syndrome: 47,
    flushed_receive: |qpn, counter| cqe::of_receive(qpn, counter, Status::Flushed),
    report_port,
};

fn ring(hca: &Hca, icm: &Icm, input: &[u8]) -> Checked<Ring> {
    let log_size = input[context::LOG_SIZE].into();
    require!(
        log_size <= LOG_MAX_CQ,
        BadCommand,
        "a queue of 2^{log_size} entries"
    );
    let pages = icm.pages(&hca.memory, &input[context::PAGES..], ENTRY_LEN << log_size)?;
    Ring::new(&FORMAT, pages, log_size)?.cleared(hca)
}

pub fn create_eq(hca: &Hca, icm: &Icm, input: &[u8]) -> Checked<Eq> {
    let vector = input[context::TARGET];
    require!(
        u16::from(vector) < VECTORS,
        BadCommand,
        "an EQ on vector {vector}"
    );
    let mut eq = Eq::new(ring(hca, icm, input)?, vector.into(), 0);
    eq.is_armed = true;
    Ok(eq)
}

pub fn create_cq(events: &mut Events, hca: &Hca, icm: &Icm, input: &[u8]) -> Checked<Cq> {
    let eqn = input[context::TARGET].into();
    events.eqs.get(eqn)?;
    Ok(Cq::new(
        ring(hca, icm, input)?,
        eqn,
        get64(input, context::RECORD),
    ))
}

pub fn moderate(cq: &mut Cq, input: &[u8]) {
    cq.period_us = get16(input, context::PERIOD).into();
    cq.max_count = get16(input, context::COUNT).into();
}

pub fn arm_cq(events: &mut Events, hca: &mut Hca, doorbell: &[u8]) -> Checked {
    const ONLY_SOLICITED: u8 = 1;

    let arm = Arm {
        sequence: u32::from(doorbell[0] >> 4) & 3,
        consumed: get32(doorbell, 4),
        only_solicited: doorbell[0] & 7 == ONLY_SOLICITED,
    };
    events.arm_cq(hca, get32(doorbell, 0) & 0xff_ffff, arm)
}

pub fn report_command(
    events: &mut Events,
    hca: &mut Hca,
    token: u16,
    status: u8,
    result: u64,
) -> Checked {
    let mut entry = FORMAT.eqe(kind::COMMAND, at::DATA, token.into());
    entry[at::STATUS] = status;
    put(&mut entry, at::RESULT, &result.to_be_bytes());
    events.raise(hca, entry)
}

fn report_port(events: &mut Events, hca: &mut Hca, index: usize, change: Change) -> Checked {
    const GUID_INFO: u8 = 0x14;
    const PORT_INFO: u8 = 0x15;
    const PKEY_TABLE: u8 = 0x16;

    let (port, info) = (index as u32 + 1, &hca.ports[index].agent.info);
    let link = FORMAT.eqe(kind::PORT_CHANGE, at::LINK, port << 28);
    let management = |changes| {
        let mut entry = FORMAT.eqe(PORT_MANAGEMENT_CHANGE, at::DATA, port);
        put(
            &mut entry,
            at::SM_LID,
            [info.sm_lid(), info.lid()]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        (entry[at::CHANGES], entry[at::SM_SL]) = (changes, info.sm_sl());
        entry
    };
    let (mut entry, subtype) = match change {
        Change::Down => (link, 1),
        Change::Active => (link, 4),
        Change::Sm => (management(1 << 0), PORT_INFO),
        Change::Lid => (management(1 << 2), PORT_INFO),
        Change::Reregister => (management(1 << 3), PORT_INFO),
        Change::Gid => (management(0), GUID_INFO),
        Change::Pkey => (management(0), PKEY_TABLE),
    };
    entry[at::SUBTYPE] = subtype;
    events.raise(hca, entry)
}
