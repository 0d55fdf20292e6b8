// SPDX-License-Identifier: GPL-2.0

//! A port's IB resources: probing what the adapter can do, and creating QPs and CQs on it.

mod connected_mode;
mod drain;
mod identity;
mod leaves;
mod members;
mod req_slots;
mod ring_memory;
mod srq;
mod ud_qp;

pub(super) use drain::{Drains, Role};
pub(super) use identity::Identity;
pub(crate) use identity::Overrides;
pub(crate) use leaves::Leaves;
pub(super) use members::FullMember;
pub(super) use req_slots::ReqSlot;
pub(crate) use ring_memory::RingMemory;
pub(super) use srq::SrqRef;
pub(super) use ud_qp::UdQp;

use super::sa::PortSa;
use crate::{
    datapath::{Datapath, RecvCq, RecvCqs, TxRing},
    params,
    params::{LEAST_RECV_QUEUE_SIZE, RECEIVE_QUEUE_SIZES, SEND_QUEUE_SIZES},
    shared::{CqHandler, Shared, Source},
};
use connected_mode::ConnectedMode;
use ipoib_proto::wire::{Features, Hello};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use members::FullMembers;
use net::ethtool::{Bounded, Rings};
use rdma::{
    cm::ConnParam, sa, BufferConfig, CqConfig, Moderation, Pd, Port, PortEvents, Qp, SendConfig,
    SendQueue, MAX_BUFFER_SIZE,
};
use req_slots::ReqSlots;
use srq::PortSrq;
use sync_ext::Notify;

/// The CM and RC parameters of our connections. A timeout of `n` means 4.096 µs × 2^n.
pub(super) const CONN_PARAM: ConnParam = ConnParam {
    // 134 ms. opensm's default is a second, which is more than a real fabric needs.
    packet_life_time: 15,
    // With that packet lifetime, a lost REQ is resent after 0.8 s, and the attempt fails after 12
    // s. A lost REP is resent after 4.3 s, and packets fall back to UD meanwhile.
    remote_cm_response_timeout: 17,
    local_cm_response_timeout: 20,
    max_cm_retries: 15,
    // A lost message is repeated after 268 ms, and a dead peer is given up after 2 s.
    min_ack_timeout: 0,
    ack_timeout: 16,
    retry_count: 7,
    // `ib_ipoib` echoes this count in its REP, and asks for 655 ms between retries. Connecting
    // again takes far less time.
    rnr_retry_count: 0,
    min_rnr_timer: 22,
};

/// The parameters of a connection that a peer has opened, given the agreed `features`.
pub(super) fn passive_param(features: Features) -> ConnParam {
    let (rnr_retry_count, min_rnr_timer) = match features.has(Features::SEND_DEADLINE) {
        // Every 0.24 ms, without limit.
        true => (7, 9),
        // Six times, 20 ms apart, which is longer than a refill takes. Without a limit, one of our
        // SRQs could stall the whole interface of `ib_ipoib`.
        false => (6, 22),
    };
    ConnParam {
        rnr_retry_count,
        min_rnr_timer,
        ..CONN_PARAM
    }
}

/// How many interfaces have been given completion vectors.
static INTERFACES: Atomic<u32> = Atomic::new(0);

/// Chooses the completion vector of a new interface's first lane, after those of the last
/// interface. Each mlx5 port is an adapter of its own, so the count runs over all adapters.
fn first_vector(shared: &Shared, port: &Port) -> u32 {
    let taken = INTERFACES
        .fetch_add(1, Relaxed)
        .wrapping_mul(shared.lanes().into());
    // Each round starts one further on, or all first lanes, which poll UD, could share a vector.
    let rounds = taken.checked_div(port.device().limits().num_comp_vectors);
    taken.wrapping_add(rounds.unwrap_or(0))
}

/// The SGEs of a send: one for the skb's linear area, and `MAX_SKB_FRAGS` for its fragments.
const MAX_SEND_SGE: u32 = 18;

/// The most buffers in a connection's own receive queue, on an adapter without an SRQ.
pub(super) const OWN_RQ_SIZE: u32 = 64;

/// Without an SRQ: how many receive queues may exist beyond `max_nonsrq_conn_qp`. An evicted
/// connection keeps its entry in the lane's `own_rqs` until its QP has drained.
const DRAINING: usize = 16;

/// An interface's handles to its port's IB resources, and its settings for new queues.
///
/// `Control` owns it, under the control mutex. `shared`, `first_vector`, `rings` and `moderation`
/// are the interface's own. All other fields are the same for the parent and its children.
#[derive(Clone)]
pub(crate) struct IbResources {
    pub(crate) shared: Arc<Shared>,
    pub(super) sa: Arc<sa::Client>,
    pub(super) port_sa: Arc<PortSa>,
    pub(super) req_slots: Arc<ReqSlots>,
    pub(crate) leaves: Arc<Leaves>,
    pub(super) full_members: Arc<FullMembers>,
    pub(super) pd: Arc<Pd>,
    port_srq: Arc<PortSrq>,
    connected_mode: ConnectedMode,
    first_vector: u32,
    pub(super) rings: Rings,
    pub(super) moderation: Moderation,
}

