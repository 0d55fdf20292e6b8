// SPDX-License-Identifier: GPL-2.0

//! When a lane gives up on a connection of its own, and uses another lane's.

use super::{Outgoing, Peering, Stage};
use crate::{
    control::{journal::NO_CAUSE, pass::Pass},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::Millis;

/// How long a lane tries for a connection of its own while another has one. It allows for a lost
/// message, and ends before packets are given up. Linux ignores a request when it is short of
/// memory.
const SHARING_PATIENCE: Millis = 2000;

/// How fit a lane is for others to share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::control) enum Fitness {
    Dialing,
    Open,
}

impl Outgoing {
    pub(in crate::control) fn fitness(&self) -> Option<Fitness> {
        match self.stage {
            Stage::Closed => None,
            Stage::Dialing { .. } => Some(Fitness::Dialing),
            Stage::Open { .. } => Some(Fitness::Open),
        }
    }

    pub(super) fn share_if_denied(&mut self, peer: &Peering<'_>, pass: &mut Pass<'_>) {
        let has_open_sibling = matches!(peer.sibling, Some((Fitness::Open, _)));
        let had_open_sibling = mem::replace(&mut self.had_open_sibling, has_open_sibling);
        let is_resting = matches!(self.stage, Stage::Closed) && !self.machine.is_idle();
        let has_failed = self.trouble.is_some_and(|trouble| !trouble.is_refusal());
        if has_open_sibling && !had_open_sibling && is_resting && has_failed {
            // The peer is back, so the rest of the pause would only make this lane late.
            self.start_over("peer-changed", pass);
        }
        // Until then the peer or the fabric may be down for all.
        if let Some(since) = self
            .trying_since
            .as_mut()
            .filter(|_| !(had_open_sibling && has_open_sibling))
        {
            *since = pass.now;
        }
        let waited = self
            .trying_since
            .map(|since| pass.now.saturating_sub(since));
        let is_denied = mem::take(&mut self.was_denied) || waited >= Some(SHARING_PATIENCE);
        if let Some((_, lane)) = peer.sibling.filter(|_| is_denied) {
            self.share(Some(lane), pass);
        }
    }

    /// Starts or stops using another lane's connection. A lane that shares has none to offer, so no
    /// packet can be passed round in a circle.
    pub(super) fn share(&mut self, lane: Option<u16>, pass: &mut Pass<'_>) {
        self.start_over("shared", pass);
        self.is_sharing = lane.is_some();
        if self.is_sharing {
            self.note("shared", NO_CAUSE, pass);
            pass.count(Counter::LaneShared);
        }
        let to = &*self.destination;
        pass.link
            .with_way(to, self.lane, |way, burst| way.share(lane, to, burst));
    }
}
