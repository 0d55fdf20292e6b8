// SPDX-License-Identifier: GPL-2.0

//! A connection that a peer has opened. We only receive on it.

use super::{drain::Role, hardware::CONN_PARAM, journal::NO_CAUSE, pass::Pass};
use crate::{
    datapath::{Inlet, OwnReceiver, RecvCq},
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::incoming::{Action, Event, Machine},
    wire::{Greeting, LinkAddress},
    Millis,
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};
use rdma::{
    cm::{self, Id},
    Qp,
};
use sync_ext::ReadSection;

/// The opener closes an idle connection. We wait this much longer, in case it has vanished.
const IDLE_FACTOR: Millis = 4;

/// No host restarts within this, and each thorough pass is a chance to hear a connection.
const LIVELY_SILENCE: Millis = 5000;

/// A queue pair for a peer's connection, known to NAPI.
pub(super) struct Socket {
    qp: Arc<Qp>,
    lane: u16,
    /// With no SRQ: its place on the lane, and its receive queue.
    own: Option<(usize, Arc<OwnReceiver>)>,
    inlet: Arc<Inlet>,
}

impl Socket {
    /// Fails with `ENOSPC` if the lane has no room. It must end with [`Socket::close`].
    pub(super) fn new(lane: u16, leaves_checksums: bool, pass: &mut Pass<'_>) -> Result<Self> {
        let (hardware, link) = (pass.hardware, pass.link);
        let socket = pass.drains.track(|| {
            let (qp, own) = match link.shared_receiver(lane) {
                Some(recv_cq) => (recv_cq.new_qp(hardware.alarm())?, None),
                None => {
                    let mut cells = link.own_receivers(lane).iter();
                    let place = cells
                        .position(|cell| cell.get(ReadSection::new(&rcu::read_lock())).is_none());
                    let place = place.ok_or(ENOSPC)?;
                    let (qp, recv_cq) = hardware.new_own_receiver(lane)?;
                    (
                        qp,
                        Some((place, Arc::new(OwnReceiver::new(recv_cq), GFP_KERNEL)?)),
                    )
                }
            };
            let inlet = Arc::new(Inlet::new(qp.key(), leaves_checksums), GFP_KERNEL)?;
            link.inlets.insert(inlet.clone(), GFP_KERNEL)?;
            Ok(Self {
                qp,
                lane,
                own,
                inlet,
            })
        })?;
        if let Some((place, own)) = &socket.own {
            if let Some(cell) = link.own_receivers(lane).get(*place) {
                drop(cell.replace(Some(own.clone())));
            }
            // The end of a poll arms its completion queue.
            link.common.device.napi_schedule_from_task(lane);
        }
        Ok(socket)
    }

    /// Makes it ready to receive, and sends the REP.
    pub(super) fn accept(&self, id: &Id, pass: &Pass<'_>) -> Result {
        let greeting = Greeting::new(pass.hello(), self.inlet.leaves_checksums);
        id.send_rep(&self.qp, &CONN_PARAM, greeting.as_bytes(), || {
            match self.own_receiver() {
                Some(recv_cq) => recv_cq.queue().fill(u32::MAX).map(drop),
                None => pass.lease.ok_or(ENODEV)?.prime(),
            }
        })
    }

    pub(super) fn own_receiver(&self) -> Option<&RecvCq> {
        self.own.as_ref().map(|(_, own)| &own.recv_cq)
    }

    fn has_failed(&self) -> bool {
        self.qp.has_failed() || self.own.as_ref().is_some_and(|(_, own)| own.has_failed())
    }

    pub(super) fn close(&self, pass: &mut Pass<'_>) {
        let place = self.own.as_ref().map(|(place, own)| {
            // Or NAPI would post each flushed buffer again.
            own.recv_cq.queue().pause();
            *place
        });
        pass.drains
            .add(self.qp.clone(), self.lane, Role::RecvCq { place });
    }
}

pub(super) struct Incoming {
    id: Id,
    pub(super) socket: Socket,
    machine: Machine,
    /// By its own word.
    pub(super) peer: LinkAddress,
    pub(super) heard_at: Millis,
    /// The packets that had come by then.
    heard_packets: u64,
    has_heard_in_rtr: bool,
    pub(super) made_at: Millis,
    pub(super) lid: u32,
}

impl Incoming {
    pub(super) fn new(id: Id, socket: Socket, peer: LinkAddress, lid: u32, now: Millis) -> Self {
        Self {
            id,
            socket,
            machine: Machine::new(now),
            peer,
            heard_at: now,
            has_heard_in_rtr: false,
            heard_packets: 0,
            made_at: now,
            lid,
        }
    }

    pub(super) fn is_half_open(&self) -> bool {
        self.machine.is_half_open()
    }

    pub(super) fn packets(&self) -> u64 {
        self.socket.inlet.packets()
    }

    pub(super) fn is_lively(&self, now: Millis) -> bool {
        now.saturating_sub(self.heard_at) < LIVELY_SILENCE || self.packets() != self.heard_packets
    }

    pub(super) fn note(&self, event: &str, cause: &str, pass: &Pass<'_>) {
        pass.note_connection(&self.peer, Some(self.socket.lane), event, cause);
    }

    pub(super) fn close(&self, cause: &str, pass: &mut Pass<'_>) {
        self.note("ended", cause, pass);
        self.socket.close(pass);
    }

    /// Fails, with the cause, once the connection must be closed.
    pub(super) fn advance(&mut self, pass: &mut Pass<'_>) -> Result<(), &'static str> {
        while let Some(event) = self.id.take_event() {
            let event = match event {
                cm::Event::Established => Event::Established,
                _ => Event::Ended,
            };
            self.handle(event, pass)?;
        }
        if self.socket.has_failed() {
            pass.count(Counter::ConnectionFailed);
            return Err("error");
        }
        if !self.is_half_open() && !pass.is_thorough {
            return Ok(());
        }
        // The adapter's event and the first completion each prove that the peer has our REP.
        let has_event =
            self.socket.qp.comm_est() && !mem::replace(&mut self.has_heard_in_rtr, true);
        let packets = self.packets();
        if mem::replace(&mut self.heard_packets, packets) != packets || has_event {
            self.heard_at = pass.now;
            self.handle(Event::Data, pass)?;
        }
        let idle_limit = pass.idle_limit.saturating_mul(IDLE_FACTOR);
        self.handle(Event::Tick { idle_limit }, pass)?;
        pass.wake_at(self.machine.deadline());
        Ok(())
    }

    fn handle(&mut self, event: Event, pass: &Pass<'_>) -> Result<(), &'static str> {
        match self.machine.handle(event, pass.now) {
            // After a failure the machine asks again.
            Some(Action::Notify) => {
                if self.id.notify_comm_est() == Ok(true) {
                    pass.count(Counter::EstablishedByData);
                    self.note("first-data", NO_CAUSE, pass);
                }
            }
            Some(Action::Activate) => {
                if self.id.modify_to_rts(&self.socket.qp, &CONN_PARAM).is_err() {
                    pass.count(Counter::ConnectionFailed);
                    return Err("error");
                }
                self.note("established", NO_CAUSE, pass);
            }
            Some(Action::Close) if event == Event::Ended => return Err("peer"),
            Some(Action::Close) => return Err("idle"),
            None => {}
        }
        Ok(())
    }
}
