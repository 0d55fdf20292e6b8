// SPDX-License-Identifier: GPL-2.0

//! The root of `ib_ipoib_rs`.

#![forbid(unsafe_code)]

use kernel::prelude::*;

module! {
    type: Driver,
    name: "ib_ipoib_rs",
    description: "ib_ipoib_rs",
    license: "GPL v2",
}

struct Driver;

impl kernel::Module for Driver {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
