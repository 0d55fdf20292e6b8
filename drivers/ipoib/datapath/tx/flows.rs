// SPDX-License-Identifier: GPL-2.0

//! [`FlowQueues`], in which packets wait for room in a connection's send queue.

use super::queue::{Cb, Packet};
use crate::{
    budget::{Account, Budget},
    stats::{or_discard, Counter},
};
use ipoib_proto::backpressure::{RoundRobin, FLOW_QUEUES, URGENT_QUEUE};
use kernel::{prelude::*, sync::Arc};
use net::SkbQueue;

/// The memory beyond the limit that is kept for urgent packets, and for flows with none waiting.
const HEADROOM: usize = 1 << 20;

/// A queue for each flow hash. The queues take turns, so that a bulk flow delays no other flow to
/// the same peer. An `RcTx` owns them, under its lane's transmit lock.
pub(super) struct FlowQueues {
    turns: RoundRobin,
    len: u32,
    account: Account,
    queues: [SkbQueue<Cb>; FLOW_QUEUES],
}

impl FlowQueues {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            turns: RoundRobin::default(),
            len: 0,
            account: Account::new(budget),
            queues: Default::default(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// How many packets wait.
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// Whether the queue numbered `index` has packets.
    pub(super) fn is_occupied(&self, index: usize) -> bool {
        self.queues
            .get(index)
            .is_some_and(|queue| !queue.is_empty())
    }

    /// The memory that the waiting packets take.
    pub(super) fn bytes(&self) -> usize {
        self.account.held()
    }

    /// Appends `packet` to the queue numbered `index`, or drops it if it would take the queues past
    /// `limit` bytes or the port past its cap.
    pub(super) fn push(
        &mut self,
        index: usize,
        packet: Packet,
        limit: usize,
    ) -> Result<(), Counter> {
        let queue = self.queues.get_mut(index).ok_or(Counter::DropMalformed);
        let (queue, size) = (or_discard!(queue, packet.skb), packet.truesize());
        let limit = match index == URGENT_QUEUE || queue.is_empty() {
            true => limit.saturating_add(HEADROOM),
            false => limit,
        };
        if self.account.held().saturating_add(size) > limit {
            return Err(Counter::DropQueueFull.discard(packet.skb));
        }
        or_discard!(self.account.charge(size), packet.skb);
        let (skb, cb) = packet.into_parts();
        queue.queue_tail(skb, cb);
        self.turns.set_occupied(index, true);
        self.len = self.len.saturating_add(1);
        Ok(())
    }

    /// Removes the first packet of the queue whose turn it is.
    pub(super) fn pop(&mut self) -> Option<Packet> {
        let index = self.turns.take_turn()?;
        let queue = self.queues.get_mut(index)?;
        let packet = queue.dequeue().map(|(skb, cb)| cb.into_packet(skb));
        self.turns.set_occupied(index, !queue.is_empty());
        self.account.uncharge(packet.as_ref()?.truesize());
        self.account.settle();
        self.len = self.len.saturating_sub(1);
        packet
    }

    /// Tells the budget whether the neighbour that these packets are for is stuck.
    #[inline]
    pub(super) fn set_stuck(&mut self, is_stuck: bool) {
        self.account.set_stuck(is_stuck);
    }

    /// Orphans the waiting skbs, so that their sockets can send to other neighbours.
    pub(super) fn orphan_all(&mut self) {
        self.queues.iter_mut().for_each(SkbQueue::orphan_all);
    }
}
