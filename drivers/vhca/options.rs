// SPDX-License-Identifier: GPL-2.0

//! What is chosen when an adapter is made.

use crate::agent::{MAX_GUIDS, PKEYS};
use kernel::{fmt, prelude::*};
use rdma_provider::{Features, Id, Limits};

pub(crate) const MAX_PORTS: u8 = 2;
pub(crate) const MAX_VECTORS: u8 = 64;
pub(crate) const MAX_QPS: Id = 24576;
pub(crate) const MAX_CQS: Id = 8192;
pub(crate) const MAX_SRQS: Id = 256;
pub(crate) const MAX_VFS: u8 = 16;
/// Unanswered READs of a queue pair, in each direction.
pub(crate) const MAX_READS: u8 = 16;
const MAX_NUMBER: u16 = 999;
const MAX_QPN_SEED: u32 = 1000;
const MAX_WR: u32 = 16384;
const MAX_SGE: u32 = 32;
const MAX_INLINE: u32 = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// The N of `vhcaN`.
    pub(crate) number: u16,
    pub(crate) ports: u8,
    pub(crate) virtual_dma: bool,
    pub(crate) intree: bool,
    pub(crate) vectors: u8,
    pub(crate) qpn_seed: u32,
    pub(crate) rc: bool,
    srq: bool,
    pub(crate) srq_limit: bool,
    max_srq_wr: u32,
    max_srq_sge: u32,
    max_send_sge: u32,
    pub(crate) max_inline: u32,
    pub(crate) guids: u8,
    pub(crate) cq_moderation: bool,
    pub(crate) features: Features,
}

/// Parses `vhcaN`.
pub(crate) fn parse_name(word: &str) -> Result<u16> {
    let digits = word.strip_prefix("vhca").ok_or(EINVAL)?;
    if digits.starts_with('+') || (digits.starts_with('0') && digits != "0") {
        return Err(EINVAL);
    }
    let number = digits.parse().ok().filter(|number| *number <= MAX_NUMBER);
    number.ok_or(EINVAL)
}

pub(crate) fn parse_switch(word: &str) -> Result<bool> {
    match word {
        "1" | "on" | "y" | "yes" | "true" => Ok(true),
        "0" | "off" | "n" | "no" | "false" => Ok(false),
        _ => Err(EINVAL),
    }
}

fn parse_size<T: core::str::FromStr + PartialOrd + From<u8>>(word: &str, max: T) -> Result<T> {
    let size = word.parse().ok();
    size.filter(|size| (T::from(1)..=max).contains(size))
        .ok_or(EINVAL)
}

