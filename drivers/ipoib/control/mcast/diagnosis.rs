// SPDX-License-Identifier: GPL-2.0

//! Finding out why the broadcast join fails.
//!
//! The IB core does not pass on the status of a refusal, and opensm has one for all causes. But a
//! path query for a group tells whether that exists, and its rate and MTU.

use crate::control::{ctx::WorkCtx, status::NoCarrier};
use kernel::prelude::*;
use rdma::sa::{Path, PathQuery, PathRequest};

const QUERY_TIMEOUT_MS: u32 = 1000;

/// The kernel gives a path the rate at which its links signal, and a port the round figure.
const SPEED_TOLERANCE_PERCENT: u32 = 110;

pub(super) struct Diagnosis {
    /// It stands while joins are repeated, so that each is not a change.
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

    /// Follows a refusal.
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
