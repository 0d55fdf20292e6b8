// SPDX-License-Identifier: GPL-2.0

//! Which queue pair the engine serves next, and when.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    time::{ClockSource, Monotonic},
};
use rdma_provider::Id;

/// Nanoseconds on the monotonic clock.
pub(crate) type Time = i64;

/// A queue pair anywhere on the fabric. Numbers beyond theirs stand for moderated CQs.
#[derive(Clone, Copy)]
pub(crate) struct QpRef {
    pub(crate) adapter: Id,
    pub(crate) qp: Id,
}

/// A time, and a serial number that keeps equal times in the order of their arrival.
type Key = (Time, u64);

/// A queue pair's place in the schedule. It brings its own memory, so waking allocates nothing.
pub(crate) struct Turn {
    /// Here while the queue pair is not in the schedule.
    node: Option<RBTreeNodeReservation<Key, QpRef>>,
    key: Key,
}

impl Turn {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            node: Some(RBTreeNodeReservation::new(GFP_KERNEL)?),
            key: (0, 0),
        })
    }
}

pub(crate) struct Schedule {
    turns: RBTree<Key, QpRef>,
    serial: u64,
    /// The last reading of the clock. Work that is due at once does not need a new one.
    clock: Time,
    /// The engine has not yet seen the latest turn.
    changed: bool,
}

impl Schedule {
    pub(crate) fn new() -> Self {
        Self {
            turns: RBTree::new(),
            serial: 0,
            clock: 0,
            changed: false,
        }
    }

    pub(crate) fn now(&mut self) -> Time {
        self.clock = Monotonic::ktime_get();
        self.clock
    }

    #[inline]
    pub(crate) fn has_come(&mut self, time: Time) -> bool {
        time <= self.clock || time <= self.now()
    }

    /// Gives `qp` a turn at `time` or, if that has passed, after all that are due. A turn that it
    /// already has stands.
    #[inline]
    pub(crate) fn add(&mut self, turn: &mut Turn, qp: QpRef, time: Time) {
        if let Some(node) = turn.node.take() {
            self.serial = self.serial.wrapping_add(1);
            turn.key = (time.max(self.clock), self.serial);
            self.turns.insert(node.into_node(turn.key, qp));
            self.changed = true;
        }
    }

    #[inline]
    pub(crate) fn cancel(&mut self, turn: &mut Turn) {
        if turn.node.is_none() {
            let node = self.turns.remove_node(&turn.key);
            turn.node = node.map(|node| node.into_reservation());
        }
    }

    /// The earliest turn.
    #[inline]
    pub(crate) fn first(&self) -> Option<(Time, QpRef)> {
        let cursor = self.turns.cursor_front()?;
        let (&(time, _), &qp) = cursor.current();
        Some((time, qp))
    }

    /// Whether a turn was added since the last call.
    #[inline]
    pub(crate) fn take_changed(&mut self) -> bool {
        core::mem::take(&mut self.changed)
    }
}
