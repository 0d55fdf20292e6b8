// SPDX-License-Identifier: GPL-2.0

//! What the firmware says of itself. The limits are those that a ConnectX-3 is thought to have.

use super::register;
use crate::{control, queues::events::LOG_MAX_CQ};
use subnet::{
    agent::{MAX_GUIDS, PKEYS},
    port_info::MTU_4096,
    smp::put,
};

pub const VECTORS: u16 = 16;
pub const BAR2_LEN: u64 = 8 << 20;
pub const LOCAL_DMA_LKEY: u32 = 0x8000;
pub const LOG_MAX_QUEUE: u32 = 14;
pub const MAX_SEND_WQE: usize = 1008;

/// Bits of the device's flags.
mod flag {
    pub const RC: u64 = 1 << 0;
    pub const UD: u64 = 1 << 2;
    pub const SRQ: u64 = 1 << 6;
    pub const IPOIB_CSUM: u64 = 1 << 7;
    /// LSO headers may be longer than a cache line. mlx4_ib offers no LSO without that.
    pub const BIG_LSO_HEADER: u64 = 1 << 15;
    pub const UD_AV_PORT: u64 = 1 << 20;
    pub const UD_MCAST: u64 = 1 << 21;
    pub const PORT_MANAGEMENT_EVENTS: u64 = 1 << 59;
    pub const ENTRIES_OF_64_BYTES: u64 = 3 << 61;
}

/// What differs from one card to another.
#[derive(Clone, Copy)]
pub struct Options {
    pub second_port: bool,
    pub csum: bool,
    pub lso: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            second_port: false,
            csum: true,
            lso: true,
        }
    }
}

impl control::Options for Options {
    fn switches(&mut self) -> Vec<(&'static str, &mut bool)> {
        vec![
            ("second_port", &mut self.second_port),
            ("csum", &mut self.csum),
            ("lso", &mut self.lso),
        ]
    }
}

/// The answer to QUERY_FW.
pub fn describe_firmware(answer: &mut [u8]) {
    // The pages that it wants, and version 2.42.5000, whose last two parts change places.
    put(
        answer,
        0x00,
        [16, 2, 5000, 42].map(u16::to_be_bytes).as_flattened(),
    );
    // The revision of the command interface, and the logarithm of the commands in flight.
    (answer[0x0b], answer[0x0f]) = (3, 4);
    put(
        answer,
        0x20,
        &(register::CLEAR_INTERRUPT as u64).to_be_bytes(),
    );
    put(answer, 0x30, &(register::ERROR_BUFFER as u64).to_be_bytes());
    // The words in that buffer.
    answer[0x3b] = 1;
}

/// The answer to QUERY_PORT.
pub fn describe_port(answer: &mut [u8]) {
    const INFINIBAND: u8 = 1;

    (answer[0x00], answer[0x01]) = (INFINIBAND, MTU_4096);
    answer[0x07] = ((MAX_GUIDS.ilog2() << 4) | PKEYS.ilog2()) as u8;
    // The logarithms of the Ethernet tables' sizes, of which the driver warns if they are small.
    answer[0x0a] = 0x77;
}

impl Options {
    pub fn ports(&self) -> usize {
        1 + usize::from(self.second_port)
    }

    /// The answer to QUERY_DEV_CAP.
    pub fn describe(&self, answer: &mut [u8]) {
        const RESERVED_LKEY: u32 = 1 << 10;

        // Most are logarithms. The numbers that the firmware keeps for itself come before each limit.
        for (at, value) in [
            (0x10, LOG_MAX_QUEUE as u8), // WQEs in an SRQ
            (0x11, LOG_MAX_QUEUE as u8), // WQEs in a QP
            (0x12, 6),
            (0x13, 24), // QPs
            (0x14, 6 << 4),
            (0x15, 23),               // SRQs
            (0x19, LOG_MAX_CQ as u8), // CQEs in a CQ
            (0x1a, 7),
            (0x1b, 24), // CQs
            (0x1e, 2),
            (0x1f, 10), // EQs
            (0x22, 8),
            (0x1d, 24),     // Memory regions
            (0x20, 7 << 4), // Reserved entries of the page table
            (0x29, 7),
            (0x2b, 7),                       // RDMA READs in flight
            (0x2d, 17 * u8::from(self.lso)), // Bytes of LSO
            (0x35, 15),                      // The ACK delay
            (0x37, self.ports() as u8),
            (0x38, 30), // Bytes of a message
            (0x48, 8 << 4),
            (0x49, (BAR2_LEN.ilog2() - 20) as u8), // UARs
            (0x4b, 12),                            // Bytes of a page
            (0x51, 62),
            (0x55, 32), // SGEs of a send, and of a receive
            (0x64, 4 << 4),
            (0x65, 17), // PDs
        ] {
            answer[at] = value;
        }
        put(answer, 0x52, &(MAX_SEND_WQE as u16).to_be_bytes());
        put(answer, 0x56, &512u16.to_be_bytes());
        let flags = flag::RC
            | flag::UD
            | flag::SRQ
            | flag::BIG_LSO_HEADER
            | flag::UD_AV_PORT
            | flag::UD_MCAST
            | flag::PORT_MANAGEMENT_EVENTS
            | flag::ENTRIES_OF_64_BYTES
            | (flag::IPOIB_CSUM * u64::from(self.csum));
        put(answer, 0x40, &flags.to_be_bytes());
        // The sizes of the entries in its tables. The ninth is the page table.
        let sizes = [32, 256, 128, 64, 128, 128, 128, 64, 8, 64];
        put(answer, 0x80, sizes.map(u16::to_be_bytes).as_flattened());
        put(
            answer,
            0x94,
            [RESERVED_LKEY, LOCAL_DMA_LKEY]
                .map(u32::to_be_bytes)
                .as_flattened(),
        );
        // The size of the address space of those tables.
        put(answer, 0xa0, &(1u64 << 40).to_be_bytes());
    }
}
