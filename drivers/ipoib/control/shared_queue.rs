// SPDX-License-Identifier: GPL-2.0

//! The port's shared receive queue, which exists while any of its interfaces is up.
//!
//! It has a worker of its own, since each of them may go down while the others still need buffers.

use super::pass::{NEVER, RETRY_INTERVAL};
use crate::{common::Common, datapath::RecvQueue, parameters, statistics::Counter};
use core::mem;
use ipoib_proto::Millis;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{BufferConfig, Pd, MAX_BUFFER_SIZE};
use sync_ext::{now_ms, Job, Notify, Worker};

/// The buffers that are posted at a time. All of them take 16 MiB by default, and a REP waits.
const INSTALMENT: u32 = 32;

/// The SRQ raises an event when it is down to one in this many of its buffers.
const LOW_LEVEL: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    /// No connection has needed it.
    Empty,
    Filling,
    Full,
}

/// One SRQ, until it is given up or has no user left.
struct Supply {
    srq: RecvQueue,
    users: KVVec<Arc<Common>>,
    level: Level,
    retry_at: Millis,
    /// When to ask for the limit event.
    watch_at: Millis,
    /// Whether the limit event has never come, if the adapter has agreed to send it.
    has_kept_level: Option<bool>,
    /// A queue pair that never left it was destroyed, and with it any number of buffers.
    may_have_leaked: bool,
}

impl Supply {
    fn count(&self, counter: Counter) {
        self.users
            .iter()
            .for_each(|user| user.statistics.count(counter));
    }

    fn is_sound(&self) -> bool {
        !self.srq.has_failed() && (!self.may_have_leaked || self.has_kept_level == Some(true))
    }

    /// Returns when more is due.
    fn fill(&mut self, now: Millis) -> Millis {
        if self.srq.take_limit_reached() {
            self.count(Counter::SrqLow);
            self.has_kept_level = Some(false);
            self.watch_at = now.saturating_add(RETRY_INTERVAL);
            self.level = Level::Filling;
        }
        if self.level == Level::Filling && now >= self.retry_at {
            match self.srq.fill(INSTALMENT) {
                Ok(true) => self.level = Level::Full,
                Ok(false) => {}
                Err(_) => {
                    self.count(Counter::RefillFailure);
                    self.retry_at = now.saturating_add(RETRY_INTERVAL);
                }
            }
        }
        if self.level == Level::Full && now >= self.watch_at {
            // Not every adapter has the event, and a limit of 0 is none.
            let limit = (self.srq.count() / LOW_LEVEL).max(1);
            if self.srq.arm_limit(limit).is_ok() {
                self.has_kept_level.get_or_insert(true);
            }
            self.watch_at = NEVER;
        }
        match self.level {
            Level::Empty => NEVER,
            Level::Filling => self.retry_at,
            Level::Full => self.watch_at,
        }
    }
}

struct State {
    size: u32,
    supply: Option<Supply>,
    /// Tells the present supply from earlier ones.
    serial: u64,
}

impl State {
    /// Has the users restart, on another SRQ.
    fn give_up(&mut self) {
        if let Some(supply) = self.supply.take() {
            supply.users.iter().for_each(|user| user.notify());
        }
    }
}

#[pin_data]
struct Keeper {
    #[pin]
    state: Mutex<State>,
}

impl Job for Keeper {
    fn run(&self) -> Option<u32> {
        let mut state = self.state.lock();
        let supply = state.supply.as_mut()?;
        let next = (!supply.srq.has_failed()).then(|| supply.fill(now_ms()));
        if !supply.is_sound() {
            state.give_up();
            return None;
        }
        super::delay_until(next?)
    }
}

pub(super) struct SharedQueue {
    keeper: Arc<Keeper>,
    worker: Arc<Worker>,
    pd: Arc<Pd>,
}

impl SharedQueue {
    pub(super) fn new(pd: Arc<Pd>) -> Result<Arc<Self>> {
        let state = State {
            size: parameters::recv_queue_size(),
            supply: None,
            serial: 0,
        };
        let keeper = Arc::pin_init(pin_init!(Keeper { state <- new_mutex!(state) }), GFP_KERNEL)?;
        let worker = Worker::new(c"ipoib_rs_srq")?;
        let this = Arc::new(Self { keeper, worker, pd }, GFP_KERNEL)?;
        this.worker.start(this.keeper.clone());
        Ok(this)
    }

