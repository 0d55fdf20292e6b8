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

/// Whether any of a destination's packets belong on a connection.
#[inline]
pub fn may_connect(mode: Mode, destination: &LinkAddress) -> bool {
    mode == Mode::Connected && destination.accepts_rc() && !destination.is_multicast()
}

/// What the packet path needs to know of the connection to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RcStatus {
    /// It carries packets.
    Up,
    /// It is being made, or will be on demand, and is expected soon.
    #[default]
    Coming,
    /// The same, but it is late, or the last one broke or went unanswered.
    Doubtful,
    /// The peer has refused, or has not answered in time.
    Down,
}

/// What the packet path needs to know of the UD route to a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UdStatus {
    /// There is an address handle.
    Up,
    /// The path query or the join has not ended.
    Coming,
    /// The subnet administrator knows of no such destination.
    Down,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Send it on the connection.
    Rc,
    /// Send it on the UD queue pair, in pieces if need be.
    Ud,
    /// Keep it until a status changes.
    Wait,
    /// Drop it and tell its sender the UD MTU.
    TooBig,
    /// Drop it.
    Unreachable,
}

/// Decides for a packet.
///
/// `rc` is `None` unless it [`prefers_rc`]. `fits_ud` says that it is within the UD MTU or may be
/// cut to it.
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
