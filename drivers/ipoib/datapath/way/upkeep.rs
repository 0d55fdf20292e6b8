// SPDX-License-Identifier: GPL-2.0

//! What the worker reads from a way, and changes in it.

use super::{UdRoute, Way};
use crate::{
    datapath::{
        backlog::{Backlog, Packet},
        burst::Burst,
        checksum,
        destination::Destination,
        oversize::Oversize,
        sender::{Health, Sender},
    },
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::outgoing::{GRACE, PATIENCE},
    mtu::Mode,
    route::{RcStatus, UdStatus},
    Millis,
};
use kernel::prelude::*;

/// How long waiting packets may count against their sockets, which may have other destinations.
const SOCKET_PATIENCE: Millis = 50;

#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    /// There was a packet since the last report.
    pub(crate) was_used: bool,
    /// And it went by RC.
    pub(crate) used_rc: bool,
    pub(crate) wants_rc: bool,
    pub(crate) sender: Option<Health>,
}

impl Way {
    pub(crate) fn report(&mut self, burst: &Burst<'_>) -> Report {
        let mut sender = self.sender.as_mut();
        // A completion says more than the event.
        if let Some(sender) = sender
            .as_mut()
            .filter(|sender| sender.pipe.qp().has_failed())
        {
            sender.pipe.reap(burst.statistics());
        }
        Report {
            was_used: mem::replace(&mut self.reported_packets, self.packets) != self.packets,
            wants_rc: self.wants_rc,
            sender: sender.as_ref().map(|sender| sender.health()),
            used_rc: sender.is_some_and(|sender| mem::take(&mut sender.was_used)),
        }
    }

    pub(in crate::datapath) fn packets(&self) -> u64 {
        self.packets
    }

    pub(crate) fn wants_rc(&self) -> bool {
        self.wants_rc
    }

    /// Says that the wish for a connection was heard. Waiting packets renew it.
    pub(crate) fn clear_wish(&mut self) {
        self.wants_rc = false;
    }

    /// Passes all packets for RC to `lane`, beginning with those that wait, or stops doing so.
    pub(crate) fn share(&mut self, lane: Option<u16>, to: &Destination, burst: &Burst<'_>) {
        self.shared_lane = lane;
        self.pump(to, burst);
    }

    /// Takes the state of the routes, sends what can be sent, and drops what has waited too long.
    ///
    /// Returns whether packets wait that the worker must come back for.
    pub(crate) fn update(
        &mut self,
        rc: RcStatus,
        ud: UdRoute,
        now: Millis,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> bool {
        self.next_rc = rc;
        let rc = if self.returning == 0 {
            rc
        } else {
            RcStatus::Coming
        };
        let mode = burst.common().mode();
        let has_changed = (self.rc, self.ud.status(), self.mode) != (rc, ud.status(), mode);
        (self.rc, self.ud, self.mode) = (rc, ud, mode);
        if has_changed {
            if rc == RcStatus::Up {
                self.set_stuck(false);
                self.release_senders(false, burst);
            }
            self.pump(to, burst);
        }
        if rc == RcStatus::Up {
            (self.wants_rc, self.is_watched) = (false, false);
            return false;
        }
        while self.backlog.age(now) >= Some(PATIENCE) {
            self.expire(burst);
        }
        let age = self.backlog.age(now);
        self.wants_rc |= age.is_some() && self.ud.status() == UdStatus::Up;
        self.set_stuck(age.is_some_and(|age| self.is_stuck || age >= GRACE));
        self.shed(burst);
        self.release_senders(age >= Some(SOCKET_PATIENCE), burst);
        self.is_watched = age.is_some();
        self.is_watched
    }

    fn expire(&mut self, burst: &Burst<'_>) {
        let Some((packet, ())) = self.backlog.pop() else {
            return;
        };
        let (common, mtu) = (burst.common(), burst.link.ud_mtu());
        let reason = match self.ud {
            UdRoute::Up(_) if packet.datagram_size() > mtu => {
                match Oversize::new(packet.skb, &common.device) {
                    // It has waited for a turn at UD, and its size is not at fault.
                    Ok(packet) if packet.may_split(mtu) => packet
                        .into_skb()
                        .map_or_else(|reason| reason, |skb| Counter::DropExpired.discard(skb)),
                    Ok(packet) => burst.link.complaints.add(packet, mtu, common),
                    Err(reason) => reason,
                }
            }
            _ => Counter::DropExpired.discard(packet.skb),
        };
        common.statistics.count(reason);
    }

    pub(in crate::datapath) fn attach(&mut self, sender: KBox<Sender>) -> Option<KBox<Sender>> {
        self.sender.replace(sender)
    }

    /// Packets wait until the next [`Way::update`].
    pub(in crate::datapath) fn detach(
        &mut self,
        to: &Destination,
        burst: &Burst<'_>,
    ) -> Option<KBox<Sender>> {
        self.post(to, burst);
        (self.rc, self.next_rc) = (RcStatus::Coming, RcStatus::Coming);
        self.wants_rc |= !self.backlog.is_empty();
        self.sender.take()
    }

    pub(crate) fn put_on_probation(&mut self, burst: &Burst<'_>) {
        if let Some(sender) = &mut self.sender {
            sender.put_on_probation(burst.statistics());
        }
    }

    /// Holds back the packets for RC until a call of [`Way::requeue`].
    pub(crate) fn expect_requeue(&mut self) {
        self.returning = self.returning.saturating_add(1);
    }

    /// Sends what a closed connection did not, ahead of what waits. A packet that may have
    /// arrived twice by now is dropped instead.
    pub(crate) fn requeue(&mut self, closed: &mut Sender, to: &Destination, burst: &Burst<'_>) {
        self.returning = self.returning.saturating_sub(1);
        if self.returning == 0 {
            self.rc = self.next_rc;
        }
        let may_have_arrived = closed.may_have_lost_acks();
        let later = self.backlog.take();
        let prefers_rc = burst.common().mode() == Mode::Connected;
        for (mut skb, ()) in closed.pipe.recover().drain() {
            let was_repeat = skb.tag();
            let result = match checksum::withdraw(&mut skb) {
                Ok(()) if was_repeat && may_have_arrived => Err(Counter::DropExpired.discard(skb)),
                Ok(()) => {
                    burst.statistics().count(Counter::Requeued);
                    let mut packet = Packet::new(skb, prefers_rc);
                    packet.is_repeat = was_repeat || may_have_arrived;
                    self.dispatch(packet, to, burst)
                }
                Err(cause) => Err(cause.discard(skb)),
            };
            if let Err(reason) = result {
                burst.statistics().count(reason);
            }
        }
        self.backlog.append(later);
        self.pump(to, burst);
    }

    pub(in crate::datapath) fn take_backlog(&mut self) -> Backlog {
        self.backlog.take()
    }
}
