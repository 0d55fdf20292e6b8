// SPDX-License-Identifier: GPL-2.0

//! Folders of read-only text in debugfs.
//!
//! Unlike those of [`kernel::debugfs`], they can be renamed, and an open file holds the module.
//!
//! C header: [`include/linux/debugfs.h`](srctree/include/linux/debugfs.h)

use core::{fmt, ptr};
use ffi_ext as bindings;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

/// A file of a [`Folder`]: its name, and what writes its text. That may sleep, may be called several
/// times for one reading, and should stop at the first error.
pub struct File<T>(
    pub &'static CStr,
    pub fn(&T, &mut dyn fmt::Write) -> fmt::Result,
);

/// A folder that is removed with all that it holds.
///
/// # Invariants
///
/// The pointer came from `debugfs_create_dir`, and nothing else removes it or one of its parents.
struct Dentry(*mut bindings::dentry);

// SAFETY: debugfs may be called from any thread.
unsafe impl Send for Dentry {}
// SAFETY: debugfs does its own locking.
unsafe impl Sync for Dentry {}

impl Dentry {
    /// # Safety
    ///
    /// `parent` is null, or is a folder that outlives the result.
    unsafe fn new(name: &CStr, parent: *mut bindings::dentry) -> Result<Self> {
        // SAFETY: By the function's contract, and the calls copy the name. Looking first keeps a
        // complaint out of the log.
        unsafe {
            if bindings::debugfs_has_entry(name.as_char_ptr(), parent) {
                return Err(EEXIST);
            }
            from_err_ptr(bindings::debugfs_make_dir(name.as_char_ptr(), parent)).map(Self)
        }
    }
}

impl Drop for Dentry {
    fn drop(&mut self) {
        // SAFETY: By the type invariants.
        unsafe { bindings::debugfs_remove_tree(self.0) }
    }
}

/// A folder at the top of debugfs.
pub struct Root(Dentry);

impl Root {
    /// Fails if the kernel has no debugfs, or was told not to use it.
    pub fn new(name: &CStr) -> Result<Arc<Self>> {
        // SAFETY: There is no parent.
        let dentry = unsafe { Dentry::new(name, ptr::null_mut()) }?;
        Ok(Arc::new(Self(dentry), GFP_KERNEL)?)
    }
}

/// What one file reads. It starts with what C's `open` takes from it.
#[repr(C)]
struct Source<T: 'static> {
    raw: bindings::rs_debugfs_source,
    subject: Arc<T>,
    file: &'static File<T>,
}

/// The files about one subject, which only root may read. Dropping it waits for those who are
/// reading, so the caller must hold no lock that they take.
pub struct Folder<T: 'static> {
    /// It comes first, so that the files are gone before what they read.
    dentry: Dentry,
    sources: KVec<Source<T>>,
    _root: Arc<Root>,
}

impl<T: Send + Sync + 'static> Folder<T> {
    /// Fails with `EEXIST` if the name is taken.
    pub fn new(
        root: &Arc<Root>,
        name: &CStr,
        subject: &Arc<T>,
        files: &'static [File<T>],
    ) -> Result<Self> {
        let mut sources = KVec::with_capacity(files.len(), GFP_KERNEL)?;
        for file in files {
            let raw = bindings::rs_debugfs_source {
                show: Some(Self::show),
            };
            let subject = subject.clone();
            sources.push(Source { raw, subject, file }, GFP_KERNEL)?;
        }
        let folder = Self {
            // SAFETY: The folder keeps its parent.
            dentry: unsafe { Dentry::new(name, root.0 .0) }?,
            sources,
            _root: root.clone(),
        };
        for source in folder.sources.iter() {
            let (name, raw) = (source.file.0.as_char_ptr(), ptr::from_ref(source).cast());
            // SAFETY: The parent is valid, and the source stays in place until the file is removed.
            from_err_ptr(unsafe { bindings::debugfs_make_text(name, folder.dentry.0, raw) })?;
        }
        Ok(folder)
    }

    /// Fails with `EEXIST` if another has the name.
    pub fn rename(&mut self, name: &CStr) -> Result {
        // SAFETY: The folder is valid, and the call copies the name.
        to_result(unsafe { bindings::debugfs_set_name(self.dentry.0, name.as_char_ptr()) })
    }

    /// # Safety
    ///
    /// Only seq_file calls this, for a file that [`Folder::new`] made with the same `T`.
    unsafe extern "C" fn show(file: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: Opening stored the source, and removing the file waits for this call.
        let source = unsafe { &*bindings::seq_private(file).cast::<Source<T>>() };
        let mut out = Output {
            file,
            is_full: false,
        };
        match (source.file.1)(&source.subject, &mut out) {
            // If the buffer was too small, seq_file tries again with a larger one.
            Err(_) if !out.is_full => ENOMEM.to_errno(),
            _ => 0,
        }
    }
}

/// # Invariants
///
/// `file` is being shown.
struct Output {
    file: *mut bindings::seq_file,
    is_full: bool,
}

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: By the type invariants, and the call copies the text.
        let status = unsafe { bindings::seq_write(self.file, text.as_ptr().cast(), text.len()) };
        self.is_full |= status != 0;
        match self.is_full {
            true => Err(fmt::Error),
            false => Ok(()),
        }
    }
}
