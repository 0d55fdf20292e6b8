// SPDX-License-Identifier: GPL-2.0

//! The commands on QPs.

use super::{capabilities::LOG_MAX_QUEUE, command::opcode, icm::Icm, Objects};
use crate::{
    fabric::{Context, Hca, Path, Qp, QpKind, QpState},
    firmware::{check_transition, get64, Failure},
    queues::{
        receive::{ReceiveQueue, Receives},
        send::SendQueue,
        Shape, SEGMENT,
    },
    require, violation,
    violation::Checked,
};
use subnet::{
    header::GlobalRoute,
    smp::{get16, get32, put},
};

/// By their numbers in a context. 5 is SQD, which the model lacks.
const STATES: [(QpState, u8); 6] = [
    (QpState::Reset, 0),
    (QpState::Init, 1),
    (QpState::Rtr, 2),
    (QpState::Rts, 3),
    (QpState::SendError, 4),
    (QpState::Error, 6),
];

/// Offsets in a mailbox, whose context starts at 8.
mod at {
    pub const OPTIONAL: usize = 0;
    pub const STATE: usize = 8;
    pub const SERVICE: usize = 9;
    pub const PD: usize = 12;
    /// The MTU's code, and then the logarithm of the longest message in 5 bits.
    pub const MTU: usize = 16;
    pub const RQ_SHAPE: usize = 17;
    pub const SQ_SHAPE: usize = 18;
    pub const UAR: usize = 20;
    pub const REMOTE_QPN: usize = 28;
    pub const PKEY_INDEX: usize = 35;
    pub const PATH_BITS: usize = 37;
    pub const LID: usize = 38;
    pub const ACK_TIMEOUT: usize = 40;
    pub const GID: usize = 48;
    /// The port's index is in bit 6, and the SL in bits 2 to 5.
    pub const SCHEDULE: usize = 64;
    pub const RETRIES: usize = 120;
    pub const SEND_PSN: usize = 128;
    pub const SEND_CQ: usize = 132;
    pub const RIGHTS: usize = 152;
    pub const RNR_TIMER_AND_PSN: usize = 156;
    pub const RECEIVE_CQ: usize = 164;
    pub const RECORD: usize = 168;
    pub const QKEY: usize = 176;
    pub const SRQ: usize = 180;
    pub const PAGES: usize = 208;
}

/// The fields that a modify may carry besides those of its transition.
mod optional {
    pub const RDMA_RIGHTS: u32 = 0x7 << 1;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const QKEY: u32 = 1 << 5;
    pub const RNR_TIMER: u32 = 1 << 6;
}

mod service {
    pub const RC: u8 = 0;
    pub const UD: u8 = 3;
    /// The driver builds each packet's headers.
    pub const RAW: u8 = 7;
}

/// The memory and the CQs of a QP.
pub struct Queues {
    pub pd: u32,
    pub sends: SendQueue,
    pub receives: Receives,
    pub receive_cqn: u32,
    /// The longest message that it may send, which for UD bounds LSO.
    pub longest: usize,
}

impl Queues {
    pub fn uses_cq(&self, cqn: u32) -> bool {
        self.receive_cqn == cqn || self.sends.cqn == cqn
    }
}

fn get24(input: &[u8], at: usize) -> u32 {
    get32(input, at) & 0xff_ffff
}

/// The stride and the entries that one byte of a context gives.
fn dimensions(shape: u8) -> (usize, usize) {
    (SEGMENT << (shape & 7), 1 << ((shape >> 3) & 0xf))
}

fn path(input: &[u8]) -> Path {
    let dgid = input[at::GID..][..16].try_into().unwrap_or_default();
    Path {
        dlid: get16(input, at::LID),
        sl: (input[at::SCHEDULE] >> 2) & 0xf,
        path_bits: input[at::PATH_BITS] & 0x7f,
        global: (input[at::PATH_BITS] & 0x80 != 0).then(|| GlobalRoute {
            dgid,
            ..GlobalRoute::default()
        }),
    }
}

impl Objects {
    /// A QP's buffer holds both its queues, and starts with the one whose WQEs are larger.
    fn create_qp(&mut self, hca: &mut Hca, icm: &Icm, qpn: u32, input: &[u8]) -> Checked {
        let kind = match (input[at::SERVICE], qpn.wrapping_sub(self.special_qps)) {
            (service::RAW, 0 | 1) => QpKind::Smi,
            (service::RAW, 2 | 3) => QpKind::Gsi,
            (service::RC, 8..) => QpKind::Rc,
            (service::UD, 8..) => QpKind::Ud,
            (service, _) => {
                return Err(violation!(
                    UnknownCommand,
                    "QP {qpn:#x} of service {service}"
                ))
            }
        };
        let [pd, send_cqn, receive_cqn, srqn] =
            [at::PD, at::SEND_CQ, at::RECEIVE_CQ, at::SRQ].map(|at| get24(input, at));
        self.events.cqs.get(send_cqn)?;
        self.events.cqs.get(receive_cqn)?;
        let uses_srq = input[at::SRQ] & 1 != 0;
        let sq = dimensions(input[at::SQ_SHAPE]);
        let rq = if uses_srq {
            (0, 0)
        } else {
            dimensions(input[at::RQ_SHAPE])
        };
        let (sq_len, rq_len) = (sq.0 * sq.1, rq.0 * rq.1);
        let pages = icm.pages(&hca.memory, &input[at::PAGES..], sq_len + rq_len)?;
        let (sq_offset, rq_offset) = if rq.0 > sq.0 {
            (rq_len, 0)
        } else {
            (0, sq_len)
        };
        let shape = |offset, (stride, entries)| {
            Shape {
                pages: pages.clone(),
                offset,
                stride,
                entries,
                record: get64(input, at::RECORD),
            }
            .checked(LOG_MAX_QUEUE)
        };
        let receives = match uses_srq {
            true => self.srqs.get(srqn).map(|_| Receives::Shared(srqn))?,
            false => Receives::Own(ReceiveQueue::new(shape(rq_offset, rq)?, pd)),
        };
        let sends = SendQueue::new(shape(sq_offset, sq)?, send_cqn, get24(input, at::UAR));
        self.qps.put(
            qpn,
            Queues {
                pd,
                sends,
                receives,
                receive_cqn,
                longest: 0,
            },
        )?;
        hca.qps.insert(
            qpn,
            Qp::new(
                kind,
                Context {
                    uses_srq,
                    ..Context::default()
                },
            ),
        );
        Ok(())
    }

