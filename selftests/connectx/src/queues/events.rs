// SPDX-License-Identifier: GPL-2.0

//! Event queues, completion queues, and the moderation of their interrupts.

use crate::{
    fabric::{Count, Event, Hca, QpState},
    host::Pages,
    require,
    table::Table,
    violation,
    violation::Checked,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};
use subnet::{agent::Change, smp::put};

const FLUSH_INTERVAL: Duration = Duration::from_millis(2);
pub const ENTRY_LEN: usize = 64;
/// The indexes of both kinds of queue have 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

/// Both kinds of card have the same limit.
pub const LOG_MAX_CQ: u32 = 22;
const CQ_OVERRUN: u8 = 1;

pub type Entry = [u8; ENTRY_LEN];

pub mod kind {
    pub const COMPLETION: u8 = 0x00;
    pub const ESTABLISHED: u8 = 0x02;
    pub const CQ_ERROR: u8 = 0x04;
    pub const QP_FATAL: u8 = 0x05;
    pub const PORT_CHANGE: u8 = 0x09;
    pub const COMMAND: u8 = 0x0a;
    pub const LAST_WQE: u8 = 0x13;
    pub const SRQ_LIMIT: u8 = 0x14;
}

/// Where a kind of card puts things in its entries.
pub struct Format {
    /// The bit of an entry's last byte that shows its owner.
    pub owner: u8,
    /// The offsets in an EQE of its kind, of its QP, SRQ or CQ, and of a failed CQ and its syndrome.
    pub kind: usize,
    pub object: usize,
    pub failed_cq: usize,
    pub cq_syndrome: usize,
    /// Makes the CQE for a QP's number and a WQE's counter.
    pub flushed_receive: fn(u32, u16) -> Entry,
    /// Raises the event for a change of the port with that index.
    pub report_port: fn(&mut Events, &mut Hca, usize, Change) -> Checked,
}

impl Format {
    pub fn eqe(&self, kind: u8, at: usize, value: u32) -> Entry {
        let mut entry = [0; ENTRY_LEN];
        entry[self.kind] = kind;
        put(&mut entry, at, &value.to_be_bytes());
        entry
    }
}

/// A queue that the card fills. An entry's owner bit flips at each pass, to show that it is new.
pub struct Ring {
    pages: Pages,
    owner: u8,
    log_size: u32,
    produced: u32,
}

impl Ring {
    pub fn new(format: &Format, pages: Pages, log_size: u32) -> Checked<Self> {
        require!(
            log_size <= LOG_MAX_CQ,
            BadCommand,
            "a queue of 2^{log_size} entries"
        );
        pages.at((ENTRY_LEN << log_size) - 1)?;
        Ok(Self {
            pages,
            owner: format.owner,
            log_size,
            produced: 0,
        })
    }

    /// Marks every entry as the card's, where the driver leaves that to the firmware.
    pub fn cleared(self, hca: &Hca) -> Checked<Self> {
        let len = ENTRY_LEN << self.log_size;
        let page = vec![self.owner; len.min(1 << self.pages.log_size)];
        for offset in (0..len).step_by(page.len()) {
            hca.memory.write(self.pages.at(offset)?, &page)?;
        }
        Ok(self)
    }

    fn unread(&self, consumed: u32) -> u32 {
        self.produced.wrapping_sub(consumed) & INDEX_MASK
    }

    fn is_full(&self, consumed: u32) -> bool {
        self.unread(consumed) >> self.log_size != 0
    }

    fn push(&mut self, hca: &Hca, mut entry: Entry) -> Checked {
        let index = self.produced as usize & ((1 << self.log_size) - 1);
        entry[ENTRY_LEN - 1] |= self.owner * ((self.produced >> self.log_size) as u8 & 1);
        self.produced = self.produced.wrapping_add(1);
        hca.memory
            .hand_over(self.pages.at(index * ENTRY_LEN)?, &entry)
    }
}

pub struct Eq {
    ring: Ring,
    vector: u32,
    /// A bit for each kind of event that it takes. One for completions has none.
    pub kinds: u64,
    consumed: u32,
    pub is_armed: bool,
}

