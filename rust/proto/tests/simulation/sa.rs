// SPDX-License-Identifier: GPL-2.0

//! A model of the subnet administrator, of the switch that it programs, and of a host's client.

use super::fabric::{Datagram, Envelope, Fabric, Lid, Message, Repeated};
use ipoib_proto::{machine::group::JoinState, wire::Gid, Millis};
use std::collections::BTreeMap;

/// The administrator, and the switch that copies multicast.
pub const LID: Lid = 0;

/// The group that the administrator itself creates.
pub const BROADCAST: usize = 0;

/// The longest that the switch lags behind the answer to a join.
const PROGRAMMING_TIME: Millis = 90;

#[derive(Clone, Copy, Debug)]
pub enum Query {
    Path(Gid),
    Join(usize, JoinState),
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Path(Lid),
    Joined,
    Refused,
    TimedOut,
}

#[derive(Default)]
pub struct Administrator {
    pub is_away: bool,
    /// It does not know [`JoinState::SendOnlyFull`].
    pub is_old: bool,
    pub ports: BTreeMap<Gid, Lid>,
    /// For each group and port, how it has joined and from when the switch knows.
    pub members: BTreeMap<(usize, Lid), (JoinState, Millis)>,
}

impl Administrator {
    pub fn receive(&mut self, fabric: &mut Fabric, Envelope { from, message, .. }: Envelope) {
        match message {
            Message::Query(id, query) if !self.is_away => {
                let answer = match query {
                    Query::Path(port) => self.ports.get(&port).map(|&lid| Answer::Path(lid)),
                    Query::Join(group, kind) => self.join(fabric, group, from, kind),
                };
                fabric.send(
                    LID,
                    from,
                    Message::Answer(id, answer.unwrap_or(Answer::Refused)),
                );
            }
            Message::Multicast(group, datagram) => self.forward(fabric, group, from, datagram),
            _ => {}
        }
    }

    fn join(
        &mut self,
        fabric: &mut Fabric,
        group: usize,
        port: Lid,
        kind: JoinState,
    ) -> Option<Answer> {
        let exists = group == BROADCAST || self.members.keys().any(|&(other, _)| other == group);
        let is_possible = match kind {
            JoinState::Full => true,
            JoinState::SendOnly => exists,
            JoinState::SendOnlyFull => !self.is_old,
        };
        is_possible.then(|| {
            let programmed = fabric.now + fabric.rng.within(0..=PROGRAMMING_TIME);
            self.members
                .entry((group, port))
                .or_insert((kind, programmed));
            Answer::Joined
        })
    }

    fn forward(&self, fabric: &mut Fabric, group: usize, from: Lid, datagram: Datagram) {
        let now = fabric.now;
        if self
            .members
            .get(&(group, from))
            .is_none_or(|&(_, since)| since > now)
        {
            return;
        }
        for (&(of, port), &(kind, since)) in &self.members {
            if of == group && port != from && kind == JoinState::Full && since <= now {
                fabric.send(from, port, Message::Multicast(group, datagram));
            }
        }
    }
}

/// A host's query, until it has ended.
#[derive(Debug)]
pub struct Pending {
    pub id: u64,
    pub sent: Repeated,
}

impl Pending {
    pub fn send(fabric: &mut Fabric, from: Lid, query: Query, timeout: Millis) -> Self {
        let id = fabric.unique();
        let envelope = Envelope {
            from,
            to: LID,
            message: Message::Query(id, query),
        };
        let sent = Repeated::send(fabric, envelope, 10, timeout / 10);
        Self { id, sent }
    }

    /// Ends the query in `slot` if `id` is its own, or with no `id` if it has timed out.
    pub fn ends(slot: &mut Option<Self>, fabric: &mut Fabric, id: Option<u64>) -> bool {
        let ends =
            |query: &mut Self| id.map_or_else(|| query.sent.expires(fabric), |id| id == query.id);
        slot.take_if(ends).is_some()
    }
}
