// SPDX-License-Identifier: GPL-2.0

//! An interface's GID, P_Key and broadcast group, which derive from its port's GID and P_Key
//! tables.

use crate::control::status::NoCarrier;
use ipoib_proto::wire::{Gid, Guid, Pkey};
use rdma::{Port, PortState};

/// The parts of an [`Identity`] that the operator has set. The others default to the first entries
/// of the port's tables, and to the standard broadcast group. `Control` owns it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Overrides {
    pub(crate) pkey: Option<Pkey>,
    pub(crate) guid: Option<Guid>,
    /// The broadcast group. Its P_Key is replaced with the interface's.
    pub(crate) broadcast: Option<Gid>,
}

/// The GID, P_Key and broadcast group under which an interface appears on the fabric. `Control`
/// keeps the current value under the control mutex, and restarts the session when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) gid: Gid,
    pub(crate) pkey: Pkey,
    pub(crate) broadcast: Gid,
    pkey_index: Option<u16>,
    /// Whether `gid` is in the port's GID table.
    is_ports_gid: bool,
}

impl Identity {
    /// If the adapter fails to say where the P_Key is, the index that `old` has for it stays.
    pub(crate) fn resolve(
        overrides: &Overrides,
        port: &Port,
        state: &PortState,
        old: Option<&Self>,
    ) -> Self {
        let (first_gid, first_pkey) = (Gid(state.gid), Pkey::new(state.pkey));
        let gid = overrides
            .guid
            .map_or(first_gid, |guid| first_gid.with_guid(guid));
        let pkey = overrides.pkey.unwrap_or(first_pkey);
        let known = old
            .filter(|old| old.pkey == pkey)
            .and_then(|old| old.pkey_index);
        Self {
            gid,
            pkey,
            broadcast: overrides
                .broadcast
                .unwrap_or(Gid::BROADCAST)
                .with_pkey(pkey),
            // A port may have one partition twice, and the full member's entry is found first.
            pkey_index: port
                .find_pkey(state, pkey.get())
                .unwrap_or(known)
                .filter(|_| pkey.is_valid()),
            is_ports_gid: gid == first_gid || port.has_gid(&gid.0),
        }
    }

    /// Returns the P_Key's index in the port's table. Fails, with the reason for having no carrier,
    /// if the port lacks the P_Key or the GID.
    pub(crate) fn pkey_index(&self) -> Result<u16, NoCarrier> {
        match (self.pkey_index, self.is_ports_gid) {
            (None, _) => Err(NoCarrier::NoPkey),
            (_, false) => Err(NoCarrier::NoGid),
            (Some(index), true) => Ok(index),
        }
    }
}
