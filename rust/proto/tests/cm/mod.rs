// SPDX-License-Identifier: GPL-2.0

//! The policy for connections. The simulation tests the active side.

mod health;
mod request;
