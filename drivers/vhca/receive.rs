// SPDX-License-Identifier: GPL-2.0

//! The receiving half of a queue pair.

use crate::{
    adapter::Adapter,
    agent::pkeys_match,
    faults::{Action, Kind},
    offload,
    qp::{Qp, MASK_24},
    state::Shared,
    view::QpView,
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
    /// A sequence NAK, with the sequence number that is expected.
    OutOfSequence(u32),
    /// A NAK that ends the connection, with the sender's status.
    Failed(Status),
}

/// Where an RC request's sequence number stands to the one that is expected.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sequence {
    Next,
    Repeat,
    /// It follows a gap, which starts at this sequence number.
    Early(u32),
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
        // QP0 has a virtual lane of its own, and talks only to its like.
        let id = self.addressee(index, qpn, |qp| {
            qp.kind != QpKind::Rc && (qpn == 0) == (header.src_qpn == 0)
        })?;
        let result = self.with_qp(
            shared,
            id,
            #[inline(always)]
            |view| view.receive_datagram(header, payload),
        )?;
        // Any sender can cause a length error, so that must not stop the queue pair.
        if let Err(Refusal::Fault(fault @ (Fault::Lkey | Fault::Address))) = result {
            self.fail_receiver(shared, id, fault);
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

    /// Queue pair `qpn` of port `index`, if it is ready and `takes` a message. If not, counts that.
    #[inline(always)]
    fn addressee(&mut self, index: usize, qpn: u32, takes: impl FnOnce(&Qp) -> bool) -> Option<Id> {
        let found = (self.find_qp(index, qpn)).filter(|&id| self.qps.get(id).is_some_and(takes));
        if found.is_none() {
            self.ports.get_mut(index)?.counters.drop_no_qp += 1;
        }
        found
    }

    /// The queue pair that an RC request from port `index` is for, unless it is dropped.
    #[inline(always)]
    pub(crate) fn connected_addressee(&mut self, index: usize, header: &Header) -> Option<Id> {
        self.addressee(index, header.dest_qpn, |qp| {
            qp.kind == QpKind::Rc
                && qp.attrs.path.dlid == header.slid
                && qp.attrs.dest_qpn == header.src_qpn
        })
    }

    /// Takes in an RC SEND of `packets` packets from port `index`, and answers unless it is
    /// dropped.
    #[inline(never)]
    pub(crate) fn receive_connected(
        &mut self,
        shared: &mut Shared,
        index: usize,
        header: &Header,
        packets: u32,
        payload: &Payload<'_>,
    ) -> Option<Answer> {
        let id = self.connected_addressee(index, header)?;
        let result = self.with_qp(
            shared,
            id,
            #[inline(always)]
            |view| view.receive_connected(header, packets, payload),
        )?;
        Some(result.unwrap_or_else(|fault| {
            self.fail_receiver(shared, id, fault);
            Answer::Failed(match fault {
                Fault::Length => Status::RemoteInvalidRequest,
                Fault::Lkey | Fault::Address => Status::RemoteOperation,
            })
        }))
    }

    #[cold]
    fn fail_receiver(&mut self, shared: &mut Shared, id: Id, fault: Fault) {
        if let Some(violation) = Violation::of_fault(fault) {
            self.qp_violation(shared, violation, id);
        }
        self.fail_qp(shared, id);
    }
}

