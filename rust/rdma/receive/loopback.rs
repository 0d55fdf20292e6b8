// SPDX-License-Identifier: GPL-2.0

//! Getting buffers back from an SRQ that has no traffic.
//!
//! No verb takes a posted receive back. So a QP on the SRQ is connected to itself, and each empty
//! message that it sends uses up one receive.

use super::{RecvCq, RecvQueue};
use crate::{CqConfig, SendConfig, SendQueue};
use dma_ext::{Gather, PageSource, Segment};
use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use sync_ext::{now_ms, Notify};

/// The most receives that one call uses up.
const DEPTH: u32 = 128;

/// How long the messages may take, and then how long the QP may take to stop.
const PATIENCE_MS: u64 = 500;

/// A message of no bytes.
struct Empty;

// SAFETY: There are no segments.
unsafe impl Gather for Empty {
    fn segments(&self, _: impl FnMut(Segment) -> Result) -> Result {
        Ok(())
    }
}

/// Ignores the events of queues that are polled.
struct Deaf;

impl Notify for Deaf {
    fn notify(&self) {}
}

/// Polls until `is_done` or for [`PATIENCE_MS`], and returns whether it was done.
fn wait(mut is_done: impl FnMut() -> bool) -> bool {
    let end = now_ms().saturating_add(PATIENCE_MS);
    loop {
        let is_late = now_ms() > end;
        match is_done() {
            false if !is_late => fsleep(Delta::from_millis(1)),
            result => return result,
        }
    }
}

impl<P: PageSource> RecvQueue<P> {
    /// Uses up some of the SRQ's receives that exceed its level. Sleeps.
    ///
    /// `ENOENT` means that the port is a full member of no partition, and so cannot talk to itself.
    /// `ETIME` means that the QP did not stop, and may have taken receives with it.
    pub fn consume_surplus(&self) -> Result {
        let pkey_index = self.buffers.pd.port().find_full_pkey().ok_or(ENOENT)?;
        let count = self.in_use().saturating_sub(self.level()).min(DEPTH);
        let events: Arc<dyn Notify> = Arc::new(Deaf, GFP_KERNEL)?;
        let completions = CqConfig {
            vector: 0,
            notify: events.clone(),
        };
        let recv_cq = RecvCq::new(self, completions.clone())?;
        let config = SendConfig {
            depth: DEPTH,
            max_sge: 1,
            completions,
            events,
        };
        let mut queue = SendQueue::<Empty, ()>::connected(&recv_cq, config)?;
        queue.qp().connect_to_itself(pkey_index)?;
        let pushed = (0..count).take_while(|_| queue.push(Empty, ()).is_ok());
        let (sent, mut received) = (pushed.count() as u32, 0);
        let mut has_all = || {
            received += recv_cq.poll(DEPTH, |_| {}).count;
            received >= sent
        };
        let (is_posted, qp) = (queue.post(|_, (), _| {}).is_ok(), queue.qp());
        if is_posted && wait(|| has_all() || qp.has_failed()) && has_all() {
            return Ok(());
        }
        let has_stopped = qp.modify_to_err().is_ok() && wait(|| qp.last_wqe_reached());
        has_all();
        Err(if has_stopped { EIO } else { ETIME })
    }
}
