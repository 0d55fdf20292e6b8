// SPDX-License-Identifier: GPL-2.0

//! The commands on QPs, SQs and memory keys.

use super::{
    capabilities::{Options, LOG_MAX_QUEUE},
    command::NUMBER,
    ifc::{self, Bits},
    send::BLOCK,
    Objects,
};
use crate::{
    fabric::{Context, Hca, Path, Qp, QpKind, QpState},
    field,
    firmware::{check_transition, Failure},
    queues::{
        receive::{ReceiveQueue, Receives},
        send::SendQueue,
        Shape,
    },
    require,
    table::Table,
    violation,
    violation::Checked,
};
use subnet::header::GlobalRoute;

const STATES: [(QpState, u32); 6] = [
    (QpState::Reset, ifc::MLX5_QPC_STATE_RST),
    (QpState::Init, ifc::MLX5_QPC_STATE_INIT),
    (QpState::Rtr, ifc::MLX5_QPC_STATE_RTR),
    (QpState::Rts, ifc::MLX5_QPC_STATE_RTS),
    (QpState::SendError, ifc::MLX5_QPC_STATE_SQER),
    (QpState::Error, ifc::MLX5_QPC_STATE_ERR),
];

/// The fields that a modify may carry besides those of its transition.
mod optional {
    pub const RDMA_RIGHTS: u32 = 0x7 << 1;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const QKEY: u32 = 1 << 5;
    pub const RNR_TIMER: u32 = 1 << 6;
    pub const PORT: u32 = 1 << 16;
}

/// Values of a QP's `ulp_stateless_offload_mode`.
mod mode {
    pub const BASIC: u32 = 1;
    pub const ENHANCED: u32 = 2;
}

pub struct Mkey {
    /// The low byte of the key, which the driver chooses.
    variant: u8,
    pd: u32,
    /// Its addresses are bus addresses, and it has all of them.
    is_physical: bool,
    is_writable: bool,
}

impl Table<Mkey> {
    /// Checks the key of a work request's entry.
    pub fn check(&self, lkey: u32, pd: u32, writes: bool) -> Checked {
        let fits = self.objects.get(&(lkey >> 8)).is_some_and(|key| {
            (key.variant, key.pd) == (lkey as u8, pd)
                && key.is_physical
                && (key.is_writable || !writes)
        });
        require!(fits, BadLkey, "{lkey:#x} in PD {pd:#x}");
        Ok(())
    }
}

/// The memory and the CQs of a QP, or of an SQ.
pub struct Queues {
    pub pd: u32,
    pub sends: Option<SendQueue>,
    pub receives: Receives,
    pub receive_cqn: u32,
    /// Its sends have an Ethernet segment, and its receives have their checksums verified.
    pub has_offloads: bool,
}

impl Queues {
    pub fn uses_cq(&self, cqn: u32) -> bool {
        self.receive_cqn == cqn || self.sends.as_ref().is_some_and(|sends| sends.cqn == cqn)
    }

    fn reset(&mut self) {
        if let Some(sends) = &mut self.sends {
            sends.reset();
        }
        if let Receives::Own(queue) = &mut self.receives {
            queue.consumed = 0;
        }
    }
}

fn checked(shape: Shape) -> Checked<Shape> {
    shape.checked(LOG_MAX_QUEUE)
}

/// The shape of an SQ, an RQ or an RMP. A send queue's count is the second `word` of its record.
pub fn shape_of_wq(wq: &[u8], word: u64) -> Checked<Shape> {
    checked(Shape {
        pages: wq.pages(field!(wq.pas), wq.field(field!(wq.log_wq_pg_sz))),
        offset: 0,
        stride: 1 << wq.field(field!(wq.log_wq_stride)),
        entries: 1 << wq.field(field!(wq.log_wq_sz)),
        record: wq.long(field!(wq.dbr_addr)) + 4 * word,
    })
}

