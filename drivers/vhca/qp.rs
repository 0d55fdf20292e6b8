// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their numbers and their states.

use crate::{
    adapter::{Adapter, Srqs},
    agent::PKEYS,
    ah::Claim,
    faults::{Once, Verb},
    offload::Template,
    options::{Options, MAX_QPS, MAX_READS},
    port_info::MTU_4096,
    schedule::{QpRef, Schedule, Time, Turn},
    state::Shared,
    violation::Violation,
    window::Window,
};
use kernel::prelude::*;
use rdma_provider::{
    Id, NewQp, PdId, QpAttrs, QpCaps, QpChange, QpHandle, QpKind, QpState, RecvQueue, SendQueue,
};

/// Queue pair numbers and packet sequence numbers have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;

/// What a posted send is to do.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Work {
    /// Send its memory as it is. Only this is on the engine's short path.
    #[default]
    PlainSend,
    Checksummed,
    Segmented,
    Write,
    Read,
    Register,
    Invalidate,
}

/// Where a datagram goes. The rest is as in [`rdma_provider::Datagram`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Target {
    pub(crate) claim: Claim,
    pub(crate) qpn: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
}

/// What is kept with a posted send.
#[derive(Clone, Copy, Default)]
pub(crate) struct Note {
    /// When it will have crossed the fabric.
    pub(crate) due: Time,
    pub(crate) signaled: bool,
    pub(crate) solicited: bool,
    pub(crate) checksum: bool,
    pub(crate) fence: bool,
    pub(crate) work: Work,
    pub(crate) target: Target,
}

pub(crate) type Sends = SendQueue<Note>;

/// What few sends need, kept beside their queue so that a [`Note`] stays small.
pub(crate) struct BySlot<T>(KVVec<T>);

impl<T: Copy> BySlot<T> {
    pub(crate) fn new(capacity: u32, blank: T) -> Result<Self> {
        let len = capacity.next_power_of_two() as usize;
        Ok(Self(KVVec::from_elem(blank, len, GFP_KERNEL)?))
    }

    pub(crate) fn at(&mut self, position: u32) -> &mut T {
        let index = position as usize & (self.0.len() - 1);
        &mut self.0[index]
    }
}

pub(crate) struct Qp {
    pub(crate) kind: QpKind,
    pub(crate) number: u32,
    pub(crate) pd: PdId,
    /// Its sequence numbers advance with each message.
    pub(crate) attrs: QpAttrs,
    pub(crate) caps: QpCaps,
    pub(crate) signals_all: bool,
    pub(crate) blocks_loopback: bool,
    pub(crate) has_checksums: bool,
    /// If it takes LSO sends.
    pub(crate) templates: Option<BySlot<Template>>,
    pub(crate) handle: QpHandle,
    /// The engine takes it out while it sends, so that the receiver can be borrowed beside it.
    pub(crate) sends: Option<KBox<Sends>>,
    pub(crate) receives: Option<RecvQueue>,
    pub(crate) srq: Option<Id>,
    pub(crate) send_cq: Id,
    pub(crate) recv_cq: Id,
    pub(crate) turn: Turn,
    pub(crate) window: Window,
    /// When its next message will have crossed the links that it has booked, if it has.
    pub(crate) booked_until: Option<Time>,
    /// When its last message had crossed them.
    pub(crate) sent_until: Time,
    /// It has sent a NAK for the sequence number that it expects, and so discards later requests
    /// without an answer.
    pub(crate) has_sent_nak: bool,
    /// Its message sequence number: how many RC requests it has carried out.
    pub(crate) msn: u32,
    /// An RC message has reached it.
    pub(crate) has_received: bool,
    /// `IB_EVENT_COMM_EST`.
    pub(crate) established: Once,
    /// `IB_EVENT_QP_LAST_WQE_REACHED`.
    pub(crate) last_wqe: Once,
}

