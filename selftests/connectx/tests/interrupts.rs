// SPDX-License-Identifier: GPL-2.0

//! When a CQ raises its event.

use crate::rig::*;
use connectx::{field, mlx5::ifc};

fn arm(rig: &mut Rig, qp: &Qp, sequence: u32) {
    rig.ring_doorbell(0x20, &[(sequence << 28) | qp.cq.consumed, qp.cq.number]);
}

fn complete(rig: &mut Rig, near: &mut Qp, far: &mut Qp) {
    rig.buffer(far, 1);
    rig.send(near, b"x");
}

#[test]
fn arming_with_unread_entries_fires_at_once_but_not_twice_for_one_request() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    let event = [(0, far.cq.number)];
    complete(&mut rig, &mut near, &mut far);
    assert_eq!(rig.events(), []);
    arm(&mut rig, &far, 0);
    assert_eq!(rig.events(), event);
    arm(&mut rig, &far, 0);
    assert_eq!(rig.events(), []);

    rig.poll(&mut far.cq);
    arm(&mut rig, &far, 1);
    assert_eq!(rig.events(), []);
    for expected in [&event[..], &[]] {
        complete(&mut rig, &mut near, &mut far);
        assert_eq!(rig.events(), expected);
    }
}

#[test]
fn moderated_event_waits_for_the_count_or_the_period() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.connected();
    let event = [(0, far.cq.number)];
    let settings = [
        (field!(modify_cq_in.cqn), far.cq.number.into()),
        (
            field!(modify_cq_in.modify_field_select_resize_field_select),
            3,
        ),
        (field!(modify_cq_in.cq_context.cq_max_count), 3),
        (field!(modify_cq_in.cq_context.cq_period), 50),
    ];
    rig.make(ifc::MLX5_CMD_OP_MODIFY_CQ, &settings);
    arm(&mut rig, &far, 0);
    for expected in [&[][..], &[], &event] {
        complete(&mut rig, &mut near, &mut far);
        assert_eq!(rig.events(), expected);
    }

    rig.poll(&mut far.cq);
    arm(&mut rig, &far, 1);
    rig.wait(1000);
    complete(&mut rig, &mut near, &mut far);
    rig.wait(49);
    assert_eq!(rig.events(), []);
    rig.wait(1);
    assert_eq!(rig.events(), event);

    // A driver that has polled the entry meanwhile is left alone.
    rig.poll(&mut far.cq);
    arm(&mut rig, &far, 2);
    complete(&mut rig, &mut near, &mut far);
    rig.poll(&mut far.cq);
    arm(&mut rig, &far, 2);
    rig.wait(1000);
    assert_eq!(rig.events(), []);
}
