// SPDX-License-Identifier: GPL-2.0

//! Software InfiniBand adapters, and the switch that joins them.
//!
//! A verb (`verbs`) only queues work and puts its queue pair in the `schedule`. The fabric's engine
//! (`fabric`) later takes each message off its send queue (`transmit`), finds its way (`wire`,
//! `switch`), and copies it straight to a receive buffer (`receive`). RDMA, and an RC send that has
//! to wait for its ACK, take a longer path (`requester`, `window`, `responder`). One lock covers it
//! all (`state`). Each step asks `faults` whether a test wants it to go wrong, and `capture` can
//! save what gets through.
//!
//! `Documentation/vhca.md` describes the controls.

#![forbid(unsafe_code)]

mod adapter;
mod ah;
mod capture;
mod control;
mod counters;
mod cq;
mod fabric;
mod faults;
mod moderation;
mod offload;
mod options;
mod port;
mod post;
mod qp;
mod rate;
mod receive;
mod requester;
mod responder;
mod schedule;
mod state;
mod table;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod transmit;
mod verbs;
mod vf;
mod view;
mod violation;
mod window;
mod wire;

use kernel::prelude::*;
use subnet::{agent, ip, port_info, smp, switch};

module! {
    type: Vhca,
    name: "ib_vhca",
    description: "Software InfiniBand adapters and switch",
    license: "GPL v2",
}

struct Vhca {
    _controls: control::Controls,
}

impl kernel::Module for Vhca {
    fn init(module: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _controls: control::Controls::new(module)?,
        })
    }
}