impl Qp {
    pub(crate) fn new(new: NewQp<'_>, options: &Options) -> Result<KBox<Self>> {
        let (kind, flags, srq) = (new.kind(), new.flags(), new.srq());
        let (has, limits, asked) = (options.features, options.limits(), new.caps());
        if flags.block_loopback && !has.block_loopback
            || flags.lso && !(has.lso && kind == QpKind::Ud)
        {
            return Err(EOPNOTSUPP);
        }
        let caps = QpCaps {
            max_inline_data: match kind {
                QpKind::Smi | QpKind::Gsi => 0,
                _ => options.max_inline,
            },
            ..asked
        };
        let sends_fit = asked.max_send_wr <= limits.max_qp_wr
            && asked.max_send_sge <= limits.max_send_sge
            && asked.max_inline_data <= caps.max_inline_data;
        let receives_fit =
            asked.max_recv_wr <= limits.max_qp_wr && asked.max_recv_sge <= limits.max_recv_sge;
        if !sends_fit || !receives_fit && srq.is_none() {
            return Err(EINVAL);
        }
        let (pd, port, signals_all) = (new.pd(), new.port(), new.signals_all());
        let (send_cq, recv_cq) = (new.send_cq(), new.recv_cq());
        let parts = new.build(caps)?;
        let mut qp = Self {
            kind,
            number: 0,
            pd,
            attrs: QpAttrs::default(),
            caps,
            signals_all,
            blocks_loopback: flags.block_loopback,
            has_checksums: kind == QpKind::Ud && options.features.checksum,
            templates: (flags.lso && options.features.lso)
                .then(|| BySlot::new(caps.max_send_wr, Template::BLANK))
                .transpose()?,
            handle: parts.handle,
            sends: Some(KBox::new(parts.send, GFP_KERNEL)?),
            receives: parts.recv,
            srq,
            send_cq,
            recv_cq,
            turn: Turn::new()?,
            window: Window::new(if kind == QpKind::Rc {
                caps.max_send_wr
            } else {
                0
            })?,
            booked_until: None,
            sent_until: 0,
            has_sent_nak: false,
            msn: 0,
            has_received: false,
            established: Once::NotYet,
            last_wqe: Once::NotYet,
        };
        qp.attrs.port = if qp.is_management() { port } else { 1 };
        Ok(KBox::new(qp, GFP_KERNEL)?)
    }

    /// The place of the queue pair with that `number`, which is not QP0 or QP1.
    #[inline]
    pub(crate) fn id_of(number: u32) -> Id {
        (number % u32::from(MAX_QPS)) as Id
    }

    /// Notes that it has carried out the request of `packets` packets that starts at `psn`.
    #[inline(always)]
    pub(crate) fn pass_request(&mut self, psn: u32, packets: u32) {
        self.attrs.rq_psn = psn.wrapping_add(packets) & MASK_24;
        self.msn = self.msn.wrapping_add(1);
        self.has_sent_nak = false;
    }

    #[inline]
    pub(crate) fn is_management(&self) -> bool {
        matches!(self.kind, QpKind::Smi | QpKind::Gsi)
    }

    #[inline]
    pub(crate) fn port_index(&self) -> usize {
        (self.attrs.port as usize).wrapping_sub(1)
    }

    pub(crate) fn uses(&self, cq: Id) -> bool {
        self.send_cq == cq || self.recv_cq == cq
    }

    #[inline]
    pub(crate) fn receive_queue<'a>(&'a mut self, srqs: &'a mut Srqs) -> Option<&'a mut RecvQueue> {
        match self.srq {
            Some(srq) => Some(&mut srqs.get_mut(srq)?.queue),
            None => self.receives.as_mut(),
        }
    }

    /// Moves it to the error state. The engine flushes it.
    #[cold]
    pub(crate) fn fail(&mut self, schedule: &mut Schedule, at: QpRef) {
        self.attrs.state = QpState::Error;
        schedule.cancel(&mut self.turn);
        schedule.add(&mut self.turn, at, 0);
    }

    /// Whether hardware could hold these values.
    fn can_take(&self, attrs: &QpAttrs, ports: u8) -> bool {
        let connected =
            self.kind == QpKind::Rc && matches!(attrs.state, QpState::Rtr | QpState::Rts);
        (1..=ports.into()).contains(&attrs.port)
            && usize::from(attrs.pkey_index) < PKEYS
            && attrs.dest_qpn <= MASK_24
            && attrs.min_rnr_timer.max(attrs.timeout) < 32
            && attrs.retry_cnt.max(attrs.rnr_retry) < 8
            && attrs.max_rd_atomic.max(attrs.max_dest_rd_atomic) <= MAX_READS
            && (!connected
                || ((1..=MTU_4096.into()).contains(&attrs.path_mtu)
                    && u32::from(attrs.path.port) == attrs.port))
    }
}

impl Adapter {
    /// Takes `qp` if it can, and returns its place and its number.
    pub(crate) fn add_qp(&mut self, qp: &mut Option<KBox<Qp>>) -> Result<(Id, u32)> {
        let new = qp.as_ref().ok_or(EINVAL)?;
        let port = self.ports.get_mut(new.port_index()).ok_or(EINVAL)?;
        let special = match new.kind {
            QpKind::Smi => Some(0),
            QpKind::Gsi => Some(1),
            QpKind::Rc | QpKind::Ud => None,
        };
        if special.is_some_and(|number| port.management_qps[number].is_some()) {
            return Err(EBUSY);
        }
        let (id, qp) = self.qps.insert(qp)?;
        if let Some(number) = special {
            port.management_qps[number] = Some(id);
            qp.number = number as u32;
        } else {
            // The low bits find the QP. The others keep a stale message from a new QP in the same
            // place, and the number clear of 0, 1 and the multicast one.
            self.qp_serial = self.qp_serial % (MASK_24 / u32::from(MAX_QPS) - 1) + 1;
            qp.number = self.qp_serial * u32::from(MAX_QPS) + u32::from(id);
        }
        Ok((id, qp.number))
    }