fn default_rings() -> Rings {
    Rings {
        rx_pending: params::recv_queue_size().unwrap_or(LEAST_RECV_QUEUE_SIZE),
        tx_pending: params::send_queue_size(),
    }
}

impl IbResources {
    /// Allocates the port's PD and other shared resources, and probes for connected mode.
    pub(crate) fn for_parent(port: Port, sa: Arc<sa::Client>, shared: Arc<Shared>) -> Result<Self> {
        let pd = Pd::new(port)?;
        let mut this = Self {
            first_vector: first_vector(&shared, pd.port()),
            shared,
            full_members: FullMembers::new()?,
            port_sa: PortSa::new(sa.clone(), pd.port().clone())?,
            sa,
            req_slots: ReqSlots::new()?,
            leaves: Leaves::new(pd.port().clone())?,
            port_srq: PortSrq::new(pd.clone())?,
            pd,
            connected_mode: ConnectedMode::Unavailable(EOPNOTSUPP),
            rings: default_rings(),
            moderation: Moderation::default(),
        };
        this.probe_connected_mode()?;
        Ok(this)
    }

    /// Shares the port's resources with a new child, which gets default ring sizes and moderation.
    pub(crate) fn for_child(&self, shared: Arc<Shared>) -> Self {
        Self {
            first_vector: first_vector(&shared, self.port()),
            shared,
            rings: default_rings(),
            moderation: Moderation::default(),
            ..self.clone()
        }
    }

    pub(crate) fn port(&self) -> &Port {
        self.pd.port()
    }

    /// The current and the largest ring sizes, both within the adapter's limits.
    pub(crate) fn rings(&self) -> Bounded<Rings> {
        let limits = self.port().device().limits();
        let depth = 1u32.wrapping_shl(
            limits
                .max_qp_wr
                .min(limits.max_cqe)
                .checked_ilog2()
                .unwrap_or(0),
        );
        let max = Rings {
            rx_pending: depth.min(*RECEIVE_QUEUE_SIZES.end()),
            tx_pending: depth.min(*SEND_QUEUE_SIZES.end()),
        };
        let now = Rings {
            rx_pending: self.rings.rx_pending.min(max.rx_pending),
            tx_pending: self.rings.tx_pending.min(max.tx_pending),
        };
        Bounded { now, max }
    }

    pub(crate) fn moderation(&self) -> Moderation {
        self.moderation
    }

    /// Applies the interface's interrupt moderation to `recv_cq`. As in `ib_ipoib`, it is not an
    /// error if the adapter does not support moderation.
    pub(super) fn moderate(&self, recv_cq: &RecvCq) -> Result {
        match recv_cq.moderate(self.moderation) {
            Err(EOPNOTSUPP) => Ok(()),
            result => result,
        }
    }

    /// Like [`IbResources::moderate`] for a CQ that was just created, and so has the default
    /// already.
    pub(super) fn moderate_new(&self, recv_cq: &RecvCq) -> Result {
        match self.moderation == Moderation::default() {
            true => Ok(()),
            false => self.moderate(recv_cq),
        }
    }

    pub(crate) fn connected_mode(&self) -> ConnectedMode {
        self.connected_mode
    }

    /// The private data of `datapath`'s CM messages.
    pub(super) fn hello(&self, datapath: &Datapath) -> Hello {
        Hello::new(
            datapath.address.qpn,
            self.connected_mode.receive_size().unwrap_or(0),
        )
    }

    /// The event handler for all that belongs to no one peer, which wakes the interface's worker.
    pub(super) fn notify(&self) -> Arc<dyn Notify> {
        self.shared.clone()
    }

    /// Subscribes to the port's asynchronous events.
    pub(super) fn watch(&self) -> Result<Pin<KBox<PortEvents>>> {
        KBox::pin_init(
            PortEvents::new(self.port().clone(), self.notify()),
            GFP_KERNEL,
        )
    }

    /// Finds out whether connected mode works by creating trial RC queues, first with an SRQ and
    /// then without. No capability flag says whether RC works, and a peer that believes the RC flag
    /// in our address has no fallback.
    fn probe_connected_mode(&mut self) -> Result {
        let with_srq = || -> Result<ConnectedMode> {
            let srq_ref = PortSrq::srq_ref(&self.port_srq, &self.shared)?;
            let recv_cq = self.new_srq_cq(&srq_ref, 0)?;
            self.new_rc_ring(Some(&recv_cq), 0, 0, self.notify())?;
            let buffer_size = recv_cq.queue().size();
            Ok(ConnectedMode::Shared { buffer_size })
        };
        let per_connection = || -> Result<ConnectedMode> {
            let buffer_size = self.new_own_rq(0, self.notify())?.1.queue().size();
            match params::max_connections_without_srq() {
                0 => Err(ENOSPC),
                _ => Ok(ConnectedMode::PerConnection { buffer_size }),
            }
        };
        // Fail on `ENOMEM` instead of falling back. A memory shortage says nothing about the
        // adapter, and the result of this probe holds for the interface's whole life.
        let found = with_srq().or_else(|error| match error {
            ENOMEM => Err(error),
            _ => per_connection(),
        });
        self.connected_mode = match found {
            Err(ENOMEM) => return Err(ENOMEM),
            found => found.unwrap_or_else(ConnectedMode::Unavailable),
        };
        Ok(())
    }

