// SPDX-License-Identifier: GPL-2.0

//! The plain values that verbs take and return.

use crate::bindings;

/// A port's or a multicast group's global address, in network byte order.
pub type Gid = [u8; 16];

/// The size of a management datagram.
pub const MAD_LEN: usize = 256;

/// A management datagram.
pub type Mad = [u8; MAD_LEN];

/// The size of a global route header, for which every UD receive leaves room.
pub const GRH_LEN: usize = 40;

/// Names a protection domain. It can only be compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PdId(pub(crate) usize);

/// Names an address handle, live or not. It can only be compared.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AhId(pub(crate) usize);

/// What a sender puts in a global route header.
#[derive(Clone, Copy, Default)]
pub struct GlobalRoute {
    /// The destination port or group.
    pub dgid: Gid,
    /// The source's place in the port's GID table.
    pub sgid_index: u8,
    /// The flow label.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// The way to a destination: `struct rdma_ah_attr`.
#[derive(Clone, Copy, Default)]
pub struct Address {
    /// The local port, from 1.
    pub port: u8,
    /// The destination's LID.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID.
    pub path_bits: u8,
    /// The rate limit, as `enum ib_rate`.
    pub static_rate: u8,
    /// The global route header, if packets carry one.
    pub global: Option<GlobalRoute>,
}

impl Address {
    pub(crate) fn from_raw(raw: &bindings::rdma_ah_attr) -> Self {
        // SAFETY: These unions hold only integers.
        let (ib, dgid) = unsafe { (raw.__bindgen_anon_1.ib, raw.grh.dgid.raw) };
        let has_grh = u32::from(raw.ah_flags) & bindings::ib_ah_flags_IB_AH_GRH != 0;
        Self {
            port: u8::try_from(raw.port_num).unwrap_or(0),
            dlid: ib.dlid,
            sl: raw.sl,
            path_bits: ib.src_path_bits,
            static_rate: raw.static_rate,
            global: has_grh.then_some(GlobalRoute {
                dgid,
                sgid_index: raw.grh.sgid_index,
                flow_label: raw.grh.flow_label,
                hop_limit: raw.grh.hop_limit,
                traffic_class: raw.grh.traffic_class,
            }),
        }
    }

    pub(crate) fn to_raw(self) -> bindings::rdma_ah_attr {
        let mut raw: bindings::rdma_ah_attr = pin_init::zeroed();
        raw.type_ = bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_IB;
        raw.port_num = self.port.into();
        raw.sl = self.sl;
        raw.static_rate = self.static_rate;
        raw.__bindgen_anon_1.ib.dlid = self.dlid;
        raw.__bindgen_anon_1.ib.src_path_bits = self.path_bits;
        if let Some(global) = self.global {
            raw.ah_flags = bindings::ib_ah_flags_IB_AH_GRH as u8;
            raw.grh.dgid.raw = global.dgid;
            raw.grh.sgid_index = global.sgid_index;
            raw.grh.flow_label = global.flow_label;
            raw.grh.hop_limit = global.hop_limit;
            raw.grh.traffic_class = global.traffic_class;
        }
        raw
    }
}

/// What an adapter tells its consumers that it can do. Each field is as in `ib_device_attr`.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Limits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_pd: u32,
    pub max_ah: u32,
    pub max_mr: u32,
    pub max_fast_reg_page_list_len: u32,
    /// Also `max_qp_init_rd_atom`.
    pub max_qp_rd_atom: u8,
    /// Zero for an adapter without shared receive queues.
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_mcast_grp: u32,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    /// The size of a port's GID table.
    pub gids: u8,
}

/// What an adapter may or may not offer.
#[derive(Clone, Copy)]
pub struct Features {
    /// `IB_DEVICE_UD_IP_CSUM`.
    pub checksum: bool,
    /// `IBK_UD_TSO`.
    pub lso: bool,
    /// `IBK_BLOCK_MULTICAST_LOOPBACK`.
    pub block_loopback: bool,
    /// `IBK_VIRTUAL_FUNCTION`.
    pub is_vf: bool,
    /// The number of virtual functions. With none, it lacks the operations on them.
    pub vfs: u8,
    /// The firmware's version, or nothing.
    pub firmware: &'static str,
}

/// A port's state. Each field is as in `ib_port_attr`, in the encoding of the PortInfo attribute.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct PortAttrs {
    pub state: u8,
    pub phys_state: u8,
    pub lid: u16,
    pub lmc: u8,
    pub sm_lid: u16,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub port_cap_flags: u32,
    pub max_mtu: u8,
    pub active_mtu: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub max_msg_sz: u32,
}

/// The kinds of queue pair that a provider can be asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum QpKind {
    /// QP0, for subnet management.
    Smi = bindings::ib_qp_type_IB_QPT_SMI,
    /// QP1, for all other management.
    Gsi = bindings::ib_qp_type_IB_QPT_GSI,
    /// Reliable connected.
    Rc = bindings::ib_qp_type_IB_QPT_RC,
    /// Unreliable datagram.
    Ud = bindings::ib_qp_type_IB_QPT_UD,
}

