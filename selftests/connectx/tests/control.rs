// SPDX-License-Identifier: GPL-2.0

//! The files by which a test steers the model.

use crate::rig::*;
use connectx::{
    control::{self, Errno},
    mlx5::ifc,
};

#[test]
fn bad_requests_change_nothing() {
    let mut rig = Rig::new();
    for (file, value, errno) in [
        ("mlx5_9/port1/link", "down", Errno::NoEntry),
        ("mlx5_0/port2/link", "down", Errno::NoEntry),
        ("mlx5_0/port1/link", "sideways", Errno::Invalid),
        ("mlx5_0/port1/drop", "rc many", Errno::Invalid),
        ("mlx5_0/port1/hold", "rc_recv_wc", Errno::Invalid),
        ("mlx5_0/port1/break", "rc_qp", Errno::NoEntry),
        ("mlx5_0/refuse", "post_send", Errno::Invalid),
        ("mlx5_0/options", "enhanced=0", Errno::Busy),
        ("latency_us", "1000001", Errno::Invalid),
    ] {
        assert_eq!(
            control::write(&mut rig.fabric, file, value),
            Err(errno),
            "{file}"
        );
    }
    assert_eq!(
        control::read(&rig.fabric, "mlx5_0/port1/link").unwrap(),
        "up\n"
    );
}

#[test]
fn crashed_card_is_deaf_until_it_gets_a_command_queue() {
    let mut rig = Rig::new();
    let (mut near, _) = rig.connected();
    rig.set("port1/break", "device");
    rig.send(&mut near, b"unheard");
    assert_eq!(rig.command(ifc::MLX5_CMD_OP_NOP, &[]).0, u8::MAX);
    assert_eq!(
        (rig.syndromes(&mut near), rig.counted("objects", "qp_rc")),
        (vec![], 0)
    );

    assert_eq!(
        control::write(&mut rig.fabric, "mlx5_0/options", "enhanced=2"),
        Err(Errno::Invalid)
    );
    rig.set("options", "enhanced=0");
    assert!(control::read(&rig.fabric, "mlx5_0/options")
        .unwrap()
        .contains(" enhanced=0 "));
    rig.write(0x14, &0u32.to_be_bytes());
    rig.make(ifc::MLX5_CMD_OP_NOP, &[]);
    rig.expect_violations("total", 0);
}

#[test]
fn refused_command_is_no_violation() {
    let mut rig = Rig::new();
    rig.set("refuse", "alloc_pd 1 after 1");
    let statuses = [(); 3].map(|()| rig.command(ifc::MLX5_CMD_OP_ALLOC_PD, &[]).0);
    assert_eq!(
        (statuses, rig.counted("port1/counters", "refused_alloc_pd")),
        ([0, 8, 0], 1)
    );
    rig.expect_violations("total", 0);
}
