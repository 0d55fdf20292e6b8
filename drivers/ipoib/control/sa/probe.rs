// SPDX-License-Identifier: GPL-2.0

//! Probing the subnet administrator.

use super::SaCtx;
use ipoib_proto::{
    machine::sa::{Action, Event, Machine},
    Millis,
};
use kernel::prelude::*;
use rdma::sa::{PathQuery, PathRequest};
use sync_ext::random_u32;

const PROBE_TIMEOUT_MS: u32 = 1000;

/// Finds out whether the subnet administrator (SA) works, by sending the queries that [`Machine`]
/// asks for. The port's `State` owns it, under the SA mutex.
pub(super) struct SaProbe {
    pub(super) machine: Machine,
    query: Option<PathQuery>,
}

impl SaProbe {
    pub(super) fn new() -> Self {
        Self {
            machine: Machine::new(random_u32()),
            query: None,
        }
    }

    /// Abandons the probe in flight after a port event, since there may be a new subnet manager.
    pub(super) fn follow_port(&mut self) {
        self.query = None;
        self.machine.handle(Event::PortChanged, 0);
    }

    /// Handles the answer to the probe, if it has come. Returns how the probe has ended.
    pub(super) fn take_answer(&mut self, now: Millis) -> Option<Event> {
        let event = match self.query.as_ref()?.take_answer()? {
            Ok(_) => Event::Granted,
            Err(EINVAL | ETIMEDOUT) => Event::Denied,
            Err(_) => Event::Unsent,
        };
        self.query = None;
        self.machine.handle(event, now);
        Some(event)
    }

    /// Sends a probe if one is due. The probe is a query for the path to the subnet manager's own
    /// port. Returns false if it has failed at once.
    pub(super) fn ask(&mut self, ctx: &SaCtx<'_>) -> bool {
        if self.machine.handle(Event::Tick, ctx.now) != Some(Action::Probe) {
            return true;
        }
        let port = ctx.port.state().ok();
        let request = port.map(|port| PathRequest::ToLid(port.gid, port.sm_lid));
        self.query = request.and_then(|request| ctx.ask(request, PROBE_TIMEOUT_MS));
        if self.query.is_none() {
            self.machine.handle(Event::Unsent, ctx.now);
        }
        self.query.is_some()
    }
}
