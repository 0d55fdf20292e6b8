// SPDX-License-Identifier: GPL-2.0

//! The control path. Each interface has one worker, which runs all of its state machines and owns
//! every object that sleeps when dropped.
//!
//! This file starts and stops the interface's [`Session`], and replaces one that has failed.

mod change;
mod cm;
mod ctx;
mod hw;
mod mcast;
mod peers;
mod refill;
mod sa;
mod session;
pub(crate) mod status;
mod table;
mod tables;
mod time;
mod tuning;

pub(crate) use hw::{IbResources, Leaves, Overrides, RingMemory};
pub(crate) use mcast::GroupRow;
pub(crate) use peers::PeerRow;
pub(crate) use session::Session;

use crate::{datapath::Datapath, params, settings::Settings, shared::Events, stats::Counter};
use change::NO_CAUSE;
use core::mem;
use hw::{Identity, UdQp};
use ipoib_proto::{
    machine::restart::Schedule,
    mtu::{Mode, MtuPolicy},
    wire::{Gid, LinkAddress},
    Millis,
};
use ipoib_trace::{Change, Subject};
use kernel::{prelude::*, sync::Arc};
use net::netdev_log;
use rdma::{PortEvents, PortState};
use session::Fault;
use status::NoCarrier;
use sync_ext::{now_ms, random_u32, Notify, RcuCell};
use time::{delay_until, NEVER, RETRY_INTERVAL};

/// How often an active port's state is queried without an event, since the IB core may lose one.
const PORT_CHECK_INTERVAL: Millis = 5000;

/// How often an inactive port's state is queried. A physical link that comes up raises no event
/// until the port becomes active.
const INACTIVE_CHECK_INTERVAL: Millis = 500;

/// How often the adapter is searched without an event for a P_Key that the port lacks. That takes a
/// command for each entry of its table.
const PKEY_SEARCH_INTERVAL: Millis = 60_000;

/// How long a bond gets to notice that its active member has lost the carrier.
const BOND_PATIENCE: Millis = 5000;

/// How an interface was created. Netlink numbers the variants in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The parent interface, which the driver creates for each port.
    Port,
    /// A child made with the sysfs file `create_child`.
    Sysfs,
    /// A child made with `ip link add`.
    Netlink,
}

/// The initial configuration of a new interface.
pub(crate) struct Plan {
    pub(crate) origin: Origin,
    pub(crate) overrides: Overrides,
    /// The requested mode. An adapter without connected mode uses datagram mode regardless.
    pub(crate) mode: Mode,
    pub(crate) mtu: Option<u32>,
}

impl Plan {
    pub(crate) fn new(origin: Origin, overrides: Overrides) -> Self {
        let mode = match params::CONNECTED.get() {
            true => Mode::Connected,
            false => Mode::Datagram,
        };
        Self {
            origin,
            overrides,
            mode,
            mtu: None,
        }
    }
}

/// An interface's control path: the current session, and the state that outlives sessions. The
/// `Interface` owns it behind the control mutex, which the worker holds while it runs.
pub(crate) struct Control {
    session: Option<Session>,
    /// The UD QP. It outlives sessions, because its QPN is part of the interface's hardware
    /// address.
    ud_qp: Option<UdQp>,
    port: PortState,
    overrides: Overrides,
    identity: Identity,
    /// The multicast groups that the host listens to, in canonical form and sorted.
    groups: KVVec<Gid>,
    is_up: bool,
    /// The last session's address, and when it ended.
    ended: Option<(LinkAddress, Millis)>,
    restarts: Schedule,
    has_port_event: bool,
    check_port_at: Millis,
    search_pkey_at: Millis,
    /// The reason for having no carrier that was last logged.
    no_carrier: Option<NoCarrier>,
    events: Pin<KBox<PortEvents>>,
    is_parent: bool,
    settings: Arc<Settings>,
    /// The cell in which each session publishes its [`Datapath`] to the packet path.
    datapath: Arc<RcuCell<Datapath>>,
    ib: IbResources,
    ring_memory: RingMemory,
}

