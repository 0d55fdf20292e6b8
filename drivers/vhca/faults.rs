// SPDX-License-Identifier: GPL-2.0

//! Faults that a test asks for: their kinds, and which control takes which.
//!
//! The packet path only asks [`Rules::strikes`], which tests one bit while nothing is asked for.

mod breakage;
mod hold;
mod mads;
mod refuse;
mod rules;

pub(crate) use mads::SentMads;
pub(crate) use refuse::{set_refused, Verb};
pub(crate) use rules::Rules;

use crate::{port::PortRef, state::State};
use kernel::prelude::*;
use rules::{bits, kinds, Menu, Set};

kinds! {
    /// What a fault on a port can strike. CM messages are in the order of their attribute numbers.
    enum Kind {
        Req: "req",
        Mra: "mra",
        Rej: "rej",
        Rep: "rep",
        Rtu: "rtu",
        Dreq: "dreq",
        Drep: "drep",
        CmOther: "other",
        PathQuery: "path_query",
        JoinQuery: "join_query",
        LeaveQuery: "leave_query",
        PathReply: "path_reply",
        JoinReply: "join_reply",
        LeaveReply: "leave_reply",
        SaOther: "sa_other",
        PathDgid: "path_dgid",
        Smp: "smp",
        Ud: "ud",
        Rc: "rc",
        Read: "read",
        Ack: "ack",
        Rnr: "rnr",
        Runt: "runt",
        UdSendWc: "ud_send_wc",
        UdRecvWc: "ud_recv_wc",
        RcSendWc: "rc_send_wc",
        GsiSendWc: "gsi_send_wc",
        RcRecvWc: "rc_recv_wc",
        UnarmedWc: "unarmed_wc",
        CommEst: "comm_est",
        LastWqe: "last_wqe",
        PortEvent: "port_event",
        RepQpn: "rep_qpn",
        RepSize: "rep_size",
    }
}

const CM: Set = bits!(Kind: Req Mra Rej Rep Rtu Dreq Drep CmOther);
const SA_REPLIES: Set = bits!(Kind: PathReply JoinReply LeaveReply);
const SA: Set = SA_REPLIES | bits!(Kind: PathQuery JoinQuery LeaveQuery SaOther);
const MADS: Set = CM | SA | bits!(Kind: Smp);
const SENDS: Set = bits!(Kind: Ud Rc);
const COMPLETIONS: Set = bits!(Kind: UdSendWc UdRecvWc RcSendWc RcRecvWc GsiSendWc UnarmedWc);
const QP_EVENTS: Set = bits!(Kind: CommEst LastWqe);
const GROUPS: &[(&str, Set)] = &[("cm", CM), ("sa", SA)];

/// One of a port's control files.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Drop,
    Hold,
    Repeat,
    Fail,
}

impl Action {
    pub(crate) const ALL: [Self; 4] = [Self::Drop, Self::Hold, Self::Repeat, Self::Fail];

    fn menu(self) -> &'static Menu {
        match self {
            Self::Drop => &Menu {
                struck: "dropped",
                counted: MADS | SENDS | QP_EVENTS | bits!(Kind: Ack PortEvent),
                switched: 0,
                groups: GROUPS,
            },
            Self::Hold => &Menu {
                struck: "held",
                counted: MADS | QP_EVENTS,
                switched: SENDS | COMPLETIONS | bits!(Kind: Read),
                groups: GROUPS,
            },
            Self::Repeat => &Menu {
                struck: "repeated",
                counted: MADS,
                switched: 0,
                groups: GROUPS,
            },
            Self::Fail => &Menu {
                struck: "failed",
                counted: SA_REPLIES | SENDS | bits!(Kind: PathDgid RepQpn RepSize Rnr Runt),
                switched: 0,
                groups: &[],
            },
        }
    }
}

/// What has become of an event that a queue pair raises once between resets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Once {
    NotYet,
    Held,
    Done,
}

pub(crate) struct PortFaults {
    rules: [Rules<Kind>; Action::ALL.len()],
    held: KVec<KBox<mads::Held>>,
}

impl PortFaults {
    pub(crate) fn new() -> Self {
        Self {
            rules: Action::ALL.map(|action| Rules::new(action.menu())),
            held: KVec::new(),
        }
    }

    pub(crate) fn rules(&self, action: Action) -> &Rules<Kind> {
        &self.rules[action as usize]
    }

    pub(crate) fn held_mads(&self) -> usize {
        self.held.len()
    }

    #[inline]
    pub(crate) fn strikes(&mut self, action: Action, kind: Kind) -> bool {
        self.rules[action as usize].strikes(kind)
    }

    #[inline]
    pub(crate) fn holds(&self, kind: Kind) -> bool {
        self.rules(Action::Hold).is_set(kind)
    }

    /// Settles the fate of an `event` that is due, and says whether to raise it now.
    pub(crate) fn lets_out(&mut self, kind: Kind, event: &mut Once) -> bool {
        if *event != Once::NotYet {
            return false;
        }
        let dropped = self.strikes(Action::Drop, kind);
        let held = !dropped && self.strikes(Action::Hold, kind);
        *event = if held { Once::Held } else { Once::Done };
        !dropped && !held
    }
}

impl State {
    /// Carries out a write to one of a port's control files.
    pub(crate) fn set_fault(&mut self, at: PortRef, action: Action, line: &str) -> Result {
        let port = self.port_mut(at).ok_or(ENODEV)?;
        let stopped = port.faults.rules[action as usize].set(line)?;
        if let Action::Hold = action {
            self.release_mads(at, stopped);
            let adapter = self.adapters.get_mut(at.adapter).ok_or(ENODEV)?;
            adapter.holds_changed(&mut self.shared, at.index, stopped);
        }
        Ok(())
    }
}
