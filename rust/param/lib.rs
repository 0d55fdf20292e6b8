// SPDX-License-Identifier: GPL-2.0

//! Module parameters that can be strings and can be read in sysfs. The parameters of `module!`
//! support neither. It does not support a version either; see [`version`].
//!
//! C header: [`include/linux/moduleparam.h`](srctree/include/linux/moduleparam.h)
//!
//! # Examples
//!
//! ```
//! use param_ext::parameter;
//!
//! parameter!(static DEPTH: i32 = 128, "depth", "int", read_only, "Entries in the queue");
//!
//! /// Brings the parameter into range, so that sysfs shows the value in use.
//! fn depth() -> i32 {
//!     DEPTH.set(DEPTH.get().clamp(2, 8192));
//!     DEPTH.get()
//! }
//! ```

#[cfg(CONFIG_KUNIT = "y")]
mod tests;

use core::{cell::UnsafeCell, ptr};
use kernel::{
    bindings,
    module_param::KernelParam,
    prelude::*,
    str::as_char_ptr_in_const_context,
    sync::atomic::{Atomic, Relaxed},
};

/// A type that one of the kernel's standard parsers can write.
///
/// # Safety
///
/// `OPS` reads and writes a valid `Self` through a parameter's `arg`.
pub unsafe trait Value: Copy {
    /// The kernel's `struct kernel_param_ops` for this type.
    const OPS: *const bindings::kernel_param_ops;

    /// Reads a value.
    ///
    /// # Safety
    ///
    /// `place` holds a valid value. Unless the type is `i32`, nothing writes to `place` during the
    /// call.
    unsafe fn load(place: *mut Self) -> Self {
        // SAFETY: By the function's contract.
        unsafe { *place }
    }
}

// SAFETY: The parser is that of `int`.
unsafe impl Value for i32 {
    const OPS: *const bindings::kernel_param_ops = &raw const bindings::param_ops_int;

    unsafe fn load(place: *mut Self) -> Self {
        // SAFETY: The place is valid, and is written only atomically or by one store in C.
        unsafe { Atomic::from_ptr(place) }.load(Relaxed)
    }
}

// SAFETY: The parser is that of `bool`.
unsafe impl Value for bool {
    const OPS: *const bindings::kernel_param_ops = &raw const bindings::param_ops_bool;
}

/// The value of a string (`charp`) parameter.
///
/// # Invariants
///
/// The pointer is null, or is a C string that lasts as long as the module.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

// SAFETY: The parser is that of `char *`. It frees its copy only after the module has exited.
unsafe impl Value for Text {
    const OPS: *const bindings::kernel_param_ops = &raw const bindings::param_ops_charp;
}

impl Text {
    /// A string that was not given.
    pub const UNSET: Self = Self(ptr::null());

    /// The string, if it was given.
    pub fn get(self) -> Option<&'static CStr> {
        // SAFETY: By the type invariants.
        (!self.0.is_null()).then(|| unsafe { CStr::from_char_ptr(self.0) })
    }
}

/// The storage of a module parameter, which is set when the module is loaded; see [`parameter!`].
///
/// There is no lock. Only an `i32` can change after loading, and it is accessed atomically.
pub struct Parameter<T>(UnsafeCell<T>);

// SAFETY: The loader writes the value before any of the module's code runs. Only an `i32` can be
// written after that, and it is read atomically.
unsafe impl<T: Value> Sync for Parameter<T> {}

impl<T: Value> Parameter<T> {
    #[doc(hidden)]
    pub const fn new(default: T) -> Self {
        Self(UnsafeCell::new(default))
    }

    /// The value.
    pub fn get(&self) -> T {
        // SAFETY: Only an `i32` can still be written.
        unsafe { T::load(self.0.get()) }
    }

    #[doc(hidden)]
    pub const fn read_only(&'static self, name: &'static CStr) -> KernelParam {
        self.describe(name, 0o444)
    }

    const fn describe(&'static self, name: &'static CStr, perm: u16) -> KernelParam {
        KernelParam::new(bindings::kernel_param {
            name: as_char_ptr_in_const_context(name),
            mod_: &raw mut bindings::__this_module,
            ops: T::OPS,
            perm,
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: self.0.get().cast(),
            },
        })
    }
}

impl Parameter<i32> {
    /// Replaces the value, so that sysfs shows the one that is in use.
    pub fn set(&self, value: i32) {
        // SAFETY: The place is valid, and is read only atomically or by one load in C.
        unsafe { Atomic::from_ptr(self.0.get()) }.store(value, Relaxed);
    }

    #[doc(hidden)]
    pub const fn writable(&'static self, name: &'static CStr) -> KernelParam {
        self.describe(name, 0o644)
    }
}

/// The module's `MODULE_VERSION()`, which `version.c` declares.
pub fn version() -> Option<&'static CStr> {
    // SAFETY: The result is null, or a C string that is unchanged until the module has exited.
    unsafe {
        let version = ffi_ext::this_module_version();
        (!version.is_null()).then(|| CStr::from_char_ptr(version))
    }
}

#[doc(hidden)]
pub const fn to_array<const N: usize>(text: &str) -> [u8; N] {
    match text.as_bytes().first_chunk() {
        Some(bytes) => *bytes,
        None => [0; N],
    }
}

/// Declares a [`Parameter`], with its name, its C type, `read_only` or `writable` for its file in
/// sysfs, and its description for `modinfo`. Only an `i32` can be writable.
#[macro_export]
macro_rules! parameter {
    (
        $visibility:vis static $static:ident: $type:ty = $default:expr,
        $name:literal, $c_type:literal, $access:ident, $description:literal $(,)?
    ) => {
        #[doc = $description]
        $visibility static $static: $crate::Parameter<$type> = $crate::Parameter::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static PARAMETER: ::kernel::module_param::KernelParam =
                $static.$access(::kernel::c_str!(concat!($name)));

            const INFO: &str =
                concat!("parm=", $name, ":", $description, "\0parmtype=", $name, ":", $c_type, "\0");

            #[link_section = ".modinfo"]
            #[used(compiler)]
            static MODINFO: [u8; INFO.len()] = $crate::to_array(INFO);
        };
    };
}