impl Options {
    /// Parses `vhcaN [option=value]...`, in lower case.
    pub(crate) fn parse(line: &str) -> Result<Self> {
        let mut words = line.split_ascii_whitespace();
        let number = parse_name(words.next().ok_or(EINVAL)?)?;
        let mut this = Self {
            number,
            ports: 1,
            virtual_dma: false,
            intree: true,
            vectors: 4,
            qpn_seed: 0,
            rc: true,
            srq: true,
            srq_limit: true,
            max_srq_wr: MAX_WR,
            max_srq_sge: MAX_SGE,
            max_send_sge: MAX_SGE,
            max_inline: 0,
            guids: 1,
            cq_moderation: false,
            features: Features {
                checksum: false,
                lso: false,
                block_loopback: true,
                is_vf: false,
                vfs: 0,
                firmware: "1.0.0",
            },
        };
        for word in words {
            match word.split_once('=').ok_or(EINVAL)? {
                ("ports", value) => this.ports = parse_size(value, MAX_PORTS)?,
                ("dma", "real") => this.virtual_dma = false,
                ("dma", "virtual") => this.virtual_dma = true,
                ("intree", value) => this.intree = parse_switch(value)?,
                ("vectors", value) => this.vectors = parse_size(value, MAX_VECTORS)?,
                ("rc", value) => this.rc = parse_switch(value)?,
                ("srq", value) => this.srq = parse_switch(value)?,
                ("srq_limit", value) => this.srq_limit = parse_switch(value)?,
                ("qpn_seed", "0") => this.qpn_seed = 0,
                ("qpn_seed", value) => this.qpn_seed = parse_size(value, MAX_QPN_SEED)?,
                ("max_srq_wr", value) => this.max_srq_wr = parse_size(value, MAX_WR)?,
                ("max_srq_sge", value) => this.max_srq_sge = parse_size(value, MAX_SGE)?,
                ("max_send_sge", value) => this.max_send_sge = parse_size(value, MAX_SGE)?,
                ("max_inline", "0") => this.max_inline = 0,
                ("max_inline", value) => this.max_inline = parse_size(value, MAX_INLINE)?,
                ("csum", value) => this.features.checksum = parse_switch(value)?,
                ("lso", value) => this.features.lso = parse_switch(value)?,
                ("block_loopback", value) => this.features.block_loopback = parse_switch(value)?,
                ("cq_moderation", value) => this.cq_moderation = parse_switch(value)?,
                ("guids", value) => this.guids = parse_size(value, MAX_GUIDS)?,
                ("vf", value) => this.features.is_vf = parse_switch(value)?,
                ("vfs", "0") => this.features.vfs = 0,
                ("vfs", value) => this.features.vfs = parse_size(value, MAX_VFS)?,
                _ => return Err(EINVAL),
            }
        }
        if this.features.is_vf && this.features.vfs != 0 {
            return Err(EINVAL);
        }
        Ok(this)
    }

    /// The GUID of a port, or of the node for port 0. It is locally administered.
    ///
    /// It depends on the number of ports, since opensm crashes if a node that it knows gains one.
    pub(crate) fn guid(&self, port: u8) -> u64 {
        let port = port + (self.ports - 1) * 0x10;
        let [high, low] = self.number.to_be_bytes();
        u64::from_be_bytes([0x02, b'v', b'h', b'c', b'a', high, low, port])
    }

    pub(crate) fn limits(&self) -> Limits {
        let with_srq = |limit| if self.srq { limit } else { 0 };
        Limits {
            max_qp: MAX_QPS.into(),
            max_qp_wr: MAX_WR,
            max_send_sge: self.max_send_sge,
            max_recv_sge: MAX_SGE,
            max_cq: MAX_CQS.into(),
            max_cqe: (1 << 22) - 1,
            max_pd: 1 << 15,
            max_ah: 1 << 16,
            max_mr: 1 << 16,
            max_fast_reg_page_list_len: 512,
            max_qp_rd_atom: MAX_READS,
            max_srq: with_srq(MAX_SRQS.into()),
            max_srq_wr: with_srq(self.max_srq_wr),
            max_srq_sge: with_srq(self.max_srq_sge),
            max_mcast_grp: 8192,
            max_pkeys: PKEYS as u16,
            // 134 ms, as Mellanox adapters report.
            local_ca_ack_delay: 15,
            gids: self.guids,
        }
    }

    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "ports={} dma={} intree={} vectors={} rc={} srq={} srq_limit={} max_srq_wr={} \
             max_srq_sge={} max_send_sge={} qpn_seed={} csum={} lso={} \
             block_loopback={} cq_moderation={} guids={} vf={} vfs={} \
             max_inline={}",
            self.ports,
            if self.virtual_dma { "virtual" } else { "real" },
            u8::from(self.intree),
            self.vectors,
            u8::from(self.rc),
            u8::from(self.srq),
            u8::from(self.srq_limit),
            self.max_srq_wr,
            self.max_srq_sge,
            self.max_send_sge,
            self.qpn_seed,
            u8::from(self.features.checksum),
            u8::from(self.features.lso),
            u8::from(self.features.block_loopback),
            u8::from(self.cq_moderation),
            self.guids,
            u8::from(self.features.is_vf),
            self.features.vfs,
            self.max_inline,
        )
    }
}
