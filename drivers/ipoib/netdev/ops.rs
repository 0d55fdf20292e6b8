// SPDX-License-Identifier: GPL-2.0

//! The netdev operations. The transmit entry point classifies each packet for RC or UD.

use super::Interface;
use crate::{
    datapath::{Neigh, Packet, TxCtx},
    params::MAX_LANES,
    stats::{or_discard, Counter},
};
use dma_ext::VirtualFunctions;
use ipoib_proto::{
    lane::{flow_of_addresses, lane},
    mtu::Mode,
    route::{heralds_rc, may_connect, prefers_rc},
    wire::{Features, HardHeader, Header, LinkAddress, Traffic, Unclassified},
};
use kernel::{prelude::*, sync::Arc};
use net::{
    ethtool::Coalesce, netdev_log, LinkStats64, Napi, QueueStats, Rtnl, SendOffloads, Skb, TxQueue,
};
use sync_ext::{NoIo, ReadSection};

#[inline(always)]
fn read_traffic(frame: &[u8]) -> Result<Traffic, Unclassified> {
    let (hard, packet) = HardHeader::ref_from_prefix(frame).map_err(|_| Unclassified::Truncated)?;
    Traffic::of(hard.header.ether_type(), packet)
}

/// Pulls the destination address that `header_create` put in front of the IPoIB header, and returns
/// it with the kind of traffic in the packet.
#[inline(always)]
fn classify(skb: &mut Skb) -> Result<(LinkAddress, Traffic), Counter> {
    let traffic = read_traffic(skb.linear()).or_else(|_| may_pull_and_read(skb))?;
    match LinkAddress::read_from_prefix(skb.linear()) {
        Ok((address, _)) if address.is_deliverable() => {
            skb.pull(LinkAddress::LEN)
                .map_err(|_| Counter::DropMalformed)?;
            Ok((address, traffic))
        }
        _ => Err(Counter::DropMalformed),
    }
}

/// The slow path of [`classify`]: pulls the headers into the skb's linear area and reads them
/// again.
#[cold]
fn may_pull_and_read(skb: &mut Skb) -> Result<Traffic, Counter> {
    const HEADERS: usize = HardHeader::LEN + Traffic::LOOKAHEAD;
    skb.may_pull(HEADERS.min(skb.len() as usize))
        .map_err(|_| Counter::DropNoMemory)?;
    read_traffic(skb.linear()).map_err(|error| match error {
        Unclassified::ForeignProtocol => Counter::DropProtocol,
        Unclassified::Truncated => Counter::DropMalformed,
    })
}

impl Interface {
    /// Classifies an skb from the stack and hands it to the datapath. On failure the skb has been
    /// freed, and the caller counts the cause.
    #[inline(always)]
    fn submit(&self, mut skb: Skb, ctx: &TxCtx<'_>) -> Result<(), Counter> {
        let (address, traffic) = or_discard!(classify(&mut skb), skb);
        let mode = self.shared.mode();
        let packet = Packet::new(skb, prefers_rc(mode, &address, traffic));
        if traffic != Traffic::Data && (!address.is_multicast() || packet.is_question()) {
            ctx.note_discovery(address, heralds_rc(mode, &address, traffic));
        }
        ctx.submit(&address, packet, traffic == Traffic::Data)
    }

    /// The offloads for packets that go by UD.
    fn ud_offloads(&self) -> SendOffloads {
        match self.shared.offloads_sends {
            true => SendOffloads::Hardware,
            false => SendOffloads::None,
        }
    }

    /// The offloads for packets that go by RC, where GSO packets may cross whole or not.
    fn rc_offloads(&self, has_gso: bool) -> SendOffloads {
        if has_gso {
            SendOffloads::Gso
        } else if self.shared.offers().has(Features::UNFINISHED_CHECKSUMS) {
            SendOffloads::Checksums
        } else {
            SendOffloads::None
        }
    }
}

#[vtable]
impl net::Operations for Interface {
    const ADDR_LEN: u8 = LinkAddress::LEN as u8;
    const HARD_HEADER_LEN: u8 = HardHeader::LEN as u8;
    const MAX_QUEUES: u16 = MAX_LANES as u16;

    fn header_create(header: &mut [u8], protocol: u16, destination: &[u8]) {
        if let (Ok(header), Ok(destination)) = (
            HardHeader::mut_from_bytes(header),
            LinkAddress::read_from_bytes(destination),
        ) {
            header.destination = destination;
            header.header = Header::new(protocol);
        }
    }

    fn open(&self, rtnl: &Rtnl) -> Result {
        self.check_sole_guid(rtnl)?;
        self.follow_broadcast(rtnl);
        let _noio = NoIo::enter();
        self.control.lock().open()
    }

