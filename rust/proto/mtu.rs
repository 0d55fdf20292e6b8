// SPDX-License-Identifier: GPL-2.0

//! An interface's mode, and the MTU that follows from it.

/// The least MTU, which is IPv4's.
pub const MIN_MTU: u32 = 68;

/// Whether an interface opens RC connections. An interface accepts connections in both modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Everything is sent by UD.
    Datagram,
    /// Unicast is sent by RC to the peers that advertise it.
    Connected,
}

impl Mode {
    /// The name that users see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Datagram => "datagram",
            Self::Connected => "connected",
        }
    }

    /// Reads a name, in any letter case and with any white space around it.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = text.trim_ascii();
        [Self::Datagram, Self::Connected]
            .into_iter()
            .find(|mode| text.eq_ignore_ascii_case(mode.name().as_bytes()))
    }
}

/// The error for choosing connected mode on an adapter that cannot do it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoConnectedMode;

/// Works out an interface's MTU from its mode, the limits of the port and the broadcast group, and
/// the operator's choice. The driver's `Settings` owns it, under its own mutex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MtuPolicy {
    mode: Mode,
    port_mtu: u32,
    rc_mtu: Option<u32>,
    group_mtu: Option<u32>,
    joined: bool,
    chosen: Option<u32>,
}

impl MtuPolicy {
    /// Starts in datagram mode, given the largest IP packet that the port can carry on UD and, if
    /// it has connected mode, on RC.
    pub const fn new(port_mtu: u32, rc_mtu: Option<u32>) -> Self {
        Self {
            mode: Mode::Datagram,
            port_mtu,
            rc_mtu,
            group_mtu: None,
            joined: false,
            chosen: None,
        }
    }

    /// The mode.
    pub const fn mode(&self) -> Mode {
        self.mode
    }

    /// The MTU that the interface should have.
    pub fn mtu(&self) -> u32 {
        let limit = self.limit(self.group_mtu);
        self.chosen.map_or(limit, |chosen| chosen.min(limit))
    }

    /// The largest MTU that may be chosen.
    ///
    /// Until the broadcast group is joined its MTU is unknown, so the port's is the limit.
    pub fn max_mtu(&self) -> u32 {
        self.limit(self.group_mtu.filter(|_| self.joined))
    }

    fn limit(&self, group_mtu: Option<u32>) -> u32 {
        match (self.mode, self.rc_mtu) {
            (Mode::Connected, Some(rc_mtu)) => rc_mtu,
            _ => group_mtu.map_or(self.port_mtu, |mtu| mtu.min(self.port_mtu)),
        }
    }

    /// Changes the mode. Entering connected mode raises the MTU to the maximum.
    pub fn set_mode(&mut self, mode: Mode) -> Result<(), NoConnectedMode> {
        if mode == Mode::Connected && self.mode != mode {
            self.rc_mtu.ok_or(NoConnectedMode)?;
            self.chosen = None;
        }
        self.mode = mode;
        Ok(())
    }

    /// Records the operator's choice, which is at most [`MtuPolicy::max_mtu`].
    pub fn choose(&mut self, mtu: u32) {
        self.chosen = Some(mtu);
        if mtu > self.limit(self.group_mtu) {
            self.group_mtu = None;
        }
    }

    /// Records the UD MTU of the broadcast group, or `None` on leaving the group. Leaving does not
    /// change the interface's MTU.
    pub fn set_group_mtu(&mut self, mtu: Option<u32>) {
        self.joined = mtu.is_some();
        self.group_mtu = mtu.or(self.group_mtu);
    }
}
