// SPDX-License-Identifier: GPL-2.0

//! Several hosts on a virtual clock, with the driver's own policy between models of all that it touches.
//!
//! A machine hears of the time only at the deadline that it names, so one that forgets a deadline
//! is stuck here as it would be in the driver.

mod chaos;
mod cm;
mod fabric;
mod host;
mod lane;
mod peer;
mod rc;
mod sa;
mod single_faults;
mod world;
