// SPDX-License-Identifier: GPL-2.0

//! When a lane gives up on a connection of its own, and uses another lane's.

use super::{ActiveConn, Peering, Stage};
use crate::{
    control::ctx::{WorkCtx, NO_CAUSE},
    stats::Counter,
};
use core::mem;
use ipoib_proto::Millis;

/// How long a lane tries for a connection of its own while another has one. It allows for a lost
/// message, and ends before packets are given up. Linux ignores a request when it is short of
/// memory.
const SHARING_PATIENCE: Millis = 2000;

/// How fit a lane is for others to share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    Dialing,
    Open,
}

impl ActiveConn {
    pub(crate) fn fitness(&self) -> Option<Fitness> {
        match self.stage {
            Stage::Closed => None,
            Stage::Dialing { .. } => Some(Fitness::Dialing),
            Stage::Open { .. } => Some(Fitness::Open),
        }
    }

    pub(super) fn share_if_denied(&mut self, peer: &Peering<'_>, ctx: &mut WorkCtx<'_>) {
        let has_open_sibling = matches!(peer.sibling, Some((Fitness::Open, _)));
        let had_open_sibling = mem::replace(&mut self.had_open_sibling, has_open_sibling);
        let is_resting = matches!(self.stage, Stage::Closed) && !self.machine.is_idle();
        let has_failed = self.failure.is_some_and(|failure| !failure.is_refusal());
        if has_open_sibling && !had_open_sibling && is_resting && has_failed {
            // The peer is back, so the rest of the pause would only make this lane late.
            self.start_over("peer-changed", ctx);
        }
        // Until then the peer or the fabric may be down for all.
        if let Some(since) = self
            .trying_since
            .as_mut()
            .filter(|_| !(had_open_sibling && has_open_sibling))
        {
            *since = ctx.now;
        }
        let waited = self.trying_since.map(|since| ctx.now.saturating_sub(since));
        let is_denied = mem::take(&mut self.was_denied) || waited >= Some(SHARING_PATIENCE);
        if let Some((_, lane)) = peer.sibling.filter(|_| is_denied) {
            self.share(Some(lane), ctx);
        }
    }

    /// Starts or stops using another lane's connection. A lane that shares has none to offer, so no
    /// packet can be passed round in a circle.
    pub(super) fn share(&mut self, lane: Option<u16>, ctx: &mut WorkCtx<'_>) {
        self.start_over("shared", ctx);
        self.is_sharing = lane.is_some();
        if self.is_sharing {
            self.note("shared", NO_CAUSE, ctx);
            ctx.count(Counter::LaneShared);
        }
        let to = &*self.neigh;
        ctx.datapath
            .with_tx(to, self.lane, |tx, tx_ctx| tx.share(lane, to, tx_ctx));
    }
}
