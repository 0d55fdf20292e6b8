// SPDX-License-Identifier: GPL-2.0

//! Event queues, completion queues, and the moderation of their interrupts.

use super::{
    capabilities::{LOG_MAX_CQ, VECTORS},
    command::NUMBER,
    ifc::{self, Bits},
    NUMBERS_END,
};
use crate::{
    fabric::{Count, Event, Hca},
    field,
    host::Pages,
    require,
    table::Table,
    violation,
    violation::Checked,
};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};
use subnet::{agent::Change, smp::put};

pub const ENTRY_LEN: usize = 64;
/// The indexes of both kinds of queue have 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

pub type Entry = [u8; ENTRY_LEN];

mod kind {
    pub const COMPLETION: u8 = 0x00;
    pub const ESTABLISHED: u8 = 0x02;
    pub const CQ_ERROR: u8 = 0x04;
    pub const QP_FATAL: u8 = 0x05;
    pub const PORT_CHANGE: u8 = 0x09;
    pub const COMMAND: u8 = 0x0a;
    pub const LAST_WQE: u8 = 0x13;
    pub const SRQ_LIMIT: u8 = 0x14;
}

/// Offsets in an EQE.
mod at {
    pub const KIND: usize = 1;
    pub const SUBTYPE: usize = 3;
    pub const DATA: usize = 32;
    pub const PORT: usize = 40;
    pub const CQ_SYNDROME: usize = 43;
    pub const OBJECT: usize = 56;
}

fn eqe(kind: u8, at: usize, value: u32) -> Entry {
    let mut entry = [0; ENTRY_LEN];
    entry[at::KIND] = kind;
    put(&mut entry, at, &value.to_be_bytes());
    entry
}

/// A queue that the card fills. An entry's lowest bit flips at each pass, to show that it is new.
struct Ring {
    pages: Pages,
    log_size: u32,
    produced: u32,
}

impl Ring {
    fn new(pages: Pages, log_size: u32) -> Checked<Self> {
        require!(
            log_size <= LOG_MAX_CQ,
            BadCommand,
            "a queue of 2^{log_size} entries"
        );
        pages.at((ENTRY_LEN << log_size) - 1)?;
        Ok(Self {
            pages,
            log_size,
            produced: 0,
        })
    }

    fn unread(&self, consumed: u32) -> u32 {
        self.produced.wrapping_sub(consumed) & INDEX_MASK
    }

    fn is_full(&self, consumed: u32) -> bool {
        self.unread(consumed) >> self.log_size != 0
    }

    fn push(&mut self, hca: &Hca, mut entry: Entry) -> Checked {
        let index = self.produced as usize & ((1 << self.log_size) - 1);
        entry[ENTRY_LEN - 1] |= (self.produced >> self.log_size) as u8 & 1;
        self.produced = self.produced.wrapping_add(1);
        hca.memory
            .hand_over(self.pages.at(index * ENTRY_LEN)?, &entry)
    }
}

pub struct Eq {
    ring: Ring,
    vector: u32,
    /// A bit for each kind of event that it takes. One for completions has none.
    kinds: u64,
    consumed: u32,
    is_armed: bool,
}

impl Eq {
    fn push(&mut self, hca: &mut Hca, entry: Entry) -> Checked {
        require!(
            !self.ring.is_full(self.consumed),
            EqOverrun,
            "on vector {}",
            self.vector
        );
        self.ring.push(hca, entry)?;
        self.interrupt(hca);
        Ok(())
    }

    fn interrupt(&mut self, hca: &mut Hca) {
        if self.is_armed && self.ring.unread(self.consumed) != 0 {
            self.is_armed = false;
            hca.interrupts.raise(self.vector);
            if self.kinds == 0 {
                hca.ports[0].count(Count::Interrupts);
            }
        }
    }
}

/// A driver's request for an event.
#[derive(Clone, Copy)]
struct Arm {
    /// It goes up by one, in two bits, with each event that the driver has seen.
    sequence: u32,
    consumed: u32,
    only_solicited: bool,
}

pub struct Cq {
    ring: Ring,
    pub eqn: u32,
    /// The address of the driver's consumer index.
    record: u64,
    arm: Option<Arm>,
    /// The sequence number of the request that the last event answered.
    answered: Option<u32>,
    /// The producer index after the last solicited completion.
    solicited: u32,
    max_count: u32,
    period_us: u32,
    has_overrun: bool,
}

