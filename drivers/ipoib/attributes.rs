// SPDX-License-Identifier: GPL-2.0

//! What operators read and set through sysfs, netlink and ethtool, under `ib_ipoib`'s names.

use crate::{interface::Interface, statistics::Statistics};
use ipoib_proto::{mtu::Mode, wire::Pkey};
use kernel::prelude::*;
use net::{
    ethtool,
    link_kind::{self, ipoib, Rejection, Request},
    sysfs::Attribute,
    Rtnl,
};

const VERSION: &[u8] = b"ipoib-rs 0.1.0";

pub(crate) const FILES: &[Attribute<Interface>] = &[
    Attribute {
        name: c"mode",
        show: |interface, out| writeln!(out, "{}", interface.common.mode().name()),
        store: Some(|interface, rtnl, text| {
            interface
                .settings
                .set_mode(rtnl, Mode::parse(text).ok_or(EINVAL)?)
        }),
    },
    Attribute {
        name: c"pkey",
        show: |interface, out| writeln!(out, "{:#06x}", interface.settings.pkey().get()),
        store: None,
    },
];

impl link_kind::Operations for Interface {
    const KIND: &'static CStr = c"ipoib";
    const LAST_ATTRIBUTE: u16 = ipoib::UMCAST;

    fn attribute(&self, number: u16) -> Option<u16> {
        match (number, self.common.mode()) {
            (ipoib::PKEY, _) => Some(self.settings.pkey().get()),
            (ipoib::MODE, Mode::Datagram) => Some(ipoib::MODE_DATAGRAM),
            (ipoib::MODE, Mode::Connected) => Some(ipoib::MODE_CONNECTED),
            (ipoib::UMCAST, _) => Some(0),
            _ => None,
        }
    }

    fn change(&self, rtnl: &Rtnl, request: &Request<'_>) -> Result<(), Rejection> {
        let pkey = request.get(ipoib::PKEY).map(Pkey::new);
        if pkey.is_some_and(|pkey| pkey != self.settings.pkey()) {
            return Err(Rejection(EINVAL, c"An interface's P_Key cannot be changed"));
        }
        if request.get(ipoib::UMCAST).is_some_and(|umcast| umcast != 0) {
            return Err(Rejection(EOPNOTSUPP, c"umcast is not supported"));
        }
        let mode = match request.get(ipoib::MODE) {
            None => return Ok(()),
            Some(ipoib::MODE_DATAGRAM) => Mode::Datagram,
            Some(ipoib::MODE_CONNECTED) => Mode::Connected,
            Some(_) => return Err(Rejection(EINVAL, c"The mode must be datagram or connected")),
        };
        self.settings.set_mode(rtnl, mode).map_err(|error| {
            Rejection(
                error,
                c"The adapter cannot do this mode, or its MTU was refused",
            )
        })
    }
}

impl ethtool::Operations for Interface {
    const STATISTICS: u16 = Statistics::NAMED as u16;

    fn identify(&self, report: impl FnOnce(ethtool::Identity<'_>)) {
        let adapter = self.port.device();
        let firmware = adapter.firmware_version();
        report(ethtool::Identity {
            driver: b"ib_ipoib",
            version: VERSION,
            firmware: firmware.as_ref().map_or(b"", |text| text.to_bytes()),
            bus: adapter.parent().map_or(b"", |bus| bus.name().to_bytes()),
        });
    }

    fn statistics(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.common.statistics.named()
    }
}