impl Control {
    pub(crate) fn new(mut ib: IbResources, plan: &Plan) -> Result<Self> {
        let (rings, overrides) = (ib.rings(), plan.overrides);
        let ring_memory;
        (ring_memory, ib.rings.rx_pending) = match params::recv_queue_size() {
            None if plan.origin == Origin::Port => RingMemory::by_default(rings.max.rx_pending),
            // A port may have hundreds of children, which must stay small.
            None => (RingMemory::default(), rings.now.rx_pending),
            Some(size) => {
                let (entries, sizes_srq) = (rings.now.rx_pending, plan.origin == Origin::Port);
                (RingMemory::default().resized(entries, sizes_srq)?, size)
            }
        };
        // Subscribe to port events before reading the port's state, so that no change is missed.
        let events = ib.watch()?;
        let port = ib.port().state()?;
        let ud_qp = UdQp::new(&ib, &port)?;
        let identity = Identity::resolve(&overrides, ib.port(), &port, None);

        let mut policy = MtuPolicy::new(ud_qp.mtu(), ib.connected_mode().mtu());
        // An adapter with no connected mode stays in datagram mode. The parent has logged why.
        let _ = policy.set_mode(plan.mode);
        if let Some(mtu) = plan.mtu {
            policy.choose(mtu.min(policy.max_mtu()));
        }
        let address = ud_qp.address(&ib, &identity);
        let settings = Settings::new(ib.shared.clone(), policy, address, identity.pkey)?;
        Ok(Self {
            session: None,
            ud_qp: Some(ud_qp),
            port,
            overrides,
            identity,
            groups: KVVec::new(),
            is_up: false,
            ended: None,
            restarts: Schedule::new(random_u32()),
            has_port_event: false,
            check_port_at: NEVER,
            search_pkey_at: 0,
            no_carrier: Some(NoCarrier::InterfaceDown),
            is_parent: plan.origin == Origin::Port,
            settings,
            datapath: Arc::new(RcuCell::empty(), GFP_KERNEL)?,
            events,
            ib,
            ring_memory,
        })
    }

    pub(crate) fn ib(&self) -> &IbResources {
        &self.ib
    }

    pub(crate) fn overrides(&self) -> Overrides {
        self.overrides
    }

    pub(crate) fn session(&self) -> Option<&Session> {
        self.session.as_ref()
    }

    pub(crate) fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    pub(crate) fn datapath(&self) -> &Arc<RcuCell<Datapath>> {
        &self.datapath
    }

    pub(crate) fn broadcast(&self) -> Gid {
        self.identity.broadcast
    }

    /// Brings the interface up, for `ndo_open`. The carrier follows once the worker has joined the
    /// broadcast group.
    pub(crate) fn open(&mut self) -> Result {
        if self.events.is_fatal() {
            return Err(EIO);
        }
        self.port = self.ib.port().state()?;
        self.follow_identity();
        self.start()?;
        self.is_up = true;
        self.update_no_carrier();
        self.plan_port_check();
        self.ib.shared.notify();
        Ok(())
    }

    /// Asks the worker to end the session ahead of `ndo_stop`, so that a parent and its children
    /// wait for the adapter to flush their QPs in parallel.
    pub(crate) fn begin_close(&mut self) {
        self.is_up = false;
        self.ib.shared.notify();
    }

    /// Takes the interface down, for `ndo_stop`. Ends the session, unless the worker already has.
    pub(crate) fn close(&mut self) {
        self.is_up = false;
        self.stop();
        self.groups = KVVec::new();
        self.update_no_carrier();
    }

    /// One run of the worker. Does all that is due, and returns how many milliseconds the worker
    /// may sleep, or `None` if it may sleep until it is woken.
    pub(crate) fn run(&mut self) -> Option<u32> {
        let next = self.advance();
        self.update_no_carrier();
        delay_until(next)
    }

    fn advance(&mut self) -> Millis {
        let events = self.ib.shared.take_events();
        if self.events.is_fatal() {
            self.stop();
            return NEVER;
        }
        if !self.is_up {
            self.stop();
        }
        self.has_port_event |= self.events.take_change();
        if self.has_port_event || now_ms() >= self.check_port_at {
            self.follow_port();
        }
        let mut retry_at = NEVER;
        match self.settings.take_groups() {
            Ok(Some(groups)) => {
                self.groups = groups;
                self.adopt_groups();
            }
            Ok(None) => {}
            Err(_) => retry_at = now_ms().saturating_add(RETRY_INTERVAL),
        }
        let due = self.run_session(events);
        due.min(self.check_port_at).min(retry_at)
    }

