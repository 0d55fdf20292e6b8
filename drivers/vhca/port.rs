// SPDX-License-Identifier: GPL-2.0

//! An adapter's port, and its subnet management agent.

use crate::{
    counters::PortCounters,
    faults::{Action, Kind, PortFaults},
    options::Options,
    port_info::{PortState, MTU_4096, SPEED_QDR, WIDTH_4X},
    rate::Link,
    smp::{self, attribute, Data, Node, Query, Rejection, DATA_LEN},
    state::State,
    wire::{Header, Route, MAX_MESSAGE},
};
use kernel::{fmt, prelude::*, str::Formatter};
use rdma_provider::{Id, Mad, PortAttrs, PortEvent, PortEvents, Received};
use subnet::agent::{Agent, Change};

/// A port anywhere on the fabric.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct PortRef {
    pub(crate) adapter: Id,
    /// One less than the port's number.
    pub(crate) index: usize,
}

pub(crate) struct Port {
    number: u8,
    pub(crate) agent: Agent,
    /// The switch's port at the other end of the cable.
    pub(crate) socket: Option<u8>,
    pub(crate) last_route: Route,
    /// QP0 and QP1.
    pub(crate) management_qps: [Option<Id>; 2],
    pub(crate) counters: PortCounters,
    pub(crate) faults: PortFaults,
    /// Only SMPs pass, and nobody is told.
    pub(crate) stalled: bool,
    /// The rate of each direction of its link, or 0 for no limit.
    pub(crate) rate_mbps: u32,
    pub(crate) outgoing: Link,
    pub(crate) incoming: Link,
    pub(crate) events: PortEvents,
}

impl Port {
    pub(crate) fn new(number: u8, options: &Options, events: PortEvents) -> Self {
        Self {
            number,
            agent: Agent::new(options.guid(number), options.guids),
            socket: None,
            last_route: Route::default(),
            management_qps: [None; 2],
            counters: PortCounters::default(),
            faults: PortFaults::new(),
            stalled: false,
            rate_mbps: 0,
            outgoing: Link::default(),
            incoming: Link::default(),
            events,
        }
    }

    #[inline]
    pub(crate) fn carries_data(&self) -> bool {
        self.agent.info.has_reached(PortState::Armed) && !self.stalled
    }

    /// What any receive completion on this port says of a message.
    #[inline(always)]
    pub(crate) fn received(&self, header: &Header) -> Received {
        Received {
            slid: header.slid,
            sl: header.sl,
            dlid_path_bits: (header.dlid & self.agent.info.path_mask()) as u8,
            port_num: self.number,
            ..Received::default()
        }
    }

    /// Gives `f` the agent, and the means to tell the host of a change.
    fn change<R>(&mut self, f: impl FnOnce(&mut Agent, &mut dyn FnMut(Change)) -> R) -> R {
        f(&mut self.agent, &mut |change| {
            if !self.faults.strikes(Action::Drop, Kind::PortEvent) {
                self.events.dispatch(self.number, event_for(change));
            }
        })
    }

    pub(crate) fn train(&mut self, up: bool) {
        self.change(|agent, report| agent.train(up, report));
    }

    pub(crate) fn attrs(&self) -> PortAttrs {
        let info = &self.agent.info;
        PortAttrs {
            state: info.state(),
            phys_state: info.physical_state(),
            lid: info.lid(),
            lmc: info.lmc(),
            sm_lid: info.sm_lid(),
            sm_sl: info.sm_sl(),
            subnet_timeout: info.subnet_timeout(),
            port_cap_flags: info.capabilities(),
            max_mtu: MTU_4096,
            active_mtu: info.active_mtu(),
            active_width: WIDTH_4X,
            active_speed: SPEED_QDR,
            max_msg_sz: MAX_MESSAGE,
        }
    }
}

fn event_for(change: Change) -> PortEvent {
    match change {
        Change::Active => PortEvent::Active,
        Change::Down => PortEvent::Error,
        Change::Lid => PortEvent::Lid,
        Change::Pkey => PortEvent::Pkey,
        Change::Gid => PortEvent::Gid,
        Change::Sm => PortEvent::Sm,
        Change::Reregister => PortEvent::Reregister,
    }
}

impl State {
    /// The reply of an adapter's agent to a request that came in by port `at`.
    pub(crate) fn ask_adapter(&mut self, at: PortRef, request: &Mad) -> Option<Mad> {
        smp::respond(request, |query| self.answer_for_adapter(at, query))
    }

    pub(crate) fn answer_for_adapter(
        &mut self,
        at: PortRef,
        query: &Query<'_>,
    ) -> Result<Data, Rejection> {
        let invalid = Rejection::InvalidValue;
        let adapter = self.adapters.get_mut(at.adapter).ok_or(invalid)?;
        let port = adapter.ports.get_mut(at.index).ok_or(invalid)?;
        let local = port.number;
        match query.attribute {
            attribute::PKEY_TABLE => port.change(|agent, report| agent.answer_pkeys(query, report)),
            attribute::GUID_INFO => port.change(|agent, report| agent.answer_guids(query, report)),
            attribute::PORT_INFO => {
                let subject = match query.modifier & 0xff {
                    0 => at,
                    number => PortRef {
                        index: number as usize - 1,
                        ..at
                    },
                };
                if let Some(new) = query.set {
                    let port = self.port_mut(subject).ok_or(invalid)?;
                    if port.change(|agent, report| agent.set_info(new, report))? {
                        self.train_link(subject, true);
                    }
                }
                Ok(self.port(subject).ok_or(invalid)?.agent.info.get(local))
            }
            _ => {
                let mut description = [0; DATA_LEN];
                let mut text = Formatter::new(&mut description);
                fmt::Write::write_fmt(&mut text, fmt!("vhca{}", adapter.options.number))
                    .map_err(|_| invalid)?;
                Node {
                    is_switch: false,
                    ports: adapter.options.ports,
                    guid: adapter.options.guid(0),
                    description: &description,
                }
                .answer(query, local, port.agent.guid())
            }
        }
    }
}
