// SPDX-License-Identifier: GPL-2.0

//! The `rdma_provider` crate.
