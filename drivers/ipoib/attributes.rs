// SPDX-License-Identifier: GPL-2.0

//! What operators read and set through sysfs and netlink, under `ib_ipoib`'s names.

use crate::interface::{Interface, Origin};
use ipoib_proto::{
    mtu::{Mode, MIN_MTU},
    text::parse_switch,
    wire::{Gid, LinkAddress, Pkey},
};
use kernel::prelude::*;
use net::{
    ipoib,
    rtnl_link::{self, ExtAckError, NewlinkParams, Request},
    sysfs::{Access, Attribute},
    Child, Rtnl,
};

const MODE: Attribute<Interface> = Attribute(
    c"mode",
    Access::ReadWrite(
        |interface, out| writeln!(out, "{}", interface.common.mode().name()),
        |interface, rtnl, text| {
            interface
                .settings
                .set_mode(rtnl, Mode::parse(text).ok_or(EINVAL)?)
        },
    ),
);

const PKEY: Attribute<Interface> = Attribute(
    c"pkey",
    Access::Read(|interface, out| writeln!(out, "{:#06x}", interface.settings.pkey().get())),
);

const UMCAST: Attribute<Interface> = Attribute(
    c"umcast",
    Access::ReadWrite(
        |interface, out| writeln!(out, "{}", u8::from(interface.common.has_umcast())),
        |interface, _, text| {
            interface
                .common
                .set_umcast(parse_switch(text).ok_or(EINVAL)?);
            Ok(())
        },
    ),
);

const LINK_STATE_REASON: Attribute<Interface> = Attribute(
    c"link_state_reason",
    Access::Read(|interface, out| {
        let reason = interface.control.lock().explain();
        writeln!(out, "{}", reason.name())
    }),
);

const PARENT: Attribute<Interface> = Attribute(
    c"parent",
    Access::Read(|child, out| {
        let name = child
            .family
            .with_members(|members| members.next()?.common.device.name().ok());
        let name = name.ok_or(core::fmt::Error)?;
        // A name is any bytes, and only text can be written.
        for chunk in name.to_bytes().utf8_chunks() {
            out.write_str(chunk.valid())?;
            chunk
                .invalid()
                .iter()
                .try_for_each(|_| out.write_char('?'))?;
        }
        writeln!(out)
    }),
);

pub(crate) const PARENT_FILES: &[Attribute<Interface>] = &[
    MODE,
    PKEY,
    UMCAST,
    LINK_STATE_REASON,
    Attribute(c"create_child", Access::Command(Interface::create_child)),
    Attribute(c"delete_child", Access::Command(Interface::delete_child)),
];

pub(crate) const CHILD_FILES: &[Attribute<Interface>] =
    &[MODE, PKEY, UMCAST, LINK_STATE_REASON, PARENT];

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
    const KIND: &'static CStr = c"ipoib";
    const MAXTYPE: u16 = ipoib::UMCAST;

    fn fill_info(&self, number: u16) -> Option<u16> {
        match (number, self.common.mode()) {
            (ipoib::PKEY, _) => Some(self.settings.pkey().get()),
            (ipoib::MODE, Mode::Datagram) => Some(ipoib::MODE_DATAGRAM),
            (ipoib::MODE, Mode::Connected) => Some(ipoib::MODE_CONNECTED),
            (ipoib::UMCAST, _) => Some(self.common.has_umcast().into()),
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
            self.common.set_umcast(umcast != 0);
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
        // systemd-networkd makes up an address, with which the child could join no group.
        if let Some(gid) = gid_in(params.address).filter(|gid| self.port.has_gid(&gid.0)) {
            plan.wishes.guid = Some(gid.guid());
        }
        plan.wishes.broadcast = gid_in(params.broadcast).filter(Gid::is_multicast);
        let has_umcast = request.get(ipoib::UMCAST).is_some_and(|umcast| umcast != 0);
        Ok(self.raise_child(child, plan, has_umcast)?)
    }
}
