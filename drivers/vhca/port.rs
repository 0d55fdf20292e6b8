// SPDX-License-Identifier: GPL-2.0

//! An adapter's port, and its subnet management agent.

use crate::{
    counters::PortCounters,
    faults::{Action, Kind, PortFaults},
    options::Options,
    port_info::{capability, PortInfo, PortState},
    rate::Link,
    smp::{self, attribute, get16, Data, Node, Query, Rejection, DATA_LEN},
    state::State,
    wire::{Header, Route},
};
use kernel::prelude::*;
use rdma_provider::{Gid, Id, Mad, PortEvent, PortEvents, Received};

/// The size of a partition table: one block.
pub(crate) const PKEYS: usize = DATA_LEN / 2;

/// The largest GUID table: one block.
pub(crate) const MAX_GUIDS: u8 = (DATA_LEN / GUID_LEN) as u8;

const GUID_LEN: usize = 8;
const FULL_MEMBER: u16 = 0x8000;

/// Whether two ends are in the same partition, and not both limited members of it.
#[inline]
pub(crate) fn pkeys_match(ours: u16, theirs: u16) -> bool {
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

/// A port anywhere on the fabric.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct PortRef {
    pub(crate) adapter: Id,
    /// One less than the port's number.
    pub(crate) index: usize,
}

pub(crate) struct Port {
    number: u8,
    /// Its own GUID, and then the aliases, with zero for none.
    guids: [u64; MAX_GUIDS as usize],
    pub(crate) info: PortInfo,
    pkeys: PkeyTable,
    /// The switch's port at the other end of the cable.
    pub(crate) socket: Option<u8>,
    pub(crate) last_route: Route,
    /// QP0 and QP1.
    pub(crate) management_qps: [Option<Id>; 2],
    pub(crate) counters: PortCounters,
    pub(crate) faults: PortFaults,
    /// Only SMPs pass, and nobody is told.
    pub(crate) stalled: bool,
    /// The rate of each direction of its link, or 0 for no limit.
    pub(crate) rate_mbps: u32,
    pub(crate) outgoing: Link,
    pub(crate) incoming: Link,
    pub(crate) events: PortEvents,
}

impl Port {
    pub(crate) fn new(number: u8, options: &Options, events: PortEvents) -> Self {
        let capabilities = capability::SYSTEM_IMAGE_GUID | capability::CLIENT_REREGISTRATION;
        let mut guids = [0; MAX_GUIDS as usize];
        guids[0] = options.guid(number);
        Self {
            number,
            guids,
            info: PortInfo::new(capabilities).with_guids(options.guids),
            pkeys: PkeyTable::new(),
            socket: None,
            last_route: Route::default(),
            management_qps: [None; 2],
            counters: PortCounters::default(),
            faults: PortFaults::new(),
            stalled: false,
            rate_mbps: 0,
            outgoing: Link::default(),
            incoming: Link::default(),
            events,
        }
    }

    #[inline]
    pub(crate) fn carries_data(&self) -> bool {
        self.info.has_reached(PortState::Armed) && !self.stalled
    }

    /// An entry that is not in use is all zeros.
    pub(crate) fn gid(&self, index: usize) -> Gid {
        let mut gid = Gid::default();
        if let Some(guid) = self.guids.get(index).filter(|guid| **guid != 0) {
            smp::put(&mut gid, 0, self.info.gid_prefix());
            smp::put(&mut gid, 8, &guid.to_be_bytes());
        }
        gid
    }

    #[inline]
    pub(crate) fn source_lid(&self, path_bits: u8) -> u16 {
        self.info.lid() | (u16::from(path_bits) & self.info.path_mask())
    }

    /// An index beyond the table gives the key that matches none.
    #[inline(always)]
    pub(crate) fn pkey(&self, index: u16) -> u16 {
        match usize::from(index) {
            index @ ..PKEYS => get16(&self.pkeys.0, 2 * index),
            _ => 0,
        }
    }

