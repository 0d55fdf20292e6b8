// SPDX-License-Identifier: GPL-2.0

//! Receive queues and SRQs.

use super::{
    events::{kind, Events},
    Shape, SEGMENT, TOP_BIT,
};
use crate::{
    fabric::{Arrival, Count, Hca, QpKind, Refusal, Status},
    firmware::get64,
    require,
    violation::Checked,
};
use subnet::{
    header::GRH_LEN,
    smp::{get16, get32},
};

/// The key that ends a scatter list.
const END_OF_LIST: u32 = 0x100;
/// In the first segment of an SRQ's WQE: the index of the next.
const NEXT_WQE: usize = 2;

pub enum Receives {
    None,
    Own(ReceiveQueue),
    Shared(u32),
    /// Flow tables choose an RQ for each packet.
    Steered,
}

impl Receives {
    /// Completes all that is posted to a QP in error, unless it uses an SRQ.
    pub fn flush(&mut self, hca: &mut Hca, events: &mut Events, qpn: u32, cqn: u32) -> Checked {
        let Self::Own(queue) = self else {
            return Ok(());
        };
        // An overfull queue is what took the QP down, and has been counted.
        for _ in 0..queue.posted(hca).unwrap_or(0) {
            let Some(buffer) = queue.take(hca)? else {
                break;
            };
            hca.count(qpn, Count::RecvCompletions);
            let entry = (events.format.flushed_receive)(qpn, buffer.counter);
            events.complete(hca, cqn, entry, true)?;
        }
        Ok(())
    }

    pub fn uses_srq(&self, number: u32) -> bool {
        matches!(self, Self::Shared(it) if *it == number)
    }
}

pub struct ReceiveQueue {
    shape: Shape,
    pd: u32,
    pub consumed: u16,
}

/// A receive that has been taken off its queue.
pub struct Buffer {
    /// How its CQE names it.
    pub counter: u16,
    entries: Vec<u8>,
    pub pd: u32,
}

impl ReceiveQueue {
    pub fn new(shape: Shape, pd: u32) -> Self {
        Self {
            shape,
            pd,
            consumed: 0,
        }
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

    pub fn take(&mut self, hca: &Hca) -> Checked<Option<Buffer>> {
        self.take_at(hca, self.consumed)
    }
}

impl Buffer {
    /// Puts a message for that QP in the buffer. Returns the length that its CQE gives, or why the
    /// receive has failed.
    pub fn land(
        &self,
        hca: &mut Hca,
        qpn: u32,
        &Arrival {
            header, payload, ..
        }: &Arrival<'_>,
        check_key: impl Fn(u32) -> Checked,
    ) -> Checked<Result<u32, (Status, Refusal)>> {
        // A datagram's buffer starts with room for a GRH, whether it has one or not.
        let start = if hca.qp(qpn)?.kind == QpKind::Rc {
            0
        } else {
            GRH_LEN
        };
        let filled = match &header.grh {
            Some(grh) => self.fill(hca, check_key, 0, &[grh, payload].concat()),
            None => self.fill(hca, check_key, start, payload),
        };
        hca.count(qpn, Count::RecvCompletions);
        Ok(match hca.check(filled) {
            Some(true) => Ok((start + payload.len()) as u32),
            Some(false) => Err((Status::LocalLength, Refusal::TooLong)),
            None => Err((Status::LocalProtection, Refusal::BadBuffer)),
        })
    }

    /// Writes `bytes`, after `skip` that it leaves alone. Says whether there was room.
    fn fill(
        &self,
        hca: &Hca,
        check_key: impl Fn(u32) -> Checked,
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
            check_key(get32(entry, 4))?;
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
pub struct Srq {
    pub queue: ReceiveQueue,
    next: u16,
    /// It raises an event when fewer receives than this are left. 0 is not armed.
    pub limit: usize,
}

impl Srq {
    pub fn new(queue: ReceiveQueue, limit: usize) -> Checked<Self> {
        require!(
            queue.shape.stride > SEGMENT,
            BadCommand,
            "an SRQ's WQEs have no entry"
        );
        Ok(Self {
            queue,
            next: 0,
            limit,
        })
    }

    /// One WQE always stays behind, as the end of the list.
    pub fn capacity(&self) -> usize {
        self.queue.shape.entries - 1
    }

    /// Takes the next buffer of the SRQ with this `number`, and raises its limit event if that is due.
    pub fn take(
        &mut self,
        hca: &mut Hca,
        events: &mut Events,
        number: u32,
    ) -> Checked<Option<Buffer>> {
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
        if self.queue.posted(hca)? < self.limit {
            self.limit = 0;
            events.report(hca, kind::SRQ_LIMIT, number)?;
        }
        Ok(Some(buffer))
    }
}

/// The counts of SRQs in the file `objects`.
pub fn srq_counts<'a>(
    hca: &Hca,
    srqs: impl Iterator<Item = &'a Srq> + Clone,
) -> [(&'static str, usize); 3] {
    [
        ("srq", srqs.clone().count()),
        ("srq_capacity", srqs.clone().map(Srq::capacity).sum()),
        (
            "srq_receives",
            srqs.flat_map(|srq| srq.queue.posted(hca)).sum(),
        ),
    ]
}
