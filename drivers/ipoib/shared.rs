// SPDX-License-Identifier: GPL-2.0

//! The state that an interface's packet path, worker and adapter callbacks share, whether the
//! interface is up or down.

use crate::{budget::Budget, stats::Stats};
use ipoib_proto::{mtu::Mode, wire::Features};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        Arc,
    },
};
use sync_ext::{online_cpus, Bits, InlineAtomic, Notify, PendingSet, RateLimit, Worker};

/// The lane whose NAPI instance polls the UD QP's CQs.
pub(crate) const UD_LANE: u16 = 0;

const NO_LANE: u32 = u32::MAX;

/// The kinds of event for which the worker has been woken.
#[derive(Clone, Copy)]
pub(crate) struct Events(u64);

impl Events {
    /// An event of peers or connections, which does not concern the groups.
    const UNICAST: u64 = 1;
    const GENERAL: u64 = 2;

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether any part of the session may have an event.
    pub(crate) fn are_general(self) -> bool {
        self.0 & Self::GENERAL != 0
    }
}

/// The numbers of those entries in one of the worker's tables that have an event. It is lock-free.
pub(crate) struct ReadySet([PendingSet; 5]);

impl ReadySet {
    pub(crate) const CAPACITY: usize = 5 * PendingSet::CAPACITY;

    const fn empty() -> Self {
        Self([const { PendingSet::empty() }; 5])
    }

    fn insert(&self, number: usize) {
        if let Some(set) = self.0.get(number / PendingSet::CAPACITY) {
            set.insert(number % PendingSet::CAPACITY);
        }
    }

    pub(crate) fn drain(&self, mut visit: impl FnMut(usize)) {
        for (first, set) in Iterator::zip((0usize..).step_by(PendingSet::CAPACITY), &self.0) {
            set.drain(|number| visit(first.saturating_add(number)));
        }
    }
}

/// The per-interface state that is reachable from any context, including interrupts.
///
/// The interface, its datapath and its CQ and event handlers each hold a reference. No lock guards
/// it: the fields that change are atomic or synchronise themselves. Since callbacks keep it alive,
/// it must not hold a reference to the adapter.
///
/// [`Notify::notify`] wakes the worker and has it look for new events.
pub(crate) struct Shared {
    pub(crate) device: Arc<net::Device>,
    pub(crate) worker: Arc<Worker>,
    pub(crate) stats: Stats,
    /// The rate limit for log messages about failures.
    pub(crate) failure_log: RateLimit,
    /// The rate limit for log messages about the state of the link.
    pub(crate) state_log: RateLimit,
    /// The rate limit for log messages about the subnet administrator.
    pub(crate) sa_log: RateLimit,
    /// The rate limit for log messages about an MTU that cannot be set.
    pub(crate) mtu_log: RateLimit,
    /// The memory for outgoing packets, which the port's interfaces share.
    pub(crate) budget: Arc<Budget>,
    /// Whether the UD QP offers checksum offload and TSO.
    pub(crate) offloads_sends: bool,
    /// How many of the netdev's queues are in use. Changes under the control mutex.
    lanes: InlineAtomic<u32>,
    /// Whether the interface is in connected mode, as opposed to datagram mode.
    is_connected: InlineAtomic<bool>,
    has_umcast: InlineAtomic<bool>,
    /// The ethtool flags `negotiate-checksums` and `negotiate-gso`. They change under the control
    /// mutex.
    negotiates_checksums: InlineAtomic<bool>,
    negotiates_gso: InlineAtomic<bool>,
    /// Whether adaptive interrupt moderation is on. Changes under the control mutex.
    is_adaptive: InlineAtomic<bool>,
    events: Bits,
    pub(crate) ready_peers: ReadySet,
    pub(crate) ready_passive: ReadySet,
    has_tx_timeout: InlineAtomic<bool>,
    /// For each lane, the slots of the connections that have send completions.
    completed: KVec<PendingSet>,
    /// The UD send CQ has raised an interrupt that NAPI has not handled yet.
    ud_completed: InlineAtomic<bool>,
    /// The lane whose turn it is to send packets that fall back from RC to UD, or `NO_LANE`.
    fallback_lane: InlineAtomic<u32>,
}

