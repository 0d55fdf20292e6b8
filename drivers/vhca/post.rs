// SPDX-License-Identifier: GPL-2.0

//! Posting work requests, and what may be posted in each state.

use crate::{
    adapter::Adapter,
    ah::Claim,
    fabric::Shared,
    faults::Verb,
    offload::{Checksums, Template},
    qp::{Note, Qp, Work},
    violation::Violation,
};
use kernel::prelude::*;
use rdma_provider::{Id, Operation, PostError, QpState, RecvList, RecvQueue, SendList};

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

    /// What the verb returns. A violation is first given to `count`.
    fn error(self, count: impl FnOnce(Violation) -> Error) -> Error {
        match self {
            Self::Fault => ENOMEM,
            Self::Misuse(kind) => count(kind),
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
    let mut count = 0;
    while !list.is_empty() {
        if refused() {
            return (count, Err(Stop::Fault));
        }
        if let Err(error) = queue.push(list) {
            return (count, Err(Stop::of_queue(error, Violation::RecvQueueFull)));
        }
        count += 1;
    }
    (count, Ok(()))
}

impl Qp {
    /// Queues the next request of `list`, which is not a plain send.
    #[cold]
    fn push_unusual(&mut self, list: &mut SendList<'_>, mut note: Note) -> Result<(), Stop> {
        let details = list.details().ok_or(Stop::Misuse(Violation::BadRequest))?;
        if details.checksum && self.checksums == Checksums::Unsupported {
            return Err(Stop::Misuse(Violation::BadOffload));
        }
        (note.checksum, note.fence) = (details.checksum, details.fence);
        let mut template = None;
        note.work = match details.operation {
            Operation::Send if details.checksum => Work::Checksummed,
            Operation::Send => Work::PlainSend,
            Operation::LargeSend(large) => {
                let large = large.filter(|_| self.templates.is_some());
                template = large.and_then(Template::new);
                template.ok_or(Stop::Misuse(Violation::BadOffload))?;
                Work::Segmented
            }
            Operation::Write => Work::Write,
            Operation::Read if self.attrs.max_rd_atomic != 0 => Work::Read,
            Operation::Register => Work::Register,
            Operation::Invalidate => Work::Invalidate,
            Operation::Read | Operation::Other => return Err(Stop::Misuse(Violation::BadRequest)),
        };

        let sends = (self.sends.as_mut()).ok_or(Stop::Misuse(Violation::BadRequest))?;
        (sends.push(list, note))
            .map_err(|error| Stop::of_queue(error, Violation::SendQueueFull))?;
        if let Some((template, templates)) = template.zip(self.templates.as_mut()) {
            *templates.at(sends.last_position()) = template;
        }
        Ok(())
    }
}

impl Adapter {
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
            0 => 0,
            latency => shared.schedule.now().saturating_add(latency),
        };
        let is_consumers = !qp.is_management();
        let (mut requests, mut signaled, mut entries) = (0, 0, 0);
        let result = loop {
            let Some(request) = list.peek() else {
                break Ok(());
            };
            if is_consumers && self.refused.strikes(Verb::PostSend) {
                break Err(Stop::Fault);
            }
            let mut note = Note {
                due,
                signaled: request.signaled || qp.signals_all,
                solicited: request.solicited,
                datagram: request.datagram.unwrap_or_default(),
                claim: Claim::default(),
                checksum: false,
                fence: false,
                work: Work::PlainSend,
            };
            // A request that will only be flushed is never looked at. Drain markers rely on that.
            let is_live = qp.attrs.state != QpState::Error;
            if let Some(datagram) = request.datagram.filter(|_| is_live) {
                match self.ahs.claim(datagram.ah, qp.pd) {
                    Some(claim) => note.claim = claim,
                    None => break Err(Stop::Misuse(Violation::DeadAh)),
                }
            }
            let pushed = match &mut qp.sends {
                Some(sends) if request.plain_send || !is_live => (sends.push(list, note))
                    .map_err(|error| Stop::of_queue(error, Violation::SendQueueFull)),
                _ => qp.push_unusual(list, note).inspect(|()| {
                    let port = self.ports.get_mut(qp.port_index());
                    if let Some(port) = port.filter(|_| request.inline) {
                        port.counters.send_wrs_inline += 1;
                    }
                }),
            };
            if pushed.is_err() {
                self.ahs.release(note.claim);
                break pushed;
            }
            requests += 1;
            signaled += u64::from(note.signaled);
            entries += u64::from(request.entries);
        };

        shared
            .schedule
            .add(&mut qp.turn, at, if flushing { 0 } else { due });
        if is_consumers {
            let counters = &mut self.ports.get_mut(qp.port_index()).ok_or(EINVAL)?.counters;
            counters.send_doorbells += 1;
            counters.send_wrs += requests;
            counters.send_wrs_signaled += signaled;
            counters.send_sges += entries;
        }
        result.map_err(|stop| stop.error(|kind| self.qp_violation(shared, kind, id)))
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
        let (count, result) = match (&mut qp.receives, qp.attrs.state) {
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
            counters.recv_wrs += count;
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
        let (count, result) =
            push_receives(queue, list, || self.refused.strikes(Verb::PostSrqRecv));
        let counters = &mut self.port(1)?.counters;
        counters.recv_doorbells += 1;
        counters.recv_wrs += count;
        result.map_err(|stop| stop.error(|kind| self.violation(shared, kind, fmt!("SRQ {}", id))))
    }
}
