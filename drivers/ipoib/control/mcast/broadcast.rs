// SPDX-License-Identifier: GPL-2.0

//! What the broadcast group means for the whole link: its parameters, and its carrier.

use super::diagnosis::Diagnosis;
use crate::{
    control::{ctx::WorkCtx, time::NEVER},
    datapath::UdRoute,
};
use ipoib_proto::{wire::Header, Millis};
use kernel::{prelude::*, sync::Arc};
use rdma::{sa, Qp};

/// The pause before each announcement of ourselves. The first lets the stack start its queues, and
/// the others are for peers that rejoin later than we do.
const ANNOUNCEMENT_GAPS: [Millis; 4] = [50, 400, 800, 1600];

/// The core reports lost memberships one by one. This is time enough to hear of the broadcast
/// group's, so that no group is made again with parameters that are out of date.
const LOSS_PAUSE: Millis = 20;

pub(crate) struct Broadcast {
    pub(super) ud_qp: Arc<Qp>,
    port_mtu: u32,
    /// The broadcast group, as it was last joined. Other groups must match it.
    pub(super) model: Option<sa::Group>,
    /// Changes with the model's parameters.
    pub(super) generation: u32,
    /// The broadcast group's route, and how often that has changed.
    pub(crate) route: UdRoute,
    pub(super) route_changes: u32,
    is_joined: bool,
    paused_until: Millis,
    announcements: usize,
    announce_at: Millis,
    pub(super) diagnosis: Diagnosis,
}

impl Broadcast {
    pub(crate) fn new(ud_qp: Arc<Qp>, port_mtu: u32) -> Self {
        Self {
            ud_qp,
            port_mtu,
            model: None,
            generation: 0,
            route: UdRoute::Coming,
            route_changes: 0,
            is_joined: false,
            paused_until: 0,
            announcements: 0,
            announce_at: NEVER,
            diagnosis: Diagnosis::NONE,
        }
    }

    /// When other groups may be joined.
    pub(super) fn joins_from(&self) -> Millis {
        if self.is_joined {
            self.paused_until
        } else {
            NEVER
        }
    }

    pub(super) fn note_loss(&mut self, is_broadcast: bool, now: Millis) {
        self.is_joined &= !is_broadcast;
        self.paused_until = now.saturating_add(LOSS_PAUSE);
    }

    /// Takes the answer to the broadcast join.
    pub(super) fn adopt(&mut self, group: &sa::Group, ctx: &mut WorkCtx<'_>) -> Result {
        self.ud_qp.set_qkey(group.qkey())?;
        ctx.datapath.ud_tx.lock().set_qkey(group.qkey());
        let mtu = group.mtu().saturating_sub(Header::LEN as u32);
        ctx.datapath.set_ud_mtu(mtu.min(self.port_mtu));
        if self
            .model
            .replace(*group)
            .is_some_and(|old| !old.is_same_model(group))
        {
            self.generation = self.generation.wrapping_add(1);
        }
        (self.is_joined, self.diagnosis) = (true, Diagnosis::NONE);
        ctx.wake_after(0);
        Ok(())
    }

    /// The broadcast group can be sent to.
    pub(super) fn open(&mut self, ctx: &WorkCtx<'_>) {
        ctx.settings.raise_carrier(ctx.datapath.ud_mtu());
        self.announcements = 0;
        self.plan_announcement(ctx);
    }

    /// The subnet administrator will not have us in the broadcast group.
    pub(super) fn shut(&mut self, ctx: &WorkCtx<'_>) {
        ctx.settings.lower_carrier();
        self.diagnosis.inquire(ctx);
    }

    fn plan_announcement(&mut self, ctx: &WorkCtx<'_>) {
        let gap = ANNOUNCEMENT_GAPS.get(self.announcements);
        self.announce_at = gap.map_or(NEVER, |&gap| ctx.after(gap));
    }

    /// Tells peers that we may have a new address, a new LID, or none of our connections.
    pub(super) fn announce(&mut self, ctx: &mut WorkCtx<'_>) {
        if ctx.now >= self.announce_at {
            ctx.settings.announce();
            self.announcements = self.announcements.saturating_add(1);
            self.plan_announcement(ctx);
        }
        ctx.wake_at(Some(self.announce_at));
    }
}
