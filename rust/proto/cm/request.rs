// SPDX-License-Identifier: GPL-2.0

//! Checking a peer's REQ, and deciding whether there is room for its connection.

use crate::{
    wire::{Gid, Hello, LinkAddress, Pkey},
    Millis,
};

/// The most connections that have had our REP and have not answered it. Each takes one of
/// the port's few unanswered CM messages: see [`pacing`](super::pacing).
pub const MAX_HALF_OPEN: usize = 48;

/// A half-open connection is evicted only from this age on, so that in a rush of REQs each has the
/// time to be confirmed. Further REQs wait meanwhile.
pub const HALF_OPEN_GRACE: Millis = 500;

/// The most connections from one address: one for each of the peer's lanes, and as many again that
/// the peer has forgotten in a restart.
pub const MAX_PER_PEER: usize = 16;

/// How many connections are kept for peers that have none, unless that is over half of the limit.
pub const RESERVE: usize = 4096;

/// A connection that has received within this time is taken to be in use. No host restarts faster,
/// so such a connection cannot be left over from before a restart.
pub const LIVELY_SILENCE: Millis = 5000;

/// How many REQs are answered in each [`WINDOW`]. In a flood of REQs, the limit leaves the worker
/// time for its other duties.
const ANSWERS_PER_WINDOW: u32 = 16;
const WINDOW: Millis = 10;

/// The fields of a REQ that decide whether it is ours. The CM has matched only its service ID.
#[derive(Clone, Copy, Debug)]
pub struct Req<'a> {
    /// The REQ asks for an RC connection.
    pub is_reliable: bool,
    /// The number of the port on which the REQ arrived.
    pub port: u32,
    /// The P_Key of the path that the REQ proposes, which the adapter will check in each packet.
    /// The P_Key of the MAD that carried the REQ says nothing, as some adapters send all MADs under
    /// one key.
    pub path_pkey: Pkey,
    /// Our end of that path.
    pub local_gid: Gid,
    /// The peer's end.
    pub remote_gid: Gid,
    /// The REQ's private data.
    pub private: &'a [u8],
}

impl Req<'_> {
    /// The peer's link address, if the REQ is well-formed and is meant for the interface with this
    /// port, GID and partition.
    pub fn check(&self, port: u32, gid: Gid, pkey: Pkey) -> Option<LinkAddress> {
        let hello = Hello::parse(self.private).ok()?;
        let is_ours = self.is_reliable
            && (self.port, self.local_gid) == (port, gid)
            && self.path_pkey == pkey
            && !self.remote_gid.is_multicast();
        is_ours.then(|| LinkAddress::new(hello.qpn(), self.remote_gid, false))
    }
}

/// What [`admit`] needs to know of a connection that was accepted earlier.
#[derive(Clone, Copy, Debug)]
pub struct Accepted {
    /// The peer's address, as its REQ gave it.
    pub peer: LinkAddress,
    /// Neither an RTU nor data has arrived.
    pub is_half_open: bool,
    /// When the connection was last seen to receive.
    pub heard_at: Millis,
    /// The connection has received packets since `heard_at`.
    pub has_new_packets: bool,
}

impl Accepted {
    fn is_lively(&self, now: Millis) -> bool {
        self.has_new_packets || now.saturating_sub(self.heard_at) < LIVELY_SILENCE
    }
}

/// The next step for a REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Accept the REQ.
    Accept,
    /// Close the connection with this index, and call [`admit`] again.
    Evict(usize),
    /// Reject the REQ for lack of resources.
    Reject,
}

/// Decides on a REQ from `peer`, when there are `total` connections and may be `limit`.
///
/// `accepted` has all the connections from that peer. At the limit it has some others too, from
/// which one may be evicted.
pub fn admit(
    accepted: impl Iterator<Item = (usize, Accepted)> + Clone,
    peer: &LinkAddress,
    (total, limit): (usize, usize),
    now: Millis,
) -> Verdict {
    let count = |is_meant: &dyn Fn(&Accepted) -> bool| {
        let meant = accepted.clone().filter(|(_, one)| is_meant(one));
        meant.count()
    };
    // Evict half-open connections before established ones, and the longest silent first.
    let evict = |may_go: &dyn Fn(&Accepted) -> bool| {
        let candidates = accepted.clone().filter(|(_, one)| may_go(one));
        let first = candidates.min_by_key(|(_, one)| (!one.is_half_open, one.heard_at));
        first.map_or(Verdict::Reject, |(index, _)| Verdict::Evict(index))
    };
    // A peer that restarts leaves its connections behind, and they must not lock it out.
    if count(&|one| one.peer == *peer) >= MAX_PER_PEER {
        return evict(&|one| one.peer == *peer);
    }
    // The last part of the limit is kept for peers that have no connection. A peer that is
    // rejected here shares its existing connection among its lanes. A peer that has restarted
    // cannot do that, but its old connection is silent and so does not count.
    if total >= limit.saturating_sub((limit / 2).min(RESERVE))
        && count(&|one| one.peer == *peer && one.is_lively(now)) != 0
    {
        return Verdict::Reject;
    }
    match total >= limit {
        true => evict(&|one| !one.is_lively(now)),
        false => Verdict::Accept,
    }
}

/// Limits the rate at which one interface answers REQs. The driver's `Listeners` owns it, under the
/// control mutex.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pacer {
    window_end: Millis,
    answers: u32,
}

impl Pacer {
    /// When the next REQ may be answered, or `None` if it may be answered now.
    pub fn wait_until(&self, now: Millis) -> Option<Millis> {
        (now < self.window_end && self.answers >= ANSWERS_PER_WINDOW).then_some(self.window_end)
    }

    /// Counts an answer.
    pub fn count(&mut self, now: Millis) {
        if now >= self.window_end {
            (self.window_end, self.answers) = (now.saturating_add(WINDOW), 0);
        }
        self.answers = self.answers.saturating_add(1);
    }
}
