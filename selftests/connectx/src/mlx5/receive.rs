// SPDX-License-Identifier: GPL-2.0

//! Receive queues: a QP's own, the RMP that is an SRQ, and the RQ of enhanced mode.

use super::{
    ifc::{self, Bits},
    queues::shape_of_wq,
    Objects,
};
use crate::{
    fabric::{Arrival, Count, Hca, Refusal, Status},
    field,
    queues::{
        events::Entry,
        receive::{Buffer, ReceiveQueue, Receives, Srq},
    },
    require,
    violation::Checked,
};
use subnet::{
    ip::{self, Layout},
    smp::put,
};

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

fn queue_of_wq(wq: &[u8]) -> Checked<ReceiveQueue> {
    Ok(ReceiveQueue::new(
        shape_of_wq(wq, 0)?,
        wq.field(field!(wq.pd)),
    ))
}

pub fn modify_rmp(rmp: &mut Srq, input: &[u8]) {
    if input.flag(field!(modify_rmp_in.bitmask.lwm)) {
        rmp.limit = input.field(field!(modify_rmp_in.ctx.wq.lwm)) as usize;
    }
}

pub fn query_rmp(rmp: &Srq, output: &mut [u8]) {
    output.set_field(
        field!(query_rmp_out.rmp_context.state),
        ifc::MLX5_RMPC_STATE_RDY,
    );
    output.set_field(field!(query_rmp_out.rmp_context.wq.lwm), rmp.limit as u32);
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
        self.pds.get(wq.field(field!(wq.pd)))?;
        self.rmps.insert(Srq::new(
            queue_of_wq(wq)?,
            wq.field(field!(wq.lwm)) as usize,
        )?)
    }

    pub(super) fn create_rq(&mut self, input: &[u8]) -> Checked<u32> {
        let rqc = input.part(field!(create_rq_in.ctx));
        let cqn = rqc.field(field!(rqc.cqn));
        self.events.cqs.get(cqn)?;
        let queue = queue_of_wq(rqc.part(field!(rqc.wq)))?;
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
            Receives::Shared(rmpn) => self.rmps.get(rmpn)?.take(hca, &mut self.events, rmpn)?,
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
        arrival: &Arrival<'_>,
    ) -> Checked<Result<(), Refusal>> {
        let &Arrival {
            header,
            path_bits,
            payload,
        } = arrival;
        let mut details = [0; size_of::<Entry>()];
        let Some((buffer, cqn)) = self.find_buffer(hca, qpn, payload, &mut details)? else {
            return Ok(Err(Refusal::NoBuffer));
        };
        let len = match buffer.land(hca, qpn, arrival, |key| {
            self.mkeys.check(key, buffer.pd, true)
        })? {
            Ok(len) => len,
            Err((status, refusal)) => {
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
        };

        let mut entry = cqe::new(cqe::RECEIVED, qpn, buffer.counter, Status::Success);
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
        put(&mut entry, cqe::LEN, &len.to_be_bytes());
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
}
