// SPDX-License-Identifier: GPL-2.0

//! The methods through which the worker reads and changes a [`NeighTx`].
//!
//! The worker takes the lane's transmit lock to call them.

use super::{NeighTx, UdRoute};
use crate::{
    datapath::{
        neigh::Neigh,
        tx::{
            frag::Oversize,
            queue::{Backlog, Packet},
            rc::RcTx,
            TxCtx,
        },
    },
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    cm::active::Report,
    machine::outgoing::{GRACE, PATIENCE},
    mtu::Mode,
    route::{RcStatus, UdStatus},
    Millis,
};
use kernel::prelude::*;

/// How long waiting packets stay charged to their sockets. They are then orphaned, because a socket
/// may have packets for other neighbours too.
const SOCKET_PATIENCE: Millis = 50;

impl NeighTx {
    /// Tells the worker what has happened since the last report.
    pub(crate) fn report(&mut self, ctx: &TxCtx<'_>) -> Report {
        let mut rc_tx = self.rc_tx.as_mut();
        // If the QP has failed, poll its CQ first: a CQE gives the cause, which the asynchronous
        // event does not.
        if let Some(rc_tx) = rc_tx.as_mut().filter(|rc_tx| rc_tx.ring.qp().has_failed()) {
            rc_tx.ring.reap(ctx.stats());
        }
        Report {
            was_used: mem::replace(&mut self.reported_packets, self.packets) != self.packets,
            wants_rc: self.wants_rc,
            health: rc_tx.as_ref().map(|rc_tx| rc_tx.health()),
            used_rc: rc_tx.is_some_and(|rc_tx| mem::take(&mut rc_tx.was_used)),
        }
    }

    pub(crate) fn packets(&self) -> u64 {
        self.packets
    }

    /// Whether the connection has carried a packet since the last report.
    pub(crate) fn has_used_rc(&self) -> bool {
        self.rc_tx.as_ref().is_some_and(|rc_tx| rc_tx.was_used)
    }

    pub(crate) fn wants_rc(&self) -> bool {
        self.wants_rc
    }

    /// Acknowledges the request for a connection. Packets that still wait will request one again.
    pub(crate) fn clear_rc_request(&mut self) {
        self.wants_rc = false;
    }

    /// Hands all packets that prefer RC to `lane` from now on, beginning with the backlog. `None`
    /// ends the sharing.
    pub(crate) fn share(&mut self, lane: Option<u16>, to: &Neigh, ctx: &TxCtx<'_>) {
        self.shared_lane = lane;
        self.send_backlog(to, ctx);
    }

