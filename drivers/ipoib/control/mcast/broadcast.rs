// SPDX-License-Identifier: GPL-2.0

//! What the broadcast group decides for the whole interface: the link's parameters and the carrier.

use super::diagnosis::Diagnosis;
use crate::{
    control::{ctx::WorkCtx, time::NEVER},
    datapath::UdRoute,
};
use ipoib_proto::{wire::Header, Millis};
use kernel::{prelude::*, sync::Arc};
use rdma::{sa, Qp};

/// The delay before each gratuitous ARP and neighbour advertisement after a broadcast join. The
/// first lets the stack start its queues, and the others reach peers that rejoin later than we do.
const ANNOUNCEMENT_GAPS: [Millis; 4] = [50, 400, 800, 1600];

/// How long other groups wait to rejoin after any membership is lost. The IB core reports losses
/// one by one, and this is long enough to hear of the broadcast group's, so that no group is
/// recreated with stale parameters.
const LOSS_PAUSE: Millis = 20;

/// The state of the broadcast group that the other groups and the carrier depend on. The join
/// itself belongs to an ordinary `Group`. `Groups` owns this, under the control mutex.
pub(crate) struct Broadcast {
    pub(super) ud_qp: Arc<Qp>,
    port_mtu: u32,
    /// The broadcast group's record from its latest join. Other groups are joined with its
    /// parameters.
    pub(super) model: Option<sa::Group>,
    /// Incremented whenever the parameters in `model` change, which makes the other groups rejoin.
    pub(super) generation: u32,
    /// The broadcast group's route.
    pub(crate) route: UdRoute,
    /// Incremented whenever `route` is set, so that groups which borrow the route notice.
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

    /// The earliest time at which other groups may be joined: `NEVER` until the broadcast group is.
    pub(super) fn joins_from(&self) -> Millis {
        if self.is_joined {
            self.paused_until
        } else {
            NEVER
        }
    }

    /// Records that a group has lost its membership, and delays joins by [`LOSS_PAUSE`].
    pub(super) fn note_loss(&mut self, is_broadcast: bool, now: Millis) {
        self.is_joined &= !is_broadcast;
        self.paused_until = now.saturating_add(LOSS_PAUSE);
    }

    /// Applies the Q_Key and the MTU from a successful broadcast join, and lets other groups join.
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

    /// Raises the carrier and schedules the announcements, once the broadcast group can be sent to.
    pub(super) fn open(&mut self, ctx: &WorkCtx<'_>) {
        ctx.settings.raise_carrier(ctx.datapath.ud_mtu());
        self.announcements = 0;
        self.plan_announcement(ctx);
    }

    /// Lowers the carrier and starts a diagnosis, after the SA has refused the broadcast join.
    pub(super) fn shut(&mut self, ctx: &WorkCtx<'_>) {
        ctx.settings.lower_carrier();
        self.diagnosis.inquire(ctx);
    }

    fn plan_announcement(&mut self, ctx: &WorkCtx<'_>) {
        let gap = ANNOUNCEMENT_GAPS.get(self.announcements);
        self.announce_at = gap.map_or(NEVER, |&gap| ctx.after(gap));
    }

    /// Has the stack send the next announcement if it is due. That tells peers that we may have a
    /// new address or a new LID, or may have lost our connections.
    pub(super) fn announce(&mut self, ctx: &mut WorkCtx<'_>) {
        if ctx.now >= self.announce_at {
            ctx.settings.announce();
            self.announcements = self.announcements.saturating_add(1);
            self.plan_announcement(ctx);
        }
        ctx.wake_at(Some(self.announce_at));
    }
}
