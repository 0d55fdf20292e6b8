// SPDX-License-Identifier: GPL-2.0

//! How many REQs a port has in flight, and when an unanswered one gives way.
//!
//! The IB core lets all users of a port's CM have 128 unanswered messages together, and a REQ to a
//! dead peer stays unanswered for 12 s. So a port keeps to [`MAX_REQS`]. While other REQs wait for
//! that, one that gets no answer is withdrawn early, and is sent again later with more patience.

use crate::Millis;

/// The most REQs in flight. With [`MAX_HALF_OPEN`](super::request::MAX_HALF_OPEN) REPs, this leaves
/// 16 messages to other users of the CM.
pub const MAX_REQS: u32 = 64;

/// How often a REQ that waits for its turn asks again.
pub const TURN_POLL: Millis = 10;

/// The patience of a first attempt. It lets the port try a thousand dead peers within a second.
const FIRST_PATIENCE: Millis = 50;

/// The longest patience, which allows for one lost message.
const LONGEST_PATIENCE: Millis = 1000;

/// How often a lane's REQ has been withdrawn or gone unanswered. Lower ranks are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(i8);

impl Rank {
    /// The rank of a peer that is known to be alive. It goes first, with the longest patience.
    pub const HEARD: Self = Self(-1);

    /// The rank after one more attempt without an answer.
    pub fn lowered(self) -> Self {
        Self(self.0.saturating_add(1).clamp(1, 3))
    }

    /// Whether no attempt has gone unanswered yet.
    pub const fn is_first(self) -> bool {
        self.0 <= 0
    }

    /// A REQ of this rank may be sent only while fewer than this many are in flight. Repeated
    /// attempts get a quarter, so that they leave room for new peers.
    pub const fn limit(self) -> u32 {
        match self.0 {
            ..=0 => MAX_REQS,
            _ => MAX_REQS / 4,
        }
    }

    fn patience(self) -> Millis {
        let Ok(attempts) = u32::try_from(self.0) else {
            return LONGEST_PATIENCE;
        };
        let factor = 4u64.saturating_pow(attempts);
        FIRST_PATIENCE.saturating_mul(factor).min(LONGEST_PATIENCE)
    }
}

/// When things last happened to a port's REQs.
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    /// Any REQ was answered.
    pub answered_at: Millis,
    /// A first attempt found no room.
    pub first_denied_at: Millis,
    /// An attempt of any rank found no room.
    pub denied_at: Millis,
}

impl History {
    /// When to look again at an unanswered REQ of this `rank`, or `None` if it must give way now.
    ///
    /// No REQ gives way while others are being answered. The peers are then only busy, and a
    /// withdrawn REQ would waste their work.
    pub fn keep_until(&self, rank: Rank, sent_at: Millis, now: Millis) -> Option<Millis> {
        let denied_at = match rank.is_first() {
            true => self.first_denied_at,
            false => self.denied_at,
        };
        let until = Millis::max(
            sent_at.saturating_add(rank.patience()),
            self.answered_at.saturating_add(FIRST_PATIENCE),
        );
        match now >= until {
            true if now <= denied_at.saturating_add(FIRST_PATIENCE) => None,
            true => Some(now.saturating_add(FIRST_PATIENCE)),
            false => Some(until),
        }
    }
}
