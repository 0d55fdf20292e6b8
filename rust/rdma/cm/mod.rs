// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand connection manager, for RC QPs that carry only sends.
//!
//! C header: [`include/rdma/ib_cm.h`](srctree/include/rdma/ib_cm.h)

mod id;
mod listener;
mod reaper;

pub use id::{ConnParam, Event, Id, PrivateData, Reject};
pub use listener::{Listener, Request};
pub(crate) use reaper::Reaper;
