// SPDX-License-Identifier: GPL-2.0

//! A session: an interface's life from link-up until link-down or a fault that needs a restart.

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

/// How often the worker does a full scan, which finds the idle peers, groups and connections.
const FULL_SCAN_INTERVAL: Millis = 1000;

/// Why a session must end and be replaced by a new one.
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

/// The control path's state for one period in which the interface is up: its listeners,
/// connections, peers, path records and groups, and the [`Datapath`] that goes with them.
///
/// A session lasts from link-up until link-down, a [`Fault`] or a change of the queues'
/// configuration. `Control` owns it, under the control mutex.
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
    /// The mode as of the last run. A change of mode forces a full scan.
    mode: Mode,
    /// When the next reap tick is due.
    tick_at: Millis,
    /// When the state machines must next run, if no event comes first.
    work_at: Millis,
    full_scan_at: Millis,
}

impl Session {
    /// Starts the UD QP and the CM listeners, and publishes a new [`Datapath`] in `published`. On
    /// failure the caller must reset `ud_qp`.
    pub(super) fn start(
        ib: &IbResources,
        ud_qp: &mut UdQp,
        port: &PortState,
        identity: &Identity,
        published: &RcuCell<Datapath>,
    ) -> Result<Self> {
        if ib.shared.is_adaptive() {
            // The CQ still has the moderation that suited the last session's load, so reset it.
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
        // Schedule NAPI once on each lane, because the CQs are armed at the end of a poll.
        datapath
            .lanes()
            .for_each(|lane| ib.shared.device.napi_schedule_from_task(lane));
        Ok(session)
    }

    /// The first step of stopping: stops listening, and closes the connections that peers have
    /// opened.
    ///
    /// Call this before unpublishing the datapath. After that, NAPI no longer reposts the SRQ
    /// buffers that these connections consume, and the port's other interfaces need them.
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

    /// The last step of stopping, after the datapath is unpublished: leaves the groups, closes our
    /// connections and waits for all RC QPs to drain. The caller then resets `ud_qp`.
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

    /// Why the interface has not joined the broadcast group. Meaningful only while it has not.
    pub(super) fn no_carrier(&self) -> NoCarrier {
        self.groups.no_carrier()
    }

    pub(super) fn note_new_groups(&mut self) {
        self.groups.note_new_list();
        self.work_at = 0;
    }

    /// Handles a port event or a change of the port's state. Either may mean that routes have
    /// changed, so paths and connections must be confirmed again.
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

    /// Checks the queues' health, and runs the reap tick and the state machines if they are due.
    /// Returns when to run again, or the fault that ends the session.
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
        // Check for a CQ error last and let it take precedence, since it is the cause of whatever
        // else has failed with it. Stopping the session then gives up the SRQ too, if the failed CQ
        // leaves it unknown which SRQ buffers were consumed.
        if self.ud_qp.has_lost_cq() || self.srq_cqs().any(RecvCq::has_lost_cq) {
            return Err(Fault::CompletionQueue);
        }
        let ud_tx_at = health?;
        if has_events || now >= self.work_at {
            self.work_at = self.work(now, ib, settings, groups);
        }
        Ok(self.work_at.min(tick_at).min(ud_tx_at))
    }

    /// Reaps the send completions that raised no interrupt, periodically while any send queue is in
    /// use. Returns when the next tick is due.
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

    /// A lane's receive CQs, except those of connections that have their own receive queue.
    pub(super) fn recv_cqs_of(&self, lane: u16) -> impl Iterator<Item = &RecvCq> {
        let datagrams = (lane == UD_LANE).then_some(&self.datapath.datagrams.recv_cq);
        Iterator::chain(datagrams.into_iter(), self.datapath.srq_cq(lane))
    }

    /// Applies the interface's interrupt moderation to all receive CQs of RC connections.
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

    /// Checks the UD send queue, and brings the QP back from the SQE state once it has been
    /// flushed. Returns when to check again.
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

    /// Runs each of the session's state machines once. Returns when they must next run.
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
