// SPDX-License-Identifier: GPL-2.0

//! Posting work requests, and what may be posted in each state.

use crate::{
    adapter::Adapter,
    ah::AddressHandles,
    counters::count,
    faults::Verb,
    offload::Template,
    qp::{Note, Qp, Target, Work},
    schedule::Time,
    state::Shared,
    violation::Violation,
};
use kernel::prelude::*;
use rdma_provider::{
    Id, Operation, PostError, QpKind, QpState, RecvList, RecvQueue, SendList, SendRequest,
};

/// Why a chain of requests was not queued to its end.
enum Stop {
    /// A test asked for it.
    Fault,
    Misuse(Violation),
}

impl Stop {
    fn of_queue(error: PostError, full: Violation) -> Self {
        Self::Misuse(match error {
            PostError::Full => full,
            PostError::TooManyEntries => Violation::TooManySges,
            PostError::InlineTooLong => Violation::OversizedInline,
            PostError::NoInline | PostError::Foreign => Violation::BadRequest,
        })
    }

    /// What the verb returns. A violation is first given to `record`.
    fn error(self, record: impl FnOnce(Violation) -> Error) -> Error {
        match self {
            Self::Fault => ENOMEM,
            Self::Misuse(kind) => record(kind),
        }
    }
}

/// Queues `list` up to the first request that is `refused`, and says how many it got to.
#[inline]
fn push_receives(
    queue: &mut RecvQueue,
    list: &mut RecvList<'_>,
    mut refused: impl FnMut() -> bool,
) -> (u64, Result<(), Stop>) {
    let mut pushed = 0;
    while !list.is_empty() {
        if refused() {
            return (pushed, Err(Stop::Fault));
        }
        if let Err(error) = queue.push(list) {
            return (pushed, Err(Stop::of_queue(error, Violation::RecvQueueFull)));
        }
        count(&mut pushed, 1);
    }
    (pushed, Ok(()))
}

impl Qp {
    /// Notes what the next request of `list` is to do, which is not a plain send.
    #[cold]
    fn examine(&mut self, list: &SendList<'_>, note: &mut Note) -> Result<(), Violation> {
        let details = list.details().ok_or(Violation::BadRequest)?;
        if details.checksum && !self.has_checksums {
            return Err(Violation::BadOffload);
        }
        (note.checksum, note.fence) = (details.checksum, details.fence);
        note.work = match details.operation {
            Operation::Send if details.checksum => Work::Checksummed,
            Operation::Send => Work::PlainSend,
            Operation::LargeSend(large) => {
                let template = large.and_then(Template::new).ok_or(Violation::BadOffload)?;
                let templates = self.templates.as_mut().ok_or(Violation::BadOffload)?;
                // In a full queue that slot is still another request's, and this one is refused.
                let position = self.sends.as_ref().and_then(|sends| sends.free_position());
                if let Some(position) = position {
                    *templates.at(position) = template;
                }
                Work::Segmented
            }
            Operation::Write => Work::Write,
            Operation::Read if self.attrs.max_rd_atomic != 0 => Work::Read,
            Operation::Register => Work::Register,
            Operation::Invalidate => Work::Invalidate,
            Operation::Read | Operation::Other => return Err(Violation::BadRequest),
        };
        Ok(())
    }

    /// Queues the next `request` of `list`, which is to be carried out at the time `due`.
    #[inline(always)]
    fn push_send(
        &mut self,
        ahs: &mut AddressHandles,
        list: &mut SendList<'_>,
        request: SendRequest,
        due: Time,
    ) -> Result<(), Stop> {
        let note = Note {
            due,
            signaled: request.signaled || self.signals_all,
            solicited: request.solicited,
            ..Note::default()
        };
        match request.plain_send && self.kind == QpKind::Rc {
            true => self.push_noted(list, note),
            false => self.push_described(ahs, list, request.plain_send, note),
        }
    }

