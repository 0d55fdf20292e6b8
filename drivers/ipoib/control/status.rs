// SPDX-License-Identifier: GPL-2.0

//! The states that operators see. `Documentation/diagnostics.md` says what each means.
//!
//! Netlink numbers the variants in their order here, so new ones go at the end.

use ipoib_proto::Millis;

/// Defines an enum whose variants have a name in sysfs or debugfs.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum $type {
            $($variant,)*
        }

        impl $type {
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

named! {
    /// Why an interface has no carrier.
    NoCarrier {
        AdapterFailed = "adapter failed",
        InterfaceDown = "interface down",
        PortDown = "port down",
        NoSubnetManager = "no SM",
        NoPkey = "P_Key not on the port",
        NoGid = "GID not on the port",
        NoBroadcastGroup = "no broadcast group",
        Mismatch = "rate or MTU mismatch",
        JoinRefused = "join refused",
        Joining = "joining",
    }
}

named! {
    /// How unicast IP goes to a peer.
    Transport {
        None = "none",
        Ud = "ud",
        Rc = "rc",
    }
}

named! {
    /// How far a peer's path and connections have come.
    PeerState {
        Resolving = "resolving",
        Unreachable = "unreachable",
        Resolved = "resolved",
        Connecting = "connecting",
        Connected = "connected",
        Receiving = "receiving",
    }
}

named! {
    /// Why a peer's packets go by UD.
    UdReason {
        DatagramMode = "datagram-mode",
        PeerHasNoRc = "peer-has-no-rc",
        Connecting = "connecting",
        Refused = "refused",
        Failed = "failed",
        Idle = "idle",
    }
}

named! {
    /// How far a group's join has come.
    GroupState {
        Joining = "joining",
        Joined = "joined",
        Refused = "refused",
    }
}

/// What a [`Cap`] limits.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Peers,
    UnusedPaths,
    Groups,
    SendOnlyGroups,
    OutgoingConnections,
    IncomingConnections,
    ConnectionsFromOnePeer,
    HalfOpenConnections,
    WaitingReqs,
    ReqsInFlight,
    PathQueriesInFlight,
    JoinsInFlight,
    TxMemory,
}

/// How much of a resource is in use, and how much may be.
#[derive(Clone, Copy)]
pub(crate) struct Cap(pub(crate) Resource, pub(crate) usize, pub(crate) usize);

/// What is known of the subnet administrator.
#[derive(Clone, Copy)]
pub(crate) struct SaStatus {
    pub(crate) is_silent: bool,
    /// A probe that was asked for has yet to end.
    pub(crate) is_probing: bool,
}

/// The whole seconds since `time`.
pub(crate) fn age(time: Millis) -> u64 {
    sync_ext::now_ms().saturating_sub(time) / 1000
}
