// SPDX-License-Identifier: GPL-2.0

//! The headers in front of a message.

use crate::{port_info::mtu_bytes, Gid};

pub const FIRST_MULTICAST_LID: u16 = 0xc000;
pub const PERMISSIVE_LID: u16 = 0xffff;
pub const MULTICAST_QPN: u32 = 0xff_ffff;
pub const GRH_LEN: usize = 40;

const DEFAULT_PKEY: u16 = 0xffff;

/// What a message's local route, global route and transport headers say.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub slid: u16,
    pub dlid: u16,
    pub sl: u8,
    pub pkey: u16,
    pub src_qpn: u32,
    pub dest_qpn: u32,
    pub qkey: u32,
    pub psn: u32,
    pub solicited: bool,
    pub grh: Option<[u8; GRH_LEN]>,
}

impl Header {
    #[inline]
    pub fn is_multicast(&self) -> bool {
        (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&self.dlid)
    }

    /// The group of a well-formed multicast message.
    pub fn group(&self) -> Option<&Gid> {
        let grh = self
            .grh
            .as_ref()
            .filter(|_| self.dest_qpn == MULTICAST_QPN)?;
        grh.last_chunk()
    }

    pub fn smp(slid: u16, dlid: u16) -> Self {
        Self {
            slid,
            dlid,
            pkey: DEFAULT_PKEY,
            ..Self::default()
        }
    }
}

/// How many packets carry a message of `len` bytes on a path with that `mtu` code.
#[inline(always)]
pub fn packets(len: usize, mtu: u8) -> u32 {
    ((len.saturating_sub(1) / mtu_bytes(mtu)) as u32).wrapping_add(1)
}

/// The part of an address that goes into a global route header.
#[derive(Clone, Copy, Default)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub sgid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

impl GlobalRoute {
    /// The header of a datagram with `len` bytes of payload.
    pub fn header(&self, sgid: &Gid, len: usize) -> [u8; GRH_LEN] {
        const NEXT_HEADER_IBA: u8 = 0x1b;
        // The base and datagram transport headers, and the invariant CRC.
        const OVERHEAD: usize = 12 + 8 + 4;

        let first =
            (6 << 28) | (u32::from(self.traffic_class) << 20) | (self.flow_label & 0xf_ffff);
        let mut grh = [0; GRH_LEN];
        grh[..4].copy_from_slice(&first.to_be_bytes());
        grh[4..6].copy_from_slice(&((len.next_multiple_of(4) + OVERHEAD) as u16).to_be_bytes());
        grh[6] = NEXT_HEADER_IBA;
        grh[7] = self.hop_limit;
        grh[8..24].copy_from_slice(sgid);
        grh[24..].copy_from_slice(&self.dgid);
        grh
    }
}
