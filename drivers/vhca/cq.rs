// SPDX-License-Identifier: GPL-2.0

//! Writing completions, interrupting for them, and freeing slots when they are polled.

use crate::{
    adapter::{Adapter, Qps, Srqs},
    ah::AddressHandles,
    counters::count,
    moderation::Moderation,
    qp::{Qp, Sends},
    state::Shared,
    view::QpView,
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
    fn free_slots(self, qps: &mut Qps, srqs: &mut Srqs, ahs: &mut AddressHandles) -> Option<()> {
        let qp = qps.get_mut(self.qp)?;
        if self.is_send {
            let sends = qp.sends.as_mut()?;
            sends.release_through(self.position, |note| ahs.release(note.target.claim));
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

    #[inline]
    fn interrupt(&mut self) {
        self.armed = None;
        self.queue.interrupt();
    }

    /// Interrupts for a new completion if that was asked for, and says whether it did.
    #[inline]
    pub(crate) fn notify(&mut self, solicited: bool) -> bool {
        let wanted = self.wants(solicited);
        if wanted {
            self.interrupt();
        }
        wanted
    }
}

impl QpView<'_> {
    /// Completes the request at the front of `sends`, which is this queue pair's.
    #[inline(always)]
    pub(crate) fn complete_send(&mut self, sends: &mut Sends, status: Status) -> Option<()> {
        let tag = Tag {
            qp: self.at.qp,
            is_send: true,
            position: sends.position(),
        };
        self.complete(
            tag,
            status != Status::Success,
            #[inline(always)]
            |_, _, cq| Some(sends.complete(cq, status, tag)),
        )
    }

    /// Completes the receive that is next for this queue pair.
    #[inline(always)]
    pub(crate) fn complete_receive(
        &mut self,
        status: Status,
        received: Received,
        solicited: bool,
    ) -> Option<()> {
        let tag = Tag {
            qp: self.at.qp,
            ..Tag::default()
        };
        self.complete(
            tag,
            solicited || status != Status::Success,
            #[inline(always)]
            |qp, srqs, cq| {
                let receives = match qp.srq {
                    Some(srq) => &mut srqs.get_mut(srq)?.queue,
                    None => qp.receives.as_mut()?,
                };
                Some(receives.complete(&mut qp.handle, cq, status, received, tag))
            },
        )
    }

    /// Has `write` add a completion to its queue, then counts it and interrupts for it.
    #[inline(always)]
    fn complete(
        &mut self,
        tag: Tag,
        solicited: bool,
        write: impl FnOnce(&mut Qp, &mut Srqs, &mut CompletionQueue<Tag>) -> Option<Result<(), Lost>>,
    ) -> Option<()> {
        let qp = &mut *self.qp;
        let cq_id = if tag.is_send { qp.send_cq } else { qp.recv_cq };
        let cq = self.cqs.get_mut(cq_id)?;
        if write(qp, self.srqs, &mut cq.queue)?.is_err() || cq.failed {
            self.overrun = Some(cq_id);
            return Some(());
        }
        let held = self.port.faults.holds_completion(qp, cq, tag.is_send);
        let mut interrupts = !held && cq.wants(solicited);
        if let (true, Some(moderation)) = (interrupts, &mut cq.moderation) {
            let port = (!qp.is_management()).then(|| qp.port_index());
            interrupts =
                !moderation.delays(&mut self.shared.schedule, (self.at.adapter, cq_id), port);
        }
        if interrupts {
            cq.interrupt();
        }
        if !qp.is_management() {
            let counters = &mut self.port.counters;
            match tag.is_send {
                true => count(&mut counters.send_completions, 1),
                false => count(&mut counters.recv_completions, 1),
            }
            if interrupts {
                count(&mut counters.interrupts, 1);
                count(self.interrupts.get_mut(cq.vector)?, 1);
            }
        }
        Some(())
    }
}

impl Adapter {
    /// Queue pair `id` had a completion for a queue that is full, or has failed before.
    #[cold]
    pub(crate) fn lose_completion(&mut self, shared: &mut Shared, cq: Id, id: Id) -> Option<()> {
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
    #[inline(always)]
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

    #[inline(always)]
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
