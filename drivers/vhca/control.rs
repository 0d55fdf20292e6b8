// SPDX-License-Identifier: GPL-2.0

//! The files in debugfs.
//!
//! A reader copies what it shows under the fabric's lock, and formats it afterwards.

use crate::{
    adapter::Adapter,
    fabric::Fabric,
    faults::{refusals, set_refused, Action},
    options::{parse_name, Options, MAX_CQS},
    port::{Port, PortRef},
    state::State,
    verbs::Hca,
    Vhca,
};
use debugfs_ext::{Dir, Files, Handlers, Handlers::*};
use kernel::{
    fmt::{self, Formatter},
    new_mutex,
    prelude::*,
    str::CString,
    sync::Mutex,
    time::NSEC_PER_USEC,
    uaccess::UserSliceReader,
};
use rdma_provider::Registration;
use sync_ext::RateLimit;

const MAX_LINE: usize = 512;
const MAX_LATENCY_US: u32 = 1_000_000;

type Table<T> = &'static [(&'static CStr, Handlers<T>)];

/// Calls `f` on what the user wrote, trimmed and in lower case.
fn with_line(reader: &mut UserSliceReader, f: impl FnOnce(&str) -> Result) -> Result {
    let mut buffer = [0; MAX_LINE];
    let line = buffer.get_mut(..reader.len()).ok_or(EINVAL)?;
    reader.read_slice(line)?;
    line.make_ascii_lowercase();
    f(core::str::from_utf8(line)?.trim())
}

/// The files that are always there. The adapters go after them.
pub(crate) struct Controls {
    _fabric: Files<Fabric>,
    _adapters: Files<Adapters>,
}

impl Controls {
    pub(crate) fn new(module: &'static ThisModule) -> Result<Self> {
        let root = Dir::new(c"ib_vhca")?;
        let fabric = Fabric::new(RateLimit::for_log()?)?;
        let adapters = Adapters {
            plugged: KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
            module,
            root: root.clone(),
            fabric: fabric.clone(),
        };
        Ok(Self {
            _fabric: root.files(fabric, FABRIC_FILES)?,
            _adapters: root.files(adapters, Adapters::FILES)?,
        })
    }
}

struct Adapters {
    plugged: Pin<KBox<Mutex<KVec<Plugged>>>>,
    module: &'static ThisModule,
    root: Dir<Vhca>,
    fabric: Fabric,
}

impl Adapters {
    const FILES: Table<Self> = &[(c"add", Write(Self::add)), (c"remove", Write(Self::remove))];

    fn add(&self, reader: &mut UserSliceReader) -> Result {
        with_line(reader, |line| {
            let options = Options::parse(line)?;
            let mut plugged = self.plugged.lock();
            if plugged.iter().any(|it| it.number() == options.number) {
                return Err(EEXIST);
            }
            let registration = Hca::register(self.module, &self.fabric, options, true)?;
            Ok(plugged.push(Plugged::new(&self.root, registration)?, GFP_KERNEL)?)
        })
    }

    fn remove(&self, reader: &mut UserSliceReader) -> Result {
        with_line(reader, |line| {
            let number = parse_name(line)?;
            let mut plugged = self.plugged.lock();
            let index = plugged.iter().position(|it| it.number() == number);
            // Dropped under the mutex, so that the name is free before it can be added again.
            drop(plugged.remove(index.ok_or(ENODEV)?)?);
            Ok(())
        })
    }
}

const FABRIC_FILES: Table<Fabric> = &[
    (c"latency_us", ReadWrite(show_latency, set_latency)),
    (c"violations", Read(show_violations)),
    (c"capture", ReadWrite(Fabric::show_capture, set_capture)),
    (c"capture.pcapng", Stream(Fabric::read_capture)),
];

fn show_latency(fabric: &Fabric, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(
        f,
        "{}",
        fabric.with(|state| state.shared.latency_ns) / NSEC_PER_USEC
    )
}

