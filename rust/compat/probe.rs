// SPDX-License-Identifier: GPL-2.0

//! Compiles only against a kernel whose own crates have the newest parts of the API that we use.

#![no_std]

pub use kernel::{
    id_pool::IdPool, impl_flags, module::this_module, module_param::KernelParam,
    sync::atomic::AtomicFlag,
};
pub use zerocopy::FromBytes;
