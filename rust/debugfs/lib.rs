// SPDX-License-Identifier: GPL-2.0

//! Files in debugfs that keep their module loaded while they are open.
//!
//! The files of [`kernel::debugfs`] set no owner in their `file_operations`, so closing one after
//! its module is unloaded reads the module's freed memory. Its directories also cannot be renamed.
//!
//! C header: [`include/linux/debugfs.h`](srctree/include/linux/debugfs.h)
//!
//! # Examples
//!
//! ```
//! use debugfs_ext::{Dir, Files, Handlers};
//!
//! static FILES: [(&CStr, Handlers<u32>); 1] =
//!     [(c"answer", Handlers::Read(|answer, out| writeln!(out, "{answer}")))];
//!
//! /// `example/answer` exists until the result is dropped.
//! fn publish() -> Result<Files<u32>> {
//!     Dir::<crate::LocalModule>::new(c"example")?.files(42, &FILES)
//! }
//! ```

use core::{marker::PhantomData, ops::Deref, ptr};
use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    fmt::{self, Formatter},
    module::this_module,
    prelude::*,
    sync::Arc,
    uaccess::{UserSlice, UserSliceReader, UserSliceWriter},
    ModuleMetadata,
};

type Show<T> = fn(&T, &mut Formatter<'_>) -> fmt::Result;
type Store<T> = fn(&T, &mut UserSliceReader) -> Result;

/// The read and write callbacks of a file, which operate on the file's data, a `T`. A write
/// consumes all of its bytes or fails.
pub enum Handlers<T> {
    /// A read-only text file. The callback may run several times for one read, and should return at
    /// the first error.
    Read(Show<T>),
    /// A write-only file.
    Write(Store<T>),
    /// A text file that can be both read and written.
    ReadWrite(Show<T>, Store<T>),
    /// A stream whose bytes are consumed by reading. A callback that writes no bytes signals the
    /// end of the file.
    Stream(fn(&T, &mut UserSliceWriter) -> Result),
}

/// An owned file or directory in debugfs. Wraps `struct dentry`, and removes it when dropped.
///
/// # Invariants
///
/// The pointer is to a live entry of debugfs, whose parent is not removed before it is dropped.
struct Entry(*mut ffi_ext::dentry);

// SAFETY: debugfs does its own locking, and an entry may be removed from any thread.
unsafe impl Send for Entry {}
// SAFETY: As above.
unsafe impl Sync for Entry {}

impl Drop for Entry {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { ffi_ext::debugfs_remove_entry(self.0) };
    }
}

/// A directory, with a reference that keeps its parent in place. Everything in the directory shares
/// ownership of it.
struct Node {
    entry: Entry,
    _parent: Option<Arc<Node>>,
}

/// A debugfs directory that belongs to module `M`. The directory exists for as long as this value,
/// a clone or anything in the directory does.
pub struct Dir<M>(Arc<Node>, PhantomData<fn() -> M>);

impl<M> Clone for Dir<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<M: ModuleMetadata> Dir<M> {
    /// Creates a directory at the root of debugfs, with `debugfs_create_dir()`.
    pub fn new(name: &CStr) -> Result<Self> {
        Self::under(None, name)
    }

    /// Creates a subdirectory with `debugfs_create_dir()`. Fails with `EEXIST` if the name is
    /// taken.
    pub fn dir(&self, name: &CStr) -> Result<Self> {
        Self::under(Some(self.0.clone()), name)
    }

    fn under(parent: Option<Arc<Node>>, name: &CStr) -> Result<Self> {
        let above = parent.as_ref().map_or(ptr::null_mut(), |node| node.entry.0);
        // SAFETY: `above` is null or live, and the name is copied. The lookup comes first because
        // debugfs logs an error for a name that exists.
        let raw = unsafe {
            if ffi_ext::debugfs_has_entry(name.as_char_ptr(), above) {
                return Err(EEXIST);
            }
            ffi_ext::debugfs_make_dir(name.as_char_ptr(), above)
        };
        let node = Node {
            entry: Entry(from_err_ptr(raw)?),
            _parent: parent,
        };
        Ok(Self(Arc::new(node, GFP_KERNEL)?, PhantomData))
    }

    /// Creates a file for each entry of `table`. The files' handlers all receive `data`.
    pub fn files<T: Send + Sync>(
        &self,
        data: T,
        table: &'static [(&'static CStr, Handlers<T>)],
    ) -> Result<Files<T>> {
        let mut files = Files {
            entries: KVec::new(),
            data: Arc::new(data, GFP_KERNEL)?,
            dir: self.0.clone(),
        };
        for (name, handlers) in table {
            let (mode, operations) = match handlers {
                Handlers::Read(_) => (0o400, File::<T>::text::<M>()),
                Handlers::Write(_) => (0o200, File::<T>::text::<M>()),
                Handlers::ReadWrite(..) => (0o600, File::<T>::text::<M>()),
                Handlers::Stream(_) => (0o400, File::<T>::stream::<M>()),
            };
            let data = files.data.clone();
            let file = Arc::new(File { data, handlers }, GFP_KERNEL)?;
            let private = Arc::as_ptr(&file).cast_mut().cast();
            // SAFETY: The directory is live and the name is copied. The operations are those of a
            // `File<T>`, which is dropped after its entry, whose removal waits for them.
            let raw = unsafe {
                let (name, dir) = (name.as_char_ptr(), self.0.entry.0);
                let operations = ptr::from_ref(operations).cast();
                ffi_ext::debugfs_make_file(name, mode, dir, private, operations)
            };
            let entry = Entry(from_err_ptr(raw)?);
            files.entries.push((entry, file), GFP_KERNEL)?;
        }
        Ok(files)
    }
}