    pub(crate) fn find_pkey(&self, theirs: u16) -> Option<u16> {
        (0..PKEYS as u16).find(|&index| pkeys_match(self.pkey(index), theirs))
    }

    /// What any receive completion on this port says of a message.
    #[inline(always)]
    pub(crate) fn received(&self, header: &Header) -> Received {
        Received {
            slid: header.slid,
            sl: header.sl,
            dlid_path_bits: (header.dlid & self.info.path_mask()) as u8,
            port_num: self.number,
            ..Received::default()
        }
    }

    pub(crate) fn train(&mut self, up: bool) {
        let was_active = self.info.has_reached(PortState::Active);
        self.info.train(up);
        self.report(was_active, PortEvent::Error);
    }

    fn report(&mut self, happened: bool, event: PortEvent) {
        if happened && !self.faults.strikes(Action::Drop, Kind::PortEvent) {
            self.events.dispatch(self.number, event);
        }
    }

    /// Returns whether the link is to be retrained.
    fn set_info(&mut self, new: &Data) -> Result<bool, Rejection> {
        let old = self.info.clone();
        let requests = self.info.set(new)?;
        let (was, is) = (old.attrs(), self.info.attrs());
        self.report(old.gid_prefix() != self.info.gid_prefix(), PortEvent::Gid);
        self.report((was.lid, was.lmc) != (is.lid, is.lmc), PortEvent::Lid);
        self.report(
            (was.sm_lid, was.sm_sl) != (is.sm_lid, is.sm_sl),
            PortEvent::Sm,
        );
        self.report(requests.reregister, PortEvent::Reregister);
        let became_active = was.state != is.state && self.info.has_reached(PortState::Active);
        self.report(became_active, PortEvent::Active);
        Ok(requests.retrain)
    }

    /// A Set leaves the port's own GUID alone.
    fn answer_guids(&mut self, query: &Query<'_>) -> Result<Data, Rejection> {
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
        self.report(old != self.guids, PortEvent::Gid);
        Ok(data)
    }

    fn answer_pkeys(&mut self, query: &Query<'_>) -> Result<Data, Rejection> {
        let old = self.pkeys.0;
        let new = self.pkeys.answer(query)?;
        self.report(old != new, PortEvent::Pkey);
        Ok(new)
    }
}

impl State {
    /// The reply of an adapter's agent to a request that came in by port `at`.
    pub(crate) fn ask_adapter(&mut self, at: PortRef, request: &Mad) -> Option<Mad> {
        smp::respond(request, |query| self.answer_for_adapter(at, query))
    }

    pub(crate) fn answer_for_adapter(
        &mut self,
        at: PortRef,
        query: &Query<'_>,
    ) -> Result<Data, Rejection> {
        let invalid = Rejection::InvalidValue;
        let adapter = self.adapters.get_mut(at.adapter).ok_or(invalid)?;
        let port = adapter.ports.get_mut(at.index).ok_or(invalid)?;
        let local = port.number;
        match query.attribute {
            attribute::PKEY_TABLE => port.answer_pkeys(query),
            attribute::GUID_INFO => port.answer_guids(query),
            attribute::PORT_INFO => {
                let subject = match query.modifier & 0xff {
                    0 => at,
                    number => PortRef {
                        index: number as usize - 1,
                        ..at
                    },
                };
                if let Some(new) = query.set {
                    if self.port_mut(subject).ok_or(invalid)?.set_info(new)? {
                        self.train_link(subject, true);
                    }
                }
                Ok(self.port(subject).ok_or(invalid)?.info.get(local))
            }
            _ => Node {
                is_switch: false,
                ports: adapter.options.ports,
                guid: adapter.options.guid(0),
                description: fmt!("vhca{}", adapter.options.number),
            }
            .answer(query, local, port.guids[0]),
        }
    }
}
