// SPDX-License-Identifier: GPL-2.0

//! Faults on management datagrams, which go from port 1 to port 2.

use super::rig::*;
use crate::faults::{Action, Kind};
use kernel::prelude::*;
use rdma_provider::{
    testing::{Entry, Send},
    QpKind, Status, GRH_LEN, MAD_LEN,
};

/// A class, a method and an attribute.
type Subject = (u8, u8, u8);

const REQ: Subject = (0x07, 0x03, 0x10);
const REP: Subject = (0x07, 0x03, 0x13);
const RTU: Subject = (0x07, 0x03, 0x14);
const PATH_QUERY: Subject = (0x03, 0x01, 0x35);
const PATH_REPLY: Subject = (0x03, 0x81, 0x35);
const JOIN_REPLY: Subject = (0x03, 0x81, 0x38);
const SMP: Subject = (0x01, 0x01, 0x15);

/// Each kind of QP1's, with the port whose controls take it.
const KINDS: [(&str, Subject, u8); 15] = [
    ("req", REQ, 1),
    ("mra", (0x07, 0x03, 0x11), 1),
    ("rej", (0x07, 0x03, 0x12), 1),
    ("rep", REP, 1),
    ("rtu", RTU, 1),
    ("dreq", (0x07, 0x03, 0x15), 1),
    ("drep", (0x07, 0x03, 0x16), 1),
    ("other", (0x07, 0x03, 0x19), 1),
    ("path_query", PATH_QUERY, 1),
    ("join_query", (0x03, 0x02, 0x38), 1),
    ("leave_query", (0x03, 0x15, 0x38), 1),
    ("path_reply", PATH_REPLY, 2),
    ("join_reply", JOIN_REPLY, 2),
    ("leave_reply", (0x03, 0x95, 0x38), 2),
    ("sa_other", (0x03, 0x12, 0x11), 1),
];

const STATUS: usize = 4;
const SERIAL: usize = 15;
const DGID: core::ops::Range<usize> = 64..80;

/// A QP0 or a QP1 on each port. The far one always has all its receives posted.
struct Pair {
    near: End,
    far: End,
    send: Send<'static>,
}

impl Pair {
    fn new(rig: &mut Rig, kind: QpKind) -> Result<Self> {
        let (near, far, _, send) = rig.datagrams_of(kind)?;
        let send = Send {
            entries: &[Entry::Good(0..MAD_LEN)],
            ..send
        };
        let this = Self { near, far, send };
        (0..QUEUE_LEN).try_for_each(|slot| this.post(rig, slot.into()))?;
        Ok(this)
    }

    fn room(slot: u64) -> core::ops::Range<usize> {
        let start = IN.start + 512 * slot as usize;
        start..start + GRH_LEN + MAD_LEN
    }

    fn post(&self, rig: &Rig, slot: u64) -> Result {
        rig.post_recv(self.far.qp, slot, &[Entry::Good(Self::room(slot))])
    }

    fn send(&self, rig: &Rig, (class, method, attribute): Subject, serial: u8) -> Result {
        let mut mad = [0; MAD_LEN];
        (mad[1], mad[3], mad[17], mad[SERIAL]) = (class, method, attribute, serial);
        rig.write(0, mad.into_iter());
        rig.post_send(self.near.qp, self.send)?;
        rig.expect(&self.near, 1, Status::Success).map(drop)
    }

    fn next(&self, rig: &Rig) -> Option<[u8; MAD_LEN]> {
        let slot = rig.poll(self.far.cq)?.id();
        let mut mad = [0; MAD_LEN];
        let bytes = rig.read(Self::room(slot)).skip(GRH_LEN);
        mad.iter_mut().zip(bytes).for_each(|(to, from)| *to = from);
        self.post(rig, slot).ok().map(|()| mad)
    }

    /// Whether exactly these have arrived since the last look.
    fn got(&self, rig: &Rig, serials: &[u8]) -> bool {
        core::iter::from_fn(|| Some(self.next(rig)?[SERIAL])).eq(serials.iter().copied())
    }
}

#[kunit_tests(vhca_mad_faults)]
mod suite {
    use super::*;

    #[test]
    fn each_kind_drops_its_own_and_no_other() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        for (dropped, _, port) in KINDS {
            rig.fault(port, Action::Drop, dropped)?;
            for (name, subject, _) in KINDS {
                pair.send(&rig, subject, 0)?;
                check!(pair.next(&rig).is_none() == (name == dropped));
            }
            rig.fault(port, Action::Drop, "none")?;
        }
        check!(rig.counters(1).tx.0 == [KINDS.len() as u64; 11]);
        check!(rig.struck(2, Action::Drop, Kind::JoinReply) == Some(1) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn groups_take_a_whole_class() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        for (group, class) in [("cm", 0x07), ("sa", 0x03)] {
            (1..=2).try_for_each(|port| rig.fault(port, Action::Drop, group))?;
            for (_, subject, _) in KINDS {
                pair.send(&rig, subject, 0)?;
                check!(pair.next(&rig).is_none() == (subject.0 == class));
            }
            (1..=2).try_for_each(|port| rig.fault(port, Action::Drop, "none"))?;
        }
        Ok(())
    }

