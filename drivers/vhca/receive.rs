// SPDX-License-Identifier: GPL-2.0

//! The receiving half of a queue pair.

use crate::{
    adapter::Adapter,
    fabric::Shared,
    faults::{Action, Kind},
    offload::{self, Checksums},
    port::pkeys_match,
    qp::MASK_24,
    violation::Violation,
    wire::Header,
};
use kernel::prelude::*;
use rdma_provider::{
    Fault, Id, Payload, Prefix, QpEvent, QpKind, QpState, ReceiveFlags, Received, Status,
};

/// Too short for IPoIB's header.
const RUNT_LEN: usize = 3;

/// An RC receiver's answer to a message.
#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Ack,
    /// An RNR NAK, with the code of the time to wait.
    NotReady(u8),
    OutOfSequence,
    /// A NAK that ends the connection, with the sender's status.
    Failed(Status),
}

/// Where an RC request's sequence number stands to the one that is expected.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sequence {
    Next,
    Repeat,
    Early,
}

/// Why a message that reached its queue pair was not received.
enum Refusal {
    NoBuffer,
    /// It used up a receive, which has completed with an error.
    Fault(Fault),
}

impl Adapter {
    /// Takes in a datagram for one queue pair, from port `index`.
    pub(crate) fn receive_datagram(
        &mut self,
        shared: &mut Shared,
        index: usize,
        qpn: u32,
        header: &Header,
        payload: &Payload<'_>,
    ) -> Option<()> {
        let found = self
            .find_qp(index, qpn)
            .and_then(|id| Some((id, self.qps.get(id)?)));
        let port = self.ports.get_mut(index)?;
        // QP0 has a virtual lane of its own, and talks only to its like.
        let Some((id, qp)) =
            found.filter(|(_, qp)| qp.kind != QpKind::Rc && (qpn == 0) == (header.src_qpn == 0))
        else {
            port.counters.drop_no_qp += 1;
            return None;
        };
        let pkey_index = match qp.kind {
            QpKind::Smi => Some(0),
            QpKind::Gsi => port.find_pkey(header.pkey),
            _ => Some(qp.attrs.pkey_index).filter(|&at| pkeys_match(port.pkey(at), header.pkey)),
        };
        let Some(pkey_index) = pkey_index else {
            port.counters.drop_pkey += 1;
            return None;
        };
        if qp.kind != QpKind::Smi && header.qkey != qp.attrs.qkey {
            port.counters.drop_qkey += 1;
            return None;
        }

        let is_management = qp.is_management();
        let checksums_ok = qp.checksums == Checksums::Offloaded
            && offload::verify(payload, &mut shared.incoming_frame);
        let received = Received {
            src_qp: header.src_qpn,
            pkey_index,
            wc_flags: ReceiveFlags::new(header.grh.is_some(), checksums_ok),
            ..port.received(header)
        };
        let prefix = header.grh.as_ref().map_or(Prefix::Gap, Prefix::Grh);
        let result = self.deliver(shared, id, prefix, payload, received, header.solicited)?;

        let counters = &mut self.ports.get_mut(index)?.counters;
        match result {
            Ok(()) if is_management => counters.mad_rx.add(payload.len()),
            Ok(()) => {
                counters.ud_rx.add(payload.len());
                counters.csum_verified += u64::from(checksums_ok);
                if header.is_multicast() {
                    counters.mcast_rx.add(payload.len());
                }
            }
            Err(Refusal::NoBuffer) => counters.drop_no_buffer += 1,
            // Any sender can cause this one, so it must not stop the queue pair.
            Err(Refusal::Fault(Fault::Length)) => {}
            Err(Refusal::Fault(_)) => self.fail_qp(shared, id),
        }
        Some(())
    }

    /// Takes in a multicast datagram for each attached queue pair on port `index` but `deaf`.
    pub(crate) fn receive_multicast(
        &mut self,
        shared: &mut Shared,
        index: usize,
        deaf: Option<Id>,
        header: &Header,
        payload: &Payload<'_>,
    ) -> Option<()> {
        let group = header.group()?;
        let mut next = 0;
        loop {
            let id = self.attached(group, next)?;
            let qp = self.qps.get(id)?;
            if qp.port_index() == index && Some(id) != deaf {
                self.receive_datagram(shared, index, qp.number, header, payload);
            }
            next = id + 1;
        }
    }

