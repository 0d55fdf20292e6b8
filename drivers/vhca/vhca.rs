// SPDX-License-Identifier: GPL-2.0

//! The root of `ib_vhca`.

#![forbid(unsafe_code)]

use kernel::prelude::*;

module! {
    type: Driver,
    name: "ib_vhca",
    description: "ib_vhca",
    license: "GPL v2",
}

struct Driver;

impl kernel::Module for Driver {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
