// SPDX-License-Identifier: GPL-2.0

//! The `proto` crate.
