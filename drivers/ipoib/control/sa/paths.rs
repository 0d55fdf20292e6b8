// SPDX-License-Identifier: GPL-2.0

//! A port's cache of path records, with one entry for each remote GID and partition.
//!
//! A record outlives the peers that use it, so that they can be reached again while there is no
//! subnet manager.

use super::{probe::SaProbe, SaCtx};
use crate::control::status::{Cap, Resource};
use crate::control::table::{Index, Link, Table, Turns};
use ipoib_proto::{
    failure::Failure,
    machine::{
        record::{spread, Machine, Urgency, MAX_QUERIES},
        sa::{self, Ticket},
        validity,
    },
    route::UdStatus,
    wire::Gid,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::sa::{Path, PathQuery, PathRequest};
use sync_ext::{random_u32, Notify};

/// The most path records that are kept when no peer uses them.
const MAX_IDLE_PATHS: usize = 16384;

/// The most entries that one run of the worker visits, so that it does not hold the SA mutex long.
const VISITS_PER_RUN: usize = 256;

/// What a path record is for. Interfaces of one port differ in `source` only if one has an alias.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PathKey {
    pub(crate) destination: Gid,
    pub(crate) pkey: u16,
    pub(crate) source: Gid,
}

/// What the peers that use a path can see of it.
#[derive(Clone, Copy)]
pub(crate) struct PathView {
    pub(crate) status: UdStatus,
    /// The latest record from the SA, unless the SA has refused a query since.
    pub(crate) record: Option<Path>,
    /// When the SA last granted or refused a query.
    pub(crate) answered_at: Option<Millis>,
    /// How many queries have started, and how many have ended.
    pub(crate) started: u32,
    pub(crate) ended: u32,
    /// The result of the last query that has ended.
    pub(crate) outcome: Result<(), Failure>,
}

/// The path record for one [`PathKey`]. [`Paths`] owns it, under the SA mutex.
pub(super) struct Entry {
    pub(super) machine: Machine,
    /// Its `status` is the one that the users were last told of.
    view: PathView,
    /// That of the broadcast group of the interface which has looked at the entry last.
    traffic_class: u8,
    /// The peers that use the entry, and are told when its `view` changes.
    users: KVVec<Arc<dyn Notify>>,
    key: Link<PathKey>,
    lid: Link<u32>,
    turn: Link<(Urgency, u64)>,
    /// When the last user went, if there is none.
    idle_since: Link<Millis>,
}

impl Entry {
    /// The path's present state. Later queries will use `traffic_class`.
    pub(super) fn view(&mut self, traffic_class: u8) -> PathView {
        self.traffic_class = traffic_class;
        let status = self.machine.status();
        PathView {
            status,
            ..self.view
        }
    }

    fn notify_users(&self) {
        self.users.iter().for_each(|user| user.notify());
    }

    fn end_query(&mut self, outcome: Result<(), Failure>, now: Millis) {
        self.machine.end_query(outcome, now);
        (self.view.ended, self.view.outcome) = (self.view.ended.wrapping_add(1), outcome);
        if outcome == Err(Failure::SaRefused) {
            (self.view.record, self.view.answered_at) = (None, Some(now));
        }
        self.notify_users();
    }
}

/// A path query that counts against [`MAX_QUERIES`].
enum Query {
    /// The SA has yet to answer. The IB core cannot cancel a query, so one that no entry wants any
    /// more still counts.
    Sent(PathQuery, Option<usize>),
    /// The query was refused. The SA probe with this ticket will show whether the refusal came from
    /// a working SA, and so whether to believe it.
    Refused(Ticket, usize),
}

/// The cache of path records. The port's `State` owns it, under the SA mutex.
pub(super) struct Paths {
    pub(super) table: Table<Entry>,
    by_key: Index<PathKey>,
    by_lid: Index<u32>,
    by_idleness: Index<Millis>,
    /// The entries whose query is due.
    turns: Turns<Urgency>,
    queries: [Option<Query>; MAX_QUERIES],
    /// A query has ended since the last port event. Until then only one is sent, because a subnet
    /// manager that is starting ignores queries, and the IB core would repeat them all.
    is_sa_tried: bool,
}

