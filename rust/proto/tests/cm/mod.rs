// SPDX-License-Identifier: GPL-2.0

//! The policy for connections. The simulation tests most of the active side.

mod active;
mod health;
mod pacing;
mod request;
