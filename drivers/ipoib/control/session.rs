// SPDX-License-Identifier: GPL-2.0

//! An interface's life from link-up to link-down, or to a fault that only rebuilding can repair.

use super::{
    drain::Drains,
    groups::Groups,
    identity::Identity,
    listen::Listeners,
    pass::{Pass, NEVER, POLL_INTERVAL, RETRY_INTERVAL},
    paths::Paths,
    peers::Peers,
    reason::Reason,
    refill::Refill,
    sa_probe::SaProbe,
    shared_queue::Lease,
    Endpoint, Hardware,
};
use crate::{
    common::UD_LANE,
    datapath::{Link, OutboxHealth, RecvCq, SWEEP_INTERVAL},
    settings::Settings,
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    mtu::Mode,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{PortState, Qp};
use sync_ext::{now_ms, RcuCell};

/// How often idleness is looked for.
const THOROUGH_INTERVAL: Millis = 1000;

/// Why a session cannot go on.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    CompletionQueue,
    SharedReceiveQueue,
    UdQueuePair,
    Stall,
    NewIdentity,
}

impl Fault {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::CompletionQueue => "a completion queue has failed",
            Self::SharedReceiveQueue => {
                "the shared receive queue has failed, lost buffers or been resized"
            }
            Self::UdQueuePair => "the UD queue pair has failed",
            Self::Stall => "sends do not complete",
            Self::NewIdentity => "its GID, broadcast group, P_Key or P_Key index has changed",
        }
    }
}

pub(super) struct Session {
    pub(super) listeners: Listeners,
    pub(super) groups: Groups,
    pub(super) peers: Peers,
    paths: Paths,
    sa: SaProbe,
    drains: Drains,
    refill: Refill,
    ud_qp: Arc<Qp>,
    pub(super) link: Arc<Link>,
    lease: Option<Lease>,
    is_online: bool,
    mode: Mode,
    sweep_at: Millis,
    pass_at: Millis,
    thorough_at: Millis,
}

impl Session {
    /// On failure the caller resets `endpoint`.
    pub(super) fn start(
        hardware: &Hardware,
        endpoint: &mut Endpoint,
        port: &PortState,
        identity: &Identity,
        published: &RcuCell<Link>,
    ) -> Result<Self> {
        if hardware.common.is_adaptive() {
            // It still has the setting for the last session's load.
            hardware.moderate(&endpoint.recv_cq)?;
        }
        let lease = hardware.lease()?;
        let receivers = hardware.new_receivers(endpoint.recv_cq.clone(), lease.as_ref())?;
        let address = endpoint.address(hardware, identity);
        let link = Link::new(
            &hardware.common,
            address,
            identity.pkey,
            identity.broadcast,
            receivers,
        )?;
        endpoint.start(identity.pkey_index().map_err(|_| ENODEV)?)?;
        let session = Self {
            listeners: Listeners::new(hardware, &link)?,
            groups: Groups::new(endpoint.qp.clone(), endpoint.mtu()),
            peers: Peers::new(),
            paths: Paths::new(),
            sa: SaProbe::new(),
            drains: Drains::new()?,
            refill: Refill::default(),
            lease,
            ud_qp: endpoint.qp.clone(),
            link: link.clone(),
            is_online: port.active,
            mode: hardware.common.mode(),
            sweep_at: 0,
            pass_at: 0,
            thorough_at: 0,
        };
        link.outbox.lock().install(endpoint.pipe.take().ok_or(EIO)?);
        drop(published.replace(Some(link.clone())));
        // The end of a poll arms the completion queues.
        link.lanes()
            .for_each(|lane| hardware.common.device.napi_schedule_from_task(lane));
        Ok(session)
    }

    /// Precedes the link's withdrawal, after which nothing would give the port's other interfaces
    /// back the buffers that peers use.
    pub(super) fn stop_receiving(&mut self, hardware: &Hardware, settings: &Settings) {
        self.listeners.stop(&mut Pass::new(
            now_ms(),
            hardware,
            &self.link,
            self.lease.as_ref(),
            settings,
            &mut self.drains,
        ));
    }

    /// Follows the link's withdrawal from the packet path. The caller then resets `endpoint`.
    pub(super) fn stop(
        mut self,
        hardware: &Hardware,
        settings: &Settings,
        endpoint: &mut Endpoint,
    ) {
        endpoint.pipe = self.link.outbox.lock().remove(&hardware.common);
        let lease = self.lease.as_ref();
        let mut pass = Pass::new(
            now_ms(),
            hardware,
            &self.link,
            lease,
            settings,
            &mut self.drains,
        );
        self.groups.stop(&pass);
        self.peers.stop(&mut pass);
        self.drains.finish(&self.link, lease);
        self.link.release_lanes();
        self.link.complaints.send(&hardware.common.device);
    }

    pub(super) fn address(&self) -> LinkAddress {
        self.link.address
    }

    /// What keeps it out of the broadcast group, if it is out.
    pub(super) fn obstacle(&self) -> Reason {
        self.groups.obstacle()
    }

    pub(super) fn note_new_groups(&mut self) {
        self.groups.note_new_list();
        self.pass_at = 0;
    }

