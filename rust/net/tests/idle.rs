// SPDX-License-Identifier: GPL-2.0

//! A device that is never registered, so that the stack never calls it.

use crate::{Device, Operations, Skb, TxQueue};
use core::ptr;
use kernel::{prelude::*, sync::Arc, ModuleMetadata};

pub(super) fn device(name: &CStr, queues: u16) -> Result<Arc<Device>> {
    Ok(Arc::new(
        Device::new::<NoDriver>(name, queues)?,
        GFP_KERNEL,
    )?)
}

/// A driver type that has no values, for a device that is never registered.
enum NoDriver {}

impl ModuleMetadata for NoDriver {
    const NAME: &'static CStr = c"net_tests";
    const THIS_MODULE: ThisModule = {
        // SAFETY: A null pointer stands for built-in code, and nothing reads it.
        unsafe { ThisModule::from_ptr(ptr::null_mut()) }
    };
}

#[vtable]
impl Operations for NoDriver {
    type OwnerModule = Self;

    const ADDR_LEN: u8 = 0;
    const HARD_HEADER_LEN: u8 = 0;
    const MAX_QUEUES: u16 = 8;

    fn start_xmit(&self, _: Skb, _: &TxQueue<'_>, _: bool) {
        match *self {}
    }
}
