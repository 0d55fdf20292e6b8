// SPDX-License-Identifier: GPL-2.0

//! The limits and quirks of a real adapter. The manual says where each is in mlx4.

use kernel::prelude::*;
use rdma_provider::{CreateFlags, Features, QpCaps, QpKind};

/// The sizes of the parts of a send queue's entry.
const CONTROL: u32 = 16;
const GATHER: u32 = 16;
const REMOTE_ADDRESS: u32 = 16;
const DATAGRAM: u32 = 48;
const INLINE_HEADER: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Profile {
    None,
    ConnectX3,
}

/// What a profile says in plain numbers.
pub(crate) struct Facts {
    pub(crate) name: &'static str,
    pub(crate) firmware: &'static str,
    /// Of one of the four lanes, as `enum ib_port_speed`.
    pub(crate) speed: u8,
    pub(crate) max_qp_wr: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_srq_wr: u32,
    pub(crate) max_srq_sge: u32,
}

impl Profile {
    pub(crate) fn parse(word: &str) -> Result<Self> {
        let all = [Self::None, Self::ConnectX3];
        let found = all.into_iter().find(|this| this.facts().name == word);
        found.ok_or(EINVAL)
    }

    pub(crate) fn facts(self) -> &'static Facts {
        const QDR: u8 = 4;
        const FDR: u8 = 16;

        match self {
            Self::None => &Facts {
                name: "none",
                firmware: "",
                speed: QDR,
                max_qp_wr: 16384,
                max_send_sge: 32,
                max_srq_wr: 16384,
                max_srq_sge: 32,
            },
            Self::ConnectX3 => &Facts {
                name: "connectx3",
                firmware: "2.42.5000",
                speed: FDR,
                max_qp_wr: 16351,
                max_send_sge: 32,
                max_srq_wr: 16383,
                max_srq_sge: 31,
            },
        }
    }

    /// Fails unless a queue pair of this `kind` can be made with `flags`.
    pub(crate) fn check_flags(self, kind: QpKind, flags: CreateFlags, has: &Features) -> Result {
        let is_ud = kind == QpKind::Ud;
        if flags.block_loopback && !has.block_loopback {
            return Err(EOPNOTSUPP);
        }
        // mlx4 does not ask whether LSO was advertised.
        let (lso_is_allowed, error) = match self {
            Self::ConnectX3 => (is_ud, EINVAL),
            Self::None => (is_ud && has.lso, EOPNOTSUPP),
        };
        if flags.lso && !lso_is_allowed {
            return Err(error);
        }
        Ok(())
    }

    /// The sizes that a queue pair gets, which may be more than were `asked` for.
    pub(crate) fn size(
        self,
        kind: QpKind,
        lso: bool,
        asked: QpCaps,
        max_sge: u32,
        max_inline: u32,
    ) -> Result<QpCaps> {
        let is_management = matches!(kind, QpKind::Smi | QpKind::Gsi);
        let max_inline = if is_management { 0 } else { max_inline };
        // mlx4 makes room for what is asked, and then gives none.
        if asked.max_inline_data > max_inline && (self != Self::ConnectX3 || is_management) {
            return Err(EINVAL);
        }
        if asked.max_send_sge > max_sge {
            return Err(EINVAL);
        }
        let (requests, entries, inline) = match (self, kind) {
            _ if asked.max_send_wr > self.facts().max_qp_wr => return Err(EINVAL),
            (Self::ConnectX3, QpKind::Rc | QpKind::Ud) => mlx4_send_queue(kind, lso, &asked)?,
            _ => (asked.max_send_wr, asked.max_send_sge, max_inline),
        };
        Ok(QpCaps {
            max_send_wr: requests,
            max_send_sge: entries.min(max_sge),
            max_inline_data: inline.min(max_inline),
            ..asked
        })
    }
}

/// A send queue's requests, and the entries and the inline bytes that fit in each.
type Sizes = (u32, u32, u32);

/// The bytes of a slot that has `fixed` ones, and room for either form of the `asked` data.
fn needed(fixed: u32, asked: &QpCaps, limit: u32) -> Result<u32> {
    let inline = asked.max_inline_data.saturating_add(INLINE_HEADER);
    let bytes = fixed.saturating_add(inline.max(asked.max_send_sge * GATHER));
    (bytes <= limit).then_some(bytes).ok_or(EINVAL)
}

/// Both a slot's size and their number are powers of two. The adapter reads 2 KiB ahead, so those
/// slots and one more are never used.
fn mlx4_send_queue(kind: QpKind, lso: bool, asked: &QpCaps) -> Result<Sizes> {
    const MAX_SLOT: u32 = 1008;
    const MASKED_ATOMIC: u32 = 32;
    const LSO_HEADER: u32 = 128;

    let fixed = match kind {
        QpKind::Rc => CONTROL + REMOTE_ADDRESS + MASKED_ATOMIC,
        _ => CONTROL + DATAGRAM + u32::from(lso) * LSO_HEADER,
    };
    let slot = needed(fixed, asked, MAX_SLOT)?.next_power_of_two();
    let unused = 2048 / slot.max(1) + 1;
    let slots = (asked.max_send_wr + unused).next_power_of_two();
    let room = slot.min(MAX_SLOT) - fixed;
    Ok((slots - unused, room / GATHER, room - INLINE_HEADER))
}
