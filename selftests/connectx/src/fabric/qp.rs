// SPDX-License-Identifier: GPL-2.0

//! A queue pair's transport state, and the sends that it has been given.

use crate::{host::Memory, violation::Checked};
use std::{collections::VecDeque, time::Instant};
use subnet::{faults::Kind, header::GlobalRoute};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QpKind {
    Smi,
    Gsi,
    Ud,
    Rc,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QpState {
    Reset,
    Init,
    Rtr,
    Rts,
    /// A datagram could not be sent. Receiving goes on.
    SendError,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Success,
    LocalLength,
    LocalOperation,
    LocalProtection,
    Flushed,
    RemoteInvalidRequest,
    RemoteOperation,
    RetryExceeded,
    RnrRetryExceeded,
}

impl Status {
    /// The syndrome in an error CQE, which is the same for mlx4 and mlx5.
    pub fn syndrome(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::LocalLength => 0x01,
            Self::LocalOperation => 0x02,
            Self::LocalProtection => 0x04,
            Self::Flushed => 0x05,
            Self::RemoteInvalidRequest => 0x12,
            Self::RemoteOperation => 0x14,
            Self::RetryExceeded => 0x15,
            Self::RnrRetryExceeded => 0x16,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Path {
    pub dlid: u16,
    pub sl: u8,
    pub path_bits: u8,
    pub global: Option<GlobalRoute>,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub path: Path,
    pub qpn: u32,
    pub qkey: u32,
    /// The P_Key of a datagram whose headers the driver has built, in place of the QP's.
    pub pkey: Option<u16>,
}

/// What the driver has set. Timeouts, timers and the MTU are in the specification's codes.
#[derive(Clone, Copy, Default)]
pub struct Context {
    /// The port's index.
    pub port: usize,
    pub pkey_index: u16,
    pub qkey: u32,
    pub path: Path,
    pub mtu: u8,
    pub remote_qpn: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub ack_timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub rnr_timer: u8,
    pub allows_rdma: bool,
    pub uses_srq: bool,
    pub blocks_loopback: bool,
    /// The number that its datagrams bear in place of its own.
    pub source_qpn: Option<u32>,
    /// It is only a send queue, of the QP that has this number.
    pub sends_for: Option<u32>,
    /// The card's driver keeps it for itself.
    pub is_internal: bool,
}

pub enum Piece {
    Inline(Vec<u8>),
    /// It is read at each transmission, so a buffer that was freed too soon shows.
    Memory {
        address: u64,
        len: usize,
    },
}

/// A send. The default does nothing but complete.
#[derive(Default)]
pub struct Request {
    /// `None` if there is nothing to send.
    pub pieces: Option<Vec<Piece>>,
    pub address: Address,
    pub solicited: bool,
    pub wants_checksums: bool,
    /// For LSO: the length of the headers, with which the pieces start, and of a segment's payload.
    pub segments: Option<(usize, usize)>,
    /// The card has found it faulty, and it is to fail in its turn.
    pub failure: Option<Status>,
    /// The earliest time for its next transmission.
    pub start: Option<Instant>,
}

impl Request {
    pub(super) fn gather(&self, memory: &Memory) -> Checked<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in self.pieces.iter().flatten() {
            match *piece {
                Piece::Inline(ref inline) => bytes.extend(inline),
                Piece::Memory { address, len } => {
                    let start = bytes.len();
                    bytes.resize(start + len, 0);
                    memory.read_into(address, &mut bytes[start..])?;
                }
            }
        }
        Ok(bytes)
    }
}

/// How the oldest send of an RC QP has fared.
#[derive(Clone, Copy, Default)]
pub(super) struct Attempts {
    pub was_sent: bool,
    /// Its last transmission got no answer.
    pub is_unanswered: bool,
    pub timeouts: u8,
    pub rnr_naks: u8,
}

pub struct Qp {
    pub kind: QpKind,
    pub context: Context,
    pub(super) state: QpState,
    pub(super) sends: VecDeque<Request>,
    pub(super) attempts: Attempts,
    pub(super) has_received: bool,
}

impl Qp {
    pub fn new(kind: QpKind, context: Context) -> Self {
        Self {
            kind,
            context,
            state: QpState::Reset,
            sends: VecDeque::new(),
            attempts: Attempts::default(),
            has_received: false,
        }
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub(super) fn can_receive(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts | QpState::SendError)
    }

    /// The kind of fault that strikes its sends. MADs have kinds of their own.
    pub(super) fn fault_kind(&self) -> Option<Kind> {
        match self.kind {
            _ if self.context.is_internal => None,
            QpKind::Smi | QpKind::Gsi => None,
            QpKind::Ud => Some(Kind::Ud),
            QpKind::Rc => Some(Kind::Rc),
        }
    }
}
