// SPDX-License-Identifier: GPL-2.0

//! Checking a peer's REQ, and deciding whether there is room for its connection.

use crate::{
    wire::{Gid, Hello, LinkAddress, Pkey},
    Millis,
};

/// The most connections that have had our REP and have not answered it.
pub const MAX_HALF_OPEN: usize = 256;

/// A half-open connection is evicted only from this age on, so that in a rush of REQs each has the
/// time to be confirmed.
pub const HALF_OPEN_GRACE: Millis = 500;

/// The most connections from one address: one for each of its lanes, and as many again that it has
/// forgotten in a restart.
pub const MAX_PER_PEER: usize = 16;

/// A connection that was heard within this time is taken to be in use. No host restarts faster.
pub const LIVELY_SILENCE: Millis = 5000;

/// The rate at which REQs are answered. In a flood it leaves the worker time for its other duties.
const ANSWERS_PER_WINDOW: u32 = 16;
const WINDOW: Millis = 10;

/// The fields of a REQ that decide whether it is ours. The CM has matched only its service ID.
#[derive(Clone, Copy, Debug)]
pub struct Req<'a> {
    /// It asks for RC.
    pub is_reliable: bool,
    /// The number of the port by which it came in.
    pub port: u32,
    /// The P_Key of its MAD.
    pub packet_pkey: Pkey,
    /// The P_Key of the path that it proposes.
    pub path_pkey: Pkey,
    /// Our end of that path.
    pub local_gid: Gid,
    /// The peer's end.
    pub remote_gid: Gid,
    /// Its private data.
    pub private: &'a [u8],
}

impl Req<'_> {
    /// The peer's link address, if the REQ is well-formed and is meant for the interface with this
    /// port, GID and partition.
    pub fn check(&self, port: u32, gid: Gid, pkey: Pkey) -> Option<LinkAddress> {
        let hello = Hello::parse(self.private).ok()?;
        let is_ours = self.is_reliable
            && (self.port, self.local_gid) == (port, gid)
            && (self.packet_pkey, self.path_pkey) == (pkey, pkey)
            && !self.remote_gid.is_multicast();
        is_ours.then(|| LinkAddress::new(hello.qpn(), self.remote_gid, false))
    }
}

/// What [`admit`] needs to know of a connection that was accepted earlier.
#[derive(Clone, Copy, Debug)]
pub struct Accepted {
    /// The address that its REQ gave.
    pub peer: LinkAddress,
    /// It has had neither an RTU nor data.
    pub is_half_open: bool,
    /// When it was accepted.
    pub made_at: Millis,
    /// When it was last seen to receive.
    pub heard_at: Millis,
    /// It has received since then.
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
    /// Accept it.
    Accept,
    /// Close the connection with this index, and ask again.
    Evict(usize),
    /// Reject it for lack of resources.
    Reject,
}

/// Decides on a REQ from `peer`, where at most `limit` connections may be `accepted`.
pub fn admit(
    accepted: impl Iterator<Item = Accepted> + Clone,
    peer: &LinkAddress,
    limit: usize,
    now: Millis,
) -> Verdict {
    let count = |is_meant: &dyn Fn(&Accepted) -> bool| accepted.clone().filter(is_meant).count();
    // The quietest goes first, but any half-open one before an established one.
    let evict = |may_go: &dyn Fn(&Accepted) -> bool| {
        let candidates = accepted.clone().enumerate().filter(|(_, one)| may_go(one));
        let first = candidates.min_by_key(|(_, one)| (!one.is_half_open, one.heard_at));
        first.map_or(Verdict::Reject, |(index, _)| Verdict::Evict(index))
    };
    if count(&|one| one.is_half_open) >= MAX_HALF_OPEN {
        return evict(&|one| {
            one.is_half_open && now.saturating_sub(one.made_at) >= HALF_OPEN_GRACE
        });
    }
    // A peer that restarts leaves its connections behind, and they must not lock it out.
    if count(&|one| one.peer == *peer) >= MAX_PER_PEER {
        return evict(&|one| one.peer == *peer);
    }
    // The second half of the limit is kept for peers that have no connection. A peer that is
    // refused shares the one that it has, unless it has restarted, and then that one is silent.
    let all = count(&|_| true);
    if all >= limit.div_ceil(2) && count(&|one| one.peer == *peer && one.is_lively(now)) != 0 {
        return Verdict::Reject;
    }
    match all >= limit {
        true => evict(&|one| !one.is_lively(now)),
        false => Verdict::Accept,
    }
}

/// Limits the rate at which one interface answers REQs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pacer {
    window_end: Millis,
    answers: u32,
}

impl Pacer {
    /// When the next REQ may be answered, unless that is now.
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
