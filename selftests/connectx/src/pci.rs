// SPDX-License-Identifier: GPL-2.0

//! The PCI functions, as QEMU reaches them by vfio-user: a thread for each, and one lock over all.
//!
//! All the work that an access causes is done before QEMU gets its answer. So the guest's
//! instructions do not depend on how fast the model runs.

use crate::{
    control::{self, Mailbox},
    fabric::{Adapter, Fabric},
};
use std::{
    fs::File,
    io,
    path::Path,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};
use vm_memory::{FileOffset, MmapRegion};

/// What a function's configuration space says of it.
pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    pub class: u16,
    /// The sizes of BAR 0 and BAR 2, each of 64 bits, with 0 for none.
    pub bars: [u64; 2],
    pub vectors: u16,
    /// The offset in BAR 0 of the two pages in which QEMU keeps MSI-X's table and pending bits.
    pub msix_offset: u32,
}

const CONFIG_LEN: usize = 256;
const MSIX_CAPABILITY: usize = 0x40;
/// The command register, the cache line size and the latency timer. QEMU emulates the rest.
const WRITABLE: [usize; 4] = [0x04, 0x05, 0x0c, 0x0d];

impl Identity {
    fn config(&self) -> [u8; CONFIG_LEN] {
        const MEMORY_64: u8 = 0x04;
        const HAS_CAPABILITIES: u8 = 0x10;
        const MSIX: u8 = 0x11;

        let mut config = [0; CONFIG_LEN];
        let mut put = |at, value: &[u8]| subnet::smp::put(&mut config, at, value);
        put(0x00, &self.vendor.to_le_bytes());
        put(0x02, &self.device.to_le_bytes());
        put(0x0a, &self.class.to_le_bytes());
        for (index, _) in self.bars.iter().enumerate().filter(|(_, size)| **size != 0) {
            put(0x10 + 8 * index, &[MEMORY_64]);
        }
        if self.vectors != 0 {
            put(0x06, &[HAS_CAPABILITIES]);
            put(0x34, &[MSIX_CAPABILITY as u8]);
            put(MSIX_CAPABILITY, &[MSIX]);
            put(MSIX_CAPABILITY + 2, &(self.vectors - 1).to_le_bytes());
            put(MSIX_CAPABILITY + 4, &self.msix_offset.to_le_bytes());
            put(
                MSIX_CAPABILITY + 8,
                &(self.msix_offset + 0x1000).to_le_bytes(),
            );
        }
        config
    }

