// SPDX-License-Identifier: GPL-2.0

//! Faults that a test asks for, and which control takes which.
//!
//! The packet path only asks [`Rules::strikes`], which tests one bit while nothing is asked for.

mod breakage;
mod hold;
mod mads;
mod refuse;

pub(crate) use refuse::{refusals, set_refused};
pub(crate) use subnet::faults::{Action, Kind, Rules, SentMads, Verb};

use crate::{port::PortRef, state::State};
use kernel::prelude::*;
use subnet::{
    bits,
    faults::{Menu, COMPLETIONS, GROUPS, MADS, QP_EVENTS, SA_REPLIES, SENDS},
};

fn menu(action: Action) -> &'static Menu {
    match action {
        Action::Drop => &Menu {
            struck: "dropped",
            counted: MADS | SENDS | QP_EVENTS | bits!(Kind: Ack PortEvent),
            switched: 0,
            groups: GROUPS,
        },
        Action::Hold => &Menu {
            struck: "held",
            counted: MADS | QP_EVENTS,
            switched: SENDS | COMPLETIONS | bits!(Kind: Read),
            groups: GROUPS,
        },
        Action::Repeat => &Menu {
            struck: "repeated",
            counted: MADS,
            switched: 0,
            groups: GROUPS,
        },
        Action::Fail => &Menu {
            struck: "failed",
            counted: SA_REPLIES | SENDS | bits!(Kind: PathDgid RepQpn RepSize Rnr Runt),
            switched: 0,
            groups: &[],
        },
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
            rules: Action::ALL.map(|action| Rules::new(menu(action))),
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
        let stopped = port.faults.rules[action as usize].set(line).ok_or(EINVAL)?;
        if let Action::Hold = action {
            self.release_mads(at, stopped);
            let adapter = self.adapters.get_mut(at.adapter).ok_or(ENODEV)?;
            adapter.holds_changed(&mut self.shared, at.index, stopped);
        }
        Ok(())
    }
}
