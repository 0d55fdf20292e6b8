// SPDX-License-Identifier: GPL-2.0

//! A device that is never registered, so that the stack never calls it.

use crate::{
    ethtool::Coalescing, Addresses, Device, Napi, Operations, Rtnl, SendOffloads, Skb, Stats,
    TxQueue, Volume,
};
use dma_ext::VirtualFunctions;
use kernel::{prelude::*, sync::Arc};
use sync_ext::ReadSection;

pub(super) fn device(name: &CStr, queues: u16) -> Result<Arc<Device>> {
    Ok(Arc::new(
        Device::new::<NoDriver>(name, queues)?,
        GFP_KERNEL,
    )?)
}

enum NoDriver {}

macro_rules! uncallable {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        })*
    };
}

impl Operations for NoDriver {
    const ADDRESS_LEN: u8 = 0;
    const HEADER_LEN: u8 = 0;
    const MAX_QUEUES: u16 = 8;

    fn write_header(_: &mut [u8], _: u16, _: &[u8]) {}

    fn named(_: &Arc<Self>, _: &Rtnl) {}

    uncallable! {
        fn device() -> &Device;
        fn open(&Rtnl) -> Result;
        fn expect_stop(&Rtnl);
        fn stop(&Rtnl);
        fn unregistered(&Rtnl);
        fn change_address(&Rtnl, &[u8]) -> Result;
        fn send_offloads() -> SendOffloads;
        fn virtual_functions() -> &dyn VirtualFunctions;
        fn select_queue(&Skb) -> u16;
        fn transmit(Skb, &TxQueue<'_>, bool);
        fn poll(&mut Napi<'_>, u32) -> u32;
        fn enable_interrupts(u16, ReadSection<'_>) -> bool;
        fn adapt(u16, Coalescing);
        fn change_mtu(&Rtnl, u32) -> Result;
        fn set_multicast(&Rtnl, Addresses<'_>) -> Result;
        fn work(&Rtnl);
        fn transmit_timeout();
        fn stats() -> Stats;
        fn received_by(u16) -> Volume;
        fn sent_by(u16) -> Volume;
    }
}
