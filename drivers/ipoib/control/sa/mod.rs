// SPDX-License-Identifier: GPL-2.0

//! What a port's interfaces share in dealing with the subnet administrator (SA): the path records,
//! and the knowledge of whether the SA works.
//!
//! The queries have a worker of their own, because any one interface may go down while the others
//! still wait for an answer.

mod paths;
mod probe;

pub(super) use paths::{PathKey, PathView};

use super::{
    change::{self, NO_CAUSE},
    status::{Cap, SaStatus},
    time::{delay_until, RETRY_INTERVAL},
};
use crate::shared::Shared;
use core::mem;
use ipoib_proto::{
    machine::{
        record,
        sa::{Event, Ticket},
        validity,
    },
    wire::Gid,
    Millis,
};
use ipoib_trace::{Change, Subject};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use net::netdev_log;
use paths::Paths;
use probe::SaProbe;
use rdma::{
    sa::{Client, PathQuery, PathRequest},
    Port, PortEvents, PortState,
};
use sync_ext::{now_ms, Job, Notify, Worker};

/// How long path queries wait after a port event for a join to show that the SA answers.
const EVENT_PAUSE: Millis = 300;

/// What one run of the SA's worker needs in order to send queries.
struct SaCtx<'a> {
    now: Millis,
    client: &'a Client,
    port: &'a Port,
    worker: &'a Arc<Worker>,
}

impl SaCtx<'_> {
    /// Sends a path record query. Returns `None` if the query could not be sent.
    fn ask(&self, request: PathRequest, timeout_ms: u32) -> Option<PathQuery> {
        PathQuery::new(
            self.client,
            self.port,
            request,
            timeout_ms,
            self.worker.clone(),
        )
        .ok()
    }
}

/// What the SA mutex guards.
struct State {
    /// The interfaces that are up.
    users: KVVec<Arc<Shared>>,
    probe: SaProbe,
    paths: Paths,
    /// The port's state when it was last queried, unless it must be queried again.
    port: Option<PortState>,
    is_port_stale: bool,
    paused_until: Millis,
    /// Whether the last log message about the SA said that it does not answer.
    was_silent: bool,
}

impl State {
    fn notify_users(&self) {
        self.users.iter().for_each(|user| user.notify());
    }

    /// Queries the port. After an event or a change, routes may have changed too.
    fn follow_port(&mut self, had_event: bool, ctx: &SaCtx<'_>) {
        let new = ctx.port.state().ok();
        self.is_port_stale = new.is_none();
        let old = mem::replace(&mut self.port, new);
        if !had_event && (old.is_none() || old == new) {
            return;
        }
        let moved = new.filter(|new| old.is_some_and(|old| old.lid != new.lid));
        self.probe.follow_port();
        self.paths.doubt_all(moved.is_some(), ctx.now);
        if let Some(port) = moved {
            self.paths.claim_lid(port.lid, Gid(port.gid), ctx.now);
        }
        self.paused_until = ctx.now.saturating_add(EVENT_PAUSE);
        self.notify_users();
    }

    /// Reports that the SA has stopped or resumed answering, and has all records looked at again.
    fn follow_silence(&mut self, port: &Port) {
        let is_silent = self.probe.machine.is_silent();
        if mem::replace(&mut self.was_silent, is_silent) == is_silent {
            return;
        }
        self.paths.table.visit_all_by(0);
        let change = Change {
            subject: Subject::Port,
            gid: &self.port.map(|state| state.gid).unwrap_or_default(),
            qpn: 0,
            lid: self.port.map_or(0, |state| state.lid),
            event: if is_silent { "sm-silent" } else { "sm-answers" },
            cause: NO_CAUSE,
        };
        self.users
            .iter()
            .for_each(|user| change::report(&change, port, user));
        match (
            self.users.first().filter(|user| user.sa_log.allow()),
            is_silent,
        ) {
            (None, _) => {}
            (Some(user), true) => netdev_log!(
                user.device,
                Warning,
                "the subnet manager does not answer, so new peers and groups cannot be reached\n"
            ),
            (Some(user), false) => {
                netdev_log!(user.device, Info, "the subnet manager answers again\n")
            }
        }
    }
}