impl Cq {
    /// How many completions the driver is waiting to hear of.
    fn unreported(&self) -> u32 {
        self.arm.map_or(0, |arm| {
            let unread = self.ring.unread(arm.consumed);
            let has_solicited = self.ring.unread(self.solicited) < unread;
            if has_solicited || !arm.only_solicited {
                unread
            } else {
                0
            }
        })
    }
}

pub struct Events {
    pub eqs: Table<Eq>,
    pub cqs: Table<Cq>,
    /// The CQs whose events are being held back, with the end of their periods once that is set.
    moderated: BTreeMap<u32, Option<Instant>>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            eqs: Table::new("EQ", 1..128),
            cqs: Table::new("CQ", 0x10..NUMBERS_END),
            moderated: BTreeMap::new(),
        }
    }
}

impl Events {
    pub fn create_eq(&mut self, input: &[u8]) -> Checked<u32> {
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
        self.eqs.insert(Eq {
            ring: Ring::new(pages, context.field(field!(eqc.log_eq_size)))?,
            vector,
            kinds: input.long(field!(create_eq_in.event_bitmask)),
            consumed: 0,
            is_armed: false,
        })
    }

    /// Takes the doorbell that gives an EQ's number and consumer index.
    pub fn update_eq(&mut self, hca: &mut Hca, doorbell: u32, arms: bool) -> Checked {
        let eq = self
            .eqs
            .get(doorbell >> 24)
            .map_err(|it| violation!(BadDoorbell, "{}", it.1))?;
        eq.consumed = doorbell & INDEX_MASK;
        eq.is_armed |= arms;
        eq.interrupt(hca);
        Ok(())
    }

    fn eq_for(&mut self, kind: u8) -> Option<&mut Eq> {
        self.eqs
            .objects
            .values_mut()
            .find(|eq| eq.kinds & (1 << kind) != 0)
    }

    /// An event that no EQ has asked for is lost.
    fn raise(&mut self, hca: &mut Hca, entry: Entry) -> Checked {
        self.eq_for(entry[at::KIND])
            .map_or(Ok(()), |eq| eq.push(hca, entry))
    }

    pub fn reports_commands(&mut self) -> bool {
        self.eq_for(kind::COMMAND).is_some()
    }

    pub fn report_command(&mut self, hca: &mut Hca, slots: u32) -> Checked {
        self.raise(hca, eqe(kind::COMMAND, at::DATA, slots))
    }

    pub fn report_srq_limit(&mut self, hca: &mut Hca, rmpn: u32) -> Checked {
        self.raise(hca, eqe(kind::SRQ_LIMIT, at::OBJECT, rmpn))
    }

    pub fn report(&mut self, hca: &mut Hca, event: Event) -> Checked {
        let entry = match event {
            Event::Established(qpn) => eqe(kind::ESTABLISHED, at::OBJECT, qpn),
            Event::Fatal(qpn) => eqe(kind::QP_FATAL, at::OBJECT, qpn),
            Event::LastWqe(qpn) => eqe(kind::LAST_WQE, at::OBJECT, qpn),
            Event::Flush(_) => return Ok(()),
            Event::Port(index, change) => {
                let mut entry = eqe(kind::PORT_CHANGE, at::PORT, (index as u32 + 1) << 28);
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
                entry
            }
        };
        self.raise(hca, entry)
    }

    pub fn create_cq(&mut self, input: &[u8]) -> Checked<u32> {
        let context = input.part(field!(create_cq_in.cq_context));
        let pages = input.pages(
            field!(create_cq_in.pas),
            context.field(field!(cqc.log_page_size)),
        );
        let eqn = context.field(field!(cqc.c_eqn_or_apu_element));
        self.eqs.get(eqn)?;
        require!(
            !context.flag(field!(cqc.cqe_sz)),
            UnknownCommand,
            "CQEs of 128 bytes"
        );
        self.cqs.insert(Cq {
            ring: Ring::new(pages, context.field(field!(cqc.log_cq_size)))?,
            eqn,
            record: context.long(field!(cqc.dbr_addr)),
            arm: None,
            answered: None,
            solicited: 0,
            max_count: context.field(field!(cqc.cq_max_count)),
            period_us: context.field(field!(cqc.cq_period)),
            has_overrun: false,
        })
    }