    /// Follows an event at the port. Any of them may mean that the routes have changed.
    pub(super) fn follow_port(&mut self, old: &PortState, new: &PortState, settings: &Settings) {
        self.is_online = new.active;
        if !new.active {
            settings.lower_carrier();
        }
        self.groups.follow_port(new.active);
        self.sa.follow_port();
        self.paths.doubt_all(now_ms());
        self.peers.doubt_all();
        if old.lid != new.lid {
            self.paths
                .claim_lid(new.lid, self.link.address.gid, now_ms());
            self.listeners.close_all();
        }
        (self.pass_at, self.thorough_at) = (0, 0);
    }

    /// Does what is due, and returns when more will be.
    pub(super) fn run(
        &mut self,
        hardware: &Hardware,
        settings: &Settings,
        groups: &[Gid],
        has_news: bool,
    ) -> Result<Millis, Fault> {
        let now = now_ms();
        let sweep_at = self.sweep(now);
        let health = self
            .check_receive_queues()
            .and_then(|()| self.check_outbox(now));
        // Looked at last, since it is the cause of whatever else has failed with it. Stopping then
        // gives up the SRQ too, if nobody knows which of its buffers were used.
        if self.ud_qp.has_lost_cq() || self.shared_receivers().any(RecvCq::has_lost_cq) {
            return Err(Fault::CompletionQueue);
        }
        let outbox_at = health?;
        if has_news || now >= self.pass_at {
            self.pass_at = self.pass(now, hardware, settings, groups);
        }
        Ok(self.pass_at.min(sweep_at).min(outbox_at))
    }

    fn sweep(&mut self, now: Millis) -> Millis {
        if self.link.pulse.is_asleep() {
            return NEVER;
        }
        if now >= self.sweep_at {
            self.link.sweep();
            self.sweep_at = now.saturating_add(SWEEP_INTERVAL);
        }
        self.sweep_at
    }

    fn shared_receivers(&self) -> impl Iterator<Item = &RecvCq> {
        self.link
            .lanes()
            .filter_map(|lane| self.link.shared_receiver(lane))
    }

    /// A lane's completion queues, but for those of connections that have no SRQ.
    pub(super) fn receivers_of(&self, lane: u16) -> impl Iterator<Item = &RecvCq> {
        let datagrams = (lane == UD_LANE).then_some(&self.link.datagrams.recv_cq);
        Iterator::chain(datagrams.into_iter(), self.link.shared_receiver(lane))
    }

    /// Gives the connections' receive queues the interface's moderation.
    pub(super) fn moderate(&self, hardware: &Hardware) -> Result {
        Iterator::chain(self.shared_receivers(), self.listeners.own_receivers())
            .try_for_each(|recv_cq| hardware.moderate(recv_cq))
    }

    fn check_receive_queues(&self) -> Result<(), Fault> {
        if self.lease.as_ref().is_some_and(Lease::is_void) {
            Err(Fault::SharedReceiveQueue)
        } else if self.link.datagrams.has_failed() {
            Err(Fault::UdQueuePair)
        } else {
            Ok(())
        }
    }

    fn check_outbox(&self, now: Millis) -> Result<Millis, Fault> {
        let common = &self.link.common;
        let health = self.link.outbox.lock().health(common);
        match health {
            OutboxHealth::Working => Ok(NEVER),
            OutboxHealth::Flushing => Ok(now.saturating_add(POLL_INTERVAL)),
            OutboxHealth::Stalled => Err(Fault::Stall),
            OutboxHealth::Halted => {
                self.ud_qp
                    .recover_from_sqe()
                    .map_err(|_| Fault::UdQueuePair)?;
                common.statistics.count(Counter::UdRecovery);
                self.link.resume_datagrams();
                Ok(NEVER)
            }
        }
    }

    fn pass(
        &mut self,
        now: Millis,
        hardware: &Hardware,
        settings: &Settings,
        groups: &[Gid],
    ) -> Millis {
        let mut pass = Pass::new(
            now,
            hardware,
            &self.link,
            self.lease.as_ref(),
            settings,
            &mut self.drains,
        );
        let mode = hardware.common.mode();
        pass.is_online = self.is_online;
        pass.is_thorough = mem::replace(&mut self.mode, mode) != mode || now >= self.thorough_at;
        if pass.is_thorough {
            self.thorough_at = pass.after(THOROUGH_INTERVAL);
        }
        pass.wake_at(Some(self.thorough_at));

        self.sa.take_answer(&pass);
        self.groups.advance(groups, &mut self.sa, &mut pass);
        self.paths
            .take_answers(self.groups.traffic_class(), &mut self.sa, &mut pass);
        self.peers.advance(&mut self.paths, &self.sa, &mut pass);
        self.paths.tend_idle(&self.sa, &mut pass);
        self.sa.ask(&mut pass);
        self.listeners.advance(&mut self.paths, &mut pass);
        Drains::advance(&mut pass);
        self.refill.advance(&self.listeners, &mut pass);
        self.link.complaints.send(&hardware.common.device);
        if self.link.reclaim() {
            pass.wake_after(RETRY_INTERVAL);
        }
        pass.next()
    }
}
