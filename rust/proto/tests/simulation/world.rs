// SPDX-License-Identifier: GPL-2.0

//! The hosts and their fabric, and what a test can do to them.

use super::{
    fabric::{Datagram, Fabric, Fate, Lid, Packet},
    host::{Config, Host, GROUP},
    sa::{self, Administrator},
};
use crate::seeded::Rng;
use ipoib_proto::Millis;

pub const SMALL: u32 = 100;
pub const LARGE: u32 = 60_000;

/// Which numbers a host has kept when it comes back.
#[derive(Clone, Copy, Debug)]
pub struct Keeps {
    pub qpns: bool,
    pub lid: bool,
}

/// A host's place, whether it is on or off.
pub struct Slot {
    pub config: Config,
    pub host: Option<Host>,
    lid: Lid,
    first_qpn: u32,
}

pub struct World {
    pub fabric: Fabric,
    pub sa: Administrator,
    pub slots: Vec<Slot>,
}

impl World {
    /// Hosts that know each other's addresses, and have no paths or connections.
    pub fn new(rng: &mut Rng, configs: &[Config]) -> Self {
        let mut fabric = Fabric::new(rng.fork());
        let slot = |&config| Slot {
            config,
            host: None,
            lid: fabric.unique(),
            first_qpn: 0x48,
        };
        let mut world = Self {
            slots: configs.iter().map(slot).collect(),
            sa: Administrator::default(),
            fabric,
        };
        for index in 0..configs.len() {
            world.boot(
                index,
                Keeps {
                    qpns: true,
                    lid: true,
                },
            );
        }
        world.run(1_000);
        world
    }

    pub fn power_off(&mut self, index: usize) {
        if let Some(host) = self.slots[index].host.take() {
            self.sa.ports.remove(&host.port.address.gid);
            self.sa
                .members
                .retain(|&(_, port), _| port != host.port.lid);
        }
    }

    /// Starts a host, with no farewell from it if it was running.
    pub fn boot(&mut self, index: usize, keeps: Keeps) {
        self.power_off(index);
        let slot = &mut self.slots[index];
        if !keeps.lid {
            slot.lid = self.fabric.unique();
        }
        if !keeps.qpns {
            slot.first_qpn += 0x1_0000;
        }
        let host = Host::boot(
            &mut self.fabric,
            index,
            slot.config,
            slot.lid,
            slot.first_qpn,
        );
        self.sa.ports.insert(host.port.address.gid, slot.lid);
        slot.host = Some(host);
    }

    /// Starts a subnet manager that knows of no memberships.
    pub fn restart_sm(&mut self) {
        self.sa.is_away = false;
        self.sa.members.clear();
        for index in 0..self.slots.len() {
            self.on_host(index, Host::reregister);
        }
    }

    /// Acts on a host if it is on, and lets it work.
    pub fn on_host(&mut self, index: usize, act: impl FnOnce(&mut Host, &mut Fabric)) {
        if let Some(host) = &mut self.slots[index].host {
            act(host, &mut self.fabric);
            host.work(&mut self.fabric);
        }
    }

    fn packet(&mut self, len: u32) -> Packet {
        self.fabric.fates.push(Vec::new());
        Packet {
            number: self.fabric.fates.len() - 1,
            len,
            sent_at: self.fabric.now,
        }
    }

    pub fn send(&mut self, from: usize, to: usize, len: u32) -> Packet {
        let packet = self.packet(len);
        self.on_host(from, |host, fabric| host.send(fabric, to, packet));
        packet
    }

    pub fn multicast(&mut self, from: usize) -> Packet {
        let packet = self.packet(SMALL);
        self.on_host(from, |host, fabric| {
            host.multicast(fabric, GROUP, Datagram::Data(packet))
        });
        packet
    }

    /// What became of a packet within a second.
    pub fn fates(&self, packet: Packet) -> Vec<Fate> {
        let fates = self.fabric.fates[packet.number].iter();
        let prompt = fates.filter(|&&(_, at)| at <= packet.sent_at + 1_000);
        prompt.map(|&(fate, _)| fate).collect()
    }

    pub fn run(&mut self, duration: Millis) {
        let end = self.fabric.now + duration;
        while self.fabric.now < end {
            let hosts = self.slots.iter().flat_map(|slot| &slot.host);
            let times = hosts
                .map(|host| host.wake_at)
                .chain(self.fabric.next_arrival());
            self.fabric.now = times.fold(end, Millis::min);
            while let Some(envelope) = self.fabric.take_arrival() {
                if envelope.to == sa::LID {
                    self.sa.receive(&mut self.fabric, envelope);
                } else if let Some(index) =
                    self.slots.iter().position(|slot| slot.lid == envelope.to)
                {
                    self.on_host(index, |host, fabric| host.receive(fabric, envelope));
                }
            }
            for host in self.slots.iter_mut().flat_map(|slot| &mut slot.host) {
                if host.wake_at <= self.fabric.now {
                    host.work(&mut self.fabric);
                }
            }
        }
    }

    /// Lets the traffic end, and checks that all is then closed and given back.
    pub fn assert_comes_to_rest(&mut self) {
        self.run(120_000);
        for host in self.slots.iter_mut().flat_map(|slot| &mut slot.host) {
            assert!(host.is_at_rest(), "{host:#?}");
        }
    }
}
