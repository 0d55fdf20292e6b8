// SPDX-License-Identifier: GPL-2.0

//! Carrying a message from one port to another.

use crate::{
    adapter::Adapter,
    capture::Message,
    faults::{Action, Kind},
    port::PortRef,
    port_info::PortState,
    receive::Answer,
    smp::{self, Hop},
    state::{Shared, State},
    switch::MANAGEMENT_SOCKET,
};
use rdma_provider::{Gid, GlobalRoute, Id, Mad, Payload, GRH_LEN};
use subnet::header::{self, PERMISSIVE_LID};

pub(crate) use subnet::header::{packets, Header};

pub(crate) const MAX_MESSAGE: u32 = 1 << 31;

/// The global route header of a datagram with `len` bytes of payload.
pub(crate) fn grh(route: &GlobalRoute, sgid: &Gid, len: usize) -> [u8; GRH_LEN] {
    header::GlobalRoute {
        dgid: route.dgid,
        sgid_index: route.sgid_index,
        flow_label: route.flow_label,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
    }
    .header(sgid, len)
}

/// A route that was found from a port. The default is of no epoch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Route {
    epoch: u64,
    dlid: u16,
    to: PortRef,
}

impl Route {
    #[inline(always)]
    fn recall(&self, epoch: u64, dlid: u16) -> Option<PortRef> {
        (self.epoch == epoch && self.dlid == dlid).then_some(self.to)
    }
}

impl State {
    /// Like [`State::route`], given the `last` route from that port.
    #[inline(always)]
    fn route_again(&mut self, from: PortRef, last: Route, dlid: u16) -> Option<PortRef> {
        (last.recall(self.epoch, dlid)).or_else(|| self.remember_route(from, dlid))
    }

    #[inline(never)]
    fn remember_route(&mut self, from: PortRef, dlid: u16) -> Option<PortRef> {
        let (epoch, to) = (self.epoch, self.route(from, dlid)?);
        self.port_mut(from)?.last_route = Route { epoch, dlid, to };
        Some(to)
    }

    /// The port that unicast data for `dlid` reaches.
    pub(crate) fn route(&self, from: PortRef, dlid: u16) -> Option<PortRef> {
        let port = self.port(from).filter(|port| port.carries_data())?;
        if port.agent.info.has_lid(dlid) {
            return Some(from);
        }
        let to = self.switch.forward(port.socket?, dlid)?;
        let port = self.port(to)?;
        (port.carries_data() && port.agent.info.has_lid(dlid)).then_some(to)
    }

    #[cold]
    fn no_route(&mut self, from: PortRef) {
        if let Some(port) = self.port_mut(from) {
            port.counters.drop_no_route += 1;
        }
    }

    fn arrive(&mut self, to: PortRef, header: &Header, payload: &Payload<'_>) {
        self.shared.capture.see_datagram(header, payload);
        let adapter = self.adapters.get_mut(to.adapter);
        if let Some(adapter) = adapter.filter(|it| header.dest_qpn != 0 || !it.is_leaving) {
            adapter.receive_datagram(&mut self.shared, to.index, header.dest_qpn, header, payload);
        }
    }

    pub(crate) fn carry_datagram(&mut self, from: PortRef, header: &Header, payload: &Payload<'_>) {
        let last = self.port(from).map(|port| port.last_route);
        match self.route_again(from, last.unwrap_or_default(), header.dlid) {
            Some(to) => self.arrive(to, header, payload),
            None => self.no_route(from),
        }
    }

    /// `deaf` is a queue pair of the sending adapter that gets no copy.
    pub(crate) fn carry_multicast(
        &mut self,
        from: PortRef,
        deaf: Option<Id>,
        header: &Header,
        payload: &Payload<'_>,
    ) {
        let port = self.port(from).filter(|port| port.carries_data());
        let Some(socket) = port.and_then(|port| port.socket) else {
            return self.no_route(from);
        };
        self.shared.capture.see_datagram(header, payload);
        // The switch never sends a packet back, so the adapter makes its own copies.
        self.arrive_multicast(from, deaf, header, payload);
        for out in self.switch.members(socket, header.dlid) {
            if let Some(to) = self.switch.peer(out, PortState::Armed) {
                self.arrive_multicast(to, None, header, payload);
            }
        }
    }

