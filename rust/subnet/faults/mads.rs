// SPDX-License-Identifier: GPL-2.0

//! Telling one kind of management datagram from another, and altering them.

use super::{Kind, Named, Rules, CM};
use crate::{
    header::Header,
    smp::{self, at, METHOD_GET, METHOD_RESPONSE, METHOD_SET},
    Mad,
};
use core::fmt;

const CLASS_SA: u8 = 0x03;
const CLASS_CM: u8 = 0x07;
const METHOD_DELETE: u8 = 0x15;
const METHOD_DELETE_RESPONSE: u8 = 0x95;
const ATTRIBUTE_REQ: u16 = 0x10;
const ATTRIBUTE_PATH: u16 = 0x35;
const ATTRIBUTE_MEMBER: u16 = 0x38;
const STATUS_NO_RESOURCES: u16 = 0x0100;

/// The last byte of a path record's DGID, which follows the SA's headers and the service ID.
const PATH_DGID_END: usize = 56 + 8 + 15;

/// In the private data of IPoIB's REP: the last byte of the QP number, and the receive size.
const REP_QPN_END: usize = 24 + 36 + 3;
const REP_SIZE: usize = REP_QPN_END + 1;
const SMALL_SIZE: u32 = 1024;

impl Kind {
    pub fn of_mad(header: &Header, mad: &Mad) -> Option<Self> {
        if header.src_qpn == 0 {
            return Some(Self::Smp);
        }
        let (class, attribute) = smp::subject(mad);
        Some(match (class, attribute, mad[at::METHOD]) {
            (CLASS_CM, ..) => {
                let index = usize::from(attribute.wrapping_sub(ATTRIBUTE_REQ));
                Self::ALL[index.min(Self::CmOther.index())].0
            }
            (CLASS_SA, ATTRIBUTE_PATH, METHOD_GET) => Self::PathQuery,
            (CLASS_SA, ATTRIBUTE_PATH, METHOD_RESPONSE) => Self::PathReply,
            (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_SET) => Self::JoinQuery,
            (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_RESPONSE) => Self::JoinReply,
            (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_DELETE) => Self::LeaveQuery,
            (CLASS_SA, ATTRIBUTE_MEMBER, METHOD_DELETE_RESPONSE) => Self::LeaveReply,
            (CLASS_SA, ..) => Self::SaOther,
            _ => return None,
        })
    }
}

impl Rules<Kind> {
    /// Does to a MAD of that `kind` what these rules of [`super::Action::Fail`] ask.
    pub fn alter(&mut self, kind: Kind, mad: &mut Mad) {
        if self.strikes(kind) {
            smp::put(mad, at::STATUS, &STATUS_NO_RESOURCES.to_be_bytes());
        }
        let has_path = kind == Kind::PathReply && smp::get16(mad, at::STATUS) == 0;
        if has_path && self.strikes(Kind::PathDgid) {
            mad[PATH_DGID_END] ^= 0xff;
        }
        if kind == Kind::Rep && self.strikes(Kind::RepQpn) {
            mad[REP_QPN_END] ^= 0xff;
        }
        if kind == Kind::Rep && self.strikes(Kind::RepSize) {
            smp::put(mad, REP_SIZE, &SMALL_SIZE.to_be_bytes());
        }
    }
}

/// How many of each CM message and SA query a port has sent.
#[derive(Clone, Default)]
pub struct SentMads(pub [u64; Kind::LeaveQuery as usize + 1]);

impl SentMads {
    pub fn count(&mut self, kind: Kind) {
        if let Some(sent) = self.0.get_mut(kind.index()) {
            *sent += 1;
        }
    }

    pub fn show_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (Kind::ALL.iter().zip(self.0)).try_for_each(|((kind, word), count)| {
            let class = if kind.is_in(CM) { "cm" } else { "sa" };
            writeln!(f, "{class}_tx_{word} {count}")
        })
    }
}
