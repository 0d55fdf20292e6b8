// SPDX-License-Identifier: GPL-2.0

//! Writing completions, interrupting for them, and freeing slots when they are polled.

use crate::{
    adapter::{Adapter, Srq},
    ah::AddressHandles,
    fabric::Shared,
    moderation::Moderation,
    qp::{Qp, Sends},
    table::Table,
    violation::Violation,
};
use kernel::prelude::*;
use rdma_provider::{Arm, CompletionQueue, Id, Lost, Poll, Received, Status};

/// Says which slots a completion frees.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tag {
    pub(crate) qp: Id,
    pub(crate) is_send: bool,
    position: u32,
}

impl Tag {
    #[inline(always)]
    fn free_slots(
        self,
        qps: &mut Table<Qp>,
        srqs: &mut Table<Srq>,
        ahs: &mut AddressHandles,
    ) -> Option<()> {
        let qp = qps.get_mut(self.qp)?;
        if self.is_send {
            let sends = qp.sends.as_mut()?;
            sends.release_through(self.position, |note| ahs.release(note.claim));
        } else {
            qp.receive_queue(srqs)?.release();
        }
        Some(())
    }
}

pub(crate) struct Cq {
    pub(crate) queue: CompletionQueue<Tag>,
    pub(crate) vector: usize,
    pub(crate) armed: Option<Arm>,
    /// It never interrupts or gives a completion again.
    pub(crate) failed: bool,
    /// How many of the newest completions are held until it is armed.
    pub(crate) late: usize,
    pub(crate) moderation: Option<KBox<Moderation>>,
}

impl Cq {
    pub(crate) fn new(queue: CompletionQueue<Tag>, vector: u32) -> Self {
        Self {
            queue,
            vector: vector as usize,
            armed: None,
            failed: false,
            late: 0,
            moderation: None,
        }
    }

    #[inline]
    fn wants(&self, solicited: bool) -> bool {
        self.armed.is_some_and(|arm| arm == Arm::Any || solicited)
    }

    /// Interrupts for a new completion if that was asked for, and says whether it did.
    #[inline]
    pub(crate) fn notify(&mut self, solicited: bool) -> bool {
        let wanted = self.wants(solicited);
        if wanted {
            self.armed = None;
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
        let port = (!qp.is_management()).then(|| qp.port_index());
        if written.is_err() || self.cqs.get(cq_id)?.failed {
            return self.lose_completion(shared, cq_id, tag.qp);
        }
        let held = self.holds_completions && self.hold_completion(cq_id, tag) == Some(true);
        let cq = self.cqs.get_mut(cq_id)?;
        let delays = |moderation: &mut KBox<Moderation>| {
            moderation.delays(&mut shared.schedule, (self.id, cq_id), port)
        };
        let interrupted = !held
            && cq.wants(solicited)
            && !cq.moderation.as_mut().is_some_and(delays)
            && cq.notify(solicited);
        if let Some(port) = port {
            let counters = &mut self.ports.get_mut(port)?.counters;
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

    /// Queue pair `id` had a completion for a queue that is full, or has failed before.
    #[cold]
    fn lose_completion(&mut self, shared: &mut Shared, cq: Id, id: Id) -> Option<()> {
        if self.break_cq(shared, cq).is_some() {
            self.qp_violation(shared, Violation::CqOverrun, id);
        }
        self.break_qp(shared, id)
    }

    pub(crate) fn remove_cq(&mut self, shared: &mut Shared, id: Id) -> Option<KBox<Cq>> {
        let mut cq = self.cqs.remove(id)?;
        if let Some(moderation) = &mut cq.moderation {
            shared.schedule.cancel(&mut moderation.turn);
        }
        Some(cq)
    }

    /// Returns whether completions are waiting. Those cause no interrupt.
    pub(crate) fn arm_cq(&mut self, id: Id, arm: Arm) -> Result<bool> {
        if self.refuses_to_arm(id) {
            return Err(ENOMEM);
        }
        let cq = self.cqs.get_mut(id).ok_or(EINVAL)?;
        cq.armed = cq.armed.max(Some(arm));
        if cq.failed || self.holds_completions {
            cq.late = 0;
            return Ok(self.first_visible(id).is_some());
        }
        Ok(!cq.queue.is_empty())
    }

    pub(crate) fn poll_cq(&mut self, id: Id, poll: &mut Poll<'_>) -> Option<()> {
        let cq = self.cqs.get_mut(id)?;
        if cq.failed || self.holds_completions {
            return self.poll_visible(id, poll);
        }
        while let Some(tag) = cq.queue.pop(poll) {
            tag.free_slots(&mut self.qps, &mut self.srqs, &mut self.ahs)?;
        }
        Some(())
    }

    #[cold]
    fn poll_visible(&mut self, id: Id, poll: &mut Poll<'_>) -> Option<()> {
        while let Some(place) = self.first_visible(id) {
            let Some(tag) = self.cqs.get_mut(id)?.queue.pop_at(place, poll) else {
                break;
            };
            tag.free_slots(&mut self.qps, &mut self.srqs, &mut self.ahs)?;
        }
        Some(())
    }
}
