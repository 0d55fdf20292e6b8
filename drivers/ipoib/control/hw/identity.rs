// SPDX-License-Identifier: GPL-2.0

//! Who an interface is on the fabric, which follows from its port's tables.

use crate::control::status::NoCarrier;
use ipoib_proto::wire::{Gid, Guid, Pkey};
use rdma::{Port, PortState};

/// What the operator has fixed. Anything else follows the start of the port's tables.
#[derive(Clone, Copy, Default)]
pub(crate) struct Overrides {
    pub(crate) pkey: Option<Pkey>,
    pub(crate) guid: Option<Guid>,
    /// The broadcast group. Its P_Key is replaced with the interface's.
    pub(crate) broadcast: Option<Gid>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) gid: Gid,
    pub(crate) pkey: Pkey,
    pub(crate) broadcast: Gid,
    pkey_index: Option<u16>,
    is_ports_gid: bool,
}

impl Identity {
    pub(crate) fn resolve(overrides: &Overrides, port: &Port, state: &PortState) -> Self {
        let (first_gid, first_pkey) = (Gid(state.gid), Pkey::new(state.pkey));
        let gid = overrides
            .guid
            .map_or(first_gid, |guid| first_gid.with_guid(guid));
        let pkey = overrides.pkey.unwrap_or(first_pkey);
        Self {
            gid,
            pkey,
            broadcast: overrides
                .broadcast
                .unwrap_or(Gid::BROADCAST)
                .with_pkey(pkey),
            pkey_index: match overrides.pkey {
                Some(pkey) => port.find_pkey(pkey.get()),
                None => first_pkey.is_valid().then_some(0),
            },
            is_ports_gid: gid == first_gid || port.has_gid(&gid.0),
        }
    }

    /// Where the port has the partition, or else what keeps the interface off the fabric.
    pub(crate) fn pkey_index(&self) -> Result<u16, NoCarrier> {
        match (self.pkey_index, self.is_ports_gid) {
            (None, _) => Err(NoCarrier::NoPkey),
            (_, false) => Err(NoCarrier::NoGid),
            (Some(index), true) => Ok(index),
        }
    }
}
