// SPDX-License-Identifier: GPL-2.0

//! Counting a port's REQs in flight. The policy is in [`ipoib_proto::cm::pacing`].

use ipoib_proto::{
    cm::pacing::{History, Rank},
    Millis,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

#[derive(Default)]
struct State {
    in_flight: u32,
    history: History,
}

/// The REQs of all of a port's interfaces, which share it. Its mutex nests inside their control
/// mutexes.
#[pin_data]
pub(crate) struct ReqSlots {
    #[pin]
    state: Mutex<State>,
}

impl ReqSlots {
    pub(super) fn new() -> Result<Arc<Self>> {
        let slots = pin_init!(Self { state <- new_mutex!(State::default()) });
        Arc::pin_init(slots, GFP_KERNEL)
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.state.lock().in_flight as usize
    }
}

/// The right to have one REQ in flight, until this is dropped. The connection attempt owns it.
pub(crate) struct ReqSlot(Arc<ReqSlots>);

impl ReqSlot {
    /// Takes a slot for a REQ of this `rank`, or notes that one waits.
    pub(crate) fn take(slots: &Arc<ReqSlots>, rank: Rank, now: Millis) -> Option<Self> {
        let mut state = slots.state.lock();
        if state.in_flight < rank.limit() {
            state.in_flight = state.in_flight.saturating_add(1);
            return Some(Self(slots.clone()));
        }
        state.history.denied_at = now;
        if rank.is_first() {
            state.history.first_denied_at = now;
        }
        None
    }

    pub(crate) fn note_answer(&self, now: Millis) {
        self.0.state.lock().history.answered_at = now;
    }

    pub(crate) fn history(&self) -> History {
        self.0.state.lock().history
    }
}

impl Drop for ReqSlot {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.in_flight = state.in_flight.saturating_sub(1);
    }
}
