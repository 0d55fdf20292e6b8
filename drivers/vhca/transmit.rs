// SPDX-License-Identifier: GPL-2.0

//! The sending half of a queue pair: what the engine does in its turn.

use crate::{
    adapter::Adapter,
    capture::{Ask, Message},
    faults::{Action, Kind},
    offload::MAX_LARGE_SEND,
    port::{Port, PortRef},
    port_info::{mtu_bytes, MTU_4096},
    qp::{Note, Qp, Sends, Work, MASK_24},
    receive::Answer,
    schedule::{QpRef, Time},
    state::{Shared, State},
    view::QpView,
    violation::Violation,
    window::Progress,
    wire::{self, Header, MAX_MESSAGE},
};
use kernel::prelude::*;
use rdma_provider::{Id, Payload, QpEvent, QpKind, QpState, Received, Status, MAD_LEN};

/// A turn ends after this many messages or bytes, since interrupts are off throughout.
const MESSAGES_PER_TURN: u32 = 16;
const BYTES_PER_TURN: usize = 64 * 1024;

/// One transmission of an RC request.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub(crate) psn: u32,
    pub(crate) is_first: bool,
}

/// The result of one step on a send queue.
pub(crate) enum Outcome {
    /// The request at the front is to complete.
    Finished(Status),
    /// No request completes yet, and the next step can follow at once.
    Unfinished,
    /// There is nothing to do before this time.
    Until(Time),
}

impl State {
    /// Gives a queue pair its turn, and returns the number of messages that it sent.
    #[inline(always)]
    pub(crate) fn serve(&mut self, at: QpRef) -> u32 {
        let mut messages = 0;
        let sends = self.qp_mut(at).and_then(|(qp, shared)| {
            shared.schedule.cancel(&mut qp.turn);
            qp.sends.take()
        });
        if let Some(mut sends) = sends {
            let next = self.drain(at, &mut sends, &mut messages);
            if let Some((qp, shared)) = self.qp_mut(at) {
                qp.sends = Some(sends);
                if let Some(time) = next {
                    shared.schedule.add(&mut qp.turn, at, time);
                }
            }
        } else if let Some(adapter) = self.adapters.get_mut(at.adapter) {
            adapter.period_has_ended(&mut self.shared, at);
        }
        messages
    }

    #[inline]
    fn qp_mut(&mut self, at: QpRef) -> Option<(&mut Qp, &mut Shared)> {
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        Some((qp, &mut self.shared))
    }

    /// Works through `sends`, and returns the time of the next turn if one is needed.
    #[inline(always)]
    fn drain(&mut self, at: QpRef, sends: &mut Sends, messages: &mut u32) -> Option<Time> {
        let mut bytes = 0usize;
        loop {
            let adapter = self.adapters.get_mut(at.adapter)?;
            let qp = adapter.qps.get(at.qp)?;
            let (kind, psn, is_alone) = (qp.kind, qp.attrs.sq_psn, qp.window.is_empty());
            if qp.attrs.state != QpState::Rts {
                adapter.flush(&mut self.shared, at.qp, sends);
                return None;
            }
            let note = sends.front()?;
            let signaled = note.signaled;
            if *messages == 0 && qp.is_stopped(adapter.ports.get_mut(qp.port_index())?) {
                return None;
            }
            let turn_is_over = *messages == MESSAGES_PER_TURN || bytes >= BYTES_PER_TURN;
            if turn_is_over || !self.shared.schedule.has_come(note.due) {
                return Some(note.due);
            }
            *messages += 1;

            let limit = match (kind, note.work) {
                (QpKind::Rc, _) => MAX_MESSAGE as usize,
                (_, Work::Segmented) => MAX_LARGE_SEND,
                _ => mtu_bytes(MTU_4096),
            };
            let outcome = if kind == QpKind::Rc && (!is_alone || note.work != Work::PlainSend) {
                self.serve_window(at, sends, &mut bytes)?
            } else {
                match adapter.payload(&mut self.shared, at.qp, limit, sends, 0) {
                    Ok(payload) => {
                        if let Some(time) = self.await_links(at, note, payload.len(), note.due) {
                            return Some(time);
                        }
                        bytes += payload.len();
                        if kind == QpKind::Rc {
                            self.send_alone(at, note, psn, &payload)?
                        } else if note.work != Work::PlainSend {
                            let position = sends.position();
                            Outcome::Finished(self.send_offloaded(at, note, position, &payload)?)
                        } else {
                            Outcome::Finished(self.send_datagram(at, note, &payload)?)
                        }
                    }
                    Err(status) => Outcome::Finished(status),
                }
            };
            match outcome {
                Outcome::Finished(status) => {
                    let adapter = self.adapters.get_mut(at.adapter)?;
                    adapter.with_qp(
                        &mut self.shared,
                        at.qp,
                        #[inline(always)]
                        |view| view.finish_send(sends, signaled, status),
                    );
                    // A queue pair that has failed has another turn, in which it is flushed.
                    sends.front()?;
                }
                Outcome::Unfinished => {}
                Outcome::Until(time) => return Some(time),
            }
        }
    }

