// SPDX-License-Identifier: GPL-2.0

//! The rows of the debugfs tables `peers` and `groups`.
//!
//! A peer's row combines what [`Peers`](super::peers::Peers) knows about sending to the peer with
//! the connections that the peer has opened to us.

use super::{cm::PassiveConn, mcast::GroupRow, peers::PeerRow, session::Session};
use kernel::{prelude::*, sync::rcu};
use sync_ext::ReadSection;

impl Session {
    /// Adds to `row` the number of passive connections and the packets received on them.
    fn with_accepted(&self, row: PeerRow) -> PeerRow {
        let accepted = self.listeners.connections_from(&row.address);
        PeerRow {
            accepted: accepted.clone().count(),
            rx_packets: accepted
                .map(PassiveConn::packets)
                .fold(0, u64::wrapping_add),
            ..row
        }
    }

    /// Calls `visit` with each peer's row: first the peers that we send to, then those that we only
    /// receive from.
    pub(crate) fn for_each_peer(&self, mut visit: impl FnMut(PeerRow) -> Result) -> Result {
        let is_sent_to = |peer| {
            let peers = &self.datapath.peers;
            peers
                .get(peer, ReadSection::new(&rcu::read_lock()))
                .is_some()
        };
        let is_oldest = |one: &PassiveConn| {
            let all = self.listeners.connections_from(&one.peer);
            let oldest = all.min_by_key(|connection| connection.made_at);
            oldest.is_some_and(|oldest| core::ptr::eq(oldest, one))
        };
        let receiving = (self.listeners.connections())
            .filter(|one| is_oldest(one) && !is_sent_to(&one.peer))
            .map(|one| PeerRow::receiving(one.peer, one.lid, one.made_at));
        Iterator::chain(self.peers.rows(&self.datapath), receiving)
            .try_for_each(|row| visit(self.with_accepted(row)))
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = GroupRow> + '_ {
        self.groups
            .list
            .iter()
            .map(|group| group.row(&self.datapath))
    }
}