impl Eq {
    pub fn new(ring: Ring, vector: u32, kinds: u64) -> Self {
        Self {
            ring,
            vector,
            kinds,
            consumed: 0,
            is_armed: false,
        }
    }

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
pub struct Arm {
    /// It goes up by one, in two bits, with each event that the driver has seen.
    pub sequence: u32,
    pub consumed: u32,
    pub only_solicited: bool,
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
    pub max_count: u32,
    pub period_us: u32,
    has_overrun: bool,
}

impl Cq {
    pub fn new(ring: Ring, eqn: u32, record: u64) -> Self {
        Self {
            ring,
            eqn,
            record,
            arm: None,
            answered: None,
            solicited: 0,
            max_count: 0,
            period_us: 0,
            has_overrun: false,
        }
    }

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
    pub(super) format: &'static Format,
    pub eqs: Table<Eq>,
    pub cqs: Table<Cq>,
    /// The CQs whose events are being held back, with the end of their periods once that is set.
    moderated: BTreeMap<u32, Option<Instant>>,
    /// The QPs in error that have a receive queue. No doorbell tells of a receive posted to one.
    flushing: BTreeSet<u32>,
}

impl Events {
    pub fn new(format: &'static Format) -> Self {
        Self {
            format,
            eqs: Table::new("EQ", 1..128),
            cqs: Table::new("CQ", 0x10..1 << 24),
            moderated: BTreeMap::new(),
            flushing: BTreeSet::new(),
        }
    }

    /// Takes the doorbell that gives an EQ's consumer index.
    pub fn update_eq(&mut self, hca: &mut Hca, eqn: u32, consumed: u32, arms: bool) -> Checked {
        let eq = self
            .eqs
            .get(eqn)
            .map_err(|it| violation!(BadDoorbell, "{}", it.1))?;
        eq.consumed = consumed & INDEX_MASK;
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
    pub fn raise(&mut self, hca: &mut Hca, entry: Entry) -> Checked {
        self.eq_for(entry[self.format.kind])
            .map_or(Ok(()), |eq| eq.push(hca, entry))
    }

    pub fn reports_commands(&mut self) -> bool {
        self.eq_for(kind::COMMAND).is_some()
    }

    /// Raises an event that names a QP or an SRQ.
    pub fn report(&mut self, hca: &mut Hca, kind: u8, object: u32) -> Checked {
        self.raise(hca, self.format.eqe(kind, self.format.object, object))
    }

    pub fn notify(&mut self, hca: &mut Hca, event: Event) -> Checked {
        match event {
            Event::Established(qpn) => self.report(hca, kind::ESTABLISHED, qpn),
            Event::Fatal(qpn) => self.report(hca, kind::QP_FATAL, qpn),
            Event::LastWqe(qpn) => self.report(hca, kind::LAST_WQE, qpn),
            Event::Port(index, change) => (self.format.report_port)(self, hca, index, change),
            Event::Flush(qpn) => {
                self.flushing.insert(qpn);
                Ok(())
            }
        }
    }

    pub fn arm_cq(&mut self, hca: &mut Hca, cqn: u32, arm: Arm) -> Checked {
        let cq = self
            .cqs
            .get(cqn)
            .map_err(|it| violation!(BadDoorbell, "{}", it.1))?;
        // The driver has yet to see the event that answers this request.
        if cq.answered == Some(arm.sequence) {
            return Ok(());
        }
        cq.arm = Some(arm);
        self.consider(hca, cqn, false)
    }

    pub fn complete(&mut self, hca: &mut Hca, cqn: u32, cqe: Entry, solicited: bool) -> Checked {
        let cq = self.cqs.get(cqn)?;
        if cq.has_overrun {
            return Ok(());
        }
        if cq.ring.is_full(hca.memory.read_record(cq.record)?) {
            cq.has_overrun = true;
            let mut entry = self.format.eqe(kind::CQ_ERROR, self.format.failed_cq, cqn);
            entry[self.format.cq_syndrome] = CQ_OVERRUN;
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
        self.eqs.get(cq.eqn)?.push(
            hca,
            self.format.eqe(kind::COMPLETION, self.format.object, cqn),
        )
    }

    /// Calls `flush` for each QP that is still in error, and starts and ends periods of moderation.
    /// Says when to do so again.
    pub fn tick(
        &mut self,
        hca: &mut Hca,
        now: Instant,
        mut flush: impl FnMut(&mut Self, &mut Hca, u32) -> Checked,
    ) -> Checked<Option<Instant>> {
        self.flushing.retain(|qpn| {
            hca.qps
                .get(qpn)
                .is_some_and(|qp| qp.state() == QpState::Error)
        });
        for qpn in self.flushing.clone() {
            flush(self, hca, qpn)?;
        }
        let mut over = Vec::new();
        for (cqn, end) in &mut self.moderated {
            let period = self.cqs.objects.get(cqn).map_or(0, |cq| cq.period_us);
            if *end.get_or_insert(now + Duration::from_micros(period.into())) <= now {
                over.push(*cqn);
            }
        }
        over.into_iter()
            .try_for_each(|cqn| self.consider(hca, cqn, true))?;
        let next_flush = self.flushing.first().map(|_| now + FLUSH_INTERVAL);
        Ok(self
            .moderated
            .values()
            .flatten()
            .copied()
            .chain(next_flush)
            .min())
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
