// SPDX-License-Identifier: GPL-2.0

//! The packet path. It never sleeps, and leaves every decision that takes time to the worker.

mod backlog;
mod budget;
mod burst;
mod checksum;
mod destination;
mod detour;
mod inlet;
mod link;
mod outbox;
mod oversize;
mod pipe;
mod pulse;
mod receive;
mod sender;
mod way;

pub(crate) use backlog::Packet;
pub(crate) use budget::Budget;
pub(crate) use burst::Burst;
pub(crate) use destination::{Destination, Directory, News};
pub(crate) use inlet::{Inlet, OwnReceiver};
pub(crate) use link::{Link, Receivers, MAX_CONNECTIONS, MAX_GROUPS, MAX_PEERS};
pub(crate) use outbox::{OutboxHealth, UdPipe};
pub(crate) use pipe::{Pipe, SWEEP_INTERVAL};
pub(crate) use receive::discard_receives;
pub(crate) use sender::{Health, Sender};
pub(crate) use way::{Report, UdRoute};

pub(crate) type RecvCq = rdma::RecvCq<net::PagePool>;
pub(crate) type RecvQueue = rdma::RecvQueue<net::PagePool>;
