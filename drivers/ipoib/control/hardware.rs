// SPDX-License-Identifier: GPL-2.0

//! The adapter's port: what it can do, and making queues on it.

use crate::{
    common::{Common, Interrupt, Source},
    datapath::{Link, Pipe, ReceiveQueue, Receiver, Receivers},
    parameters,
};
use ipoib_proto::wire::{Hello, MAX_RECEIVE_SIZE};
use kernel::{fmt, prelude::*, sync::Arc};
use rdma::{
    cm::Tuning, sa, BufferConfig, CqConfig, Pd, Port, PortEvents, Qp, SendConfig, SendQueue,
    MAX_BUFFER_SIZE,
};
use sync_ext::Notify;

/// Times are 4.096 µs times two to the power of the number.
pub(super) const TUNING: Tuning = Tuning {
    // 134 ms, which is opensm's default of a second cut down to what a real fabric needs.
    packet_life: 15,
    // With that, a lost REQ or REP is made up for after 0.8 s, and the CM gives up after 12 s.
    req_timeout: 17,
    rep_timeout: 20,
    cm_retries: 15,
    // A lost message is repeated after 268 ms, and a dead peer is given up after 2 s.
    ack_timeout: 16,
    retries: 7,
    // 7 would mean for ever. Six pauses of 20 ms outlast a refill.
    rnr_retries: 6,
    rnr_timer: 22,
};

/// The head of a packet and `MAX_SKB_FRAGS` pages.
const SEND_SEGMENTS: u32 = 18;

/// The most buffers of a connection that has no SRQ to share.
const OWN_BUFFERS: u32 = 64;

/// Linux keeps its MTU this far below the size of its buffers.
const MTU_MARGIN: u32 = 16;

/// How the port receives on connections.
#[derive(Clone, Copy)]
pub(crate) enum ConnectedMode {
    Shared { buffer_size: u32 },
    PerConnection { buffer_size: u32 },
    Unavailable(Error),
}

impl ConnectedMode {
    fn buffer_size(self) -> Option<u32> {
        match self {
            Self::Shared { buffer_size } | Self::PerConnection { buffer_size } => Some(buffer_size),
            Self::Unavailable(_) => None,
        }
    }

    /// The largest MTU of connected mode.
    pub(crate) fn mtu(self) -> Option<u32> {
        self.buffer_size()
            .map(|size| size.saturating_sub(MTU_MARGIN))
    }

    /// What peers are told that they may send.
    fn receive_size(self) -> Option<u32> {
        self.buffer_size().map(|size| size.min(MAX_RECEIVE_SIZE))
    }
}

impl fmt::Display for ConnectedMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mtu = self.mtu().unwrap_or(0);
        match self {
            Self::Shared { .. } => write!(out, "connected mode available, MTU up to {mtu}"),
            Self::PerConnection { .. } => write!(
                out,
                "connected mode available without a shared receive queue, MTU up to {mtu}, for {} peers",
                parameters::max_connections_without_srq()
            ),
            Self::Unavailable(ENOSPC) => {
                write!(out, "connected mode unavailable: no shared receive queue, and max_nonsrq_conn_qp=0")
            }
            Self::Unavailable(error) => {
                write!(out, "connected mode unavailable: cannot create an RC queue pair ({error:?})")
            }
        }
    }
}

pub(crate) struct Hardware {
    pub(super) common: Arc<Common>,
    pub(super) sa: Arc<sa::Client>,
    pub(super) pd: Arc<Pd>,
    connected_mode: ConnectedMode,
}

impl Hardware {
    pub(crate) fn new(port: Port, sa: Arc<sa::Client>, common: Arc<Common>) -> Result<Self> {
        Ok(Self {
            common,
            sa,
            pd: Pd::new(port)?,
            connected_mode: ConnectedMode::Unavailable(EOPNOTSUPP),
        })
    }

    pub(super) fn port(&self) -> &Port {
        self.pd.port()
    }

    pub(crate) fn connected_mode(&self) -> ConnectedMode {
        self.connected_mode
    }

    /// The private data of `link`'s CM messages.
    pub(super) fn hello(&self, link: &Link) -> Hello {
        Hello::new(
            link.address.qpn,
            self.connected_mode.receive_size().unwrap_or(0),
        )
    }

    /// What wakes the worker.
    pub(super) fn alarm(&self) -> Arc<dyn Notify> {
        self.common.clone()
    }

    pub(crate) fn watch(&self) -> Result<Pin<KBox<PortEvents>>> {
        KBox::pin_init(
            PortEvents::new(self.port().clone(), self.alarm()),
            GFP_KERNEL,
        )
    }

