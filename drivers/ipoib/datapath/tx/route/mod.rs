// SPDX-License-Identifier: GPL-2.0

//! [`NeighTx`], one lane's transmit state for one neighbour, which decides whether a packet is sent
//! by RC, is sent by UD, waits or is dropped.
//!
//! This file has the path of a packet and of a send completion. [`fallback`] shares the UD QP among
//! peers that lack a connection, [`full`] deals with a full send queue, [`memory`] applies the
//! port's memory budget, [`oversize`] cuts packets that are too large, and [`update`] has the
//! methods that the worker calls.

mod fallback;
mod full;
mod memory;
mod oversize;
mod update;

use super::{
    queue::{Backlog, Packet},
    rc::RcTx,
    ud::Waiter,
    TxCtx,
};
use crate::{
    budget::Budget,
    datapath::neigh::{Neigh, NeighEvents},
    stats::{or_discard, Counter},
};
use core::{mem, ops::Range};
use ipoib_proto::{
    cm::health::{self, Health},
    mtu::Mode,
    route::{route, RcStatus, Route, UdStatus},
    Millis,
};
use kernel::{list::ListArc, prelude::*, sync::Arc};
use rdma::UdDest;
use sync_ext::now_ms;

/// The intervals at which a stack repeats an ARP request or neighbour solicitation that got no
/// answer.
const REPETITION: Range<Millis> = 200..1500;

/// How a neighbour is reached by UD. The worker gives each [`NeighTx`] a copy.
#[derive(Clone)]
pub(crate) enum UdRoute {
    /// The path query or the multicast join has not finished.
    Coming,
    /// There is an AH for the neighbour.
    Up(Arc<UdDest>),
    /// The neighbour is unreachable, usually because the SA has refused the path query or the join.
    Down,
}

impl UdRoute {
    #[inline]
    fn status(&self) -> UdStatus {
        match self {
            Self::Coming => UdStatus::Coming,
            Self::Up(_) => UdStatus::Up,
            Self::Down => UdStatus::Down,
        }
    }
}

/// One lane's transmit state for one neighbour: its RC connection, its UD route and its backlog.
///
/// The [`Neigh`] owns one for each lane, and that lane's transmit lock guards it.
pub(crate) struct NeighTx {
    /// The lane's established connection to the neighbour.
    rc_tx: Option<KBox<RcTx>>,
    rc: RcStatus,
    ud: UdRoute,
    /// The interface's mode at the last [`NeighTx::update`].
    mode: Mode,
    /// How many closed connections have yet to return their unsent packets through
    /// [`NeighTx::requeue`]. Later packets wait for those, to stay in order.
    returning: u32,
    /// The value that `rc` takes when `returning` reaches zero.
    next_rc: RcStatus,
    /// The other lane whose connection this lane uses, instead of opening its own.
    shared_lane: Option<u16>,
    /// The packets that wait for a route, a connection or a turn at the UD ring.
    backlog: Backlog,
    /// The worker knows that the backlog has packets, and will come back to send or expire them.
    is_watched: bool,
    /// The route is late or the connection has stalled, so the neighbour gets less of the port's
    /// memory budget.
    is_stuck: bool,
    /// Packets have waited so long that they were orphaned, and no longer count against their
    /// sockets.
    has_orphaned: bool,
    /// The node for the list of peers that wait for a turn at the UD ring. `None` while the list
    /// has it.
    waiter: Option<ListArc<Waiter>>,
    /// It is this peer's turn at the UD ring, so the backlog is sent for as long as there is room.
    has_turn: bool,
    /// How many packets the stack has submitted.
    packets: u64,
    /// The value of `packets` at the last [`NeighTx::report`].
    reported_packets: u64,
    /// A connection is wanted, and the worker has been told.
    wants_rc: bool,
    /// When [`NeighTx::note_discovery`] last counted a discovery packet.
    discovery_at: Millis,
}

impl NeighTx {
    pub(crate) fn new(budget: &Arc<Budget>, waiter: ListArc<Waiter>) -> Self {
        Self {
            rc_tx: None,
            rc: RcStatus::default(),
            ud: UdRoute::Coming,
            mode: Mode::Connected,
            returning: 0,
            next_rc: RcStatus::default(),
            shared_lane: None,
            backlog: Backlog::new(budget),
            is_watched: false,
            is_stuck: false,
            has_orphaned: false,
            waiter: Some(waiter),
            has_turn: false,
            packets: 0,
            reported_packets: 0,
            wants_rc: false,
            discovery_at: 0,
        }
    }

