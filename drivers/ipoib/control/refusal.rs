// SPDX-License-Identifier: GPL-2.0

//! Finding out why the broadcast join fails.
//!
//! The IB core does not pass on the status of a refusal, and opensm has one for all causes. But a
//! path query for a group tells whether that exists, and its rate and MTU.

use super::{pass::Pass, reason::Reason};
use kernel::prelude::*;
use rdma::sa::{Path, PathQuery, PathRequest};

const QUERY_TIMEOUT_MS: u32 = 1000;

/// The kernel gives a path the rate at which its links signal, and a port the round figure.
const SPEED_TOLERANCE_PERCENT: u32 = 110;

pub(super) struct Refusal {
    /// It stands while joins are repeated, so that each is not a change.
    pub(super) reason: Reason,
    query: Option<PathQuery>,
}

impl Refusal {
    pub(super) const NONE: Self = Self::known(Reason::Joining);

    pub(super) const fn known(reason: Reason) -> Self {
        Self {
            reason,
            query: None,
        }
    }

    /// Follows a refusal.
    pub(super) fn inquire(&mut self, pass: &Pass<'_>) {
        if self.query.is_none() {
            self.query = pass.ask(PathRequest::Group(pass.link.broadcast.0), QUERY_TIMEOUT_MS);
        }
    }

    pub(super) fn take_answer(&mut self, pass: &Pass<'_>) {
        let reason = match self.query.as_ref().and_then(PathQuery::take_answer) {
            None => return,
            Some(Ok(group)) if exceeds_port(&group, pass) => Reason::Mismatch,
            Some(Ok(_)) => Reason::JoinRefused,
            Some(Err(EINVAL)) => Reason::NoBroadcastGroup,
            Some(Err(ETIMEDOUT)) => Reason::NoSubnetManager,
            Some(Err(_)) => self.reason,
        };
        *self = Self::known(reason);
    }
}

fn exceeds_port(group: &Path, pass: &Pass<'_>) -> bool {
    let port = pass.hardware.port();
    let is_too_fast = |speed: u32| {
        let most = speed.saturating_mul(SPEED_TOLERANCE_PERCENT) / 100;
        group.speed() > Some(most)
    };
    port.state()
        .is_ok_and(|state| group.mtu() > state.active_mtu)
        || port.speed().is_ok_and(is_too_fast)
}
