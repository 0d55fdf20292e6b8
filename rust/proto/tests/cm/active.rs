// SPDX-License-Identifier: GPL-2.0

//! One lane under load, which the simulation has no model of.

use ipoib_proto::{
    cm::{
        active::{ActiveLane, CmEvent, Conditions, Io, Needs, Note, Report, Sent},
        health::Health,
    },
    failure::Failure,
    mtu::Mode,
    route::RcStatus,
    wire::ServiceForm,
    Millis,
};

const CONDITIONS: Conditions = Conditions {
    mode: Mode::Connected,
    is_reachable: true,
    idle_limit: 60_000,
    are_qps_scarce: false,
    sibling: None,
};

/// A lane that always has packets, for a peer that answers each REQ at once or never.
#[derive(Default)]
struct Busy {
    now: Millis,
    event: Option<CmEvent>,
    failure: Option<Failure>,
    is_silent: bool,
    delivers: bool,
    backlog_age: Option<Millis>,
    status: RcStatus,
    /// For each closed connection, whether its packets were sent again.
    requeued: Vec<bool>,
}

impl Io for Busy {
    fn now(&self) -> Millis {
        self.now
    }

    fn seed(&mut self) -> u32 {
        1
    }

    fn send_req(&mut self, _: ServiceForm) {
        self.event = (!self.is_silent).then_some(CmEvent::Connected);
    }

    fn take_cm_event(&mut self) -> Option<CmEvent> {
        self.event.take()
    }

    fn close(&mut self, requeues: impl FnOnce(Sent) -> bool) {
        self.requeued.push(requeues(Sent {
            any_delivered: self.delivers,
            any_stranded: true,
        }));
    }

    fn report(&mut self) -> Report {
        Report {
            wants_rc: true,
            health: self.failure.take().map(Health::Failed),
            ..Report::default()
        }
    }

    fn update(&mut self, status: RcStatus, _: bool) -> Needs {
        self.status = status;
        Needs {
            backlog_age: self.backlog_age,
            wants_rc: false,
        }
    }

    fn put_on_probation(&mut self) {}
    fn share(&mut self, _: Option<u16>) {}
    fn forget_neighbour(&mut self) {}
    fn note(&mut self, _: Note) {}
}

/// Ends 20 connections in a row with `failure`.
fn fail_often(failure: Failure, delivers: bool) -> (ActiveLane, Busy) {
    let (mut lane, mut io) = (ActiveLane::new(0, 1), Busy::default());
    io.delivers = delivers;
    for _ in 0..20 {
        while io.status != RcStatus::Up {
            if io.event.is_none() {
                io.now = lane.deadline().unwrap();
            }
            lane.advance(&CONDITIONS, &mut io);
        }
        io.failure = Some(failure);
        lane.advance(&CONDITIONS, &mut io);
    }
    (lane, io)
}

#[test]
fn rnr_nak_costs_no_packet_no_pause_and_no_path_query() {
    let (mut lane, io) = fail_often(Failure::RnrRetriesExceeded, true);
    assert_eq!((io.now, io.requeued), (0, vec![true; 20]));
    assert!(!lane.take_doubts_path());
    assert!(fail_often(Failure::RetriesExceeded, true)
        .0
        .take_doubts_path());
}

#[test]
fn packets_outlast_16_fruitless_connections_to_a_live_peer_but_only_3_to_a_silent_one() {
    for (failure, tries) in [
        (Failure::RnrRetriesExceeded, 16),
        (Failure::RetriesExceeded, 3),
    ] {
        let expected = Vec::from_iter((0..20).map(|index| index < tries));
        assert_eq!(fail_often(failure, false).1.requeued, expected);
    }
}

#[test]
fn attempt_that_runs_out_of_time_casts_doubt_on_the_path() {
    // A REQ that keeps giving way to others never gets the CM's timeout.
    let (mut lane, mut io) = (ActiveLane::new(0, 1), Busy::default());
    io.is_silent = true;
    while lane.failure().is_none() {
        io.now = lane.deadline().unwrap();
        lane.advance(&CONDITIONS, &mut io);
    }
    assert_eq!(lane.failure(), Some(Failure::NoAnswer));
    assert!(lane.take_doubts_path());
}

#[test]
fn lane_is_polled_less_often_once_its_packets_have_waited_long() {
    let conditions = Conditions {
        is_reachable: false,
        ..CONDITIONS
    };
    for (age, deadline) in [(None, None), (Some(249), Some(50)), (Some(250), Some(250))] {
        let (mut lane, mut io) = (ActiveLane::new(0, 1), Busy::default());
        io.backlog_age = age;
        lane.advance(&conditions, &mut io);
        assert_eq!(
            (lane.deadline(), lane.has_backlog()),
            (deadline, age.is_some())
        );
    }
}
