// SPDX-License-Identifier: GPL-2.0

//! Links, and the way of management datagrams. A card's firmware answers the SMPs that are for its
//! agent, so a subnet manager can configure a port before its driver is ready.

use super::{port::HeldMad, Count, Fabric, PortRef};
use subnet::{
    faults::{Action, Kind, Named, SA_REPLIES},
    header::{Header, PERMISSIVE_LID},
    port_info::PortState,
    smp::{self, Hop},
    switch::MANAGEMENT_SOCKET,
    Mad, MAD_LEN,
};

impl Fabric {
    /// Puts both ends of a cable in the state of a link that has just come up or gone down.
    pub(super) fn train(&mut self, at: PortRef, up: bool) {
        self.adapters[at.0]
            .hca
            .change(at.1, |agent, report| agent.train(up, report));
        let port = self.port(at);
        (port.is_trained, port.wants_training) = (up, false);
        let socket = port.socket;
        self.switch.train(socket, up);
        if let Some((sm_lid, trap)) = self.switch.link_trap() {
            self.send_from_switch(sm_lid, &trap);
        }
    }

    /// Carries out `KIND [COUNT] [after SKIP]`, and lets go of what is held no longer.
    pub fn set_fault(&mut self, at: PortRef, action: Action, words: &str) -> Option<()> {
        let stopped = self.port(at).rules(action).set(words)?;
        if let Action::Hold = action {
            let held = std::mem::take(&mut self.port(at).held).into_iter();
            let (released, kept): (Vec<_>, _) = held.partition(|held| held.kind.is_in(stopped));
            self.port(at).held = kept;
            released
                .iter()
                .for_each(|it| self.carry_mad(it.from, &it.header, &it.mad));
            let hca = &mut self.adapters[at.0].hca;
            hca.awake.extend(hca.qps.keys());
        }
        Some(())
    }

    /// Counts a MAD that leaves QP0 or QP1, and carries it as the faults allow.
    pub(super) fn send_mad(&mut self, from: PortRef, header: &Header, bytes: &[u8]) {
        let mut mad = [0; MAD_LEN];
        mad.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        self.port(from)
            .count_message(Count::MadTxPackets, bytes.len());
        let Some(kind) = Kind::of_mad(header, &mad) else {
            return self.carry_mad(from, header, &mad);
        };
        self.port(from).sent_mads.count(kind);
        // A test wants one host's replies, wherever the SA is.
        let owner = kind
            .is_in(SA_REPLIES)
            .then(|| self.route(from, header.dlid));
        let port = self.port(owner.flatten().unwrap_or(from));
        port.rules(Action::Fail).alter(kind, &mut mad);
        if port.strikes(Action::Drop, kind) {
            return;
        }
        if port.strikes(Action::Hold, kind) {
            return port.held.push(HeldMad {
                kind,
                from,
                header: *header,
                mad,
            });
        }
        for _ in 0..=u8::from(port.strikes(Action::Repeat, kind)) {
            self.carry_mad(from, header, &mad);
        }
    }

    fn carry_mad(&mut self, from: PortRef, header: &Header, mad: &Mad) {
        if header.src_qpn != 0 {
            self.unicast(from, header, mad);
        } else if self.carry_smp(from, header, *mad).is_none() {
            self.port(from).count(Count::DropNoRoute);
        }
    }

    /// SMPs cross any link that is up, configured or not.
    fn carry_smp(&mut self, from: PortRef, header: &Header, mut smp: Mad) -> Option<()> {
        let (port, is_directed) = (self.port(from), smp::is_directed(&smp));
        if !is_directed && port.agent.info.has_lid(header.dlid) {
            return self.reach_port(from, header, smp);
        }
        let socket = port.is_trained.then_some(port.socket)?;
        let out = match is_directed {
            true => match smp::cross_switch(&mut smp, socket)? {
                Hop::Out(out) => out,
                Hop::Arrived => MANAGEMENT_SOCKET,
            },
            false => self.switch.socket_for(header.dlid)?,
        };
        let directed = Header::smp(PERMISSIVE_LID, PERMISSIVE_LID);
        if out != MANAGEMENT_SOCKET {
            let to = self.switch.peer(out, PortState::Init)?;
            return self.reach_port(to, if is_directed { &directed } else { header }, smp);
        }

        let mut retrain = None;
        let reply = smp::respond(&smp, |query| {
            self.switch.answer(socket, query, &mut retrain)
        });
        if let Some(at) = retrain {
            self.port(at).wants_training = true;
        }
        match reply {
            Some(reply) if is_directed => self.arrive(from, 0, &directed, &reply),
            Some(reply) => self.send_from_switch(header.slid, &reply),
            None => {}
        }
        Some(())
    }

    fn reach_port(&mut self, to: PortRef, header: &Header, smp: Mad) -> Option<()> {
        let Some(mut reply) = self.adapters[to.0].hca.ask_agent(to.1, &smp) else {
            self.arrive(to, 0, header, &smp);
            return Some(());
        };
        if smp::is_directed(&reply) {
            smp::note_return_port(&mut reply, to.1 as u8 + 1)?;
        }
        self.carry_smp(to, &Header::smp(header.dlid, header.slid), reply)
    }

    /// Sends a LID-routed SMP from the switch's own agent.
    fn send_from_switch(&mut self, dlid: u16, smp: &Mad) {
        let out = self.switch.socket_for(dlid);
        if let Some(to) = out.and_then(|out| self.switch.peer(out, PortState::Init)) {
            self.arrive(to, 0, &Header::smp(self.switch.lid(), dlid), smp);
        }
    }
}
