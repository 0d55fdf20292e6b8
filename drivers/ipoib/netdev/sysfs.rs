// SPDX-License-Identifier: GPL-2.0

//! An interface's files in `/sys/class/net`, under `ib_ipoib`'s names.

use super::Interface;
use crate::control::status::NoCarrier;
use ipoib_proto::{mtu::Mode, text::parse_switch};
use kernel::prelude::*;
use net::sysfs::{Access, Attribute};

const MODE: Attribute<Interface> = Attribute(
    c"mode",
    Access::ReadWrite(
        |interface, out| writeln!(out, "{}", interface.shared.mode().name()),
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
        |interface, out| writeln!(out, "{}", u8::from(interface.shared.has_umcast())),
        |interface, _, text| {
            interface
                .shared
                .set_umcast(parse_switch(text).ok_or(EINVAL)?);
            Ok(())
        },
    ),
);

const LINK_STATE_REASON: Attribute<Interface> = Attribute(
    c"link_state_reason",
    Access::Read(|interface, out| {
        let reason = interface.control.lock().update_no_carrier();
        writeln!(out, "{}", reason.map_or("none", NoCarrier::name))
    }),
);

const PARENT: Attribute<Interface> = Attribute(
    c"parent",
    Access::Read(|child, out| {
        let name = child
            .family
            .with_members(|members| members.next()?.shared.device.name().ok());
        let name = name.ok_or(core::fmt::Error)?;
        // An interface name can be any bytes, but `out` takes only UTF-8, so invalid bytes become
        // `?`.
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
