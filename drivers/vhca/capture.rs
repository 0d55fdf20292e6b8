// SPDX-License-Identifier: GPL-2.0

//! Saving what crosses the fabric, as a file that Wireshark opens.
//!
//! The fabric moves whole messages and has no packets. While a capture is on, each message is cut
//! into those that would have carried it (`messages`). They get their headers (`packet`), and wait
//! for a reader in a buffer of fixed size.

mod crc;
mod messages;
pub(crate) mod packet;
mod pcapng;

pub(crate) use messages::{Ask, Message};

use crate::{fabric::Fabric, options::parse_switch};
use core::ops::RangeInclusive;
use kernel::{
    fmt,
    prelude::*,
    time::{delay::fsleep, ClockSource, Delta, RealTime},
    uaccess::UserSliceWriter,
};
use packet::Packet;

const DEFAULT_KIB: usize = 16 * 1024;
const SIZES_KIB: RangeInclusive<usize> = 8..=256 * 1024;

/// The most that one read takes, since interrupts are off meanwhile.
const MAX_READ: usize = 64 * 1024;

/// A reader looks this often, so that the engine never has to wake it.
const READER_PAUSE: Delta = Delta::from_millis(20);

/// A queue of bytes.
#[derive(Default)]
struct Ring {
    bytes: KVVec<u8>,
    start: usize,
    len: usize,
}

impl Ring {
    fn room(&self) -> usize {
        self.bytes.len() - self.len
    }

    /// There must be room.
    fn push(&mut self, new: &[u8]) {
        let end = self.wrapped(self.start + self.len);
        let (first, rest) = new.split_at(new.len().min(self.bytes.len() - end));
        self.bytes[end..][..first.len()].copy_from_slice(first);
        self.bytes[..rest.len()].copy_from_slice(rest);
        self.len += new.len();
    }

    /// Moves some of the oldest bytes to `buffer`, and returns their number.
    fn take(&mut self, buffer: &mut [u8]) -> usize {
        let len = (buffer.len().min(self.len)).min(self.bytes.len() - self.start);
        buffer[..len].copy_from_slice(&self.bytes[self.start..][..len]);
        (self.start, self.len) = (self.wrapped(self.start + len), self.len - len);
        len
    }

    fn wrapped(&self, index: usize) -> usize {
        index.checked_sub(self.bytes.len()).unwrap_or(index)
    }
}

/// How many packets a capture has seen, and for how many of those it had no room.
#[derive(Clone, Copy, Default)]
struct Totals {
    packets: u64,
    dropped: u64,
}

/// The default is off, and has no memory.
#[derive(Default)]
pub(crate) struct Capture {
    is_on: bool,
    ring: Ring,
    /// Where a packet is built.
    frame: KVec<u8>,
    totals: Totals,
    /// How many have been dropped since the last that was saved.
    gap: u64,
}

impl Capture {
    fn start(kib: usize) -> Result<Self> {
        let mut this = Self {
            is_on: true,
            frame: KVec::from_elem(0, packet::MAX_LEN, GFP_KERNEL)?,
            ..Self::default()
        };
        this.ring.bytes = KVVec::from_elem(0, kib * 1024, GFP_KERNEL)?;
        pcapng::open(|bytes| this.ring.push(bytes));
        Ok(this)
    }

    /// Ends the file, unless it is off already.
    fn stop(&mut self) -> Option<Totals> {
        core::mem::take(&mut self.is_on).then(|| {
            let now = RealTime::ktime_get();
            pcapng::close(now, self.totals, |bytes| self.ring.push(bytes));
            self.totals
        })
    }

    #[inline(always)]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on
    }

    fn save(&mut self, packet: &Packet<'_>) {
        self.totals.packets += 1;
        let fits = pcapng::room_for(packet.len()) <= self.ring.room();
        let Some(frame) = fits.then(|| packet.write(&mut self.frame)).flatten() else {
            self.totals.dropped += 1;
            self.gap += 1;
            return;
        };
        let (now, gap) = (RealTime::ktime_get(), core::mem::take(&mut self.gap));
        pcapng::packet(now, gap, frame, |bytes| self.ring.push(bytes));
    }
}

impl Fabric {
    /// Carries out a write to `capture`.
    pub(crate) fn set_capture(&self, line: &str) -> Result {
        let mut words = line.split_ascii_whitespace();
        let on = parse_switch(words.next().ok_or(EINVAL)?)?;
        match (on, words.next(), words.next()) {
            (true, None, _) => self.start_capture(DEFAULT_KIB),
            (true, Some(kib), None) => {
                let kib = kib.parse().ok().filter(|kib| SIZES_KIB.contains(kib));
                self.start_capture(kib.ok_or(EINVAL)?)
            }
            (false, None, _) => {
                self.stop_capture();
                Ok(())
            }
            _ => Err(EINVAL),
        }
    }

    fn start_capture(&self, kib: usize) -> Result {
        // Whichever is left here is freed outside the lock.
        let mut capture = Capture::start(kib)?;
        self.with(|state| {
            if state.shared.capture.is_on {
                return Err(EBUSY);
            }
            core::mem::swap(&mut state.shared.capture, &mut capture);
            Ok(())
        })
    }

    fn stop_capture(&self) {
        let totals = self.with(|state| state.shared.capture.stop());
        if let Some(Totals { packets, dropped }) = totals.filter(|totals| totals.dropped != 0) {
            pr_warn!("the capture dropped {} of {} packets\n", dropped, packets);
        }
    }

    pub(crate) fn show_capture(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_on, totals, unread) = self.with(|state| {
            let capture = &state.shared.capture;
            (capture.is_on, capture.totals, capture.ring.len)
        });
        writeln!(f, "on {}", u8::from(is_on))?;
        writeln!(f, "packets {}", totals.packets)?;
        writeln!(f, "dropped {}", totals.dropped)?;
        writeln!(f, "unread_bytes {unread}")
    }

    /// Moves the file's next bytes to `buffer` and returns their number, unless they are to come.
    pub(crate) fn take_captured(&self, buffer: &mut [u8]) -> Option<usize> {
        self.with(|state| {
            let capture = &mut state.shared.capture;
            (capture.ring.len != 0 || !capture.is_on).then(|| capture.ring.take(buffer))
        })
    }

    /// Carries out a read of `capture.pcapng`.
    pub(crate) fn read_capture(&self, writer: &mut UserSliceWriter) -> Result {
        let mut buffer = KVVec::from_elem(0, writer.len().min(MAX_READ), GFP_KERNEL)?;
        loop {
            match self.take_captured(&mut buffer) {
                Some(len) => return writer.write_slice(&buffer[..len]),
                None if current!().signal_pending() => return Err(ERESTARTSYS),
                None => fsleep(READER_PAUSE),
            }
        }
    }
}
