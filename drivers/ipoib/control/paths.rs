// SPDX-License-Identifier: GPL-2.0

//! Path records, one for each remote GID.
//!
//! A record outlives the peers that use it, so that they can be reached again with no subnet
//! manager.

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

/// The most records that are kept for ports which have gone idle.
const MAX_IDLE_PATHS: usize = 16384;

/// A peer's path record, and the AH that was made from it for that peer's UD QP.
pub(super) struct PeerPath {
    pub(super) path: Path,
    pub(super) target: Arc<UdDest>,
}

/// What a pass allows path queries.
pub(super) struct Queries {
    in_flight: usize,
    /// Known once the broadcast group was joined.
    traffic_class: Option<u8>,
}

enum Query {
    None,
    Sent(PathQuery),
    /// It was refused, and the probe with this ticket will show whether by a working SA.
    Refused(Ticket),
}

/// All that is known of the path to one GID.
pub(super) struct Entry {
    gid: Gid,
    machine: Machine,
    query: Query,
    /// The latest answer, unless the SA has refused one since.
    pub(super) record: Option<Path>,
    /// The record's LID, which searches read.
    lid: Option<u32>,
    /// When the SA last granted or refused a query.
    pub(super) answered_at: Option<Millis>,
    /// How a query has ended in this pass.
    pub(super) outcome: Option<Result<(), Failure>>,
    /// A peer has used it in this pass.
    is_used: bool,
    used_at: Millis,
}

impl Entry {
    pub(super) fn status(&self) -> UdStatus {
        self.machine.status()
    }

    /// Has the SA asked again. The record stays in use meanwhile.
    pub(super) fn refresh(&mut self, now: Millis) {
        self.machine.refresh(now);
    }

    /// Sends a query if one is due. Returns whether it has tried to.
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

    /// Returns the LID, if the SA has given one that the entry did not have.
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

    /// Asks anew, and has packets wait for the answer as `event` demands.
    fn doubt(&mut self, event: validity::Event, now: Millis) {
        // The answer to the query in flight may be out of date already. The core would also repeat
        // that query to a subnet manager that is gone, for all of its timeout.
        self.query = Query::None;
        self.machine.doubt(event, now, random_u32());
    }
}

/// A session's path records, under the control mutex.
pub(super) struct Paths {
    /// In the order of their GIDs.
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

    /// Follows an event at the port, after which any LID may have changed.
    pub(super) fn doubt_all(&mut self, now: Millis) {
        for entry in self.list.iter_mut() {
            entry.doubt(validity::Event::Suspected, now);
        }
    }

    /// The entries that give `lid` for another GID than `owner`.
    fn rivals(&mut self, lid: u32, owner: Gid) -> impl Iterator<Item = &mut KBox<Entry>> {
        let entries = self.list.iter_mut();
        entries.filter(move |entry| entry.lid == Some(lid) && entry.gid != owner)
    }

    /// Takes the subnet manager's word that `lid` is `owner`'s. Records that give it for another
    /// GID go out of use until the SA has confirmed them.
    pub(super) fn claim_lid(&mut self, lid: u32, owner: Gid, now: Millis) {
        self.rivals(lid, owner)
            .for_each(|entry| entry.doubt(validity::Event::Disputed, now));
    }

    /// The same for a peer's word, which must not cut off another peer while there is no SA.
    /// Returns whether it has put any record in doubt.
    pub(super) fn question_lid(&mut self, lid: u32, owner: Gid, now: Millis) -> bool {
        // The SA has given the peer that LID too, so the others are its aliases or are disputed.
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

    /// Begins a pass.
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

    /// The entry for `gid`, which is made if there is none. It counts as used in this pass.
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

    /// Ends a pass. Of the entries that no peer has used, it keeps those that have a record, and
    /// has the ones in doubt confirmed while there is still an SA to ask.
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
