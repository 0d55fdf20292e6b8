// SPDX-License-Identifier: GPL-2.0

//! The counters and faults, under the names of vhca's files, and the mailbox by which a guest reaches
//! them.

use crate::{
    fabric::{Adapter, Cable, Fabric, Hca, Port, QpKind},
    pci::Identity,
    violation::{Misuse, Violations},
};
use std::{
    fmt::{self, Display},
    io,
    time::Duration,
};
use subnet::faults::{parse_count, Action, Named};

const MAILBOX_LEN: usize = 1 << 16;

/// From the numbers that Red Hat keeps for experiments with QEMU. No driver claims it.
pub const IDENTITY: Identity = Identity {
    vendor: 0x1af4,
    device: 0x10f5,
    class: 0xff00,
    bars: [MAILBOX_LEN as u64, 0],
    vectors: 0,
    msix_offset: 0,
};

/// Offsets in the mailbox.
mod at {
    /// Any write here has the request carried out.
    pub const GO: usize = 0;
    pub const ERRNO: usize = 1;
    /// Of the answer, in 16 bits and big-endian.
    pub const LEN: usize = 2;
    /// The request, which is `FILE` or `FILE\nVALUE` and then a zero. The answer takes its place.
    pub const TEXT: usize = 8;
}

#[derive(Debug, PartialEq)]
pub enum Errno {
    NoEntry = 2,
    Busy = 16,
    Invalid = 22,
}

pub struct Mailbox(Vec<u8>);

impl Default for Mailbox {
    fn default() -> Self {
        Self(vec![0; MAILBOX_LEN])
    }
}

impl Mailbox {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn write(&mut self, fabric: &mut Fabric, offset: usize, data: &[u8]) -> io::Result<()> {
        let place = self.0.get_mut(offset..offset + data.len());
        place
            .ok_or(io::ErrorKind::InvalidInput)?
            .copy_from_slice(data);
        if offset != at::GO {
            return Ok(());
        }
        let request = self.0[at::TEXT..]
            .split(|byte| *byte == 0)
            .next()
            .unwrap_or_default();
        let request = String::from_utf8_lossy(request).to_lowercase();
        let answer = match request.split_once('\n') {
            Some((file, value)) => write(fabric, file, value.trim()).map(|()| String::new()),
            None => read(fabric, &request),
        };
        let (errno, text) = answer.map_or_else(|errno| (errno as u8, String::new()), |it| (0, it));
        let len = text.len().min(MAILBOX_LEN - at::TEXT);
        self.0[at::ERRNO] = errno;
        subnet::smp::put(&mut self.0, at::LEN, &(len as u16).to_be_bytes());
        subnet::smp::put(&mut self.0, at::TEXT, &text.as_bytes()[..len]);
        Ok(())
    }
}

/// What differs from one card of a kind to another. Each option is 0 or 1.
pub trait Options: Copy + Default {
    fn switches(&mut self) -> Vec<(&'static str, &mut bool)>;

    /// Those that `words` do not name get their defaults.
    fn parse(words: &str) -> Option<Self> {
        let mut options = Self::default();
        for word in words.split_whitespace() {
            let (name, value) = word.split_once('=')?;
            let (_, switch) = options.switches().into_iter().find(|it| it.0 == name)?;
            *switch = ["0", "1"].iter().position(|it| *it == value)? == 1;
        }
        Some(options)
    }

    fn words(mut self) -> String {
        let switches = self.switches().into_iter();
        let words = switches.map(|(name, is_on)| format!("{name}={}", u8::from(*is_on)));
        words.collect::<Vec<_>>().join(" ")
    }
}

/// A `name value` line for each count.
pub fn lines<N: Display, V: Display>(counts: impl IntoIterator<Item = (N, V)>) -> String {
    let lines = counts
        .into_iter()
        .map(|(name, value)| format!("{name} {value}\n"));
    lines.collect::<Vec<_>>().concat()
}

fn violations<'a>(cards: impl Iterator<Item = &'a Violations> + Clone) -> String {
    let counts = (Misuse::ALL.iter()).map(|(misuse, name)| {
        (
            *name,
            cards.clone().map(|it| it.count(*misuse)).sum::<u64>(),
        )
    });
    let total = counts.clone().map(|(_, count)| count).sum();
    lines([("total", total)].into_iter().chain(counts))
}

