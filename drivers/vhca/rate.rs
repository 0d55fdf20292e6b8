// SPDX-License-Identifier: GPL-2.0

//! Ports with a limited rate.
//!
//! A message books its time on the sender's link and on the receiver's, and arrives when it has
//! crossed both. Each queue pair has one booking at a time, so those that share a link take turns.

use crate::{
    qp::Note,
    schedule::{QpRef, Time},
    state::State,
};
use rdma_provider::QpKind;

/// One direction of a port's link.
#[derive(Default)]
pub(crate) struct Link {
    free_at: Time,
}

impl Link {
    /// Books `len` bytes from `start` on, and returns when they have passed. A rate of 0 is no
    /// limit.
    fn book(&mut self, start: Time, len: usize, rate_mbps: u32) -> Time {
        let Some(duration) = (len as Time * 8000).checked_div(rate_mbps.into()) else {
            return start;
        };
        self.free_at = self.free_at.max(start) + duration;
        self.free_at
    }
}

impl State {
    /// The time until which the queue pair's next message, of `len` bytes, must wait for its links,
    /// or `None` if it may go now. It has been ready since `start`.
    #[inline(always)]
    pub(crate) fn await_links(
        &mut self,
        at: QpRef,
        note: &Note,
        len: usize,
        start: Time,
    ) -> Option<Time> {
        match self.shared.has_rates {
            true => self.book_links(at, note, len, start),
            false => None,
        }
    }

    #[cold]
    #[inline(never)]
    fn book_links(&mut self, at: QpRef, note: &Note, len: usize, start: Time) -> Option<Time> {
        let adapter = self.adapters.get_mut(at.adapter)?;
        let qp = adapter
            .qps
            .get_mut(at.qp)
            .filter(|qp| !qp.is_management())?;
        let arrival = match qp.booked_until.take() {
            Some(arrival) => arrival,
            None => {
                let lid = match qp.kind {
                    QpKind::Rc => qp.attrs.path.dlid,
                    _ => adapter.ahs.address(note.target.claim)?.dlid,
                };
                // A booking may start in the past, so that a late engine does not lower the rate.
                let start = start.max(qp.sent_until);
                let own = adapter.ports.get_mut(qp.port_index())?;
                let left_at = own.outgoing.book(start, len, own.rate_mbps);
                let mut ports = self.adapters.iter_mut().flat_map(|it| it.ports.iter_mut());
                let far = ports.find(|port| port.agent.info.lid() == lid);
                let entered_at = far.map(|far| far.incoming.book(start, len, far.rate_mbps));
                left_at.max(entered_at.unwrap_or(0))
            }
        };
        let qp = self.adapters.get_mut(at.adapter)?.qps.get_mut(at.qp)?;
        qp.sent_until = arrival;
        qp.booked_until = (!self.shared.schedule.has_come(arrival)).then_some(arrival);
        qp.booked_until
    }
}
