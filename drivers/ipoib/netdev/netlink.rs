// SPDX-License-Identifier: GPL-2.0

//! What operators read and set with `ip link ... type ipoib`.

use super::Interface;
use crate::control::Origin;
use ipoib_proto::{
    mtu::{Mode, MIN_MTU},
    wire::{Gid, LinkAddress, Pkey},
};
use kernel::prelude::*;
use net::{
    ipoib,
    rtnl_link::{self, ExtAckError, NewlinkParams, Request},
    Child, Rtnl,
};

fn requested_mode(request: &Request<'_>) -> Result<Option<Mode>, ExtAckError> {
    match request.get(ipoib::MODE) {
        None => Ok(None),
        Some(ipoib::MODE_DATAGRAM) => Ok(Some(Mode::Datagram)),
        Some(ipoib::MODE_CONNECTED) => Ok(Some(Mode::Connected)),
        Some(_) => Err(ExtAckError(
            EINVAL,
            c"The mode must be datagram or connected",
        )),
    }
}

#[vtable]
impl rtnl_link::Operations for Interface {
    const KIND: rtnl_link::Kind = rtnl_link::Kind::Ipoib;
    const MAXTYPE: u16 = ipoib::UMCAST;

    fn fill_info(&self, number: u16) -> Option<u16> {
        match (number, self.shared.mode()) {
            (ipoib::PKEY, _) => Some(self.settings.pkey().get()),
            (ipoib::MODE, Mode::Datagram) => Some(ipoib::MODE_DATAGRAM),
            (ipoib::MODE, Mode::Connected) => Some(ipoib::MODE_CONNECTED),
            (ipoib::UMCAST, _) => Some(self.shared.has_umcast().into()),
            _ => None,
        }
    }

    fn changelink(&self, rtnl: &Rtnl, request: &Request<'_>) -> Result<(), ExtAckError> {
        let pkey = request.get(ipoib::PKEY).map(Pkey::new);
        if pkey.is_some_and(|pkey| pkey != self.settings.pkey()) {
            return Err(ExtAckError(
                EINVAL,
                c"An interface's P_Key cannot be changed",
            ));
        }
        if let Some(mode) = requested_mode(request)? {
            self.settings.set_mode(rtnl, mode).map_err(|error| {
                ExtAckError(
                    error,
                    c"The adapter cannot do this mode, or its MTU was refused",
                )
            })?;
        }
        if let Some(umcast) = request.get(ipoib::UMCAST) {
            self.shared.set_umcast(umcast != 0);
        }
        Ok(())
    }

    fn newlink(
        &self,
        _: &Rtnl,
        child: Child<'_, Self>,
        request: &Request<'_>,
        params: NewlinkParams<'_>,
    ) -> Result<(), ExtAckError> {
        let pkey = request
            .get(ipoib::PKEY)
            .map_or(self.settings.pkey(), Pkey::new);
        if !pkey.is_valid() {
            return Err(ExtAckError(EINVAL, c"0 and 0x8000 are no P_Keys"));
        }
        if params.mtu.is_some_and(|mtu| mtu < MIN_MTU) {
            return Err(ExtAckError(EINVAL, c"The MTU is below 68"));
        }
        let mode = requested_mode(request)?;
        if mode.is_some_and(|mode| self.settings.policy().set_mode(mode).is_err()) {
            return Err(ExtAckError(EINVAL, c"The adapter cannot do this mode"));
        }
        let mut plan = self.plan_child(Origin::Netlink, pkey);
        (plan.mode, plan.mtu) = (mode.unwrap_or(plan.mode), params.mtu);
        let gid_in = |bytes: Option<&[u8]>| Some(LinkAddress::ref_from_bytes(bytes?).ok()?.gid);
        // Ignore a requested address whose GID the port does not have. systemd-networkd makes up
        // such an address, and with it the child could not join any group.
        if let Some(gid) = gid_in(params.address).filter(|gid| self.port.has_gid(&gid.0)) {
            plan.overrides.guid = Some(gid.guid());
        }
        plan.overrides.broadcast = gid_in(params.broadcast).filter(Gid::is_multicast);
        let has_umcast = request.get(ipoib::UMCAST).is_some_and(|umcast| umcast != 0);
        Ok(self.register_child(child, plan, has_umcast)?)
    }
}