impl QpView<'_> {
    /// Returns nothing if the datagram has the wrong keys.
    #[inline(always)]
    fn receive_datagram(
        &mut self,
        header: &Header,
        payload: &Payload<'_>,
    ) -> Option<Result<(), Refusal>> {
        let (qp, port) = (&*self.qp, &mut *self.port);
        let pkey_index = match qp.kind {
            QpKind::Smi => Some(0),
            QpKind::Gsi => port.agent.find_pkey(header.pkey),
            _ => Some(qp.attrs.pkey_index)
                .filter(|&at| pkeys_match(port.agent.pkey(at), header.pkey)),
        };
        let Some(pkey_index) = pkey_index else {
            port.counters.drop_pkey += 1;
            return None;
        };
        if qp.kind != QpKind::Smi && header.qkey != qp.attrs.qkey {
            port.counters.drop_qkey += 1;
            return None;
        }

        let checksums_ok =
            qp.has_checksums && offload::verify(payload, &mut self.shared.incoming_frame);
        let received = Received {
            src_qp: header.src_qpn,
            pkey_index,
            wc_flags: ReceiveFlags::new(header.grh.is_some(), checksums_ok),
            ..port.received(header)
        };
        let prefix = header.grh.as_ref().map_or(Prefix::Gap, Prefix::Grh);
        let result = self.deliver(prefix, payload, received, header.solicited)?;

        let counters = &mut self.port.counters;
        match result {
            Ok(()) if self.qp.is_management() => counters.mad_rx.add(payload.len()),
            Ok(()) => {
                counters.ud_rx.add(payload.len());
                counters.csum_verified += u64::from(checksums_ok);
                if header.is_multicast() {
                    counters.mcast_rx.add(payload.len());
                }
            }
            Err(Refusal::NoBuffer) => counters.drop_no_buffer += 1,
            Err(Refusal::Fault(_)) => {}
        }
        Some(result)
    }

    /// Where an RC request stands, unless it is dropped. A READ is answered again if it is
    /// repeated. Of the requests that follow a gap, only the first is answered.
    #[inline(always)]
    pub(crate) fn admit_connected(&mut self, header: &Header, is_read: bool) -> Option<Sequence> {
        let (qp, port) = (&mut *self.qp, &mut *self.port);
        if !pkeys_match(port.agent.pkey(qp.attrs.pkey_index), header.pkey) {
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
            return Some(Sequence::Next);
        }
        // The half of the number space behind us is taken to be repeats, whose ACKs were lost.
        let is_repeat = ahead > MASK_24 / 2;
        port.counters.drop_psn += u64::from(!(is_repeat && is_read));
        if is_repeat {
            return Some(Sequence::Repeat);
        }
        if core::mem::replace(&mut qp.has_sent_nak, true) {
            return None;
        }
        port.counters.sequence_naks_sent += 1;
        Some(Sequence::Early(qp.attrs.rq_psn))
    }

    /// A fault is to end the connection.
    #[inline(always)]
    fn receive_connected(
        &mut self,
        header: &Header,
        packets: u32,
        payload: &Payload<'_>,
    ) -> Option<Result<Answer, Fault>> {
        match self.admit_connected(header, false)? {
            Sequence::Next => {}
            Sequence::Repeat => return Some(Ok(Answer::Ack)),
            Sequence::Early(expected) => return Some(Ok(Answer::OutOfSequence(expected))),
        }
        let received = self.port.received(header);
        let result = match self.port.faults.strikes(Action::Fail, Kind::Rnr) {
            true => Err(Refusal::NoBuffer),
            false => self.deliver(Prefix::None, payload, received, header.solicited)?,
        };
        let (qp, counters) = (&mut *self.qp, &mut self.port.counters);
        Some(match result {
            Ok(()) => {
                qp.pass_request(header.psn, packets);
                qp.has_received = true;
                counters.rc_rx.add(payload.len());
                Ok(Answer::Ack)
            }
            Err(Refusal::NoBuffer) => {
                counters.rnr_naks_sent += 1;
                qp.has_sent_nak = true;
                Ok(Answer::NotReady(qp.attrs.min_rnr_timer))
            }
            Err(Refusal::Fault(fault)) => Err(fault),
        })
    }

    /// Copies a message to the next receive, and completes that.
    #[inline(always)]
    fn deliver(
        &mut self,
        prefix: Prefix<'_>,
        payload: &Payload<'_>,
        received: Received,
        solicited: bool,
    ) -> Option<Result<(), Refusal>> {
        let is_consumers = !self.qp.is_management();
        let queue = self.qp.receive_queue(self.srqs)?;
        if queue.waiting() == 0 {
            return Some(Err(Refusal::NoBuffer));
        }
        let filled = queue.fill(prefix, payload);
        if is_consumers && filled.is_ok() && self.port.faults.strikes(Action::Fail, Kind::Runt) {
            queue.shorten(payload.len().saturating_sub(RUNT_LEN));
        }
        let status = match filled {
            Ok(()) => Status::Success,
            Err(Fault::Length) => Status::LocalLength,
            Err(Fault::Lkey | Fault::Address) => Status::LocalProtection,
        };
        self.complete_receive(status, received, solicited);

        if let Some(srq) = self.qp.srq.and_then(|srq| self.srqs.get_mut(srq)) {
            if srq.queue.waiting() < srq.limit {
                srq.limit = 0;
                srq.queue.raise_limit();
            }
        }
        Some(filled.map_err(Refusal::Fault))
    }
}
