// SPDX-License-Identifier: GPL-2.0

//! What operators can see of a peer.

use super::peer::Peer;
use crate::{
    control::{
        cm::ActiveConn,
        status::{PeerState, Transport, UdReason},
    },
    datapath::Datapath,
};
use ipoib_proto::{failure::Failure, mtu::Mode, route::UdStatus, wire::LinkAddress, Millis};

/// A row of the table `peers`. `Documentation/diagnostics.md` describes the fields.
pub(crate) struct PeerRow {
    pub(crate) address: LinkAddress,
    pub(crate) lid: u32,
    pub(crate) transport: Transport,
    pub(crate) state: PeerState,
    pub(crate) mtu: u32,
    pub(crate) lanes: usize,
    pub(crate) accepted: usize,
    pub(crate) made_at: Millis,
    pub(crate) tx_packets: u64,
    pub(crate) rx_packets: u64,
    pub(crate) reconnects: u32,
    pub(crate) last_error: Option<Failure>,
    pub(crate) ud_reason: Option<UdReason>,
}

impl PeerRow {
    /// The row of a peer that we do not send to.
    pub(crate) fn receiving(address: LinkAddress, lid: u32, made_at: Millis) -> Self {
        Self {
            address,
            lid,
            transport: Transport::None,
            state: PeerState::Receiving,
            mtu: 0,
            lanes: 0,
            accepted: 0,
            made_at,
            tx_packets: 0,
            rx_packets: 0,
            reconnects: 0,
            last_error: None,
            ud_reason: None,
        }
    }
}

impl Peer {
    /// Why packets go by UD, if they do.
    fn ud_reason(&self, mode: Mode) -> Option<UdReason> {
        Some(
            match self.lanes.iter().find_map(|lane| lane.policy.failure()) {
                _ if mode == Mode::Datagram => UdReason::DatagramMode,
                _ if !self.neigh.accepts_rc() => UdReason::PeerHasNoRc,
                _ if self.is_connected() => return None,
                Some(failure) if failure.is_refusal() => UdReason::Refused,
                Some(_) => UdReason::Failed,
                None if self.lanes.iter().any(ActiveConn::is_connecting) => UdReason::Connecting,
                None => UdReason::Idle,
            },
        )
    }

    pub(super) fn row(&self, datapath: &Datapath) -> PeerRow {
        let lid = self.route.as_ref().map(|route| route.path.lid());
        let mtus = || self.lanes.iter().filter_map(ActiveConn::mtu);
        let ud_reason = lid.and(self.ud_reason(datapath.shared.mode()));
        let (transport, mtu) = match (lid, ud_reason) {
            (None, _) => (Transport::None, 0),
            (_, Some(_)) => (Transport::Ud, datapath.ud_mtu()),
            (_, None) => (Transport::Rc, mtus().min().unwrap_or(0)),
        };
        let state = match lid {
            None if self.status == UdStatus::Down => PeerState::Unreachable,
            None => PeerState::Resolving,
            _ if self.is_connected() => PeerState::Connected,
            _ if self.lanes.iter().any(ActiveConn::is_connecting) => PeerState::Connecting,
            _ => PeerState::Resolved,
        };
        let reconnects = self.lanes.iter().map(|lane| lane.policy.reconnects());
        PeerRow {
            transport,
            state,
            mtu,
            lanes: mtus().count(),
            tx_packets: datapath.packets_for(&self.neigh),
            reconnects: reconnects.fold(0, u32::saturating_add),
            last_error: self.failure,
            ud_reason,
            ..PeerRow::receiving(self.neigh.address, lid.unwrap_or(0), self.made_at)
        }
    }
}