    fn going_down(&self, _: &Rtnl) {
        self.control.lock().begin_close();
    }

    fn stop(&self, _: &Rtnl) {
        let _noio = NoIo::enter();
        self.control.lock().close();
    }

    fn name_changed(this: &Arc<Self>, rtnl: &Rtnl) {
        this.name_dir(rtnl);
    }

    fn uninit(&self, _: &Rtnl) {
        self.remove_dir();
        self.shared.worker.stop();
    }

    #[inline]
    fn select_queue(&self, skb: &Skb) -> u16 {
        let Ok((hard, packet)) = HardHeader::ref_from_prefix(skb.linear()) else {
            return 0;
        };
        let flow = match skb.known_flow() {
            // All lanes share the one UD QP, so spreading UD flows over them gains nothing.
            _ if !may_connect(self.shared.mode(), &hard.destination) => 0,
            Some(flow) => flow,
            None if skb.is_local() => 0,
            None => flow_of_addresses(hard.header.ether_type(), packet),
        };
        lane(&hard.destination, flow, self.shared.lanes())
    }

    #[inline(always)]
    fn start_xmit(&self, skb: Skb, queue: &TxQueue<'_>, more: bool) {
        let datapath = self.datapath.get(queue.section());
        let Some(ctx) = datapath.and_then(|datapath| TxCtx::new(datapath, queue, Some(more)))
        else {
            return self.shared.stats.count_drop(Counter::DropLinkDown, skb);
        };
        if let Err(reason) = self.submit(skb, &ctx) {
            self.shared.stats.count(reason);
        }
        ctx.finish();
    }

    #[inline(always)]
    fn poll(&self, napi: &mut Napi<'_>, budget: u32) -> u32 {
        let (datapath, lane) = (self.datapath.get(napi.section()), napi.index());
        let done = datapath.map_or(0, |datapath| datapath.poll(napi, budget));
        if self.shared.is_adaptive() {
            napi.dim_sample(|| self.shared.stats.messages_received_by(lane));
        }
        done
    }

    fn dim_work(&self, lane: u16, coalescing: Coalesce) {
        let _noio = NoIo::enter();
        self.control.lock().dim_work(lane, coalescing);
    }

    #[inline]
    fn enable_interrupts(&self, lane: u16, section: ReadSection<'_>) -> bool {
        let datapath = self.datapath.get(section);
        datapath.is_none_or(|datapath| datapath.arm(lane, section))
    }

    fn change_mtu(&self, _: &Rtnl, mtu: u32) -> Result {
        self.settings.change_mtu(mtu)
    }

    fn set_mac_address(&self, rtnl: &Rtnl, address: &[u8]) -> Result {
        self.set_address(
            rtnl,
            LinkAddress::ref_from_bytes(address).map_err(|_| EINVAL)?,
        )
    }

    fn fix_features(&self) -> SendOffloads {
        match self.shared.mode() {
            Mode::Datagram => self.ud_offloads(),
            Mode::Connected => self.rc_offloads(self.shared.offers().has(Features::GSO)),
        }
    }

    /// The stack segments for a peer that needs it, and stops between two segments if the queue
    /// does. The driver segments only where this answer turns out wrong.
    fn features_check(&self, skb: &Skb, section: ReadSection<'_>) -> SendOffloads {
        let Ok((address, _)) = LinkAddress::ref_from_prefix(skb.linear()) else {
            return SendOffloads::None;
        };
        if !may_connect(self.shared.mode(), address) {
            return self.ud_offloads();
        }
        let datapath = self.datapath.get(section);
        let peer = datapath.and_then(|datapath| datapath.peers.get(address, section));
        self.rc_offloads(peer.is_some_and(Neigh::takes_gso))
    }

    fn virtual_functions(&self) -> &dyn VirtualFunctions {
        &self.port
    }

    fn set_rx_mode(&self) {
        self.settings.note_new_groups();
    }

    fn work(&self, rtnl: &Rtnl) {
        self.follow_broadcast(rtnl);
        match self.settings.apply(rtnl) {
            Err(error) if error != ENODEV && self.shared.mtu_log.allow() => {
                netdev_log!(
                    self.shared.device,
                    Warning,
                    "cannot follow the link's MTU: {:?}\n",
                    error
                );
            }
            _ => {}
        }
    }

    fn tx_timeout(&self) {
        self.shared.note_tx_timeout();
    }

    fn get_stats64(&self) -> LinkStats64 {
        self.shared.stats.summary()
    }

    fn get_queue_stats_rx(&self, lane: u16) -> QueueStats {
        self.shared.stats.received_by(lane)
    }

    fn get_queue_stats_tx(&self, lane: u16) -> QueueStats {
        self.shared.stats.sent_by(lane)
    }
}
