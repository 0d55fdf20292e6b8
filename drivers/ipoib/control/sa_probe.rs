// SPDX-License-Identifier: GPL-2.0

//! Probing the subnet administrator, and logging when it stops or starts answering.

use super::ctx::WorkCtx;
use ipoib_proto::machine::sa::{Action, Event, Machine, Ticket};
use kernel::{prelude::*, sync::atomic::Relaxed};
use net::netdev_log;
use rdma::sa::{PathQuery, PathRequest};
use sync_ext::random_u32;

const PROBE_TIMEOUT_MS: u32 = 1000;

/// Finds out whether the subnet administrator (SA) works, by sending the queries that [`Machine`]
/// asks for. The session owns it, under the control mutex.
pub(super) struct SaProbe {
    machine: Machine,
    query: Option<PathQuery>,
}

impl SaProbe {
    pub(super) fn new() -> Self {
        Self {
            machine: Machine::new(random_u32()),
            query: None,
        }
    }

    pub(super) fn is_silent(&self) -> bool {
        self.machine.is_silent()
    }

    /// Asks for a probe at once, after the SA has refused a request or not answered it.
    pub(super) fn inquire(&mut self) -> Ticket {
        self.machine.inquire()
    }

    /// Whether the SA has granted the probe that `ticket` names, or `None` until that probe has
    /// ended.
    pub(super) fn verdict(&self, ticket: Ticket) -> Option<bool> {
        self.machine.verdict(ticket)
    }

    /// Schedules a probe because something that needs the SA has failed. Such probes are
    /// rate-limited.
    pub(super) fn suspect(&mut self, ctx: &WorkCtx<'_>) {
        self.machine.handle(Event::Suspected, ctx.now);
    }

    /// Records that the SA has granted a path query or a join, which shows that it works.
    pub(super) fn note_answer(&mut self, ctx: &WorkCtx<'_>) {
        self.machine.handle(Event::Heard, ctx.now);
        report(false, ctx);
    }

    /// Abandons the probe in flight after a port event, since there may be a new subnet manager.
    pub(super) fn follow_port(&mut self) {
        self.query = None;
        self.machine.handle(Event::PortChanged, 0);
    }

    /// Handles the answer to the probe, if it has come. Called at the start of a run of the worker.
    pub(super) fn take_answer(&mut self, ctx: &WorkCtx<'_>) {
        let Some(answer) = self.query.as_ref().and_then(PathQuery::take_answer) else {
            return;
        };
        let event = match answer {
            Ok(_) => Event::Granted,
            Err(EINVAL | ETIMEDOUT) => Event::Denied,
            Err(_) => Event::Unsent,
        };
        self.query = None;
        self.machine.handle(event, ctx.now);
        if event != Event::Unsent {
            report(self.is_silent(), ctx);
        }
    }

    /// Sends a probe if one is due. Called after the groups and peers have had their turn in a run
    /// of the worker. The probe is a query for the path to the subnet manager's own port.
    pub(super) fn ask(&mut self, ctx: &mut WorkCtx<'_>) {
        if !ctx.is_online {
            return;
        }
        if self.machine.handle(Event::Tick, ctx.now) == Some(Action::Probe) {
            let port = ctx.ib.port().state().ok();
            let request = port.map(|port| PathRequest::ToLid(port.gid, port.sm_lid));
            self.query = request.and_then(|request| ctx.ask(request, PROBE_TIMEOUT_MS));
            if self.query.is_none() {
                self.machine.handle(Event::Unsent, ctx.now);
            }
        }
        ctx.wake_at(self.machine.deadline());
    }
}

/// Logs that the SA has stopped or resumed answering, once for all of the port's interfaces.
fn report(is_silent: bool, ctx: &WorkCtx<'_>) {
    let log = &ctx.datapath.shared.sa_log;
    if ctx.ib.is_sa_silent.xchg(is_silent, Relaxed) == is_silent || !log.allow() {
        return;
    }
    let device = &ctx.datapath.shared.device;
    match is_silent {
        true => netdev_log!(
            device,
            Warning,
            "the subnet manager does not answer, so new peers and groups cannot be reached\n"
        ),
        false => netdev_log!(device, Info, "the subnet manager answers again\n"),
    }
}
