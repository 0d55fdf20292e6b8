// SPDX-License-Identifier: GPL-2.0

//! The cache of path records, with one entry for each remote GID.
//!
//! A record outlives the peers that use it, so that they can be reached again while there is no
//! subnet manager.

use super::{ctx::WorkCtx, sa_probe::SaProbe, time::RETRY_INTERVAL};
use crate::stats::Counter;
use ipoib_proto::{
    failure::Failure,
    lru::Eviction,
    machine::{record::Machine, sa::Ticket, validity},
    route::UdStatus,
    wire::Gid,
    Millis,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    sa::{Path, PathQuery, PathRequest},
    UdDest,
};
use sync_ext::random_u32;

/// The most path records that are kept when no peer uses them.
const MAX_IDLE_PATHS: usize = 16384;

/// A peer's path record, and the AH that was made from it for that peer's UD QP. The peer owns it,
/// under the control mutex.
pub(super) struct PeerPath {
    pub(super) path: Path,
    pub(super) target: Arc<UdDest>,
}

/// What an entry needs to know before it sends a path query. [`Paths`] owns it, and renews it at
/// the start of each run of the worker.
pub(super) struct Queries {
    in_flight: usize,
    /// The broadcast group's traffic class. No query is sent until that group has been joined.
    traffic_class: Option<u8>,
}

/// The state of an [`Entry`]'s path record query.
enum Query {
    None,
    Sent(PathQuery),
    /// The query was refused. The SA probe with this ticket will show whether the refusal came from
    /// a working SA, and so whether to believe it.
    Refused(Ticket),
}

/// The path record for one GID, with its validity and its query. [`Paths`] owns it, under the
/// control mutex. All peers with that GID use the same entry.
pub(super) struct Entry {
    gid: Gid,
    machine: Machine,
    query: Query,
    /// The latest record from the SA, unless the SA has refused a query since.
    pub(super) record: Option<Path>,
    /// A copy of the record's destination LID, for searches by LID.
    lid: Option<u32>,
    /// When the SA last granted or refused a query.
    pub(super) answered_at: Option<Millis>,
    /// The result of the query that ended in this run of the worker, if one did.
    pub(super) outcome: Option<Result<(), Failure>>,
    /// A peer has looked this entry up in this run of the worker.
    is_used: bool,
    used_at: Millis,
}

impl Entry {
    pub(super) fn status(&self) -> UdStatus {
        self.machine.status()
    }

    /// Schedules a new query. The current record stays in use meanwhile.
    pub(super) fn refresh(&mut self, now: Millis) {
        self.machine.refresh(now);
    }

    /// Sends a query if one is due and not too many are in flight. Returns whether it tried to send
    /// one.
    pub(super) fn ask(&mut self, queries: &mut Queries, ctx: &mut WorkCtx<'_>) -> bool {
        let Some(traffic_class) = queries.traffic_class.filter(|_| ctx.is_online) else {
            return false;
        };
        let is_due = self.machine.query_at().is_some_and(|at| ctx.now >= at);
        if is_due && queries.in_flight >= self.machine.query_limit(self.is_used) {
            ctx.wake_after(RETRY_INTERVAL);
            return false;
        }
        let timeout_ms = self.machine.start_query(ctx.now);
        if let Some(timeout_ms) = timeout_ms {
            let request = PathRequest::Unicast {
                source: ctx.datapath.address.gid.0,
                destination: self.gid.0,
                pkey: ctx.datapath.pkey.get(),
                traffic_class,
            };
            match ctx.ask(request, timeout_ms) {
                Some(query) => {
                    self.query = Query::Sent(query);
                    queries.in_flight = queries.in_flight.saturating_add(1);
                }
                None => self.fail(Failure::LocalError, ctx),
            }
        }
        ctx.wake_at(self.machine.query_at());
        timeout_ms.is_some()
    }

    fn fail(&mut self, failure: Failure, ctx: &WorkCtx<'_>) {
        (self.query, self.outcome) = (Query::None, Some(Err(failure)));
        ctx.count(Counter::PathFailure);
        self.machine.end_query(Err(failure), ctx.now);
        if failure == Failure::SaRefused {
            (self.record, self.lid, self.answered_at) = (None, None, Some(ctx.now));
        }
    }

    /// Handles the SA's answer, if it has come. Returns the record's LID if that is new or has
    /// changed.
    fn take_answer(&mut self, sa: &mut SaProbe, ctx: &WorkCtx<'_>) -> Option<u32> {
        let answer = match &self.query {
            Query::None => return None,
            Query::Sent(query) => query.take_answer()?,
            Query::Refused(ticket) => {
                match sa.verdict(*ticket)? {
                    true => self.fail(Failure::SaRefused, ctx),
                    false => self.fail(Failure::SaSilent, ctx),
                }
                return None;
            }
        };
        self.machine.adapt_timeout(matches!(answer, Err(ETIMEDOUT)));
        match answer {
            Ok(path) if path.destination() == self.gid.0 => {
                sa.note_answer(ctx);
                (self.query, self.outcome) = (Query::None, Some(Ok(())));
                self.answered_at = Some(ctx.now);
                self.machine.end_query(Ok(()), ctx.now);
                self.record = Some(path);
                let old = self.lid.replace(path.lid());
                return self.lid.filter(|_| self.lid != old);
            }
            Ok(_) => self.fail(Failure::BadReply, ctx),
            Err(EINVAL) => {
                self.query = Query::Refused(sa.inquire());
                self.machine.suspect(ctx.now);
            }
            Err(ETIMEDOUT) => {
                sa.inquire();
                self.fail(Failure::SaSilent, ctx);
            }
            Err(_) => self.fail(Failure::LocalError, ctx),
        }
        None
    }