/// The job of the SA's worker. [`PortSa`] and the worker share it. `state` is the SA mutex, which
/// nests inside the control mutexes.
#[pin_data]
struct SaJob {
    #[pin]
    state: Mutex<State>,
    #[pin]
    events: PortEvents,
    client: Arc<Client>,
    port: Port,
    worker: Arc<Worker>,
}

impl Job for SaJob {
    fn run(&self) -> Option<u32> {
        let (state, now) = (&mut *self.state.lock(), now_ms());
        let had_event = self.events.take_change();
        state.users.first()?;
        let ctx = SaCtx {
            now,
            client: &self.client,
            port: &self.port,
            worker: &self.worker,
        };
        if had_event || state.is_port_stale {
            state.follow_port(had_event, &ctx);
        }
        let (was_silent, verdict) = (
            state.probe.machine.is_silent(),
            state.probe.take_answer(now),
        );
        state.paths.take_answers(&mut state.probe, now);
        let has_evidence = matches!(verdict, Some(Event::Granted | Event::Denied));
        if has_evidence || was_silent {
            state.follow_silence(&self.port);
        }
        state.paths.visit_due(state.probe.machine.is_silent(), now);

        let is_online = state.port.is_some_and(|port| port.active);
        let is_paused = now < state.paused_until;
        if is_online && !is_paused {
            state.paths.ask(&ctx);
        }
        let is_unsent = is_online && !state.probe.ask(&ctx);
        if verdict.is_some() || is_unsent {
            // Groups wait for the probe's verdict too.
            state.notify_users();
        }
        let deadlines = [
            state.paths.table.deadline(),
            state.probe.machine.deadline().filter(|_| is_online),
            is_paused.then_some(state.paused_until),
            is_unsent.then_some(now),
            (state.is_port_stale).then_some(now.saturating_add(RETRY_INTERVAL)),
        ];
        delay_until(deadlines.into_iter().flatten().min()?)
    }
}

/// Owns a port's SA worker. The port's interfaces share it.
pub(super) struct PortSa(Arc<SaJob>);

impl PortSa {
    pub(super) fn new(client: Arc<Client>, port: Port) -> Result<Arc<Self>> {
        let worker = Worker::new(c"ipoib_rs_sa")?;
        let state = State {
            users: KVVec::new(),
            probe: SaProbe::new(),
            paths: Paths::new(),
            port: None,
            is_port_stale: true,
            paused_until: 0,
            was_silent: false,
        };
        let job = pin_init!(SaJob {
            state <- new_mutex!(state),
            events <- PortEvents::new(port.clone(), worker.clone()),
            client,
            port,
            worker,
        });
        let this = Arc::new(Self(Arc::pin_init(job, GFP_KERNEL)?), GFP_KERNEL)?;
        this.0.worker.start(this.0.clone());
        Ok(this)
    }

    /// Calls `change` under the SA mutex, and wakes the worker.
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let result = change(&mut self.0.state.lock());
        self.0.worker.wake();
        result
    }
}

impl Drop for PortSa {
    fn drop(&mut self) {
        self.0.worker.stop();
    }
}

/// One interface's use of the SA. The session owns it, and its methods take the SA mutex. The path
/// records are forgotten when the port's last one is dropped.
pub(super) struct SaRef {
    port: Arc<PortSa>,
    user: Arc<Shared>,
}

impl SaRef {
    pub(super) fn new(port: &Arc<PortSa>, user: &Arc<Shared>) -> Result<Self> {
        port.change(|state| {
            state.is_port_stale = true;
            state.users.push(user.clone(), GFP_KERNEL)
        })?;
        let (port, user) = (port.clone(), user.clone());
        Ok(Self { port, user })
    }

    pub(super) fn is_silent(&self) -> bool {
        self.port.0.state.lock().probe.machine.is_silent()
    }

    /// What is known of the SA. If that is older than `max_age`, a probe is sent.
    pub(super) fn status(&self, max_age: Option<Millis>) -> SaStatus {
        let machine = &mut self.port.0.state.lock().probe.machine;
        max_age.inspect(|&age| machine.check(age, now_ms()));
        let (is_silent, is_probing) = (machine.is_silent(), machine.is_checking());
        if is_probing {
            self.port.0.worker.wake();
        }
        SaStatus {
            is_silent,
            is_probing,
        }
    }

    pub(super) fn caps(&self) -> [Cap; 2] {
        self.port.0.state.lock().paths.caps()
    }

