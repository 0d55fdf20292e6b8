// SPDX-License-Identifier: GPL-2.0

//! The state machines of the control path.
//!
//! Most have `handle`, which takes an event and the time and may return an action for the caller to
//! carry out, and `deadline`, the time by which it wants to hear of the clock again. An event that
//! makes no sense in the current state is ignored, since peers repeat and delay their messages.

mod backoff;
pub mod drain;
pub mod group;
pub mod incoming;
pub mod outgoing;
pub mod path;
pub mod record;
pub mod restart;
pub mod sa;
pub mod srq;
pub mod validity;

pub use backoff::Backoff;
