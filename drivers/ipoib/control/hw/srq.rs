// SPDX-License-Identifier: GPL-2.0

//! The port's shared receive queue, which exists while any of its interfaces is up.
//!
//! It has a worker of its own, since each of them may go down while the others still need buffers.

use crate::{
    control::time::delay_until, datapath::RecvQueue, params, shared::Shared, stats::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::srq::{limit, Action, Event, Machine},
    Millis,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{BufferConfig, Pd, MAX_BUFFER_SIZE};
use sync_ext::{now_ms, Job, Notify, Worker};

/// The buffers that are posted at a time. All of them take 16 MiB by default, and a REP waits.
const FILL_BATCH: u32 = 32;

/// One SRQ, from its creation until it is given up or has no user left.
struct SrqState {
    srq: RecvQueue,
    /// The interfaces that receive through it.
    users: KVVec<Arc<Shared>>,
    machine: Machine,
}

impl SrqState {
    fn count(&self, counter: Counter) {
        self.users.iter().for_each(|user| user.stats.count(counter));
    }

    fn is_sound(&self) -> bool {
        !self.srq.has_failed() && self.machine.is_trusted()
    }

    /// Posts one batch of buffers, and arms the limit event, as far as these are due.
    fn fill(&mut self, now: Millis) {
        if self.srq.take_limit_reached() {
            self.count(Counter::SrqLow);
            self.machine.handle(Event::LimitReached, now);
        }
        if self.machine.due(now) == Some(Action::Fill) {
            match self.srq.fill(FILL_BATCH) {
                Ok(true) => self.machine.handle(Event::Filled, now),
                Ok(false) => {}
                Err(_) => {
                    self.count(Counter::RefillFailure);
                    self.machine.handle(Event::FillFailed, now);
                }
            }
        }
        if self.machine.due(now) == Some(Action::ArmLimit) {
            let armed = self.srq.arm_limit(limit(self.srq.count()));
            let event = armed.map_or(Event::ArmFailed, |()| Event::Armed);
            self.machine.handle(event, now);
        }
    }
}

struct State {
    size: u32,
    current: Option<SrqState>,
    /// Tells the present supply from earlier ones.
    serial: u64,
}

impl State {
    /// Has the users restart, on another SRQ.
    fn give_up(&mut self) {
        if let Some(current) = self.current.take() {
            current.users.iter().for_each(|user| user.notify());
        }
    }
}

#[pin_data]
struct RefillJob {
    #[pin]
    state: Mutex<State>,
}

impl Job for RefillJob {
    fn run(&self) -> Option<u32> {
        let mut state = self.state.lock();
        let current = state.current.as_mut()?;
        if !current.srq.has_failed() {
            current.fill(now_ms());
        }
        if !current.is_sound() {
            state.give_up();
            return None;
        }
        delay_until(current.machine.deadline()?)
    }
}

pub(super) struct PortSrq {
    job: Arc<RefillJob>,
    worker: Arc<Worker>,
    pd: Arc<Pd>,
}

impl PortSrq {
    pub(crate) fn new(pd: Arc<Pd>) -> Result<Arc<Self>> {
        let state = State {
            size: params::recv_queue_size(),
            current: None,
            serial: 0,
        };
        let job = Arc::pin_init(
            pin_init!(RefillJob { state <- new_mutex!(state) }),
            GFP_KERNEL,
        )?;
        let worker = Worker::new(c"ipoib_rs_srq")?;
        let this = Arc::new(Self { job, worker, pd }, GFP_KERNEL)?;
        this.worker.start(this.job.clone());
        Ok(this)
    }

    fn new_srq(&self, count: u32) -> Result<RecvQueue> {
        let size = MAX_BUFFER_SIZE;
        RecvQueue::shared(&self.pd, BufferConfig { count, size }, self.worker.clone())
    }

    /// Lets `user` receive through the SRQ, which is made if there is none.
    pub(super) fn srq_ref(this: &Arc<Self>, user: &Arc<Shared>) -> Result<SrqRef> {
        let mut state = this.job.state.lock();
        if let Some(current) = &mut state.current {
            current.users.push(user.clone(), GFP_KERNEL)?;
        } else {
            state.current = Some(SrqState {
                srq: this.new_srq(state.size)?,
                users: KVVec::from_elem(user.clone(), 1, GFP_KERNEL)?,
                machine: Machine::default(),
            });
            state.serial = state.serial.wrapping_add(1);
        }
        Ok(SrqRef {
            srq: state.current.as_ref().ok_or(ENODEV)?.srq.clone(),
            serial: state.serial,
            user: user.clone(),
            owner: this.clone(),
        })
    }

    pub(super) fn resize(&self, size: u32) -> Result {
        // A size that the adapter refuses would leave the whole port without a link.
        drop(self.new_srq(size)?);
        let mut state = self.job.state.lock();
        if mem::replace(&mut state.size, size) != size {
            state.give_up();
        }
        Ok(())
    }
}

impl Drop for PortSrq {
    fn drop(&mut self) {
        self.worker.stop();
    }
}

/// One interface's use of one SRQ.
pub(crate) struct SrqRef {
    pub(super) srq: RecvQueue,
    serial: u64,
    user: Arc<Shared>,
    owner: Arc<PortSrq>,
}

impl SrqRef {
    /// Does nothing if the SRQ has been given up. It is given up now if `keep` returns false.
    fn with_current(&self, keep: impl FnOnce(&mut SrqState) -> bool) {
        let mut state = self.owner.job.state.lock();
        if state.serial == self.serial && !state.current.as_mut().is_some_and(keep) {
            state.give_up();
        }
    }

    /// Whether the interface must restart, and take another lease.
    pub(crate) fn is_void(&self) -> bool {
        let mut is_void = true;
        self.with_current(|current| {
            is_void = current.srq.has_failed();
            !is_void
        });
        is_void
    }

    /// For when nobody knows which of its buffers were used.
    pub(super) fn give_up(&self) {
        self.with_current(|_| false);
    }

    /// Says that buffers may be lost for good. The SRQ is given up unless, and for as long as, the
    /// limit event shows that enough are left.
    pub(super) fn doubt_buffers(&self) {
        self.with_current(|current| {
            current.machine.handle(Event::BuffersDoubted, now_ms());
            current.is_sound()
        });
    }

    /// Makes sure that there are buffers for a new connection. The rest follow.
    pub(crate) fn prime(&self) -> Result {
        let mut result = Err(ENODEV);
        self.with_current(|current| {
            result = Ok(());
            if current.machine.is_empty() {
                let filled = current.srq.fill(FILL_BATCH);
                match current.srq.in_use() {
                    0 => result = filled.map(drop),
                    _ => current.machine.handle(Event::Needed, now_ms()),
                }
                // A small one is full now, and must be watched before it can run dry.
                if filled == Ok(true) {
                    current.fill(now_ms());
                }
                self.owner.worker.wake();
            }
            true
        });
        result
    }

    /// Has it filled, if it never was. With `is_starved`, has a full one filled again.
    pub(crate) fn want_buffers(&self, is_starved: bool) {
        self.with_current(|current| {
            let event = if is_starved {
                Event::Starved
            } else {
                Event::Needed
            };
            let before = current.machine.deadline();
            current.machine.handle(event, now_ms());
            if current.machine.deadline() != before {
                self.owner.worker.wake();
            }
            true
        });
    }
}

impl Drop for SrqRef {
    fn drop(&mut self) {
        self.with_current(|current| {
            current.users.retain(|user| !Arc::ptr_eq(user, &self.user));
            !current.users.is_empty()
        });
    }
}
