// SPDX-License-Identifier: GPL-2.0

//! KUnit suites. Each module that links this crate runs them.

mod bits;
mod rate_limit;
mod rcu;
mod worker;

use crate::now_ms;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full},
        Arc,
    },
    time::{delay::fsleep, Delta},
};

/// A count that a test shares with what it watches.
#[derive(Clone)]
struct Count(Arc<Atomic<u32>>);

impl Count {
    fn new() -> Result<Self> {
        Ok(Self(Arc::new(Atomic::new(0), GFP_KERNEL)?))
    }

    fn get(&self) -> u32 {
        self.0.load(Acquire)
    }

    /// Returns the new count.
    fn add(&self) -> u32 {
        self.0.fetch_add(1, Full) + 1
    }

    fn reaches(&self, count: u32) -> bool {
        eventually(|| self.get() >= count)
    }
}

/// Adds to its count when it is dropped.
struct DropCount(Count);

impl Drop for DropCount {
    fn drop(&mut self) {
        self.0.add();
    }
}

/// Runs a closure as a job.
struct Task<F>(F);

impl<F: Fn() -> Option<u32> + Send + Sync> crate::Job for Task<F> {
    fn run(&self) -> Option<u32> {
        self.0()
    }
}

fn start(job: impl Fn() -> Option<u32> + Send + Sync + 'static) -> Result<Arc<crate::Worker>> {
    let worker = crate::Worker::new(c"kunit_worker")?;
    let job: Arc<Task<_>> = Arc::new(Task(job), GFP_KERNEL)?;
    worker.start(job);
    Ok(worker)
}

fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    const PATIENCE_MS: u64 = 10_000;
    let deadline = now_ms() + PATIENCE_MS;
    while now_ms() < deadline {
        if holds() {
            return true;
        }
        fsleep(Delta::from_millis(1));
    }
    holds()
}

/// Spins for 100 ms, so that a thread which should be blocked has time to show that it is not. Does
/// not sleep.
fn linger() {
    let end = now_ms() + 100;
    while now_ms() < end {
        core::hint::spin_loop();
    }
}