fn set_latency(fabric: &Fabric, reader: &mut UserSliceReader) -> Result {
    with_line(reader, |line| {
        let latency = line
            .parse::<u32>()
            .ok()
            .filter(|latency| *latency <= MAX_LATENCY_US);
        let latency_ns = i64::from(latency.ok_or(EINVAL)?) * NSEC_PER_USEC;
        fabric.with(|state| state.shared.latency_ns = latency_ns);
        Ok(())
    })
}

fn set_capture(fabric: &Fabric, reader: &mut UserSliceReader) -> Result {
    with_line(reader, |line| fabric.set_capture(line))
}

fn show_violations(fabric: &Fabric, f: &mut Formatter<'_>) -> fmt::Result {
    fabric
        .with(|state| state.shared.violations.counts.clone())
        .show(f)
}

/// An adapter and its files. They go before it does.
struct Plugged {
    _ports: KVec<Files<PortFiles>>,
    adapter: Files<AdapterFiles>,
}

impl Plugged {
    fn new(root: &Dir<Vhca>, registration: Registration<Hca>) -> Result<Self> {
        let number = registration.provider().options.number;
        let dir = root.dir(&CString::try_from_fmt(fmt!("vhca{}", number))?)?;
        let adapter = dir.files(AdapterFiles { registration }, AdapterFiles::FILES)?;
        let (hca, mut ports) = (adapter.hca(), KVec::new());
        for (index, name) in (0..hca.options.ports).zip([c"port1", c"port2"]) {
            let port = PortFiles {
                fabric: hca.fabric.clone(),
                at: PortRef {
                    adapter: hca.id,
                    index: index.into(),
                },
                guid: hca.options.guid(index + 1),
            };
            let files = dir.dir(name)?.files(port, PortFiles::FILES)?;
            ports.push(files, GFP_KERNEL)?;
        }
        Ok(Self {
            _ports: ports,
            adapter,
        })
    }

    fn number(&self) -> u16 {
        self.adapter.hca().options.number
    }
}

impl Drop for Plugged {
    fn drop(&mut self) {
        let hca = self.adapter.hca();
        hca.fabric.with(|state| {
            if let Some(adapter) = state.adapters.get_mut(hca.id) {
                adapter.is_leaving = true;
            }
        });
    }
}

struct AdapterFiles {
    registration: Registration<Hca>,
}

impl AdapterFiles {
    const FILES: Table<Self> = &[
        (c"options", Read(Self::show_options)),
        (c"objects", Read(Self::show_objects)),
        (c"violations", Read(Self::show_violations)),
        (c"interrupts", Read(Self::show_interrupts)),
        (c"moderation", Read(Self::show_moderation)),
        (c"vfs", Read(Self::show_vfs)),
        (c"refuse", ReadWrite(Self::show_refused, Self::set_refused)),
    ];

    fn hca(&self) -> &Hca {
        self.registration.provider()
    }

    fn read<R>(&self, f: impl FnOnce(&Adapter) -> R) -> Result<R, fmt::Error> {
        self.hca()
            .with(|adapter, _| Ok(f(adapter)))
            .map_err(|_| fmt::Error)
    }

    fn show_options(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.hca().options.show(f)
    }

    fn show_objects(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.read(Adapter::objects)?.show(f)
    }

    fn show_violations(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.read(|adapter| adapter.violations.clone())?.show(f)
    }

    fn show_moderation(&self, f: &mut Formatter<'_>) -> fmt::Result {
        (0..MAX_CQS).try_for_each(|id| {
            let settings = self.read(|adapter| {
                let moderation = adapter.cqs.get(id)?.moderation.as_ref()?;
                Some((moderation.count, moderation.period_us))
            })?;
            settings.map_or(Ok(()), |(count, period)| {
                writeln!(f, "cq{id} count={count} period_us={period}")
            })
        })
    }

