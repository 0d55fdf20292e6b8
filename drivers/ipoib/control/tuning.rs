// SPDX-License-Identifier: GPL-2.0

//! An operator's changes to an interface's address and queues.

use super::{hw::UdQp, Control};
use core::mem;
use ipoib_proto::wire::{Gid, Guid};
use kernel::prelude::*;
use net::{
    ethtool::{Coalesce, Rings},
    Rtnl,
};
use rdma::Moderation;
use sync_ext::Notify;

impl Control {
    /// Choosing the port's own GUID undoes an earlier choice.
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

    pub(crate) fn moderate(&mut self, moderation: Moderation, is_adaptive: bool) -> Result {
        if let Some(ud_qp) = self.ud_qp.as_ref().filter(|_| is_adaptive) {
            // Here it is an error that the adapter cannot.
            ud_qp.recv_cq.moderate(self.ib.moderation)?;
        }
        let old = mem::replace(&mut self.ib.moderation, moderation);
        self.apply_moderation().inspect_err(|_| {
            self.ib.moderation = old;
            // The adapter has accepted this before.
            let _ = self.apply_moderation();
        })?;
        self.ib.shared.set_adaptive(is_adaptive);
        Ok(())
    }

    /// Gives a lane the moderation that its load calls for.
    pub(crate) fn dim_work(&self, lane: u16, wish: Coalesce) {
        let session = self.session.as_ref();
        let session = session.filter(|_| self.ib.shared.is_adaptive());
        for recv_cq in session
            .into_iter()
            .flat_map(|session| session.recv_cqs_of(lane))
        {
            // The SRQ must not run dry while all lanes put their interrupts off.
            let share = (recv_cq.queue().count() / 4).checked_div(self.ib.shared.lanes().into());
            let count = wish.frames.min(share.unwrap_or(0)).max(1);
            // After a failure the last setting stays, which does as well.
            let _ = recv_cq.moderate(Moderation {
                count: count as u16,
                period_us: wish.microseconds as u16,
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

    /// A queue pair cannot be resized, so the interface gets another, and a new address with it.
    pub(crate) fn resize(&mut self, rings: Rings) -> Result {
        let is_parent = self.is_parent;
        let ring_memory = self.ring_memory.resized(rings.receive, is_parent)?;
        let old = mem::replace(&mut self.ib.rings, rings);
        let resizes_srq = is_parent && rings.receive != old.receive;
        let ud_qp = UdQp::new(&self.ib, &self.port)
            .and_then(|ud_qp| match resizes_srq {
                true => self.ib.resize_srq().map(|()| ud_qp),
                false => Ok(ud_qp),
            })
            .inspect_err(|_| self.ib.rings = old)?;
        self.pause();
        (self.ud_qp, self.ring_memory) = (Some(ud_qp), ring_memory);
        self.publish_identity();
        Ok(())
    }

    pub(crate) fn set_lanes(&mut self, rtnl: &Rtnl, count: u16) -> Result {
        self.pause();
        // The stack complains of a packet for a queue that it has given up.
        let (shared, old) = (&self.ib.shared, self.ib.shared.lanes());
        shared.set_lanes(count.min(old));
        let result = shared.device.set_real_num_queues(rtnl, count);
        shared.set_lanes(result.map_or(old, |()| count));
        result
    }

    /// Each connection has its own agreement, so they all end.
    pub(crate) fn negotiate_checksums(&mut self, negotiates: bool) {
        self.pause();
        self.ib.shared.set_negotiates_checksums(negotiates);
    }

    /// Ends the session. The worker starts the next as soon as it gets the lock.
    fn pause(&mut self) {
        self.stop();
        self.restarts.set_start(0);
        self.ib.shared.notify();
    }
}
