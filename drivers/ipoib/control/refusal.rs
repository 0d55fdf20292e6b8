// SPDX-License-Identifier: GPL-2.0

//! Finding out why the broadcast join fails.
//!
//! The IB core does not pass on the status of a refusal, and opensm has one for all causes. But a
//! path query for a group tells whether that exists, and its rate and MTU. If that is
//! refused too, one for the way to the subnet manager follows: a host whose subnet manager has
//! ended refuses every question.

use super::{pass::Pass, reason::Reason};
use ipoib_proto::wire::LinkAddress;
use kernel::prelude::*;
use rdma::sa::{Path, PathQuery, PathRequest};

const QUERY_TIMEOUT_MS: u32 = 1000;

/// The kernel gives a path the rate at which its links signal, and a port the round figure.
const SPEED_TOLERANCE_PERCENT: u32 = 110;

pub(super) struct Refusal {
    /// It stands while joins are repeated, so that each is not a change.
    pub(super) reason: Reason,
    query: Option<(PathRequest, PathQuery)>,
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
            let group = LinkAddress::broadcast(pass.link.pkey).gid;
            self.ask(PathRequest::Group(group.0), pass);
        }
    }

    fn ask(&mut self, request: PathRequest, pass: &Pass<'_>) {
        self.query = pass
            .ask(request, QUERY_TIMEOUT_MS)
            .map(|query| (request, query));
    }

    pub(super) fn take_answer(&mut self, pass: &Pass<'_>) {
        let answer = self
            .query
            .as_ref()
            .and_then(|(request, query)| Some((*request, query.take_answer()?)));
        let reason = match answer {
            None => return,
            Some((PathRequest::Group(_), Ok(group))) if exceeds_port(&group, pass) => {
                Reason::Mismatch
            }
            Some((PathRequest::Group(_), Ok(_))) => Reason::JoinRefused,
            Some((PathRequest::Group(_), Err(EINVAL))) => match pass.hardware.port().state() {
                Ok(port) => return self.ask(PathRequest::ToLid(port.gid, port.manager_lid), pass),
                Err(_) => self.reason,
            },
            Some((_, Ok(_))) => Reason::NoBroadcastGroup,
            Some((_, Err(EINVAL | ETIMEDOUT))) => Reason::NoSubnetManager,
            Some((_, Err(_))) => self.reason,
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