    /// Runs the session and ends it after a fault, or starts a session if one is due. Returns when
    /// the worker must next run.
    fn run_session(&mut self, events: Events) -> Millis {
        let has_timed_out = self.ib.shared.take_tx_timeout();
        if let Some(session) = &mut self.session {
            let outcome = match has_timed_out {
                true => Err(Fault::Stall),
                false => session.run(&self.ib, &self.settings, &self.groups, events),
            };
            return outcome.unwrap_or_else(|fault| self.restart(fault));
        }
        if !self.is_up || self.identity.pkey_index().is_err() {
            return NEVER;
        }
        if now_ms() >= self.restarts.start_at() {
            if let Err(error) = self.start() {
                if self.ib.shared.failure_log.allow() {
                    netdev_log!(
                        self.ib.shared.device,
                        Warning,
                        "cannot restart yet: {:?}\n",
                        error
                    );
                }
                self.restarts.start_failed(now_ms());
            }
        }
        self.restarts.start_at()
    }

    /// Rewrites each MGID with the current broadcast group's scope and P_Key, sorts the list, and
    /// tells the session that it has changed.
    fn adopt_groups(&mut self) {
        self.groups.retain(|gid| gid.is_multicast());
        // This is an insertion sort, because objtool warns about a panic in core's own sort.
        for end in 0..self.groups.len() {
            let unsorted = self.groups.get_mut(..=end).unwrap_or_default();
            if let Some((last, sorted)) = unsorted.split_last_mut() {
                *last = LinkAddress::group(*last)
                    .canonical(&self.identity.broadcast)
                    .gid;
                let place = sorted.partition_point(|gid| gid < last);
                unsorted
                    .get_mut(place..)
                    .unwrap_or_default()
                    .rotate_right(1);
            }
        }
        let mut previous = None;
        self.groups
            .retain(|gid| previous.replace(*gid) != Some(*gid));
        if let Some(session) = &mut self.session {
            session.note_new_groups();
        }
    }

    /// Queries the port's state, and passes any change on to the identity and the session.
    fn follow_port(&mut self) {
        let Ok(port) = self.ib.port().state() else {
            self.check_port_at = now_ms().saturating_add(RETRY_INTERVAL);
            return;
        };
        let old = mem::replace(&mut self.port, port);
        self.plan_port_check();
        if (old.active, old.lid) != (port.active, port.lid) {
            self.note(if port.active { "active" } else { "inactive" }, NO_CAUSE);
        }
        let has_changed = mem::take(&mut self.has_port_event) || old != port;
        let lacks_pkey = self.identity.pkey_index() == Err(NoCarrier::NoPkey)
            && !self.ib.port().has_cached_pkey(self.identity.pkey.get());
        if has_changed || !lacks_pkey || now_ms() >= self.search_pkey_at {
            self.search_pkey_at = now_ms().saturating_add(PKEY_SEARCH_INTERVAL);
            self.follow_identity();
        }
        if let Some(session) = self.session.as_mut().filter(|_| has_changed) {
            session.follow_port(&old, &port, &self.settings);
        }
    }

    fn plan_port_check(&mut self) {
        self.check_port_at = match (self.is_up, self.port.active) {
            (true, true) => now_ms().saturating_add(PORT_CHECK_INTERVAL),
            (true, false) => now_ms().saturating_add(INACTIVE_CHECK_INTERVAL),
            (false, _) => NEVER,
        };
    }

    /// Recomputes the interface's [`Identity`]. If that has changed, ends the session and publishes
    /// the new address.
    fn follow_identity(&mut self) {
        let identity = Identity::resolve(
            &self.overrides,
            self.ib.port(),
            &self.port,
            Some(&self.identity),
        );
        if mem::replace(&mut self.identity, identity) != identity {
            if self.session.is_some() {
                self.restart(Fault::NewIdentity);
            }
            self.publish_identity();
        }
    }

    /// Passes the current hardware address and P_Key to [`Settings`], and so to the netdev.
    fn publish_identity(&self) {
        if let Some(ud_qp) = &self.ud_qp {
            let address = ud_qp.address(&self.ib, &self.identity);
            self.settings.set_identity(address, self.identity.pkey);
        }
    }

    /// Starts a session. Returns `Ok` without starting one if the port lacks the interface's P_Key
    /// or GID, or while [`Control::waits_for_bond`] holds.
    fn start(&mut self) -> Result {
        // Destroy a broken QP before creating its replacement, in case the adapter has no room for
        // both.
        self.ud_qp.take_if(|ud_qp| !ud_qp.is_usable());
        if self.ud_qp.is_none() {
            self.ud_qp = Some(UdQp::new(&self.ib, &self.port)?);
        }
        self.publish_identity();
        self.adopt_groups();
        if self.identity.pkey_index().is_err() {
            return Ok(());
        }
        if self.waits_for_bond() {
            self.restarts
                .set_start(now_ms().saturating_add(RETRY_INTERVAL));
            return Ok(());
        }
        let ud_qp = self.ud_qp.as_mut().ok_or(ENODEV)?;
        let session = Session::start(&self.ib, ud_qp, &self.port, &self.identity, &self.datapath);
        self.session = Some(session.inspect_err(|_| ud_qp.reset(&self.ib.shared))?);
        self.restarts.set_start(now_ms());
        Ok(())
    }

