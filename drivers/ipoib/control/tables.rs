// SPDX-License-Identifier: GPL-2.0

//! The rows of the debugfs tables `peers` and `groups`.
//!
//! A peer's row combines what [`Peers`](super::peers::Peers) knows about sending to the peer with
//! the connections that the peer has opened to us.

use super::{cm::PassiveConn, mcast::GroupRow, peers::PeerRow, session::Session};
use ipoib_proto::wire::{Gid, LinkAddress};
use kernel::{prelude::*, sync::rcu};
use sync_ext::ReadSection;

fn order(address: &LinkAddress) -> (Gid, u32) {
    (address.gid, address.qpn.get())
}

/// The passive connections, sorted by peer address.
fn by_peer(connections: &[PassiveConn]) -> Result<KVVec<&PassiveConn>> {
    let mut sorted = KVVec::<&PassiveConn>::with_capacity(connections.len(), GFP_KERNEL)?;
    // Sort by insertion and not with `sort`, because objtool does not know that the panic in `sort`
    // never returns.
    for connection in connections {
        let place = sorted.partition_point(|other| order(&other.peer) <= order(&connection.peer));
        sorted.insert_within_capacity(place, connection)?;
    }
    Ok(sorted)
}

/// Adds to `row` the number of passive connections and the packets received on them.
fn with_accepted(row: PeerRow, accepted: &[&PassiveConn]) -> PeerRow {
    let received = accepted.iter().map(|connection| connection.packets());
    PeerRow {
        accepted: accepted.len(),
        rx_packets: received.fold(0, u64::wrapping_add),
        ..row
    }
}

impl Session {
    /// Calls `visit` with each peer's row: first the peers that we send to, then those that we only
    /// receive from.
    pub(crate) fn for_each_peer(&self, mut visit: impl FnMut(PeerRow) -> Result) -> Result {
        let accepted = by_peer(&self.listeners.connections)?;
        for row in self.peers.rows(&self.datapath) {
            let key = order(&row.address);
            let start = accepted.partition_point(|connection| order(&connection.peer) < key);
            let end = accepted.partition_point(|connection| order(&connection.peer) <= key);
            visit(with_accepted(
                row,
                accepted.get(start..end).unwrap_or_default(),
            ))?;
        }
        let is_sent_to = |peer| {
            let peers = &self.datapath.peers;
            peers
                .get(peer, ReadSection::new(&rcu::read_lock()))
                .is_some()
        };
        for own in accepted.chunk_by(|one, other| one.peer == other.peer) {
            let oldest = own.iter().min_by_key(|connection| connection.made_at);
            if let Some(oldest) = oldest.filter(|oldest| !is_sent_to(&oldest.peer)) {
                let row = PeerRow::receiving(oldest.peer, oldest.lid, oldest.made_at);
                visit(with_accepted(row, own))?;
            }
        }
        Ok(())
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = GroupRow> + '_ {
        self.groups
            .list
            .iter()
            .map(|group| group.row(&self.datapath))
    }
}
