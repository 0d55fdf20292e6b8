// SPDX-License-Identifier: GPL-2.0

//! What operators read and set through ethtool.

use super::Interface;
use crate::stats::Stats;
use ipoib_proto::wire::Features;
use kernel::{prelude::*, str::CString};
use net::{
    ethtool::{self, Bounded, Coalesce, Rings},
    rtnl_link::ExtAckError,
    Rtnl,
};
use rdma::Moderation;

/// What each of the private flags offers to peers.
const FLAG_FEATURES: [Features; 2] = [Features::UNFINISHED_CHECKSUMS, Features::GSO];

#[vtable]
impl ethtool::Operations for Interface {
    const STATS_COUNT: u16 = Stats::NAMED as u16 + 1;
    const PRIV_FLAGS: &'static [&'static str] = &["negotiate-checksums", "negotiate-gso"];

    fn get_drvinfo(&self, report: impl FnOnce(ethtool::DrvInfo<'_>)) {
        let adapter = self.port.device();
        let firmware = adapter.firmware_version();
        let version = param_ext::version().unwrap_or_default();
        let version = CString::try_from_fmt(fmt!("ipoib-rs {}", version));
        report(ethtool::DrvInfo {
            driver: b"ib_ipoib",
            version: version.as_ref().map_or(b"ipoib-rs", |text| text.to_bytes()),
            fw_version: firmware.as_ref().map_or(b"", |text| text.to_bytes()),
            bus_info: adapter.parent().map_or(b"", |bus| bus.name().to_bytes()),
        });
    }

    fn get_ethtool_stats(&self) -> impl Iterator<Item = (&'static str, u64)> {
        // Verbs report nothing of a datagram that finds no buffer, but mlx5 counts them by port.
        let overruns = self.port.hw_counter(c"out_of_buffer").unwrap_or(0);
        Iterator::chain(
            self.shared.stats.named(),
            [("rx_port_out_of_buffer", overruns)],
        )
    }

    fn get_link_ksettings(&self) -> Result<u32> {
        self.port.speed()
    }

    fn get_coalesce(&self) -> Coalesce {
        let moderation = self.control.lock().ib().moderation();
        Coalesce {
            rx_coalesce_usecs: moderation.period_us.into(),
            rx_max_coalesced_frames: moderation.count.into(),
            is_adaptive: self.shared.is_adaptive(),
        }
    }

    fn set_coalesce(&self, rtnl: &Rtnl, wanted: Coalesce) -> Result<(), ExtAckError> {
        let (Ok(period_us), Ok(count)) = (
            wanted.rx_coalesce_usecs.try_into(),
            wanted.rx_max_coalesced_frames.try_into(),
        ) else {
            return Err(ExtAckError(
                EINVAL,
                c"rx-usecs and rx-frames are at most 65535",
            ));
        };
        self.reconfigure(rtnl, |control| {
            let moderation = Moderation { count, period_us };
            // New values turn adaptive moderation off. A script written for `ib_ipoib` sets only
            // the values, and expects them to take effect.
            let overrides = self.shared.is_adaptive() && moderation != control.ib().moderation();
            control.moderate(moderation, wanted.is_adaptive && !overrides)
        })
        .map_err(|error| ExtAckError(error, c"The adapter has refused these values"))
    }

    fn get_ringparam(&self) -> Bounded<Rings> {
        self.control.lock().ib().rings()
    }

    fn set_ringparam(&self, rtnl: &Rtnl, wanted: Rings) -> Result<(), ExtAckError> {
        if wanted.rx_pending == 0 || wanted.tx_pending == 0 {
            return Err(ExtAckError(EINVAL, c"A queue cannot have no entries"));
        }
        let Bounded { now, max } = self.get_ringparam();
        let rings = Rings {
            rx_pending: wanted.rx_pending.min(max.rx_pending).next_power_of_two(),
            tx_pending: wanted.tx_pending.min(max.tx_pending).next_power_of_two(),
        };
        if rings == now {
            return Ok(());
        }
        if self.shared.device.is_enslaved() {
            return Err(ExtAckError(
                EBUSY,
                c"New queues bring a new address, which the bond would not take",
            ));
        }
        self.reconfigure(rtnl, |control| control.resize(rings))
            .map_err(|error| match error {
                ENOMEM => ExtAckError(
                    ENOMEM,
                    c"There is too little memory for queues of this size",
                ),
                _ => error.into(),
            })
    }

    fn get_channels(&self) -> Bounded<u16> {
        Bounded {
            now: self.shared.lanes(),
            max: self.shared.device.queues(),
        }
    }

    fn set_channels(&self, rtnl: &Rtnl, count: u16) -> Result {
        if count == self.shared.lanes() {
            return Ok(());
        }
        self.reconfigure(rtnl, |control| control.set_lanes(rtnl, count))
    }

    fn get_priv_flags(&self) -> u32 {
        let offers = self.shared.offers();
        let on = Iterator::zip(0.., FLAG_FEATURES).filter(|&(_, feature)| offers.has(feature));
        on.fold(0, |flags, (bit, _)| flags | (1 << bit))
    }

    fn set_priv_flags(&self, rtnl: &Rtnl, flags: u32) -> Result {
        if flags == self.get_priv_flags() {
            return Ok(());
        }
        let add = |all: Features, (bit, feature)| all.with(feature, flags & (1u32 << bit) != 0);
        let features = Iterator::zip(0u32.., FLAG_FEATURES).fold(Features::NONE, add);
        let result = self.reconfigure(rtnl, |control| {
            control.set_offers(features);
            Ok(())
        });
        self.shared.device.update_features(rtnl);
        result
    }
}
