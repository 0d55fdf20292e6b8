// SPDX-License-Identifier: GPL-2.0

//! The clock, the messages in flight, and the record of what became of each packet.

use super::{cm, rc, sa};
use crate::seeded::Rng;
use ipoib_proto::{wire::LinkAddress, Millis};
use std::collections::BTreeMap;

/// Where a port is now. Unlike its GID, this can change.
pub type Lid = u64;

#[derive(Clone, Copy, Debug)]
pub enum Message {
    Cm(cm::Message),
    Rc(rc::Message),
    Query(u64, sa::Query),
    Answer(u64, sa::Answer),
    Unicast(LinkAddress, Packet),
    Multicast(usize, Datagram),
}

#[derive(Clone, Copy, Debug)]
pub enum Datagram {
    /// Tells the stacks a host's address.
    Arp(usize, LinkAddress),
    /// Also tells the drivers that the host may have moved or restarted.
    Announcement(usize, LinkAddress),
    Data(Packet),
}

#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub from: Lid,
    pub to: Lid,
    pub message: Message,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    /// Its place in [`Fabric::fates`].
    pub number: usize,
    /// A longer one than UD carries may not be fragmented.
    pub len: u32,
    pub sent_at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    ByRc,
    ByUd,
    TooBig,
    Unreachable,
}

/// The chance of each fault, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: u64,
    pub delay: u64,
    pub duplication: u64,
    /// Of a call on the host, as for want of memory.
    pub failure: u64,
}

pub struct Fabric {
    pub now: Millis,
    pub rng: Rng,
    pub faults: Faults,
    /// Chooses messages to lose.
    pub loses: Box<dyn FnMut(&Message) -> bool>,
    pub fates: Vec<Vec<(Fate, Millis)>>,
    /// How often each noteworthy thing has happened.
    pub census: BTreeMap<&'static str, u32>,
    in_flight: BTreeMap<(Millis, u64), Envelope>,
    serial: u64,
}

impl Fabric {
    pub fn new(rng: Rng) -> Self {
        Self {
            now: 0,
            rng,
            faults: Faults::default(),
            loses: Box::new(|_| false),
            fates: Vec::new(),
            census: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            serial: 0,
        }
    }

    /// A number above 0 that nothing else has.
    pub fn unique(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn note(&mut self, what: &'static str) {
        *self.census.entry(what).or_default() += 1;
    }

    pub fn record(&mut self, packet: Packet, fate: Fate) {
        let fates = &mut self.fates[packet.number];
        assert!(fate != Fate::ByRc || fates.is_empty(), "{packet:?} again");
        fates.push((fate, self.now));
    }

    pub fn call_fails(&mut self) -> bool {
        self.rng.percent(self.faults.failure)
    }

    pub fn send(&mut self, from: Lid, to: Lid, message: Message) {
        if (self.loses)(&message) || self.rng.percent(self.faults.loss) {
            return;
        }
        for _ in 0..1 + u8::from(self.rng.percent(self.faults.duplication)) {
            let longest = match self.rng.percent(self.faults.delay) {
                true => self.rng.pick(&[30, 600, 8_000]),
                false => 2,
            };
            let key = (self.now + self.rng.within(1..=longest), self.unique());
            self.in_flight.insert(key, Envelope { from, to, message });
        }
    }

    pub fn next_arrival(&self) -> Option<Millis> {
        self.in_flight.keys().next().map(|&(at, _)| at)
    }

    pub fn take_arrival(&mut self) -> Option<Envelope> {
        let first = self.in_flight.first_entry()?;
        (first.key().0 <= self.now).then(|| first.remove())
    }
}

/// A message that is repeated until this is dropped or has no tries left.
#[derive(Debug)]
pub struct Repeated {
    envelope: Envelope,
    interval: Millis,
    tries_left: u32,
    pub due: Millis,
}

impl Repeated {
    pub fn send(fabric: &mut Fabric, envelope: Envelope, tries: u32, interval: Millis) -> Self {
        let mut repeated = Self {
            envelope,
            interval,
            tries_left: tries,
            due: fabric.now,
        };
        repeated.expires(fabric);
        repeated
    }

    /// Sends again if it is time to. True once the last try has gone unanswered.
    pub fn expires(&mut self, fabric: &mut Fabric) -> bool {
        if self.due <= fabric.now && self.tries_left > 0 {
            let Envelope { from, to, message } = self.envelope;
            fabric.send(from, to, message);
            self.tries_left -= 1;
            self.due = fabric.now + self.interval;
        }
        self.due <= fabric.now
    }
}