    #[inline]
    pub(super) fn count_packet(&mut self) {
        self.packets = self.packets.wrapping_add(1);
    }

    /// Sends, queues or drops `packet`. Then rings the connection's doorbell, or defers that if the
    /// stack has more packets.
    #[inline(always)]
    pub(super) fn submit(
        &mut self,
        packet: Packet,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        let result = match self.route(&packet) {
            Route::Rc => self.send_rc(packet, to, ctx),
            route => self.dispatch_unconnected(route, packet, to, ctx),
        };
        match &mut self.rc_tx {
            Some(rc_tx) if ctx.has_more() => {
                if !mem::replace(&mut rc_tx.is_deferred, true) {
                    ctx.lane.deferred.insert(rc_tx.slot);
                }
            }
            _ => self.post(to, ctx),
        }
        result
    }

    #[inline(always)]
    fn route(&self, packet: &Packet) -> Route {
        route(packet.prefers_rc.then_some(self.rc), self.ud.status(), true)
    }

    /// Sends, queues or drops `packet` as [`NeighTx::submit`] does, but leaves the doorbell to the
    /// caller. This out-of-line copy is for packets that were submitted once before.
    fn dispatch(&mut self, packet: Packet, to: &Neigh, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        match self.route(&packet) {
            Route::Rc => self.send_rc(packet, to, ctx),
            route => self.dispatch_unconnected(route, packet, to, ctx),
        }
    }

    /// Adds `packet` to the connection's send queue, or has it wait if that is full or earlier
    /// packets wait.
    #[inline(always)]
    fn send_rc(&mut self, mut packet: Packet, to: &Neigh, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let is_scarce = !ctx.shared().budget.usage().is_low();
        if is_scarce {
            or_discard!(self.admit(&packet, ctx), packet.skb);
        }
        let Some(rc_tx) = &mut self.rc_tx else {
            return self.hold(packet, to, ctx);
        };
        if packet.skb.is_gso() {
            if !rc_tx.takes_whole(&mut packet) {
                return self.segment_and_send(packet, to, ctx);
            }
        } else if packet.ip_size() > rc_tx.mtu {
            let mtu = rc_tx.mtu;
            return self.split_and_send_rc(packet, mtu, to, ctx);
        }
        if !rc_tx.flows.is_empty() || !rc_tx.ring.make_room(ctx.stats()) {
            return self.await_room(packet, to, ctx);
        }
        rc_tx.push(packet, ctx)?;
        if is_scarce {
            // Ask for an interrupt, since the transmit queue may be stopped until a send completes.
            rc_tx.ring.await_all();
        }
        Ok(())
    }

    /// Handles a packet that this lane cannot send by RC now. The packet is handed to the lane
    /// whose connection is shared, sent by UD, added to the backlog or dropped.
    fn dispatch_unconnected(
        &mut self,
        route: Route,
        packet: Packet,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        match self.shared_lane.filter(|_| self.returning == 0) {
            _ if !packet.prefers_rc => {}
            Some(lane) => return ctx.datapath.hand_off(lane, to.address, packet),
            None => self.request_rc(to, ctx),
        }
        if route == Route::Ud && packet.skb.is_gso() && !ctx.cuts_on_ud(&packet) {
            return self.segment_and_send(packet, to, ctx);
        }
        let is_fallback = route == Route::Ud && packet.prefers_rc;
        if is_fallback && !self.may_fall_back(&packet, ctx) {
            return self.hold(packet, to, ctx);
        }
        match (route, &self.ud) {
            (Route::Wait, _) => self.hold(packet, to, ctx),
            (Route::Ud, UdRoute::Up(target)) if packet.datagram_size() <= ctx.datapath.ud_mtu() => {
                if packet.prefers_rc {
                    ctx.stats().count(Counter::UdFallback);
                }
                ctx.send_ud(packet.skb, target, packet.prefers_rc, true)
            }
            (Route::Ud, UdRoute::Up(target)) => {
                self.split_and_send_ud(packet, target.clone(), to, ctx)
            }
            _ => Err(Counter::DropUnreachable.discard(packet.skb)),
        }
    }

