// SPDX-License-Identifier: GPL-2.0

//! A ConnectX-3 with one or two InfiniBand ports, as `mlx4_core` and `mlx4_ib` use a physical
//! function.
//!
//! This file has the registers and the doorbells. The driver chooses every object's number, and
//! lists each queue's pages in memory that it lends to the card (`icm`). The kernel has no header
//! with mlx4's layouts, so their offsets are written out here.

mod capabilities;
mod command;
mod events;
mod icm;
mod multicast;
mod qp;
mod receive;
mod send;

use crate::{
    control::Options as _,
    fabric::{Arrival, Card, Event, Hca, Refusal, Status},
    pci::Identity,
    queues::{
        events::Events,
        receive::{srq_counts, Srq},
    },
    require,
    table::Table,
    violation,
    violation::Checked,
};
use capabilities::{Options, BAR2_LEN, LOCAL_DMA_LKEY, VECTORS};
use std::time::Instant;
use subnet::smp::{get32, put};

const PAGE: usize = 4096;
const NUMBERS_END: u32 = 1 << 24;

/// Offsets in BAR 0.
mod register {
    /// Nothing is read there, and the driver clears INTx by writing there.
    pub const CLEAR_INTERRUPT: usize = 0x1000;
    /// The firmware's report of a catastrophic error, which the driver polls.
    pub const ERROR_BUFFER: usize = 0x2000;
    pub const MSIX: usize = 0x7c000;
    /// The host command register.
    pub const HCR: usize = 0x80680;
    pub const HCR_END: usize = HCR + super::command::HCR_LEN;
    /// Reading it takes it, and writing gives it back.
    pub const OWNERSHIP: usize = 0x8069c;
    pub const RESET: usize = 0xf0010;
}

/// Offsets in a UAR, which is a page of BAR 2.
mod doorbell {
    pub const SEND: usize = 0x14;
    pub const ARM_CQ: usize = 0x20;
    /// Those of four EQs, 8 bytes apart.
    pub const EQS: usize = 0x800;
    pub const EQS_END: usize = EQS + 32;
}

/// What a driver has made. The firmware forgets all of it when it stops.
struct Objects {
    events: Events,
    /// The QPs that are not in RESET. The firmware knows nothing of the others.
    qps: Table<qp::Queues>,
    srqs: Table<Srq>,
    groups: multicast::Groups,
    /// The number of port 1's QP0. Port 2's follows, and then the two QP1s.
    special_qps: u32,
    /// Whether UD QPs verify the checksums of IPv4 packets.
    verifies_checksums: bool,
}

impl Default for Objects {
    fn default() -> Self {
        Self {
            events: Events::new(&events::FORMAT),
            qps: Table::new("QP", 2..NUMBERS_END),
            srqs: Table::new("SRQ", 1..NUMBERS_END),
            groups: multicast::Groups::default(),
            special_qps: 0,
            verifies_checksums: false,
        }
    }
}

#[derive(Default)]
pub struct Mlx4 {
    options: Options,
    hcr: [u8; command::HCR_LEN],
    is_owned: bool,
    /// It ignores all but a reset.
    has_crashed: bool,
    icm: icm::Icm,
    objects: Objects,
}

/// The model has no memory regions, so only the reserved key is valid.
fn check_key(lkey: u32) -> Checked {
    require!(lkey == LOCAL_DMA_LKEY, BadLkey, "{lkey:#x}");
    Ok(())
}

impl Mlx4 {
    fn register(&mut self, offset: usize) -> u32 {
        match offset {
            register::HCR..register::HCR_END => get32(&self.hcr, offset - register::HCR),
            register::OWNERSHIP => std::mem::replace(&mut self.is_owned, true).into(),
            register::ERROR_BUFFER => self.has_crashed.into(),
            _ => 0,
        }
    }