    /// Marks the record as possibly stale, and schedules a new query. `event` decides how long
    /// packets wait for the answer.
    fn doubt(&mut self, event: validity::Event, now: Millis) {
        // Cancel the query in flight, since its answer may be stale already. The IB core would also
        // keep resending it to a subnet manager that is gone, until its timeout.
        self.query = Query::None;
        self.machine.doubt(event, now, random_u32());
    }
}

/// The cache of path records. The session owns it, under the control mutex.
pub(super) struct Paths {
    /// The entries, sorted by GID.
    list: KVVec<KBox<Entry>>,
    queries: Queries,
}

impl Paths {
    pub(super) fn new() -> Self {
        Self {
            list: KVVec::new(),
            queries: Queries {
                in_flight: 0,
                traffic_class: None,
            },
        }
    }

    /// Marks every record as possibly stale after a port event, since any LID may have changed.
    pub(super) fn doubt_all(&mut self, now: Millis) {
        for entry in self.list.iter_mut() {
            entry.doubt(validity::Event::Suspected, now);
        }
    }

    /// The entries whose record has `lid`, but whose GID is not `owner`.
    fn rivals(&mut self, lid: u32, owner: Gid) -> impl Iterator<Item = &mut KBox<Entry>> {
        let entries = self.list.iter_mut();
        entries.filter(move |entry| entry.lid == Some(lid) && entry.gid != owner)
    }

    /// Records that the subnet manager has given `lid` to `owner`. Records that have this LID for
    /// another GID are not used until the SA has confirmed them.
    pub(super) fn claim_lid(&mut self, lid: u32, owner: Gid, now: Millis) {
        self.rivals(lid, owner)
            .for_each(|entry| entry.doubt(validity::Event::Disputed, now));
    }

    /// Like [`Paths::claim_lid`], for a LID that a peer's REQ claims. The conflicting records are
    /// only suspected and not disputed, so that one peer cannot cut off another while there is no
    /// SA. Returns whether any record is now to be confirmed.
    pub(super) fn question_lid(&mut self, lid: u32, owner: Gid, now: Millis) -> bool {
        // If the SA has given `owner` this LID too, the other entries with it are aliases of the
        // same port, or are disputed already.
        if self
            .list
            .iter()
            .any(|entry| entry.gid == owner && entry.lid == Some(lid))
        {
            return false;
        }
        let rivals = self
            .rivals(lid, owner)
            .filter(|entry| entry.machine.is_confirmed());
        rivals
            .map(|entry| entry.doubt(validity::Event::Suspected, now))
            .count()
            != 0
    }

    /// Handles the SA's answers, and resets what the entries record about one run of the worker.
    /// Called in each run before the peers look up their paths.
    pub(super) fn take_answers(
        &mut self,
        traffic_class: Option<u8>,
        sa: &mut SaProbe,
        ctx: &mut WorkCtx<'_>,
    ) {
        let mut in_flight = 0usize;
        for index in 0..self.list.len() {
            let Some(entry) = self.list.get_mut(index) else {
                break;
            };
            (entry.outcome, entry.is_used) = (None, false);
            let (new_lid, gid) = (entry.take_answer(sa, ctx), entry.gid);
            ctx.wake_at(entry.machine.tick(sa.is_silent(), ctx.now));
            in_flight = in_flight.saturating_add(matches!(entry.query, Query::Sent(_)).into());
            if let Some(lid) = new_lid {
                self.claim_lid(lid, gid, ctx.now);
            }
        }
        self.queries = Queries {
            in_flight,
            traffic_class,
        };
    }

    /// Finds or creates the entry for `gid`, and marks it as used in this run of the worker.
    pub(super) fn lookup(&mut self, gid: Gid, now: Millis) -> Result<(&mut Entry, &mut Queries)> {
        let index = self.list.partition_point(|entry| entry.gid < gid);
        if self.list.get(index).is_none_or(|entry| entry.gid != gid) {
            let entry = Entry {
                gid,
                machine: Machine::new(random_u32()),
                query: Query::None,
                record: None,
                lid: None,
                answered_at: None,
                outcome: None,
                is_used: true,
                used_at: now,
            };
            self.list.reserve(1, GFP_KERNEL)?;
            self.list
                .insert_within_capacity(index, KBox::new(entry, GFP_KERNEL)?)?;
        }
        let entry = self.list.get_mut(index).ok_or(ENOENT)?;
        (entry.is_used, entry.used_at) = (true, now);
        Ok((entry, &mut self.queries))
    }

    /// Prunes the entries that no peer has used in this run of the worker, so it must be called
    /// after the peers. Those with a record are kept, up to [`MAX_IDLE_PATHS`]. Unconfirmed records
    /// are queried again now, while there is still an SA to ask.
    pub(super) fn tend_idle(&mut self, sa: &SaProbe, ctx: &mut WorkCtx<'_>) {
        let idle = self
            .list
            .iter()
            .filter(|entry| !entry.is_used && entry.record.is_some());
        let excess = idle.clone().count().saturating_sub(MAX_IDLE_PATHS);
        let mut eviction = Eviction::new(idle.map(|entry| entry.used_at), excess);
        self.list.retain(|entry| {
            if entry.is_used {
                return true;
            }
            let is_kept = entry.record.is_some() && !eviction.takes(entry.used_at);
            if is_kept && !entry.machine.is_confirmed() && !sa.is_silent() {
                entry.ask(&mut self.queries, ctx);
            }
            is_kept
        });
    }
}
