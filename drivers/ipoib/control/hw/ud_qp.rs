// SPDX-License-Identifier: GPL-2.0

//! The UD QP, whose number is part of the interface's hardware address.

use super::{identity::Identity, IbResources};
use crate::{
    datapath::{discard_receives, RecvCq, UdRing},
    shared::{CqHandler, Shared, Source, UD_LANE},
    stats::Counter,
};
use ipoib_proto::wire::{Grh, Header, LinkAddress, Qpn};
use kernel::{prelude::*, sync::Arc};
use net::DropReason;
use rdma::{BufferConfig, PortState, Qp, SendQueue};

/// Omni-Path's largest MTU, the only one that is not a power of two.
const OPA_MTU: u32 = 10240;

/// An interface's UD QP, with its receive CQ and send ring. `Control` owns it, under the control
/// mutex, and keeps it across sessions so that the interface's address stays the same.
pub(crate) struct UdQp {
    pub(crate) qp: Arc<Qp>,
    pub(crate) recv_cq: RecvCq,
    /// The send ring. It is `None` while a session has it, and for good if the QP could not be
    /// reset.
    pub(crate) ring: Option<UdRing>,
    handler: Arc<CqHandler>,
}

impl UdQp {
    /// Creates the QP and its CQs. No receive buffers are allocated until [`UdQp::start`].
    pub(crate) fn new(ib: &IbResources, port: &PortState) -> Result<Self> {
        let handler = CqHandler::new(&ib.shared, UD_LANE, Source::UdSends)?;
        let buffers = BufferConfig {
            count: ib.rings().now.rx_pending,
            size: port.max_mtu.saturating_add(Grh::LEN as u32),
        };
        let (queue, recv_cq) = SendQueue::datagram(
            &ib.pd,
            ib.send_config(UD_LANE, &handler),
            buffers,
            ib.receive_completions(UD_LANE)?,
        )?;
        ib.moderate_new(&recv_cq)?;
        Ok(Self {
            qp: queue.qp().clone(),
            recv_cq,
            ring: Some(UdRing::new(queue, handler.clone(), &ib.shared.budget)),
            handler,
        })
    }

    /// The largest IP packet that the QP can receive: the largest IB MTU that fits its buffers,
    /// less the IPoIB header.
    pub(crate) fn mtu(&self) -> u32 {
        let room = self.recv_cq.queue().size().saturating_sub(Grh::LEN as u32);
        let link_mtu = match room {
            OPA_MTU.. => OPA_MTU,
            _ => 1u32.wrapping_shl(room.checked_ilog2().unwrap_or(0)),
        };
        link_mtu.saturating_sub(Header::LEN as u32)
    }

    pub(crate) fn address(&self, ib: &IbResources, identity: &Identity) -> LinkAddress {
        let accepts_rc = ib.connected_mode().mtu().is_some();
        LinkAddress::new(Qpn::new(self.qp.qp_num()), identity.gid, accepts_rc)
    }

    /// Whether another session can use this QP. Meaningful only between sessions.
    pub(crate) fn is_usable(&self) -> bool {
        self.ring.is_some() && !self.qp.has_lost_cq() && !self.qp.has_failed()
    }

    /// Moves the QP to RTS, and fills its receive queue.
    pub(crate) fn start(&self, pkey_index: u16) -> Result {
        self.qp.modify_ud_to_rts(pkey_index)?;
        self.recv_cq.disarm();
        self.recv_cq.queue().fill(u32::MAX).map(drop)
    }

    /// Moves the QP to RESET, and frees the posted skbs and receive buffers without waiting for
    /// their completions.
    pub(crate) fn reset(&mut self, shared: &Shared) {
        let Some(mut ring) = self.ring.take() else {
            return;
        };
        ring.reap(&shared.stats);
        shared.stats.add(Counter::DropLinkDown, ring.stranded());
        self.recv_cq.queue().pause();
        discard_receives(&self.recv_cq, shared);
        let mut queue = ring.into_queue();
        if queue
            .reset(&self.recv_cq, |skb, _, _| {
                skb.free_reason(DropReason::QueuePurge)
            })
            .is_ok()
        {
            self.ring = Some(UdRing::new(queue, self.handler.clone(), &shared.budget));
        }
    }
}
