// SPDX-License-Identifier: GPL-2.0

//! A driver's breaches of a card's interface. The lab fails a run in which there is one.

use subnet::{faults::Named, kinds};

kinds! {
    /// `Documentation/connectx.md` explains each.
    #[derive(Debug)]
    pub enum Misuse {
        BadAddress: "bad_address",
        BadCommand: "bad_command",
        BadDoorbell: "bad_doorbell",
        BadLkey: "bad_lkey",
        BadModify: "bad_modify",
        BadOffload: "bad_offload",
        BadRequest: "bad_request",
        CqOverrun: "cq_overrun",
        EqOverrun: "eq_overrun",
        LeakedObject: "leaked_object",
        ObjectInUse: "object_in_use",
        OversizedSend: "oversized_send",
        RecvQueueFull: "recv_queue_full",
        SendBeforeRts: "send_before_rts",
        SendQueueFull: "send_queue_full",
        UnknownCommand: "unknown_command",
    }
}

/// A misuse, and what the log says of it.
#[derive(Debug)]
pub struct Violation(pub Misuse, pub String);

pub type Checked<T = ()> = Result<T, Violation>;

/// Makes a [`Violation`] of a kind of [`Misuse`], and the arguments of `format!`.
#[macro_export]
macro_rules! violation {
    ($misuse:ident, $($text:tt)+) => {
        $crate::violation::Violation($crate::violation::Misuse::$misuse, format!($($text)+))
    };
}

/// Returns a [`violation!`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($violation:tt)+) => {
        if !$condition {
            return Err($crate::violation!($($violation)+).into());
        }
    };
}

/// Of each kind. The others are only counted.
const MOST_LOGGED: u64 = 20;

#[derive(Clone, Default)]
pub struct Violations([u64; Misuse::ALL.len()]);

impl Violations {
    pub fn record(&mut self, card: &str, Violation(misuse, text): Violation) {
        let count = &mut self.0[misuse.index()];
        *count += 1;
        if *count <= MOST_LOGGED {
            eprintln!(
                "connectx: violation {} on {card}: {text}",
                Misuse::ALL[misuse.index()].1
            );
        }
    }

    pub fn count(&self, misuse: Misuse) -> u64 {
        self.0[misuse.index()]
    }
}
