// SPDX-License-Identifier: GPL-2.0

//! A ConnectX-5 with one InfiniBand port, as `mlx5_core` and `mlx5_ib` use it.
//!
//! This file has the registers. All else is in the host's memory: commands (`command`), event and
//! completion queues (`events`), work queues (`queues`, `send`, `receive`), and for enhanced mode
//! the tables that choose a receive queue (`steering`).

mod capabilities;
mod command;
mod events;
pub mod ifc;
mod queues;
mod receive;
mod send;
mod steering;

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
use capabilities::Options;
use std::time::Instant;
use subnet::smp::get32;

const PAGE: usize = 4096;
const BAR_PAGES: u32 = 1024;
/// The pages before it hold the initialization segment and MSI-X's table.
const FIRST_UAR: u32 = 8;

/// Offsets in BAR 0, whose words are big-endian.
mod register {
    pub const FIRMWARE: usize = 0x00;
    pub const INTERFACE: usize = 0x04;
    pub const COMMANDS_HIGH: usize = 0x10;
    pub const COMMANDS_LOW: usize = 0x14;
    pub const COMMAND_DOORBELL: usize = 0x18;
    pub const HEALTH_COUNTER: usize = 0x1010;
}

/// Offsets in a UAR, which is a page of doorbells.
mod doorbell {
    pub const ARM_CQ: usize = 0x20;
    pub const ARM_EQ: usize = 0x40;
    pub const UPDATE_EQ: usize = 0x48;
    pub const SEND: usize = 0x800;
}

/// What a driver has made. The firmware forgets all of it when it stops.
struct Objects {
    uars: Table<()>,
    pds: Table<()>,
    q_counters: Table<()>,
    /// Those of kinds that nothing here refers to.
    others: Table<()>,
    mkeys: Table<queues::Mkey>,
    events: Events,
    /// QPs, and the SQs of enhanced mode. They ring one doorbell, so they share their numbers.
    qps: Table<queues::Queues>,
    rqs: Table<receive::Rq>,
    rmps: Table<Srq>,
    /// The QP for which each TIS sends.
    tises: Table<u32>,
    steering: steering::Steering,
}

const NUMBERS_END: u32 = 1 << 24;
/// The driver keeps RMPs in one table with XRC's SRQs.
const RMPS_END: u32 = 1 << 23;

impl Default for Objects {
    fn default() -> Self {
        Self {
            uars: Table::new("UAR", FIRST_UAR..BAR_PAGES),
            pds: Table::new("PD", 0x10..NUMBERS_END),
            q_counters: Table::new("counter set", 1..256),
            others: Table::new("object", RMPS_END..NUMBERS_END),
            mkeys: Table::new("memory key", 0x10..NUMBERS_END),
            events: Events::new(&events::FORMAT),
            qps: Table::new("QP", 0x100..1 << 18),
            rqs: Table::new("RQ", 0xc0_0000..NUMBERS_END),
            rmps: Table::new("RMP", 0x10..RMPS_END),
            tises: Table::new("TIS", 0x10..NUMBERS_END),
            steering: steering::Steering::default(),
        }
    }
}

#[derive(Default)]
pub struct Mlx5 {
    options: Options,
    /// The address of the command queue.
    commands: u64,
    /// It ignores all but a new address for the command queue.
    has_crashed: bool,
    health_counter: u32,
    objects: Objects,
}

impl Mlx5 {
    fn register(&mut self, offset: usize) -> u32 {
        const COMMAND_REVISION: u32 = 5;
        // The logarithms of the command queue's 32 slots, and of their 64 bytes.
        const QUEUE_SHAPE: u32 = 0x56;
        const INTERFACE_DISABLED: u32 = 1 << 8;

        match offset {
            // Version 16.35.4030.
            register::FIRMWARE => (35 << 16) | 16,
            register::INTERFACE => (COMMAND_REVISION << 16) | 4030,
            register::COMMANDS_HIGH => (self.commands >> 32) as u32,
            register::COMMANDS_LOW if self.has_crashed => QUEUE_SHAPE | INTERFACE_DISABLED,
            register::COMMANDS_LOW => self.commands as u32 | QUEUE_SHAPE,
            register::HEALTH_COUNTER => {
                self.health_counter = self.health_counter.wrapping_add(1);
                self.health_counter
            }
            _ => 0,
        }
    }

    fn ring(&mut self, hca: &mut Hca, offset: usize, data: &[u8]) -> Checked {
        let (uar, objects) = ((offset / PAGE) as u32, &mut self.objects);
        require!(
            objects.uars.get(uar).is_ok(),
            BadDoorbell,
            "a write at {offset:#x}, in no UAR"
        );
        match (offset % PAGE, data.len()) {
            (doorbell::ARM_CQ, 8) => {
                events::arm_cq(&mut objects.events, hca, get32(data, 0), get32(data, 4))
            }
            (at @ (doorbell::ARM_EQ | doorbell::UPDATE_EQ), 4) => objects.events.update_eq(
                hca,
                data[0].into(),
                get32(data, 0),
                at == doorbell::ARM_EQ,
            ),
            (doorbell::SEND.., 8) => objects.fetch_sends(hca, uar, get32(data, 4) >> 8),
            (_, len) => Err(violation!(BadDoorbell, "{len} bytes at {offset:#x}")),
        }
    }
}

impl Card for Mlx5 {
    fn identity(&self) -> Identity {
        Identity {
            vendor: 0x15b3,
            device: 0x1017,
            class: 0x0207,
            bars: [u64::from(BAR_PAGES) * PAGE as u64, 0],
            vectors: capabilities::VECTORS,
            msix_offset: 4 * PAGE as u32,
        }
    }

    fn ports(&self) -> usize {
        1
    }

    fn read(&mut self, _bar: u32, offset: usize, data: &mut [u8]) {
        let word = self.register(offset & !3).to_be_bytes();
        data.fill(0);
        data.iter_mut()
            .zip(&word[offset % 4..])
            .for_each(|(to, from)| *to = *from);
    }

    fn write(&mut self, hca: &mut Hca, _bar: u32, offset: usize, data: &[u8]) -> Checked {
        match (offset, data.len()) {
            (register::COMMANDS_HIGH, 4) => self.commands = u64::from(get32(data, 0)) << 32,
            (register::COMMANDS_LOW, 4) => {
                self.commands = (self.commands >> 32 << 32) | u64::from(get32(data, 0) & !0xfff);
                self.has_crashed = false;
            }
            _ if self.has_crashed => {}
            (register::COMMAND_DOORBELL, 4) => self.run_commands(hca, get32(data, 0))?,
            _ => self.ring(hca, offset, data)?,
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
        let objects = &self.objects;
        // mlx5_ib keeps one of its own, for the QPs that have none to name.
        let srqs = objects
            .rmps
            .objects
            .values()
            .filter(|rmp| rmp.capacity() > 1);
        let own = [
            ("pd", objects.pds.objects.len()),
            ("cq", objects.events.cqs.objects.len()),
        ];
        [&own[..], &srq_counts(hca, srqs)].concat()
    }

    fn moderation(&self) -> String {
        self.objects.events.moderation()
    }
}
