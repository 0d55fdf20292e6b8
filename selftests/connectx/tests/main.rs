// SPDX-License-Identifier: GPL-2.0

//! Plays a driver on one card, whose QPs talk to each other. What a correct driver does is tested in
//! guests, so most of this is about what only a faulty one would meet.

mod control;
mod interrupts;
mod misuse;
mod mlx4;
mod rig;
mod transport;
