// SPDX-License-Identifier: GPL-2.0

//! Finding out why the broadcast join fails.
//!
//! The IB core does not pass on the status of a refused join, and opensm uses one status for all
//! causes anyway. But a path record query for the MGID tells whether the group exists, and gives
//! its rate and MTU.

use crate::control::{ctx::WorkCtx, status::NoCarrier};
use kernel::prelude::*;
use rdma::sa::{Path, PathQuery, PathRequest};

const QUERY_TIMEOUT_MS: u32 = 1000;

/// A group counts as too fast only above this percentage of the port's speed. The kernel reports a
/// path's rate as the signalling rate, but a port's as the rounded nominal figure.
const SPEED_TOLERANCE_PERCENT: u32 = 110;

/// Why the broadcast group is not joined, and the query that is finding out. `Broadcast` owns it,
/// under the control mutex.
pub(super) struct Diagnosis {
    /// The latest finding. It is kept while the join is retried, so that each retry is not logged
    /// as a change of reason.
    pub(super) reason: NoCarrier,
    query: Option<PathQuery>,
}

impl Diagnosis {
    pub(super) const NONE: Self = Self::known(NoCarrier::Joining);

    pub(super) const fn known(reason: NoCarrier) -> Self {
        Self {
            reason,
            query: None,
        }
    }

    /// Queries the path to the broadcast group after its join was refused, unless a query is in
    /// flight.
    pub(super) fn inquire(&mut self, ctx: &WorkCtx<'_>) {
        if self.query.is_none() {
            self.query = ctx.ask(
                PathRequest::Group(ctx.datapath.broadcast.0),
                QUERY_TIMEOUT_MS,
            );
        }
    }

    pub(super) fn take_answer(&mut self, ctx: &WorkCtx<'_>) {
        let reason = match self.query.as_ref().and_then(PathQuery::take_answer) {
            None => return,
            Some(Ok(group)) if exceeds_port(&group, ctx) => NoCarrier::Mismatch,
            Some(Ok(_)) => NoCarrier::JoinRefused,
            Some(Err(EINVAL)) => NoCarrier::NoBroadcastGroup,
            Some(Err(ETIMEDOUT)) => NoCarrier::NoSubnetManager,
            Some(Err(_)) => self.reason,
        };
        *self = Self::known(reason);
    }
}

/// Whether the group's MTU or rate is more than the port can do.
fn exceeds_port(group: &Path, ctx: &WorkCtx<'_>) -> bool {
    let port = ctx.ib.port();
    let is_too_fast = |speed: u32| {
        let most = speed.saturating_mul(SPEED_TOLERANCE_PERCENT) / 100;
        group.speed() > Some(most)
    };
    port.state()
        .is_ok_and(|state| group.mtu() > state.active_mtu)
        || port.speed().is_ok_and(is_too_fast)
}
