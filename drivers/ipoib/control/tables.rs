// SPDX-License-Identifier: GPL-2.0

//! What operators read of a session: the rows of the tables `peers` and `groups`, and the gauges.
//!
//! A peer's row combines what [`Peers`](super::peers::Peers) knows about sending to the peer with
//! the connections that the peer has opened to us.
//!
//! A table is read in batches, so that the control mutex is free for the worker in between. The
//! reader keeps a position, which is 0 at first and stays valid while entries come and go.

use super::{
    cm::PassiveConn,
    mcast::GroupRow,
    peers::PeerRow,
    session::Session,
    status::{Cap, Resource},
    IbResources,
};
use crate::datapath::MAX_ACTIVE;
use ipoib_proto::cm::pacing::MAX_REQS;
use kernel::{prelude::*, sync::rcu};
use sync_ext::ReadSection;

/// The most entries in a batch.
const BATCH: usize = 64;

/// The position of the first passive connection. Those of the peers that we send to come before.
const FIRST_PASSIVE: u64 = 1 << 32;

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

    /// The row of a peer that we only receive from, if its oldest connection has this `number`.
    fn receiving_row(&self, number: usize) -> Option<PeerRow> {
        let one = self.listeners.connection(number)?;
        let all = self.listeners.connections_from(&one.peer);
        let is_oldest = core::ptr::eq(all.min_by_key(|connection| connection.made_at)?, one);
        let reader = rcu::read_lock();
        let sent_to = (self.datapath.peers).get(&one.peer, ReadSection::new(&reader));
        (is_oldest && sent_to.is_none()).then(|| PeerRow::receiving(one.peer, one.lid, one.made_at))
    }

    /// Calls `visit` with the next batch of peers' rows: first the peers that we send to, then
    /// those that we only receive from. Returns whether there are more.
    ///
    /// If `visit` fails, `position` stays at its row.
    pub(crate) fn visit_peers(
        &self,
        position: &mut u64,
        visit: &mut dyn FnMut(&PeerRow) -> Result,
    ) -> Result<bool> {
        for _ in 0..BATCH {
            let number = (*position % FIRST_PASSIVE) as usize;
            let row = match *position < FIRST_PASSIVE {
                true if self.peers.numbers().contains(&number) => {
                    self.peers.row(number, &self.datapath)
                }
                true => {
                    *position = FIRST_PASSIVE;
                    continue;
                }
                false if self.listeners.numbers().contains(&number) => self.receiving_row(number),
                false => return Ok(false),
            };
            row.map_or(Ok(()), |row| visit(&self.with_accepted(row)))?;
            *position = position.saturating_add(1);
        }
        Ok(true)
    }

    /// Like [`Session::visit_peers`], for the groups.
    pub(crate) fn visit_groups(
        &self,
        position: &mut u64,
        visit: &mut dyn FnMut(&GroupRow) -> Result,
    ) -> Result<bool> {
        let all = &self.groups.list;
        let first = all.partition_point(|group| group.serial < *position);
        let rest = all.get(first..).unwrap_or_default();
        for group in rest.iter().take(BATCH) {
            visit(&group.row(&self.datapath))?;
            *position = group.serial.saturating_add(1);
        }
        Ok(rest.len() > BATCH)
    }

    /// The caps whose use is known without reading every peer.
    pub(crate) fn caps(&self, ib: &IbResources) -> impl Iterator<Item = Cap> {
        let memory = ib.shared.budget.usage();
        let own = [
            self.peers.cap(),
            Cap(
                Resource::OutgoingConnections,
                self.drains.active(),
                MAX_ACTIVE,
            ),
            Cap(
                Resource::ReqsInFlight,
                ib.req_slots.in_flight(),
                MAX_REQS as usize,
            ),
            Cap(Resource::TxMemory, memory.used, memory.cap),
        ];
        let others = Iterator::chain(
            self.listeners.caps(&self.datapath).into_iter(),
            self.groups.caps(),
        );
        Iterator::chain(Iterator::chain(own.into_iter(), others), self.sa.caps())
    }

    /// How many buffers the port's SRQ is kept filled with, and how many it can hold.
    pub(crate) fn srq_level(&self) -> Option<(u32, u32)> {
        Some(self.srq_ref.as_ref()?.level())
    }
}
