// SPDX-License-Identifier: GPL-2.0

//! The PortInfo attribute, of an adapter's port or of the switch's.

use crate::smp::{get16, get32, merge, put, Data, Rejection, DATA_LEN};

pub const MTU_4096: u8 = 5;

/// Decodes an MTU.
#[inline]
pub fn mtu_bytes(code: u8) -> usize {
    128 << code.min(MTU_4096)
}

#[derive(Clone, Copy)]
pub enum PortState {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

const PHYSICAL_POLLING: u8 = 2;
const PHYSICAL_LINK_UP: u8 = 5;
pub const WIDTH_4X: u8 = 2;
pub const SPEED_QDR: u8 = 4;

pub mod capability {
    pub const TRAPS: u32 = 1 << 3;
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

/// Offsets. Where a byte has two fields, the name has the high one first.
mod at {
    pub(super) const GID_PREFIX: usize = 8;
    pub(super) const LID: usize = 16;
    pub(super) const SM_LID: usize = 18;
    pub(super) const CAPABILITIES: usize = 20;
    pub(super) const LOCAL_PORT: usize = 28;
    pub(super) const WIDTHS: usize = 29;
    pub(super) const SPEEDS_STATE: usize = 32;
    pub(super) const PHYSICAL_DEFAULT: usize = 33;
    pub(super) const PROTECTION_LMC: usize = 34;
    pub(super) const SPEED_ENABLED: usize = 35;
    pub(super) const MTU_SM_SL: usize = 36;
    pub(super) const LANES_INIT_TYPE: usize = 37;
    pub(super) const LANE_HIGH_LIMIT: usize = 38;
    pub(super) const INIT_REPLY_MAX_MTU: usize = 41;
    pub(super) const STALLS_LIFETIME: usize = 42;
    pub(super) const OPERATIONAL_LANES: usize = 43;
    pub(super) const GUIDS: usize = 50;
    pub(super) const REREGISTER_TIMEOUT: usize = 51;
    pub(super) const RESPONSE_TIME: usize = 52;
    pub(super) const ERROR_THRESHOLDS: usize = 53;
}

const REREGISTER: u8 = 0x80;

/// What a subnet manager may set, besides the state and the addresses.
const WRITABLE: &[(usize, u8)] = &[
    (at::PROTECTION_LMC, 0x07),
    (at::MTU_SM_SL, 0xff),
    (at::LANE_HIGH_LIMIT, 0xff),
    (at::STALLS_LIFETIME, 0xff),
    (at::REREGISTER_TIMEOUT, 0x1f),
    (at::ERROR_THRESHOLDS, 0xff),
];

/// What a Set asks for beyond new values.
pub struct Requests {
    /// The link is to go down and come up again.
    pub retrain: bool,
    pub reregister: bool,
}

/// It is kept as it is sent.
#[derive(Clone)]
pub struct PortInfo(Data);

impl PortInfo {
    /// A 4X QDR port with one data lane, whose link is down.
    pub fn new(capabilities: u32) -> Self {
        let mut data = [0; DATA_LEN];
        put(&mut data, at::GID_PREFIX, &[0xfe, 0x80]);
        put(&mut data, at::CAPABILITIES, &capabilities.to_be_bytes());
        // Enabled, supported and active.
        put(
            &mut data,
            at::WIDTHS,
            &[WIDTH_4X | 1, WIDTH_4X | 1, WIDTH_4X],
        );
        data[at::SPEEDS_STATE] = 0x70;
        data[at::SPEED_ENABLED] = (SPEED_QDR << 4) | 0x7;
        data[at::MTU_SM_SL] = MTU_4096 << 4;
        data[at::LANES_INIT_TYPE] = 1 << 4;
        data[at::INIT_REPLY_MAX_MTU] = MTU_4096;
        data[at::OPERATIONAL_LANES] = 1 << 4;
        data[at::GUIDS] = 1;
        data[at::RESPONSE_TIME] = 16;
        let mut this = Self(data);
        this.train(false);
        this
    }

    #[inline]
    pub fn state(&self) -> u8 {
        self.0[at::SPEEDS_STATE] & 0xf
    }

    pub fn set_state(&mut self, state: PortState) {
        self.0[at::SPEEDS_STATE] = (self.0[at::SPEEDS_STATE] & 0xf0) | state as u8;
    }