    pub fn modify_cq(&mut self, input: &[u8]) -> Checked {
        const PERIOD: u32 = 1 << 0;
        const COUNT: u32 = 1 << 1;

        require!(
            !input.flag(field!(modify_cq_in.op_mod)),
            UnknownCommand,
            "resizing a CQ"
        );
        let cq = self.cqs.get(input.field(NUMBER))?;
        let chosen = input.field(field!(modify_cq_in.modify_field_select_resize_field_select));
        if chosen & PERIOD != 0 {
            cq.period_us = input.field(field!(modify_cq_in.cq_context.cq_period));
        }
        if chosen & COUNT != 0 {
            cq.max_count = input.field(field!(modify_cq_in.cq_context.cq_max_count));
        }
        Ok(())
    }

    pub fn arm_cq(&mut self, hca: &mut Hca, request: u32, cqn: u32) -> Checked {
        const ONLY_SOLICITED: u32 = 1 << 24;

        let cq = self
            .cqs
            .get(cqn)
            .map_err(|it| violation!(BadDoorbell, "{}", it.1))?;
        let sequence = (request >> 28) & 3;
        // The driver has yet to see the event that answers this request.
        if cq.answered == Some(sequence) {
            return Ok(());
        }
        cq.arm = Some(Arm {
            sequence,
            consumed: request & INDEX_MASK,
            only_solicited: request & ONLY_SOLICITED != 0,
        });
        self.consider(hca, cqn, false)
    }

    pub fn complete(&mut self, hca: &mut Hca, cqn: u32, cqe: Entry, solicited: bool) -> Checked {
        let cq = self.cqs.get(cqn)?;
        if cq.has_overrun {
            return Ok(());
        }
        if cq.ring.is_full(hca.memory.read_record(cq.record)?) {
            cq.has_overrun = true;
            let mut entry = eqe(kind::CQ_ERROR, at::DATA, cqn);
            entry[at::CQ_SYNDROME] = ifc::MLX5_CQ_ERROR_SYNDROME_CQ_OVERRUN as u8;
            self.raise(hca, entry)?;
            return Err(violation!(CqOverrun, "CQ {cqn:#x}"));
        }
        cq.ring.push(hca, cqe)?;
        if solicited {
            cq.solicited = cq.ring.produced;
        }
        self.consider(hca, cqn, false)
    }

    /// Raises a CQ's event if it has one, unless moderation holds that back.
    fn consider(&mut self, hca: &mut Hca, cqn: u32, period_is_over: bool) -> Checked {
        let Some(cq) = self
            .cqs
            .objects
            .get_mut(&cqn)
            .filter(|cq| cq.unreported() != 0)
        else {
            self.moderated.remove(&cqn);
            return Ok(());
        };
        let has_enough = cq.max_count != 0 && cq.unreported() >= cq.max_count;
        if !(period_is_over || has_enough || cq.period_us == 0) {
            self.moderated.entry(cqn).or_default();
            return Ok(());
        }
        self.moderated.remove(&cqn);
        cq.answered = cq.arm.take().map(|arm| arm.sequence);
        self.eqs
            .get(cq.eqn)?
            .push(hca, eqe(kind::COMPLETION, at::OBJECT, cqn))
    }

    /// Starts and ends periods of moderation, and says when the next one ends.
    pub fn tick(&mut self, hca: &mut Hca, now: Instant) -> Checked<Option<Instant>> {
        let mut over = Vec::new();
        for (cqn, end) in &mut self.moderated {
            let period = self.cqs.objects.get(cqn).map_or(0, |cq| cq.period_us);
            if *end.get_or_insert(now + Duration::from_micros(period.into())) <= now {
                over.push(*cqn);
            }
        }
        over.into_iter()
            .try_for_each(|cqn| self.consider(hca, cqn, true))?;
        Ok(self.moderated.values().flatten().min().copied())
    }

    pub fn moderation(&self) -> String {
        let moderated = self
            .cqs
            .objects
            .iter()
            .filter(|(_, cq)| cq.period_us | cq.max_count != 0);
        crate::control::lines(moderated.map(|(cqn, cq)| {
            (
                format!("cq{cqn}"),
                format!("count={} period_us={}", cq.max_count, cq.period_us),
            )
        }))
    }
}
