// SPDX-License-Identifier: GPL-2.0

//! Writing completions, interrupting for them, and freeing slots when they are polled.

use crate::{adapter::Adapter, fabric::Shared, qp::Sends, violation::Violation};
use kernel::prelude::*;
use rdma_provider::{Arm, CompletionQueue, Id, Lost, Poll, QpEvent, QpState, Received, Status};

/// Says which slots a completion frees.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tag {
    qp: Id,
    is_send: bool,
    position: u32,
}

pub(crate) struct Cq {
    pub(crate) queue: CompletionQueue<Tag>,
    vector: usize,
    armed: Option<Arm>,
    overrun: bool,
}

impl Cq {
    pub(crate) fn new(queue: CompletionQueue<Tag>, vector: u32) -> Self {
        Self {
            queue,
            vector: vector as usize,
            armed: None,
            overrun: false,
        }
    }

    /// Returns whether completions are waiting. Those cause no interrupt.
    pub(crate) fn arm(&mut self, arm: Arm) -> bool {
        self.armed = self.armed.max(Some(arm));
        !self.queue.is_empty()
    }

    /// Interrupts for a new completion if that was asked for, and says whether it did.
    #[inline]
    fn notify(&mut self, solicited: bool) -> bool {
        let wanted = self
            .armed
            .take_if(|arm| *arm == Arm::Any || solicited)
            .is_some();
        if wanted {
            self.queue.interrupt();
        }
        wanted
    }
}

impl Adapter {
    /// Completes the request at the front of `sends`, which is queue pair `id`'s.
    #[inline]
    pub(crate) fn complete_send(
        &mut self,
        shared: &mut Shared,
        id: Id,
        sends: &mut Sends,
        status: Status,
    ) -> Option<()> {
        let qp = self.qps.get(id)?;
        let tag = Tag {
            qp: id,
            is_send: true,
            position: sends.position(),
        };
        let written = sends.complete(&mut self.cqs.get_mut(qp.send_cq)?.queue, status, tag);
        self.completed(shared, tag, written, status != Status::Success)
    }

    /// Completes the receive that is next for queue pair `id`.
    #[inline]
    pub(crate) fn complete_receive(
        &mut self,
        shared: &mut Shared,
        id: Id,
        status: Status,
        received: Received,
        solicited: bool,
    ) -> Option<()> {
        let qp = self.qps.get_mut(id)?;
        let cq = &mut self.cqs.get_mut(qp.recv_cq)?.queue;
        let receives = match qp.srq {
            Some(srq) => &mut self.srqs.get_mut(srq)?.queue,
            None => qp.receives.as_mut()?,
        };
        let tag = Tag {
            qp: id,
            ..Tag::default()
        };
        let written = receives.complete(&mut qp.handle, cq, status, received, tag);
        self.completed(shared, tag, written, solicited || status != Status::Success)
    }

    #[inline]
    fn completed(
        &mut self,
        shared: &mut Shared,
        tag: Tag,
        written: Result<(), Lost>,
        solicited: bool,
    ) -> Option<()> {
        let qp = self.qps.get(tag.qp)?;
        let cq_id = if tag.is_send { qp.send_cq } else { qp.recv_cq };
        let cq = self.cqs.get_mut(cq_id)?;
        if written.is_err() || cq.overrun {
            return self.overrun(shared, cq_id, tag.qp);
        }
        let interrupted = cq.notify(solicited);
        if !qp.is_management() {
            let counters = &mut self.ports.get_mut(qp.port_index())?.counters;
            if tag.is_send {
                counters.send_completions += 1;
            } else {
                counters.recv_completions += 1;
            }
            if interrupted {
                counters.interrupts += 1;
                *self.interrupts.get_mut(cq.vector)? += 1;
            }
        }
        Some(())
    }

    /// A queue that has overrun never interrupts again, and stops each queue pair that uses it.
    #[cold]
    fn overrun(&mut self, shared: &mut Shared, cq: Id, id: Id) -> Option<()> {
        let cq = self.cqs.get_mut(cq)?;
        if !core::mem::replace(&mut cq.overrun, true) {
            cq.queue.raise_error();
            self.qp_violation(shared, Violation::CqOverrun, id);
        }
        let qp = self.qps.get(id)?;
        if qp.attrs.state != QpState::Error {
            qp.handle.raise(QpEvent::Fatal);
            self.fail_qp(shared, id);
        }
        Some(())
    }

    pub(crate) fn poll_cq(&mut self, id: Id, poll: &mut Poll<'_>) -> Option<()> {
        let cq = self.cqs.get_mut(id)?;
        while let Some(tag) = cq.queue.pop(poll) {
            let qp = self.qps.get_mut(tag.qp)?;
            if tag.is_send {
                let sends = qp.sends.as_mut()?;
                sends.release_through(tag.position, |note| self.ahs.release(note.claim));
            } else {
                qp.receive_queue(&mut self.srqs)?.release();
            }
        }
        Some(())
    }
}
