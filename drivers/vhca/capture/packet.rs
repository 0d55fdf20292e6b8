// SPDX-License-Identifier: GPL-2.0

//! A packet as it is on a cable, from its local route header to its variant CRC.

use super::crc;
use crate::{offload::FRAME_LEN, qp::MASK_24, smp::put, wire::Header};
use core::ops::Range;
use rdma_provider::{Payload, GRH_LEN};

const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
const ICRC_LEN: usize = 4;
const VCRC_LEN: usize = 2;

/// The longest of the extended transport headers.
pub(super) const RETH_LEN: usize = 16;
pub(super) const MAX_LEN: usize =
    LRH_LEN + GRH_LEN + BTH_LEN + RETH_LEN + FRAME_LEN + ICRC_LEN + VCRC_LEN;

const MANAGEMENT_LANE: u8 = 15;

/// What follows the local route header.
const NEXT_IS_BTH: u8 = 2;
const NEXT_IS_GRH: u8 = 3;

/// In the base transport header: no path migration is under way.
const MIGRATED: u8 = 0x40;

pub(super) struct Packet<'a> {
    pub(super) header: Header,
    pub(super) opcode: u8,
    pub(super) wants_ack: bool,
    /// A DETH, a RETH, an AETH or nothing.
    pub(super) extension: &'a [u8],
    pub(super) payload: Payload<'a>,
    /// The bytes of `payload` that this packet carries.
    pub(super) part: Range<usize>,
}

impl Packet<'_> {
    fn route_len(&self) -> usize {
        LRH_LEN + self.header.grh.map_or(0, |grh| grh.len())
    }

    fn headers_len(&self) -> usize {
        self.route_len() + BTH_LEN + self.extension.len()
    }

    pub(super) fn len(&self) -> usize {
        self.headers_len() + self.part.len().next_multiple_of(4) + ICRC_LEN + VCRC_LEN
    }

    /// Builds it at the start of `frame`, and returns it.
    pub(super) fn write<'a>(&self, frame: &'a mut [u8]) -> Option<&'a [u8]> {
        let frame = frame.get_mut(..self.len())?;
        put(frame, 0, &self.lrh());
        if let Some(grh) = &self.header.grh {
            put(frame, LRH_LEN, grh);
        }
        put(frame, self.route_len(), &self.bth());
        put(frame, self.route_len() + BTH_LEN, self.extension);
        let (data, rest) = frame[self.headers_len()..].split_at_mut(self.part.len());
        self.payload.read_at(self.part.start, data).ok()?;
        rest.fill(0);
        seal(frame);
        Some(frame)
    }

    fn lrh(&self) -> [u8; LRH_LEN] {
        let header = &self.header;
        let is_smp = header.src_qpn == 0;
        let lane = if is_smp { MANAGEMENT_LANE } else { 0 };
        let next = header.grh.map_or(NEXT_IS_BTH, |_| NEXT_IS_GRH);
        let words = ((self.len() - VCRC_LEN) / 4) as u16;
        let mut lrh = [0; LRH_LEN];
        put(&mut lrh, 0, &[lane << 4, (header.sl << 4) | next]);
        put(&mut lrh, 2, &header.dlid.to_be_bytes());
        put(&mut lrh, 4, &words.to_be_bytes());
        put(&mut lrh, 6, &header.slid.to_be_bytes());
        lrh
    }

    fn bth(&self) -> [u8; BTH_LEN] {
        let header = &self.header;
        let padding = (self.part.len().wrapping_neg() % 4) as u8;
        let flags = (u8::from(header.solicited) << 7) | MIGRATED | (padding << 4);
        let sequence = (u32::from(self.wants_ack) << 31) | (header.psn & MASK_24);
        let mut bth = [0; BTH_LEN];
        put(&mut bth, 0, &[self.opcode, flags]);
        put(&mut bth, 2, &header.pkey.to_be_bytes());
        put(&mut bth, 4, &(header.dest_qpn & MASK_24).to_be_bytes());
        put(&mut bth, 8, &sequence.to_be_bytes());
        bth
    }
}

/// Fills in the CRCs that end `frame`.
pub(crate) fn seal(frame: &mut [u8]) {
    let is_global = frame[1] & 3 == NEXT_IS_GRH;
    let bth = LRH_LEN + if is_global { GRH_LEN } else { 0 };
    let (icrc_at, vcrc_at) = (frame.len() - VCRC_LEN - ICRC_LEN, frame.len() - VCRC_LEN);

    // The invariant CRC has ones for all that a switch or a router may change.
    let mut masked = [0; LRH_LEN + GRH_LEN + BTH_LEN];
    let masked = &mut masked[..bth + BTH_LEN];
    masked.copy_from_slice(&frame[..bth + BTH_LEN]);
    masked[0] |= 0xf0;
    masked[bth + 4] = 0xff;
    if is_global {
        let (lrh, grh) = masked.split_at_mut(LRH_LEN);
        lrh.fill(0xff);
        // The traffic class, the flow label and the hop limit.
        grh[0] |= 0x0f;
        grh[1..4].fill(0xff);
        grh[7] = 0xff;
    }
    let icrc = crc::INVARIANT.of(&[masked, &frame[masked.len()..icrc_at]]);
    put(frame, icrc_at, &icrc.to_le_bytes());
    let vcrc = crc::VARIANT.of(&[&frame[..vcrc_at]]) as u16;
    put(frame, vcrc_at, &vcrc.to_le_bytes());
}
