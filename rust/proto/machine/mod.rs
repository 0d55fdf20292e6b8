// SPDX-License-Identifier: GPL-2.0

//! The state machines of the control path.
//!
//! Most have two methods. `handle` takes an event and the time, and may return an action for the
//! caller to carry out. `deadline` gives the time by which the caller must call the machine again.
//! An event that makes no sense in the current state is ignored, since peers repeat and delay their
//! messages.
//!
//! The machines have no locks. Each is guarded by the lock of the driver object that owns it.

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
