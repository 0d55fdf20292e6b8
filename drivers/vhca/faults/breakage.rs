// SPDX-License-Identifier: GPL-2.0

//! Putting queue pairs, their queues or a whole adapter in error.

use super::Once;
use crate::{
    adapter::Adapter,
    options::MAX_PORTS,
    port::PortRef,
    state::{Shared, State},
};
use kernel::prelude::*;
use rdma_provider::{Id, QpEvent, QpKind, QpState};
use subnet::{
    faults::{parse_count, parse_kind},
    kinds,
};

kinds! {
    enum Part {
        UdQp: "ud_qp",
        RcQp: "rc_qp",
        UdSendCq: "ud_send_cq",
        UdRecvCq: "ud_recv_cq",
        RcSendCq: "rc_send_cq",
        RcRecvCq: "rc_recv_cq",
        Srq: "srq",
        Device: "device",
    }
}

impl State {
    /// Carries out `KIND [COUNT]`, written to a port's `break`.
    pub(crate) fn break_objects(&mut self, at: PortRef, line: &str) -> Result {
        let mut words = line.split_ascii_whitespace();
        let part = words.next().and_then(parse_kind).ok_or(EINVAL)?;
        let count = parse_count(words.next().unwrap_or("all")).ok_or(EINVAL)?;
        if count == 0 || words.next().is_some() {
            return Err(EINVAL);
        }
        if part == Part::Device {
            return self.break_device(at.adapter).ok_or(ENOENT);
        }
        let adapter = self.adapters.get_mut(at.adapter).ok_or(ENODEV)?;
        let broken = (adapter.qps.ids())
            .filter_map(|id| adapter.break_part(&mut self.shared, at.index, id, part));
        match broken.take(count as usize).count() {
            0 => Err(ENOENT),
            _ => Ok(()),
        }
    }

    /// QP0 and QP1 go on working, so that the MAD layer can always let go of the adapter.
    fn break_device(&mut self, id: Id) -> Option<()> {
        let adapter = self.adapters.get_mut(id).filter(|adapter| !adapter.dead)?;
        adapter.dead = true;
        for cq in adapter.cqs.ids() {
            let spared = adapter.mad_layer_uses(cq);
            if let Some(cq) = adapter.cqs.get_mut(cq).filter(|_| !spared) {
                cq.failed = true;
            }
        }
        for qp in adapter.qps.iter_mut().filter(|qp| !qp.is_management()) {
            qp.attrs.state = QpState::Error;
            qp.last_wqe = Once::Done;
        }
        adapter.ports.first()?.events.dispatch_fatal();
        for index in 0..MAX_PORTS.into() {
            self.set_link(PortRef { adapter: id, index }, false);
        }
        Some(())
    }
}

impl Adapter {
    /// Breaks that `part` of queue pair `id`, if it is a working one on port `index` and has one.
    fn break_part(&mut self, shared: &mut Shared, index: usize, id: Id, part: Part) -> Option<()> {
        let qp = self.qps.get(id).filter(|qp| qp.port_index() == index)?;
        if matches!(qp.attrs.state, QpState::Reset | QpState::Error) {
            return None;
        }
        // A connection that goes one way has a queue for the other too, which may be any.
        let has_sent = qp.sends.as_ref()?.position() != 0;
        match (part, qp.kind) {
            (Part::UdQp, QpKind::Ud) | (Part::RcQp, QpKind::Rc) => self.break_qp(shared, id),
            (Part::UdSendCq, QpKind::Ud) => self.break_cq(shared, qp.send_cq),
            (Part::UdRecvCq, QpKind::Ud) => self.break_cq(shared, qp.recv_cq),
            (Part::RcSendCq, QpKind::Rc) if has_sent => self.break_cq(shared, qp.send_cq),
            (Part::RcRecvCq, QpKind::Rc) if qp.has_received => self.break_cq(shared, qp.recv_cq),
            (Part::Srq, _) => self.break_srq(shared, qp.srq?),
            _ => None,
        }
    }

    /// Stops a queue pair for a reason that no completion can give.
    pub(crate) fn break_qp(&mut self, shared: &mut Shared, id: Id) -> Option<()> {
        let qp = self.qps.get(id)?;
        if !matches!(qp.attrs.state, QpState::Reset | QpState::Error) {
            qp.handle.raise(QpEvent::Fatal);
            self.fail_qp(shared, id);
        }
        Some(())
    }

    /// Stops a completion queue for good, with its queue pairs. Fails if it has stopped already.
    pub(crate) fn break_cq(&mut self, shared: &mut Shared, id: Id) -> Option<()> {
        let cq = self.cqs.get_mut(id).filter(|cq| !cq.failed)?;
        cq.failed = true;
        cq.queue.raise_error();
        for user in self.qps.ids() {
            if self.qps.get(user).is_some_and(|qp| qp.uses(id)) {
                self.break_qp(shared, user);
            }
        }
        Some(())
    }

    fn break_srq(&mut self, shared: &mut Shared, id: Id) -> Option<()> {
        let srq = self.srqs.get_mut(id)?;
        srq.failed = true;
        srq.queue.raise_error();
        for user in self.qps.ids() {
            if self.qps.get(user).is_some_and(|qp| qp.srq == Some(id)) {
                self.break_qp(shared, user);
            }
        }
        Some(())
    }
}
