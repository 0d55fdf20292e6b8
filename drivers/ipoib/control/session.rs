// SPDX-License-Identifier: GPL-2.0

//! An interface's life from link-up to link-down, or to a fault that only rebuilding can repair.

use super::{
    cm::Listeners,
    ctx::WorkCtx,
    hw::{Drains, IbResources, Identity, SrqRef, UdQp},
    mcast::Groups,
    paths::Paths,
    peers::Peers,
    refill::Refill,
    sa_probe::SaProbe,
    status::NoCarrier,
    time::{NEVER, POLL_INTERVAL, RETRY_INTERVAL},
};
use crate::{
    datapath::{Datapath, RecvCq, UdTxHealth},
    settings::Settings,
    shared::UD_LANE,
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::health::REAP_INTERVAL,
    mtu::Mode,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{PortState, Qp};
use sync_ext::{now_ms, RcuCell};

/// How often idleness is looked for.
const FULL_SCAN_INTERVAL: Millis = 1000;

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

pub(crate) struct Session {
    pub(super) listeners: Listeners,
    pub(super) groups: Groups,
    pub(super) peers: Peers,
    paths: Paths,
    sa: SaProbe,
    drains: Drains,
    refill: Refill,
    ud_qp: Arc<Qp>,
    pub(super) datapath: Arc<Datapath>,
    srq_ref: Option<SrqRef>,
    is_online: bool,
    mode: Mode,
    tick_at: Millis,
    work_at: Millis,
    full_scan_at: Millis,
}

impl Session {
    /// On failure the caller resets `ud_qp`.
    pub(super) fn start(
        ib: &IbResources,
        ud_qp: &mut UdQp,
        port: &PortState,
        identity: &Identity,
        published: &RcuCell<Datapath>,
    ) -> Result<Self> {
        if ib.shared.is_adaptive() {
            // It still has the setting for the last session's load.
            ib.moderate(&ud_qp.recv_cq)?;
        }
        let srq_ref = ib.srq_ref()?;
        let recv_cqs = ib.new_recv_cqs(ud_qp.recv_cq.clone(), srq_ref.as_ref())?;
        let address = ud_qp.address(ib, identity);
        let datapath = Datapath::new(
            &ib.shared,
            address,
            identity.pkey,
            identity.broadcast,
            recv_cqs,
        )?;
        ud_qp.start(identity.pkey_index().map_err(|_| ENODEV)?)?;
        let session = Self {
            listeners: Listeners::new(ib, &datapath)?,
            groups: Groups::new(ud_qp.qp.clone(), ud_qp.mtu()),
            peers: Peers::new(),
            paths: Paths::new(),
            sa: SaProbe::new(),
            drains: Drains::new()?,
            refill: Refill::default(),
            srq_ref,
            ud_qp: ud_qp.qp.clone(),
            datapath: datapath.clone(),
            is_online: port.active,
            mode: ib.shared.mode(),
            tick_at: 0,
            work_at: 0,
            full_scan_at: 0,
        };
        datapath.ud_tx.lock().install(ud_qp.ring.take().ok_or(EIO)?);
        drop(published.replace(Some(datapath.clone())));
        // The end of a poll arms the completion queues.
        datapath
            .lanes()
            .for_each(|lane| ib.shared.device.napi_schedule_from_task(lane));
        Ok(session)
    }

    /// Precedes the link's withdrawal, after which nothing would give the port's other interfaces
    /// back the buffers that peers use.
    pub(super) fn stop_receiving(&mut self, ib: &IbResources, settings: &Settings) {
        self.listeners.stop(&mut WorkCtx::new(
            now_ms(),
            ib,
            &self.datapath,
            self.srq_ref.as_ref(),
            settings,
            &mut self.drains,
        ));
    }

    /// Follows the link's withdrawal from the packet path. The caller then resets `ud_qp`.
    pub(super) fn stop(mut self, ib: &IbResources, settings: &Settings, ud_qp: &mut UdQp) {
        ud_qp.ring = self.datapath.ud_tx.lock().remove(&ib.shared);
        let srq_ref = self.srq_ref.as_ref();
        let mut ctx = WorkCtx::new(
            now_ms(),
            ib,
            &self.datapath,
            srq_ref,
            settings,
            &mut self.drains,
        );
        self.groups.stop(&ctx);
        self.peers.stop(&mut ctx);
        self.drains.finish(&self.datapath, srq_ref);
        self.datapath.release_lanes();
        self.datapath.pmtu_queue.send(&ib.shared.device);
    }

    pub(super) fn address(&self) -> LinkAddress {
        self.datapath.address
    }

    /// What keeps it out of the broadcast group, if it is out.
    pub(super) fn no_carrier(&self) -> NoCarrier {
        self.groups.no_carrier()
    }

    pub(super) fn note_new_groups(&mut self) {
        self.groups.note_new_list();
        self.work_at = 0;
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
                .claim_lid(new.lid, self.datapath.address.gid, now_ms());
            self.listeners.close_all();
        }
        (self.work_at, self.full_scan_at) = (0, 0);
    }

    /// Does what is due, and returns when more will be.
    pub(super) fn run(
        &mut self,
        ib: &IbResources,
        settings: &Settings,
        groups: &[Gid],
        has_events: bool,
    ) -> Result<Millis, Fault> {
        let now = now_ms();
        let tick_at = self.reap_tick(now);
        let health = self
            .check_receive_queues()
            .and_then(|()| self.check_ud_tx(now));
        // Looked at last, since it is the cause of whatever else has failed with it. Stopping then
        // gives up the SRQ too, if nobody knows which of its buffers were used.
        if self.ud_qp.has_lost_cq() || self.srq_cqs().any(RecvCq::has_lost_cq) {
            return Err(Fault::CompletionQueue);
        }
        let ud_tx_at = health?;
        if has_events || now >= self.work_at {
            self.work_at = self.work(now, ib, settings, groups);
        }
        Ok(self.work_at.min(tick_at).min(ud_tx_at))
    }

    fn reap_tick(&mut self, now: Millis) -> Millis {
        if self.datapath.reap_pending.is_clear() {
            return NEVER;
        }
        if now >= self.tick_at {
            self.datapath.reap_tick();
            self.tick_at = now.saturating_add(REAP_INTERVAL);
        }
        self.tick_at
    }

    fn srq_cqs(&self) -> impl Iterator<Item = &RecvCq> {
        self.datapath
            .lanes()
            .filter_map(|lane| self.datapath.srq_cq(lane))
    }

    /// A lane's completion queues, but for those of connections that have no SRQ.
    pub(super) fn recv_cqs_of(&self, lane: u16) -> impl Iterator<Item = &RecvCq> {
        let datagrams = (lane == UD_LANE).then_some(&self.datapath.datagrams.recv_cq);
        Iterator::chain(datagrams.into_iter(), self.datapath.srq_cq(lane))
    }

    /// Gives the connections' receive queues the interface's moderation.
    pub(super) fn moderate(&self, ib: &IbResources) -> Result {
        Iterator::chain(self.srq_cqs(), self.listeners.own_rqs())
            .try_for_each(|recv_cq| ib.moderate(recv_cq))
    }

    fn check_receive_queues(&self) -> Result<(), Fault> {
        if self.srq_ref.as_ref().is_some_and(SrqRef::is_void) {
            Err(Fault::SharedReceiveQueue)
        } else if self.datapath.datagrams.has_failed() {
            Err(Fault::UdQueuePair)
        } else {
            Ok(())
        }
    }

    fn check_ud_tx(&self, now: Millis) -> Result<Millis, Fault> {
        let shared = &self.datapath.shared;
        let health = self.datapath.ud_tx.lock().health(shared);
        match health {
            UdTxHealth::Working => Ok(NEVER),
            UdTxHealth::Flushing => Ok(now.saturating_add(POLL_INTERVAL)),
            UdTxHealth::Stalled => Err(Fault::Stall),
            UdTxHealth::Halted => {
                self.ud_qp
                    .recover_from_sqe()
                    .map_err(|_| Fault::UdQueuePair)?;
                shared.stats.count(Counter::UdRecovery);
                self.datapath.resume_datagrams();
                Ok(NEVER)
            }
        }
    }

    fn work(
        &mut self,
        now: Millis,
        ib: &IbResources,
        settings: &Settings,
        groups: &[Gid],
    ) -> Millis {
        let mut ctx = WorkCtx::new(
            now,
            ib,
            &self.datapath,
            self.srq_ref.as_ref(),
            settings,
            &mut self.drains,
        );
        let mode = ib.shared.mode();
        ctx.is_online = self.is_online;
        ctx.is_full_scan = mem::replace(&mut self.mode, mode) != mode || now >= self.full_scan_at;
        if ctx.is_full_scan {
            self.full_scan_at = ctx.after(FULL_SCAN_INTERVAL);
        }
        ctx.wake_at(Some(self.full_scan_at));

        self.sa.take_answer(&ctx);
        self.groups.advance(groups, &mut self.sa, &mut ctx);
        self.paths
            .take_answers(self.groups.traffic_class(), &mut self.sa, &mut ctx);
        self.peers.advance(&mut self.paths, &self.sa, &mut ctx);
        self.paths.tend_idle(&self.sa, &mut ctx);
        self.sa.ask(&mut ctx);
        self.listeners.advance(&mut self.paths, &mut ctx);
        ctx.advance_drains();
        self.refill.advance(&self.listeners, &mut ctx);
        self.datapath.pmtu_queue.send(&ib.shared.device);
        if self.datapath.reclaim() {
            ctx.wake_after(RETRY_INTERVAL);
        }
        ctx.next()
    }
}
