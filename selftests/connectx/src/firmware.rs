// SPDX-License-Identifier: GPL-2.0

//! How a command ends, which is the same for every kind of card.

use crate::{
    fabric::{Hca, QpState},
    require,
    violation::{Misuse, Violation},
};
use subnet::smp::get32;

pub enum Failure {
    Violation(Violation),
    /// The QP has failed since the driver last looked, which is not the driver's fault.
    QpHasFailed,
    /// A test has asked for it.
    Refused,
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// The status that the driver gets for a command's `result`. A violation is counted.
pub fn status(hca: &mut Hca, opcode: u32, result: Result<(), Failure>) -> u8 {
    const BAD_OPCODE: u8 = 0x02;
    const BAD_PARAMETER: u8 = 0x03;
    const NO_RESOURCES: u8 = 0x08;
    const BAD_RESOURCE_STATE: u8 = 0x09;
    const BAD_QP_STATE: u8 = 0x10;

    match result {
        Ok(()) => 0,
        Err(Failure::Refused) => NO_RESOURCES,
        Err(Failure::QpHasFailed) => BAD_QP_STATE,
        Err(Failure::Violation(Violation(misuse, text))) => {
            hca.violate(Violation(misuse, format!("command {opcode:#x}: {text}")));
            match misuse {
                Misuse::UnknownCommand => BAD_OPCODE,
                Misuse::BadModify => BAD_QP_STATE,
                Misuse::ObjectInUse => BAD_RESOURCE_STATE,
                _ => BAD_PARAMETER,
            }
        }
    }
}

/// Checks that a QP, which is in `state`, can be moved `from` one state `to` another.
pub fn check_transition(
    qpn: u32,
    state: QpState,
    (from, to): (QpState, QpState),
) -> Result<(), Failure> {
    if state != from && matches!(state, QpState::Error | QpState::SendError) && to == QpState::Rts {
        return Err(Failure::QpHasFailed);
    }
    require!(
        state == from,
        BadModify,
        "QP {qpn:#x} is in {state:?}, not {from:?}"
    );
    Ok(())
}

pub fn get64(bytes: &[u8], at: usize) -> u64 {
    (u64::from(get32(bytes, at)) << 32) | u64::from(get32(bytes, at + 4))
}
