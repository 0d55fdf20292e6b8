// SPDX-License-Identifier: GPL-2.0

//! Who an interface is on the fabric, which follows from its port's tables.

use super::reason::Reason;
use ipoib_proto::wire::{Gid, Guid, Pkey};
use rdma::{Port, PortState};

/// What the operator has fixed. Anything else follows the start of the port's tables.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wishes {
    pub(crate) pkey: Option<Pkey>,
    pub(crate) guid: Option<Guid>,
    /// The broadcast group. Its P_Key is replaced with the interface's.
    pub(crate) broadcast: Option<Gid>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) gid: Gid,
    pub(super) pkey: Pkey,
    pub(super) broadcast: Gid,
    pkey_index: Option<u16>,
    is_ports_gid: bool,
}

impl Identity {
    pub(super) fn resolve(wishes: &Wishes, port: &Port, state: &PortState) -> Self {
        let (first_gid, first_pkey) = (Gid(state.gid), Pkey::new(state.pkey));
        let gid = wishes
            .guid
            .map_or(first_gid, |guid| first_gid.with_guid(guid));
        let pkey = wishes.pkey.unwrap_or(first_pkey);
        Self {
            gid,
            pkey,
            broadcast: wishes.broadcast.unwrap_or(Gid::BROADCAST).with_pkey(pkey),
            pkey_index: match wishes.pkey {
                Some(pkey) => port.find_pkey(pkey.get()),
                None => first_pkey.is_valid().then_some(0),
            },
            is_ports_gid: gid == first_gid || port.has_gid(&gid.0),
        }
    }

    /// Where the port has the partition, or else what keeps the interface off the fabric.
    pub(super) fn pkey_index(&self) -> Result<u16, Reason> {
        match (self.pkey_index, self.is_ports_gid) {
            (None, _) => Err(Reason::NoPkey),
            (_, false) => Err(Reason::NoGid),
            (Some(index), true) => Ok(index),
        }
    }
}
