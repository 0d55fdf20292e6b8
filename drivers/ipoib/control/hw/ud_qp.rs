// SPDX-License-Identifier: GPL-2.0

//! The UD queue pair, whose number is part of the interface's address.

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

pub(crate) struct UdQp {
    pub(crate) qp: Arc<Qp>,
    pub(crate) recv_cq: RecvCq,
    /// Absent while a session has it, and for good if the queue pair could not be reset.
    pub(crate) ring: Option<UdRing>,
    handler: Arc<CqHandler>,
}

impl UdQp {
    /// It holds no buffers until it is started.
    pub(crate) fn new(ib: &IbResources, port: &PortState) -> Result<Self> {
        let handler = CqHandler::new(&ib.shared, UD_LANE, Source::UdSends)?;
        let buffers = BufferConfig {
            count: ib.rings().now.receive,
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

    /// The largest IP packet that it can receive, on a link with one of InfiniBand's MTUs.
    pub(crate) fn mtu(&self) -> u32 {
        let room = self.recv_cq.queue().size().saturating_sub(Grh::LEN as u32);
        let link_mtu = 1u32.wrapping_shl(room.checked_ilog2().unwrap_or(0));
        link_mtu.saturating_sub(Header::LEN as u32)
    }

    pub(crate) fn address(&self, ib: &IbResources, identity: &Identity) -> LinkAddress {
        let accepts_rc = ib.connected_mode().mtu().is_some();
        LinkAddress::new(Qpn::new(self.qp.qp_num()), identity.gid, accepts_rc)
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.ring.is_some() && !self.qp.has_lost_cq() && !self.qp.has_failed()
    }

    pub(crate) fn start(&self, pkey_index: u16) -> Result {
        self.qp.modify_ud_to_rts(pkey_index)?;
        self.recv_cq.disarm();
        self.recv_cq.queue().fill(u32::MAX).map(drop)
    }

    /// Takes back what is posted and frees the buffers, without waiting for the adapter.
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
                skb.free_reason(DropReason::QueuePurged)
            })
            .is_ok()
        {
            self.ring = Some(UdRing::new(queue, self.handler.clone(), &shared.budget));
        }
    }
}
