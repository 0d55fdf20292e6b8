// SPDX-License-Identifier: GPL-2.0

//! An interface's folder in debugfs, whose name follows those of the adapter and the interface.

use crate::interface::Interface;
use debugfs_ext::{Dir, Handlers};
use kernel::{prelude::*, str::CString, sync::Arc};
use net::Rtnl;

/// The driver's own folder.
pub(crate) type Root = Dir<crate::Module>;

static FILES: [(&CStr, Handlers<Arc<Interface>>); 2] = [
    (
        c"peers",
        Handlers::Read(|interface, out| interface.control.lock().list_peers(out)),
    ),
    (
        c"groups",
        Handlers::Read(|interface, out| interface.control.lock().list_groups(out)),
    ),
];

impl Interface {
    /// `adapter-port-interface`, and then `suffix`. The names are bytes, which may be no text.
    fn dir_name(&self, suffix: &CStr) -> Result<KVec<u8>> {
        let (adapter, own) = (self.port.device().name()?, self.common.device.name()?);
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
        // An adapter's name may have one. sysfs does the same.
        name.iter_mut()
            .filter(|byte| **byte == b'/')
            .for_each(|byte| *byte = b'!');
        Ok(name)
    }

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

    /// Makes the folder or renames it. If its name is taken, the namespace's number is added.
    pub(crate) fn name_dir(self: &Arc<Self>, rtnl: &Rtnl) {
        let claim_apart = || {
            let number = self.common.device.namespace_number(rtnl)?;
            self.claim_dir(&CString::try_from_fmt(fmt!("@{}", number))?)
        };
        let result = match self.claim_dir(c"") {
            Err(EEXIST) => claim_apart(),
            result => result,
        };
        // The interface works without one, and a wrong name would mislead.
        if result.is_err() {
            self.remove_dir();
        }
    }

    /// The folder holds the interface until this is called.
    pub(crate) fn remove_dir(&self) {
        let dir = self.dir.lock().take();
        drop(dir);
    }
}
