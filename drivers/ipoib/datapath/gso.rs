// SPDX-License-Identifier: GPL-2.0

//! GSO packets that cross a connection as one message, for the sender and for the receiver.

use crate::stats::{or_discard, Counter};
use ipoib_proto::wire::{GsoHeader, GsoLayout, Header, Segmented, Tunnel};
use kernel::prelude::*;
use net::{Gso, GsoKind, GsoTunnel, Skb, TunnelKind};

/// The state that the receiver gives the skb of a packet with this layout.
pub(super) fn skb_state(layout: &GsoLayout) -> Gso {
    let tunnel = |tunnel: Tunnel| GsoTunnel {
        kind: match (tunnel.is_gre, tunnel.has_checksum) {
            (false, false) => TunnelKind::Udp,
            (false, true) => TunnelKind::UdpWithChecksum,
            (true, false) => TunnelKind::Gre,
            (true, true) => TunnelKind::GreWithChecksum,
        },
        transport: tunnel.transport,
        inner_mac: tunnel.inner_mac,
        inner_network: tunnel.inner_network,
    };
    Gso {
        size: layout.segment_size,
        kind: match layout.protocol {
            Segmented::Udp => GsoKind::Udp,
            _ if layout.is_ipv6 => GsoKind::TcpV6,
            _ => GsoKind::TcpV4,
        },
        has_ecn: layout.protocol == Segmented::Tcp { has_cwr: true },
        transport: layout.transport,
        tunnel: layout.tunnel.map(tunnel),
    }
}

/// The header for an outgoing GSO skb, if the receiver would make the same skb of the message.
///
/// The skb must be `CHECKSUM_PARTIAL`. Any other may have a bad checksum, which cutting it at the
/// receiver would make good.
pub(super) fn describe(skb: &Skb) -> Option<(GsoHeader, GsoLayout)> {
    let state = skb.gso(Header::LEN)?;
    let (plain, head) = Header::ref_from_prefix(skb.linear()).ok()?;
    let inner = state.tunnel.map(|it| [it.inner_mac, it.inner_network]);
    let header = GsoHeader::new(plain.ether_type(), state.size, inner)?;
    let layout = header.layout(head, (skb.len() as usize).saturating_sub(Header::LEN))?;
    (skb_state(&layout) == state).then_some((header, layout))
}

/// Whether the message gets a checksum, given that a plain packet of its sender `may_skip` one. A
/// tunnel's always does, because it looks local whatever it carries.
pub(super) fn is_summed(layout: &GsoLayout, may_skip: bool) -> bool {
    !may_skip || layout.tunnel.is_some()
}

/// Replaces a GSO skb's plain header by a [`GsoHeader`]. See [`is_summed`] for `may_skip`.
pub(super) fn wrap(mut skb: Skb, may_skip: bool) -> Result<(Skb, GsoLayout), Counter> {
    let (mut header, layout) = or_discard!(describe(&skb).ok_or(Counter::DropMalformed), skb);
    or_discard!(skb.pull(Header::LEN).map_err(Counter::from), skb);
    if is_summed(&layout, may_skip) {
        // Zeros would mean that there is none. In this arithmetic, all ones are the same number.
        header.checksum = match skb.checksum_after(header.as_bytes()) {
            [0, 0] => [0xff; 2],
            checksum => checksum,
        };
    }
    or_discard!(skb.push(header.as_bytes()).map_err(Counter::from), skb);
    Ok((skb, layout))
}

/// Undoes [`wrap`], for a packet that will take another route.
pub(super) fn unwrap(skb: &mut Skb) -> Result {
    let (header, _) = GsoHeader::read_from_prefix(skb.linear()).map_err(|_| EINVAL)?;
    skb.pull(GsoHeader::LEN)?;
    skb.push(Header::new(header.ether_type()).as_bytes())
}
