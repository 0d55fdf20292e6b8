// SPDX-License-Identifier: GPL-2.0

//! How destinations share the memory that a port's outgoing packets may take.
//!
//! A dead peer looks like a live one until it has been silent for a while, and the packets in its
//! send queue cannot be taken back. So the less that speaks for a destination, the more of the cap
//! it must leave to the others. In sixteenths of the cap:
//!
//! | Level | From there on |
//! |---|---|
//! | 4 in use | Each packet needs [`Usage::admit`] |
//! | 5 stuck | Stuck packets stay charged to their sockets, which holds their senders back |
//! | 10 stuck | Further packets for stuck destinations are dropped |
//! | 14 in use | So are those for destinations that have no route yet |
//! | 15 in use | So are those for connections that have delivered nothing lately |
//!
//! A destination that holds next to nothing is exempt from all but the cap itself, so that a small
//! packet can always find out whether its peer is alive.

/// What is known of a destination's ability to take packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its connection has delivered packets since it was last idle.
    Delivering,
    /// It has a connection, which has not.
    Connected,
    /// It waits for a path, a join or a connection, and these are not late.
    Waiting,
    /// They are late, or its connection is silent.
    Stuck,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Keep it.
    Accept,
    /// Keep it, and stop the transmit queue until some packet has left.
    AcceptAndStop,
    /// Drop it.
    Drop,
}

/// The memory of a port's outgoing packets, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The most that they may take.
    pub cap: usize,
    /// What they take.
    pub used: usize,
    /// The part of that which is held for stuck destinations.
    pub stuck: usize,
}

impl Usage {
    #[inline]
    fn sixteenths(&self, count: usize) -> usize {
        (self.cap / 16).saturating_mul(count)
    }

    fn free(&self) -> usize {
        self.cap.saturating_sub(self.used)
    }

    /// Whether a destination that holds `held` bytes is too small to matter. The bound falls as
    /// such destinations add up, so that no number of them takes all that is free.
    fn is_negligible(&self, held: usize) -> bool {
        held <= self.free() / 2048
    }

    /// Whether so little is in use that every packet is accepted.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.used < self.sixteenths(4)
    }

    /// Whether the packets of a stuck destination that holds `held` bytes may be orphaned, so that
    /// their sockets can go on sending to other destinations.
    pub fn may_orphan(&self, held: usize) -> bool {
        self.stuck < self.sixteenths(5) || self.is_negligible(held)
    }

    /// Whether a stuck destination may keep the `held` bytes that it was given before it got stuck.
    pub fn may_keep(&self, held: usize) -> bool {
        self.stuck <= self.sixteenths(10) || self.is_negligible(held)
    }

    /// Decides on a packet of `size` bytes, for a destination that holds `held` bytes already.
    pub fn admit(&self, progress: Progress, held: usize, size: usize) -> Admission {
        let (free, total) = (self.free(), held.saturating_add(size));
        let room = |reserve| free.saturating_sub(self.sixteenths(reserve));
        let has_share = |room: usize| (held == 0 && size <= room) || total <= room / 16;
        // A stop for a connection that turns out to be dead delays all others. Once dead peers
        // hold their part, only a connection that delivers may cause another.
        let may_stop = progress == Progress::Delivering
            || (progress == Progress::Connected && self.stuck < self.sixteenths(5));
        let fits = match progress {
            _ if may_stop => size <= free,
            _ if self.is_low() || self.is_negligible(total) => true,
            Progress::Delivering | Progress::Connected => has_share(room(1)),
            Progress::Waiting => has_share(room(2)),
            Progress::Stuck => {
                size <= room(2) && self.stuck.saturating_add(size) <= self.sixteenths(10)
            }
        };
        match fits {
            true if may_stop && self.used.saturating_sub(self.stuck) > free => {
                Admission::AcceptAndStop
            }
            true => Admission::Accept,
            false => Admission::Drop,
        }
    }
}