    /// The same for a request that has more to be noted: a destination, or other work.
    #[inline(never)]
    fn push_described(
        &mut self,
        ahs: &mut AddressHandles,
        list: &mut SendList<'_>,
        is_plain: bool,
        mut note: Note,
    ) -> Result<(), Stop> {
        // A request that will only be flushed is never looked at. Drain markers rely on that.
        let is_live = self.attrs.state != QpState::Error;
        if let Some(datagram) = list.datagram().filter(|_| is_live) {
            note.target = Target {
                claim: (ahs.claim(datagram.ah, self.pd)).ok_or(Stop::Misuse(Violation::DeadAh))?,
                qpn: datagram.qpn,
                qkey: datagram.qkey,
                pkey_index: datagram.pkey_index,
            };
        }
        let examined = match is_plain || !is_live {
            true => Ok(()),
            false => self.examine(list, &mut note).map_err(Stop::Misuse),
        };
        (examined.and_then(|()| self.push_noted(list, note)))
            .inspect_err(|_| ahs.release(note.target.claim))
    }

    #[inline(always)]
    fn push_noted(&mut self, list: &mut SendList<'_>, note: Note) -> Result<(), Stop> {
        let sends = (self.sends.as_mut()).ok_or(Stop::Misuse(Violation::BadRequest))?;
        (sends.push(list, note)).map_err(|error| Stop::of_queue(error, Violation::SendQueueFull))
    }
}

impl Adapter {
    #[inline(always)]
    pub(crate) fn post_send(
        &mut self,
        shared: &mut Shared,
        id: Id,
        list: &mut SendList<'_>,
    ) -> Result {
        let at = self.qp_ref(id);
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        let flushing = match qp.attrs.state {
            QpState::Rts => false,
            QpState::Error | QpState::Sqe => true,
            _ => return Err(self.qp_violation(shared, Violation::SendBeforeRts, id)),
        };
        let due = match shared.latency_ns {
            0 if !shared.has_rates => 0,
            latency => shared.schedule.now().saturating_add(latency),
        };
        (shared.schedule).add(&mut qp.turn, at, if flushing { 0 } else { due });
        let counters = &mut self.ports.get_mut(qp.port_index()).ok_or(EINVAL)?.counters;
        if !qp.is_management() {
            count(&mut counters.send_doorbells, 1);
        }
        while let Some(request) = list.peek() {
            if !qp.is_management() && self.refused.strikes(Verb::PostSend) {
                return Err(ENOMEM);
            }
            if let Err(stop) = qp.push_send(&mut self.ahs, list, request, due) {
                return Err(stop.error(|kind| self.qp_violation(shared, kind, id)));
            }
            if !qp.is_management() {
                count(&mut counters.send_wrs, 1);
                count(
                    &mut counters.send_wrs_signaled,
                    (request.signaled || qp.signals_all).into(),
                );
                count(&mut counters.send_sges, request.entries.into());
                if !request.plain_send {
                    count(&mut counters.send_wrs_inline, request.inline.into());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn post_recv(
        &mut self,
        shared: &mut Shared,
        id: Id,
        list: &mut RecvList<'_>,
    ) -> Result {
        let at = self.qp_ref(id);
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        let is_consumers = !qp.is_management();
        let (pushed, result) = match (&mut qp.receives, qp.attrs.state) {
            (None, _) => (0, Err(Stop::Misuse(Violation::RecvOnSrqQp))),
            (_, QpState::Reset) => (0, Err(Stop::Misuse(Violation::RecvInReset))),
            (Some(queue), _) => push_receives(queue, list, || {
                is_consumers && self.refused.strikes(Verb::PostRecv)
            }),
        };
        if qp.attrs.state == QpState::Error {
            shared.schedule.add(&mut qp.turn, at, 0);
        }
        if is_consumers {
            let counters = &mut self.ports.get_mut(qp.port_index()).ok_or(EINVAL)?.counters;
            counters.recv_doorbells += 1;
            counters.recv_wrs += pushed;
        }
        result.map_err(|stop| stop.error(|kind| self.qp_violation(shared, kind, id)))
    }

    pub(crate) fn post_srq_recv(
        &mut self,
        shared: &mut Shared,
        id: Id,
        list: &mut RecvList<'_>,
    ) -> Result {
        let queue = &mut self.srqs.get_mut(id).ok_or(EINVAL)?.queue;
        let (pushed, result) =
            push_receives(queue, list, || self.refused.strikes(Verb::PostSrqRecv));
        let counters = &mut self.port(1)?.counters;
        counters.recv_doorbells += 1;
        counters.recv_wrs += pushed;
        result.map_err(|stop| stop.error(|kind| self.violation(shared, kind, fmt!("SRQ {}", id))))
    }
}