    fn ring(&mut self, hca: &mut Hca, offset: usize, data: &[u8]) -> Checked {
        let (uar, objects) = ((offset / PAGE) as u32, &mut self.objects);
        match (offset % PAGE, data.len()) {
            (doorbell::SEND, 4) => objects.fetch_sends(hca, uar, get32(data, 0) >> 8),
            (doorbell::ARM_CQ, 8) => events::arm_cq(&mut objects.events, hca, data),
            (at @ doorbell::EQS..doorbell::EQS_END, 4) => {
                let eqn = 4 * uar + (at - doorbell::EQS) as u32 / 8;
                objects
                    .events
                    .update_eq(hca, eqn, get32(data, 0), data[0] & 0x80 != 0)
            }
            (_, len) => Err(violation!(BadDoorbell, "{len} bytes at {offset:#x}")),
        }
    }
}

impl Card for Mlx4 {
    fn identity(&self) -> Identity {
        Identity {
            vendor: 0x15b3,
            device: 0x1003,
            class: 0x0207,
            bars: [1 << 20, BAR2_LEN],
            vectors: VECTORS,
            msix_offset: register::MSIX as u32,
        }
    }

    fn ports(&self) -> usize {
        2
    }

    fn read(&mut self, bar: u32, offset: usize, data: &mut [u8]) {
        let word = if bar == 0 {
            self.register(offset & !3)
        } else {
            0
        };
        data.fill(0);
        data.iter_mut()
            .zip(&word.to_be_bytes()[offset % 4..])
            .for_each(|(to, from)| *to = *from);
    }

    fn write(&mut self, hca: &mut Hca, bar: u32, offset: usize, data: &[u8]) -> Checked {
        match (bar, offset, data.len()) {
            (0, register::OWNERSHIP, 4) => self.is_owned = false,
            (0, register::RESET, 4) => {
                *self = Self {
                    options: self.options,
                    is_owned: self.is_owned,
                    ..Self::default()
                };
                hca.stop();
            }
            // Until its reset has ended, the driver goes on with what it had begun.
            (2, ..) if !hca.is_running() => {}
            (2, ..) => self.ring(hca, offset, data)?,
            (_, register::HCR..register::HCR_END, 4) => {
                put(&mut self.hcr, offset - register::HCR, data);
                if offset + 4 == register::HCR_END {
                    self.run_command(hca)?;
                }
            }
            (.., len) => {
                return Err(violation!(
                    BadDoorbell,
                    "{len} bytes at register {offset:#x}"
                ))
            }
        }
        Ok(())
    }

    fn complete_send(&mut self, hca: &mut Hca, qpn: u32, status: Status) -> Checked {
        self.objects.complete_send(hca, qpn, status)
    }

    fn receive(
        &mut self,
        hca: &mut Hca,
        qpn: u32,
        arrival: &Arrival<'_>,
    ) -> Checked<Result<(), Refusal>> {
        self.objects.receive(hca, qpn, arrival)
    }

    fn notify(&mut self, hca: &mut Hca, event: Event) -> Checked {
        self.objects.events.notify(hca, event)
    }

    fn tick(&mut self, hca: &mut Hca, now: Instant) -> Checked<Option<Instant>> {
        let Objects { events, qps, .. } = &mut self.objects;
        events.tick(hca, now, |events, hca, qpn| {
            let queues = qps.get(qpn)?;
            queues.receives.flush(hca, events, qpn, queues.receive_cqn)
        })
    }

    fn crash(&mut self) {
        self.objects = Objects::default();
        self.has_crashed = true;
    }

    fn options(&self) -> String {
        self.options.words()
    }

    fn set_options(&mut self, words: &str) -> Option<()> {
        self.options = Options::parse(words)?;
        Some(())
    }

    fn objects(&self, hca: &Hca) -> Vec<(&'static str, usize)> {
        let cqs = [("cq", self.objects.events.cqs.objects.len())];
        [
            &cqs[..],
            &srq_counts(hca, self.objects.srqs.objects.values()),
        ]
        .concat()
    }

    fn moderation(&self) -> String {
        self.objects.events.moderation()
    }
}
