// SPDX-License-Identifier: GPL-2.0

//! What the options make of an adapter.

use super::{offloads::FOR_LSO, rig::*};
use crate::smp::{self, attribute, DATA_LEN};
use kernel::prelude::*;
use rdma_provider::{
    testing::Send,
    Address, CreateFlags, GlobalRoute,
    QpKind::{self, Rc, Ud},
    Status,
};

const PLAIN: CreateFlags = CreateFlags {
    lso: false,
    ..FOR_LSO
};
const BLOCKING: CreateFlags = CreateFlags {
    block_loopback: true,
    ..PLAIN
};

/// Asks for a send queue of so many requests and entries, and returns what was given.
fn create(rig: &mut Rig, kind: QpKind, flags: CreateFlags, size: (u32, u32)) -> Result<(u32, u32)> {
    let mut plan = Rig::plan(kind, rig.create_cq(1, 0)?, None);
    plan.flags = flags;
    (plan.caps.max_send_wr, plan.caps.max_send_sge) = size;
    let qp = rig.create_qp(&plan)?;
    rig.caps(qp)
        .map(|caps| (caps.max_send_wr, caps.max_send_sge))
}

#[kunit_tests(vhca_options)]
mod suite {
    use super::*;

    #[test]
    fn queue_pairs_keep_to_the_limits() -> Result {
        let rig = &mut Rig::with_options("block_loopback=0 max_send_sge=2")?;
        check!(create(rig, Ud, BLOCKING, (1, 1)) == Err(EOPNOTSUPP));
        check!(create(rig, Ud, FOR_LSO, (1, 1)) == Err(EOPNOTSUPP));
        check!(create(rig, Ud, PLAIN, (1, 3)) == Err(EINVAL));
        check!(create(rig, Rc, PLAIN, (16385, 1)) == Err(EINVAL));
        check!(create(rig, Rc, PLAIN, (16384, 2)) == Ok((16384, 2)));
        Ok(())
    }

    #[test]
    fn alias_guid_is_a_source_of_datagrams() -> Result {
        let mut rig = Rig::with_options("guids=2")?;
        let (near, far, _, good) = rig.datagrams()?;
        let mut table = [0; DATA_LEN];
        smp::put(&mut table, 0, b"not mineor alias");
        rig.set_on_port(1, attribute::GUID_INFO, &table)?;
        for (sgid_index, guid) in [(1, b"or alias"), (0, b"\x02vhca\x03\xe8\x11")] {
            let global = Some(GlobalRoute {
                sgid_index,
                ..GlobalRoute::default()
            });
            // The core has to hear of the change first.
            let ah = wait_for(|| {
                rig.create_ah(
                    &Address {
                        global,
                        ..path_from(1)
                    },
                    false,
                )
                .ok()
            })?;
            let to = Some((ah, rig.number(far.qp), QKEY));
            rig.post_recv(far.qp, 9, ROOM)?;
            rig.post_send(near.qp, Send { to, ..good })?;
            rig.expect(&far, 9, Status::Success)?;
            check!(rig.read(IN).skip(16).take(8).eq(*guid));
        }
        Ok(())
    }
}