    pub(crate) fn remove_qp(&mut self, shared: &mut Shared, id: Id) -> Option<KBox<Qp>> {
        self.reset_qp(shared, id);
        for port in &mut self.ports {
            for special in &mut port.management_qps {
                special.take_if(|special| *special == id);
            }
        }
        self.qps.remove(id)
    }

    /// The queue pair that a message for `number` on a port reaches, if it is ready to receive.
    #[inline(always)]
    pub(crate) fn find_qp(&self, port: usize, number: u32) -> Option<Id> {
        let id = match self.ports.get(port)?.management_qps.get(number as usize) {
            Some(special) => (*special)?,
            None => Qp::id_of(number),
        };
        let qp = self.qps.get(id)?;
        let ready = matches!(qp.attrs.state, QpState::Rtr | QpState::Rts | QpState::Sqe);
        (ready && qp.number == number && qp.port_index() == port).then_some(id)
    }

    pub(crate) fn modify_qp(
        &mut self,
        shared: &mut Shared,
        id: Id,
        change: &QpChange<'_>,
    ) -> Result {
        // A reset is part of teardown, which `refuse` leaves alone.
        if change.state() != Some(QpState::Reset) || self.dead {
            self.admit_on_qp(Verb::ModifyQp, id)?;
        }
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        let srq_has_failed = qp
            .srq
            .and_then(|srq| self.srqs.get(srq))
            .is_some_and(|srq| srq.failed);
        let attrs = change.apply(qp.kind, &qp.attrs);
        let Some(attrs) = attrs.filter(|attrs| qp.can_take(attrs, self.options.ports)) else {
            // A QP can fail behind its consumer's back, and stopping an unused one harms nothing.
            return Err(match (qp.attrs.state, change.state()) {
                (QpState::Error | QpState::Sqe, Some(QpState::Rtr | QpState::Rts) | None)
                | (QpState::Reset, Some(QpState::Error)) => EINVAL,
                _ => self.qp_violation(shared, Violation::BadModify, id),
            });
        };
        match attrs.state {
            QpState::Sqd => return Err(EOPNOTSUPP),
            QpState::Reset => self.reset_qp(shared, id).ok_or(EINVAL)?,
            QpState::Error => self.fail_qp(shared, id),
            _ if srq_has_failed => return Err(EIO),
            _ => qp.attrs = attrs,
        }
        Ok(())
    }

    pub(crate) fn fail_qp(&mut self, shared: &mut Shared, id: Id) {
        let at = self.qp_ref(id);
        if let Some(qp) = self.qps.get_mut(id) {
            qp.fail(&mut shared.schedule, at);
        }
    }

    /// Forgets a queue pair's requests, and its completions that have not been polled.
    fn reset_qp(&mut self, shared: &mut Shared, id: Id) -> Option<()> {
        let qp = self.qps.get_mut(id)?;
        shared.schedule.cancel(&mut qp.turn);
        self.cqs.get_mut(qp.send_cq)?.late = 0;
        self.cqs.get_mut(qp.recv_cq)?.late = 0;
        let send_cq = &mut self.cqs.get_mut(qp.send_cq)?.queue;
        let sends = qp.sends.as_mut()?;
        sends.reset(send_cq, |note| self.ahs.release(note.target.claim));

        let mut srq = qp.srq.and_then(|srq| self.srqs.get_mut(srq));
        let recv_cq = &mut self.cqs.get_mut(qp.recv_cq)?.queue;
        qp.handle.reset(recv_cq, |_| {
            if let Some(srq) = &mut srq {
                srq.queue.release();
            }
        });
        if let Some(receives) = &mut qp.receives {
            receives.reset();
        }

        qp.attrs = QpAttrs {
            port: qp.attrs.port,
            ..QpAttrs::default()
        };
        qp.window.clear();
        qp.has_sent_nak = false;
        qp.msn = 0;
        qp.established = Once::NotYet;
        qp.last_wqe = Once::NotYet;
        Some(())
    }

    #[inline]
    pub(crate) fn qp_ref(&self, qp: Id) -> QpRef {
        QpRef {
            adapter: self.id,
            qp,
        }
    }
}
