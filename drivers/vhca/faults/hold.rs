// SPDX-License-Identifier: GPL-2.0

//! Holding back completions and events, and letting them go.
//!
//! A held completion is in its queue like any other, but a poll passes over it.

use super::{Action, Kind, Once, PortFaults};
use crate::{
    adapter::Adapter,
    cq::{Cq, Tag},
    qp::Qp,
    state::Shared,
};
use rdma_provider::{Id, QpEvent, QpKind};
use subnet::faults::{Named, Set, COMPLETIONS};

impl Qp {
    /// The kind of its sends, unless it is the MAD layer's.
    #[inline]
    pub(crate) fn send_kind(&self) -> Option<Kind> {
        match self.kind {
            QpKind::Ud => Some(Kind::Ud),
            QpKind::Rc => Some(Kind::Rc),
            QpKind::Smi | QpKind::Gsi => None,
        }
    }

    /// The kind of its completions. Of the MAD layer's, only those of QP1's sends have one.
    fn completion_kind(&self, is_send: bool) -> Option<Kind> {
        if self.kind == QpKind::Gsi {
            return is_send.then_some(Kind::GsiSendWc);
        }
        Some(match (self.send_kind()?, is_send) {
            (Kind::Ud, true) => Kind::UdSendWc,
            (Kind::Ud, false) => Kind::UdRecvWc,
            (_, true) => Kind::RcSendWc,
            (_, false) => Kind::RcRecvWc,
        })
    }
}

impl PortFaults {
    /// Says whether the completion that was just written to `cq` is held, and so cannot interrupt.
    #[inline(always)]
    pub(crate) fn holds_completion(&mut self, qp: &Qp, cq: &mut Cq, is_send: bool) -> bool {
        let may_hold = self.rules(Action::Hold).has_any(COMPLETIONS) || cq.late != 0;
        may_hold && self.hold_completion(qp, cq, is_send) == Some(true)
    }

    #[cold]
    fn hold_completion(&mut self, qp: &Qp, cq: &mut Cq, is_send: bool) -> Option<bool> {
        let kind = qp.completion_kind(is_send)?;
        let may_be_late = kind != Kind::GsiSendWc && cq.armed.is_none();
        if may_be_late && (self.strikes(Action::Hold, Kind::UnarmedWc) || cq.late != 0) {
            cq.late += 1;
        }
        Some(self.strikes(Action::Hold, kind))
    }
}

impl Adapter {
    /// A completion's port and kind, if it has a kind.
    fn classify(&self, tag: Tag) -> Option<(usize, Kind)> {
        let qp = self.qps.get(tag.qp)?;
        Some((qp.port_index(), qp.completion_kind(tag.is_send)?))
    }

    /// The place in `cq` of the first completion that can be polled, while some cannot.
    #[cold]
    pub(crate) fn first_visible(&self, cq: Id) -> Option<usize> {
        let cq = self.cqs.get(cq).filter(|cq| !cq.failed)?;
        let is_held = |(port, kind): (usize, Kind)| {
            (self.ports.get(port)).is_some_and(|port| port.faults.holds(kind))
        };
        let tags = cq.queue.tags();
        let early = tags.len().saturating_sub(cq.late);
        tags.take(early)
            .position(|tag| !self.classify(tag).is_some_and(is_held))
    }

    /// Follows a write to the `hold` of port `index`, which has set the `stopped` kinds to 0.
    pub(super) fn holds_changed(&mut self, shared: &mut Shared, index: usize, stopped: Set) {
        self.holds_completions =
            (self.ports.iter()).any(|port| port.faults.rules(Action::Hold).has_any(COMPLETIONS));
        for id in self.cqs.ids() {
            self.release_completions(id, index, stopped);
        }
        for id in self.qps.ids() {
            self.release_qp(shared, id, index, stopped);
        }
    }

    fn release_completions(&mut self, id: Id, index: usize, stopped: Set) -> Option<()> {
        let is_released = |(port, kind): (usize, Kind)| port == index && kind.is_in(stopped);
        let cq = self.cqs.get(id).filter(|cq| !cq.failed)?;
        let released = (cq.queue.tags()).any(|tag| self.classify(tag).is_some_and(is_released));
        let cq = self.cqs.get_mut(id)?;
        if Kind::UnarmedWc.is_in(stopped) {
            cq.late = 0;
        }
        if released && cq.notify(true) {
            self.ports.get_mut(index)?.counters.interrupts += 1;
            *self.interrupts.get_mut(cq.vector)? += 1;
        }
        Some(())
    }

    fn release_qp(
        &mut self,
        shared: &mut Shared,
        id: Id,
        index: usize,
        stopped: Set,
    ) -> Option<()> {
        let at = self.qp_ref(id);
        let qp = self.qps.get_mut(id).filter(|qp| qp.port_index() == index)?;
        if qp.established == Once::Held && Kind::CommEst.is_in(stopped) {
            qp.established = Once::Done;
            qp.handle.raise(QpEvent::Established);
            self.ports.get_mut(index)?.counters.comm_est_events += 1;
        }
        if qp.last_wqe == Once::Held && Kind::LastWqe.is_in(stopped) {
            qp.last_wqe = Once::NotYet;
        }
        // In its turn it sends or flushes what was stopped, and raises its last event.
        shared.schedule.add(&mut qp.turn, at, 0);
        Some(())
    }
}
