// SPDX-License-Identifier: GPL-2.0

//! Receiving: an SRQ's context, and the CQE of a message.

use super::{capabilities::LOG_MAX_QUEUE, check_key, icm::Icm, Objects};
use crate::{
    fabric::{Arrival, Count, Hca, QpKind, Refusal, Status},
    firmware::get64,
    queues::{
        events::Entry,
        receive::{ReceiveQueue, Receives, Srq},
        Shape, SEGMENT,
    },
    violation::Checked,
};
use subnet::{
    ip::Layout,
    smp::{get16, get32, put},
};

const IPV4: [u8; 2] = [0x08, 0x00];

/// Offsets in a CQE, and what stands there.
pub mod cqe {
    use super::{put, Entry, Status};

    const QPN: usize = 32;
    pub const PKEY_INDEX: usize = 39;
    pub const SOURCE: usize = 40;
    pub const SL: usize = 44;
    pub const SLID: usize = 46;
    pub const CHECKS: usize = 48;
    pub const LEN: usize = 52;
    const COUNTER: usize = 56;
    pub const SUM: usize = 58;
    const SYNDROME: usize = 59;
    const KIND: usize = 63;

    pub const HAS_GRH: u32 = 1 << 31;
    /// The packet is IPv4 with a good header, and TCP or UDP.
    pub const IP_OK: u16 = (1 << 6) | (1 << 10) | (1 << 12);

    pub const IS_RECEIVE: u8 = 0;
    pub const IS_SEND: u8 = 0x40;
    pub const RECEIVED: u8 = 0x01;
    const ERROR: u8 = 0x1e;

    pub fn new(side: u8, opcode: u8, qpn: u32, counter: u16, status: Status) -> Entry {
        let mut entry = [0; size_of::<Entry>()];
        put(&mut entry, QPN, &qpn.to_be_bytes());
        put(&mut entry, COUNTER, &counter.to_be_bytes());
        entry[SYNDROME] = status.syndrome();
        entry[KIND] = side
            | if status == Status::Success {
                opcode
            } else {
                ERROR
            };
        entry
    }

    pub fn of_receive(qpn: u32, counter: u16, status: Status) -> Entry {
        new(IS_RECEIVE, RECEIVED, qpn, counter, status)
    }
}

/// Offsets in an SRQ's context.
mod at {
    pub const LOG_SIZE: usize = 0;
    pub const LOG_STRIDE: usize = 4;
    pub const PAGES: usize = 16;
    pub const PD: usize = 24;
    pub const LIMIT: usize = 28;
    pub const RECORD: usize = 40;
}

pub fn create_srq(hca: &Hca, icm: &Icm, input: &[u8]) -> Checked<Srq> {
    let (stride, entries) = (
        SEGMENT << (input[at::LOG_STRIDE] & 7),
        1 << (input[at::LOG_SIZE] & 0xf),
    );
    let shape = Shape {
        pages: icm.pages(&hca.memory, &input[at::PAGES..], stride * entries)?,
        offset: 0,
        stride,
        entries,
        record: get64(input, at::RECORD),
    };
    let queue = ReceiveQueue::new(shape.checked(LOG_MAX_QUEUE)?, get32(input, at::PD));
    Srq::new(queue, get16(input, at::LIMIT).into())
}

pub fn query_srq(srq: &Srq, answer: &mut [u8]) {
    put(answer, at::LIMIT, &(srq.limit as u16).to_be_bytes());
}

impl Objects {
    pub(super) fn receive(
        &mut self,
        hca: &mut Hca,
        qpn: u32,
        arrival: &Arrival<'_>,
    ) -> Checked<Result<(), Refusal>> {
        let &Arrival {
            header,
            path_bits,
            payload,
        } = arrival;
        let queues = self.qps.get(qpn)?;
        let buffer = match queues.receives {
            Receives::Own(ref mut queue) => queue.take(hca)?,
            Receives::Shared(srqn) => self.srqs.get(srqn)?.take(hca, &mut self.events, srqn)?,
            Receives::None | Receives::Steered => None,
        };
        let Some(buffer) = buffer else {
            return Ok(Err(Refusal::NoBuffer));
        };
        let len = match buffer.land(hca, qpn, arrival, check_key)? {
            Ok(len) => len,
            Err((status, refusal)) => {
                let entry = cqe::of_receive(qpn, buffer.counter, status);
                self.events.complete(hca, queues.receive_cqn, entry, true)?;
                return Ok(Err(refusal));
            }
        };

        let (kind, port) = hca.qp(qpn).map(|qp| (qp.kind, qp.context.port))?;
        let mut entry = cqe::of_receive(qpn, buffer.counter, Status::Success);
        let has_grh = if header.grh.is_some() {
            cqe::HAS_GRH
        } else {
            0
        };
        let source = has_grh | (u32::from(path_bits) << 24) | header.src_qpn;
        entry[cqe::PKEY_INDEX] = hca.ports[port].agent.find_pkey(header.pkey).unwrap_or(0) as u8;
        entry[cqe::SL] = header.sl << 4;
        put(&mut entry, cqe::SOURCE, &source.to_be_bytes());
        put(&mut entry, cqe::SLID, &header.slid.to_be_bytes());
        put(&mut entry, cqe::LEN, &len.to_be_bytes());
        let is_checked =
            self.verifies_checksums && kind == QpKind::Ud && payload.starts_with(&IPV4);
        if is_checked
            && Layout::of(payload).is_some_and(|layout| layout.has_good_checksums(payload))
        {
            put(&mut entry, cqe::CHECKS, &cqe::IP_OK.to_be_bytes());
            put(&mut entry, cqe::SUM, &[0xff; 2]);
            hca.count(qpn, Count::CsumVerified);
        }
        self.events
            .complete(hca, queues.receive_cqn, entry, header.solicited)
            .map(Ok)
    }
}
