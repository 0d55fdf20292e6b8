// SPDX-License-Identifier: GPL-2.0

//! The commands and doorbells of event and completion queues, and the form of an EQE.

use super::{capabilities::VECTORS, command::NUMBER, ifc::Bits, receive::cqe};
use crate::{
    fabric::{Hca, Status},
    field,
    queues::events::{kind, Arm, Cq, Eq, Events, Format, Ring},
    require,
    violation::Checked,
};
use subnet::agent::Change;

/// Offsets in an EQE.
mod at {
    pub const SUBTYPE: usize = 3;
    pub const DATA: usize = 32;
    pub const PORT: usize = 40;
}

pub static FORMAT: Format = Format {
    owner: 0x01,
    kind: 1,
    object: 56,
    failed_cq: at::DATA,
    cq_syndrome: 43,
    flushed_receive: |qpn, counter| cqe::new(cqe::RECEIVE_ERROR, qpn, counter, Status::Flushed),
    report_port,
};

pub fn create_eq(events: &mut Events, input: &[u8]) -> Checked<u32> {
    let context = input.part(field!(create_eq_in.eq_context_entry));
    let pages = input.pages(
        field!(create_eq_in.pas),
        context.field(field!(eqc.log_page_size)),
    );
    let vector = context.field(field!(eqc.intr));
    require!(
        vector < VECTORS.into(),
        BadCommand,
        "an EQ on vector {vector}"
    );
    let ring = Ring::new(&FORMAT, pages, context.field(field!(eqc.log_eq_size)))?;
    events.eqs.insert(Eq::new(
        ring,
        vector,
        input.long(field!(create_eq_in.event_bitmask)),
    ))
}

pub fn report_command(events: &mut Events, hca: &mut Hca, slots: u32) -> Checked {
    events.raise(hca, FORMAT.eqe(kind::COMMAND, at::DATA, slots))
}

fn report_port(events: &mut Events, hca: &mut Hca, index: usize, change: Change) -> Checked {
    let mut entry = FORMAT.eqe(kind::PORT_CHANGE, at::PORT, (index as u32 + 1) << 28);
    entry[at::SUBTYPE] = match change {
        Change::Down => 1,
        Change::Active => 4,
        Change::Lid => 6,
        Change::Pkey => 7,
        Change::Gid => 8,
        Change::Reregister => 9,
        // mlx5 has no event for it.
        Change::Sm => return Ok(()),
    };
    events.raise(hca, entry)
}

pub fn create_cq(events: &mut Events, input: &[u8]) -> Checked<u32> {
    let context = input.part(field!(create_cq_in.cq_context));
    let pages = input.pages(
        field!(create_cq_in.pas),
        context.field(field!(cqc.log_page_size)),
    );
    let eqn = context.field(field!(cqc.c_eqn_or_apu_element));
    events.eqs.get(eqn)?;
    require!(
        !context.flag(field!(cqc.cqe_sz)),
        UnknownCommand,
        "CQEs of 128 bytes"
    );
    let ring = Ring::new(&FORMAT, pages, context.field(field!(cqc.log_cq_size)))?;
    let mut cq = Cq::new(ring, eqn, context.long(field!(cqc.dbr_addr)));
    cq.max_count = context.field(field!(cqc.cq_max_count));
    cq.period_us = context.field(field!(cqc.cq_period));
    events.cqs.insert(cq)
}

pub fn modify_cq(events: &mut Events, input: &[u8]) -> Checked {
    const PERIOD: u32 = 1 << 0;
    const COUNT: u32 = 1 << 1;

    require!(
        !input.flag(field!(modify_cq_in.op_mod)),
        UnknownCommand,
        "resizing a CQ"
    );
    let cq = events.cqs.get(input.field(NUMBER))?;
    let chosen = input.field(field!(modify_cq_in.modify_field_select_resize_field_select));
    if chosen & PERIOD != 0 {
        cq.period_us = input.field(field!(modify_cq_in.cq_context.cq_period));
    }
    if chosen & COUNT != 0 {
        cq.max_count = input.field(field!(modify_cq_in.cq_context.cq_max_count));
    }
    Ok(())
}

pub fn arm_cq(events: &mut Events, hca: &mut Hca, request: u32, cqn: u32) -> Checked {
    const ONLY_SOLICITED: u32 = 1 << 24;

    let arm = Arm {
        sequence: (request >> 28) & 3,
        consumed: request,
        only_solicited: request & ONLY_SOLICITED != 0,
    };
    events.arm_cq(hca, cqn, arm)
}
