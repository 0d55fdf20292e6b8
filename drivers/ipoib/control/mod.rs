// SPDX-License-Identifier: GPL-2.0

//! The control path. One worker owns every state machine and every object that sleeps when dropped.
//!
//! This file decides whether a [`Session`] runs, and replaces one that has failed.

mod connected_mode;
mod drain;
mod endpoint;
mod group;
mod groups;
mod hardware;
mod identity;
mod incoming;
mod journal;
mod leaves;
mod listen;
mod listing;
mod outgoing;
mod pass;
mod paths;
mod peers;
mod reason;
mod refill;
mod refusal;
mod ring_memory;
mod sa_probe;
mod session;
mod shared_queue;
mod subnet;
mod trouble;
mod tuning;

pub(crate) use hardware::Hardware;
pub(crate) use identity::Wishes;
pub(crate) use leaves::Leaves;
pub(crate) use ring_memory::RingMemory;

use crate::{
    interface::{Interface, Origin},
    statistics::Counter,
};
use endpoint::Endpoint;
use identity::Identity;
use ipoib_proto::{
    machine::Backoff,
    wire::{Gid, LinkAddress, Pkey},
    Millis,
};
use kernel::{
    prelude::*,
    sync::atomic::{Full, Relaxed},
};
use net::netdev_log;
use pass::{NEVER, RETRY_INTERVAL};
use rdma::{PortEvents, PortState};
use reason::Reason;
use session::{Fault, Session};
use sync_ext::{now_ms, random_u32, Notify};

/// How often the port is read with no event, since the core may lose one.
const PORT_CHECK_INTERVAL: Millis = 5000;

/// The same while it is not active, since a link that comes up raises no event until then.
const INACTIVE_CHECK_INTERVAL: Millis = 500;

/// A session that has lasted this long is replaced without delay.
const STABLE_AGE: Millis = 2000;

/// The longest delay before a session is replaced.
const RESTART_LIMIT: Millis = 800;

/// How long a bond gets to notice that its active member has lost the carrier.
const BOND_PATIENCE: Millis = 5000;

/// How long a job may sleep if it is next due at `time`.
fn delay_until(time: Millis) -> Option<u32> {
    (time != NEVER).then(|| time.saturating_sub(now_ms()).try_into().unwrap_or(u32::MAX))
}

pub(crate) struct Control {
    session: Option<Session>,
    /// It outlives sessions, since its queue pair's number is the interface's address.
    endpoint: Option<Endpoint>,
    port: PortState,
    wishes: Wishes,
    identity: Identity,
    /// The groups that the host listens to, in canonical form and in order.
    groups: KVVec<Gid>,
    is_up: bool,
    /// When the session began, or when the next may.
    start_at: Millis,
    /// The last session's address, and when it ended.
    ended: Option<(LinkAddress, Millis)>,
    restarts: Backoff,
    has_port_event: bool,
    check_port_at: Millis,
    /// As it was last told.
    reason: Reason,
    events: Pin<KBox<PortEvents>>,
    hardware: Hardware,
    ring_memory: RingMemory,
}

impl Control {
    pub(crate) fn new(hardware: Hardware, wishes: Wishes, origin: Origin) -> Result<Self> {
        let entries = hardware.rings().now.receive;
        let ring_memory = RingMemory::default().resized(entries, origin == Origin::Port)?;
        // Before the port is read, so that no change falls between the two.
        let events = hardware.watch()?;
        let port = hardware.port().state()?;
        Ok(Self {
            session: None,
            endpoint: Some(Endpoint::new(&hardware, &port)?),
            port,
            wishes,
            identity: Identity::resolve(&wishes, hardware.port(), &port),
            groups: KVVec::new(),
            is_up: false,
            start_at: 0,
            ended: None,
            restarts: Backoff::new(random_u32()),
            has_port_event: false,
            check_port_at: NEVER,
            reason: Reason::InterfaceDown,
            events,
            hardware,
            ring_memory,
        })
    }

    pub(crate) fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub(crate) fn wishes(&self) -> Wishes {
        self.wishes
    }

