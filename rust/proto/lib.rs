// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand (RFC 4391 and RFC 4755): wire formats, policy and state machines.
//!
//! Nothing here allocates, does I/O or reads a clock, so all of it runs in tests on the host.
//!
//! # Examples
//!
//! A packet waits for a connection at first, and goes by UD once that is late:
//!
//! ```
//! use ipoib_proto::{
//!     machine::outgoing::{Event, Machine, GRACE},
//!     route::{route, Route, UdStatus},
//! };
//!
//! let mut connection = Machine::new(1);
//! connection.handle(Event::Wanted, 0);
//! let route_at = |now| route(Some(connection.status(now)), UdStatus::Up, true);
//! assert_eq!((route_at(0), route_at(GRACE)), (Route::Wait, Route::Ud));
//! ```

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

pub mod backpressure;
pub mod budget;
pub mod cm;
pub mod failure;
pub mod inflight;
pub mod lane;
pub mod lru;
pub mod machine;
pub mod mtu;
pub mod route;
pub mod text;
pub mod wire;

/// A time on a monotonic clock, or a duration, in milliseconds.
pub type Millis = u64;

/// The same in microseconds.
pub type Micros = u64;
