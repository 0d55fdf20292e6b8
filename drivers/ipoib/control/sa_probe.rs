// SPDX-License-Identifier: GPL-2.0

//! Probing the subnet administrator, and logging when it stops or starts answering.

use super::pass::Pass;
use ipoib_proto::machine::sa::{Action, Event, Machine, Ticket};
use kernel::{prelude::*, sync::atomic::Relaxed};
use net::netdev_log;
use rdma::sa::{PathQuery, PathRequest};
use sync_ext::random_u32;

const PROBE_TIMEOUT_MS: u32 = 1000;

/// Carries out [`Machine`]'s actions for one session, under the control mutex.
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

    pub(super) fn inquire(&mut self) -> Ticket {
        self.machine.inquire()
    }

    pub(super) fn verdict(&self, ticket: Ticket) -> Option<bool> {
        self.machine.verdict(ticket)
    }

    /// Has it probe soon, unless it has just done so.
    pub(super) fn suspect(&mut self, pass: &Pass<'_>) {
        self.machine.handle(Event::Suspected, pass.now);
    }

    /// Takes the news that a path query or a join was granted.
    pub(super) fn note_answer(&mut self, pass: &Pass<'_>) {
        self.machine.handle(Event::Heard, pass.now);
        report(false, pass);
    }

    pub(super) fn follow_port(&mut self) {
        self.query = None;
        self.machine.handle(Event::PortChanged, 0);
    }

    /// Begins a pass.
    pub(super) fn take_answer(&mut self, pass: &Pass<'_>) {
        let Some(answer) = self.query.as_ref().and_then(PathQuery::take_answer) else {
            return;
        };
        let event = match answer {
            Ok(_) => Event::Granted,
            Err(EINVAL | ETIMEDOUT) => Event::Denied,
            Err(_) => Event::Unsent,
        };
        self.query = None;
        self.machine.handle(event, pass.now);
        if event != Event::Unsent {
            report(self.is_silent(), pass);
        }
    }

    /// Ends a pass. The probe asks for the path to the subnet manager's own port.
    pub(super) fn ask(&mut self, pass: &mut Pass<'_>) {
        if !pass.is_online {
            return;
        }
        if self.machine.handle(Event::Tick, pass.now) == Some(Action::Probe) {
            let port = pass.hardware.port().state().ok();
            let request = port.map(|port| PathRequest::ToLid(port.gid, port.manager_lid));
            self.query = request.and_then(|request| pass.ask(request, PROBE_TIMEOUT_MS));
            if self.query.is_none() {
                self.machine.handle(Event::Unsent, pass.now);
            }
        }
        pass.wake_at(self.machine.deadline());
    }
}

/// Logs a change, once for all of the port's interfaces.
fn report(is_silent: bool, pass: &Pass<'_>) {
    let log = &pass.link.common.state_log;
    if pass.hardware.is_sa_silent.xchg(is_silent, Relaxed) == is_silent || !log.allow() {
        return;
    }
    let device = &pass.link.common.device;
    match is_silent {
        true => netdev_log!(
            device,
            Warning,
            "the subnet manager does not answer, so new peers and groups cannot be reached\n"
        ),
        false => netdev_log!(device, Info, "the subnet manager answers again\n"),
    }
}