    /// Sets the RC status and the UD route, sends what can now be sent, and drops what has waited
    /// too long.
    ///
    /// Returns the age of the backlog, if it has packets. The worker must then come back for them.
    pub(crate) fn update(
        &mut self,
        rc: RcStatus,
        ud: UdRoute,
        now: Millis,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Option<Millis> {
        self.next_rc = rc;
        let rc = if self.returning == 0 {
            rc
        } else {
            RcStatus::Coming
        };
        let mode = ctx.shared().mode();
        let has_changed = (self.rc, self.ud.status(), self.mode) != (rc, ud.status(), mode);
        (self.rc, self.ud, self.mode) = (rc, ud, mode);
        if has_changed {
            if rc == RcStatus::Up {
                self.set_stuck(false);
                self.orphan_all(false, ctx);
            }
            self.send_backlog(to, ctx);
        }
        while self.backlog.age(now) >= Some(PATIENCE) {
            self.expire(ctx);
        }
        let age = self.backlog.age(now);
        self.is_watched = age.is_some();
        if rc == RcStatus::Up {
            // Only packets for UD can be waiting, and the connection's own state decides the rest.
            self.wants_rc = false;
            return age;
        }
        self.wants_rc |= age.is_some() && self.ud.status() == UdStatus::Up;
        self.set_stuck(age.is_some_and(|age| self.is_stuck || age >= GRACE));
        self.shed(ctx);
        self.orphan_all(age >= Some(SOCKET_PATIENCE), ctx);
        age
    }

    /// Drops the oldest packet of the backlog. If UD could have carried it but for its size, a
    /// too-big error is queued.
    fn expire(&mut self, ctx: &TxCtx<'_>) {
        let Some((packet, ())) = self.backlog.pop() else {
            return;
        };
        let (shared, mtu) = (ctx.shared(), ctx.datapath.ud_mtu());
        let reason = match self.ud {
            UdRoute::Up(_) if !packet.skb.is_gso() && packet.ip_size() > mtu => {
                match Oversize::new(packet.skb, &shared.device) {
                    // The packet could have been fragmented and only lacked a turn at the UD ring,
                    // so a too-big error would be wrong.
                    Ok(packet) if packet.may_split(mtu) => packet
                        .into_skb()
                        .map_or_else(|reason| reason, |skb| Counter::DropExpired.discard(skb)),
                    Ok(packet) => ctx.datapath.pmtu_queue.add(packet, mtu, shared),
                    Err(reason) => reason,
                }
            }
            _ => Counter::DropExpired.discard(packet.skb),
        };
        shared.stats.count(reason);
    }

    pub(crate) fn attach(&mut self, rc_tx: KBox<RcTx>) -> Option<KBox<RcTx>> {
        self.rc_tx.replace(rc_tx)
    }

    /// Rings the connection's doorbell a last time, and removes the connection. Packets that prefer
    /// RC then wait until the next [`NeighTx::update`].
    pub(crate) fn detach(&mut self, to: &Neigh, ctx: &TxCtx<'_>) -> Option<KBox<RcTx>> {
        self.post(to, ctx);
        (self.rc, self.next_rc) = (RcStatus::Coming, RcStatus::Coming);
        let (mut rc_tx, later) = (self.rc_tx.take()?, self.backlog.take());
        while let Some(mut packet) = rc_tx.flows.pop() {
            packet.is_patient = true;
            let result = self.backlog.push(packet, (), usize::MAX);
            result.unwrap_or_else(|cause| ctx.stats().count(cause));
        }
        self.backlog.append(later);
        self.wants_rc |= !self.backlog.is_empty();
        Some(rc_tx)
    }

    pub(crate) fn put_on_probation(&mut self, ctx: &TxCtx<'_>) {
        if let Some(rc_tx) = &mut self.rc_tx {
            rc_tx.put_on_probation(ctx.stats());
        }
    }

    /// Holds back the packets that prefer RC until the matching call of [`NeighTx::requeue`].
    pub(crate) fn expect_requeue(&mut self) {
        self.returning = self.returning.saturating_add(1);
    }

    /// Sends the packets that a closed connection did not deliver, ahead of the backlog.
    ///
    /// A packet that may have reached the peer twice already is dropped instead.
    pub(crate) fn requeue(&mut self, closed: &mut RcTx, to: &Neigh, ctx: &TxCtx<'_>) {
        self.returning = self.returning.saturating_sub(1);
        if self.returning == 0 {
            self.rc = self.next_rc;
        }
        let may_have_arrived = closed.may_have_lost_acks();
        let later = self.backlog.take();
        let prefers_rc = ctx.shared().mode() == Mode::Connected;
        for (mut skb, ()) in closed.ring.recover().drain() {
            let was_repeat = skb.tag();
            let result = match RcTx::withdraw(&mut skb) {
                Ok(()) if was_repeat && may_have_arrived => Err(Counter::DropExpired.discard(skb)),
                Ok(()) => {
                    ctx.stats().count(Counter::Requeued);
                    let mut packet = Packet::new(skb, prefers_rc);
                    (packet.is_repeat, packet.is_patient) = (was_repeat || may_have_arrived, true);
                    self.dispatch(packet, to, ctx)
                }
                Err(cause) => Err(cause.discard(skb)),
            };
            if let Err(reason) = result {
                ctx.stats().count(reason);
            }
        }
        self.backlog.append(later);
        self.send_backlog(to, ctx);
    }

    pub(crate) fn take_backlog(&mut self) -> Backlog {
        self.backlog.take()
    }
}
