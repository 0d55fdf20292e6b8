// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those that `ib_ipoib` has too keep its defaults and its ranges.

use core::ops::RangeInclusive;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use param_ext::{parameter, Text};

parameter!(
    static HCAS: Text = Text::UNSET,
    "hcas", "charp", read_only, "Serve only these adapters, such as mlx5_0,mlx5_1 (default: all)"
);
parameter!(
    pub(crate) static CONNECTED: bool = false,
    "connected", "bool", read_only, "Start new interfaces in connected mode (default: datagram)"
);
parameter!(
    static SEND_QUEUE_SIZE: i32 = 128,
    "send_queue_size", "int", read_only,
    "Entries in each send queue (default: 128)"
);
parameter!(
    static RECV_QUEUE_SIZE: i32 = UNSET,
    "recv_queue_size", "int", read_only,
    "Buffers in the UD and the shared receive queue (default: 256 and up, as needed)"
);
parameter!(
    static MAX_NONSRQ_CONN_QP: i32 = 128,
    "max_nonsrq_conn_qp", "int", read_only,
    "Connections accepted by a port with no SRQ (default: 128)"
);
parameter!(
    static TX_MEMORY_MIB: i32 = 64,
    "tx_memory_mib", "int", read_only,
    "Memory for each port's outgoing packets, in MiB (default: 64)"
);
parameter!(
    static DEBUG_LEVEL: i32 = 0,
    "debug_level", "int", writable, "Log paths and connections, if above 0"
);
parameter!(
    static MCAST_DEBUG_LEVEL: i32 = 0,
    "mcast_debug_level", "int", writable, "Log multicast joins, if above 0"
);

/// The most lanes that an interface can have. A lane is a transmit queue with its NAPI instance and
/// CQs.
pub(crate) const MAX_LANES: usize = 8;

/// The value of a parameter that was not given, until [`settle`] has replaced it.
const UNSET: i32 = i32::MIN;
static HAS_RECV_QUEUE_SIZE: AtomicFlag = AtomicFlag::new(false);

/// The least size of a receive queue for which the operator has set none.
pub(crate) const LEAST_RECV_QUEUE_SIZE: u32 = 256;
pub(crate) const SEND_QUEUE_SIZES: RangeInclusive<u32> = 128..=8192;
pub(crate) const RECEIVE_QUEUE_SIZES: RangeInclusive<u32> = 2..=8192;

/// Clamps a requested queue `size` to `range`, and rounds it up to a power of two.
fn fit(size: u32, range: RangeInclusive<u32>) -> u32 {
    size.clamp(*range.start(), *range.end()).next_power_of_two()
}

/// Clamps the numeric parameters to their ranges when the module loads. The results are written
/// back, so that sysfs shows the values in use.
pub(crate) fn settle() {
    match RECV_QUEUE_SIZE.get() {
        UNSET => RECV_QUEUE_SIZE.set(LEAST_RECV_QUEUE_SIZE as i32),
        _ => HAS_RECV_QUEUE_SIZE.store(true, Relaxed),
    }
    for (size, range) in [
        (&SEND_QUEUE_SIZE, SEND_QUEUE_SIZES),
        (&RECV_QUEUE_SIZE, RECEIVE_QUEUE_SIZES),
    ] {
        size.set(fit(size.get().max(0).unsigned_abs(), range) as i32);
    }
    MAX_NONSRQ_CONN_QP.set(MAX_NONSRQ_CONN_QP.get().clamp(0, 4096));
    TX_MEMORY_MIB.set(TX_MEMORY_MIB.get().clamp(8, 16384));
}

fn adapter_names() -> impl Iterator<Item = &'static [u8]> {
    let list = HCAS.get().get().unwrap_or_default().to_bytes();
    list.split(|&byte| byte == b',' || byte.is_ascii_whitespace())
        .filter(|name| !name.is_empty())
}

/// Whether `hcas=` names any adapter.
pub(crate) fn chooses_adapters() -> bool {
    adapter_names().next().is_some()
}

/// Whether `hcas=` lets the driver serve the adapter of this name.
pub(crate) fn serves(adapter: &[u8]) -> bool {
    !chooses_adapters() || adapter_names().any(|name| name.eq_ignore_ascii_case(adapter))
}

pub(crate) fn send_queue_size() -> u32 {
    SEND_QUEUE_SIZE.get().unsigned_abs()
}

/// The size of the receive queues, if the operator has set one.
pub(crate) fn recv_queue_size() -> Option<u32> {
    let size = RECV_QUEUE_SIZE.get().unsigned_abs();
    HAS_RECV_QUEUE_SIZE.load(Relaxed).then_some(size)
}

pub(crate) fn max_connections_without_srq() -> usize {
    MAX_NONSRQ_CONN_QP.get().unsigned_abs() as usize
}

/// The bytes that one port's outgoing packets may take.
pub(crate) fn tx_memory() -> usize {
    (TX_MEMORY_MIB.get().unsigned_abs() as usize).saturating_mul(1 << 20)
}

/// Whether debug logging is on for multicast groups or, if not `is_group`, for unicast peers.
pub(crate) fn wants_log(is_group: bool) -> bool {
    let level = if is_group {
        &MCAST_DEBUG_LEVEL
    } else {
        &DEBUG_LEVEL
    };
    level.get() > 0
}
