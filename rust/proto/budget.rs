// SPDX-License-Identifier: GPL-2.0

//! How neighbours (peers and multicast groups) share the memory that a port's outgoing packets may
//! take.
//!
//! A dead peer looks like a live one until it has been silent for a while, and the packets in its
//! send queue cannot be taken back. So the less evidence there is that a neighbour is alive, the
//! more of the cap it must leave to the others. The levels are in sixteenths of the cap, and count
//! either all memory in use or only that of [stuck](Progress::Stuck) neighbours:
//!
//! | Level | From there on |
//! |---|---|
//! | 4 in use | Each packet needs [`Usage::admit`] |
//! | 5 stuck | Stuck packets stay charged to their sockets, which holds those sockets back |
//! | 10 stuck | Further packets for stuck neighbours are dropped |
//! | 14 in use | Packets for neighbours that have no route yet are dropped too |
//! | 15 in use | Packets for connections that have delivered nothing lately are dropped too |
//!
//! A neighbour that holds next to nothing is exempt from all but the cap itself, so that a small
//! packet can always find out whether its peer is alive.

/// What is known of a neighbour's ability to take packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The neighbour's connection has delivered packets since it was last idle.
    Delivering,
    /// The neighbour has a connection, which has delivered nothing since it was last idle.
    Connected,
    /// The neighbour waits for a path record, a join or a connection, which is not late yet.
    Waiting,
    /// The path record, join or connection is late, or the connection's sends do not complete.
    Stuck,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Keep the packet.
    Accept,
    /// Keep the packet, and stop the transmit queue until some packet has been sent.
    AcceptAndStop,
    /// Drop the packet.
    Drop,
}

/// A snapshot of the memory that a port's outgoing packets take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The most memory that the packets may take.
    pub cap: usize,
    /// The memory that the packets take now.
    pub used: usize,
    /// The part of `used` that is held for stuck neighbours.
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

    /// Whether a neighbour that holds `held` bytes is too small to matter. The bound falls with the
    /// free memory, so that no number of such neighbours can take all of it.
    fn is_negligible(&self, held: usize) -> bool {
        held <= self.free() / 2048
    }

    /// Whether so little is in use that every packet is accepted.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.used < self.sixteenths(4)
    }

    /// Whether the packets of a stuck neighbour that holds `held` bytes may be orphaned, so that
    /// their sockets can go on sending to other neighbours.
    pub fn may_orphan(&self, held: usize) -> bool {
        self.stuck < self.sixteenths(5) || self.is_negligible(held)
    }

    /// Whether a stuck neighbour may keep the `held` bytes that it was given before it got stuck.
    pub fn may_keep(&self, held: usize) -> bool {
        self.stuck <= self.sixteenths(10) || self.is_negligible(held)
    }

    /// Decides on a packet of `size` bytes, for a neighbour that holds `held` bytes already.
    pub fn admit(&self, progress: Progress, held: usize, size: usize) -> Admission {
        let (free, total) = (self.free(), held.saturating_add(size));
        let room = |reserve| free.saturating_sub(self.sixteenths(reserve));
        let has_share = |room: usize| (held == 0 && size <= room) || total <= room / 16;
        // Stopping the transmit queue for a connection that turns out to be dead delays all other
        // peers. So once stuck peers hold 5/16 of the cap, only a connection that is delivering may
        // stop the queue.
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