impl Paths {
    pub(super) fn new() -> Self {
        Self {
            table: Table::new(),
            by_key: Index::new(),
            by_lid: Index::new(),
            by_idleness: Index::new(),
            turns: Turns::new(),
            queries: Default::default(),
            is_sa_tried: false,
        }
    }

    /// Finds or creates the entry for `key`, and adds `user` to it. Returns the entry's number, and
    /// whether it had no other user.
    pub(super) fn add_user(
        &mut self,
        key: PathKey,
        user: Arc<dyn Notify>,
    ) -> Result<(usize, bool)> {
        let number = match self.by_key.find(key, 0) {
            Some(number) => number,
            None => self.table.insert(|number| {
                Ok(Entry {
                    machine: Machine::new(random_u32()),
                    view: PathView {
                        status: UdStatus::Coming,
                        record: None,
                        answered_at: None,
                        started: 0,
                        ended: 0,
                        outcome: Ok(()),
                    },
                    traffic_class: 0,
                    users: KVVec::new(),
                    key: Link::new(number)?,
                    lid: Link::new(number)?,
                    turn: Link::new(number)?,
                    idle_since: Link::new(number)?,
                })
            })?,
        };
        self.table.visit_by(number, 0);
        let entry = self.table.get_mut(number).ok_or(ENOENT)?;
        self.by_key.set(&mut entry.key, Some(key));
        entry.users.push(user, GFP_KERNEL)?;
        self.by_idleness.set(&mut entry.idle_since, None);
        Ok((number, entry.users.len() == 1))
    }

    pub(super) fn remove_user(&mut self, number: usize, user: &Arc<dyn Notify>) {
        if let Some(entry) = self.table.get_mut(number) {
            entry.users.retain(|other| !Arc::ptr_eq(other, user));
            self.table.visit_by(number, 0);
        }
    }

    pub(super) fn caps(&self) -> [Cap; 2] {
        let in_flight = self.queries.iter().flatten().count();
        [
            Cap(
                Resource::UnusedPaths,
                self.by_idleness.len(),
                MAX_IDLE_PATHS,
            ),
            Cap(Resource::PathQueriesInFlight, in_flight, MAX_QUERIES),
        ]
    }

    fn remove(&mut self, number: usize) {
        self.abandon_query(number);
        if let Some(mut entry) = self.table.remove(number) {
            self.by_key.set(&mut entry.key, None);
            self.by_lid.set(&mut entry.lid, None);
            self.by_idleness.set(&mut entry.idle_since, None);
            self.turns.set(&mut entry.turn, None);
        }
    }

    fn abandon_query(&mut self, number: usize) {
        for query in &mut self.queries {
            match query {
                Some(Query::Sent(_, entry)) if *entry == Some(number) => *entry = None,
                Some(Query::Refused(_, entry)) if *entry == number => *query = None,
                _ => {}
            }
        }
    }

    /// Marks a record as possibly stale, and schedules a new query within `spread`. `event` decides
    /// how long packets wait for the answer.
    pub(super) fn doubt(
        &mut self,
        number: usize,
        event: validity::Event,
        spread: Millis,
        now: Millis,
    ) {
        // The answer to a query in flight may be stale already.
        self.abandon_query(number);
        if let Some(entry) = self.table.get_mut(number) {
            entry.machine.doubt(event, now, spread, random_u32());
            self.table.visit_by(number, 0);
        }
    }