fn path(ads: &[u8]) -> Path {
    Path {
        dlid: ads.field(field!(ads.rlid)) as u16,
        sl: ads.field(field!(ads.sl)) as u8,
        path_bits: ads.field(field!(ads.mlid)) as u8,
        global: ads.flag(field!(ads.grh)).then(|| GlobalRoute {
            dgid: ads.bytes(field!(ads.rgid_rip)),
            ..GlobalRoute::default()
        }),
    }
}

impl Objects {
    pub(super) fn create_mkey(&mut self, input: &[u8]) -> Checked<u32> {
        let context = input.part(field!(create_mkey_in.memory_key_mkey_entry));
        let pd = context.field(field!(mkc.pd));
        self.pds.get(pd)?;
        self.mkeys.insert(Mkey {
            variant: context.field(field!(mkc.mkey_7_0)) as u8,
            pd,
            is_physical: context.flag(field!(mkc.length64))
                && context.field(field!(mkc.access_mode_1_0)) == ifc::MLX5_MKC_ACCESS_MODE_PA,
            is_writable: context.flag(field!(mkc.lw)),
        })
    }

    pub(super) fn create_qp(
        &mut self,
        hca: &mut Hca,
        options: &Options,
        input: &[u8],
    ) -> Checked<u32> {
        let qpc = input.part(field!(create_qp_in.qpc));
        let service = qpc.field(field!(qpc.st));
        let kind = match service {
            ifc::MLX5_QPC_ST_RC | ifc::MLX5_QPC_ST_REG_UMR => QpKind::Rc,
            ifc::MLX5_QPC_ST_UD => QpKind::Ud,
            ifc::MLX5_QPC_ST_QP0 => QpKind::Smi,
            ifc::MLX5_QPC_ST_QP1 => QpKind::Gsi,
            _ => return Err(violation!(UnknownCommand, "a QP of service {service}")),
        };
        let offloads = qpc.field(field!(qpc.ulp_stateless_offload_mode));
        let is_offered = match offloads {
            mode::BASIC => options.basic_offloads && kind == QpKind::Ud,
            mode::ENHANCED => options.enhanced && kind == QpKind::Ud,
            _ => offloads == 0,
        };
        require!(
            is_offered,
            BadOffload,
            "a {kind:?} QP with offloads of mode {offloads}"
        );
        let queues = match offloads {
            // The underlay QP is only a number and a P_Key. SQs and RQs do its work.
            mode::ENHANCED => Queues {
                pd: 0,
                sends: None,
                receives: Receives::Steered,
                receive_cqn: 0,
                has_offloads: true,
            },
            _ => self.queues_of_qp(input)?,
        };
        let source_qpn = Some(qpc.field(field!(qpc.deth_sqpn))).filter(|qpn| *qpn != 0);
        let context = Context {
            uses_srq: matches!(queues.receives, Receives::Shared(_)),
            blocks_loopback: qpc.flag(field!(qpc.block_lb_mc)),
            is_internal: source_qpn.is_some() || service == ifc::MLX5_QPC_ST_REG_UMR,
            source_qpn,
            ..Context::default()
        };
        let qpn = self.qps.insert(queues)?;
        hca.qps.insert(qpn, Qp::new(kind, context));
        Ok(qpn)
    }