    fn arrive_multicast(
        &mut self,
        to: PortRef,
        deaf: Option<Id>,
        header: &Header,
        payload: &Payload<'_>,
    ) {
        let ready = self.port(to).is_some_and(|port| port.carries_data());
        if let Some(adapter) = self.adapters.get_mut(to.adapter).filter(|_| ready) {
            adapter.receive_multicast(&mut self.shared, to.index, deaf, header, payload);
        }
    }

    /// Has a message `arrive` at a port, and returns the answer unless either of them is lost.
    #[inline(always)]
    pub(crate) fn carry_connected(
        &mut self,
        from: PortRef,
        last: Route,
        header: &Header,
        message: Message<'_>,
        packets: u32,
        arrive: impl FnOnce(&mut Adapter, &mut Shared, usize, &Header, u32) -> Option<Answer>,
    ) -> Option<Answer> {
        let Some(to) = self.route_again(from, last, header.dlid) else {
            self.no_route(from);
            return None;
        };
        let adapter = self.adapters.get_mut(to.adapter)?;
        let answer = arrive(adapter, &mut self.shared, to.index, header, packets);
        let port = adapter.ports.get_mut(to.index)?;
        let last = port.last_route;
        let returns = answer.is_some()
            && !port.faults.strikes(Action::Drop, Kind::Ack)
            && self.route_again(to, last, header.slid) == Some(from);
        let answer = answer.filter(|_| returns);
        if self.shared.capture.is_on() {
            self.save_exchange((from, to), header, message, answer);
        }
        answer
    }

    pub(crate) fn carry_mad(&mut self, from: PortRef, header: &Header, mad: &Mad) {
        match header.src_qpn {
            0 => self.rerouting(|this| this.carry_smp(from, header, &mut mad.clone())),
            _ => self.carry_datagram(from, header, &mad[..].into()),
        }
    }

    /// Subnet management packets cross any link that is up, configured or not.
    fn carry_smp(&mut self, from: PortRef, header: &Header, smp: &mut Mad) {
        let carried = if smp::is_directed(smp) {
            self.carry_directed(from, smp)
        } else {
            self.carry_lid_routed(from, header, smp)
        };
        if carried.is_none() {
            self.no_route(from);
        }
    }

    fn live_socket(&self, from: PortRef) -> Option<u8> {
        self.port(from)
            .filter(|port| port.agent.info.is_up())?
            .socket
    }

    fn carry_directed(&mut self, from: PortRef, smp: &mut Mad) -> Option<()> {
        let socket = self.live_socket(from)?;
        let header = Header::smp(PERMISSIVE_LID, PERMISSIVE_LID);
        match smp::cross_switch(smp, socket)? {
            Hop::Out(out) => {
                let to = self.switch.peer(out, PortState::Init)?;
                self.arrive(to, &header, &smp[..].into());
            }
            Hop::Arrived => {
                if let Some(reply) = self.ask_switch(socket, &header, smp) {
                    self.arrive(from, &header, &reply[..].into());
                }
            }
        }
        Some(())
    }

    fn carry_lid_routed(&mut self, from: PortRef, header: &Header, smp: &Mad) -> Option<()> {
        if self.port(from)?.agent.info.has_lid(header.dlid) {
            self.arrive(from, header, &smp[..].into());
            return Some(());
        }
        let socket = self.live_socket(from)?;
        let out = self.switch.socket_for(header.dlid)?;
        if out != MANAGEMENT_SOCKET {
            let to = self.switch.peer(out, PortState::Init)?;
            self.arrive(to, header, &smp[..].into());
        } else if let Some(reply) = self.ask_switch(socket, header, smp) {
            self.send_from_switch(header.slid, &reply);
        }
        Some(())
    }

    fn ask_switch(&mut self, socket: u8, header: &Header, request: &Mad) -> Option<Mad> {
        (self.shared.capture).see_datagram(header, &request[..].into());
        let mut retrain = None;
        let reply = smp::respond(request, |query| {
            self.switch.answer(socket, query, &mut retrain)
        });
        if let Some(at) = retrain {
            self.train_link(at, true);
        }
        reply
    }

    /// Sends a LID-routed SMP from the switch's own agent.
    pub(crate) fn send_from_switch(&mut self, dlid: u16, smp: &Mad) {
        let out = self.switch.socket_for(dlid);
        if let Some(to) = out.and_then(|out| self.switch.peer(out, PortState::Init)) {
            self.arrive(to, &Header::smp(self.switch.lid(), dlid), &smp[..].into());
        }
    }
}
