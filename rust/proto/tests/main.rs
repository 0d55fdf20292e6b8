// SPDX-License-Identifier: GPL-2.0

//! The crate's tests, as one program so that they are linked once.

mod backpressure;
mod budget;
mod cm;
mod fuzz_targets;
mod inflight;
mod lane;
mod lru;
mod machine;
mod mtu;
mod route;
mod seeded;
mod simulation;
mod text;
mod wire;
