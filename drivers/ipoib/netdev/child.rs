// SPDX-License-Identifier: GPL-2.0

//! Child interfaces, which serve a port's other partitions or add interfaces to one partition.

use super::{sysfs::CHILD_FILES, Interface};
use crate::{
    control::{Origin, Overrides, Plan},
    shared::Shared,
};
use ipoib_proto::{text::parse_number, wire::Pkey};
use kernel::{prelude::*, str::CString, sync::Arc};
use net::{sysfs::Command, Child, Rtnl};

/// The most bytes of the parent's name that fit in a child's name, before a dot and four hex
/// digits.
const STEM_LEN: usize = 10;

/// Parses a P_Key written to sysfs. The value is returned as written, so it may lack the
/// full-membership bit.
fn parse_key(text: &[u8]) -> Result<u16> {
    let key = parse_number(text).and_then(|number| u16::try_from(number).ok());
    key.filter(|&key| Pkey::new(key).is_valid()).ok_or(EINVAL)
}

impl Interface {
    /// Returns the initial configuration of a child in partition `pkey`. The child inherits this
    /// interface's GUID.
    pub(crate) fn plan_child(&self, origin: Origin, pkey: Pkey) -> Plan {
        let overrides = Overrides {
            pkey: Some(pkey),
            broadcast: None,
            ..self.control.lock().overrides()
        };
        Plan::new(origin, overrides)
    }

    /// Creates the interface for the newly allocated netdev `child`, and registers it.
    pub(crate) fn register_child(
        &self,
        child: Child<'_, Self>,
        plan: Plan,
        has_umcast: bool,
    ) -> Result {
        let shared = Shared::new(
            child.device().clone(),
            self.port.device(),
            self.shared.budget.clone(),
        )?;
        shared.set_umcast(has_umcast);
        let ib = self.control.lock().ib().for_child(shared);
        let interface = Self::new(ib, plan, self.family.clone(), self.debugfs.clone())?;
        interface.register(CHILD_FILES, |config| {
            child.register(config, interface.clone())
        })
    }

    /// Finds the child that was created through sysfs for `pkey`. There is at most one, because
    /// `delete_child` identifies it by its P_Key.
    fn sysfs_child(&self, rtnl: &Rtnl, pkey: Pkey) -> Option<Arc<Self>> {
        self.family
            .children(rtnl)
            .find(|child| child.origin == Origin::Sysfs && child.settings.pkey() == pkey)
    }

    /// Handles a write to the sysfs file `create_child`.
    pub(crate) fn create_child(&self, command: &Command<'_>, text: &[u8]) -> Result {
        let (rtnl, key) = (command.rtnl(), parse_key(text)?);
        let pkey = Pkey::new(key);
        if pkey == self.settings.pkey() || self.sysfs_child(rtnl, pkey).is_some() {
            return Err(ENOTUNIQ);
        }
        let parent = self.shared.device.name()?;
        let suffix = CString::try_from_fmt(fmt!(".{:04x}", key))?;
        let mut name = KVec::new();
        let stem = parent.to_bytes();
        name.extend_from_slice(stem.get(..STEM_LEN).unwrap_or(stem), GFP_KERNEL)?;
        name.extend_from_slice(suffix.to_bytes_with_nul(), GFP_KERNEL)?;
        let name = CStr::from_bytes_with_nul(&name).map_err(|_| EINVAL)?;
        self.family.add_child(rtnl, name, |child| {
            self.register_child(child, self.plan_child(Origin::Sysfs, pkey), false)
        })
    }

    /// Handles a write to the sysfs file `delete_child`.
    pub(crate) fn delete_child(&self, command: &Command<'_>, text: &[u8]) -> Result {
        let child = self.sysfs_child(command.rtnl(), Pkey::new(parse_key(text)?));
        self.family.remove_child(command, &*child.ok_or(ENODEV)?)
    }
}