    pub(crate) fn pkey(&self) -> Pkey {
        self.identity.pkey
    }

    pub(crate) fn broadcast(&self) -> Gid {
        self.identity.broadcast
    }

    /// The interface's address, and the largest IP packet that it can receive by UD.
    pub(crate) fn endpoint(&self) -> Option<(LinkAddress, u32)> {
        let endpoint = self.endpoint.as_ref()?;
        Some((
            endpoint.address(&self.hardware, &self.identity),
            endpoint.mtu(),
        ))
    }

    pub(crate) fn open(&mut self, interface: &Interface) -> Result {
        if self.events.is_fatal() {
            return Err(EIO);
        }
        self.port = interface.port.state()?;
        self.follow_identity(interface);
        self.start(interface)?;
        self.is_up = true;
        self.explain();
        self.plan_port_check();
        interface.common.notify();
        Ok(())
    }

    /// Has the worker end the session, so that a family's interfaces wait for the adapter together.
    pub(crate) fn begin_close(&mut self, interface: &Interface) {
        self.is_up = false;
        interface.common.notify();
    }

    pub(crate) fn close(&mut self, interface: &Interface) {
        self.is_up = false;
        self.stop(interface);
        self.groups = KVVec::new();
        self.explain();
    }

    /// Does what is due, and returns how long it may sleep.
    pub(crate) fn run(&mut self, interface: &Interface) -> Option<u32> {
        let next = self.advance(interface);
        self.explain();
        delay_until(next)
    }

    fn advance(&mut self, interface: &Interface) -> Millis {
        let has_news = interface.common.take_news();
        if self.events.is_fatal() {
            self.stop(interface);
            return NEVER;
        }
        if !self.is_up {
            self.stop(interface);
        }
        self.has_port_event |= self.events.take_change();
        if self.has_port_event || now_ms() >= self.check_port_at {
            self.follow_port(interface);
        }
        if let Some(groups) = interface.settings.take_groups() {
            self.groups = groups;
            self.adopt_groups();
        }
        self.run_session(interface, has_news)
            .min(self.check_port_at)
    }

    fn run_session(&mut self, interface: &Interface, has_news: bool) -> Millis {
        let has_timed_out =
            interface.has_timed_out.load(Relaxed) && interface.has_timed_out.xchg(false, Full);
        if let Some(session) = &mut self.session {
            let outcome = match has_timed_out {
                true => Err(Fault::Stall),
                false => session.run(&self.hardware, &interface.settings, &self.groups, has_news),
            };
            return outcome.unwrap_or_else(|fault| self.restart(interface, fault));
        }
        if !self.is_up || self.identity.pkey_index().is_err() {
            return NEVER;
        }
        if now_ms() >= self.start_at {
            if let Err(error) = self.start(interface) {
                if self.hardware.common.failure_log.allow() {
                    netdev_log!(
                        interface.common.device,
                        Warning,
                        "cannot restart yet: {:?}\n",
                        error
                    );
                }
                self.delay_start();
            }
        }
        self.start_at
    }

    /// Gives the groups the present scope and partition, which keeps their order.
    fn adopt_groups(&mut self) {
        for gid in self.groups.iter_mut() {
            *gid = LinkAddress::group(*gid)
                .canonical(&self.identity.broadcast)
                .gid;
        }
        if let Some(session) = &mut self.session {
            session.note_new_groups();
        }
    }

    fn follow_port(&mut self, interface: &Interface) {
        let Ok(port) = interface.port.state() else {
            self.check_port_at = now_ms().saturating_add(RETRY_INTERVAL);
            return;
        };
        let old = core::mem::replace(&mut self.port, port);
        self.plan_port_check();
        if (old.active, old.lid) != (port.active, port.lid) {
            self.trace(if port.active { "active" } else { "inactive" }, "none");
        }
        let had_event = core::mem::take(&mut self.has_port_event);
        self.follow_identity(interface);
        if let Some(session) = self.session.as_mut().filter(|_| had_event || old != port) {
            session.follow_port(&old, &port, &interface.settings);
        }
    }

