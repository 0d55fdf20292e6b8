// SPDX-License-Identifier: GPL-2.0

//! An interface's debugfs directory, which is named after the adapter, the port and the interface.

use super::Interface;
use crate::control::{
    status::{age, UdReason},
    GroupRow, PeerRow,
};
use core::{
    fmt::{self, Write},
    net::Ipv6Addr,
};
use debugfs_ext::{Dir, Handlers};
use ipoib_proto::failure::Failure;
use kernel::{prelude::*, str::CString, sync::Arc};
use net::Rtnl;

/// The driver's top-level debugfs directory.
pub(crate) type Root = Dir<crate::LocalModule>;

static FILES: [(&CStr, Handlers<Arc<Interface>>); 2] = [
    (c"peers", Handlers::Read(show_peers)),
    (c"groups", Handlers::Read(show_groups)),
];

fn show_peers(interface: &Arc<Interface>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let result = interface.visit_peers(&mut 0, &mut |row| Ok(write_peer(out, row)?));
    result.map_err(|_| fmt::Error)
}

fn write_peer(out: &mut dyn Write, row: &PeerRow) -> fmt::Result {
    let (gid, qpn) = (Ipv6Addr::from(row.address.gid.0), row.address.qpn.get());
    write!(out, "gid={gid} qpn={qpn:#08x} lid={:#06x} ", row.lid)?;
    write!(
        out,
        "transport={} state={} ",
        row.transport.name(),
        row.state.name()
    )?;
    write!(out, "mtu={} lanes={} ", row.mtu, row.lanes)?;
    write!(out, "accepted={} ", row.accepted)?;
    write!(out, "age={} ", age(row.made_at))?;
    write!(out, "tx_packets={} ", row.tx_packets)?;
    write!(out, "rx_packets={} ", row.rx_packets)?;
    write!(out, "reconnects={} ", row.reconnects)?;
    write!(
        out,
        "last_error={} ",
        row.last_error.map_or("none", Failure::name)
    )?;
    writeln!(
        out,
        "ud_reason={}",
        row.ud_reason.map_or("none", UdReason::name)
    )
}

fn show_groups(interface: &Arc<Interface>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let result = interface.visit_groups(&mut 0, &mut |row| Ok(write_group(out, row)?));
    result.map_err(|_| fmt::Error)
}

fn write_group(out: &mut dyn Write, row: &GroupRow) -> fmt::Result {
    let membership = if row.listens { "full" } else { "send-only" };
    write!(
        out,
        "gid={} lid={:#06x} ",
        Ipv6Addr::from(row.gid.0),
        row.lid
    )?;
    write!(out, "membership={membership} state={} ", row.state.name())?;
    write!(out, "mtu={} age={} ", row.mtu, age(row.made_at))?;
    write!(
        out,
        "tx_packets={} rejoins={} ",
        row.tx_packets, row.rejoins
    )?;
    writeln!(
        out,
        "last_error={}",
        row.last_error.map_or("none", Failure::name)
    )
}

impl Interface {
    /// Builds the name `adapter-port-interface`, followed by `suffix`. The result is bytes, because
    /// adapter and interface names need not be UTF-8.
    fn dir_name(&self, suffix: &CStr) -> Result<KVec<u8>> {
        let (adapter, own) = (self.port.device().name()?, self.shared.device.name()?);
        let port = CString::try_from_fmt(fmt!("-{}-", self.port.number()))?;
        let mut name = KVec::new();
        for part in [
            adapter.to_bytes(),
            port.to_bytes(),
            own.to_bytes(),
            suffix.to_bytes_with_nul(),
        ] {
            name.extend_from_slice(part, GFP_KERNEL)?;
        }
        // An adapter's name may contain a slash. Replace it with `!`, as sysfs does.
        name.iter_mut()
            .filter(|byte| **byte == b'/')
            .for_each(|byte| *byte = b'!');
        Ok(name)
    }

    /// Creates the directory, or renames the existing one, with `suffix` at the end of its name.
    fn claim_dir(self: &Arc<Self>, suffix: &CStr) -> Result {
        let root = self.debugfs.as_ref().ok_or(ENODEV)?;
        let name = self.dir_name(suffix)?;
        let name = CStr::from_bytes_with_nul(&name).map_err(|_| EINVAL)?;
        match &mut *self.dir.lock() {
            Some(files) => files.rename_dir(name),
            place => {
                *place = Some(root.dir(name)?.files(self.clone(), &FILES)?);
                Ok(())
            }
        }
    }

    /// Creates the directory, or renames it to match the current names. If the name is taken, `@`
    /// and the number of the network namespace are appended.
    pub(crate) fn name_dir(self: &Arc<Self>, rtnl: &Rtnl) {
        let claim_apart = || {
            let number = self.shared.device.namespace_number(rtnl)?;
            self.claim_dir(&CString::try_from_fmt(fmt!("@{}", number))?)
        };
        let result = match self.claim_dir(c"") {
            Err(EEXIST) => claim_apart(),
            result => result,
        };
        // Remove the directory: the interface works without it, and a stale name would mislead.
        if result.is_err() {
            self.remove_dir();
        }
    }

    /// Removes the directory, whose files hold a reference to the interface until then. The caller
    /// must not hold the control mutex, because readers of the files take it.
    pub(crate) fn remove_dir(&self) {
        let dir = self.dir.lock().take();
        drop(dir);
    }
}
