// SPDX-License-Identifier: GPL-2.0

//! RC connections, which the connection manager (CM) sets up.
//!
//! Each connection carries packets in one direction, as in Linux's and Windows's drivers: we send
//! on the active ones, which we open, and receive on the passive ones, which peers open.

mod active;
mod listen;
mod passive;

pub(super) use active::ActiveConn;
pub(super) use listen::Listeners;
pub(super) use passive::PassiveConn;
