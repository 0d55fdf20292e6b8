// SPDX-License-Identifier: GPL-2.0

//! The subnet's lock, and the engine that moves its messages.

use crate::{
    adapter::Adapter,
    state::{Shared, State},
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use rdma_provider::{Engine, Handler, Id};
use sync_ext::RateLimit;

/// How many messages the engine moves before other soft interrupts get to poll for them.
const MESSAGES_PER_RUN: u32 = 64;

#[pin_data]
struct Locked {
    #[pin]
    state: SpinLockIrq<State>,
}

#[derive(Clone)]
pub(crate) struct Fabric(Arc<Engine<Locked>>);

impl Fabric {
    /// Creates a switch with nothing plugged in. Violations are logged as `log` allows.
    pub(crate) fn new(log: RateLimit) -> Result<Self> {
        let state = State::new(log)?;
        let locked = try_pin_init!(Locked { state <- new_spinlock_irq!(state) });
        Ok(Self(Arc::pin_init(Engine::new(locked), GFP_KERNEL)?))
    }

    /// Calls `f` with interrupts off and the lock held, and starts any work that it leaves.
    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        self.locked(|state| state.rerouting(f))
    }

    /// The same for a verb, which changes no link, address or forwarding table.
    #[inline(always)]
    pub(crate) fn with_adapter<R>(
        &self,
        id: Id,
        f: impl FnOnce(&mut Adapter, &mut Shared) -> Result<R>,
    ) -> Result<R> {
        self.locked(
            #[inline(always)]
            |state| f(state.adapters.get_mut(id).ok_or(ENODEV)?, &mut state.shared),
        )
    }

    #[inline(always)]
    fn locked<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.state.lock();
        let result = f(&mut state);
        if state.shared.schedule.take_changed() && !state.awake {
            state.awake = true;
            self.0.kick();
        }
        result
    }
}

impl Handler for Locked {
    fn run(engine: &Engine<Self>) {
        let mut moved = 0;
        // The lock is dropped between turns, which lets the interrupts that they raise in.
        while moved < MESSAGES_PER_RUN {
            let state = &mut *engine.state.lock();
            state.awake = true;
            if moved == 0 {
                // Reading the clock keeps a busy fabric from starving its timers.
                state
                    .alarm
                    .take_if(|time| state.shared.schedule.has_come(*time));
            }
            if let Some((time, qp)) = state.shared.schedule.first() {
                if state.shared.schedule.has_come(time) {
                    moved += state.serve(qp).max(1);
                }
            }

            state.shared.schedule.take_changed();
            match state.shared.schedule.first() {
                Some((time, _)) if state.shared.schedule.has_come(time) => continue,
                Some((time, _)) if state.alarm.replace(time) != Some(time) => engine.kick_at(time),
                _ => {}
            }
            state.awake = false;
            return;
        }
        engine.kick();
    }
}
