// SPDX-License-Identifier: GPL-2.0

//! The numbers of the generic netlink family. `Documentation/netlink/specs/ipoib-rs.yaml` says what
//! they mean. Attribute 1 of each set is the interface's index.

use net::genl::Family;

pub(crate) static FAMILY: Family = Family::new(c"ipoib-rs", 1, c"monitor");

/// Defines constants with consecutive numbers. New names go at the end.
macro_rules! numbered {
    ($type:ty, $number:expr;) => {};
    ($type:ty, $number:expr; $name:ident $($rest:ident)*) => {
        pub(crate) const $name: $type = $number;
        numbered!($type, $name + 1; $($rest)*);
    };
}

pub(crate) mod command {
    numbered!(u8, 1; LINK_GET PEER_GET GROUP_GET PEER_FORGET CHANGE_NTF);
}

pub(crate) mod link {
    numbered!(u16, 2; SM_MAX_AGE_MS ADAPTER PORT PKEY LIMITED_MEMBER ORIGIN MODE LANES NO_CARRIER
        SM_STATE SM_PROBING PEERS PEERS_UD PEERS_STUCK PEERS_UNREACHABLE CONNECTIONS_OUT
        CONNECTIONS_IN SRQ_LEVEL SRQ_SIZE CAP);
}

pub(crate) mod cap {
    numbered!(u16, 1; RESOURCE USED LIMIT);
}

pub(crate) mod peer {
    numbered!(u16, 2; GID QPN LID TRANSPORT STATE MTU LANES ACCEPTED AGE TX_PACKETS RX_PACKETS
        RECONNECTS LAST_ERROR UD_REASON);
}

pub(crate) mod group {
    numbered!(u16, 2; GID LID MEMBERSHIP STATE MTU AGE TX_PACKETS REJOINS LAST_ERROR);
}

pub(crate) mod change {
    numbered!(u16, 2; SUBJECT GID QPN LID LANE EVENT CAUSE);
}