    pub(crate) fn send_datagram(
        &mut self,
        at: QpRef,
        note: &Note,
        payload: &Payload<'_>,
    ) -> Option<Status> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let qp = adapter.qps.get(at.qp)?;
        // Destroying the handle has been counted as the violation.
        let Some(address) = adapter.ahs.address(note.target.claim) else {
            return Some(Status::LocalQpOperation);
        };
        let from = PortRef {
            adapter: at.adapter,
            index: qp.port_index(),
        };
        let port = adapter.ports.get_mut(from.index)?;
        let pkey_index = match qp.kind {
            QpKind::Gsi => note.target.pkey_index,
            _ => qp.attrs.pkey_index,
        };
        let use_own_qkey = note.target.qkey >> 31 != 0;
        let header = Header {
            slid: port.agent.source_lid(address.path_bits),
            dlid: address.dlid,
            sl: address.sl,
            pkey: port.agent.pkey(pkey_index),
            src_qpn: qp.number,
            dest_qpn: note.target.qpn & MASK_24,
            qkey: if use_own_qkey {
                qp.attrs.qkey
            } else {
                note.target.qkey
            },
            psn: 0,
            solicited: note.solicited,
            grh: (address.global.as_ref()).map(|route| {
                wire::grh(
                    route,
                    &port.agent.gid(route.sgid_index.into()),
                    payload.len(),
                )
            }),
        };

        if qp.is_management() {
            let mut mad = [0; MAD_LEN];
            if payload.read(&mut mad).is_err() {
                return Some(Status::LocalLength);
            }
            port.counters.mad_tx.add(payload.len());
            self.send_mad(from, &header, &mut mad);
            return Some(Status::Success);
        }
        if port.faults.strikes(Action::Fail, Kind::Ud) {
            return Some(Status::LocalQpOperation);
        }
        port.counters.ud_tx.add(payload.len());
        if header.is_multicast() {
            port.counters.mcast_tx.add(payload.len());
        }
        if port.faults.strikes(Action::Drop, Kind::Ud) {
            return Some(Status::Success);
        }
        if header.is_multicast() {
            let deaf = qp.blocks_loopback.then_some(at.qp);
            self.carry_multicast(from, deaf, &header, payload);
        } else {
            self.carry_datagram(from, &header, payload);
        }
        Some(Status::Success)
    }

    /// Sends an RC SEND that finds the window empty. It enters the window only if it has to wait.
    #[inline(always)]
    fn send_alone(
        &mut self,
        at: QpRef,
        note: &Note,
        psn: u32,
        payload: &Payload<'_>,
    ) -> Option<Outcome> {
        let attempt = Attempt {
            psn,
            is_first: true,
        };
        match self.send_message(at, note, attempt, payload)? {
            Progress::Answered(Answer::Ack) if self.shared.latency_ns == 0 => {
                Some(Outcome::Finished(Status::Success))
            }
            progress => self.await_answer(at, psn, false, progress),
        }
    }

    /// Makes one attempt at an RC SEND.
    #[inline(always)]
    pub(crate) fn send_message(
        &mut self,
        at: QpRef,
        note: &Note,
        attempt: Attempt,
        payload: &Payload<'_>,
    ) -> Option<Progress> {
        self.send_connected(
            at,
            note,
            attempt,
            Message {
                ask: Ask::Send,
                payload,
            },
            #[inline(always)]
            |peer, shared, port, header, packets| {
                peer.receive_connected(shared, port, header, packets, payload)
            },
        )
    }

    /// Makes one attempt at an RC request. If it reaches the peer, `arrive` is given the port
    /// there, the header and the number of packets.
    #[inline(always)]
    pub(crate) fn send_connected(
        &mut self,
        at: QpRef,
        note: &Note,
        attempt: Attempt,
        message: Message<'_>,
        arrive: impl FnOnce(&mut Adapter, &mut Shared, usize, &Header, u32) -> Option<Answer>,
    ) -> Option<Progress> {
        let len = message.payload.len();
        let adapter = self.adapters.get_mut(at.adapter)?;
        let qp = adapter.qps.get_mut(at.qp)?;
        let from = PortRef {
            adapter: at.adapter,
            index: qp.port_index(),
        };
        let port = adapter.ports.get_mut(from.index)?;
        let packets = wire::packets(len, qp.attrs.path_mtu as u8);
        if attempt.is_first {
            if port.faults.strikes(Action::Fail, Kind::Rc) {
                return Some(Progress::Finished(Status::LocalQpOperation));
            }
            if note.work == Work::PlainSend {
                port.counters.rc_tx.add(len);
            }
            qp.attrs.sq_psn = attempt.psn.wrapping_add(packets) & MASK_24;
        }
        let header = Header {
            slid: port.agent.source_lid(qp.attrs.path.path_bits),
            dlid: qp.attrs.path.dlid,
            sl: qp.attrs.path.sl,
            pkey: port.agent.pkey(qp.attrs.pkey_index),
            src_qpn: qp.number,
            dest_qpn: qp.attrs.dest_qpn,
            qkey: 0,
            psn: attempt.psn,
            solicited: note.solicited,
            grh: None,
        };

        let last = port.last_route;
        let answer = match port.faults.strikes(Action::Drop, Kind::Rc) {
            true => None,
            false => self.carry_connected(from, last, &header, message, packets, arrive),
        };
        Some(answer.map_or(Progress::Unanswered, Progress::Answered))
    }
}

