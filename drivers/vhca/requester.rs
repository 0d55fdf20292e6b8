// SPDX-License-Identifier: GPL-2.0

//! The RC requester: what it sends next, and when it waits.
//!
//! A plain SEND that is acknowledged at once, with no other request outstanding, completes in
//! `transmit`. Every other request passes through the send `window`. The requester sends on without
//! waiting for answers, and its requests complete in the order of posting.

use crate::{
    capture::{Ask, Message},
    faults::{Action, Kind},
    qp::{Sends, Work},
    receive::Answer,
    responder::{Request, Transfer},
    schedule::QpRef,
    state::State,
    transmit::{Attempt, Outcome},
    window::{Progress, Sent},
    wire::MAX_MESSAGE,
};

impl State {
    /// Takes one step on an RC queue, and adds the `bytes` that it moved. Returns nothing if the
    /// queue has to wait for a post or a release.
    #[cold]
    #[inline(never)]
    pub(crate) fn serve_window(
        &mut self,
        at: QpRef,
        sends: &mut Sends,
        bytes: &mut usize,
    ) -> Option<Outcome> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        if matches!(sends.front()?.work, Work::Register | Work::Invalidate) {
            let status = adapter.change_region(&mut self.shared, at.qp, sends)?;
            return Some(Outcome::Finished(status));
        }
        let qp = adapter.qps.get_mut(at.qp)?;
        if let Some(status) = qp.window.take_finished() {
            return Some(Outcome::Finished(status));
        }
        let port = adapter.ports.get_mut(qp.port_index())?;
        let (now, holds_reads) = (self.shared.schedule.now(), port.faults.holds(Kind::Read));
        if !holds_reads {
            qp.window.release_read(now);
        }
        let event = qp.window.next_event(&qp.attrs);
        if event.is_some_and(|time| time <= now) {
            qp.window.take_event(&qp.attrs, &mut port.counters, now);
            return Some(Outcome::Unfinished);
        }

        let next = qp.window.next_to_send().and_then(|place| {
            let note = sends.notes_at(place)?;
            let may_go = match note.work {
                // These are carried out above, when they are the oldest.
                Work::Register | Work::Invalidate => false,
                _ if note.fence => qp.window.reads_before(place) == 0,
                Work::Read => qp.window.reads_before(place) < qp.attrs.max_rd_atomic,
                _ => true,
            };
            let resent = qp.window.resend_at() + self.shared.latency_ns;
            may_go.then_some((place, note.due.max(resent)))
        });
        match next {
            Some((place, arrival)) if arrival <= now => {
                let len = sends.payload_at(place).map_or(0, |payload| payload.len());
                match self.await_links(at, sends.notes_at(place)?, len, arrival) {
                    Some(time) => Some(Outcome::Until(event.map_or(time, |it| it.min(time)))),
                    None => self.send_request(at, sends, place, holds_reads, bytes),
                }
            }
            _ => {
                let arrival = next.map(|(_, arrival)| arrival);
                event.into_iter().chain(arrival).min().map(Outcome::Until)
            }
        }
    }

    /// Sends the request at `place`, for the first time or again.
    fn send_request(
        &mut self,
        at: QpRef,
        sends: &Sends,
        place: u32,
        holds_reads: bool,
        bytes: &mut usize,
    ) -> Option<Outcome> {
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        let earlier = qp.window.get(place);
        let attempt = Attempt {
            psn: earlier.map_or(qp.attrs.sq_psn, |sent| sent.psn),
            is_first: earlier.is_none(),
        };
        let is_read = sends.notes_at(place)?.work == Work::Read;
        let late = (is_read && holds_reads).then(|| qp.window.reads_before(place));

        let mut progress = self.carry_out(at, sends, place, attempt, late, bytes)?;
        if late.is_some() && matches!(progress, Progress::Answered(Answer::Ack)) {
            progress = Progress::Held;
            if !earlier.is_some_and(|sent| matches!(sent.progress, Progress::Held)) {
                let adapter = self.adapters.get_mut(at.adapter)?;
                let port = adapter.qps.get(at.qp)?.port_index();
                (adapter.ports.get_mut(port)?.faults).strikes(Action::Hold, Kind::Read);
            }
        }
        self.await_answer(at, attempt.psn, is_read, progress)
    }

    /// Puts the request that has just been sent in the window.
    #[cold]
    #[inline(never)]
    pub(crate) fn await_answer(
        &mut self,
        at: QpRef,
        psn: u32,
        is_read: bool,
        progress: Progress,
    ) -> Option<Outcome> {
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        qp.window.record(Sent {
            psn,
            is_read,
            progress,
            answer_due: self.shared.schedule.now() + self.shared.latency_ns,
        });
        Some(Outcome::Unfinished)
    }

    /// Makes one `attempt` at the request at `place`. For a READ that is to get no data yet, `late`
    /// is the number of READs that are outstanding before it.
    fn carry_out(
        &mut self,
        at: QpRef,
        sends: &Sends,
        place: u32,
        attempt: Attempt,
        late: Option<u8>,
        bytes: &mut usize,
    ) -> Option<Progress> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let (note, limit) = (sends.notes_at(place)?, MAX_MESSAGE as usize);
        let payload = match adapter.payload(&mut self.shared, at.qp, limit, sends, place) {
            Ok(payload) => payload,
            Err(status) => return Some(Progress::Finished(status)),
        };
        *bytes += payload.len();
        let (transfer, ask): (_, fn(_) -> _) = match (note.work, late) {
            (Work::Write, _) => (Transfer::Write(&payload), Ask::Write),
            (Work::Read, Some(reads_before)) => {
                (Transfer::LateRead { reads_before }, Ask::LateRead)
            }
            (Work::Read, None) => (Transfer::Read(sends, place), Ask::Read),
            _ => return self.send_message(at, note, attempt, &payload),
        };
        let request = Request {
            transfer,
            remote: sends.remote_at(place)?,
            len: payload.len(),
        };
        let message = Message {
            ask: ask(request.remote),
            payload: &payload,
        };
        self.send_connected(
            at,
            note,
            attempt,
            message,
            |peer, shared, port, header, packets| {
                peer.respond(shared, port, header, packets, &request)
            },
        )
    }
}