    /// A QP's buffer holds its receive queue, and then its send queue.
    fn queues_of_qp(&mut self, input: &[u8]) -> Checked<Queues> {
        const OWN_RQ: u32 = 0;
        const SRQ: u32 = 1;

        let qpc = input.part(field!(create_qp_in.qpc));
        let [pd, send_cqn, receive_cqn, rmpn] = [
            field!(qpc.pd),
            field!(qpc.cqn_snd),
            field!(qpc.cqn_rcv),
            field!(qpc.srqn_rmpn_xrqn),
        ]
        .map(|field| qpc.field(field));
        self.events.cqs.get(send_cqn)?;
        self.events.cqs.get(receive_cqn)?;
        let mut shape = Shape {
            pages: input.pages(
                field!(create_qp_in.pas),
                qpc.field(field!(qpc.log_page_size)),
            ),
            offset: 0,
            stride: 16 << qpc.field(field!(qpc.log_rq_stride)),
            entries: 1 << qpc.field(field!(qpc.log_rq_size)),
            record: qpc.long(field!(qpc.dbr_addr)),
        };
        let receives = match qpc.field(field!(qpc.rq_type)) {
            OWN_RQ => {
                let queue = ReceiveQueue::new(checked(shape.clone())?, pd);
                shape.offset = shape.entries * shape.stride;
                Receives::Own(queue)
            }
            SRQ => self.rmps.get(rmpn).map(|_| Receives::Shared(rmpn))?,
            _ => Receives::None,
        };
        let shape = Shape {
            stride: BLOCK,
            entries: 1 << qpc.field(field!(qpc.log_sq_size)),
            record: shape.record + 4,
            ..shape
        };
        let sends = match qpc.flag(field!(qpc.no_sq)) {
            true => None,
            false => Some(SendQueue::new(
                checked(shape)?,
                send_cqn,
                qpc.field(field!(qpc.uar_page)),
            )),
        };
        let has_offloads = qpc.flag(field!(qpc.ulp_stateless_offload_mode));
        Ok(Queues {
            pd,
            sends,
            receives,
            receive_cqn,
            has_offloads,
        })
    }

    /// A modify carries only the fields that it changes.
    pub(super) fn modify_qp(
        &mut self,
        hca: &mut Hca,
        opcode: u32,
        input: &[u8],
    ) -> Result<(), Failure> {
        use QpState::{Error, Init, Reset, Rtr, Rts, SendError};

        let qpn = input.field(NUMBER);
        let qp = hca.qp(qpn)?;
        let (from, to) = match opcode {
            ifc::MLX5_CMD_OP_RST2INIT_QP => (Reset, Init),
            ifc::MLX5_CMD_OP_INIT2INIT_QP => (Init, Init),
            ifc::MLX5_CMD_OP_INIT2RTR_QP => (Init, Rtr),
            ifc::MLX5_CMD_OP_RTR2RTS_QP => (Rtr, Rts),
            ifc::MLX5_CMD_OP_RTS2RTS_QP => (Rts, Rts),
            ifc::MLX5_CMD_OP_SQERR2RTS_QP => (SendError, Rts),
            ifc::MLX5_CMD_OP_2ERR_QP => (qp.state(), Error),
            ifc::MLX5_CMD_OP_2RST_QP => (qp.state(), Reset),
            _ => return Err(violation!(UnknownCommand, "a transition of QP {qpn:#x}").into()),
        };
        check_transition(qpn, qp.state(), (from, to))?;

        let qpc = input.part(field!(rst2init_qp_in.qpc));
        let ads = qpc.part(field!(qpc.primary_address_path));
        let carried = match (from, to) {
            (_, Error | Reset) => 0,
            (Reset, _) => u32::MAX,
            _ => input.field(field!(rst2init_qp_in.opt_param_mask)),
        };
        let mut context = qp.context;
        if carried & optional::PORT != 0 {
            context.port = (ads.field(field!(ads.vhca_port_num)) as usize).wrapping_sub(1);
        }
        if carried & optional::PKEY_INDEX != 0 {
            context.pkey_index = ads.field(field!(ads.pkey_index)) as u16;
        }
        if carried & optional::QKEY != 0 {
            context.qkey = qpc.field(field!(qpc.q_key));
        }
        if carried & optional::RDMA_RIGHTS != 0 {
            let rights = [field!(qpc.rre), field!(qpc.rwe), field!(qpc.rae)];
            context.allows_rdma = rights.into_iter().any(|right| qpc.flag(right));
        }
        if carried & optional::RNR_TIMER != 0 || to == Rtr {
            context.rnr_timer = qpc.field(field!(qpc.min_rnr_nak)) as u8;
        }
        if to == Rtr {
            context.path = path(ads);
            context.mtu = qpc.field(field!(qpc.mtu)) as u8;
            context.remote_qpn = qpc.field(field!(qpc.remote_qpn));
            context.receive_psn = qpc.field(field!(qpc.next_rcv_psn));
        } else if (from, to) == (Rtr, Rts) {
            context.send_psn = qpc.field(field!(qpc.next_send_psn));
            context.ack_timeout = ads.field(field!(ads.ack_timeout)) as u8;
            context.retry_count = qpc.field(field!(qpc.retry_count)) as u8;
            context.rnr_retry = qpc.field(field!(qpc.rnr_retry)) as u8;
        } else if to == Reset {
            self.qps.get(qpn)?.reset();
        }
        Ok(hca.modify_qp(qpn, context, to)?)
    }

