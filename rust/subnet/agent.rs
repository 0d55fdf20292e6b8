// SPDX-License-Identifier: GPL-2.0

//! The subnet management agent of an adapter's port.

use crate::{
    port_info::{capability, PortInfo, PortState},
    smp::{self, get16, Data, Query, Rejection, DATA_LEN},
    Gid,
};

/// The size of a partition table: one block.
pub const PKEYS: usize = DATA_LEN / 2;

/// The largest GUID table: one block.
pub const MAX_GUIDS: u8 = (DATA_LEN / GUID_LEN) as u8;

const GUID_LEN: usize = 8;
const FULL_MEMBER: u16 = 0x8000;

/// Whether two ends are in the same partition, and not both limited members of it.
#[inline]
pub fn pkeys_match(ours: u16, theirs: u16) -> bool {
    let partition = ours & !FULL_MEMBER;
    partition != 0 && partition == theirs & !FULL_MEMBER && (ours | theirs) & FULL_MEMBER != 0
}

/// A partition table, kept as it is sent.
pub(crate) struct PkeyTable(Data);

impl PkeyTable {
    /// Holds only the default partition.
    pub(crate) fn new() -> Self {
        let mut table = [0; DATA_LEN];
        smp::put(&mut table, 0, &[0xff, 0xff]);
        Self(table)
    }

    pub(crate) fn answer(&mut self, query: &Query<'_>) -> Result<Data, Rejection> {
        let block = query.modifier & 0xffff;
        if block != 0 {
            return Err(Rejection::InvalidValue);
        }
        self.0 = *query.set.unwrap_or(&self.0);
        Ok(self.0)
    }
}

/// What an adapter tells its host about a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Active,
    Down,
    Lid,
    Pkey,
    Gid,
    Sm,
    Reregister,
}

/// The methods that change it pass each [`Change`] to their `report`.
pub struct Agent {
    /// The port's own GUID, and then the aliases, with zero for none.
    guids: [u64; MAX_GUIDS as usize],
    pub info: PortInfo,
    pkeys: PkeyTable,
}

impl Agent {
    /// For a port whose link is down, and whose GUID table has `guids` entries.
    pub fn new(guid: u64, guids: u8) -> Self {
        let capabilities = capability::SYSTEM_IMAGE_GUID | capability::CLIENT_REREGISTRATION;
        Self {
            guids: core::array::from_fn(|index| if index == 0 { guid } else { 0 }),
            info: PortInfo::new(capabilities).with_guids(guids),
            pkeys: PkeyTable::new(),
        }
    }

    pub fn guid(&self) -> u64 {
        self.guids[0]
    }

    /// An entry that is not in use is all zeros.
    pub fn gid(&self, index: usize) -> Gid {
        let mut gid = Gid::default();
        if let Some(guid) = self.guids.get(index).filter(|guid| **guid != 0) {
            smp::put(&mut gid, 0, self.info.gid_prefix());
            smp::put(&mut gid, 8, &guid.to_be_bytes());
        }
        gid
    }

    #[inline]
    pub fn source_lid(&self, path_bits: u8) -> u16 {
        self.info.lid() | (u16::from(path_bits) & self.info.path_mask())
    }

    /// An index beyond the table gives the key that matches none.
    #[inline(always)]
    pub fn pkey(&self, index: u16) -> u16 {
        match usize::from(index) {
            index @ ..PKEYS => get16(&self.pkeys.0, 2 * index),
            _ => 0,
        }
    }

    pub fn find_pkey(&self, theirs: u16) -> Option<u16> {
        (0..PKEYS as u16).find(|&index| pkeys_match(self.pkey(index), theirs))
    }

    /// The link has just come up, or gone down.
    pub fn train(&mut self, up: bool, report: impl FnOnce(Change)) {
        let was_active = self.info.has_reached(PortState::Active);
        self.info.train(up);
        if was_active {
            report(Change::Down);
        }
    }

    /// Carries out a Set of PortInfo. Returns whether the link is to be retrained.
    pub fn set_info(&mut self, new: &Data, report: impl FnMut(Change)) -> Result<bool, Rejection> {
        let was = self.info.clone();
        let requests = self.info.set(new)?;
        let is = &self.info;
        let changes = [
            (Change::Gid, was.gid_prefix() != is.gid_prefix()),
            (Change::Lid, (was.lid(), was.lmc()) != (is.lid(), is.lmc())),
            (
                Change::Sm,
                (was.sm_lid(), was.sm_sl()) != (is.sm_lid(), is.sm_sl()),
            ),
            (Change::Reregister, requests.reregister),
            (
                Change::Active,
                was.state() != is.state() && is.has_reached(PortState::Active),
            ),
        ];
        (changes.into_iter())
            .filter_map(|(change, happened)| happened.then_some(change))
            .for_each(report);
        Ok(requests.retrain)
    }

    /// A Set leaves the port's own GUID alone.
    pub fn answer_guids(
        &mut self,
        query: &Query<'_>,
        report: impl FnOnce(Change),
    ) -> Result<Data, Rejection> {
        if query.modifier != 0 {
            return Err(Rejection::InvalidValue);
        }
        let (old, mut data) = (self.guids, [0; DATA_LEN]);
        for (index, guid) in self.guids.iter_mut().enumerate().take(self.info.guids()) {
            let new = query
                .set
                .and_then(|new| new[index * GUID_LEN..].first_chunk());
            if let Some(new) = new.filter(|_| index != 0) {
                *guid = u64::from_be_bytes(*new);
            }
            smp::put(&mut data, index * GUID_LEN, &guid.to_be_bytes());
        }
        if old != self.guids {
            report(Change::Gid);
        }
        Ok(data)
    }

    pub fn answer_pkeys(
        &mut self,
        query: &Query<'_>,
        report: impl FnOnce(Change),
    ) -> Result<Data, Rejection> {
        let old = self.pkeys.0;
        let new = self.pkeys.answer(query)?;
        if old != new {
            report(Change::Pkey);
        }
        Ok(new)
    }
}