    fn show_vfs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        (0..self.hca().options.features.vfs.into())
            .try_for_each(|index| self.read(|adapter| adapter.vfs[index])?.show(index, f))
    }

    fn show_refused(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.read(|adapter| adapter.refused.clone())?.show(f)
    }

    fn set_refused(&self, reader: &mut UserSliceReader) -> Result {
        with_line(reader, |line| set_refused(&self.registration, line))
    }

    fn show_interrupts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let counts = self.read(|adapter| adapter.interrupts)?;
        writeln!(f, "total {}", counts.iter().sum::<u64>())?;
        (0..self.hca().options.vectors)
            .zip(counts)
            .try_for_each(|(vector, count)| writeln!(f, "vector{vector} {count}"))
    }
}

struct PortFiles {
    fabric: Fabric,
    at: PortRef,
    guid: u64,
}

impl PortFiles {
    const FILES: Table<Self> = &[
        (c"guid", Read(Self::show_guid)),
        (c"counters", Read(Self::show_counters)),
        (c"link", ReadWrite(Self::show_link, Self::set_link)),
        (c"rate_mbps", ReadWrite(Self::show_rate, Self::set_rate)),
        (c"break", Write(Self::break_objects)),
        (c"drop", Self::fault::<{ Action::Drop as usize }>()),
        (c"hold", Self::fault::<{ Action::Hold as usize }>()),
        (c"repeat", Self::fault::<{ Action::Repeat as usize }>()),
        (c"fail", Self::fault::<{ Action::Fail as usize }>()),
    ];

    /// Handlers capture nothing, so the action is part of their type.
    const fn fault<const ACTION: usize>() -> Handlers<Self> {
        ReadWrite(Self::show_fault::<ACTION>, Self::set_fault::<ACTION>)
    }

    fn read<R>(&self, f: impl FnOnce(&Port) -> R) -> Result<R, fmt::Error> {
        self.fabric
            .with(|state| state.port(self.at).map(f))
            .ok_or(fmt::Error)
    }

    fn show_guid(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:#018x}", self.guid)
    }

    fn show_counters(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.read(|port| port.counters.clone())?.show(f)?;
        for action in Action::ALL {
            self.read(|port| port.faults.rules(action).clone())?
                .show_counts(f)?;
        }
        let refused = self
            .fabric
            .with(|state| match state.adapters.get(self.at.adapter) {
                Some(adapter) if self.at.index == 0 => adapter.refused.clone(),
                _ => refusals(),
            });
        refused.show_counts(f)
    }

    fn show_link(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(
            match self.read(|port| (port.agent.info.is_up(), port.stalled))? {
                (true, false) => "up\n",
                (true, true) => "stalled\n",
                (false, _) => "down\n",
            },
        )
    }

    fn write(
        &self,
        reader: &mut UserSliceReader,
        f: impl FnOnce(&mut State, PortRef, &str) -> Result,
    ) -> Result {
        with_line(reader, |line| {
            self.fabric.with(|state| f(state, self.at, line))
        })
    }

    fn set_link(&self, reader: &mut UserSliceReader) -> Result {
        self.write(reader, State::set_cable)
    }

    fn show_rate(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.read(|port| port.rate_mbps)?)
    }

    fn set_rate(&self, reader: &mut UserSliceReader) -> Result {
        self.write(reader, State::set_rate)
    }

    fn break_objects(&self, reader: &mut UserSliceReader) -> Result {
        self.write(reader, State::break_objects)
    }

    fn show_fault<const ACTION: usize>(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let action = Action::ALL[ACTION];
        let (rules, held) =
            self.read(|port| (port.faults.rules(action).clone(), port.faults.held_mads()))?;
        rules.show(f)?;
        match action {
            Action::Hold => writeln!(f, "held {held}"),
            _ => Ok(()),
        }
    }

    fn set_fault<const ACTION: usize>(&self, reader: &mut UserSliceReader) -> Result {
        self.write(reader, |state, at, line| {
            state.set_fault(at, Action::ALL[ACTION], line)
        })
    }
}
