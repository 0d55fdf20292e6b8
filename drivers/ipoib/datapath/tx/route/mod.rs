// SPDX-License-Identifier: GPL-2.0

//! What one lane knows of one destination, and what it does with a packet for it.

mod fallback;
mod memory;
mod update;

use super::{
    csum,
    frag::Oversize,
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

/// The gaps at which a stack repeats a question that was not answered.
const REPETITION: Range<Millis> = 200..1500;

/// How a destination is reached by UD.
#[derive(Clone)]
pub(crate) enum UdRoute {
    Coming,
    Up(Arc<UdDest>),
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

pub(crate) struct NeighTx {
    rc_tx: Option<KBox<RcTx>>,
    rc: RcStatus,
    ud: UdRoute,
    /// The mode at the last update.
    mode: Mode,
    /// The closed connections whose packets are on their way back. Later ones wait for them.
    returning: u32,
    /// What `rc` becomes when they are back.
    next_rc: RcStatus,
    /// The lane whose connection it uses.
    shared_lane: Option<u16>,
    backlog: Backlog,
    /// The worker knows that packets wait, and will come back for them.
    is_watched: bool,
    /// Its route is late, or its connection silent, so it gets less of the port's memory.
    is_stuck: bool,
    /// Its packets have waited so long that they no longer count against their sockets.
    has_released_senders: bool,
    /// Absent while it waits for a turn at the UD ring.
    waiter: Option<ListArc<Waiter>>,
    /// It has that turn, and sends from its backlog for as long as there is room.
    has_turn: bool,
    /// How many packets the stack has given it, now and at the last report.
    packets: u64,
    reported_packets: u64,
    /// A connection is wanted, and the worker has been told.
    wants_rc: bool,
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
            has_released_senders: false,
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

    /// The first half of [`NeighTx::submit`], out of line, for packets that have been here before.
    fn dispatch(&mut self, packet: Packet, to: &Neigh, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        match self.route(&packet) {
            Route::Rc => self.send_rc(packet, to, ctx),
            route => self.dispatch_unconnected(route, packet, to, ctx),
        }
    }

    #[inline(always)]
    fn send_rc(&mut self, packet: Packet, to: &Neigh, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let is_scarce = !ctx.shared().budget.usage().is_low();
        if is_scarce && self.backlog.is_empty() {
            or_discard!(self.admit(&packet, ctx), packet.skb);
        }
        let Some(rc_tx) = &mut self.rc_tx else {
            return self.hold(packet, to, ctx);
        };
        if packet.ip_size() > rc_tx.mtu {
            let mtu = rc_tx.mtu;
            return self.split_and_send_rc(packet, mtu, to, ctx);
        }
        if !self.backlog.is_empty() || !rc_tx.ring.make_room(ctx.stats()) {
            rc_tx.ring.await_all();
            return self.hold(packet, to, ctx);
        }
        let (size, mut skb) = (packet.skb.len(), packet.skb);
        or_discard!(csum::prepare_for_rc(&mut skb, rc_tx.leaves_checksums), skb);
        // The tag is all that the ring keeps of `packet`.
        skb.set_tag(packet.is_repeat);
        rc_tx.ring.push(skb, ())?;
        if is_scarce {
            // The transmit queue may be stopped until the next completion.
            rc_tx.ring.await_all();
        }
        rc_tx.was_used = true;
        if !mem::replace(&mut rc_tx.is_listed, true) {
            ctx.lane.busy.insert(rc_tx.slot);
        }
        ctx.datapath.reap_pending.set(&ctx.shared().worker);
        ctx.stats().count_sent(ctx.queue.index(), size);
        Ok(())
    }

    #[cold]
    fn split_and_send_rc(
        &mut self,
        packet: Packet,
        mtu: u32,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        let oversize = Oversize::new(packet.skb, &ctx.shared().device)?;
        if !oversize.may_split(mtu) {
            return Err(ctx.datapath.pmtu_queue.add(oversize, mtu, ctx.shared()));
        }
        oversize.split(mtu, ctx.stats(), |fragment| {
            let mut fragment = Packet::new(fragment, true);
            fragment.is_repeat = packet.is_repeat;
            self.dispatch(fragment, to, ctx)
        })
    }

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

    fn split_and_send_ud(
        &mut self,
        mut packet: Packet,
        target: Arc<UdDest>,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        let (mtu, is_fallback) = (ctx.datapath.ud_mtu(), packet.prefers_rc);
        let oversize = Oversize::new(packet.skb, &ctx.shared().device)?;
        match route(
            is_fallback.then_some(self.rc),
            UdStatus::Up,
            oversize.may_split(mtu),
        ) {
            Route::Ud => {
                ctx.stats().add(Counter::UdFallback, is_fallback.into());
                oversize.split(mtu, ctx.stats(), |fragment| {
                    ctx.send_ud(fragment, &target, is_fallback, false)
                })
            }
            Route::Wait => {
                packet.skb = oversize.into_skb()?;
                self.hold(packet, to, ctx)
            }
            _ => Err(ctx.datapath.pmtu_queue.add(oversize, mtu, ctx.shared())),
        }
    }

    fn request_rc(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        let lacks_rc = self.rc != RcStatus::Up && self.shared_lane.is_none();
        if lacks_rc && !mem::replace(&mut self.wants_rc, true) {
            to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
        }
    }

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

    /// Offers the waiting packets again, in their order.
    fn flush_backlog(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        if !self.backlog.is_empty() {
            self.offer_backlog(to, ctx);
        }
        match &mut self.rc_tx {
            Some(rc_tx) if !self.backlog.is_empty() => rc_tx.ring.await_all(),
            _ => {}
        }
        self.post(to, ctx);
    }

    fn offer_backlog(&mut self, to: &Neigh, ctx: &TxCtx<'_>) {
        let (mut waiting, had_turn) = (self.backlog.take(), self.has_turn);
        let is_connected = ctx.shared().mode() == Mode::Connected;
        while self.rc != RcStatus::Up || self.has_room(ctx) {
            let Some((mut packet, ())) = waiting.pop() else {
                break;
            };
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

    fn has_room(&mut self, ctx: &TxCtx<'_>) -> bool {
        let rc_tx = self.rc_tx.as_mut().filter(|_| self.backlog.is_empty());
        rc_tx.is_some_and(|rc_tx| rc_tx.ring.make_room(ctx.stats()))
    }

    /// Follows an interrupt from the connection or, if `is_tick`, stands in for one.
    pub(crate) fn complete(&mut self, is_tick: bool, to: &Neigh, ctx: &TxCtx<'_>) {
        let Some(rc_tx) = &mut self.rc_tx else {
            return;
        };
        match is_tick {
            true => rc_tx.ring.reap_tick(ctx.stats()),
            false => rc_tx.ring.reap(ctx.stats()),
        }
        if self.rc == RcStatus::Up {
            let is_stalled = health::is_stalled(rc_tx.ring.silent_ticks());
            self.set_stuck(is_stalled);
            self.release_senders(is_stalled, ctx);
            self.flush_backlog(to, ctx);
        }
        let Some(rc_tx) = &mut self.rc_tx else {
            return;
        };
        if matches!(rc_tx.health(), Health::Failed(_)) {
            to.notify_worker(NeighEvents::lane(ctx.queue.index()), ctx.shared());
        }
        if is_tick {
            rc_tx.is_listed = rc_tx.ring.outstanding() != 0;
            if rc_tx.is_listed {
                ctx.lane.busy.insert(rc_tx.slot);
            } else {
                let delivered = rc_tx.ring.delivered();
                rc_tx.monitor.note_idle(delivered);
            }
        }
    }
}