    /// Asks for a probe at once, after the SA has refused a request or not answered it.
    pub(super) fn inquire(&self) -> Ticket {
        self.port.change(|state| state.probe.machine.inquire())
    }

    /// Whether the SA has granted the probe that `ticket` names, or `None` until that probe has
    /// ended.
    pub(super) fn verdict(&self, ticket: Ticket) -> Option<bool> {
        self.port.0.state.lock().probe.machine.verdict(ticket)
    }

    /// Schedules a probe because something that needs the SA has failed. Such probes are
    /// rate-limited.
    pub(super) fn suspect(&self, now: Millis) {
        self.port
            .change(|state| state.probe.machine.handle(Event::Suspected, now));
    }

    /// Records that the SA has granted a join, which shows that it works.
    pub(super) fn note_answer(&self, now: Millis) {
        self.port.change(|state| {
            state.probe.machine.handle(Event::Heard, now);
            state.follow_silence(&self.port.0.port);
            state.paused_until = 0;
        });
    }

    /// Has the port's state queried, since the interface has seen it change and the IB core may
    /// have lost the event.
    pub(super) fn check_port(&self) {
        self.port.change(|state| state.is_port_stale = true);
    }

    /// Reports that a REQ from `owner` has come from `lid`; see [`Paths::question_lid`].
    pub(super) fn question_lid(&self, lid: u32, owner: Gid, now: Millis) {
        self.port
            .change(|state| state.paths.question_lid(lid, owner, now));
    }

    /// Starts to use the path for `key`, and has it queried if there is no record. `user` is told
    /// of each change. Also returns the path's state, and whether it had no other user.
    pub(super) fn path(
        &self,
        key: PathKey,
        traffic_class: u8,
        user: Arc<dyn Notify>,
    ) -> Result<(PathRef, PathView, bool)> {
        let (number, view, was_idle) = self.port.change(|state| {
            let (number, was_idle) = state.paths.add_user(key, user.clone())?;
            let entry = state.paths.table.get_mut(number).ok_or(ENOENT)?;
            Ok::<_, Error>((number, entry.view(traffic_class), was_idle))
        })?;
        let port = self.port.clone();
        Ok((PathRef { port, number, user }, view, was_idle))
    }
}

impl Drop for SaRef {
    fn drop(&mut self) {
        let mut state = self.port.0.state.lock();
        state.users.retain(|user| !Arc::ptr_eq(user, &self.user));
        if state.users.is_empty() {
            (state.probe, state.paths) = (SaProbe::new(), Paths::new());
            (state.port, state.paused_until) = (None, 0);
        }
    }
}

/// One peer's use of a path record. The peer owns it, and drops it before the session's [`SaRef`].
/// Its methods take the SA mutex.
pub(super) struct PathRef {
    port: Arc<PortSa>,
    number: usize,
    user: Arc<dyn Notify>,
}

impl PathRef {
    /// The path's present state. Later queries will use `traffic_class`.
    pub(super) fn view(&self, traffic_class: u8) -> Option<PathView> {
        let mut state = self.port.0.state.lock();
        Some(state.paths.table.get_mut(self.number)?.view(traffic_class))
    }

    /// Has the worker look at the path if `change` returns true.
    fn change(&self, change: impl FnOnce(&mut record::Machine) -> bool) {
        let table = &mut self.port.0.state.lock().paths.table;
        if (table.get_mut(self.number)).is_some_and(|entry| change(&mut entry.machine)) {
            table.visit_by(self.number, 0);
            self.port.0.worker.wake();
        }
    }

    /// Schedules a new query. The current record stays in use meanwhile.
    pub(super) fn refresh(&self, now: Millis) {
        self.change(|machine| {
            machine.refresh(now);
            true
        });
    }

    /// Stops all use of the record until the SA has given it again.
    pub(super) fn discard(&self, now: Millis) {
        let event = validity::Event::Disputed;
        self.port
            .change(|state| state.paths.doubt(self.number, event, 0, now));
    }

    /// Reports that packets wait for the path.
    pub(super) fn hurry(&self, now: Millis) {
        self.change(|machine| machine.hurry(now));
    }
}

impl Drop for PathRef {
    fn drop(&mut self) {
        self.port
            .change(|state| state.paths.remove_user(self.number, &self.user));
    }
}