    /// Marks every record as possibly stale after a port event, since any LID may have changed.
    /// With `is_certain` they are all queried without delay.
    pub(super) fn doubt_all(&mut self, is_certain: bool, now: Millis) {
        let spread = if is_certain {
            0
        } else {
            spread(self.table.len())
        };
        for number in self.table.numbers() {
            self.doubt(number, validity::Event::Suspected, spread, now);
        }
        self.is_sa_tried = false;
    }

    /// Passes `event` to the entries that `is_meant` chooses of those that have `lid` for another
    /// GID than `owner`.
    fn doubt_rivals(
        &mut self,
        (lid, owner): (u32, Gid),
        event: validity::Event,
        now: Millis,
        is_meant: impl Fn(&Entry) -> bool,
    ) {
        let mut from = 0;
        while let Some(number) = self.by_lid.find(lid, from) {
            from = number.saturating_add(1);
            let entry = self.table.get(number);
            if entry.is_some_and(|entry| !is_for(entry, owner) && is_meant(entry)) {
                self.doubt(number, event, 0, now);
            }
        }
    }

    /// Records that the subnet manager has given `lid` to `owner`. Records that have this LID for
    /// another GID are not used until the SA has confirmed them.
    pub(super) fn claim_lid(&mut self, lid: u32, owner: Gid, now: Millis) {
        self.doubt_rivals((lid, owner), validity::Event::Disputed, now, |_| true);
    }

    /// Like [`Paths::claim_lid`], for a LID that a peer's REQ claims. The conflicting records are
    /// only suspected and not disputed, so that one peer cannot cut off another while there is no
    /// SA.
    pub(super) fn question_lid(&mut self, lid: u32, owner: Gid, now: Millis) {
        // If the SA has given `owner` this LID too, the other entries with it are aliases of the
        // same port, or are disputed already.
        let mut entries = self
            .by_lid
            .all(lid)
            .filter_map(|number| self.table.get(number));
        let is_known = entries.any(|entry| is_for(entry, owner));
        drop(entries);
        if !is_known {
            let is_confirmed = |entry: &Entry| entry.machine.is_confirmed();
            self.doubt_rivals((lid, owner), validity::Event::Suspected, now, is_confirmed);
        }
    }

    /// Handles the SA's answers, and the verdicts on its refusals.
    pub(super) fn take_answers(&mut self, probe: &mut SaProbe, now: Millis) {
        for place in 0..MAX_QUERIES {
            let Some(query) = self.queries.get_mut(place) else {
                break;
            };
            let (number, outcome) = match query {
                None => continue,
                Some(Query::Refused(ticket, number)) => match probe.machine.verdict(*ticket) {
                    None => continue,
                    Some(true) => (*number, Err(Failure::SaRefused)),
                    Some(false) => (*number, Err(Failure::SaSilent)),
                },
                Some(Query::Sent(sent, number)) => {
                    let Some(answer) = sent.take_answer() else {
                        continue;
                    };
                    let number = *number;
                    *query = None;
                    let Some((number, entry)) =
                        number.and_then(|n| Some((n, self.table.get_mut(n)?)))
                    else {
                        continue;
                    };
                    self.is_sa_tried = true;
                    entry
                        .machine
                        .adapt_timeout(matches!(answer, Err(ETIMEDOUT)));
                    let outcome = match answer {
                        Ok(path) if is_for(entry, Gid(path.destination())) => Ok(path),
                        Ok(_) => Err(Failure::BadReply),
                        Err(EINVAL) => {
                            *query = Some(Query::Refused(probe.machine.inquire(), number));
                            entry.machine.suspect(now);
                            self.table.visit_by(number, 0);
                            continue;
                        }
                        Err(ETIMEDOUT) => {
                            probe.machine.inquire();
                            Err(Failure::SaSilent)
                        }
                        Err(_) => Err(Failure::LocalError),
                    };
                    (number, outcome)
                }
            };
            *query = None;
            if outcome.is_ok() {
                probe.machine.handle(sa::Event::Heard, now);
            }
            self.end_query(number, outcome, now);
        }
    }

