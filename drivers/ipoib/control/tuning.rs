// SPDX-License-Identifier: GPL-2.0

//! An operator's changes to an interface's address, queues and peers.

use super::{hw::UdQp, Control};
use core::mem;
use ipoib_proto::wire::{Features, Gid, Guid, LinkAddress};
use kernel::prelude::*;
use net::{
    ethtool::{Coalesce, Rings},
    Rtnl,
};
use rdma::Moderation;
use sync_ext::Notify;

impl Control {
    /// Sets the GUID in the interface's address. Choosing the port's own GUID removes the override.
    pub(crate) fn choose_guid(&mut self, guid: Guid) {
        self.overrides.guid = Some(guid).filter(|&guid| guid != Gid(self.port.gid).guid());
        self.follow_identity();
        self.ib.shared.notify();
    }

    pub(crate) fn choose_broadcast(&mut self, group: Gid) {
        if self.overrides.broadcast.replace(group) != Some(group) {
            self.follow_identity();
            self.ib.shared.notify();
        }
    }

    /// Sets the interrupt moderation of all receive CQs. On failure the old values are restored.
    pub(crate) fn moderate(&mut self, moderation: Moderation, is_adaptive: bool) -> Result {
        if let Some(ud_qp) = self.ud_qp.as_ref().filter(|_| is_adaptive) {
            // Adaptive moderation needs an adapter that can moderate CQs. Call the CQ directly,
            // because `IbResources::moderate` ignores `EOPNOTSUPP`.
            ud_qp.recv_cq.moderate(self.ib.moderation)?;
        }
        let old = mem::replace(&mut self.ib.moderation, moderation);
        self.apply_moderation().inspect_err(|_| {
            self.ib.moderation = old;
            // Ignore the result, since the adapter has accepted the old values before.
            let _ = self.apply_moderation();
        })?;
        self.ib.shared.set_adaptive(is_adaptive);
        Ok(())
    }

    /// Applies the moderation that `net_dim()` has chosen for a lane to that lane's receive CQs.
    pub(crate) fn dim_work(&self, lane: u16, requested: Coalesce) {
        let session = self.session.as_ref();
        let session = session.filter(|_| self.ib.shared.is_adaptive());
        for recv_cq in session
            .into_iter()
            .flat_map(|session| session.recv_cqs_of(lane))
        {
            // Limit the frame count to this lane's share of a quarter of the receive queue, so that
            // the SRQ cannot run dry while all lanes delay their interrupts.
            let share = (recv_cq.queue().level() / 4).checked_div(self.ib.shared.lanes().into());
            let count = requested
                .rx_max_coalesced_frames
                .min(share.unwrap_or(0))
                .max(1);
            // After a failure the previous setting stays in effect, which is good enough.
            let _ = recv_cq.moderate(Moderation {
                count: count as u16,
                period_us: requested.rx_coalesce_usecs as u16,
            });
        }
    }

    fn apply_moderation(&self) -> Result {
        if let Some(ud_qp) = &self.ud_qp {
            self.ib.moderate(&ud_qp.recv_cq)?;
        }
        self.session
            .as_ref()
            .map_or(Ok(()), |session| session.moderate(&self.ib))
    }

    /// Changes the ring sizes, and restarts the session. A QP cannot be resized, so the interface
    /// gets a new UD QP, and with it a new hardware address.
    pub(crate) fn resize(&mut self, rings: Rings) -> Result {
        let resizes_rx = rings.rx_pending != self.ib.rings().now.rx_pending;
        let resizes_srq = self.is_parent && resizes_rx;
        let ring_memory =
            resizes_rx.then(|| self.ring_memory.resized(rings.rx_pending, resizes_srq));
        let ring_memory = ring_memory.transpose()?;
        let old = mem::replace(&mut self.ib.rings, rings);
        let ud_qp = UdQp::new(&self.ib, &self.port)
            .and_then(|ud_qp| match resizes_srq {
                true => self.ib.resize_srq().map(|()| ud_qp),
                false => Ok(ud_qp),
            })
            .inspect_err(|_| self.ib.rings = old)?;
        self.pause();
        self.ud_qp = Some(ud_qp);
        if let Some(ring_memory) = ring_memory {
            self.ring_memory = ring_memory;
        }
        self.publish_identity();
        Ok(())
    }

    /// Changes the number of lanes in use. The others keep the connections that they have, so that
    /// nothing is lost.
    pub(crate) fn set_lanes(&mut self, rtnl: &Rtnl, count: u16) -> Result {
        // Use the smaller count while the stack's count changes, because the stack warns if a
        // packet selects a queue that is no longer in use.
        let (shared, old) = (&self.ib.shared, self.ib.shared.lanes());
        shared.set_lanes(count.min(old));
        let result = shared.device.set_real_num_queues(rtnl, count);
        shared.set_lanes(result.map_or(old, |()| count));
        if let Some(session) = &mut self.session {
            session.reopen_from(shared.lanes());
            shared.notify();
        }
        result
    }

    /// Changes the extensions that the interface offers. Each connection negotiates when it is set
    /// up, so they are opened again.
    pub(crate) fn set_offers(&mut self, features: Features) {
        self.ib.shared.set_offers(features);
        if let Some(session) = &mut self.session {
            session.renegotiate();
            self.ib.shared.notify();
        }
    }

    /// Forgets the path and the connections of the peers that have `gid`, and `qpn` if that is
    /// given. Returns whether there was one.
    pub(crate) fn forget_peer(&mut self, gid: Gid, qpn: Option<u32>) -> bool {
        let is_meant = |address: &LinkAddress| {
            address.gid == gid && qpn.is_none_or(|qpn| address.qpn.get() == qpn)
        };
        self.ib.shared.notify();
        (self.session.as_mut()).is_some_and(|session| session.forget_peers(is_meant))
    }

    /// Ends the session. The worker starts the next one as soon as it gets the control mutex.
    fn pause(&mut self) {
        self.stop();
        self.restarts.set_start(0);
        self.ib.shared.notify();
    }
}
