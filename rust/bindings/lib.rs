// SPDX-License-Identifier: GPL-2.0

//! Raw bindings to the networking and RDMA cores, on top of [`kernel::bindings`].
//!
//! Only the abstraction crates use this one.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]
#![allow(unknown_lints, unnecessary_transmutes)]

use kernel::ffi;
use pin_init::{MaybeZeroable, Zeroable};

// What is generated below shadows this.
pub use kernel::bindings::*;

type __kernel_size_t = usize;
type __kernel_ssize_t = isize;

// SAFETY: `__BindgenBitfieldUnit<Storage>` holds a `Storage` and nothing else.
unsafe impl<Storage: Zeroable> Zeroable for __BindgenBitfieldUnit<Storage> {}

include!(env!("IPOIB_RS_BINDINGS"));