    #[inline]
    pub fn has_reached(&self, state: PortState) -> bool {
        self.state() >= state as u8
    }

    pub fn is_up(&self) -> bool {
        self.has_reached(PortState::Init)
    }

    /// The link has just come up, or gone down. Addresses are kept.
    pub fn train(&mut self, up: bool) {
        let (state, physical) = match up {
            true => (PortState::Init, PHYSICAL_LINK_UP),
            false => (PortState::Down, PHYSICAL_POLLING),
        };
        self.set_state(state);
        self.0[at::PHYSICAL_DEFAULT] = (physical << 4) | PHYSICAL_POLLING;
    }

    #[inline]
    pub fn lid(&self) -> u16 {
        get16(&self.0, at::LID)
    }

    #[inline]
    pub fn lmc(&self) -> u8 {
        self.0[at::PROTECTION_LMC] & 0x7
    }

    /// The bits of a LID that choose among the port's own.
    #[inline]
    pub fn path_mask(&self) -> u16 {
        (1 << self.lmc()) - 1
    }

    #[inline]
    pub fn has_lid(&self, lid: u16) -> bool {
        lid != 0 && lid & !self.path_mask() == self.lid()
    }

    pub fn sm_lid(&self) -> u16 {
        get16(&self.0, at::SM_LID)
    }

    pub fn gid_prefix(&self) -> &[u8] {
        &self.0[at::GID_PREFIX..at::LID]
    }

    /// Sets the size of the GUID table.
    pub fn with_guids(mut self, guids: u8) -> Self {
        self.0[at::GUIDS] = guids;
        self
    }

    pub fn guids(&self) -> usize {
        self.0[at::GUIDS].into()
    }

    pub fn change_capabilities(&mut self, set: u32, clear: u32) {
        let capabilities = (self.capabilities() | set) & !clear;
        put(&mut self.0, at::CAPABILITIES, &capabilities.to_be_bytes());
    }

    pub fn capabilities(&self) -> u32 {
        get32(&self.0, at::CAPABILITIES)
    }

    pub fn physical_state(&self) -> u8 {
        self.0[at::PHYSICAL_DEFAULT] >> 4
    }

    pub fn sm_sl(&self) -> u8 {
        self.0[at::MTU_SM_SL] & 0xf
    }

    pub fn active_mtu(&self) -> u8 {
        self.0[at::MTU_SM_SL] >> 4
    }

    pub fn subnet_timeout(&self) -> u8 {
        self.0[at::REREGISTER_TIMEOUT]
    }

    /// The attribute, for a query that came in by port `local`.
    pub fn get(&self, local: u8) -> Data {
        let mut data = self.0;
        data[at::LOCAL_PORT] = local;
        data
    }

    /// Carries out a Set, wholly or not at all.
    pub fn set(&mut self, new: &Data) -> Result<Requests, Rejection> {
        const NO_CHANGE: u8 = 0;
        const DOWN: u8 = PortState::Down as u8;
        const ARMED: u8 = PortState::Armed as u8;
        const ACTIVE: u8 = PortState::Active as u8;

        let wanted = new[at::SPEEDS_STATE] & 0xf;
        let state = match wanted {
            NO_CHANGE | DOWN => None,
            _ if wanted == self.state() => None,
            ARMED if self.state() == PortState::Init as u8 => Some(PortState::Armed),
            ACTIVE if self.state() == ARMED => Some(PortState::Active),
            _ => return Err(Rejection::InvalidValue),
        };
        if new[at::PHYSICAL_DEFAULT] >> 4 != NO_CHANGE
            || !(1..=MTU_4096).contains(&(new[at::MTU_SM_SL] >> 4))
        {
            return Err(Rejection::InvalidValue);
        }

        if let Some(state) = state {
            self.set_state(state);
        }
        put(
            &mut self.0,
            at::GID_PREFIX,
            &new[at::GID_PREFIX..at::CAPABILITIES],
        );
        merge(&mut self.0, new, WRITABLE);
        Ok(Requests {
            retrain: wanted == DOWN && self.is_up(),
            reregister: new[at::REREGISTER_TIMEOUT] & REREGISTER != 0,
        })
    }
}
