// SPDX-License-Identifier: GPL-2.0

//! What operators read and set through ethtool.

use crate::{
    interface::Interface,
    parameters::{fit, RECEIVE_QUEUE_SIZES, SEND_QUEUE_SIZES},
    statistics::Statistics,
};
use kernel::prelude::*;
use net::{
    ethtool::{self, Bounded, Coalesce, Rings},
    rtnl_link::ExtAckError,
    Rtnl,
};
use rdma::Moderation;

const VERSION: &[u8] = b"ipoib-rs 0.1.0";

#[vtable]
impl ethtool::Operations for Interface {
    const STATS_COUNT: u16 = Statistics::NAMED as u16;
    const PRIV_FLAGS: &'static [&'static str] = &["negotiate-checksums"];

    fn get_drvinfo(&self, report: impl FnOnce(ethtool::DrvInfo<'_>)) {
        let adapter = self.port.device();
        let firmware = adapter.firmware_version();
        report(ethtool::DrvInfo {
            driver: b"ib_ipoib",
            version: VERSION,
            firmware: firmware.as_ref().map_or(b"", |text| text.to_bytes()),
            bus: adapter.parent().map_or(b"", |bus| bus.name().to_bytes()),
        });
    }

    fn get_ethtool_stats(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.common.statistics.named()
    }

    fn get_link_ksettings(&self) -> Result<u32> {
        self.port.speed()
    }

    fn get_coalesce(&self) -> Coalesce {
        let moderation = self.control.lock().hardware().moderation();
        Coalesce {
            microseconds: moderation.period_us.into(),
            frames: moderation.count.into(),
            is_adaptive: self.common.is_adaptive(),
        }
    }

    fn set_coalesce(&self, rtnl: &Rtnl, wanted: Coalesce) -> Result<(), ExtAckError> {
        let (Ok(period_us), Ok(count)) = (wanted.microseconds.try_into(), wanted.frames.try_into())
        else {
            return Err(ExtAckError(
                EINVAL,
                c"rx-usecs and rx-frames are at most 65535",
            ));
        };
        self.reconfigure(rtnl, |control| {
            let moderation = Moderation { count, period_us };
            // A script that was written for `ib_ipoib` sets only the values, and means them.
            let overrides =
                self.common.is_adaptive() && moderation != control.hardware().moderation();
            control.moderate(moderation, wanted.is_adaptive && !overrides)
        })
        .map_err(|error| ExtAckError(error, c"The adapter has refused these values"))
    }

    fn get_ringparam(&self) -> Bounded<Rings> {
        self.control.lock().hardware().rings()
    }

    fn set_ringparam(&self, rtnl: &Rtnl, wanted: Rings) -> Result<(), ExtAckError> {
        if wanted.receive == 0 || wanted.transmit == 0 {
            return Err(ExtAckError(EINVAL, c"A queue cannot have no entries"));
        }
        let Bounded { now, max } = self.get_ringparam();
        let rings = Rings {
            receive: fit(wanted.receive, RECEIVE_QUEUE_SIZES).min(max.receive),
            transmit: fit(wanted.transmit, SEND_QUEUE_SIZES).min(max.transmit),
        };
        if rings == now {
            return Ok(());
        }
        if self.common.device.is_enslaved() {
            return Err(ExtAckError(
                EBUSY,
                c"New queues bring a new address, which the bond would not take",
            ));
        }
        self.reconfigure(rtnl, |control| control.resize(self, rings))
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
            now: self.common.lanes(),
            max: self.common.device.queues(),
        }
    }

    fn set_channels(&self, rtnl: &Rtnl, count: u16) -> Result {
        if count == self.common.lanes() {
            return Ok(());
        }
        self.reconfigure(rtnl, |control| control.set_lanes(self, rtnl, count))
    }

    fn get_priv_flags(&self) -> u32 {
        self.common.negotiates_checksums().into()
    }

    fn set_priv_flags(&self, rtnl: &Rtnl, flags: u32) -> Result {
        if flags == self.get_priv_flags() {
            return Ok(());
        }
        let result = self.reconfigure(rtnl, |control| {
            control.negotiate_checksums(self, flags != 0);
            Ok(())
        });
        self.common.device.update_features(rtnl);
        result
    }
}
