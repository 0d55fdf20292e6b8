// SPDX-License-Identifier: GPL-2.0

//! Receive queues: a QP's own, the RMP that is an SRQ, and the RQ of enhanced mode.

use super::{
    command::get64,
    events::Entry,
    ifc::{self, Bits},
    queues::{Mkey, Shape},
    Objects,
};
use crate::{
    fabric::{Arrival, Count, Hca, QpKind, QpState, Refusal, Status},
    field, require,
    table::Table,
    violation::Checked,
};
use std::time::{Duration, Instant};
use subnet::{
    header::GRH_LEN,
    ip::{self, Layout},
    smp::{get16, get32, put},
};

/// The unit of a WQE, and the size of an entry that names memory.
pub const SEGMENT: usize = 16;
/// In an entry's length: inline data in a send, and padding in a receive.
pub const TOP_BIT: u32 = 1 << 31;
/// The key that ends a scatter list.
const END_OF_LIST: u32 = 0x100;
/// In the first segment of an RMP's WQE: the index of the next.
const NEXT_WQE: usize = 2;
const FLUSH_INTERVAL: Duration = Duration::from_millis(2);

/// Offsets in a CQE, and what stands there.
pub mod cqe {
    use super::{put, Entry, Status};

    pub const HASH: usize = 12;
    pub const HASH_KIND: usize = 16;
    pub const PATH_BITS: usize = 17;
    pub const SUM: usize = 20;
    pub const SLID: usize = 22;
    pub const SOURCE: usize = 24;
    pub const CHECKS: usize = 28;
    pub const PKEY: usize = 38;
    pub const LEN: usize = 44;
    const SYNDROME: usize = 55;
    pub const SEND_OPCODE: usize = 56;
    const QPN: usize = 56;
    const COUNTER: usize = 60;
    const KIND: usize = 63;

    pub const HAS_GRH: u32 = 1 << 28;
    pub const CHECKSUMS_OK: u8 = 0x06;

    pub const SENT: u8 = 0;
    pub const RECEIVED: u8 = 2;
    pub const SEND_ERROR: u8 = 13;
    pub const RECEIVE_ERROR: u8 = 14;

    pub fn new(kind: u8, qpn: u32, counter: u16, status: Status) -> Entry {
        let mut entry = [0; size_of::<Entry>()];
        entry[SYNDROME] = status.syndrome();
        put(&mut entry, QPN, &qpn.to_be_bytes());
        put(&mut entry, COUNTER, &counter.to_be_bytes());
        entry[KIND] = kind << 4;
        entry
    }
}

pub enum Receives {
    None,
    Own(ReceiveQueue),
    Shared(u32),
    /// Flow tables choose an RQ for each packet.
    Steered,
}

pub struct ReceiveQueue {
    shape: Shape,
    pd: u32,
    pub consumed: u16,
}

/// A receive that has been taken off its queue.
struct Buffer {
    /// How its CQE names it.
    counter: u16,
    entries: Vec<u8>,
    pd: u32,
}

impl ReceiveQueue {
    pub fn new(shape: Shape, pd: u32) -> Self {
        Self {
            shape,
            pd,
            consumed: 0,
        }
    }

    fn of_wq(wq: &[u8]) -> Checked<Self> {
        Ok(Self::new(Shape::of_wq(wq, 0)?, wq.field(field!(wq.pd))))
    }

    pub fn posted(&self, hca: &Hca) -> Checked<usize> {
        let count = hca.memory.read_record(self.shape.record)? as u16;
        let posted = count.wrapping_sub(self.consumed).into();
        require!(
            posted <= self.shape.entries,
            RecvQueueFull,
            "{posted} receives are posted"
        );
        Ok(posted)
    }

    /// Takes the WQE that `counter` names, if any is posted.
    fn take_at(&mut self, hca: &Hca, counter: u16) -> Checked<Option<Buffer>> {
        if self.posted(hca)? == 0 {
            return Ok(None);
        }
        self.consumed = self.consumed.wrapping_add(1);
        Ok(Some(Buffer {
            counter,
            entries: self.shape.read(hca, counter)?,
            pd: self.pd,
        }))
    }

    fn take(&mut self, hca: &Hca) -> Checked<Option<Buffer>> {
        self.take_at(hca, self.consumed)
    }
}