    /// Asks the worker for a connection, unless the lane has one, shares one or has already asked.
    fn request_rc(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        let lacks_rc = self.rc != RcStatus::Up && self.shared_lane.is_none();
        if lacks_rc && !mem::replace(&mut self.wants_rc, true) {
            to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
        }
    }

    /// Notes an outgoing ARP, neighbour discovery or DHCP packet. If it `heralds_rc`, asks for a
    /// connection ahead of the data.
    ///
    /// If the packet looks like a retry, or the UD route is down, this tells the worker, because
    /// the path record or the group membership may be out of date.
    pub(super) fn note_discovery(&mut self, heralds_rc: bool, to: &Neigh, ctx: &TxCtx<'_>) {
        if heralds_rc {
            self.request_rc(to, ctx);
        }
        let now = now_ms();
        let gap = now.saturating_sub(self.discovery_at);
        if gap >= REPETITION.start {
            self.discovery_at = now;
            if REPETITION.contains(&gap) || matches!(self.ud, UdRoute::Down) {
                to.notify_worker(NeighEvents::UNHEARD, ctx.shared());
            }
        }
    }

    /// Rings the connection's doorbell.
    #[inline(always)]
    pub(super) fn post(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        if let Some(rc_tx) = &mut self.rc_tx {
            rc_tx.is_deferred = false;
            rc_tx.ring.post(ctx.stats());
            if rc_tx.ring.has_failed() {
                to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
            }
        }
    }

    /// Dispatches the backlog's packets again, in order, and rings the doorbell.
    fn send_backlog(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        if !self.backlog.is_empty() {
            self.offer_backlog(to, ctx);
        }
        self.post(to, ctx);
    }

    /// Dispatches packets from the backlog until the turn at the UD ring, if it has one, ends.
    /// Packets that still cannot be sent return to the backlog, in order.
    fn offer_backlog(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        let (mut waiting, had_turn) = (self.backlog.take(), self.has_turn);
        let is_connected = ctx.shared().mode() == Mode::Connected;
        while let Some((mut packet, ())) = waiting.pop() {
            packet.prefers_rc &= is_connected;
            if let Err(reason) = self.dispatch(packet, to, ctx) {
                ctx.stats().count(reason);
            }
            if had_turn && !self.has_turn {
                break;
            }
        }
        self.backlog.append(waiting);
    }

    /// Polls the connection's send CQ, sends what waited for room, and tells the worker if the
    /// connection has failed. Returns whether the transmit queue should be woken.
    ///
    /// NAPI calls this after a CQ interrupt, and the reap tick calls it with `is_tick`.
    pub(crate) fn complete(&mut self, is_tick: bool, to: &Neigh, ctx: &TxCtx<'_>) -> bool {
        let Some(rc_tx) = &mut self.rc_tx else {
            return true;
        };
        let before = rc_tx.ring.delivered();
        match is_tick {
            true => rc_tx.ring.reap_tick(ctx.stats()),
            false => rc_tx.ring.reap(ctx.stats()),
        }
        let completed = rc_tx.ring.delivered().wrapping_sub(before);
        if self.rc == RcStatus::Up {
            let is_stalled = health::is_stalled(rc_tx.ring.silent_ticks());
            self.set_stuck(is_stalled);
            self.orphan_all(is_stalled, ctx);
        }
        let wakes = self.use_room(completed, is_tick, to, ctx);
        self.post(to, ctx);
        let Some(rc_tx) = &mut self.rc_tx else {
            return true;
        };
        if matches!(rc_tx.health(), Health::Failed(_)) {
            to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
        }
        if is_tick {
            let is_idle = rc_tx.ring.outstanding() == 0;
            if is_idle {
                let delivered = rc_tx.ring.delivered();
                rc_tx.monitor.note_idle(delivered);
            }
            // A limit that was cut needs one more tick, which lifts it if the ring is still idle.
            rc_tx.is_listed = !is_idle || rc_tx.ring.is_limited();
            if rc_tx.is_listed {
                ctx.lane.busy.insert(rc_tx.slot);
            }
        }
        wakes
    }
}