    fn completions(&self, lane: u16, notify: Arc<CqHandler>) -> CqConfig {
        let vector = self.first_vector.wrapping_add(lane.into());
        CqConfig { vector, notify }
    }

    pub(super) fn receive_completions(&self, lane: u16) -> Result<CqConfig> {
        Ok(self.completions(lane, CqHandler::new(&self.shared, lane, Source::Receives)?))
    }

    pub(super) fn send_config(&self, lane: u16, handler: &Arc<CqHandler>) -> SendConfig {
        SendConfig {
            depth: self.rings.tx_pending,
            max_sge: MAX_SEND_SGE,
            completions: self.completions(lane, handler.clone()),
            events: self.notify(),
        }
    }

    /// Takes a reference to the port's SRQ, or returns `None` if the port uses no SRQ. The SRQ has
    /// no buffers until a connection needs them.
    pub(super) fn srq_ref(&self) -> Result<Option<SrqRef>> {
        matches!(self.connected_mode, ConnectedMode::Shared { .. })
            .then(|| PortSrq::srq_ref(&self.port_srq, &self.shared))
            .transpose()
    }

    pub(super) fn resize_srq(&self) -> Result {
        match self.connected_mode {
            ConnectedMode::Shared { .. } => self.port_srq.resize(self.rings.rx_pending),
            _ => Ok(()),
        }
    }

    fn new_srq_cq(&self, srq_ref: &SrqRef, lane: u16) -> Result<RecvCq> {
        let recv_cq = RecvCq::new(&srq_ref.srq, self.receive_completions(lane)?)?;
        self.moderate_new(&recv_cq).map(|()| recv_cq)
    }

    /// Gathers the receive CQs for a new [`Datapath`]: the UD QP's, which is `datagrams`, and a new
    /// CQ on the SRQ for each lane.
    pub(super) fn new_recv_cqs(
        &self,
        datagrams: RecvCq,
        srq_ref: Option<&SrqRef>,
    ) -> Result<RecvCqs> {
        let (lanes, mut srq_cqs) = (self.shared.device.queues(), KVec::new());
        if let Some(srq_ref) = srq_ref {
            for lane in 0..lanes {
                srq_cqs.push(self.new_srq_cq(srq_ref, lane)?, GFP_KERNEL)?;
            }
        }
        let own_per_lane = match self.connected_mode {
            ConnectedMode::PerConnection { .. } => {
                // Not `div_ceil`: objtool does not know that its panic never returns.
                let all = params::max_connections_without_srq().saturating_add(DRAINING);
                let all = all.checked_next_multiple_of(lanes.into());
                all.and_then(|all| all.checked_div(lanes.into()))
                    .ok_or(EINVAL)?
            }
            _ => 0,
        };
        Ok(RecvCqs {
            datagrams,
            srq_cqs,
            own_per_lane,
        })
    }

    /// Creates the QP of a passive connection with its own receive queue and CQ, for a port without
    /// an SRQ.
    pub(super) fn new_own_rq(
        &self,
        lane: u16,
        events: Arc<dyn Notify>,
    ) -> Result<(Arc<Qp>, RecvCq)> {
        let buffers = BufferConfig {
            count: self.rings.rx_pending.min(OWN_RQ_SIZE),
            size: MAX_BUFFER_SIZE,
        };
        let (qp, recv_cq) =
            RecvCq::with_own_qp(&self.pd, buffers, self.receive_completions(lane)?, events)?;
        self.moderate_new(&recv_cq).map(|()| (qp, recv_cq))
    }

    /// Creates the QP and send ring of an active connection. RFC 4755 lets the peer send on that
    /// connection too, so the QP is attached to the SRQ if there is one.
    pub(super) fn new_rc_ring(
        &self,
        recv_cq: Option<&RecvCq>,
        lane: u16,
        slot: usize,
        events: Arc<dyn Notify>,
    ) -> Result<TxRing<()>> {
        let handler = CqHandler::new(&self.shared, lane, Source::RcSends { slot })?;
        let config = SendConfig {
            events,
            ..self.send_config(lane, &handler)
        };
        let queue = match recv_cq {
            Some(recv_cq) => SendQueue::connected(recv_cq, config),
            None => SendQueue::send_only(&self.pd, config),
        }?;
        Ok(TxRing::new(queue, handler, &self.shared.budget))
    }
}
