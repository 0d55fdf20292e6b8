// SPDX-License-Identifier: GPL-2.0

//! The blocks of a pcapng file with one interface. Each function gives its bytes to `out`.
//!
//! Each packet is in an ERF record, as Wireshark does not read the link type of bare InfiniBand.

use super::Totals;
use crate::smp::put;
use kernel::time::NSEC_PER_SEC;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const INTERFACE_STATISTICS: u32 = 5;
const ENHANCED_PACKET: u32 = 6;

const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;
const LINKTYPE_ERF: u32 = 197;

const ERF_LEN: usize = 16;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 0x04;

const IF_TSRESOL: u16 = 9;
const ISB_IFRECV: u16 = 4;
const ISB_IFDROP: u16 = 5;

/// The most that a packet's block adds to it, and the length of the block that ends the file.
const PACKET_OVERHEAD: usize = 28 + ERF_LEN + 3 + 8;
const CLOSING_LEN: usize = 20 + 2 * 12 + 8;

/// Each part of `data`, and each option, is padded to whole words.
fn block(
    kind: u32,
    fields: &[u32],
    data: &[&[u8]],
    options: &[(u16, &[u8])],
    mut out: impl FnMut(&[u8]),
) {
    let padded = |bytes: &[u8]| bytes.len().next_multiple_of(4);
    let options_len: usize = options.iter().map(|(_, value)| 4 + padded(value)).sum();
    let data_len: usize = data.iter().map(|part| padded(part)).sum();
    let len = (8 + 4 * fields.len() + data_len + options_len + 8) as u32;
    let mut add = |bytes: &[u8]| {
        out(bytes);
        out(&[0; 3][..padded(bytes) - bytes.len()]);
    };
    for word in [kind, len].iter().chain(fields) {
        add(&word.to_le_bytes());
    }
    data.iter().for_each(|part| add(part));
    for (code, value) in options {
        add(&(u32::from(*code) | ((value.len() as u32) << 16)).to_le_bytes());
        add(value);
    }
    // The end of the options.
    add(&[0; 4]);
    add(&len.to_le_bytes());
}

/// Starts a file. Files can be joined end to end.
pub(super) fn open(mut out: impl FnMut(&[u8])) {
    // Version 1.0, and no length.
    let fields = [BYTE_ORDER_MAGIC, 1, u32::MAX, u32::MAX];
    block(SECTION_HEADER, &fields, &[], &[], &mut out);
    // No packet is cut short, and times are in nanoseconds.
    let (fields, options) = ([LINKTYPE_ERF, 0], [(IF_TSRESOL, &[9][..])]);
    block(INTERFACE_DESCRIPTION, &fields, &[], &options, out);
}

/// Enough for a packet of `len` bytes, and for closing the file after it.
pub(super) fn room_for(len: usize) -> usize {
    len + PACKET_OVERHEAD + CLOSING_LEN
}

/// Adds a packet, before which `gap` others are missing.
pub(super) fn packet(time_ns: i64, gap: u64, frame: &[u8], out: impl FnMut(&[u8])) {
    let (seconds, rest) = (time_ns / NSEC_PER_SEC, time_ns % NSEC_PER_SEC);
    let fixed_point = (seconds << 32) | ((rest << 32) / NSEC_PER_SEC);
    let len = (ERF_LEN + frame.len()) as u16;
    let mut erf = [0; ERF_LEN];
    put(&mut erf, 0, &fixed_point.to_le_bytes());
    put(&mut erf, 8, &[ERF_INFINIBAND, ERF_VARYING_LENGTH]);
    put(&mut erf, 10, &len.to_be_bytes());
    put(
        &mut erf,
        12,
        &gap.try_into().unwrap_or(u16::MAX).to_be_bytes(),
    );
    put(&mut erf, 14, &(frame.len() as u16).to_be_bytes());

    let fields = [
        0,
        (time_ns >> 32) as u32,
        time_ns as u32,
        len.into(),
        len.into(),
    ];
    block(ENHANCED_PACKET, &fields, &[&erf, frame], &[], out);
}

pub(super) fn close(time_ns: i64, totals: Totals, out: impl FnMut(&[u8])) {
    let fields = [0, (time_ns >> 32) as u32, time_ns as u32];
    let options = [
        (ISB_IFRECV, &totals.packets.to_le_bytes()[..]),
        (ISB_IFDROP, &totals.dropped.to_le_bytes()[..]),
    ];
    block(INTERFACE_STATISTICS, &fields, &[], &options, out);
}
