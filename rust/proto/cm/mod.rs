// SPDX-License-Identifier: GPL-2.0

//! The policy for RC connections, above the exchange of CM messages that [`crate::machine`] models.

pub mod active;
pub mod health;
pub mod pacing;
pub mod request;