impl Buffer {
    /// Writes `bytes`, after `skip` that it leaves alone. Says whether there was room.
    fn fill(
        &self,
        hca: &Hca,
        mkeys: &Table<Mkey>,
        mut skip: usize,
        mut bytes: &[u8],
    ) -> Checked<bool> {
        let entries = self.entries.chunks_exact(SEGMENT);
        for entry in entries.take_while(|entry| get32(entry, 4) != END_OF_LIST) {
            if skip == 0 && bytes.is_empty() {
                break;
            }
            let len = (get32(entry, 0) & !TOP_BIT) as usize;
            require!(
                len != 0,
                BadRequest,
                "a receive entry's length of 0 means 2 GiB"
            );
            mkeys.check(get32(entry, 4), self.pd, true)?;
            let skipped = skip.min(len);
            let (part, rest) = bytes.split_at(bytes.len().min(len - skipped));
            hca.memory
                .write(get64(entry, 8).wrapping_add(skipped as u64), part)?;
            (skip, bytes) = (skip - skipped, rest);
        }
        Ok(skip == 0 && bytes.is_empty())
    }
}

/// Its WQEs form a list, since they complete in any order.
pub struct Rmp {
    pub queue: ReceiveQueue,
    next: u16,
    /// It raises an event when fewer receives than this are left. 0 is not armed.
    limit: usize,
}

impl Rmp {
    /// One WQE always stays behind, as the end of the list.
    pub fn capacity(&self) -> usize {
        self.queue.shape.entries - 1
    }

    pub fn modify(&mut self, input: &[u8]) {
        if input.flag(field!(modify_rmp_in.bitmask.lwm)) {
            self.limit = input.field(field!(modify_rmp_in.ctx.wq.lwm)) as usize;
        }
    }

    pub fn query(&self, output: &mut [u8]) {
        output.set_field(
            field!(query_rmp_out.rmp_context.state),
            ifc::MLX5_RMPC_STATE_RDY,
        );
        output.set_field(field!(query_rmp_out.rmp_context.wq.lwm), self.limit as u32);
    }

    fn take(&mut self, hca: &Hca) -> Checked<Option<Buffer>> {
        let Some(mut buffer) = self.queue.take_at(hca, self.next)? else {
            return Ok(None);
        };
        self.next = get16(&buffer.entries, NEXT_WQE);
        require!(
            usize::from(self.next) <= self.capacity(),
            BadRequest,
            "a link to WQE {}",
            self.next
        );
        buffer.entries.drain(..SEGMENT);
        Ok(Some(buffer))
    }
}

pub struct Rq {
    queue: ReceiveQueue,
    pub cqn: u32,
    state: u32,
}

impl Rq {
    pub fn modify(&mut self, input: &[u8]) -> Checked {
        let from = input.field(field!(modify_rq_in.rq_state));
        require!(
            from == self.state,
            BadModify,
            "an RQ is in state {}, not {from}",
            self.state
        );
        self.state = input.field(field!(modify_rq_in.ctx.state));
        if self.state == ifc::MLX5_RQC_STATE_RST {
            self.queue.consumed = 0;
        }
        Ok(())
    }
}

impl Objects {
    pub(super) fn create_rmp(&mut self, input: &[u8]) -> Checked<u32> {
        let wq = input.part(field!(create_rmp_in.ctx.wq));
        let queue = ReceiveQueue::of_wq(wq)?;
        self.pds.get(queue.pd)?;
        require!(
            queue.shape.stride > SEGMENT,
            BadCommand,
            "an RMP's WQEs have no entry"
        );
        self.rmps.insert(Rmp {
            queue,
            next: 0,
            limit: wq.field(field!(wq.lwm)) as usize,
        })
    }

    pub(super) fn create_rq(&mut self, input: &[u8]) -> Checked<u32> {
        let rqc = input.part(field!(create_rq_in.ctx));
        let cqn = rqc.field(field!(rqc.cqn));
        self.events.cqs.get(cqn)?;
        let queue = ReceiveQueue::of_wq(rqc.part(field!(rqc.wq)))?;
        self.rqs.insert(Rq {
            queue,
            cqn,
            state: rqc.field(field!(rqc.state)),
        })
    }

    /// Finds a buffer for a message to a QP, and the CQ on which it will complete. For enhanced mode
    /// it adds to the CQE.
    fn find_buffer(
        &mut self,
        hca: &mut Hca,
        qpn: u32,
        frame: &[u8],
        entry: &mut Entry,
    ) -> Checked<Option<(Buffer, u32)>> {
        let queues = self.qps.get(qpn)?;
        let mut cqn = queues.receive_cqn;
        let buffer = match queues.receives {
            Receives::None => None,
            Receives::Own(ref mut queue) => queue.take(hca)?,
            Receives::Shared(rmpn) => {
                let rmp = self.rmps.get(rmpn)?;
                let buffer = rmp.take(hca)?;
                if buffer.is_some() && rmp.queue.posted(hca)? < rmp.limit {
                    rmp.limit = 0;
                    self.events.report_srq_limit(hca, rmpn)?;
                }
                buffer
            }
            Receives::Steered => {
                let Some(choice) = self.steering.choose(qpn, frame) else {
                    return Ok(None);
                };
                put(entry, cqe::HASH, &choice.hash.to_be_bytes());
                entry[cqe::HASH_KIND] = choice.hash_kind;
                put(entry, cqe::SUM, &ip::packet_sum(frame).to_be_bytes());
                let rq = self.rqs.get(choice.rqn)?;
                cqn = rq.cqn;
                if rq.state == ifc::MLX5_RQC_STATE_RDY {
                    rq.queue.take(hca)?
                } else {
                    None
                }
            }
        };
        Ok(buffer.map(|buffer| (buffer, cqn)))
    }

