// SPDX-License-Identifier: GPL-2.0

//! The commands of the generic netlink family.

use super::Interface;
use crate::{
    control::status::{age, Cap, PeerState, Resource, Transport, UdReason},
    uapi::{cap, command, group, link, peer, FAMILY},
};
use ipoib_proto::{cm::request::MAX_PER_PEER, mtu::Mode, wire::Gid};
use kernel::prelude::*;
use net::{
    genl::{self, Command, Family, Handler, Message, Policy, Replies, Request},
    rtnl_link::ExtAckError,
};
use sync_ext::NoIo;

impl genl::Operations for Interface {
    fn family() -> &'static Family {
        &FAMILY
    }

    const COMMANDS: &'static [Command<Self>] = &[
        Command {
            number: command::LINK_GET,
            policy: &[(link::SM_MAX_AGE_MS, Policy::U32)],
            handler: Handler::Get(get_link),
        },
        Command {
            number: command::PEER_GET,
            policy: &[],
            handler: Handler::List(list_peers),
        },
        Command {
            number: command::GROUP_GET,
            policy: &[],
            handler: Handler::List(list_groups),
        },
        Command {
            number: command::PEER_FORGET,
            policy: &[(peer::GID, Policy::Binary(16)), (peer::QPN, Policy::U32)],
            handler: Handler::Change(forget_peer),
        },
    ];
}

fn put_some(message: &Message, number: u16, value: Option<u32>) {
    value.inspect(|&value| message.put_u32(number, value));
}

fn put_cap(message: &Message, Cap(resource, used, limit): Cap) {
    message.put_nest(link::CAP, || {
        message.put_u32(cap::RESOURCE, resource as u32);
        message.put_uint(cap::USED, used as u64);
        message.put_uint(cap::LIMIT, limit as u64);
    });
}

/// Puts the gauges that are sums over the table of peers.
fn put_peer_gauges(interface: &Interface, message: &Message) {
    const GAUGES: [u16; 6] = [
        link::PEERS,
        link::PEERS_UD,
        link::PEERS_STUCK,
        link::PEERS_UNREACHABLE,
        link::CONNECTIONS_OUT,
        link::CONNECTIONS_IN,
    ];
    let (mut sums, mut most_accepted) = ([0usize; GAUGES.len()], 0);
    // The closure never fails.
    let _ = interface.visit_peers(&mut 0, &mut |row| {
        let shares = [
            1,
            (row.transport == Transport::Ud).into(),
            matches!(row.ud_reason, Some(UdReason::Refused | UdReason::Failed)).into(),
            (row.state == PeerState::Unreachable).into(),
            row.lanes,
            row.accepted,
        ];
        for (sum, share) in Iterator::zip(sums.iter_mut(), shares) {
            *sum = sum.saturating_add(share);
        }
        most_accepted = row.accepted.max(most_accepted);
        Ok(())
    });
    for (number, sum) in Iterator::zip(GAUGES.into_iter(), sums) {
        message.put_u32(number, sum as u32);
    }
    put_cap(
        message,
        Cap(
            Resource::ConnectionsFromOnePeer,
            most_accepted,
            MAX_PER_PEER,
        ),
    );
}

fn get_link(interface: &Interface, request: &Request<'_>, message: &Message) {
    let (port, shared) = (&interface.port, &interface.shared);
    let pkey = interface.settings.pkey().get();
    if let Ok(name) = port.device().name() {
        message.put_string(link::ADAPTER, name.to_bytes());
    }
    message.put_u32(link::PORT, port.number());
    message.put_u32(link::PKEY, pkey.into());
    message.put_flag(link::LIMITED_MEMBER, port.is_limited_member(pkey));
    message.put_u32(link::ORIGIN, interface.origin as u32);
    message.put_u32(link::MODE, (shared.mode() == Mode::Connected).into());
    message.put_u32(link::LANES, shared.lanes().into());
    put_peer_gauges(interface, message);

    let mut control = interface.control.lock();
    let no_carrier = control.update_no_carrier();
    put_some(
        message,
        link::NO_CARRIER,
        no_carrier.map(|reason| reason as u32),
    );
    let Some(session) = control.session() else {
        return;
    };
    let max_age = request.get::<u32>(link::SM_MAX_AGE_MS);
    if let Some(sa) = session.sa_status(max_age.map(u64::from)) {
        message.put_u32(link::SM_STATE, sa.is_silent.into());
        message.put_flag(link::SM_PROBING, sa.is_probing);
    }
    if let Some((level, size)) = session.srq_level() {
        message.put_u32(link::SRQ_LEVEL, level);
        message.put_u32(link::SRQ_SIZE, size);
    }
    session
        .caps(control.ib())
        .for_each(|cap| put_cap(message, cap));
}

fn list_peers(interface: &Interface, position: &mut u64, replies: &mut Replies) -> Result {
    interface.visit_peers(position, &mut |row| {
        replies.add(|message| {
            message.put_bytes(peer::GID, &row.address.gid.0);
            message.put_u32(peer::QPN, row.address.qpn.get());
            message.put_u32(peer::LID, row.lid);
            message.put_u32(peer::TRANSPORT, row.transport as u32);
            message.put_u32(peer::STATE, row.state as u32);
            message.put_u32(peer::MTU, row.mtu);
            message.put_u32(peer::LANES, row.lanes as u32);
            message.put_u32(peer::ACCEPTED, row.accepted as u32);
            message.put_uint(peer::AGE, age(row.made_at));
            message.put_uint(peer::TX_PACKETS, row.tx_packets);
            message.put_uint(peer::RX_PACKETS, row.rx_packets);
            message.put_u32(peer::RECONNECTS, row.reconnects);
            put_some(
                message,
                peer::LAST_ERROR,
                row.last_error.map(|error| error as u32),
            );
            put_some(
                message,
                peer::UD_REASON,
                row.ud_reason.map(|reason| reason as u32),
            );
        })
    })
}

fn list_groups(interface: &Interface, position: &mut u64, replies: &mut Replies) -> Result {
    interface.visit_groups(position, &mut |row| {
        replies.add(|message| {
            message.put_bytes(group::GID, &row.gid.0);
            message.put_u32(group::LID, row.lid.into());
            message.put_u32(group::MEMBERSHIP, (!row.listens).into());
            message.put_u32(group::STATE, row.state as u32);
            message.put_u32(group::MTU, row.mtu);
            message.put_uint(group::AGE, age(row.made_at));
            message.put_uint(group::TX_PACKETS, row.tx_packets);
            message.put_u32(group::REJOINS, row.rejoins);
            put_some(
                message,
                group::LAST_ERROR,
                row.last_error.map(|error| error as u32),
            );
        })
    })
}

fn forget_peer(interface: &Interface, request: &Request<'_>) -> Result<(), ExtAckError> {
    let gid = request.get(peer::GID).map(Gid);
    let gid = gid.ok_or(ExtAckError(EINVAL, c"The request needs a GID of 16 bytes"))?;
    let _noio = NoIo::enter();
    match interface
        .control
        .lock()
        .forget_peer(gid, request.get(peer::QPN))
    {
        true => Ok(()),
        false => Err(ExtAckError(ENOENT, c"The interface has no such peer")),
    }
}
