// SPDX-License-Identifier: GPL-2.0

//! A model of an RC queue pair's two halves, with one message in flight at a time.

use super::{
    cm::Id,
    fabric::{self, Envelope, Fabric, Fate, Lid, Packet, Repeated},
};
use ipoib_proto::{
    cm::health::{Sends, REAP_INTERVAL},
    failure::Failure,
    Millis,
};
use std::collections::VecDeque;

const ACK_TIMEOUT: Millis = 32;
const TRIES: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The passive end, in place of the QP number and starting PSN that name a real connection.
    pub connection: Id,
    psn: u32,
    /// An ACK has none.
    pub packet: Option<Packet>,
}

#[derive(Debug)]
pub struct Sender {
    lids: (Lid, Lid),
    connection: Id,
    psn: u32,
    queue: VecDeque<Packet>,
    unacknowledged: Option<Repeated>,
    /// When that was first sent.
    sent_at: Millis,
    has_failed: bool,
}

impl Sender {
    pub fn new((lids, connection): ((Lid, Lid), Id)) -> Self {
        Self {
            lids,
            connection,
            psn: 0,
            queue: VecDeque::new(),
            unacknowledged: None,
            sent_at: 0,
            has_failed: false,
        }
    }

    pub fn post(&mut self, fabric: &mut Fabric, packet: Packet) {
        self.queue.push_back(packet);
        if self.unacknowledged.is_none() {
            self.send_next(fabric);
        }
    }

    pub fn receive(&mut self, fabric: &mut Fabric, ack: Message) {
        if (ack.connection, ack.psn) == (self.connection, self.psn) {
            self.psn += 1;
            self.send_next(fabric);
        }
    }

    fn send_next(&mut self, fabric: &mut Fabric) {
        self.sent_at = fabric.now;
        self.unacknowledged = self.queue.pop_front().map(|packet| {
            let message = fabric::Message::Rc(Message {
                connection: self.connection,
                psn: self.psn,
                packet: Some(packet),
            });
            let (from, to) = self.lids;
            Repeated::send(fabric, Envelope { from, to, message }, TRIES, ACK_TIMEOUT)
        });
    }

    /// Sends again if it is time to. Returns whether it was.
    pub fn work(&mut self, fabric: &mut Fabric) -> bool {
        let is_due = self.deadline().is_some_and(|at| at <= fabric.now);
        self.has_failed |= (self.unacknowledged.as_mut()).is_some_and(|sent| sent.expires(fabric));
        is_due
    }

    pub fn sends(&self, now: Millis) -> Sends {
        let silence = self.deadline().map_or(0, |_| now - self.sent_at);
        Sends {
            delivered: self.psn.into(),
            outstanding: self.queue.len() as u32 + u32::from(self.unacknowledged.is_some()),
            silent_ticks: (silence / REAP_INTERVAL) as u32,
            failure: self.has_failed.then_some(Failure::RetriesExceeded),
        }
    }

    /// `None` when all is sent.
    pub fn deadline(&self) -> Option<Millis> {
        self.unacknowledged.as_ref().map(|sent| sent.due)
    }
}

#[derive(Debug, Default)]
pub struct Receiver {
    psn: u32,
}

impl Receiver {
    /// Acknowledges a message. True if it is new, and so completes a receive.
    pub fn receive(&mut self, fabric: &mut Fabric, (own, peer): (Lid, Lid), data: Message) -> bool {
        let is_new = data.psn == self.psn;
        if is_new {
            self.psn += 1;
            fabric.record(data.packet.unwrap(), Fate::ByRc);
        }
        fabric.send(
            own,
            peer,
            fabric::Message::Rc(Message {
                packet: None,
                ..data
            }),
        );
        is_new
    }
}