impl QpKind {
    pub(crate) fn from_raw(raw: bindings::ib_qp_type) -> Option<Self> {
        [Self::Smi, Self::Gsi, Self::Rc, Self::Ud]
            .into_iter()
            .find(|kind| *kind as u32 == raw)
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum QpState {
    /// Holds nothing, and takes nothing.
    #[default]
    Reset = bindings::ib_qp_state_IB_QPS_RESET,
    /// Takes receives.
    Init = bindings::ib_qp_state_IB_QPS_INIT,
    /// Ready to receive.
    Rtr = bindings::ib_qp_state_IB_QPS_RTR,
    /// Ready to send.
    Rts = bindings::ib_qp_state_IB_QPS_RTS,
    /// The send queue is paused.
    Sqd = bindings::ib_qp_state_IB_QPS_SQD,
    /// Sends are flushed after an error, and receives go on.
    Sqe = bindings::ib_qp_state_IB_QPS_SQE,
    /// Everything is flushed.
    Error = bindings::ib_qp_state_IB_QPS_ERR,
}

impl QpState {
    pub(crate) fn from_raw(raw: bindings::ib_qp_state) -> Option<Self> {
        use QpState::*;
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error]
            .into_iter()
            .find(|state| *state as u32 == raw)
    }
}

/// The sizes of a queue pair. Each field is as in `ib_qp_cap`.
#[derive(Clone, Copy, Default)]
#[expect(missing_docs)]
pub struct QpCaps {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

impl QpCaps {
    pub(crate) fn from_raw(raw: &bindings::ib_qp_cap) -> Self {
        Self {
            max_send_wr: raw.max_send_wr,
            max_recv_wr: raw.max_recv_wr,
            max_send_sge: raw.max_send_sge,
            max_recv_sge: raw.max_recv_sge,
            max_inline_data: raw.max_inline_data,
        }
    }

    pub(crate) fn to_raw(self) -> bindings::ib_qp_cap {
        bindings::ib_qp_cap {
            max_send_wr: self.max_send_wr,
            max_recv_wr: self.max_recv_wr,
            max_send_sge: self.max_send_sge,
            max_recv_sge: self.max_recv_sge,
            max_inline_data: self.max_inline_data,
            max_rdma_ctxs: 0,
        }
    }
}

/// Rights to memory: `enum ib_access_flags`.
#[derive(Clone, Copy, Default)]
pub struct Access(pub(crate) i32);

impl Access {
    /// The adapter may write to it.
    pub const LOCAL_WRITE: Self = Self(bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE as i32);
    /// A peer may write to it.
    pub const REMOTE_WRITE: Self = Self(bindings::ib_access_flags_IB_ACCESS_REMOTE_WRITE as i32);
    /// A peer may read it.
    pub const REMOTE_READ: Self = Self(bindings::ib_access_flags_IB_ACCESS_REMOTE_READ as i32);

    /// These and the `other` rights.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether these include all of the `other` rights.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// What `ib_modify_qp` sets. Each field is as in `ib_qp_attr`.
#[derive(Clone, Copy, Default)]
#[expect(missing_docs)]
pub struct QpAttrs {
    pub state: QpState,
    pub port: u32,
    pub pkey_index: u16,
    pub qkey: u32,
    pub access_flags: Access,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub path: Address,
    pub path_mtu: u32,
    pub dest_qpn: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub min_rnr_timer: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl QpAttrs {
    /// Whether the peer is given any right or resource for RDMA or atomic operations.
    pub fn allows_remote_access(&self) -> bool {
        let remote = bindings::ib_access_flags_IB_ACCESS_REMOTE_READ
            | bindings::ib_access_flags_IB_ACCESS_REMOTE_WRITE
            | bindings::ib_access_flags_IB_ACCESS_REMOTE_ATOMIC;
        self.access_flags.0 & remote as i32 != 0 || self.max_dest_rd_atomic != 0
    }

    pub(crate) fn to_raw(self) -> bindings::ib_qp_attr {
        bindings::ib_qp_attr {
            qp_state: self.state as u32,
            cur_qp_state: self.state as u32,
            port_num: self.port,
            pkey_index: self.pkey_index,
            qkey: self.qkey,
            qp_access_flags: self.access_flags.0,
            max_rd_atomic: self.max_rd_atomic,
            max_dest_rd_atomic: self.max_dest_rd_atomic,
            ah_attr: self.path.to_raw(),
            path_mtu: self.path_mtu,
            dest_qp_num: self.dest_qpn,
            rq_psn: self.rq_psn,
            sq_psn: self.sq_psn,
            min_rnr_timer: self.min_rnr_timer,
            timeout: self.timeout,
            retry_cnt: self.retry_cnt,
            rnr_retry: self.rnr_retry,
            ..pin_init::zeroed()
        }
    }
}

/// How a work request ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Status {
    /// It was carried out.
    #[default]
    Success = bindings::ib_wc_status_IB_WC_SUCCESS,
    /// The message is too long for the port or the buffer.
    LocalLength = bindings::ib_wc_status_IB_WC_LOC_LEN_ERR,
    /// The request makes no sense.
    LocalQpOperation = bindings::ib_wc_status_IB_WC_LOC_QP_OP_ERR,
    /// The request names memory that the adapter may not use.
    LocalProtection = bindings::ib_wc_status_IB_WC_LOC_PROT_ERR,
    /// The queue was in error.
    Flushed = bindings::ib_wc_status_IB_WC_WR_FLUSH_ERR,
    /// A region could not be registered or invalidated.
    MemoryBind = bindings::ib_wc_status_IB_WC_MW_BIND_ERR,
    /// The peer has not granted that access to that memory.
    RemoteAccess = bindings::ib_wc_status_IB_WC_REM_ACCESS_ERR,
    /// The receiver's buffer was too short, or its queue pair does not take such a request.
    RemoteInvalidRequest = bindings::ib_wc_status_IB_WC_REM_INV_REQ_ERR,
    /// The receiver could not use its buffer.
    RemoteOperation = bindings::ib_wc_status_IB_WC_REM_OP_ERR,
    /// The receiver never answered.
    RetryExceeded = bindings::ib_wc_status_IB_WC_RETRY_EXC_ERR,
    /// The receiver never had a buffer.
    RnrRetryExceeded = bindings::ib_wc_status_IB_WC_RNR_RETRY_EXC_ERR,
}