/// A set of debugfs files, which owns the `T` that their handlers use.
///
/// Handlers may run concurrently, so the `T` does its own locking. Dropping the set waits for
/// running handlers, and later reads and writes fail.
pub struct Files<T: 'static> {
    entries: KVec<(Entry, Arc<File<T>>)>,
    data: Arc<T>,
    dir: Arc<Node>,
}

impl<T> Files<T> {
    /// Renames the directory that holds the files. Fails with `EEXIST` if the name is taken.
    pub fn rename_dir(&self, name: &CStr) -> Result {
        // SAFETY: The directory is live, and the name is copied.
        to_result(unsafe { ffi_ext::debugfs_set_name(self.dir.entry.0, name.as_char_ptr()) })
    }
}

impl<T> Deref for Files<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data
    }
}

/// The data and the handlers of one file. The inode's `i_private` points to this, and [`Files`]
/// owns it.
struct File<T: 'static> {
    data: Arc<T>,
    handlers: &'static Handlers<T>,
}

impl<T> fmt::Display for File<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.handlers {
            Handlers::Read(show) | Handlers::ReadWrite(show, _) => show(&self.data, f),
            Handlers::Write(_) | Handlers::Stream(_) => Ok(()),
        }
    }
}

impl<T> File<T> {
    fn text<M: ModuleMetadata>() -> &'static bindings::file_operations {
        &const {
            bindings::file_operations {
                owner: this_module::<M>().as_ptr(),
                open: Some(Self::open),
                read: Some(bindings::seq_read),
                write: Some(Self::write),
                llseek: Some(bindings::seq_lseek),
                release: Some(bindings::single_release),
                ..pin_init::zeroed()
            }
        }
    }

    fn stream<M: ModuleMetadata>() -> &'static bindings::file_operations {
        &const {
            bindings::file_operations {
                owner: this_module::<M>().as_ptr(),
                open: Some(bindings::nonseekable_open),
                read: Some(Self::read),
                ..pin_init::zeroed()
            }
        }
    }

    /// # Safety
    ///
    /// debugfs must be in a call on `file` throughout `'a`, and the file must belong to a
    /// `File<T>`.
    unsafe fn of<'a>(file: *const bindings::file) -> &'a Self {
        // SAFETY: debugfs calls only while the entry is there, and so while `Files` holds this.
        unsafe { &*(*(*file).f_inode).i_private.cast() }
    }

    /// # Safety
    ///
    /// debugfs must be in a call on the file, which must belong to a `File<T>`.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: The file is being opened, and `single_release` undoes this.
        unsafe { bindings::single_open(file, Some(Self::show), ptr::null_mut()) }
    }

    /// # Safety
    ///
    /// debugfs must be in a call on the file, which must belong to a `File<T>`.
    unsafe extern "C" fn show(seq: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: `seq_read` or `seq_lseek` passes `seq`, within a callback on its file.
        let this = unsafe { Self::of((*seq).file) };
        if let Handlers::Write(_) = this.handlers {
            return EINVAL.to_errno();
        }
        let mut out = Output {
            seq,
            is_full: false,
        };
        match fmt::Write::write_fmt(&mut out, fmt!("{}", this)) {
            // If the buffer was too small, seq_file tries again with a larger one.
            Err(_) if !out.is_full => ENOMEM.to_errno(),
            _ => 0,
        }
    }

    /// # Safety
    ///
    /// debugfs must be in a call on the file, which must belong to a `File<T>`.
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        buffer: *const c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: By the precondition.
        let this = unsafe { Self::of(file) };
        let mut reader = UserSlice::new(UserPtr::from_addr(buffer as usize), len).reader();
        let result = match this.handlers {
            Handlers::Write(store) | Handlers::ReadWrite(_, store) => {
                store(&this.data, &mut reader)
            }
            Handlers::Read(_) | Handlers::Stream(_) => Err(EINVAL),
        };
        count_or_errno(result.map(|()| len))
    }

    /// # Safety
    ///
    /// debugfs must be in a call on the file, which must belong to a `File<T>`.
    unsafe extern "C" fn read(
        file: *mut bindings::file,
        buffer: *mut c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: By the precondition.
        let this = unsafe { Self::of(file) };
        let mut writer = UserSlice::new(UserPtr::from_addr(buffer as usize), len).writer();
        let result = match this.handlers {
            Handlers::Stream(drain) => drain(&this.data, &mut writer),
            _ => Err(EINVAL),
        };
        count_or_errno(result.map(|()| len.saturating_sub(writer.len())))
    }
}

fn count_or_errno(result: Result<usize>) -> isize {
    result.map_or_else(|error| error.to_errno() as isize, |count| count as isize)
}

/// A [`fmt::Write`] that appends to a `struct seq_file`.
///
/// # Invariants
///
/// The `show` callback of `seq` is running.
struct Output {
    seq: *mut bindings::seq_file,
    is_full: bool,
}

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: By the invariant, and the call copies the text.
        let status = unsafe { bindings::seq_write(self.seq, text.as_ptr().cast(), text.len()) };
        self.is_full |= status != 0;
        match self.is_full {
            true => Err(fmt::Error),
            false => Ok(()),
        }
    }
}
