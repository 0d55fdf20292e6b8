// SPDX-License-Identifier: GPL-2.0

//! Send queues, and the parts of their WQEs.

use super::{Shape, SEGMENT, TOP_BIT};
use crate::{
    fabric::{Hca, Piece, Request, Status},
    firmware::get64,
    require, violation,
    violation::{Checked, Misuse},
};
use std::collections::VecDeque;
use subnet::smp::get32;

const LONGEST_MESSAGE: usize = 1 << 30;

pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND: u8 = 0x0a;
    pub const LSO: u8 = 0x0e;
}

pub struct SendQueue {
    pub shape: Shape,
    pub cqn: u32,
    pub uar: u32,
    /// How many entries the card has read.
    pub fetched: u16,
    pub sent: VecDeque<Sent>,
}

impl SendQueue {
    pub fn new(shape: Shape, cqn: u32, uar: u32) -> Self {
        Self {
            shape,
            cqn,
            uar,
            fetched: 0,
            sent: VecDeque::new(),
        }
    }

    pub fn reset(&mut self) {
        self.fetched = 0;
        self.sent.clear();
    }
}

/// A WQE that the fabric has yet to finish.
pub struct Sent {
    pub counter: u16,
    pub opcode: u8,
    pub is_signaled: bool,
}

impl Sent {
    /// Whether it gets a CQE when it ends so.
    pub fn completes(&self, status: Status) -> bool {
        self.is_signaled || status != Status::Success
    }
}

/// Takes `len` bytes off the front of a WQE, and what pads them to a whole segment.
pub fn take<'a>(wqe: &mut &'a [u8], len: usize) -> Checked<&'a [u8]> {
    let parts = wqe.split_at_checked(len.next_multiple_of(SEGMENT));
    let (taken, rest) = parts.ok_or_else(|| violation!(BadRequest, "a WQE is cut short"))?;
    *wqe = rest;
    Ok(&taken[..len])
}

/// The data that the entries at the end of a WQE hold or name.
pub fn pieces(mut wqe: &[u8], check_key: impl Fn(u32) -> Checked) -> Checked<Vec<Piece>> {
    let (mut pieces, mut total) = (Vec::new(), 0);
    while !wqe.is_empty() {
        let count = get32(wqe, 0);
        let len = (count & !TOP_BIT) as usize;
        total += len;
        require!(
            total <= LONGEST_MESSAGE,
            OversizedSend,
            "a message of {total} bytes or more"
        );
        pieces.push(if count & TOP_BIT != 0 {
            Piece::Inline(take(&mut wqe, 4 + len)?[4..].to_vec())
        } else {
            let segment = take(&mut wqe, SEGMENT)?;
            require!(
                len != 0,
                OversizedSend,
                "an entry's length of 0 means 2 GiB"
            );
            check_key(get32(segment, 4))?;
            Piece::Memory {
                address: get64(segment, 8),
                len,
            }
        });
    }
    Ok(pieces)
}

/// Counts a faulty WQE, and makes of it a request that fails in its turn.
pub fn or_failing(hca: &mut Hca, parsed: Checked<Request>) -> Request {
    parsed.unwrap_or_else(|violation| {
        let status = match violation.0 {
            Misuse::BadLkey => Status::LocalProtection,
            Misuse::OversizedSend => Status::LocalLength,
            _ => Status::LocalOperation,
        };
        Request {
            failure: Some(hca.fail_with(violation, status)),
            ..Request::default()
        }
    })
}
