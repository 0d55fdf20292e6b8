// SPDX-License-Identifier: GPL-2.0

//! The UD queue pair, whose number is part of the interface's address.

use super::{identity::Identity, Hardware};
use crate::{
    common::{Common, Interrupt, Source, UD_LANE},
    datapath::{discard_receives, RecvCq, UdPipe},
    statistics::Counter,
};
use ipoib_proto::wire::{Grh, Header, LinkAddress, Qpn};
use kernel::{prelude::*, sync::Arc};
use net::DropReason;
use rdma::{BufferConfig, PortState, Qp, SendQueue};

pub(super) struct Endpoint {
    pub(super) qp: Arc<Qp>,
    pub(super) recv_cq: RecvCq,
    /// Absent while a session has it, and for good if the queue pair could not be reset.
    pub(super) pipe: Option<UdPipe>,
    interrupt: Arc<Interrupt>,
}

impl Endpoint {
    /// It holds no buffers until it is started.
    pub(super) fn new(hardware: &Hardware, port: &PortState) -> Result<Self> {
        let interrupt = Interrupt::new(&hardware.common, UD_LANE, Source::UdSends)?;
        let buffers = BufferConfig {
            count: hardware.rings().now.receive,
            size: port.max_mtu.saturating_add(Grh::LEN as u32),
        };
        let (queue, recv_cq) = SendQueue::datagram(
            &hardware.pd,
            hardware.send_config(UD_LANE, &interrupt),
            buffers,
            hardware.receive_completions(UD_LANE)?,
        )?;
        hardware.moderate_new(&recv_cq)?;
        Ok(Self {
            qp: queue.qp().clone(),
            recv_cq,
            pipe: Some(UdPipe::new(
                queue,
                interrupt.clone(),
                &hardware.common.budget,
            )),
            interrupt,
        })
    }

    /// The largest IP packet that it can receive, on a link with one of InfiniBand's MTUs.
    pub(super) fn mtu(&self) -> u32 {
        let room = self.recv_cq.queue().size().saturating_sub(Grh::LEN as u32);
        let link_mtu = 1u32.wrapping_shl(room.checked_ilog2().unwrap_or(0));
        link_mtu.saturating_sub(Header::LEN as u32)
    }

    pub(super) fn address(&self, hardware: &Hardware, identity: &Identity) -> LinkAddress {
        let accepts_rc = hardware.connected_mode().mtu().is_some();
        LinkAddress::new(Qpn::new(self.qp.qp_num()), identity.gid, accepts_rc)
    }

    pub(super) fn is_usable(&self) -> bool {
        self.pipe.is_some() && !self.qp.has_lost_cq() && !self.qp.has_failed()
    }

    pub(super) fn start(&self, pkey_index: u16) -> Result {
        self.qp.modify_ud_to_rts(pkey_index)?;
        self.recv_cq.disarm();
        self.recv_cq.queue().fill(u32::MAX).map(drop)
    }

    /// Takes back what is posted and frees the buffers, without waiting for the adapter.
    pub(super) fn reset(&mut self, common: &Common) {
        let Some(mut pipe) = self.pipe.take() else {
            return;
        };
        pipe.reap(&common.statistics);
        common
            .statistics
            .add(Counter::DropLinkDown, pipe.stranded());
        self.recv_cq.queue().pause();
        discard_receives(&self.recv_cq, common);
        let mut queue = pipe.into_queue();
        if queue
            .reset(&self.recv_cq, |skb, _, _| {
                skb.free_reason(DropReason::QueuePurged)
            })
            .is_ok()
        {
            self.pipe = Some(UdPipe::new(queue, self.interrupt.clone(), &common.budget));
        }
    }
}
