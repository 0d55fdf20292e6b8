// SPDX-License-Identifier: GPL-2.0

//! The requesting half of RDMA READ and WRITE, and the order that a delayed READ leaves.
//!
//! A READ that is held reaches the peer in its turn, but the peer's memory is read only when it is
//! let go. Later requests are carried out meanwhile, up to the first that has a fence. They still
//! complete in order.

use crate::{
    capture::{Ask, Message},
    faults::{Action, Kind},
    options::MAX_READS,
    qp::{Note, Sends, Work},
    responder::{Request, Transfer},
    schedule::QpRef,
    state::State,
    transmit::{Attempts, Outcome},
    wire::MAX_MESSAGE,
};
use rdma_provider::Status;

/// The requests at the front of a send queue that have reached the peer, but have not completed.
#[derive(Default)]
pub(crate) struct Started {
    pub(crate) count: u32,
    /// How many of them are READs, and the sequence numbers of those.
    reads: u8,
    psns: [u32; MAX_READS as usize],
    /// The last of them has failed.
    failure: Option<Status>,
}

impl State {
    /// Takes one step on an RC queue whose front is more than a plain send, and adds the `bytes`
    /// that it moved. Returns nothing if the queue has to wait for a post or a release.
    #[cold]
    pub(crate) fn serve_rdma(
        &mut self,
        at: QpRef,
        sends: &mut Sends,
        bytes: &mut usize,
    ) -> Option<Outcome> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let work = sends.front()?.work;
        if matches!(work, Work::Register | Work::Invalidate) {
            let status = adapter.change_region(&mut self.shared, at.qp, sends)?;
            return Some(Outcome::Finished(status));
        }
        let qp = adapter.qps.get_mut(at.qp)?;
        let held = adapter.ports.get(qp.port_index())?.faults.holds(Kind::Read);
        let started = &mut qp.started;
        if started.count == 0 {
            return match work == Work::Read && held {
                true => self.start_next(at, sends, bytes),
                false => self.carry_out(at, sends, 0, false, bytes),
            };
        }
        let failure = started.failure.filter(|_| started.count == 1);
        if work != Work::Read || failure.is_some() {
            started.count -= 1;
            return Some(Outcome::Finished(failure.unwrap_or(Status::Success)));
        }
        match held {
            true => self.start_next(at, sends, bytes),
            false => self.finish_read(at, sends, bytes),
        }
    }

    /// Sends the first request that has not been started, unless it must not overtake a READ.
    fn start_next(&mut self, at: QpRef, sends: &Sends, bytes: &mut usize) -> Option<Outcome> {
        let qp = self.adapters.get(at.adapter)?.qps.get(at.qp)?;
        let (place, psn) = (qp.started.count, qp.attrs.sq_psn);
        let &Note {
            work, fence, due, ..
        } = sends.notes_at(place)?;
        let waits = match work {
            Work::Register | Work::Invalidate => true,
            Work::Read if qp.started.reads >= qp.attrs.max_rd_atomic => true,
            _ => fence,
        };
        if qp.started.failure.is_some() || (waits && place != 0) {
            return None;
        }
        if !self.shared.schedule.has_come(due) {
            return Some(Outcome::Wait(due - self.shared.schedule.now()));
        }
        let status = match self.carry_out(at, sends, place, true, bytes)? {
            Outcome::Finished(status) => status,
            unfinished => return Some(unfinished),
        };

        let adapter = self.adapters.get_mut(at.adapter)?;
        let qp = adapter.qps.get_mut(at.qp)?;
        qp.attempts = Attempts::default();
        qp.started.count += 1;
        if status != Status::Success {
            qp.started.failure = Some(status);
        } else if work == Work::Read {
            *qp.started.psns.get_mut(usize::from(qp.started.reads))? = psn;
            qp.started.reads += 1;
            let faults = &mut adapter.ports.get_mut(qp.port_index())?.faults;
            faults.strikes(Action::Hold, Kind::Read);
        }
        Some(Outcome::Started)
    }

    /// Gets the data of the READ at the front, in the way that a lost answer is got: by repeating
    /// the request with its old sequence number.
    fn finish_read(&mut self, at: QpRef, sends: &Sends, bytes: &mut usize) -> Option<Outcome> {
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        let next_psn = core::mem::replace(&mut qp.attrs.sq_psn, qp.started.psns[0]);
        let outcome = self.carry_out(at, sends, 0, false, bytes);
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        qp.attrs.sq_psn = next_psn;
        if let Some(Outcome::Finished(_)) = outcome {
            qp.started.psns.rotate_left(1);
            qp.started.reads -= 1;
            qp.started.count -= 1;
        }
        outcome
    }

    /// Makes one attempt at the request at `place`. A READ that is `late` gets no data.
    fn carry_out(
        &mut self,
        at: QpRef,
        sends: &Sends,
        place: u32,
        late: bool,
        bytes: &mut usize,
    ) -> Option<Outcome> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let reads_before = adapter.qps.get(at.qp)?.started.reads;
        let (note, limit) = (sends.notes_at(place)?, MAX_MESSAGE as usize);
        let payload = match adapter.payload(&mut self.shared, at.qp, limit, sends, place) {
            Ok(payload) => payload,
            Err(status) => return Some(Outcome::Finished(status)),
        };
        *bytes += payload.len();
        let (transfer, ask): (_, fn(_) -> _) = match note.work {
            Work::Write => (Transfer::Write(&payload), Ask::Write),
            Work::Read if late => (Transfer::LateRead { reads_before }, Ask::LateRead),
            Work::Read => (Transfer::Read(sends), Ask::Read),
            _ => return self.send_message(at, note, &payload),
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
        self.send_connected(at, note, message, |peer, shared, port, header, packets| {
            peer.respond(shared, port, header, packets, &request)
        })
    }
}