struct Counters<'a>(&'a Hca, &'a Port);

impl Display for Counters<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.fmt(f)?;
        self.0.refusals.show_counts(f)
    }
}

/// Splits a file's name into its adapter, its port's index if it has one, and the rest.
fn find<'a>(fabric: &Fabric, file: &'a str) -> Result<(usize, Option<usize>, &'a str), Errno> {
    let (card, rest) = file.split_once('/').ok_or(Errno::NoEntry)?;
    let mut adapters = fabric.adapters.iter();
    let index = adapters
        .position(|it| it.hca.name == card)
        .ok_or(Errno::NoEntry)?;
    let Some((port, name)) = rest.split_once('/') else {
        return Ok((index, None, rest));
    };
    let mut ports = 0..fabric.adapters[index].hca.ports.len();
    let port = ports.find(|index| port == format!("port{}", index + 1));
    Ok((index, Some(port.ok_or(Errno::NoEntry)?), name))
}

pub fn read(fabric: &Fabric, file: &str) -> Result<String, Errno> {
    match file {
        "violations" => {
            return Ok(violations(
                fabric.adapters.iter().map(|it| &it.hca.violations),
            ))
        }
        "latency_us" => return Ok(format!("{}\n", fabric.latency.as_micros())),
        _ => {}
    }
    let (index, port, name) = find(fabric, file)?;
    let Adapter { hca, card } = &fabric.adapters[index];
    Ok(match (port.map(|port| &hca.ports[port]), name) {
        (None, "violations") => violations([&hca.violations].into_iter()),
        (None, "options") => format!("{}\n", card.options()),
        (None, "objects") => lines(hca.objects().into_iter().chain(card.objects(hca))),
        (None, "index") => format!("{index}\n"),
        (None, "moderation") => card.moderation(),
        (Some(port), "guid") => format!("{:#018x}\n", port.agent.guid()),
        (Some(port), "link") => format!("{}\n", Cable::ALL[port.cable.index()].1),
        (Some(port), "counters") => Counters(hca, port).to_string(),
        _ => return Err(Errno::NoEntry),
    })
}

pub fn write(fabric: &mut Fabric, file: &str, value: &str) -> Result<(), Errno> {
    if file == "latency_us" {
        let microseconds = value.parse().ok().filter(|it| *it <= 1_000_000);
        fabric.latency = Duration::from_micros(microseconds.ok_or(Errno::Invalid)?);
        return Ok(());
    }
    let (index, port, name) = find(fabric, file)?;
    let adapter = &mut fabric.adapters[index];
    let (port, action) = match (port, name) {
        (None, "options") if adapter.hca.is_running() => return Err(Errno::Busy),
        (None, "options") => return adapter.configure(value).ok_or(Errno::Invalid),
        (None, "refuse") => {
            return adapter
                .hca
                .refusals
                .set(value)
                .map(drop)
                .ok_or(Errno::Invalid)
        }
        (Some(port), "link") => {
            let cable = subnet::faults::parse_kind(value).ok_or(Errno::Invalid)?;
            adapter.hca.ports[port].cable = cable;
            return Ok(());
        }
        (Some(port), "break") => return break_objects(adapter, port, value),
        (Some(port), "drop") => (port, Action::Drop),
        (Some(port), "hold") => (port, Action::Hold),
        (Some(port), "repeat") => (port, Action::Repeat),
        (Some(port), "fail") => (port, Action::Fail),
        _ => return Err(Errno::NoEntry),
    };
    fabric
        .set_fault((index, port), action, value)
        .ok_or(Errno::Invalid)
}

/// Carries out `KIND [COUNT]`.
fn break_objects(adapter: &mut Adapter, port: usize, value: &str) -> Result<(), Errno> {
    let (kind, count) = value.split_once(' ').unwrap_or((value, "all"));
    let count = parse_count(count.trim()).ok_or(Errno::Invalid)? as usize;
    let broken = match kind {
        "ud_qp" => adapter.hca.break_qps(port, QpKind::Ud, count),
        "rc_qp" => adapter.hca.break_qps(port, QpKind::Rc, count),
        "device" if adapter.hca.is_running() => {
            adapter.crash();
            1
        }
        "device" => 0,
        _ => return Err(Errno::Invalid),
    };
    (broken != 0).then_some(()).ok_or(Errno::NoEntry)
}
