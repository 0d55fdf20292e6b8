// SPDX-License-Identifier: GPL-2.0

//! KUnit suites that drive an adapter through the IB core.
//!
//! Each test has a fabric of its own that logs nothing, so its deliberate violations are seen by
//! nobody else. Kernel clients are kept off its adapter, which makes it quick to add and remove.

/// Like `assert!`, but it returns. KUnit's own would skip the drops that remove the adapter.
macro_rules! check {
    ($condition:expr) => {
        if !$condition {
            pr_err!(
                "{}:{}: not true: {}\n",
                file!(),
                line!(),
                stringify!($condition)
            );
            return Err(EIO);
        }
    };
}

mod breakage;
mod capture;
mod datagram;
mod fence;
mod holds;
mod inline;
mod link;
mod mad_faults;
mod misuse;
mod moderation;
mod offloads;
mod options;
mod rdma;
mod refusals;
mod reliable;
mod rig;
mod switch;
mod window;
mod wire_faults;