    fn end_query(&mut self, number: usize, outcome: Result<Path, Failure>, now: Millis) {
        self.table.visit_by(number, 0);
        let Some(entry) = self.table.get_mut(number) else {
            return;
        };
        if let Ok(path) = outcome {
            (entry.view.record, entry.view.answered_at) = (Some(path), Some(now));
        }
        entry.end_query(outcome.map(drop), now);
        let (old_lid, record) = (entry.lid.key(), entry.view.record);
        self.by_lid
            .set(&mut entry.lid, record.map(|path| path.lid()));
        if let Some(path) = record.filter(|path| Some(path.lid()) != old_lid) {
            self.claim_lid(path.lid(), Gid(path.destination()), now);
        }
    }

    /// Visits the entries that are due: updates what their users see, queues their queries, and
    /// removes those that are of no more use.
    pub(super) fn visit_due(&mut self, is_sa_silent: bool, now: Millis) {
        for _ in 0..VISITS_PER_RUN {
            let Some(number) = self.table.take_due(now) else {
                break;
            };
            let Some(entry) = self.table.get_mut(number) else {
                break;
            };
            let is_used = !entry.users.is_empty();
            if !is_used && entry.view.record.is_none() {
                self.remove(number);
                continue;
            }
            let since = (!is_used).then(|| entry.idle_since.key().unwrap_or(now));
            self.by_idleness.set(&mut entry.idle_since, since);
            let tick_at = entry.machine.tick(is_sa_silent, now);
            if entry.view.status != entry.machine.status() {
                entry.view.status = entry.machine.status();
                entry.notify_users();
            }
            // An idle record is queried only if it is in doubt, while there is still an SA to ask.
            let is_wanted = is_used || !(entry.machine.is_confirmed() || is_sa_silent);
            let query_at = entry.machine.query_at().filter(|_| is_wanted);
            let urgency = entry.machine.urgency(is_used);
            let is_due = query_at.is_some_and(|at| at <= now);
            self.turns.set(&mut entry.turn, is_due.then_some(urgency));
            let next = [query_at.filter(|_| !is_due), tick_at];
            self.table
                .set_timer(number, next.into_iter().flatten().min());
        }
        while self.by_idleness.len() > MAX_IDLE_PATHS {
            let Some((_, oldest)) = self.by_idleness.first() else {
                break;
            };
            self.remove(oldest);
        }
    }

    /// Sends the queries that are due, as far as the limits allow.
    pub(super) fn ask(&mut self, ctx: &SaCtx<'_>) {
        while let Some(urgency) = self.turns.rank() {
            let queries = || self.queries.iter().flatten();
            let is_trying = queries().any(|query| !matches!(query, Query::Sent(_, None)));
            if queries().count() >= urgency.limit() || (is_trying && !self.is_sa_tried) {
                return;
            }
            let Some((number, entry)) =
                (self.turns.next()).and_then(|n| Some((n, self.table.get_mut(n)?)))
            else {
                return;
            };
            self.turns.set(&mut entry.turn, None);
            let Some((key, timeout_ms)) = entry.key.key().zip(entry.machine.start_query(ctx.now))
            else {
                continue;
            };
            entry.view.started = entry.view.started.wrapping_add(1);
            let request = PathRequest::Unicast {
                source: key.source.0,
                destination: key.destination.0,
                pkey: key.pkey,
                traffic_class: entry.traffic_class,
            };
            let place = self.queries.iter_mut().find(|query| query.is_none());
            match ctx.ask(request, timeout_ms).zip(place) {
                Some((query, place)) => {
                    *place = Some(Query::Sent(query, Some(number)));
                    entry.notify_users();
                }
                None => self.end_query(number, Err(Failure::LocalError), ctx.now),
            }
        }
    }
}

fn is_for(entry: &Entry, destination: Gid) -> bool {
    entry
        .key
        .key()
        .is_some_and(|key| key.destination == destination)
}