impl Shared {
    pub(crate) fn new(
        device: Arc<net::Device>,
        adapter: &rdma::Device,
        budget: Arc<Budget>,
    ) -> Result<Arc<Self>> {
        let mut completed = KVec::new();
        for _ in 0..device.queues() {
            completed.push(PendingSet::empty(), GFP_KERNEL)?;
        }
        // The value is too large for the stack.
        let shared = try_init!(Self {
            lanes: InlineAtomic::new(online_cpus().min(device.queues().into())),
            has_umcast: InlineAtomic::new(false),
            negotiates_checksums: InlineAtomic::new(false),
            negotiates_gso: InlineAtomic::new(true),
            device,
            worker: Worker::new(c"ipoib_rs")?,
            stats: Stats::zero(),
            failure_log: RateLimit::new(60_000, 10)?,
            state_log: RateLimit::new(10_000, 50)?,
            sa_log: RateLimit::new(10_000, 50)?,
            mtu_log: RateLimit::for_log()?,
            budget,
            offloads_sends: adapter.offloads_sends(),
            is_adaptive: InlineAtomic::new(adapter.prefers_adaptive_moderation()),
            is_connected: InlineAtomic::new(false),
            events: Bits::empty(),
            ready_peers: ReadySet::empty(),
            ready_passive: ReadySet::empty(),
            has_tx_timeout: InlineAtomic::new(false),
            completed,
            ud_completed: InlineAtomic::new(false),
            fallback_lane: InlineAtomic::new(NO_LANE),
        });
        Arc::init(shared, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn mode(&self) -> Mode {
        match self.is_connected.load(Relaxed) {
            true => Mode::Connected,
            false => Mode::Datagram,
        }
    }

    pub(crate) fn set_mode(&self, mode: Mode) {
        self.is_connected.store(mode == Mode::Connected, Relaxed);
        self.notify();
    }

    #[inline]
    pub(crate) fn lanes(&self) -> u16 {
        self.lanes.load(Relaxed) as u16
    }

    pub(crate) fn set_lanes(&self, lanes: u16) {
        self.lanes.store(lanes.into(), Relaxed);
    }

    /// Whether `umcast` is set, so that the interface does not join, in order to receive, the
    /// groups that a user-space verbs program has joined.
    pub(crate) fn has_umcast(&self) -> bool {
        self.has_umcast.load(Relaxed)
    }

    pub(crate) fn set_umcast(&self, has_umcast: bool) {
        self.has_umcast.store(has_umcast, Relaxed);
    }

    /// The extensions that this interface offers and accepts.
    pub(crate) fn offers(&self) -> Features {
        Features::SEND_DEADLINE
            .with(
                Features::UNFINISHED_CHECKSUMS,
                self.negotiates_checksums.load(Relaxed),
            )
            .with(Features::GSO, self.negotiates_gso.load(Relaxed))
    }

    /// Sets those of the extensions that the operator can turn off.
    pub(crate) fn set_offers(&self, features: Features) {
        self.negotiates_checksums
            .store(features.has(Features::UNFINISHED_CHECKSUMS), Relaxed);
        self.negotiates_gso
            .store(features.has(Features::GSO), Relaxed);
    }

    /// Whether the moderation of receive interrupts follows the load.
    #[inline]
    pub(crate) fn is_adaptive(&self) -> bool {
        self.is_adaptive.load(Relaxed)
    }

    pub(crate) fn set_adaptive(&self, is_adaptive: bool) {
        self.is_adaptive.store(is_adaptive, Relaxed);
    }

    /// Asks the worker to restart the session, because the stack's transmit watchdog has fired.
    pub(crate) fn note_tx_timeout(&self) {
        self.has_tx_timeout.store(true, Relaxed);
        self.notify();
    }

    pub(crate) fn take_tx_timeout(&self) -> bool {
        self.has_tx_timeout.xchg(false, Full)
    }

    /// The events since the last call.
    pub(crate) fn take_events(&self) -> Events {
        Events(self.events.take())
    }

    /// Like [`Notify::notify`], for an event that concerns no group.
    pub(crate) fn notify_unicast(&self) {
        self.events.set(Events::UNICAST);
        self.worker.wake();
    }

    /// Has the worker visit the peer with this number.
    pub(crate) fn notify_peer(&self, number: usize) {
        self.ready_peers.insert(number);
        self.notify_unicast();
    }

    #[inline]
    pub(crate) fn completed(&self, lane: u16) -> Option<&PendingSet> {
        self.completed.get(usize::from(lane))
    }

    #[inline]
    pub(crate) fn take_ud_completed(&self) -> bool {
        self.ud_completed.load(Relaxed) && self.ud_completed.xchg(false, Full)
    }

    #[inline]
    pub(crate) fn is_fallback_lane(&self, lane: u16) -> bool {
        self.fallback_lane.load(Relaxed) == lane.into()
    }

    pub(crate) fn set_fallback_lane(&self, lane: Option<u16>) {
        self.fallback_lane
            .store(lane.map_or(NO_LANE, u32::from), Relaxed);
    }
}

impl Notify for Shared {
    fn notify(&self) {
        self.events.set(Events::GENERAL);
        self.worker.wake();
    }
}

/// The event handler that has the worker visit one peer or one passive connection. It is immutable.
///
/// It may outlive that entry, and then causes a needless visit to the next one with its number.
pub(crate) struct Waker {
    shared: Arc<Shared>,
    peer: Option<usize>,
    passive: Option<usize>,
}

impl Waker {
    fn create(
        shared: &Arc<Shared>,
        peer: Option<usize>,
        passive: Option<usize>,
    ) -> Result<Arc<dyn Notify>> {
        let shared = shared.clone();
        Ok(Arc::new(
            Self {
                shared,
                peer,
                passive,
            },
            GFP_KERNEL,
        )?)
    }

    pub(crate) fn for_peer(shared: &Arc<Shared>, number: usize) -> Result<Arc<dyn Notify>> {
        Self::create(shared, Some(number), None)
    }

    pub(crate) fn for_passive(shared: &Arc<Shared>, number: usize) -> Result<Arc<dyn Notify>> {
        Self::create(shared, None, Some(number))
    }

    /// A handler for new REQs, which belong to no entry yet.
    pub(crate) fn for_session(shared: &Arc<Shared>) -> Result<Arc<dyn Notify>> {
        Self::create(shared, None, None)
    }
}

impl Notify for Waker {
    fn notify(&self) {
        self.peer
            .inspect(|&number| self.shared.ready_peers.insert(number));
        self.passive
            .inspect(|&number| self.shared.ready_passive.insert(number));
        self.shared.notify_unicast();
    }
}

/// The kind of completions that a CQ reports. `slot` is the connection's index among the
/// interface's active connections.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Receives,
    UdSends,
    RcSends { slot: usize },
}

/// A CQ's completion handler. It records which send CQ has fired, if any, and schedules the lane's
/// NAPI instance. It is immutable, and runs in the adapter's interrupt or tasklet.
pub(crate) struct CqHandler {
    shared: Arc<Shared>,
    lane: u16,
    source: Source,
}

impl CqHandler {
    pub(crate) fn new(shared: &Arc<Shared>, lane: u16, source: Source) -> Result<Arc<Self>> {
        let shared = shared.clone();
        Ok(Arc::new(
            Self {
                shared,
                lane,
                source,
            },
            GFP_KERNEL,
        )?)
    }

    #[inline]
    pub(crate) fn device(&self) -> &net::Device {
        &self.shared.device
    }

    #[inline(never)]
    fn note_sends(&self) {
        match (self.source, self.shared.completed(self.lane)) {
            (Source::RcSends { slot }, Some(completed)) => completed.insert(slot),
            _ => self.shared.ud_completed.store(true, Relaxed),
        }
    }
}

impl Notify for CqHandler {
    fn notify(&self) {
        if !matches!(self.source, Source::Receives) {
            self.note_sends();
        }
        self.shared.device.napi_schedule(self.lane);
    }
}
