// SPDX-License-Identifier: GPL-2.0

//! The state machines of the control path.
//!
//! Each has `handle`, which takes an event and the time and may return an action for the caller to
//! carry out, and `deadline`, the time by which it wants to hear of the clock again. An event that
//! makes no sense in the current state is ignored, since peers repeat and delay their messages.

mod backoff;
pub mod group;
pub mod incoming;
pub mod outgoing;
pub mod path;
pub mod sa;
pub mod validity;

pub use backoff::Backoff;
