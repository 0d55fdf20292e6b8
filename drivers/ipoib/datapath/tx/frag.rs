// SPDX-License-Identifier: GPL-2.0

//! Packets that exceed their neighbour's MTU: fragmenting them, or reporting the MTU to their
//! source.

use super::queue::{Backlog, Packet};
use crate::{
    budget::Budget,
    shared::Shared,
    stats::{or_discard, Counter, Stats},
};
use ipoib_proto::wire::Header;
use kernel::{prelude::*, sync::Arc};
use net::{ip, Device, Skb};
use sync_ext::{new_spinlock_bh, Notify, SpinLockBh};

/// The most too-big errors that may wait for the worker. One is enough to correct a route's MTU.
const PMTU_QUEUE_LIMIT: usize = 64;

fn reason(error: Error) -> Counter {
    match error {
        ENOMEM => Counter::DropNoMemory,
        _ => Counter::DropTooBig,
    }
}

fn with_header(mut skb: Skb, header: Header) -> Result<Skb, Counter> {
    or_discard!(skb.push(header.as_bytes()).map_err(reason), skb);
    Ok(skb)
}

/// An IP packet that exceeds an MTU. Its IPoIB header is set aside, so that the stack can fragment
/// the packet or build an ICMP error from it.
pub(crate) struct Oversize<'a> {
    header: Header,
    packet: ip::Packet<'a>,
}

impl<'a> Oversize<'a> {
    /// Takes the IPoIB header off `skb`. Fails for anything but a well-formed IP packet.
    pub(crate) fn new(mut skb: Skb, device: &'a Device) -> Result<Self, Counter> {
        let header = Header::read_from_prefix(skb.linear()).map(|(header, _)| header);
        let header = or_discard!(header.map_err(|_| Counter::DropMalformed), skb);
        or_discard!(skb.pull(Header::LEN).map_err(reason), skb);
        let packet = ip::Packet::new(skb, header.ether_type(), device).map_err(reason)?;
        Ok(Self { header, packet })
    }

    pub(super) fn may_split(&self, mtu: u32) -> bool {
        self.packet.may_split(mtu)
    }

    /// Splits the packet into fragments of at most `mtu` bytes, and passes each to `emit` with the
    /// IPoIB header in front.
    pub(super) fn split(
        self,
        mtu: u32,
        stats: &Stats,
        mut emit: impl FnMut(Skb) -> Result<(), Counter>,
    ) -> Result<(), Counter> {
        let (mut refusal, mut fragments) = (None, 0u64);
        let result = self.packet.split(mtu, |fragment| {
            refusal = with_header(fragment, self.header).and_then(&mut emit).err();
            fragments = fragments.saturating_add(refusal.is_none().into());
            match refusal {
                None => Ok(()),
                Some(Counter::DropNoMemory) => Err(ENOMEM),
                Some(_) => Err(ENOSPC),
            }
        });
        stats.count(Counter::Split);
        stats.add(Counter::Fragments, fragments);
        result.map_err(|error| refusal.unwrap_or(reason(error)))
    }

    /// Returns the whole packet, with its IPoIB header restored.
    pub(super) fn into_skb(self) -> Result<Skb, Counter> {
        with_header(self.packet.into_skb(), self.header)
    }
}

/// Oversize packets for which the worker must send a too-big error, each with the MTU to report.
///
/// The errors are deferred because none may be sent under a transmit lock. The `Datapath` owns the
/// queue, and the queue's own spinlock guards it.
#[pin_data]
pub(crate) struct PmtuQueue {
    #[pin]
    queue: SpinLockBh<Backlog<u32>>,
}

impl PmtuQueue {
    pub(crate) fn new(budget: &Arc<Budget>) -> impl PinInit<Self> + '_ {
        pin_init!(Self { queue <- new_spinlock_bh!(Backlog::new(budget)) })
    }

    /// Queues an error that tells the source of `packet` that the MTU is `mtu`. Returns the counter
    /// under which the caller must count the drop.
    pub(crate) fn add(&self, packet: Oversize<'_>, mtu: u32, shared: &Shared) -> Counter {
        let skb = match packet.into_skb() {
            Ok(skb) => skb,
            Err(cause) => return cause,
        };
        let mut queue = self.queue.lock();
        if queue.len() >= PMTU_QUEUE_LIMIT {
            return Counter::DropTooBig.discard(skb);
        }
        if let Err(cause) = queue.push(Packet::new(skb, false), mtu, usize::MAX) {
            return cause;
        }
        shared.notify();
        Counter::DropTooBig
    }

    /// Sends the queued errors. The caller must not hold a transmit lock.
    pub(crate) fn send(&self, device: &Device) {
        let mut queue = self.queue.lock().take();
        while let Some((packet, mtu)) = queue.pop() {
            if let Ok(oversize) = Oversize::new(packet.skb, device) {
                oversize.packet.report_too_big(mtu);
            }
        }
    }
}
