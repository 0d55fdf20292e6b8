// SPDX-License-Identifier: GPL-2.0

//! Module parameters that can be strings and can be read in sysfs, which those of `module!` cannot.
//!
//! C header: [`include/linux/moduleparam.h`](srctree/include/linux/moduleparam.h)

#[cfg(CONFIG_KUNIT = "y")]
mod tests;

use core::{cell::UnsafeCell, ptr};
use kernel::{bindings, module_param::KernelParam, prelude::*, str::as_char_ptr_in_const_context};

/// A type that one of the kernel's standard parsers can write.
///
/// # Safety
///
/// `OPS` reads and writes a valid `Self` through a parameter's `arg`.
pub unsafe trait Value: Copy {
    /// The parser.
    const OPS: *const bindings::kernel_param_ops;
}

// SAFETY: The parser is that of `int`.
unsafe impl Value for i32 {
    const OPS: *const bindings::kernel_param_ops = &raw const bindings::param_ops_int;
}

// SAFETY: The parser is that of `bool`.
unsafe impl Value for bool {
    const OPS: *const bindings::kernel_param_ops = &raw const bindings::param_ops_bool;
}

/// The value of a string parameter.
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

/// A parameter that is set when the module is loaded; see [`parameter!`].
pub struct Parameter<T>(UnsafeCell<T>);

// SAFETY: The loader writes the value before any of the module's code runs, and its file in sysfs
// cannot be written.
unsafe impl<T: Value> Sync for Parameter<T> {}

impl<T: Value> Parameter<T> {
    #[doc(hidden)]
    pub const fn new(default: T) -> Self {
        Self(UnsafeCell::new(default))
    }

    /// The value.
    pub fn get(&self) -> T {
        // SAFETY: Nothing writes it any more.
        unsafe { *self.0.get() }
    }

    #[doc(hidden)]
    pub const fn describe(&'static self, name: &'static CStr) -> KernelParam {
        KernelParam::new(bindings::kernel_param {
            name: as_char_ptr_in_const_context(name),
            mod_: &raw mut bindings::__this_module,
            ops: T::OPS,
            perm: 0o444,
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: self.0.get().cast(),
            },
        })
    }
}

#[doc(hidden)]
pub const fn to_array<const N: usize>(text: &str) -> [u8; N] {
    match text.as_bytes().first_chunk() {
        Some(bytes) => *bytes,
        None => [0; N],
    }
}

/// Declares a [`Parameter`], with its name, its C type and its description for `modinfo`.
///
/// ```ignore
/// parameter!(static DEPTH: i32 = 128, "depth", "int", "Entries in the queue");
/// ```
#[macro_export]
macro_rules! parameter {
    (
        $visibility:vis static $static:ident: $type:ty = $default:expr,
        $name:literal, $c_type:literal, $description:literal $(,)?
    ) => {
        #[doc = $description]
        $visibility static $static: $crate::Parameter<$type> = $crate::Parameter::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static PARAMETER: ::kernel::module_param::KernelParam =
                $static.describe(::kernel::c_str!(concat!($name)));

            const INFO: &str =
                concat!("parm=", $name, ":", $description, "\0parmtype=", $name, ":", $c_type, "\0");

            #[link_section = ".modinfo"]
            #[used(compiler)]
            static MODINFO: [u8; INFO.len()] = $crate::to_array(INFO);
        };
    };
}