    #[test]
    fn count_starts_after_the_skipped_and_bad_words_change_nothing() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        rig.fault(1, Action::Drop, "req 2 after 1")?;
        for line in [
            "",
            "req many",
            "req -1",
            "req 1 2",
            "req after",
            "req after 1 2",
            "none 1",
            "rnr",
            "colour",
        ] {
            check!(rig.fault(1, Action::Drop, line) == Err(EINVAL));
        }
        check!(rig.fault(1, Action::Hold, "ud 1") == Err(EINVAL));
        check!(rig.fault(1, Action::Hold, "rc_send_wc after 1") == Err(EINVAL));
        (1..=4).try_for_each(|serial| pair.send(&rig, REQ, serial))?;
        check!(pair.got(&rig, &[1, 4]));
        Ok(())
    }

    #[test]
    fn held_mads_come_in_order_when_their_kind_is_stopped() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        rig.fault(1, Action::Hold, "req 2")?;
        rig.fault(1, Action::Hold, "rtu")?;
        rig.fault(2, Action::Hold, "join_reply")?;
        for (serial, subject) in (1..).zip([REQ, RTU, JOIN_REPLY, REQ, REQ]) {
            pair.send(&rig, subject, serial)?;
        }
        check!(pair.got(&rig, &[5]));
        rig.fault(1, Action::Hold, "req 0")?;
        check!(pair.got(&rig, &[1, 4]));
        rig.fault(1, Action::Hold, "none")?;
        check!(pair.got(&rig, &[2]));
        rig.fault(2, Action::Hold, "none")?;
        check!(pair.got(&rig, &[3]) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn mads_beyond_what_a_port_holds_are_dropped() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        rig.fault(1, Action::Hold, "req")?;
        (0..513).try_for_each(|_| pair.send(&rig, REQ, 0))?;
        check!(rig.struck(1, Action::Drop, Kind::Req) == Some(1));
        Ok(())
    }

    #[test]
    fn repeated_mad_arrives_twice() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        rig.fault(1, Action::Repeat, "path_query 1")?;
        (1..=2).try_for_each(|serial| pair.send(&rig, PATH_QUERY, serial))?;
        check!(pair.got(&rig, &[1, 1, 2]) && rig.is_clean());
        Ok(())
    }

    #[test]
    fn reply_gets_an_error_or_another_dgid() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        for line in ["join_reply 1", "path_reply 1", "path_dgid 1"] {
            rig.fault(2, Action::Fail, line)?;
        }
        for (subject, status, other_dgid) in [
            (JOIN_REPLY, [1, 0], false),
            (JOIN_REPLY, [0, 0], false),
            (PATH_REPLY, [1, 0], false),
            (PATH_REPLY, [0, 0], true),
            (PATH_REPLY, [0, 0], false),
        ] {
            pair.send(&rig, subject, 0)?;
            let mad = pair.next(&rig).ok_or(ENOENT)?;
            check!(mad[STATUS..][..2] == status);
            check!((mad[DGID] != [0; 16]) == other_dgid);
        }
        Ok(())
    }

    #[test]
    fn rep_gets_another_qp_number_or_size() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Gsi)?;
        rig.fault(1, Action::Fail, "rep_qpn 1")?;
        rig.fault(1, Action::Fail, "rep_size 1 after 1")?;
        for (subject, private) in [(RTU, 0u64), (REP, 0xff << 32), (REP, 1024), (REP, 0)] {
            pair.send(&rig, subject, 0)?;
            check!(pair.next(&rig).ok_or(ENOENT)?[60..68] == private.to_be_bytes());
        }
        Ok(())
    }

    #[test]
    fn smps_are_lost_late_and_repeated_but_pass_a_stall() -> Result {
        let mut rig = Rig::new()?;
        let pair = Pair::new(&mut rig, QpKind::Smi)?;
        rig.set_cable(2, "stalled")?;
        for action in [Action::Drop, Action::Hold, Action::Repeat] {
            rig.fault(1, action, "smp 1")?;
        }
        (1..=3).try_for_each(|serial| pair.send(&rig, SMP, serial))?;
        rig.fault(1, Action::Hold, "none")?;
        check!(pair.got(&rig, &[3, 3, 2]) && rig.is_clean());
        Ok(())
    }
}
