// SPDX-License-Identifier: GPL-2.0

//! The send window of an RC queue pair: the requests that have been sent and have not completed.
//!
//! The responder answers a request in the same step that delivers it. That answer is kept here
//! until it has had the time to travel back. A request is named by its place in the send queue,
//! where 0 is the oldest.

use crate::{counters::PortCounters, qp::BySlot, receive::Answer, schedule::Time};
use kernel::prelude::*;
use rdma_provider::{QpAttrs, Status};

/// The RNR retry count that means no limit.
const RNR_RETRY_FOREVER: u8 = 7;

/// Decodes an RNR NAK's timer: 10, 20, 30, 40, 60, 80, 120... microseconds, with 0 coming last.
pub(crate) fn rnr_delay_ns(code: u8) -> Time {
    match code % 32 {
        0 => 10_000 << 16,
        1 => 10_000,
        code if code % 2 == 0 => 10_000 << (code / 2),
        code => 15_000 << (code / 2),
    }
}

/// Decodes the local ACK timeout. The code 0 means that there is none.
fn ack_timeout_ns(code: u8) -> Option<Time> {
    (code % 32 != 0).then(|| 4096 << (code % 32))
}

/// What has become of a request since it was last sent.
#[derive(Clone, Copy)]
pub(crate) enum Progress {
    /// The request or its answer was lost, or the responder discarded it.
    Unanswered,
    /// This answer is on its way back.
    Answered(Answer),
    /// The responder has accepted this READ, and the `read` hold keeps its data back.
    Held,
    /// The request completes with this status as soon as it is the oldest.
    Finished(Status),
}

#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub(crate) psn: u32,
    pub(crate) is_read: bool,
    pub(crate) progress: Progress,
    /// When the answer reaches the requester, or would have.
    pub(crate) answer_due: Time,
}

impl Sent {
    fn is_finished(&self) -> bool {
        matches!(self.progress, Progress::Finished(_))
    }

    fn awaits_answer(&self) -> bool {
        matches!(self.progress, Progress::Unanswered | Progress::Answered(_))
    }
}

/// Places in the send queue, with `answered <= next <= len`, and the retries that have been used.
#[derive(Default)]
struct Counts {
    /// How many requests have been sent at least once.
    len: u32,
    /// The request to send next. It is below `len` while the requester resends.
    next: u32,
    /// No request before this one has an answer on its way.
    answered: u32,
    retries: u8,
    rnr_retries: u8,
}

pub(crate) struct Window {
    slots: BySlot<Sent>,
    /// The slot of the oldest request.
    front: u32,
    counts: Counts,
    /// When the requester last went back, plus the time that an RNR NAK asked it to wait.
    resend_at: Time,
}

impl Window {
    pub(crate) fn new(capacity: u32) -> Result<Self> {
        let blank = Sent {
            psn: 0,
            is_read: false,
            progress: Progress::Unanswered,
            answer_due: 0,
        };
        Ok(Self {
            slots: BySlot::new(capacity, blank)?,
            front: 0,
            counts: Counts::default(),
            resend_at: 0,
        })
    }

    pub(crate) fn clear(&mut self) {
        (self.counts, self.resend_at) = (Counts::default(), 0);
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.counts.len == 0
    }

    pub(crate) fn resend_at(&self) -> Time {
        self.resend_at
    }

    fn at(&mut self, place: u32) -> &mut Sent {
        self.slots.at(self.front.wrapping_add(place))
    }

    /// The request at `place`, if it has been sent before.
    pub(crate) fn get(&mut self, place: u32) -> Option<Sent> {
        (place < self.counts.len).then(|| *self.at(place))
    }

    /// The place of the request to send next. Nothing is sent behind a request that has failed.
    pub(crate) fn next_to_send(&mut self) -> Option<u32> {
        while let Some(sent) = self.get(self.counts.next) {
            match sent.progress {
                Progress::Finished(Status::Success) => self.counts.next += 1,
                Progress::Finished(_) => return None,
                _ => break,
            }
        }
        Some(self.counts.next)
    }

    /// Notes that the request which [`Window::next_to_send`] named has been sent.
    pub(crate) fn record(&mut self, sent: Sent) {
        let place = self.counts.next;
        *self.at(place) = sent;
        self.counts.len = self.counts.len.max(place + 1);
        match sent.progress {
            Progress::Finished(status) => self.fail(place, status),
            _ => self.counts.next += 1,
        }
    }

    /// How many READs before `place` have yet to get their data.
    pub(crate) fn reads_before(&mut self, place: u32) -> u8 {
        let is_open = |sent: &Sent| sent.is_read && !sent.is_finished();
        (0..place).filter(|&it| is_open(self.at(it))).count() as u8
    }

