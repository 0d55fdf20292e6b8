// SPDX-License-Identifier: GPL-2.0

//! Packets that their route cannot carry as they are: GSO packets, and those above its MTU.

use super::NeighTx;
use crate::{
    datapath::{
        neigh::Neigh,
        tx::{frag::Oversize, queue::Packet, TxCtx},
    },
    stats::Counter,
};
use ipoib_proto::route::{route, Route, UdStatus};
use kernel::sync::Arc;
use rdma::UdDest;

impl NeighTx {
    /// Cuts a GSO packet into its segments, and dispatches each.
    ///
    /// The stack does that for a peer that is known to need it. This is for a packet whose route
    /// has changed since, or that the peer's driver would not accept.
    #[cold]
    pub(super) fn segment_and_send(
        &mut self,
        packet: Packet,
        to: &Neigh,
        ctx: &TxCtx<'_>,
    ) -> Result<(), Counter> {
        ctx.stats().count(Counter::GsoSegmented);
        let (skb, state) = packet.into_parts();
        let result = skb.segment(&ctx.shared().device, |segment| {
            let result = self.dispatch(state.into_packet(segment), to, ctx);
            result.unwrap_or_else(|cause| ctx.stats().count(cause));
        });
        Ok(result?)
    }

    /// Handles a packet that exceeds the connection's `mtu`: fragments it if that is allowed, and
    /// otherwise drops it and queues a too-big error.
    #[cold]
    pub(super) fn split_and_send_rc(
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
            (fragment.is_repeat, fragment.is_patient) = (packet.is_repeat, packet.is_patient);
            self.dispatch(fragment, to, ctx)
        })
    }

    /// Handles a packet that exceeds the UD MTU: fragments it if that is allowed. Otherwise the
    /// packet waits for a connection that may still come, or is dropped with a too-big error.
    pub(super) fn split_and_send_ud(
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
}
