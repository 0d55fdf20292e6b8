// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those that `ib_ipoib` has too keep its defaults and its ranges.

use param_ext::{parameter, Text};

parameter!(
    static HCAS: Text = Text::UNSET,
    "hcas", "charp", "Serve only these adapters, such as mlx5_0,mlx5_1 (default: all)"
);
parameter!(
    pub(crate) static CONNECTED: bool = false,
    "connected", "bool", "Start new interfaces in connected mode (default: datagram)"
);
parameter!(
    static SEND_QUEUE_SIZE: i32 = 128,
    "send_queue_size", "int", "Entries in each send queue (default: 128)"
);
parameter!(
    static RECV_QUEUE_SIZE: i32 = 256,
    "recv_queue_size", "int", "Buffers in the UD and the shared receive queue (default: 256)"
);
parameter!(
    static MAX_NONSRQ_CONN_QP: i32 = 128,
    "max_nonsrq_conn_qp", "int", "Connections accepted by a port with no SRQ (default: 128)"
);

fn adapter_names() -> impl Iterator<Item = &'static [u8]> {
    let list = HCAS.get().get().unwrap_or_default().to_bytes();
    list.split(|&byte| byte == b',' || byte.is_ascii_whitespace())
        .filter(|name| !name.is_empty())
}

/// Whether `hcas=` names any adapter.
pub(crate) fn chooses_adapters() -> bool {
    adapter_names().next().is_some()
}

pub(crate) fn serves(adapter: &[u8]) -> bool {
    !chooses_adapters() || adapter_names().any(|name| name.eq_ignore_ascii_case(adapter))
}

pub(crate) fn send_queue_size() -> u32 {
    let size = SEND_QUEUE_SIZE.get().clamp(128, 8192);
    size.unsigned_abs().next_power_of_two()
}

pub(crate) fn recv_queue_size() -> u32 {
    RECV_QUEUE_SIZE.get().clamp(2, 8192).unsigned_abs()
}

pub(crate) fn max_connections_without_srq() -> usize {
    MAX_NONSRQ_CONN_QP.get().clamp(0, 4096).unsigned_abs() as usize
}
