// SPDX-License-Identifier: GPL-2.0

//! Our side of the exchange of CM messages.

use super::{ActiveConn, Stage};
use crate::{
    control::{
        ctx::{WorkCtx, NO_CAUSE},
        hw::CONN_PARAM,
        paths::PeerPath,
        status::Failure,
    },
    datapath::RcTx,
    stats::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::outgoing::Event,
    wire::{Greeting, Hello, ServiceForm},
};
use kernel::prelude::*;
use rdma::cm::{self, Id, Reject};

impl ActiveConn {
    /// Sends the REQ.
    pub(super) fn dial(
        &mut self,
        form: ServiceForm,
        route: &PeerPath,
        ctx: &mut WorkCtx<'_>,
    ) -> Result {
        let (ib, recv_cq) = (ctx.ib, ctx.datapath.srq_cq(self.lane));
        let rc_tx = ctx.drains.track_rc_tx(|slot| {
            let ring = ib.new_rc_ring(recv_cq, self.lane, slot)?;
            Ok(KBox::new(RcTx::new(ring, slot), GFP_KERNEL)?)
        })?;
        let service_id = form.service_id(self.neigh.address.qpn);
        let greeting = Greeting::new(ctx.hello(), ctx.datapath.shared.negotiates_checksums());
        match Id::send_req(
            rc_tx.ring.qp(),
            &route.path,
            service_id,
            &CONN_PARAM,
            greeting.as_bytes(),
            ib.notify(),
        ) {
            Ok(id) => {
                self.stage = Stage::Dialing { id, rc_tx };
                Ok(())
            }
            Err(error) => {
                self.drain(rc_tx, false, ctx);
                Err(error)
            }
        }
    }

    pub(super) fn interpret(&mut self, event: cm::Event, ctx: &mut WorkCtx<'_>) -> Option<Event> {
        Some(match event {
            cm::Event::RepReceived(private) => self.confirm(&private, ctx),
            cm::Event::RejReceived(reason) => self.suffer(Failure::of_reject(reason), ctx),
            cm::Event::DreqReceived => Event::Disconnected,
            cm::Event::TimedOut => {
                self.doubts_path = true;
                self.suffer(Failure::NoAnswer, ctx)
            }
            cm::Event::Established => return None,
        })
    }

    /// Answers the REP.
    fn confirm(&mut self, private: &[u8], ctx: &mut WorkCtx<'_>) -> Event {
        let Stage::Dialing { id, rc_tx } = &mut self.stage else {
            return Event::Tick;
        };
        let ours = ctx.hello();
        // A connection that carries less than UD does is of no use.
        let is_sound = |hello: &Hello| {
            hello.qpn() == self.neigh.address.qpn && hello.mtu() >= ctx.datapath.ud_mtu()
        };
        let Some(theirs) = Hello::parse(private).ok().filter(is_sound) else {
            // Dropping the ID sends a REJ too.
            let _ = id.send_rej(Reject::CONSUMER, ours.as_bytes());
            return self.suffer(Failure::BadReply, ctx);
        };
        if id
            .send_rtu(rc_tx.ring.qp(), &CONN_PARAM, ours.as_bytes())
            .is_err()
        {
            return self.suffer(Failure::LocalError, ctx);
        }
        rc_tx.mtu = theirs.mtu();
        rc_tx.leaves_checksums = ctx.agrees_on_checksums(private);
        if let Stage::Dialing { id, rc_tx } = mem::replace(&mut self.stage, Stage::Closed) {
            let qp = rc_tx.ring.qp().clone();
            if let Some(rc_tx) = ctx.datapath.attach(&self.neigh, self.lane, rc_tx) {
                self.stage = Stage::Dialing { id, rc_tx };
                return self.suffer(Failure::LocalError, ctx);
            }
            self.stage = Stage::Open {
                id,
                qp,
                mtu: theirs.mtu(),
            };
        }
        (self.opened, self.failure) = (self.opened.saturating_add(1), None);
        self.trying_since = None;
        self.note("opened", NO_CAUSE, ctx);
        ctx.count(Counter::Opened);
        self.rc_used_at = ctx.now;
        Event::Connected
    }
}
