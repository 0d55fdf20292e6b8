// SPDX-License-Identifier: GPL-2.0

//! The lines of debugfs's `peers` and `groups`. `Documentation/diagnostics.md` describes them.

use super::{incoming::Incoming, outgoing::Outgoing, trouble::Trouble, Control};
use crate::datapath::{Destination, Link};
use core::{
    fmt::{Error, Result, Write},
    net::Ipv6Addr,
};
use ipoib_proto::{
    mtu::Mode,
    wire::{Gid, LinkAddress},
    Millis,
};
use kernel::{
    alloc::{flags::GFP_KERNEL, KVVec},
    sync::rcu,
};
use sync_ext::{now_ms, ReadSection};

/// What the worker knows of a peer that we send to.
pub(super) struct PeerRow<'a> {
    pub(super) destination: &'a Destination,
    /// Known once there is a path.
    pub(super) lid: Option<u32>,
    pub(super) is_unreachable: bool,
    pub(super) lanes: &'a [Outgoing],
    pub(super) made_at: Millis,
    pub(super) trouble: Option<Trouble>,
}

pub(super) struct GroupRow<'a> {
    pub(super) destination: &'a Destination,
    pub(super) lid: u16,
    pub(super) listens: bool,
    pub(super) state: &'static str,
    pub(super) made_at: Millis,
    pub(super) rejoins: u32,
    pub(super) trouble: Option<Trouble>,
}

/// How packets reach a peer.
#[derive(Default)]
struct Sending {
    transport: &'static str,
    state: &'static str,
    mtu: u32,
    lanes: usize,
    packets: u64,
    reconnects: u32,
    trouble: Option<Trouble>,
    ud_reason: Option<&'static str>,
}

impl PeerRow<'_> {
    /// Why packets go by UD, if they do.
    fn ud_reason(&self, link: &Link) -> Option<&'static str> {
        let trouble = self.lanes.iter().find_map(|lane| lane.trouble);
        Some(match trouble {
            _ if link.common.mode() == Mode::Datagram => "datagram-mode",
            _ if !self.destination.accepts_rc() => "peer-has-no-rc",
            _ if self.lanes.iter().any(|lane| lane.mtu().is_some()) => return None,
            Some(trouble) if trouble.is_refusal() => "refused",
            Some(_) => "failed",
            None if self.lanes.iter().any(Outgoing::is_dialing) => "connecting",
            None => "idle",
        })
    }

    fn sending(&self, link: &Link) -> Sending {
        let mtus = || self.lanes.iter().filter_map(Outgoing::mtu);
        let ud_reason = self.lid.and(self.ud_reason(link));
        let (transport, mtu) = match (self.lid, ud_reason) {
            (None, _) => ("none", 0),
            (_, Some(_)) => ("ud", link.ud_mtu()),
            (_, None) => ("rc", mtus().min().unwrap_or(0)),
        };
        let lanes = mtus().count();
        let state = match self.lid {
            None if self.is_unreachable => "unreachable",
            None => "resolving",
            _ if lanes != 0 => "connected",
            _ if self.lanes.iter().any(Outgoing::is_dialing) => "connecting",
            _ => "resolved",
        };
        Sending {
            transport,
            state,
            mtu,
            lanes,
            packets: link.packets_for(self.destination),
            reconnects: self
                .lanes
                .iter()
                .map(Outgoing::reconnects)
                .fold(0, u32::saturating_add),
            trouble: self.trouble,
            ud_reason,
        }
    }
}

fn seconds_since(time: Millis) -> u64 {
    now_ms().saturating_sub(time) / 1000
}

fn name_of(trouble: Option<Trouble>) -> &'static str {
    trouble.map_or("none", Trouble::name)
}

fn order(address: &LinkAddress) -> (Gid, u32) {
    (address.gid, address.qpn.get())
}

fn write_peer(
    out: &mut dyn Write,
    (address, lid, made_at): (&LinkAddress, u32, Millis),
    sending: &Sending,
    accepted: &[&Incoming],
) -> Result {
    let (gid, qpn) = (Ipv6Addr::from(address.gid.0), address.qpn.get());
    let Sending {
        transport,
        state,
        mtu,
        lanes,
        packets,
        reconnects,
        ..
    } = sending;
    let received = accepted.iter().map(|connection| connection.packets());
    write!(
        out,
        "gid={gid} qpn={qpn:#08x} lid={lid:#06x} transport={transport} state={state} "
    )?;
    write!(out, "mtu={mtu} lanes={lanes} accepted={} ", accepted.len())?;
    write!(out, "age={} tx_packets={packets} ", seconds_since(made_at))?;
    write!(
        out,
        "rx_packets={} reconnects={reconnects} ",
        received.fold(0, u64::wrapping_add)
    )?;
    write!(out, "last_error={} ", name_of(sending.trouble))?;
    writeln!(out, "ud_reason={}", sending.ud_reason.unwrap_or("none"))
}

impl Control {
    pub(crate) fn list_peers(&self, out: &mut dyn Write) -> Result {
        let Some(session) = &self.session else {
            return Ok(());
        };
        let (link, connections) = (&*session.link, &session.listeners.connections);
        let mut accepted =
            KVVec::<&Incoming>::with_capacity(connections.len(), GFP_KERNEL).map_err(|_| Error)?;
        // objtool does not know that the panic in core's sort never returns.
        for connection in connections.iter() {
            let place =
                accepted.partition_point(|other| order(&other.peer) <= order(&connection.peer));
            accepted
                .insert_within_capacity(place, connection)
                .map_err(|_| Error)?;
        }

        for row in session.peers.rows() {
            let address = &row.destination.address;
            let start =
                accepted.partition_point(|connection| order(&connection.peer) < order(address));
            let end =
                accepted.partition_point(|connection| order(&connection.peer) <= order(address));
            let identity = (address, row.lid.unwrap_or(0), row.made_at);
            write_peer(
                out,
                identity,
                &row.sending(link),
                accepted.get(start..end).unwrap_or_default(),
            )?;
        }
        let nothing = Sending {
            transport: "none",
            state: "receiving",
            ..Sending::default()
        };
        for own in accepted.chunk_by(|one, other| one.peer == other.peer) {
            let oldest = own.iter().min_by_key(|connection| connection.made_at);
            let is_listed = |peer| {
                link.peers
                    .get(peer, ReadSection::new(&rcu::read_lock()))
                    .is_some()
            };
            if let Some(oldest) = oldest.filter(|oldest| !is_listed(&oldest.peer)) {
                write_peer(
                    out,
                    (&oldest.peer, oldest.lid, oldest.made_at),
                    &nothing,
                    own,
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn list_groups(&self, out: &mut dyn Write) -> Result {
        let Some(session) = &self.session else {
            return Ok(());
        };
        for row in session.groups.list.iter().map(|group| group.row()) {
            let GroupRow {
                lid,
                state,
                rejoins,
                ..
            } = row;
            let gid = Ipv6Addr::from(row.destination.address.gid.0);
            let membership = if row.listens { "full" } else { "send-only" };
            write!(
                out,
                "gid={gid} lid={lid:#06x} membership={membership} state={state} "
            )?;
            write!(
                out,
                "mtu={} age={} ",
                session.link.ud_mtu(),
                seconds_since(row.made_at)
            )?;
            write!(
                out,
                "tx_packets={} ",
                session.link.packets_for(row.destination)
            )?;
            writeln!(out, "rejoins={rejoins} last_error={}", name_of(row.trouble))?;
        }
        Ok(())
    }
}
