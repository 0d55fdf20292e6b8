// SPDX-License-Identifier: GPL-2.0

//! What one lane knows of one destination, and what it does with a packet for it.

mod fallback;
mod memory;
mod upkeep;

pub(crate) use upkeep::Report;

use super::{
    backlog::{Backlog, Packet},
    budget::Budget,
    burst::Burst,
    checksum,
    destination::{Destination, News},
    outbox::Waiter,
    oversize::Oversize,
    sender::{Health, Sender},
};
use crate::statistics::{or_discard, Counter};
use core::{mem, ops::Range};
use ipoib_proto::{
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

pub(crate) struct Way {
    sender: Option<KBox<Sender>>,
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

impl Way {
    pub(super) fn new(budget: &Arc<Budget>, waiter: ListArc<Waiter>) -> Self {
        Self {
            sender: None,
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
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        let result = match self.route(&packet) {
            Route::Rc => self.send_connected(packet, to, burst),
            route => self.dispatch_unconnected(route, packet, to, burst),
        };
        match &mut self.sender {
            Some(sender) if burst.has_more() => {
                if !mem::replace(&mut sender.is_deferred, true) {
                    burst.lane.deferred.insert(sender.slot);
                }
            }
            _ => self.post(to, burst),
        }
        result
    }

    #[inline(always)]
    fn route(&self, packet: &Packet) -> Route {
        route(packet.prefers_rc.then_some(self.rc), self.ud.status(), true)
    }

    /// The first half of [`Way::submit`], out of line, for packets that have been here before.
    fn dispatch(
        &mut self,
        packet: Packet,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        match self.route(&packet) {
            Route::Rc => self.send_connected(packet, to, burst),
            route => self.dispatch_unconnected(route, packet, to, burst),
        }
    }

    #[inline(always)]
    fn send_connected(
        &mut self,
        packet: Packet,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        let is_scarce = !burst.common().budget.usage().is_low();
        if is_scarce && self.backlog.is_empty() {
            or_discard!(self.admit(&packet, burst), packet.skb);
        }
        let Some(sender) = &mut self.sender else {
            return self.hold(packet, to, burst);
        };
        if packet.ip_size() > sender.mtu {
            let mtu = sender.mtu;
            return self.send_connected_in_pieces(packet, mtu, to, burst);
        }
        if !self.backlog.is_empty() || !sender.pipe.make_room(burst.statistics()) {
            sender.pipe.await_all();
            return self.hold(packet, to, burst);
        }
        let (size, mut skb) = (packet.skb.len(), packet.skb);
        or_discard!(
            checksum::prepare_for_rc(&mut skb, sender.leaves_checksums),
            skb
        );
        // The tag is all that the ring keeps of `packet`.
        skb.set_tag(packet.is_repeat);
        sender.pipe.push(skb, ())?;
        if is_scarce {
            // The transmit queue may be stopped until the next completion.
            sender.pipe.await_all();
        }
        sender.was_used = true;
        if !mem::replace(&mut sender.is_listed, true) {
            burst.lane.busy.insert(sender.slot);
        }
        burst.link.pulse.beat(&burst.common().worker);
        burst.statistics().count_sent(burst.queue.index(), size);
        Ok(())
    }

    #[cold]
    fn send_connected_in_pieces(
        &mut self,
        packet: Packet,
        mtu: u32,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        let oversize = Oversize::new(packet.skb, &burst.common().device)?;
        if !oversize.may_split(mtu) {
            return Err(burst.link.complaints.add(oversize, mtu, burst.common()));
        }
        oversize.split(mtu, burst.statistics(), |piece| {
            let mut piece = Packet::new(piece, true);
            piece.is_repeat = packet.is_repeat;
            self.dispatch(piece, to, burst)
        })
    }

    fn dispatch_unconnected(
        &mut self,
        route: Route,
        packet: Packet,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        match self.shared_lane.filter(|_| self.returning == 0) {
            _ if !packet.prefers_rc => {}
            Some(lane) => return burst.link.pass_to(lane, to.address, packet),
            None => self.wish_for_rc(to, burst),
        }
        let stands_in = route == Route::Ud && packet.prefers_rc;
        if stands_in && !self.may_fall_back(&packet, burst) {
            return self.hold(packet, to, burst);
        }
        match (route, &self.ud) {
            (Route::Wait, _) => self.hold(packet, to, burst),
            (Route::Ud, UdRoute::Up(target)) if packet.datagram_size() <= burst.link.ud_mtu() => {
                if packet.prefers_rc {
                    burst.statistics().count(Counter::UdFallback);
                }
                burst.send_datagram(packet.skb, target, packet.prefers_rc, true)
            }
            (Route::Ud, UdRoute::Up(target)) => {
                self.send_datagram_in_pieces(packet, target.clone(), to, burst)
            }
            _ => Err(Counter::DropUnreachable.discard(packet.skb)),
        }
    }

    fn send_datagram_in_pieces(
        &mut self,
        mut packet: Packet,
        target: Arc<UdDest>,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Result<(), Counter> {
        let (mtu, stands_in) = (burst.link.ud_mtu(), packet.prefers_rc);
        let oversize = Oversize::new(packet.skb, &burst.common().device)?;
        match route(
            stands_in.then_some(self.rc),
            UdStatus::Up,
            oversize.may_split(mtu),
        ) {
            Route::Ud => {
                burst
                    .statistics()
                    .add(Counter::UdFallback, stands_in.into());
                oversize.split(mtu, burst.statistics(), |piece| {
                    burst.send_datagram(piece, &target, stands_in, false)
                })
            }
            Route::Wait => {
                packet.skb = oversize.into_skb()?;
                self.hold(packet, to, burst)
            }
            _ => Err(burst.link.complaints.add(oversize, mtu, burst.common())),
        }
    }

    fn wish_for_rc(&mut self, to: &Destination, burst: &Burst<'_>) {
        let lacks_rc = self.rc != RcStatus::Up && self.shared_lane.is_none();
        if lacks_rc && !mem::replace(&mut self.wants_rc, true) {
            to.tell_worker(News::lane(burst.queue.index()), burst.common());
        }
    }

    pub(super) fn note_discovery(&mut self, heralds_rc: bool, to: &Destination, burst: &Burst<'_>) {
        if heralds_rc {
            self.wish_for_rc(to, burst);
        }
        let now = now_ms();
        let gap = now.saturating_sub(self.discovery_at);
        if gap >= REPETITION.start {
            self.discovery_at = now;
            if REPETITION.contains(&gap) || matches!(self.ud, UdRoute::Down) {
                to.tell_worker(News::UNHEARD, burst.common());
            }
        }
    }

    /// Rings the connection's doorbell.
    #[inline(always)]
    pub(super) fn post(&mut self, to: &Destination, burst: &Burst<'_>) {
        if let Some(sender) = &mut self.sender {
            sender.is_deferred = false;
            sender.pipe.post(burst.statistics());
            if sender.pipe.has_failed() {
                to.tell_worker(News::lane(burst.queue.index()), burst.common());
            }
        }
    }

    /// Offers the waiting packets again, in their order.
    fn pump(&mut self, to: &Destination, burst: &Burst<'_>) {
        if !self.backlog.is_empty() {
            self.offer_backlog(to, burst);
        }
        match &mut self.sender {
            Some(sender) if !self.backlog.is_empty() => sender.pipe.await_all(),
            _ => {}
        }
        self.post(to, burst);
    }

    fn offer_backlog(&mut self, to: &Destination, burst: &Burst<'_>) {
        let (mut waiting, had_turn) = (self.backlog.take(), self.has_turn);
        let is_connected = burst.common().mode() == Mode::Connected;
        while self.rc != RcStatus::Up || self.has_room(burst) {
            let Some((mut packet, ())) = waiting.pop() else {
                break;
            };
            packet.prefers_rc &= is_connected;
            if let Err(reason) = self.dispatch(packet, to, burst) {
                burst.statistics().count(reason);
            }
            if had_turn && !self.has_turn {
                break;
            }
        }
        self.backlog.append(waiting);
    }

    fn has_room(&mut self, burst: &Burst<'_>) -> bool {
        let sender = self.sender.as_mut().filter(|_| self.backlog.is_empty());
        sender.is_some_and(|sender| sender.pipe.make_room(burst.statistics()))
    }

    /// Follows an interrupt from the connection or, if `is_sweep`, stands in for one.
    pub(super) fn complete(&mut self, is_sweep: bool, to: &Destination, burst: &Burst<'_>) {
        let Some(sender) = &mut self.sender else {
            return;
        };
        match is_sweep {
            true => sender.pipe.sweep(burst.statistics()),
            false => sender.pipe.reap(burst.statistics()),
        }
        if self.rc == RcStatus::Up {
            let is_stalled = sender.is_stalled();
            self.set_stuck(is_stalled);
            self.release_senders(is_stalled, burst);
            self.pump(to, burst);
        }
        let Some(sender) = &mut self.sender else {
            return;
        };
        if matches!(sender.health(), Health::Failed(_) | Health::Forgotten) {
            to.tell_worker(News::lane(burst.queue.index()), burst.common());
        }
        if is_sweep {
            sender.is_listed = sender.pipe.outstanding() != 0;
            if sender.is_listed {
                burst.lane.busy.insert(sender.slot);
            } else {
                sender.delivered_when_idle = sender.pipe.delivered();
            }
        }
    }
}
