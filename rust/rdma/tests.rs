// SPDX-License-Identifier: GPL-2.0

//! KUnit suites for the queues' bookkeeping, run on a mock provider that each test scripts.
//!
//! The mock lets the tests reach errors that a working adapter seldom returns. The selftests cover
//! the rest.

mod kept_queues;
mod memory;
mod provider;
mod receive;
mod send;

use crate::{bindings, CqConfig, Qp};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use sync_ext::Notify;

/// A [`Notify`] that counts how often it is called.
struct Bell(Atomic<u32>);

impl Notify for Bell {
    fn notify(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Bell {
    fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Atomic::new(0)), GFP_KERNEL)?)
    }

    fn rings(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

fn completions(bell: &Arc<Bell>) -> CqConfig {
    let notify = bell.clone();
    CqConfig { vector: 0, notify }
}

/// Takes `qp` out of RESET, to a state in which the adapter may use what is posted.
fn start(qp: &Qp) -> Result {
    let mut attributes: bindings::ib_qp_attr = pin_init::zeroed();
    attributes.qp_state = bindings::ib_qp_state_IB_QPS_RTR;
    qp.modify(&mut attributes, bindings::ib_qp_attr_mask_IB_QP_STATE)
}
