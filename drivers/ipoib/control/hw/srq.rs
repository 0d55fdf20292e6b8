// SPDX-License-Identifier: GPL-2.0

//! The port's SRQ, which exists while any of the port's interfaces is up.
//!
//! The SRQ has a worker of its own, because any one interface may go down while the others still
//! need buffers.

use crate::{
    control::time::delay_until,
    datapath::RecvQueue,
    params::{self, LEAST_RECV_QUEUE_SIZE},
    shared::Shared,
    stats::Counter,
};
use ipoib_proto::{
    machine::srq::{max_level, Action, Event, Machine},
    Millis,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{BufferConfig, Pd, MAX_BUFFER_SIZE};
use sync_ext::{available_memory, now_ms, total_memory, Job, Notify, Worker};

/// How many buffers are posted at a time. Filling a new SRQ allocates 16 MiB by default, which
/// is too long for a REP to wait.
const FILL_BATCH: u32 = 32;

/// One SRQ, from its creation until it is given up or has no user left. [`State`] owns it, under
/// the SRQ mutex.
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

    /// Whether the SRQ may stay in use: it has not failed, and is trusted to have enough buffers.
    fn is_sound(&self) -> bool {
        !self.srq.has_failed() && self.machine.is_trusted()
    }

    /// Changes the level, posts one batch of buffers, and arms the limit event, as far as these are
    /// due.
    fn fill(&mut self, now: Millis) {
        if self.srq.take_limit_reached() {
            self.count(Counter::SrqLow);
            let affordable = (available_memory() / 4).checked_div(MAX_BUFFER_SIZE as usize);
            let affordable = affordable.unwrap_or(0).try_into().unwrap_or(u32::MAX);
            self.machine.handle(Event::LimitReached { affordable }, now);
        }
        if self.machine.due(now) == Some(Action::Shrink) {
            self.machine.handle(Event::Quiet, now);
        }
        self.srq.set_level(self.machine.level());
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
        if let Some(Action::ArmLimit(limit)) = self.machine.due(now) {
            let armed = self.srq.arm_limit(limit);
            let event = armed.map_or(Event::ArmFailed, |()| Event::Armed);
            self.machine.handle(event, now);
        }
    }
}

/// What the SRQ mutex guards: the port's current SRQ, if any, and the size for the next one.
struct State {
    /// The size that the operator has set, if any.
    size: Option<u32>,
    current: Option<SrqState>,
    /// Incremented for each new SRQ, so that an [`SrqRef`] can tell whether its SRQ is the current
    /// one.
    serial: u64,
}

impl State {
    /// Abandons the current SRQ, and wakes its users so that they restart on a new one.
    fn give_up(&mut self) {
        if let Some(current) = self.current.take() {
            current.users.iter().for_each(|user| user.notify());
        }
    }
}

/// The job of the SRQ's worker, which keeps the SRQ at its level. [`PortSrq`] and the
/// worker share it. `state` is the SRQ mutex, which nests inside the control mutexes.
#[pin_data]
struct RefillJob {
    #[pin]
    state: Mutex<State>,
}

impl RefillJob {
    /// Frees a batch of the buffers beyond the SRQ's level, if that is due. Interfaces need the SRQ
    /// mutex meanwhile, so it is not held.
    fn trim(&self) -> Option<()> {
        let state = self.state.lock();
        let current = state.current.as_ref()?;
        current
            .machine
            .due(now_ms())
            .filter(|&action| action == Action::Trim)?;
        let (srq, serial) = (current.srq.clone(), state.serial);
        drop(state);

        let has_surplus = || srq.in_use() > srq.level();
        let result = match has_surplus() {
            true => srq.consume_surplus(),
            false => Ok(()),
        };
        srq.trim();

        let mut state = self.state.lock();
        let is_same = state.serial == serial;
        let machine = &mut state.current.as_mut().filter(|_| is_same)?.machine;
        match result {
            Ok(()) if has_surplus() => {}
            Ok(()) => machine.handle(Event::Trimmed, now_ms()),
            Err(_) => machine.handle(Event::TrimFailed, now_ms()),
        }
        if result == Err(ETIME) {
            machine.handle(Event::BuffersDoubted, now_ms());
        }
        Some(())
    }
}

