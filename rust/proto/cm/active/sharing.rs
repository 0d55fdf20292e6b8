// SPDX-License-Identifier: GPL-2.0

//! When a lane gives up on a connection of its own and shares that of a sibling, which is another
//! lane with a connection to the same peer.

use super::{ActiveLane, Io, Note};
use crate::Millis;
use core::mem;

/// How long a lane tries for a connection of its own while a sibling has one.
///
/// Linux ignores a REQ when it is short of memory, so no answer can be a refusal too. This time
/// allows for one lost CM message, and ends before waiting packets expire.
const SHARING_PATIENCE: Millis = 2000;

/// How far a lane's connection has come, and so how fit it is for siblings to share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// The REQ has been sent.
    Connecting,
    /// The connection is established.
    Open,
}

/// The part of an [`ActiveLane`] that decides on sharing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct State {
    /// The lane uses a sibling's connection, for as long as any sibling has one.
    pub(super) is_active: bool,
    /// Since the last visit, the peer or our own limits have denied the lane a connection.
    pub(super) was_denied: bool,
    /// Since when the lane has tried to connect while a sibling had an open connection.
    pub(super) trying_since: Option<Millis>,
    had_open_sibling: bool,
}

impl ActiveLane {
    /// The value of [`Conditions::sibling`](super::Conditions::sibling) for lane `own`, given all
    /// of a peer's lanes with their numbers.
    pub fn sibling<'a>(
        lanes: impl Iterator<Item = (u16, &'a Self)>,
        own: u16,
    ) -> Option<(Fitness, u16)> {
        let others = lanes.filter(|&(number, _)| number != own);
        let fit = others.filter_map(|(number, lane)| Some((lane.fitness?, number)));
        fit.max()
    }

    /// Starts sharing a sibling's connection if this lane was denied its own, or has tried for
    /// [`SHARING_PATIENCE`].
    pub(super) fn share_if_denied(&mut self, sibling: Option<(Fitness, u16)>, io: &mut impl Io) {
        let has_open_sibling = matches!(sibling, Some((Fitness::Open, _)));
        let had_open_sibling = mem::replace(&mut self.sharing.had_open_sibling, has_open_sibling);
        let is_backing_off = self.fitness.is_none() && !self.machine.is_idle();
        let has_failed = self.failure.is_some_and(|failure| !failure.is_refusal());
        if has_open_sibling && !had_open_sibling && is_backing_off && has_failed {
            // The sibling shows that the peer is back, so the rest of the backoff is of no use.
            self.start_over("peer-changed", io);
        }
        // Time counts only while a sibling is open. Before that the peer may be down for all lanes.
        if !(had_open_sibling && has_open_sibling) {
            self.sharing.trying_since = self.sharing.trying_since.and(Some(io.now()));
        }
        let waited = (self.sharing.trying_since).map(|since| io.now().saturating_sub(since));
        let is_denied = mem::take(&mut self.sharing.was_denied) || waited >= Some(SHARING_PATIENCE);
        if let Some((_, lane)) = sibling.filter(|_| is_denied) {
            self.share(Some(lane), io);
        }
    }

    /// Starts or stops using another lane's connection.
    ///
    /// A lane that starts sharing closes its own attempt or connection. No other lane can then
    /// choose it as a sibling, so packets cannot be handed round in a circle.
    pub(super) fn share(&mut self, lane: Option<u16>, io: &mut impl Io) {
        self.start_over("shared", io);
        self.sharing.is_active = lane.is_some();
        if self.sharing.is_active {
            io.note(Note::Shared);
        }
        io.share(lane);
    }
}
