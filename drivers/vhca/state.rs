// SPDX-License-Identifier: GPL-2.0

//! What the fabric's lock protects: the adapters, the switch and the cables between them.

use crate::{
    adapter::Adapter,
    capture::Capture,
    offload::FRAME_LEN,
    options::{parse_switch, MAX_PORTS},
    port::{Port, PortRef},
    schedule::{Schedule, Time},
    switch::{self, Heap},
    table::Table,
    violation::Record,
};
use kernel::prelude::*;
use rdma_provider::Id;
use sync_ext::RateLimit;

const SWITCH_PORTS: u8 = 254;

/// More than the switch has ports, since an adapter with leaked objects keeps its place.
const MAX_ADAPTERS: usize = 512;

pub(crate) type Switch = switch::Switch<PortRef, Kvmalloc>;

pub(crate) struct Kvmalloc;

impl Heap for Kvmalloc {
    type Table<T> = KVVec<T>;

    fn table<T: Clone>(entry: T, len: usize) -> Option<KVVec<T>> {
        KVVec::from_elem(entry, len, GFP_KERNEL).ok()
    }
}

/// What an adapter needs of the fabric while it is itself borrowed.
pub(crate) struct Shared {
    pub(crate) schedule: Schedule,
    pub(crate) violations: Record,
    pub(crate) latency_ns: Time,
    /// Some port has a limited rate.
    pub(crate) has_rates: bool,
    pub(crate) capture: Capture,
    /// Where a receiver looks at a datagram's checksums.
    pub(crate) incoming_frame: KVec<u8>,
}

pub(crate) struct State {
    pub(crate) adapters: Table<Adapter, MAX_ADAPTERS>,
    pub(crate) switch: Switch,
    pub(crate) shared: Shared,
    /// Where a sender builds a datagram that differs from what was posted.
    pub(crate) outgoing_frame: KVec<u8>,
    /// Changes whenever a route may have. Ports remember a route only within one epoch.
    pub(crate) epoch: u64,
    /// The engine is running or about to, and will see any new turn.
    pub(crate) awake: bool,
    /// The time that the engine's timer was last set for, until it has come.
    pub(crate) alarm: Option<Time>,
}

impl State {
    pub(crate) fn new(log: RateLimit) -> Result<Self> {
        Ok(Self {
            adapters: Table::new()?,
            switch: Switch::new(SWITCH_PORTS).ok_or(ENOMEM)?,
            shared: Shared {
                schedule: Schedule::new(),
                violations: Record::new(log),
                latency_ns: 0,
                has_rates: false,
                capture: Capture::default(),
                incoming_frame: KVec::from_elem(0, FRAME_LEN, GFP_KERNEL)?,
            },
            outgoing_frame: KVec::from_elem(0, FRAME_LEN, GFP_KERNEL)?,
            epoch: 1,
            awake: false,
            alarm: None,
        })
    }

    /// Calls `f`, which may change any route.
    #[inline]
    pub(crate) fn rerouting<R>(&mut self, f: impl FnOnce(&mut Self) -> R) -> R {
        let result = f(self);
        self.epoch += 1;
        result
    }

    #[inline]
    pub(crate) fn port(&self, at: PortRef) -> Option<&Port> {
        self.adapters.get(at.adapter)?.ports.get(at.index)
    }

    #[inline]
    pub(crate) fn port_mut(&mut self, at: PortRef) -> Option<&mut Port> {
        self.adapters.get_mut(at.adapter)?.ports.get_mut(at.index)
    }

    /// Takes `adapter` and gives each of its ports a socket on the switch, with the link down.
    pub(crate) fn add_adapter(&mut self, adapter: &mut Option<KBox<Adapter>>) -> Result<Id> {
        let ports = adapter.as_ref().map_or(0, |adapter| adapter.ports.len());
        if self.switch.free_sockets() < ports {
            return Err(ENOSPC);
        }
        let (id, adapter) = self.adapters.insert(adapter)?;
        adapter.id = id;
        for (index, port) in adapter.ports.iter_mut().enumerate() {
            port.socket = self.switch.plug(PortRef { adapter: id, index });
        }
        Ok(id)
    }

    /// Takes an adapter's cables out of the switch, and its queues out of the schedule.
    pub(crate) fn unplug_adapter(&mut self, id: Id) {
        for index in 0..MAX_PORTS.into() {
            let at = PortRef { adapter: id, index };
            self.set_link(at, false);
            if let Some(socket) = self.port_mut(at).and_then(|port| port.socket.take()) {
                self.switch.unplug(socket);
            }
        }
        if let Some(adapter) = self.adapters.get_mut(id) {
            for qp in adapter.qps.iter_mut() {
                self.shared.schedule.cancel(&mut qp.turn);
            }
            for moderation in adapter.cqs.iter_mut().flat_map(|cq| &mut cq.moderation) {
                self.shared.schedule.cancel(&mut moderation.turn);
            }
        }
    }

    /// Carries out a write to a port's `link`.
    pub(crate) fn set_cable(&mut self, at: PortRef, word: &str) -> Result {
        let stalled = word == "stalled";
        let up = stalled || word == "up" || (word != "down" && parse_switch(word)?);
        if up && self.adapters.get(at.adapter).ok_or(ENODEV)?.dead {
            return Err(EIO);
        }
        self.port_mut(at).ok_or(ENODEV)?.stalled = stalled;
        self.set_link(at, up);
        Ok(())
    }

    /// Carries out a write to a port's `rate_mbps`.
    pub(crate) fn set_rate(&mut self, at: PortRef, word: &str) -> Result {
        self.port_mut(at).ok_or(ENODEV)?.rate_mbps = word.parse().map_err(|_| EINVAL)?;
        let mut ports = self.adapters.iter().flat_map(|it| it.ports.iter());
        self.shared.has_rates = ports.any(|port| port.rate_mbps != 0);
        Ok(())
    }

    /// Connects or cuts a port's cable.
    pub(crate) fn set_link(&mut self, at: PortRef, up: bool) {
        if self
            .port(at)
            .is_some_and(|port| port.agent.info.is_up() != up)
        {
            self.train_link(at, up);
        }
    }

    /// Puts both ends of a cable in the state of a link that has just come up or gone down.
    pub(crate) fn train_link(&mut self, at: PortRef, up: bool) {
        let Some(port) = self.port_mut(at) else {
            return;
        };
        if let Some(socket) = port.socket {
            port.train(up);
            self.switch.train(socket, up);
            if let Some((sm_lid, trap)) = self.switch.link_trap() {
                self.send_from_switch(sm_lid, &trap);
            }
        }
    }
}