    pub(super) fn create_sq(&mut self, hca: &mut Hca, input: &[u8]) -> Checked<u32> {
        let sqc = input.part(field!(create_sq_in.ctx));
        let (wq, cqn) = (sqc.part(field!(sqc.wq)), sqc.field(field!(sqc.cqn)));
        self.events.cqs.get(cqn)?;
        // One with no TIS sends nothing. The driver posts to it to get an interrupt.
        let has_tis = sqc.flag(field!(sqc.tis_lst_sz));
        let underlay = if has_tis {
            *self.tises.get(sqc.field(field!(sqc.tis_num_0)))?
        } else {
            0
        };
        let sqn = self.qps.insert(Queues {
            pd: wq.field(field!(wq.pd)),
            sends: Some(SendQueue::new(
                shape_of_wq(wq, 1)?,
                cqn,
                wq.field(field!(wq.uar_page)),
            )),
            receives: Receives::None,
            receive_cqn: cqn,
            has_offloads: true,
        })?;
        let context = Context {
            sends_for: Some(underlay),
            is_internal: !has_tis,
            ..Context::default()
        };
        hca.qps.insert(sqn, Qp::new(QpKind::Ud, context));
        Ok(sqn)
    }

    pub(super) fn modify_sq(&mut self, hca: &mut Hca, input: &[u8]) -> Checked {
        let sqn = input.field(NUMBER);
        let [from, to] = [
            field!(modify_sq_in.sq_state),
            field!(modify_sq_in.ctx.state),
        ]
        .map(|it| match input.field(it) {
            ifc::MLX5_SQC_STATE_RST => QpState::Reset,
            ifc::MLX5_SQC_STATE_RDY => QpState::Rts,
            _ => QpState::SendError,
        });
        require!(
            hca.qp(sqn)?.state() == from,
            BadModify,
            "SQ {sqn:#x} is not in {from:?}"
        );
        if to == QpState::Reset {
            self.qps.get(sqn)?.reset();
        }
        hca.set_state(sqn, to);
        Ok(())
    }
}

pub fn query_qp(qp: &Qp, output: &mut [u8]) {
    let (qpc, context) = (output.part_mut(field!(query_qp_out.qpc)), qp.context);
    let state = STATES
        .iter()
        .find(|(state, _)| *state == qp.state())
        .map_or(0, |it| it.1);
    for (field, value) in [
        (field!(qpc.state), state),
        (field!(qpc.mtu), context.mtu.into()),
        (field!(qpc.q_key), context.qkey),
        (field!(qpc.remote_qpn), context.remote_qpn),
        (field!(qpc.next_send_psn), context.send_psn),
        (field!(qpc.next_rcv_psn), context.receive_psn),
        (field!(qpc.retry_count), context.retry_count.into()),
        (field!(qpc.rnr_retry), context.rnr_retry.into()),
        (field!(qpc.min_rnr_nak), context.rnr_timer.into()),
        (
            field!(qpc.primary_address_path.vhca_port_num),
            context.port as u32 + 1,
        ),
        (
            field!(qpc.primary_address_path.pkey_index),
            context.pkey_index.into(),
        ),
        (
            field!(qpc.primary_address_path.rlid),
            context.path.dlid.into(),
        ),
        (field!(qpc.primary_address_path.sl), context.path.sl.into()),
        (
            field!(qpc.primary_address_path.ack_timeout),
            context.ack_timeout.into(),
        ),
    ] {
        qpc.set_field(field, value);
    }
}