impl Job for RefillJob {
    fn run(&self) -> Option<u32> {
        self.trim();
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

/// Creates a port's SRQ on demand, and owns the worker that fills it. The port's interfaces share
/// it, and the SRQ mutex in [`RefillJob`] guards all that changes.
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
            let least = state.size.unwrap_or(LEAST_RECV_QUEUE_SIZE);
            let most = max_level(total_memory(), MAX_BUFFER_SIZE as usize).max(least);
            let srq = this.new_srq(state.size.unwrap_or(most))?;
            let machine = Machine::new(least.min(srq.count()), srq.count());
            srq.set_level(machine.level());
            state.current = Some(SrqState {
                srq,
                users: KVVec::from_elem(user.clone(), 1, GFP_KERNEL)?,
                machine,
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

    /// Fixes the SRQ's size. If the size changes, the current SRQ is given up and its users
    /// restart.
    pub(super) fn resize(&self, size: u32) -> Result {
        // Try the size first, since one that the adapter refuses would leave all of the port's
        // interfaces unable to start a session.
        drop(self.new_srq(size)?);
        let mut state = self.job.state.lock();
        if state.size.replace(size) != Some(size) {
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

/// One interface's reference to one SRQ. The session owns it, and its methods take the SRQ mutex.
/// Dropping the last reference gives the SRQ up.
pub(crate) struct SrqRef {
    pub(super) srq: RecvQueue,
    serial: u64,
    user: Arc<Shared>,
    owner: Arc<PortSrq>,
}

impl SrqRef {
    /// Calls `keep` under the SRQ mutex, and gives the SRQ up if `keep` returns false. Does nothing
    /// if this reference's SRQ has been given up already.
    fn with_current(&self, keep: impl FnOnce(&mut SrqState) -> bool) {
        let mut state = self.owner.job.state.lock();
        if state.serial == self.serial && !state.current.as_mut().is_some_and(keep) {
            state.give_up();
        }
    }

    /// How many buffers the SRQ is kept filled with, and how many it can hold.
    pub(crate) fn level(&self) -> (u32, u32) {
        (self.srq.level(), self.srq.count())
    }

    /// Whether the SRQ has failed or been given up, so that the interface must restart its session
    /// and take a new reference.
    pub(crate) fn is_void(&self) -> bool {
        let mut is_void = true;
        self.with_current(|current| {
            is_void = current.srq.has_failed();
            !is_void
        });
        is_void
    }

    /// Abandons the SRQ for all of its users. Called after a CQ error, which leaves it unknown
    /// which of the SRQ's buffers were consumed.
    pub(super) fn give_up(&self) {
        self.with_current(|_| false);
    }

    /// Reports that a destroyed QP may have taken SRQ buffers with it. From now on the SRQ is kept
    /// only while the absence of its limit event shows that enough buffers are left.
    pub(super) fn doubt_buffers(&self) {
        self.with_current(|current| {
            current.machine.handle(Event::BuffersDoubted, now_ms());
            current.is_sound()
        });
    }

    /// Posts the first batch of buffers if the SRQ is still empty, so that a new connection can
    /// receive. The SRQ's worker posts the rest.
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
                // One batch has filled a small SRQ. Arm its limit event now, before it can run dry.
                if filled == Ok(true) {
                    current.fill(now_ms());
                }
                self.owner.worker.wake();
            }
            true
        });
        result
    }

    /// Asks the SRQ's worker to fill the SRQ if it has never been filled. With `is_starved`, asks
    /// it instead to top up a filled SRQ to which buffers could not be reposted.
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