    /// Takes the oldest request out if it has finished, and returns its status.
    pub(crate) fn take_finished(&mut self) -> Option<Status> {
        let Progress::Finished(status) = self.get(0)?.progress else {
            return None;
        };
        self.front = self.front.wrapping_add(1);
        let counts = &mut self.counts;
        for place in [&mut counts.len, &mut counts.next, &mut counts.answered] {
            *place = place.saturating_sub(1);
        }
        Some(status)
    }

    /// Goes back for the data of the oldest request, if that is a READ which was held. The
    /// responder answers it as it does any READ that is repeated.
    pub(crate) fn release_read(&mut self, now: Time) {
        if self.counts.next != 0 && matches!(self.at(0).progress, Progress::Held) {
            self.go_back(now);
        }
    }

    /// The first answer that is on its way, and the place of its request.
    fn next_answer(&mut self) -> Option<(u32, Answer)> {
        while self.counts.answered < self.counts.next {
            let place = self.counts.answered;
            if let Progress::Answered(answer) = self.at(place).progress {
                return Some((place, answer));
            }
            self.counts.answered += 1;
        }
        None
    }

    /// The oldest request before `end` that waits for an answer.
    fn first_waiting(&mut self, end: u32) -> Option<u32> {
        (0..end).find(|&place| self.at(place).awaits_answer())
    }

    /// When the next answer arrives or, if none is on its way, when the ACK timeout expires. The
    /// timeout counts from when an answer was due, so that latency alone never causes a retry.
    pub(crate) fn next_event(&mut self, attrs: &QpAttrs) -> Option<Time> {
        if let Some((place, _)) = self.next_answer() {
            return Some(self.at(place).answer_due);
        }
        let place = self.first_waiting(self.counts.next)?;
        Some(self.at(place).answer_due + ack_timeout_ns(attrs.timeout)?)
    }

    /// Acts on the answer or the timeout whose time [`Window::next_event`] gave.
    pub(crate) fn take_event(&mut self, attrs: &QpAttrs, counters: &mut PortCounters, now: Time) {
        let Some((place, answer)) = self.next_answer() else {
            counters.ack_timeouts += 1;
            return self.retry(attrs, counters, now);
        };
        // A NAK acknowledges the requests before the one that it names.
        let named = match answer {
            Answer::OutOfSequence(psn) => (0..place).find(|&it| self.at(it).psn == psn),
            _ => Some(place),
        };
        self.acknowledge_before(named.unwrap_or(0));
        match answer {
            Answer::Ack => {
                self.succeed(place);
                // An earlier READ that still waits has lost its response: an implied NAK.
                if self.first_waiting(place).is_some() {
                    self.retry(attrs, counters, now);
                }
            }
            Answer::OutOfSequence(_) => self.retry(attrs, counters, now),
            Answer::NotReady(timer) => {
                counters.rnr_naks_received += 1;
                let used = self.counts.rnr_retries.saturating_add(1);
                self.counts.rnr_retries = used;
                if attrs.rnr_retry == RNR_RETRY_FOREVER || used <= attrs.rnr_retry {
                    self.go_back(now + rnr_delay_ns(timer));
                } else {
                    counters.rnr_retry_exceeded += 1;
                    self.fail(place, Status::RnrRetryExceeded);
                }
            }
            Answer::Failed(status) => self.fail(place, status),
        }
    }

    /// ACKs are cumulative, but a READ finishes only with its own response, which has the data.
    fn acknowledge_before(&mut self, end: u32) {
        for place in 0..end {
            let sent = self.at(place);
            if sent.awaits_answer() && !sent.is_read {
                self.succeed(place);
            }
        }
    }

    fn succeed(&mut self, place: u32) {
        self.at(place).progress = Progress::Finished(Status::Success);
        (self.counts.retries, self.counts.rnr_retries) = (0, 0);
    }

    /// Ends the window with the request at `place`. Those behind it will be flushed.
    fn fail(&mut self, place: u32, status: Status) {
        self.at(place).progress = Progress::Finished(status);
        let counts = &mut self.counts;
        (counts.len, counts.next) = (place + 1, place);
        counts.answered = counts.answered.min(place);
    }

    /// Uses up a retry and goes back. With none left, the oldest request that waits fails.
    fn retry(&mut self, attrs: &QpAttrs, counters: &mut PortCounters, now: Time) {
        if self.counts.retries < attrs.retry_cnt {
            self.counts.retries += 1;
            self.go_back(now);
        } else if let Some(place) = self.first_waiting(self.counts.next) {
            counters.retry_exceeded += 1;
            self.fail(place, Status::RetryExceeded);
        }
    }

    /// Has every request that has not finished sent again, from `time` on.
    fn go_back(&mut self, time: Time) {
        (self.counts.next, self.counts.answered, self.resend_at) = (0, 0, time);
    }
}
