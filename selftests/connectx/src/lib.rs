// SPDX-License-Identifier: GPL-2.0

//! A model of ConnectX cards and their fabric, for the vendor's unmodified drivers in QEMU.
//!
//! [`pci`] serves each card to QEMU by vfio-user. A card's own interface ([`mlx4`], [`mlx5`]) turns
//! commands and work queue entries into work for the [`fabric`], which knows no card's formats. Tests reach
//! the counters and faults through [`control`]. `Documentation/connectx.md` is the manual.

pub mod control;
pub mod fabric;
pub mod firmware;
pub mod host;
pub mod mlx4;
pub mod mlx5;
pub mod pci;
pub mod queues;
pub mod table;
pub mod violation;
