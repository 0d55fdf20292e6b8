// SPDX-License-Identifier: GPL-2.0

//! An operator's changes to an interface's address and queues.

use super::{Control, Endpoint};
use crate::interface::{Interface, Origin};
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
    pub(crate) fn choose_guid(&mut self, interface: &Interface, guid: Guid) {
        self.wishes.guid = Some(guid).filter(|&guid| guid != Gid(self.port.gid).guid());
        self.follow_identity(interface);
        interface.common.notify();
    }

    pub(crate) fn choose_broadcast(&mut self, interface: &Interface, group: Gid) {
        if self.wishes.broadcast.replace(group) != Some(group) {
            self.follow_identity(interface);
            interface.common.notify();
        }
    }

    pub(crate) fn moderate(&mut self, moderation: Moderation, is_adaptive: bool) -> Result {
        if let Some(endpoint) = self.endpoint.as_ref().filter(|_| is_adaptive) {
            // Here it is an error that the adapter cannot.
            endpoint.recv_cq.moderate(self.hardware.moderation)?;
        }
        let old = mem::replace(&mut self.hardware.moderation, moderation);
        self.apply_moderation().inspect_err(|_| {
            self.hardware.moderation = old;
            // The adapter has accepted this before.
            let _ = self.apply_moderation();
        })?;
        self.hardware.common.set_adaptive(is_adaptive);
        Ok(())
    }

    /// Gives a lane the moderation that its load calls for.
    pub(crate) fn dim_work(&self, lane: u16, wish: Coalesce) {
        let session = self.session.as_ref();
        let session = session.filter(|_| self.hardware.common.is_adaptive());
        for recv_cq in session
            .into_iter()
            .flat_map(|session| session.receivers_of(lane))
        {
            // The SRQ must not run dry while all lanes put their interrupts off.
            let share =
                (recv_cq.queue().count() / 4).checked_div(self.hardware.common.lanes().into());
            let count = wish.frames.min(share.unwrap_or(0)).max(1);
            // After a failure the last setting stays, which does as well.
            let _ = recv_cq.moderate(Moderation {
                count: count as u16,
                period_us: wish.microseconds as u16,
            });
        }
    }

    fn apply_moderation(&self) -> Result {
        if let Some(endpoint) = &self.endpoint {
            self.hardware.moderate(&endpoint.recv_cq)?;
        }
        self.session
            .as_ref()
            .map_or(Ok(()), |session| session.moderate(&self.hardware))
    }

    /// A queue pair cannot be resized, so the interface gets another, and a new address with it.
    pub(crate) fn resize(&mut self, interface: &Interface, rings: Rings) -> Result {
        let is_parent = interface.origin == Origin::Port;
        let ring_memory = self.ring_memory.resized(rings.receive, is_parent)?;
        let old = mem::replace(&mut self.hardware.rings, rings);
        let resizes_srq = is_parent && rings.receive != old.receive;
        let endpoint = Endpoint::new(&self.hardware, &self.port)
            .and_then(|endpoint| match resizes_srq {
                true => self.hardware.resize_shared_queue().map(|()| endpoint),
                false => Ok(endpoint),
            })
            .inspect_err(|_| self.hardware.rings = old)?;
        self.pause(interface);
        (self.endpoint, self.ring_memory) = (Some(endpoint), ring_memory);
        self.publish_identity(interface);
        Ok(())
    }

    pub(crate) fn set_lanes(&mut self, interface: &Interface, rtnl: &Rtnl, count: u16) -> Result {
        self.pause(interface);
        // The stack complains of a packet for a queue that it has given up.
        let (common, old) = (&interface.common, interface.common.lanes());
        common.set_lanes(count.min(old));
        let result = common.device.set_real_num_queues(rtnl, count);
        common.set_lanes(result.map_or(old, |()| count));
        result
    }

    /// Each connection has its own agreement, so they all end.
    pub(crate) fn negotiate_checksums(&mut self, interface: &Interface, negotiates: bool) {
        self.pause(interface);
        interface.common.set_negotiates_checksums(negotiates);
    }

    /// Ends the session. The worker starts the next as soon as it gets the lock.
    fn pause(&mut self, interface: &Interface) {
        self.stop(interface);
        self.start_at = 0;
        interface.common.notify();
    }
}