    /// Whether the next session must wait for a bond to deselect this interface. A bond copies a
    /// member's address only when it makes that member active, so after a change of address it must
    /// first see the member without a carrier.
    fn waits_for_bond(&self) -> bool {
        self.ended.is_some_and(|(old, ended_at)| {
            old != self.settings.address()
                && now_ms() < ended_at.saturating_add(BOND_PATIENCE)
                && self.ib.shared.device.is_active_in_bond()
        })
    }

    /// Ends the session, if there is one, and resets the UD QP. Sleeps until the RC QPs have
    /// drained.
    fn stop(&mut self) {
        let Some(mut session) = self.session.take() else {
            return;
        };
        self.settings.lower_carrier();
        self.ended = Some((session.address(), now_ms()));
        session.stop_receiving(&self.ib, &self.settings);
        drop(self.datapath.replace(None));
        if let Some(ud_qp) = &mut self.ud_qp {
            session.stop(&self.ib, &self.settings, ud_qp);
            ud_qp.reset(&self.ib.shared);
        }
    }

    /// Ends the session because of `fault`, which is counted and logged. Returns when the next
    /// session may start.
    fn restart(&mut self, fault: Fault) -> Millis {
        let shared = self.ib.shared.clone();
        let stats = &shared.stats;
        stats.count(Counter::Restart);
        self.note("restart", fault.describe());
        stats.add(Counter::TxTimeout, matches!(fault, Fault::Stall).into());
        if self.ib.shared.failure_log.allow() {
            netdev_log!(
                self.ib.shared.device,
                Warning,
                "restarting: {}\n",
                fault.describe()
            );
        }
        self.restarts.queues_failed(now_ms());
        self.stop();
        // Check for a CQ error only after stopping, because the adapter may report a QP's failure
        // before the CQ error that caused it.
        let has_lost_cq = matches!(fault, Fault::CompletionQueue)
            || (self.ud_qp.as_ref()).is_some_and(|ud_qp| ud_qp.qp.has_lost_cq());
        stats.add(Counter::CqError, has_lost_cq.into());
        self.restarts.start_at()
    }
}

/// Reporting why there is no carrier.
impl Control {
    /// Returns the first condition for a carrier that is not met, or `None` if the carrier is on.
    fn find_no_carrier(&self) -> Option<NoCarrier> {
        Some(if self.ib.shared.device.carrier_ok() {
            return None;
        } else if self.events.is_fatal() {
            NoCarrier::AdapterFailed
        } else if !self.is_up {
            NoCarrier::InterfaceDown
        } else if !self.port.has_link {
            NoCarrier::PortDown
        } else if !self.port.active {
            NoCarrier::NoSubnetManager
        } else if let Err(reason) = self.identity.pkey_index() {
            reason
        } else {
            let session = self.session.as_ref();
            session.map_or(NoCarrier::Joining, Session::no_carrier)
        })
    }

    /// Returns why there is no carrier, and logs the reason if it has changed.
    pub(crate) fn update_no_carrier(&mut self) -> Option<NoCarrier> {
        let reason = self.find_no_carrier();
        if mem::replace(&mut self.no_carrier, reason) == reason {
            return reason;
        }
        let (shared, name) = (&self.ib.shared, reason.map_or(NO_CAUSE, NoCarrier::name));
        self.note(reason.map_or("carrier", |_| "no-carrier"), name);
        match (shared.state_log.allow(), reason) {
            (true, None) => netdev_log!(shared.device, Info, "carrier is on\n"),
            (true, Some(_)) => netdev_log!(shared.device, Info, "no carrier: {}\n", name),
            (false, _) => {}
        }
        reason
    }

    fn note(&self, event: &str, cause: &str) {
        let change = Change {
            subject: Subject::Port,
            gid: &self.identity.gid.0,
            qpn: 0,
            lid: self.port.lid,
            event,
            cause,
        };
        change::report(&change, self.ib.port(), &self.ib.shared);
    }
}