    /// Finds out by trial, since no capability says whether RC works, and a peer that believes our
    /// RC flag has no fallback.
    pub(crate) fn probe_connected_mode(&mut self) -> Result {
        let shared = || -> Result<ConnectedMode> {
            let receiver = self.new_shared_receiver(&self.new_srq()?, 0)?;
            self.new_pipe(Some(&receiver), 0, 0)?;
            let buffer_size = receiver.queue().size();
            Ok(ConnectedMode::Shared { buffer_size })
        };
        let per_connection = || -> Result<ConnectedMode> {
            let buffer_size = self.new_own_receiver(0)?.1.queue().size();
            match parameters::max_connections_without_srq() {
                0 => Err(ENOSPC),
                _ => Ok(ConnectedMode::PerConnection { buffer_size }),
            }
        };
        // A shortage says nothing of the adapter, and must not decide for the interface's life.
        let found = shared().or_else(|error| match error {
            ENOMEM => Err(error),
            _ => per_connection(),
        });
        self.connected_mode = match found {
            Err(ENOMEM) => return Err(ENOMEM),
            found => found.unwrap_or_else(ConnectedMode::Unavailable),
        };
        Ok(())
    }

    /// Ports start at different vectors, so that their first lanes do not share one.
    fn completions(&self, lane: u16, notify: Arc<Interrupt>) -> CqConfig {
        let lanes = u32::from(self.common.device.queues());
        let first = self.port().number().saturating_sub(1).wrapping_mul(lanes);
        let vector = first.wrapping_add(lane.into());
        CqConfig { vector, notify }
    }

    pub(super) fn receive_completions(&self, lane: u16) -> Result<CqConfig> {
        Ok(self.completions(lane, Interrupt::new(&self.common, lane, Source::Receives)?))
    }

    pub(super) fn send_config(&self, lane: u16, interrupt: &Arc<Interrupt>) -> SendConfig {
        SendConfig {
            depth: parameters::send_queue_size(),
            segments: SEND_SEGMENTS,
            completions: self.completions(lane, interrupt.clone()),
            events: self.alarm(),
        }
    }

    fn new_srq(&self) -> Result<ReceiveQueue> {
        let buffers = BufferConfig {
            count: parameters::recv_queue_size(),
            size: MAX_BUFFER_SIZE,
        };
        ReceiveQueue::shared(&self.pd, buffers, self.alarm())
    }

    fn new_shared_receiver(&self, srq: &ReceiveQueue, lane: u16) -> Result<Receiver> {
        Receiver::new(srq, self.receive_completions(lane)?)
    }

    /// The receive queues of a link. Those of connections stay empty until they are needed.
    pub(super) fn new_receivers(&self, datagrams: Receiver) -> Result<Receivers> {
        let lanes = self.common.device.queues();
        let mut receivers = Receivers {
            datagrams,
            shared: KVec::new(),
            own_per_lane: 0,
        };
        match self.connected_mode {
            ConnectedMode::Shared { .. } => {
                let srq = self.new_srq()?;
                for lane in 0..lanes {
                    receivers
                        .shared
                        .push(self.new_shared_receiver(&srq, lane)?, GFP_KERNEL)?;
                }
            }
            ConnectedMode::PerConnection { .. } => {
                receivers.own_per_lane =
                    parameters::max_connections_without_srq().div_ceil(lanes.into());
            }
            ConnectedMode::Unavailable(_) => {}
        }
        Ok(receivers)
    }

    /// A queue pair for a peer's connection, where there is no SRQ.
    pub(super) fn new_own_receiver(&self, lane: u16) -> Result<(Arc<Qp>, Receiver)> {
        let buffers = BufferConfig {
            count: parameters::recv_queue_size().min(OWN_BUFFERS),
            size: MAX_BUFFER_SIZE,
        };
        Receiver::with_own_qp(
            &self.pd,
            buffers,
            self.receive_completions(lane)?,
            self.alarm(),
        )
    }

    /// A queue pair for a connection of ours. RFC 4755 lets the peer send on it too, so it is given
    /// the SRQ if there is one.
    pub(super) fn new_pipe(
        &self,
        receiver: Option<&Receiver>,
        lane: u16,
        slot: usize,
    ) -> Result<Pipe<()>> {
        let interrupt = Interrupt::new(&self.common, lane, Source::RcSends { slot })?;
        let config = self.send_config(lane, &interrupt);
        let queue = match receiver {
            Some(receiver) => SendQueue::connected(receiver, config),
            None => SendQueue::send_only(&self.pd, config),
        }?;
        Ok(Pipe::new(queue, interrupt))
    }
}
