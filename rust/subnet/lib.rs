// SPDX-License-Identifier: GPL-2.0

//! What the two simulated fabrics share: vhca in the kernel, and the model of ConnectX beside QEMU.
//!
//! That is subnet management, the switch, the IP offloads, and the words in which a test asks for a
//! fault. The driver's module links none of it.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]
#![allow(missing_docs)]

pub mod agent;
pub mod faults;
pub mod header;
pub mod ip;
pub mod port_info;
pub mod smp;
pub mod switch;

pub const MAD_LEN: usize = 256;

pub type Mad = [u8; MAD_LEN];
pub type Gid = [u8; 16];
