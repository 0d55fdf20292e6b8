// SPDX-License-Identifier: GPL-2.0

//! The files in debugfs.
//!
//! A reader copies what it shows under the fabric's lock, and formats it afterwards.

use crate::{
    adapter::Adapter,
    fabric::{Fabric, State},
    faults::{set_refused, Action, Rules},
    options::{parse_name, Options, MAX_CQS},
    port::{Port, PortRef},
    verbs::Hca,
};
use kernel::{
    debugfs::{Dir, File, Scope, ScopedDir},
    fmt::{self, Formatter},
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
    time::NSEC_PER_USEC,
    uaccess::UserSliceReader,
};
use rdma_provider::Registration;
use sync_ext::RateLimit;

const MAX_LINE: usize = 512;
const MAX_LATENCY_US: u32 = 1_000_000;

/// Calls `f` on what the user wrote, trimmed and in lower case.
fn with_line(reader: &mut UserSliceReader, f: impl FnOnce(&str) -> Result) -> Result {
    let mut buffer = [0; MAX_LINE];
    let line = buffer.get_mut(..reader.len()).ok_or(EINVAL)?;
    reader.read_slice(line)?;
    line.make_ascii_lowercase();
    f(core::str::from_utf8(line)?.trim())
}

/// The files that are always there. The adapters go when the last of them has.
#[pin_data]
pub(crate) struct Files {
    #[pin]
    _add: File<Arc<Control>>,
    #[pin]
    _remove: File<Arc<Control>>,
    #[pin]
    _latency: File<Fabric>,
    #[pin]
    _violations: File<Fabric>,
}

impl Files {
    pub(crate) fn new(module: &'static ThisModule) -> Result<Pin<KBox<Self>>> {
        let root = &Dir::new(c"ib_vhca");
        let fabric = &Fabric::new(RateLimit::for_log())?;
        let control = pin_init!(Control {
            adapters <- new_mutex!(KVec::new()),
            module,
            root: root.clone(),
            fabric: fabric.clone(),
        });
        let control = Arc::pin_init(control, GFP_KERNEL)?;
        let files = pin_init!(Self {
            _add <- root.write_callback_file(c"add", control.clone(), &add),
            _remove <- root.write_callback_file(c"remove", control.clone(), &remove),
            _latency <- root.read_write_callback_file(
                c"latency_us",
                fabric.clone(),
                &show_latency,
                &set_latency,
            ),
            _violations <- root.read_callback_file(c"violations", fabric.clone(), &show_violations),
        });
        KBox::pin_init(files, GFP_KERNEL)
    }
}

#[pin_data]
struct Control {
    #[pin]
    adapters: Mutex<KVec<Pin<KBox<Scope<AdapterFiles>>>>>,
    module: &'static ThisModule,
    root: Dir,
    fabric: Fabric,
}

fn add(control: &Arc<Control>, reader: &mut UserSliceReader) -> Result {
    with_line(reader, |line| {
        let options = Options::parse(line)?;
        let mut adapters = control.adapters.lock();
        if adapters
            .iter()
            .any(|files| files.hca().options.number == options.number)
        {
            return Err(EEXIST);
        }
        let name = CString::try_from_fmt(fmt!("vhca{}", options.number))?;
        let files = AdapterFiles::new(Hca::register(
            control.module,
            &control.fabric,
            options,
            true,
        )?)?;
        let scope = control.root.scope(files, &name, AdapterFiles::populate);
        Ok(adapters.push(KBox::pin_init(scope, GFP_KERNEL)?, GFP_KERNEL)?)
    })
}

fn remove(control: &Arc<Control>, reader: &mut UserSliceReader) -> Result {
    with_line(reader, |line| {
        let number = parse_name(line)?;
        let mut adapters = control.adapters.lock();
        let index = adapters
            .iter()
            .position(|files| files.hca().options.number == number);
        // Dropped under the mutex, so that the name is free before it can be added again.
        drop(adapters.remove(index.ok_or(ENODEV)?)?);
        Ok(())
    })
}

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

fn show_violations(fabric: &Fabric, f: &mut Formatter<'_>) -> fmt::Result {
    fabric
        .with(|state| state.shared.violations.counts.clone())
        .show(f)
}

struct AdapterFiles {
    registration: Registration<Hca>,
    ports: KVec<PortFiles>,
}

impl AdapterFiles {
    fn new(registration: Registration<Hca>) -> Result<Self> {
        let hca = registration.provider();
        let mut ports = KVec::new();
        for index in 0..hca.options.ports {
            let port = PortFiles {
                fabric: hca.fabric.clone(),
                at: PortRef {
                    adapter: hca.id,
                    index: index.into(),
                },
                guid: hca.options.guid(index + 1),
            };
            ports.push(port, GFP_KERNEL)?;
        }
        Ok(Self {
            registration,
            ports,
        })
    }

    fn populate<'data>(&'data self, dir: &ScopedDir<'data, '_>) {
        dir.read_callback_file(c"options", self, &Self::show_options);
        dir.read_callback_file(c"objects", self, &Self::show_objects);
        dir.read_callback_file(c"violations", self, &Self::show_violations);
        dir.read_callback_file(c"interrupts", self, &Self::show_interrupts);
        dir.read_callback_file(c"moderation", self, &Self::show_moderation);
        dir.read_callback_file(c"vfs", self, &Self::show_vfs);
        dir.read_write_callback_file(c"refuse", self, &Self::show_refused, &Self::set_refused);
        for (port, name) in self.ports.iter().zip([c"port1", c"port2"]) {
            port.populate(&dir.dir(name));
        }
    }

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
    fn populate<'data>(&'data self, dir: &ScopedDir<'data, '_>) {
        dir.read_callback_file(c"guid", self, &Self::show_guid);
        dir.read_callback_file(c"counters", self, &Self::show_counters);
        dir.read_write_callback_file(c"link", self, &Self::show_link, &Self::set_link);
        dir.write_only_callback_file(c"break", self, &Self::break_objects);
        self.add_fault_file::<{ Action::Drop as usize }>(dir, c"drop");
        self.add_fault_file::<{ Action::Hold as usize }>(dir, c"hold");
        self.add_fault_file::<{ Action::Repeat as usize }>(dir, c"repeat");
        self.add_fault_file::<{ Action::Fail as usize }>(dir, c"fail");
    }

    /// debugfs takes only callbacks that capture nothing, so the action is part of their type.
    fn add_fault_file<'data, const ACTION: usize>(
        &'data self,
        dir: &ScopedDir<'data, '_>,
        name: &CStr,
    ) {
        dir.read_write_callback_file(
            name,
            self,
            &Self::show_fault::<ACTION>,
            &Self::set_fault::<ACTION>,
        );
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
                _ => Rules::for_verbs(),
            });
        refused.show_counts(f)
    }

    fn show_link(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self.read(|port| (port.info.is_up(), port.stalled))? {
            (true, false) => "up\n",
            (true, true) => "stalled\n",
            (false, _) => "down\n",
        })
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
