// SPDX-License-Identifier: GPL-2.0

//! A session: an interface's life from link-up until link-down or a fault that needs a restart.

use super::{
    cm::Listeners,
    ctx::WorkCtx,
    hw::{Drains, IbResources, Identity, SrqRef, UdQp},
    mcast::Groups,
    peers::Peers,
    refill::Refill,
    sa::SaRef,
    status::{NoCarrier, SaStatus},
    time::{NEVER, POLL_INTERVAL, RETRY_INTERVAL},
};
use crate::{
    datapath::{Datapath, RecvCq, UdTxHealth},
    settings::Settings,
    shared::{Events, UD_LANE},
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    backpressure::EARLY_WAKE,
    cm::health::REAP_INTERVAL,
    mtu::Mode,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{PortState, Qp};
use sync_ext::{now_ms, RcuCell};

/// How often the worker does a full scan, which finds the idle groups.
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

/// What makes all of a session's peers due for a visit when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Common {
    mode: Mode,
    idle_limit: Millis,
    traffic_class: Option<u8>,
}

/// The control path's state for one period in which the interface is up: its listeners,
/// connections, peers and groups, and the [`Datapath`] that goes with them.
///
/// A session lasts from link-up until link-down, a [`Fault`] or a change of the queues'
/// configuration. `Control` owns it, under the control mutex.
pub(crate) struct Session {
    pub(super) listeners: Listeners,
    pub(super) groups: Groups,
    pub(super) peers: Peers,
    /// Comes after `peers`, whose paths must be dropped first.
    pub(super) sa: SaRef,
    pub(super) drains: Drains,
    refill: Refill,
    ud_qp: Arc<Qp>,
    pub(super) datapath: Arc<Datapath>,
    pub(super) srq_ref: Option<SrqRef>,
    is_online: bool,
    /// The settings that all peers depend on, as of the last run.
    common: Option<Common>,
    /// Our LID has changed since the last run.
    has_moved: bool,
    /// Peers should open their connections again if these are on this lane or a higher one.
    reopens_from: Option<u16>,
    /// When the next reap tick is due.
    tick_at: Millis,
    /// When to call [`Datapath::wake_early`].
    wake_at: Option<Millis>,
    /// When the state machines must next run, if no event comes first.
    work_at: Millis,
    /// The same for the groups alone.
    groups_at: Millis,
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
            sa: SaRef::new(&ib.port_sa, &ib.shared)?,
            drains: Drains::new()?,
            refill: Refill::default(),
            srq_ref,
            ud_qp: ud_qp.qp.clone(),
            datapath: datapath.clone(),
            is_online: port.active,
            common: None,
            has_moved: false,
            reopens_from: None,
            tick_at: 0,
            wake_at: None,
            work_at: 0,
            groups_at: 0,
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
            &self.sa,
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
            &self.sa,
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

    /// What is known of the SA, or `None` while the port is not active. If that is older than
    /// `max_age`, a probe is sent.
    pub(crate) fn sa_status(&self, max_age: Option<Millis>) -> Option<SaStatus> {
        self.is_online.then(|| self.sa.status(max_age))
    }

    /// Has the path and the connections of the peers that `is_meant` accepts forgotten, at the
    /// worker's next run. Returns whether there is such a peer.
    pub(super) fn forget_peers(&mut self, is_meant: impl Fn(&LinkAddress) -> bool) -> bool {
        self.peers.forget(&is_meant) | self.listeners.forget(&is_meant)
    }

    pub(super) fn note_new_groups(&mut self) {
        self.groups.note_new_list();
        (self.work_at, self.groups_at) = (0, 0);
    }

    /// Has the connections opened again that depend on the features which the interface offers.
    pub(super) fn renegotiate(&mut self) {
        self.peers.change_all(|pending| pending.renegotiate = true);
        self.reopen_from(0);
    }

    /// Asks peers to open again their connections on `lane` and the lanes above it.
    pub(super) fn reopen_from(&mut self, lane: u16) {
        self.reopens_from = Some(self.reopens_from.map_or(lane, |other| other.min(lane)));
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
        self.sa.check_port();
        self.peers.change_all(|pending| pending.doubt = true);
        self.has_moved |= old.lid != new.lid;
        (self.work_at, self.full_scan_at) = (0, 0);
    }

    /// Checks the queues' health, and runs the reap tick and the state machines if they are due.
    /// Returns when to run again, or the fault that ends the session.
    pub(super) fn run(
        &mut self,
        ib: &IbResources,
        settings: &Settings,
        groups: &[Gid],
        events: Events,
    ) -> Result<Millis, Fault> {
        let now = now_ms();
        let tick_at = self.reap_tick(now).min(self.wake_early(now));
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
        if events.are_general() {
            self.groups_at = 0;
        }
        if !events.is_empty() || now >= self.work_at {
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
            self.datapath.reap_tick(now);
            self.tick_at = now.saturating_add(REAP_INTERVAL);
        }
        self.tick_at
    }

    /// Wakes the transmit queues that have asked for it, after a pause. Returns when that is due.
    fn wake_early(&mut self, now: Millis) -> Millis {
        if self.wake_at.take_if(|at| now >= *at).is_some() {
            self.datapath.wake_early();
        } else if self.datapath.has_early_wake() {
            self.wake_at.get_or_insert(now.saturating_add(EARLY_WAKE));
        }
        self.wake_at.unwrap_or(NEVER)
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
            &self.sa,
            settings,
            &mut self.drains,
        );
        ctx.is_online = self.is_online;
        ctx.is_full_scan = now >= self.full_scan_at;
        if ctx.is_full_scan {
            self.full_scan_at = ctx.after(FULL_SCAN_INTERVAL);
        }
        if ctx.is_full_scan || now >= self.groups_at {
            self.groups.advance(groups, &mut ctx);
            self.groups_at = ctx.next();
        }
        ctx.wake_at(Some(self.groups_at.min(self.full_scan_at)));

        ctx.traffic_class = self.groups.traffic_class();
        let common = Some(Common {
            mode: ib.shared.mode(),
            idle_limit: ctx.idle_limit,
            traffic_class: ctx.traffic_class,
        });
        if mem::replace(&mut self.common, common) != common {
            self.peers.visit_all();
            self.listeners.visit_all();
        }
        self.peers.advance(&mut ctx);
        if mem::take(&mut self.has_moved) {
            // The DREQs make the peers reconnect sooner than their own timeouts would.
            self.listeners.close_all("new-lid");
        }
        if let Some(lane) = self.reopens_from.take() {
            self.listeners.reopen(lane);
        }
        if self.datapath.take_flushed_rq() {
            self.listeners.visit_all();
        }
        ctx.renew_visits();
        self.listeners.advance(&mut ctx);
        ctx.advance_drains();
        self.refill.advance(&self.listeners, &mut ctx);
        self.datapath.pmtu_queue.send(&ib.shared.device);
        if self.datapath.reclaim() {
            ctx.wake_after(RETRY_INTERVAL);
        }
        ctx.next()
    }
}