    fn new_srq(&self, count: u32) -> Result<RecvQueue> {
        let size = MAX_BUFFER_SIZE;
        RecvQueue::shared(&self.pd, BufferConfig { count, size }, self.worker.clone())
    }

    /// Lets `user` receive through the SRQ, which is made if there is none.
    pub(super) fn lease(this: &Arc<Self>, user: &Arc<Common>) -> Result<Lease> {
        let mut state = this.keeper.state.lock();
        if let Some(supply) = &mut state.supply {
            supply.users.push(user.clone(), GFP_KERNEL)?;
        } else {
            state.supply = Some(Supply {
                srq: this.new_srq(state.size)?,
                users: KVVec::from_elem(user.clone(), 1, GFP_KERNEL)?,
                level: Level::Empty,
                retry_at: 0,
                watch_at: 0,
                has_kept_level: None,
                may_have_leaked: false,
            });
            state.serial = state.serial.wrapping_add(1);
        }
        Ok(Lease {
            srq: state.supply.as_ref().ok_or(ENODEV)?.srq.clone(),
            serial: state.serial,
            user: user.clone(),
            owner: this.clone(),
        })
    }

    pub(super) fn resize(&self, size: u32) -> Result {
        // A size that the adapter refuses would leave the whole port without a link.
        drop(self.new_srq(size)?);
        let mut state = self.keeper.state.lock();
        if mem::replace(&mut state.size, size) != size {
            state.give_up();
        }
        Ok(())
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        self.worker.stop();
    }
}

/// One interface's use of one SRQ.
pub(super) struct Lease {
    pub(super) srq: RecvQueue,
    serial: u64,
    user: Arc<Common>,
    owner: Arc<SharedQueue>,
}

impl Lease {
    /// Does nothing if the SRQ has been given up. It is given up now if `keep` returns false.
    fn with_supply(&self, keep: impl FnOnce(&mut Supply) -> bool) {
        let mut state = self.owner.keeper.state.lock();
        if state.serial == self.serial && !state.supply.as_mut().is_some_and(keep) {
            state.give_up();
        }
    }

    /// Whether the interface must restart, and take another lease.
    pub(super) fn is_void(&self) -> bool {
        let mut is_void = true;
        self.with_supply(|supply| {
            is_void = supply.srq.has_failed();
            !is_void
        });
        is_void
    }

    /// For when nobody knows which of its buffers were used.
    pub(super) fn give_up(&self) {
        self.with_supply(|_| false);
    }

    /// Says that buffers may be lost for good. The SRQ is given up unless, and for as long as, the
    /// limit event shows that enough are left.
    pub(super) fn doubt_buffers(&self) {
        self.with_supply(|supply| {
            // One that was never filled had none to lose.
            supply.may_have_leaked |= supply.level != Level::Empty;
            supply.is_sound()
        });
    }

    /// Makes sure that there are buffers for a new connection. The rest follow.
    pub(super) fn prime(&self) -> Result {
        let mut result = Err(ENODEV);
        self.with_supply(|supply| {
            result = Ok(());
            if supply.level == Level::Empty {
                let filled = supply.srq.fill(INSTALMENT);
                match supply.srq.in_use() {
                    0 => result = filled.map(drop),
                    _ => supply.level = Level::Filling,
                }
                // A small one is full now, and must be watched before it can run dry.
                if filled == Ok(true) {
                    supply.fill(now_ms());
                }
                self.owner.worker.wake();
            }
            true
        });
        result
    }

    /// Has it filled, if it never was. With `is_starved`, has a full one filled again.
    pub(super) fn want_buffers(&self, is_starved: bool) {
        self.with_supply(|supply| {
            if supply.level
                == if is_starved {
                    Level::Full
                } else {
                    Level::Empty
                }
            {
                supply.level = Level::Filling;
                self.owner.worker.wake();
            }
            true
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.with_supply(|supply| {
            supply.users.retain(|user| !Arc::ptr_eq(user, &self.user));
            !supply.users.is_empty()
        });
    }
}
