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
    is_scheduled: bool,
    /// Here while the turn is not in the tree.
    node: Option<RBTreeNodeReservation<Key, QpRef>>,
    key: Key,
}

impl Turn {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            is_scheduled: false,
            node: Some(RBTreeNodeReservation::new(GFP_KERNEL)?),
            key: (0, 0),
        })
    }
}

pub(crate) struct Schedule {
    turns: RBTree<Key, QpRef>,
    /// One turn is kept out of the tree, as there is often no other.
    lone: Option<(Key, QpRef)>,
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
            lone: None,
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
    /// already has stands, unless that is later: a post must not wait for an ACK timeout.
    #[inline(always)]
    pub(crate) fn add(&mut self, turn: &mut Turn, qp: QpRef, time: Time) {
        if turn.is_scheduled {
            if turn.key.0 <= time.max(self.clock) {
                return;
            }
            self.cancel(turn);
        }
        self.serial = self.serial.wrapping_add(1);
        (turn.key, turn.is_scheduled) = ((time.max(self.clock), self.serial), true);
        self.changed = true;
        match self.lone {
            None => self.lone = Some((turn.key, qp)),
            Some(_) => self.add_to_tree(turn, qp),
        }
    }

    #[inline(never)]
    fn add_to_tree(&mut self, turn: &mut Turn, qp: QpRef) {
        if let Some(node) = turn.node.take() {
            self.turns.insert(node.into_node(turn.key, qp));
        }
    }

    #[inline(always)]
    pub(crate) fn cancel(&mut self, turn: &mut Turn) {
        if !core::mem::take(&mut turn.is_scheduled) {
            return;
        }
        match turn.node {
            Some(_) => self.lone = None,
            None => self.take_from_tree(turn),
        }
    }

    #[inline(never)]
    fn take_from_tree(&mut self, turn: &mut Turn) {
        let node = self.turns.remove_node(&turn.key);
        turn.node = node.map(|node| node.into_reservation());
    }

    /// The earliest turn.
    #[inline(always)]
    pub(crate) fn first(&self) -> Option<(Time, QpRef)> {
        match self.turns.is_empty() {
            true => self.lone.map(|((time, _), qp)| (time, qp)),
            false => self.first_of_many(),
        }
    }

    #[inline(never)]
    fn first_of_many(&self) -> Option<(Time, QpRef)> {
        let cursor = self.turns.cursor_front()?;
        let (&key, &qp) = cursor.current();
        let ((time, _), qp) = self.lone.filter(|lone| lone.0 < key).unwrap_or((key, qp));
        Some((time, qp))
    }

    /// Whether a turn was added since the last call.
    #[inline]
    pub(crate) fn take_changed(&mut self) -> bool {
        core::mem::take(&mut self.changed)
    }
}