impl Qp {
    /// Whether a fault on its `port` keeps its sends where they are.
    #[inline(always)]
    fn is_stopped(&self, port: &mut Port) -> bool {
        (self.send_kind()).is_some_and(|kind| port.faults.strikes(Action::Hold, kind))
    }
}

impl QpView<'_> {
    #[inline(always)]
    fn finish_send(&mut self, sends: &mut Sends, signaled: bool, status: Status) -> Option<()> {
        let qp = &mut *self.qp;
        if status == Status::Success {
            if !signaled {
                sends.finish_silently();
                return Some(());
            }
        } else if qp.kind == QpKind::Rc {
            qp.fail(&mut self.shared.schedule, self.at);
        } else if qp.attrs.state == QpState::Rts {
            qp.attrs.state = QpState::Sqe;
        }
        self.complete_send(sends, status)
    }
}

impl Adapter {
    /// The memory of the request at `place` in `sends`, or its status if it cannot be sent.
    #[inline(always)]
    pub(crate) fn payload<'a>(
        &mut self,
        shared: &mut Shared,
        id: Id,
        limit: usize,
        sends: &'a Sends,
        place: u32,
    ) -> Result<Payload<'a>, Status> {
        let (violation, status) = match sends.payload_at(place) {
            Ok(payload) if payload.len() <= limit => return Ok(payload),
            Ok(_) => (Some(Violation::OversizedSend), Status::LocalLength),
            Err(fault) => (Violation::of_fault(fault), Status::LocalProtection),
        };
        if let Some(violation) = violation {
            self.qp_violation(shared, violation, id);
        }
        Err(status)
    }

    /// Completes what a queue pair in SQE or in error will never carry out.
    #[cold]
    fn flush(&mut self, shared: &mut Shared, id: Id, sends: &mut Sends) -> Option<()> {
        while sends.front().is_some() {
            let qp = self.qps.get(id)?;
            if qp.is_stopped(self.ports.get_mut(qp.port_index())?) {
                break;
            }
            self.with_qp(shared, id, |view| {
                view.complete_send(sends, Status::Flushed)
            })?;
        }
        let qp = self.qps.get_mut(id)?;
        if qp.attrs.state != QpState::Error {
            return Some(());
        }
        if let Some(receives) = &qp.receives {
            for _ in 0..receives.waiting() {
                self.with_qp(shared, id, |view| {
                    view.complete_receive(Status::Flushed, Received::default(), false)
                })?;
            }
            return Some(());
        }
        let port = self.ports.get_mut(qp.port_index())?;
        // The event promises that each of the queue pair's receives can be polled.
        let is_due = !self.srqs.get(qp.srq?)?.failed && !port.faults.holds(Kind::RcRecvWc);
        if is_due && port.faults.lets_out(Kind::LastWqe, &mut qp.last_wqe) {
            self.cqs.get_mut(qp.recv_cq)?.late = 0;
            qp.handle.raise(QpEvent::LastWqeReached);
            port.counters.last_wqe_events += 1;
        }
        Some(())
    }
}
