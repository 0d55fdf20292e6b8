// SPDX-License-Identifier: GPL-2.0

//! The choice between RC and UD.

use crate::{
    mtu::Mode,
    wire::{LinkAddress, Traffic},
};

/// Whether a packet belongs on a connection.
#[inline]
pub fn prefers_rc(mode: Mode, destination: &LinkAddress, traffic: Traffic) -> bool {
    traffic == Traffic::Data && may_connect(mode, destination)
}

/// Whether a packet that goes by UD is a reason to connect ahead of the data.
#[inline]
pub fn heralds_rc(mode: Mode, destination: &LinkAddress, traffic: Traffic) -> bool {
    traffic == Traffic::Answer && may_connect(mode, destination)
}

/// Whether any packet to this address belongs on a connection.
#[inline]
pub fn may_connect(mode: Mode, destination: &LinkAddress) -> bool {
    mode == Mode::Connected && destination.accepts_rc() && !destination.is_multicast()
}

/// What the packet path needs to know of the connection to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RcStatus {
    /// The connection carries packets.
    Up,
    /// The connection is being opened, or will be on demand, and is expected soon.
    #[default]
    Coming,
    /// The connection is still expected, but it is late, or the last one broke or went unanswered.
    Doubtful,
    /// The peer has refused, or has not answered in time.
    Down,
}

/// What the packet path needs to know of the UD route to a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UdStatus {
    /// There is an AH for the neighbour.
    Up,
    /// The path query or the join has not ended.
    Coming,
    /// The subnet administrator knows of no such port or group.
    Down,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Send the packet on the connection.
    Rc,
    /// Send the packet on the UD QP, in fragments if necessary.
    Ud,
    /// Hold the packet until a status changes.
    Wait,
    /// Drop the packet, and report the UD MTU to its source.
    TooBig,
    /// Drop the packet.
    Unreachable,
}

/// Chooses the route for a packet.
///
/// `rc` is `None` unless the packet [`prefers_rc`]. `fits_ud` says that the packet is within the UD
/// MTU, or may be fragmented to fit it.
#[inline]
pub fn route(rc: Option<RcStatus>, ud: UdStatus, fits_ud: bool) -> Route {
    match (rc, ud) {
        (Some(RcStatus::Up), _) => Route::Rc,
        (_, UdStatus::Down) => Route::Unreachable,
        (Some(RcStatus::Coming), _) | (_, UdStatus::Coming) => Route::Wait,
        (_, UdStatus::Up) if fits_ud => Route::Ud,
        // The stack remembers a too-big error for ten minutes, so that is the last resort.
        (Some(RcStatus::Doubtful), UdStatus::Up) => Route::Wait,
        (Some(RcStatus::Down) | None, UdStatus::Up) => Route::TooBig,
    }
}
