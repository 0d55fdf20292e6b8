// SPDX-License-Identifier: GPL-2.0

//! Our side of the exchange of CM messages.

use super::{Outgoing, Stage};
use crate::{
    control::{
        hardware::CONN_PARAM, journal::NO_CAUSE, pass::Pass, peers::Route, trouble::Trouble,
    },
    datapath::Sender,
    statistics::Counter,
};
use core::mem;
use ipoib_proto::{
    machine::outgoing::Event,
    wire::{Greeting, Hello, ServiceForm},
};
use kernel::prelude::*;
use rdma::cm::{self, Id, Reject};

impl Outgoing {
    /// Sends the REQ.
    pub(super) fn dial(&mut self, form: ServiceForm, route: &Route, pass: &mut Pass<'_>) -> Result {
        let (hardware, recv_cq) = (pass.hardware, pass.link.shared_receiver(self.lane));
        let sender = pass.drains.track_sender(|slot| {
            let pipe = hardware.new_pipe(recv_cq, self.lane, slot)?;
            Ok(KBox::new(Sender::new(pipe, slot), GFP_KERNEL)?)
        })?;
        let service_id = form.service_id(self.destination.address.qpn);
        let greeting = Greeting::new(pass.hello(), pass.link.common.negotiates_checksums());
        match Id::send_req(
            sender.pipe.qp(),
            &route.path,
            service_id,
            &CONN_PARAM,
            greeting.as_bytes(),
            hardware.alarm(),
        ) {
            Ok(id) => {
                self.stage = Stage::Dialing { id, sender };
                Ok(())
            }
            Err(error) => {
                self.drain(sender, false, pass);
                Err(error)
            }
        }
    }

    pub(super) fn interpret(&mut self, event: cm::Event, pass: &mut Pass<'_>) -> Option<Event> {
        Some(match event {
            cm::Event::RepReceived(private) => self.confirm(&private, pass),
            cm::Event::RejReceived(reason) => self.suffer(Trouble::of_reject(reason), pass),
            cm::Event::DreqReceived => Event::Disconnected,
            cm::Event::TimedOut => {
                self.doubts_path = true;
                self.suffer(Trouble::NoAnswer, pass)
            }
            cm::Event::Established => return None,
        })
    }

    /// Answers the REP.
    fn confirm(&mut self, private: &[u8], pass: &mut Pass<'_>) -> Event {
        let Stage::Dialing { id, sender } = &mut self.stage else {
            return Event::Tick;
        };
        let ours = pass.hello();
        // A connection that carries less than UD does is of no use.
        let is_sound = |hello: &Hello| {
            hello.qpn() == self.destination.address.qpn && hello.mtu() >= pass.link.ud_mtu()
        };
        let Some(theirs) = Hello::parse(private).ok().filter(is_sound) else {
            // Dropping the ID sends a REJ too.
            let _ = id.send_rej(Reject::CONSUMER, ours.as_bytes());
            return self.suffer(Trouble::BadReply, pass);
        };
        if id
            .send_rtu(sender.pipe.qp(), &CONN_PARAM, ours.as_bytes())
            .is_err()
        {
            return self.suffer(Trouble::LocalError, pass);
        }
        sender.mtu = theirs.mtu();
        sender.leaves_checksums = pass.agrees_on_checksums(private);
        if let Stage::Dialing { id, sender } = mem::replace(&mut self.stage, Stage::Closed) {
            let qp = sender.pipe.qp().clone();
            if let Some(sender) = pass.link.attach(&self.destination, self.lane, sender) {
                self.stage = Stage::Dialing { id, sender };
                return self.suffer(Trouble::LocalError, pass);
            }
            self.stage = Stage::Open {
                id,
                qp,
                mtu: theirs.mtu(),
            };
        }
        (self.opened, self.trouble) = (self.opened.saturating_add(1), None);
        self.trying_since = None;
        self.note("opened", NO_CAUSE, pass);
        pass.count(Counter::Opened);
        self.rc_used_at = pass.now;
        Event::Connected
    }
}
