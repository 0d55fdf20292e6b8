// SPDX-License-Identifier: GPL-2.0

//! The verbs that a driver implements.

use crate::{
    Address, AhId, Arm, Gid, Mad, NewCq, NewQp, NewRegion, NewSrq, PageList, PdId, Poll, PortAttrs,
    QpAttrs, QpCaps, QpChange, RecvList, RegionId, SendList, VfSetting, VfSettings, VfStats,
};
use kernel::prelude::*;

/// The driver's own number for a queue pair, a completion queue or a shared receive queue.
pub type Id = u16;

/// One adapter. Ports count from 1.
///
/// The verbs on address handles, posting, polling, arming, mapping and [`Provider::process_mad`]
/// are called in any context. The others may sleep.
pub trait Provider: Send + Sync + 'static {
    /// A port's state.
    fn query_port(&self, port: u32) -> Result<PortAttrs>;

    /// How many datagrams have found no receive on a port: its hardware counter `out_of_buffer`.
    fn out_of_buffer(&self, port: u32) -> Result<u64>;

    /// An entry of a port's GID table. One that is not in use is all zeros.
    fn query_gid(&self, port: u32, index: usize) -> Result<Gid>;

    /// An entry of a port's partition table.
    fn query_pkey(&self, port: u32, index: u16) -> Result<u16>;

    /// Sets and clears bits in a port's capability mask.
    fn modify_port(&self, port: u32, set: u32, clear: u32) -> Result;

    /// The reply of the port's own agents to `request`, or `None` to pass it on to consumers.
    fn process_mad(&self, port: u32, request: &Mad) -> Option<Mad>;

    /// What has been set for a virtual function.
    fn vf_settings(&self, vf: usize) -> Result<VfSettings>;

    /// Changes one of those.
    fn set_vf(&self, vf: usize, setting: VfSetting) -> Result;

    /// A virtual function's traffic.
    fn vf_stats(&self, vf: usize) -> Result<VfStats>;

    /// Accounts for a new protection domain.
    fn alloc_pd(&self) -> Result;

    /// Undoes [`Provider::alloc_pd`].
    fn dealloc_pd(&self);

    /// Makes `ah` stand for `address`.
    fn create_ah(&self, ah: AhId, pd: PdId, address: &Address, may_sleep: bool) -> Result;

    /// What `ah` stands for.
    fn query_ah(&self, ah: AhId) -> Result<Address>;

    /// Undoes [`Provider::create_ah`].
    fn destroy_ah(&self, ah: AhId);

    /// Creates a memory region. On failure, what [`NewRegion::build`] gave must have been dropped.
    fn alloc_region(&self, new: NewRegion<'_>) -> Result;

    /// Gives a region the pages for its next registration.
    fn map_region(&self, region: RegionId, list: &mut PageList<'_>) -> Result;

    /// Must drop the [`Region`](crate::Region).
    fn destroy_region(&self, region: RegionId);

    /// Creates a completion queue. On failure, what [`NewCq::build`] gave must have been dropped.
    fn create_cq(&self, new: NewCq<'_>) -> Result<Id>;

    /// Lets an interrupt wait until there are `count` completions, or for `period_us`.
    fn moderate_cq(&self, cq: Id, count: u16, period_us: u16) -> Result;

    /// Must drop the [`CompletionQueue`](crate::CompletionQueue).
    fn destroy_cq(&self, cq: Id);

    /// Hands completions to the consumer.
    fn poll_cq(&self, cq: Id, poll: &mut Poll<'_>) -> Result;

    /// Asks for one interrupt. Returns whether completions are already waiting.
    fn arm_cq(&self, cq: Id, arm: Arm) -> Result<bool>;

    /// Creates a shared receive queue. On failure, what [`NewSrq::build`] gave must have been
    /// dropped.
    fn create_srq(&self, new: NewSrq<'_>) -> Result<Id>;

    /// Asks for one event when fewer than `limit` receives are left.
    fn arm_srq(&self, srq: Id, limit: u32) -> Result;

    /// Must drop the [`RecvQueue`](crate::RecvQueue).
    fn destroy_srq(&self, srq: Id);

    /// Queues receives. An error is about the first one that is left in `list`.
    fn post_srq_recv(&self, srq: Id, list: &mut RecvList<'_>) -> Result;

    /// Creates a queue pair, and also returns its number on the wire. On failure, what
    /// [`NewQp::build`] gave must have been dropped.
    fn create_qp(&self, new: NewQp<'_>) -> Result<(Id, u32)>;

    /// Changes a queue pair. A move to RESET must reset each of its [`QpParts`](crate::QpParts).
    fn modify_qp(&self, qp: Id, change: &QpChange<'_>) -> Result;

    /// A queue pair's attributes and sizes.
    fn query_qp(&self, qp: Id) -> Result<(QpAttrs, QpCaps)>;

    /// Must reset and drop each of the [`QpParts`](crate::QpParts).
    fn destroy_qp(&self, qp: Id);

    /// Queues sends. An error is about the first one that is left in `list`.
    fn post_send(&self, qp: Id, list: &mut SendList<'_>) -> Result;

    /// Queues receives. An error is about the first one that is left in `list`.
    fn post_recv(&self, qp: Id, list: &mut RecvList<'_>) -> Result;

    /// Makes a UD queue pair receive a group's messages.
    fn attach_mcast(&self, qp: Id, group: &Gid) -> Result;

    /// Undoes [`Provider::attach_mcast`].
    fn detach_mcast(&self, qp: Id, group: &Gid) -> Result;

    /// The adapter has been unregistered, and consumers should have destroyed all their objects.
    ///
    /// If they have not, `self` is never dropped.
    fn unregistered(&self);
}