    fn plan_port_check(&mut self) {
        self.check_port_at = match (self.is_up, self.port.active) {
            (true, true) => now_ms().saturating_add(PORT_CHECK_INTERVAL),
            (true, false) => now_ms().saturating_add(INACTIVE_CHECK_INTERVAL),
            (false, _) => NEVER,
        };
    }

    /// Ends the session if the interface is no longer who it was.
    fn follow_identity(&mut self, interface: &Interface) {
        let identity = Identity::resolve(&self.wishes, &interface.port, &self.port);
        if core::mem::replace(&mut self.identity, identity) != identity {
            if self.session.is_some() {
                self.restart(interface, Fault::NewIdentity);
            }
            self.publish_identity(interface);
        }
    }

    fn publish_identity(&self, interface: &Interface) {
        if let Some((address, _)) = self.endpoint() {
            interface.settings.set_identity(address, self.pkey());
        }
    }

    fn start(&mut self, interface: &Interface) -> Result {
        // The broken one goes first, in case the adapter has no room for two.
        self.endpoint.take_if(|endpoint| !endpoint.is_usable());
        if self.endpoint.is_none() {
            self.endpoint = Some(Endpoint::new(&self.hardware, &self.port)?);
        }
        self.publish_identity(interface);
        self.adopt_groups();
        if self.identity.pkey_index().is_err() {
            return Ok(());
        }
        if self.waits_for_bond(interface) {
            self.start_at = now_ms().saturating_add(RETRY_INTERVAL);
            return Ok(());
        }
        let endpoint = self.endpoint.as_mut().ok_or(ENODEV)?;
        let session = Session::start(
            &self.hardware,
            endpoint,
            &self.port,
            &self.identity,
            &interface.link,
        );
        self.session = Some(session.inspect_err(|_| endpoint.reset(&interface.common))?);
        self.start_at = now_ms();
        Ok(())
    }

    /// A bond takes a member's address only when it chooses that member, so it must first give up
    /// one whose address has changed.
    fn waits_for_bond(&self, interface: &Interface) -> bool {
        self.ended.is_some_and(|(old, ended_at)| {
            old != interface.settings.address()
                && now_ms() < ended_at.saturating_add(BOND_PATIENCE)
                && interface.common.device.is_active_in_bond()
        })
    }

    fn stop(&mut self, interface: &Interface) {
        let Some(mut session) = self.session.take() else {
            return;
        };
        interface.settings.lower_carrier();
        self.ended = Some((session.address(), now_ms()));
        session.stop_receiving(&self.hardware, &interface.settings);
        drop(interface.link.replace(None));
        if let Some(endpoint) = &mut self.endpoint {
            session.stop(&self.hardware, &interface.settings, endpoint);
            endpoint.reset(&interface.common);
        }
    }

    /// Ends the session. Returns when the next may begin.
    fn restart(&mut self, interface: &Interface, fault: Fault) -> Millis {
        let statistics = &interface.common.statistics;
        statistics.count(Counter::Restart);
        self.trace("restart", fault.describe());
        statistics.add(Counter::TxTimeout, matches!(fault, Fault::Stall).into());
        if self.hardware.common.failure_log.allow() {
            netdev_log!(
                interface.common.device,
                Warning,
                "restarting: {}\n",
                fault.describe()
            );
        }
        if now_ms() >= self.start_at.saturating_add(STABLE_AGE) {
            self.restarts.reset();
        } else {
            self.delay_start();
        }
        self.stop(interface);
        // Only now, since the queue pair's failure may be reported before that of its cause.
        let has_lost_cq = matches!(fault, Fault::CompletionQueue)
            || (self.endpoint.as_ref()).is_some_and(|endpoint| endpoint.qp.has_lost_cq());
        statistics.add(Counter::CqError, has_lost_cq.into());
        self.start_at
    }

    fn delay_start(&mut self) {
        let delay = self.restarts.retry_at(0).min(RESTART_LIMIT);
        self.start_at = now_ms().saturating_add(delay);
    }
}
