// SPDX-License-Identifier: GPL-2.0

//! What the switch tells a subnet manager of its links.

use crate::{
    smp::{attribute, Data, Query, DATA_LEN},
    state::Switch,
};
use kernel::prelude::*;

/// Reads SwitchInfo, or tries to clear its PortStateChange. Returns that bit.
fn shows_change(switch: &mut Switch, clears: bool) -> Result<bool> {
    const BYTE: usize = 11;
    const BIT: u8 = 0x04;
    let mut new: Data = [0; DATA_LEN];
    new[BYTE] = BIT;
    let query = Query {
        attribute: attribute::SWITCH_INFO,
        modifier: 0,
        set: clears.then_some(&new),
    };
    let info = switch.answer(1, &query, &mut None).map_err(|_| EIO)?;
    Ok(info[BYTE] & BIT != 0)
}

#[kunit_tests(vhca_switch)]
mod suite {
    use super::*;

    #[test]
    fn link_that_changes_during_a_sweep_is_left_for_the_next() -> Result {
        let mut switch = Switch::new(2).ok_or(ENOMEM)?;
        switch.train(1, true);
        assert!(shows_change(&mut switch, false)?);
        switch.train(2, true);
        assert!(shows_change(&mut switch, true)?);

        assert!(shows_change(&mut switch, false)?);
        assert!(!shows_change(&mut switch, true)?);
        Ok(())
    }
}