    fn region(&self, index: u32) -> ServerRegion {
        let size = match index {
            VFIO_PCI_BAR0_REGION_INDEX => self.bars[0],
            VFIO_PCI_BAR2_REGION_INDEX => self.bars[1],
            VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_LEN as u64,
            _ => 0,
        };
        let access = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
        ServerRegion {
            region_info: vfio_region_info {
                argsz: size_of::<vfio_region_info>() as u32,
                flags: if size == 0 { 0 } else { access },
                index,
                size,
                ..Default::default()
            },
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    }

    fn irq(&self, index: u32) -> IrqInfo {
        IrqInfo {
            index,
            flags: VFIO_IRQ_INFO_EVENTFD,
            count: match index {
                VFIO_PCI_MSIX_IRQ_INDEX => self.vectors.into(),
                // QEMU insists on it.
                VFIO_PCI_ERR_IRQ_INDEX => 1,
                _ => 0,
            },
        }
    }
}

struct Timed {
    fabric: Fabric,
    /// When the thread that keeps time will next look.
    alarm: Option<Instant>,
}

/// The fabric, on the host's clock.
pub struct Machine {
    timed: Mutex<Timed>,
    alarm_moved: Condvar,
}

impl Machine {
    pub fn new(fabric: Fabric) -> Self {
        Self {
            timed: Mutex::new(Timed {
                fabric,
                alarm: None,
            }),
            alarm_moved: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Timed> {
        self.timed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `f`, and does all the work that this makes due.
    fn with<R>(&self, f: impl FnOnce(&mut Fabric) -> R) -> R {
        let mut timed = self.lock();
        let result = f(&mut timed.fabric);
        if let Some(next) = timed.fabric.run(Instant::now()) {
            if timed.alarm.is_none_or(|alarm| next < alarm) {
                timed.alarm = Some(next);
                self.alarm_moved.notify_one();
            }
        }
        result
    }

    /// Runs the fabric's timers.
    pub fn keep_time(&self) -> ! {
        let mut timed = self.lock();
        loop {
            let now = Instant::now();
            timed.alarm = timed.fabric.run(now);
            timed = match timed.alarm {
                Some(alarm) => {
                    let wait = self.alarm_moved.wait_timeout(timed, alarm - now);
                    wait.unwrap_or_else(PoisonError::into_inner).0
                }
                None => self
                    .alarm_moved
                    .wait(timed)
                    .unwrap_or_else(PoisonError::into_inner),
            };
        }
    }
}

enum Role {
    Card(usize),
    Control(Mailbox),
}

pub struct Function {
    /// All of the guest's memory, which is one file.
    ram: Option<Arc<MmapRegion>>,
    machine: Arc<Machine>,
    role: Role,
    identity: Identity,
    config: [u8; CONFIG_LEN],
}

impl Function {
    fn new(machine: &Arc<Machine>, role: Role, identity: Identity) -> Self {
        Self {
            ram: None,
            machine: machine.clone(),
            role,
            config: identity.config(),
            identity,
        }
    }

    pub fn card(machine: &Arc<Machine>, index: usize) -> Self {
        let identity = machine.with(|fabric| fabric.adapters[index].card.identity());
        Self::new(machine, Role::Card(index), identity)
    }

    pub fn control(machine: &Arc<Machine>) -> Self {
        Self::new(
            machine,
            Role::Control(Mailbox::default()),
            control::IDENTITY,
        )
    }

    pub fn listen(&self, socket: &Path) -> Result<Server, vfio_user::Error> {
        let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| self.identity.irq(index));
        let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| self.identity.region(index));
        Server::new(socket, true, irqs.collect(), regions.collect())
    }

    /// Does nothing on the control function, which has neither DMA nor interrupts.
    fn with_adapter(&self, f: impl FnOnce(&mut Adapter)) -> io::Result<()> {
        if let Role::Card(index) = self.role {
            self.machine.with(|fabric| f(&mut fabric.adapters[index]));
        }
        Ok(())
    }
}

impl ServerBackend for Function {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let memory = match &self.role {
            _ if region == VFIO_PCI_CONFIG_REGION_INDEX => &self.config,
            Role::Control(mailbox) => mailbox.bytes(),
            Role::Card(_) => {
                return self.with_adapter(|it| it.card.read(region, offset as usize, data));
            }
        };
        let bytes = memory.get(offset as usize..offset as usize + data.len());
        data.copy_from_slice(bytes.ok_or(io::ErrorKind::InvalidInput)?);
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let offset = offset as usize;
        match &mut self.role {
            _ if region == VFIO_PCI_CONFIG_REGION_INDEX => {
                let bytes = (offset..).zip(data).filter(|(at, _)| WRITABLE.contains(at));
                bytes.for_each(|(at, byte)| self.config[at] = *byte);
                Ok(())
            }
            Role::Control(mailbox) => self.machine.with(|it| mailbox.write(it, offset, data)),
            Role::Card(_) => self.with_adapter(|adapter| adapter.write(region, offset, data)),
        }
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // Only the guest's RAM comes with a file.
        let Some(file) = file else { return Ok(()) };
        // Behind an IOMMU there are too many mappings for each to keep its descriptor.
        let ram = match self.ram.take() {
            Some(ram) => ram,
            None => {
                let len = file.metadata()?.len() as usize;
                let ram =
                    MmapRegion::from_file(FileOffset::new(file, 0), len).inspect_err(|error| {
                        eprintln!("connectx: cannot map the guest's memory: {error}")
                    });
                Arc::new(ram.map_err(io::Error::other)?)
            }
        };
        self.ram = Some(ram.clone());
        let part = offset as usize..offset.saturating_add(size) as usize;
        let is_writable = flags.contains(DmaMapFlags::WRITE);
        self.with_adapter(|adapter| adapter.hca.memory.map(address, ram, part, is_writable))
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let addresses = match flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            true => 0..u64::MAX,
            false => address..address.saturating_add(size),
        };
        self.with_adapter(|adapter| adapter.hca.memory.unmap(addresses))
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with_adapter(Adapter::crash)
    }

    fn set_irqs(
        &mut self,
        index: u32,
        _flags: u32,
        start: u32,
        count: u32,
        lines: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX {
            return Ok(());
        }
        let vectors = match count {
            0 => 0..self.identity.vectors.into(),
            _ => start..start + count,
        };
        let mut lines = lines.into_iter();
        self.with_adapter(|adapter| {
            vectors.for_each(|vector| adapter.hca.interrupts.connect(vector, lines.next()));
        })
    }
}
