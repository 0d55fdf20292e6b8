// SPDX-License-Identifier: GPL-2.0

//! The faults that a test can ask of a port, as `Documentation/vhca.md` names them.

mod mads;
mod rules;

pub use mads::SentMads;
pub use rules::{parse_count, parse_kind, Menu, Named, Rules, Set};

use crate::{bits, kinds};

kinds! {
    /// What a fault on a port can strike. CM messages are in the order of their attribute numbers.
    pub enum Kind {
        Req: "req",
        Mra: "mra",
        Rej: "rej",
        Rep: "rep",
        Rtu: "rtu",
        Dreq: "dreq",
        Drep: "drep",
        CmOther: "other",
        PathQuery: "path_query",
        JoinQuery: "join_query",
        LeaveQuery: "leave_query",
        PathReply: "path_reply",
        JoinReply: "join_reply",
        LeaveReply: "leave_reply",
        SaOther: "sa_other",
        PathDgid: "path_dgid",
        Smp: "smp",
        Ud: "ud",
        Rc: "rc",
        Read: "read",
        Ack: "ack",
        Rnr: "rnr",
        Runt: "runt",
        Bit: "bit",
        UdSendWc: "ud_send_wc",
        UdRecvWc: "ud_recv_wc",
        RcSendWc: "rc_send_wc",
        GsiSendWc: "gsi_send_wc",
        RcRecvWc: "rc_recv_wc",
        UnarmedWc: "unarmed_wc",
        CommEst: "comm_est",
        LastWqe: "last_wqe",
        PortEvent: "port_event",
        RepQpn: "rep_qpn",
        RepSize: "rep_size",
    }
}

kinds! {
    /// What an adapter can be told to refuse.
    pub enum Verb {
        AllocPd: "alloc_pd",
        AllocMr: "alloc_mr",
        CreateCq: "create_cq",
        ModifyCq: "modify_cq",
        CreateSrq: "create_srq",
        ModifySrq: "modify_srq",
        CreateQp: "create_qp",
        ModifyQp: "modify_qp",
        QueryQp: "query_qp",
        CreateAh: "create_ah",
        AttachMcast: "attach_mcast",
        Any: "any",
        PostSend: "post_send",
        PostRecv: "post_recv",
        PostSrqRecv: "post_srq_recv",
        ReqNotifyCq: "req_notify_cq",
        DmaMap: "dma_map",
    }
}

pub const CM: Set = bits!(Kind: Req Mra Rej Rep Rtu Dreq Drep CmOther);
pub const SA_REPLIES: Set = bits!(Kind: PathReply JoinReply LeaveReply);
pub const SA: Set = SA_REPLIES | bits!(Kind: PathQuery JoinQuery LeaveQuery SaOther);
pub const MADS: Set = CM | SA | bits!(Kind: Smp);
pub const SENDS: Set = bits!(Kind: Ud Rc);
pub const COMPLETIONS: Set = bits!(Kind: UdSendWc UdRecvWc RcSendWc RcRecvWc GsiSendWc UnarmedWc);
pub const QP_EVENTS: Set = bits!(Kind: CommEst LastWqe);
pub const GROUPS: &[(&str, Set)] = &[("cm", CM), ("sa", SA)];

/// One of a port's control files.
#[derive(Clone, Copy)]
pub enum Action {
    Drop,
    Hold,
    Repeat,
    Fail,
}

impl Action {
    pub const ALL: [Self; 4] = [Self::Drop, Self::Hold, Self::Repeat, Self::Fail];
}