    /// Returns a QP to the driver, which is also how one is destroyed.
    pub(super) fn reset_qp(&mut self, hca: &mut Hca, qpn: u32) -> Checked {
        self.qps.remove(qpn).and_then(|_| hca.destroy_qp(qpn))
    }

    /// A modify carries only the fields that it changes. The port comes with the move to RTR.
    pub(super) fn modify_qp(
        &mut self,
        hca: &mut Hca,
        icm: &Icm,
        opcode: u16,
        qpn: u32,
        input: &[u8],
    ) -> Result<(), Failure> {
        use QpState::{Error, Init, Reset, Rtr, Rts, SendError};

        let state = hca.qps.get(&qpn).map_or(Reset, Qp::state);
        let (from, to) = match opcode {
            opcode::RST2INIT_QP => (Reset, Init),
            opcode::INIT2INIT_QP => (Init, Init),
            opcode::INIT2RTR_QP => (Init, Rtr),
            opcode::RTR2RTS_QP => (Rtr, Rts),
            opcode::RTS2RTS_QP => (Rts, Rts),
            opcode::SQERR2RTS_QP => (SendError, Rts),
            _ => (state, Error),
        };
        check_transition(qpn, state, (from, to))?;
        let carried = match (from, to) {
            (_, Error) => 0,
            (Reset, _) => self.create_qp(hca, icm, qpn, input).map(|()| u32::MAX)?,
            _ => get32(input, at::OPTIONAL),
        };
        let qp = hca.qp(qpn)?;
        let mut context = qp.context;
        if carried & optional::PKEY_INDEX != 0 {
            context.pkey_index = input[at::PKEY_INDEX].into();
        }
        if carried & optional::QKEY != 0 {
            context.qkey = get32(input, at::QKEY);
        }
        if carried & optional::RDMA_RIGHTS != 0 {
            context.allows_rdma = get32(input, at::RIGHTS) & (7 << 13) != 0;
        }
        if carried & optional::RNR_TIMER != 0 || to == Rtr {
            context.rnr_timer = input[at::RNR_TIMER_AND_PSN] & 0x1f;
        }
        if to == Rtr {
            context.port = usize::from(input[at::SCHEDULE] >> 6) & 1;
            let is_special = matches!(qp.kind, QpKind::Smi | QpKind::Gsi);
            require!(
                !is_special || qpn as usize % 2 == context.port,
                BadModify,
                "QP {qpn:#x} is the other port's"
            );
            context.path = path(input);
            context.mtu = input[at::MTU] >> 5;
            context.remote_qpn = get24(input, at::REMOTE_QPN);
            context.receive_psn = get24(input, at::RNR_TIMER_AND_PSN);
            self.qps.get(qpn)?.longest = 1 << (input[at::MTU] & 0x1f);
        } else if (from, to) == (Rtr, Rts) {
            context.send_psn = get24(input, at::SEND_PSN);
            context.ack_timeout = input[at::ACK_TIMEOUT] >> 3;
            context.retry_count = (get32(input, at::RETRIES) >> 16) as u8 & 7;
            context.rnr_retry = (get32(input, at::RETRIES) >> 13) as u8 & 7;
        }
        Ok(hca.modify_qp(qpn, context, to)?)
    }
}

/// Fills in the answer to QUERY_QP. That for a QP in RESET is all zeros.
pub fn query(qp: Option<&Qp>, answer: &mut [u8]) {
    let Some((qp, context)) = qp.map(|qp| (qp, qp.context)) else {
        return;
    };
    let state = STATES.iter().find(|(state, _)| *state == qp.state());
    let retries = (u32::from(context.retry_count) << 16) | (u32::from(context.rnr_retry) << 13);
    for (at, word) in [
        (at::REMOTE_QPN, context.remote_qpn),
        (at::RETRIES, retries),
        (at::SEND_PSN, context.send_psn),
        (at::RNR_TIMER_AND_PSN, context.receive_psn),
        (at::QKEY, context.qkey),
    ] {
        put(answer, at, &word.to_be_bytes());
    }
    put(answer, at::LID, &context.path.dlid.to_be_bytes());
    for (at, byte) in [
        (at::STATE, state.map_or(0, |it| it.1) << 4),
        (at::MTU, context.mtu << 5),
        (at::PKEY_INDEX, context.pkey_index as u8),
        (at::ACK_TIMEOUT, context.ack_timeout << 3),
        (
            at::SCHEDULE,
            ((context.port as u8) << 6) | (context.path.sl << 2),
        ),
        (at::RNR_TIMER_AND_PSN, context.rnr_timer),
    ] {
        answer[at] = byte;
    }
}