    pub(super) fn receive(
        &mut self,
        hca: &mut Hca,
        qpn: u32,
        &Arrival {
            header,
            path_bits,
            payload,
        }: &Arrival<'_>,
    ) -> Checked<Result<(), Refusal>> {
        let mut details = [0; size_of::<Entry>()];
        let Some((buffer, cqn)) = self.find_buffer(hca, qpn, payload, &mut details)? else {
            return Ok(Err(Refusal::NoBuffer));
        };
        // A datagram's buffer starts with room for a GRH, whether it has one or not.
        let start = if hca.qp(qpn)?.kind == QpKind::Rc {
            0
        } else {
            GRH_LEN
        };
        let filled = match &header.grh {
            Some(grh) => buffer.fill(hca, &self.mkeys, 0, &[grh, payload].concat()),
            None => buffer.fill(hca, &self.mkeys, start, payload),
        };
        hca.count(qpn, Count::RecvCompletions);
        let (status, refusal) = match hca.check(filled) {
            Some(true) => (Status::Success, None),
            Some(false) => (Status::LocalLength, Some(Refusal::TooLong)),
            None => (Status::LocalProtection, Some(Refusal::BadBuffer)),
        };
        if let Some(refusal) = refusal {
            let entry = cqe::new(cqe::RECEIVE_ERROR, qpn, buffer.counter, status);
            self.events.complete(hca, cqn, entry, true)?;
            // An RQ is not the QP's own, and does not take it down.
            let is_steered = matches!(self.qps.get(qpn)?.receives, Receives::Steered);
            return Ok(Err(if is_steered {
                Refusal::NoBuffer
            } else {
                refusal
            }));
        }

        let mut entry = cqe::new(cqe::RECEIVED, qpn, buffer.counter, status);
        entry[cqe::HASH..cqe::SLID].copy_from_slice(&details[cqe::HASH..cqe::SLID]);
        let has_grh = if header.grh.is_some() {
            cqe::HAS_GRH
        } else {
            0
        };
        let source = has_grh | (u32::from(header.sl) << 24) | header.src_qpn;
        entry[cqe::PATH_BITS] = path_bits;
        put(&mut entry, cqe::SLID, &header.slid.to_be_bytes());
        put(&mut entry, cqe::SOURCE, &source.to_be_bytes());
        put(&mut entry, cqe::PKEY, &header.pkey.to_be_bytes());
        put(
            &mut entry,
            cqe::LEN,
            &((start + payload.len()) as u32).to_be_bytes(),
        );
        let layout = self
            .qps
            .get(qpn)?
            .has_offloads
            .then(|| Layout::of(payload))
            .flatten();
        if layout.is_some_and(|layout| layout.has_good_checksums(payload)) {
            entry[cqe::CHECKS] = cqe::CHECKSUMS_OK;
            hca.count(qpn, Count::CsumVerified);
        }
        self.events
            .complete(hca, cqn, entry, header.solicited)
            .map(Ok)
    }

    /// Completes what is posted to the QPs that are in error, and says when to look again.
    pub(super) fn flush_receives(
        &mut self,
        hca: &mut Hca,
        now: Instant,
    ) -> Checked<Option<Instant>> {
        self.flushing.retain(|qpn| {
            hca.qps
                .get(qpn)
                .is_some_and(|qp| qp.state() == QpState::Error)
                && matches!(self.qps.objects[qpn].receives, Receives::Own(_))
        });
        for qpn in std::mem::take(&mut self.flushing) {
            let queues = self.qps.get(qpn)?;
            let Receives::Own(queue) = &mut queues.receives else {
                continue;
            };
            // An overfull queue is what took the QP down, and has been counted.
            if queue.posted(hca).is_err() {
                continue;
            }
            while let Some(buffer) = queue.take(hca)? {
                let entry = cqe::new(cqe::RECEIVE_ERROR, qpn, buffer.counter, Status::Flushed);
                hca.count(qpn, Count::RecvCompletions);
                self.events.complete(hca, queues.receive_cqn, entry, true)?;
            }
            self.flushing.insert(qpn);
        }
        Ok((!self.flushing.is_empty()).then(|| now + FLUSH_INTERVAL))
    }
}