    /// The queue pair that an RC request from port `index` is for, unless it is dropped. A READ
    /// is answered again if it is repeated.
    #[inline(always)]
    pub(crate) fn admit_connected(
        &mut self,
        index: usize,
        header: &Header,
        is_read: bool,
    ) -> Option<(Id, Sequence)> {
        let found = self.find_qp(index, header.dest_qpn);
        let found = found.and_then(|id| Some((id, self.qps.get_mut(id)?)));
        let port = self.ports.get_mut(index)?;
        let Some((id, qp)) = found.filter(|(_, qp)| {
            qp.kind == QpKind::Rc
                && qp.attrs.path.dlid == header.slid
                && qp.attrs.dest_qpn == header.src_qpn
        }) else {
            port.counters.drop_no_qp += 1;
            return None;
        };
        if !pkeys_match(port.pkey(qp.attrs.pkey_index), header.pkey) {
            port.counters.drop_pkey += 1;
            return None;
        }
        if qp.attrs.state == QpState::Rtr
            && port.faults.lets_out(Kind::CommEst, &mut qp.established)
        {
            qp.handle.raise(QpEvent::Established);
            port.counters.comm_est_events += 1;
        }
        let ahead = header.psn.wrapping_sub(qp.attrs.rq_psn) & MASK_24;
        if ahead == 0 {
            return Some((id, Sequence::Next));
        }
        // The half of the number space behind us is taken to be repeats, whose ACKs were lost.
        let is_repeat = ahead > MASK_24 / 2;
        port.counters.drop_psn += u64::from(!(is_repeat && is_read));
        Some(match is_repeat {
            true => (id, Sequence::Repeat),
            false => (id, Sequence::Early),
        })
    }

    /// Takes in an RC SEND of `packets` packets from port `index`, and answers unless it is
    /// dropped.
    #[inline(always)]
    pub(crate) fn receive_connected(
        &mut self,
        shared: &mut Shared,
        index: usize,
        header: &Header,
        packets: u32,
        payload: &Payload<'_>,
    ) -> Option<Answer> {
        let id = match self.admit_connected(index, header, false)? {
            (id, Sequence::Next) => id,
            (_, Sequence::Repeat) => return Some(Answer::Ack),
            (_, Sequence::Early) => return Some(Answer::OutOfSequence),
        };
        let port = self.ports.get_mut(index)?;
        let received = port.received(header);
        let result = if port.faults.strikes(Action::Fail, Kind::Rnr) {
            Err(Refusal::NoBuffer)
        } else {
            self.deliver(
                shared,
                id,
                Prefix::None,
                payload,
                received,
                header.solicited,
            )?
        };

        let qp = self.qps.get_mut(id)?;
        let counters = &mut self.ports.get_mut(index)?.counters;
        Some(match result {
            Ok(()) => {
                qp.attrs.rq_psn = header.psn.wrapping_add(packets) & MASK_24;
                qp.has_received = true;
                counters.rc_rx.add(payload.len());
                Answer::Ack
            }
            Err(Refusal::NoBuffer) => {
                counters.rnr_naks_sent += 1;
                Answer::NotReady(qp.attrs.min_rnr_timer)
            }
            Err(Refusal::Fault(fault)) => {
                self.fail_qp(shared, id);
                Answer::Failed(match fault {
                    Fault::Length => Status::RemoteInvalidRequest,
                    Fault::Lkey | Fault::Address => Status::RemoteOperation,
                })
            }
        })
    }

    /// Copies a message to queue pair `id`'s next receive, and completes that.
    #[inline]
    fn deliver(
        &mut self,
        shared: &mut Shared,
        id: Id,
        prefix: Prefix<'_>,
        payload: &Payload<'_>,
        received: Received,
        solicited: bool,
    ) -> Option<Result<(), Refusal>> {
        let qp = self.qps.get_mut(id)?;
        let (srq, is_consumers) = (qp.srq, !qp.is_management());
        let faults = &mut self.ports.get_mut(qp.port_index())?.faults;
        let queue = qp.receive_queue(&mut self.srqs)?;
        if queue.waiting() == 0 {
            return Some(Err(Refusal::NoBuffer));
        }
        let filled = queue.fill(prefix, payload);
        if is_consumers && filled.is_ok() && faults.strikes(Action::Fail, Kind::Runt) {
            queue.shorten(payload.len().saturating_sub(RUNT_LEN));
        }
        let status = match filled.map_err(Violation::of_fault) {
            Ok(()) => Status::Success,
            Err(None) => Status::LocalLength,
            Err(Some(violation)) => {
                self.qp_violation(shared, violation, id);
                Status::LocalProtection
            }
        };
        self.complete_receive(shared, id, status, received, solicited);

        if let Some(srq) = srq.and_then(|srq| self.srqs.get_mut(srq)) {
            if srq.queue.waiting() < srq.limit {
                srq.limit = 0;
                srq.queue.raise_limit();
            }
        }
        Some(filled.map_err(Refusal::Fault))
    }
}
